"""Compiled twins of the hot loops. Each is tested against its plain NumPy or torch original."""
