"""A small compiler that turns an equation on arrays into machine code for its value and its Jacobians."""
