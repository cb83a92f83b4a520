"""Model predictive control on a learned model."""
