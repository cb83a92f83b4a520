"""The little that is needed to write an equation once for NumPy and torch."""

from typing import Any, TypeAlias

import numpy as np
from array_api_compat import array_namespace

Array: TypeAlias = Any
"""A NumPy array or a torch tensor."""


def namespace(x: Array) -> Any:
    """The array library of `x`."""
    return np if isinstance(x, np.ndarray) else array_namespace(x)


def like(constant: np.ndarray, x: Array) -> Array:
    """`constant` in the library, and on the device, of `x`."""
    return constant if isinstance(x, np.ndarray) else x.new_tensor(constant)


def join(*parts: Array) -> Array:
    """Concatenate along the channel axis."""
    return namespace(parts[0]).concat(parts, axis=-1)


def times(matrix: np.ndarray, x: Array) -> Array:
    """A constant (m, n) matrix times each of the (..., n) vectors."""
    return x @ like(matrix, x).T


def clip(x: Array, low: np.ndarray, high: np.ndarray) -> Array:
    """x within constant bounds. NaN stays NaN."""
    xp = namespace(x)
    return xp.minimum(xp.maximum(x, like(low, x)), like(high, x))
