"""Plumbing that knows nothing of plants."""
