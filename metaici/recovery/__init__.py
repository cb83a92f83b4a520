"""Recovering a controller's law from what it logged, and checking a given law against a log."""
