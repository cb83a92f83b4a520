"""From an equation on arrays to machine code for its value and its Jacobians."""
