"""The built-in families, one per file."""
