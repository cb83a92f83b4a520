"""The ways to find an operator's weights."""
