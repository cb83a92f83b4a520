"""The learners of the Meta-ICI paper, which follow gradients through torch."""
