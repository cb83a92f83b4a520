"""Turning what users pass into checked (time, channel) arrays."""

import numpy as np
from numpy.typing import ArrayLike


def numbers(name: str, value: ArrayLike) -> np.ndarray:
    """A finite float64 copy."""
    try:
        if np.iscomplexobj(value):
            raise TypeError("complex values")
        array: np.ndarray = np.array(np.ma.filled(np.ma.asarray(value, dtype=float), np.nan), order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers ({error}).") from error
    bad = np.argwhere(~np.isfinite(np.atleast_1d(array)))
    if len(bad):
        raise ValueError(
            f"{name} must be finite, but has {len(bad)} NaN or infinite values, the first at index "
            f"{bad[0].tolist()}. Fill them in, or split the record there into separate episodes."
        )
    return array


def signal(name: str, value: ArrayLike) -> np.ndarray:
    """A (time, channel) copy; 1-D is one channel."""
    array = numbers(name, value)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(
            f"{name} must have shape (time,) or (time, channel); got {array.shape}. Make one Episode for each record."
        )
    return array.reshape(len(array), -1)


def is_constant(value: ArrayLike, channels: int) -> bool:
    """Whether `value` is a number, or one number for each channel, and so has no time axis."""
    return np.shape(value) in ((), (channels,))


def held(name: str, value: ArrayLike, rows: int, channels: int) -> np.ndarray:
    """A (time, channel) copy, in which a constant is held for `rows` rows."""
    array = numbers(name, value)
    return np.tile(array * np.ones(channels), (rows, 1)) if is_constant(array, channels) else signal(name, array)
