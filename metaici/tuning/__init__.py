"""Better gains for the user's own controller, found on a learned model."""
