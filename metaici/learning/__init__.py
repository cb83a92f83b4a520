"""Learners, and the optimisation problem that they solve."""
