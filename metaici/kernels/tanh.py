"""A tanh that vectorises. The C library's is a scalar call, and would take most of a rollout's time."""

import numpy as np

from metaici.codegen.jit import inner


@inner
def tanh_in_place(values: np.ndarray) -> None:
    """tanh(a) = 1 - 2 / (exp(a / 32)^64 + 1), to 1e-14. NaN is not kept: callers must carry it another way."""
    for j in range(len(values)):
        # Past 19, tanh is 1 to the last bit. The series is least exact there, where it matters least.
        x = min(max(values[j], -19.0), 19.0) * (1 / 32)
        x2 = x * x
        high = (1 / 720 + x * (1 / 5040)) + x2 * (1 / 40320 + x * (1 / 362880) + x2 * (1 / 3628800))
        e = (1 + x) + x2 * ((1 / 2 + x * (1 / 6)) + x2 * ((1 / 24 + x * (1 / 120)) + x2 * high))
        for _ in range(6):
            e *= e
        values[j] = 1.0 - 2.0 / (e + 1.0)
