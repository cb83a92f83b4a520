"""The operator `Process`: an actuator, a dead time and a few lags from each input to each output."""
