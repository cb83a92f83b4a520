"""A tanh that vectorises. The C library's is a scalar call, and would take most of a rollout's time."""

from typing import Any

# Beyond this, tanh is 1 to the last bit.
TANH_REACH = 19.0


def rational_tanh(a: Any) -> Any:
    """Return tanh(a) for |a| <= TANH_REACH, from the [9/8] Pade approximant p / q at a / 4, doubled twice.

    The doubling is tanh 2x = 2 p q / (p^2 + q^2). The result is exact to rounding in either precision.
    """
    x = a * 0.25
    s = x * x
    p = x * ((1.0 + s * (7 / 51)) + s * s * ((1 / 255 + s * (2 / 69615)) + s * s * (1 / 34459425)))
    q = (1.0 + s * (8 / 17)) + s * s * ((7 / 255 + s * (4 / 9945)) + s * s * (1 / 765765))
    for _ in range(2):
        p, q = (p + p) * q, p * p + q * q
    return p / q
