"""Finding what is wrong with a loop: its actuator, its sensor or its tuning."""
