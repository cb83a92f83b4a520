"""Operators: the parametric model structures, of plants or of closed loops, whose weights a learner estimates."""
