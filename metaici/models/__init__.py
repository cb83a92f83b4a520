"""Models and priors: making, scoring, saving and exporting them."""
