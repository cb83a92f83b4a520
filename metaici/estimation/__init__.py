"""Fitting an operator's weights to episodes, and choosing among structures."""
