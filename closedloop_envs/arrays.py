"""Helpers for writing an equation once, so that it runs on NumPy arrays and on torch tensors."""

from typing import Any, TypeAlias

import numpy as np
from array_api_compat import array_namespace

Array: TypeAlias = Any
"""A NumPy array or a torch tensor."""


def namespace(x: Array) -> Any:
    """Return the array library of `x`: NumPy or torch."""
    return np if isinstance(x, np.ndarray) else array_namespace(x)


def like(constant: np.ndarray, x: Array) -> Array:
    """Return the NumPy array `constant` in the library, and on the device, of `x`."""
    return constant if isinstance(x, np.ndarray) else x.new_tensor(constant)


def join(*parts: Array) -> Array:
    """Concatenate the arrays along their last axis, which holds the channels."""
    return namespace(parts[0]).concat(parts, axis=-1)


def times(matrix: np.ndarray, x: Array) -> Array:
    """Multiply each of the (..., n) vectors x by a constant (m, n) matrix."""
    return x @ like(matrix, x).T


def clip(x: Array, low: np.ndarray, high: np.ndarray) -> Array:
    """Clip x to constant bounds. NaN stays NaN."""
    xp = namespace(x)
    return xp.minimum(xp.maximum(x, like(low, x)), like(high, x))
