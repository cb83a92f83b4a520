"""Operators: parametric families of plants or loops."""
