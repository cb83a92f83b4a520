"""Using a learned model for control."""
