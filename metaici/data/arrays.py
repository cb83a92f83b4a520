"""Turning what users pass into checked (time, channel) arrays."""

import numpy as np
from numpy.typing import ArrayLike


def numbers(name: str, value: ArrayLike, gaps: bool = False) -> np.ndarray:
    """Return `value` as a new float64 array, and refuse values that are not finite.

    With `gaps`, NaN is allowed, and masked cells become NaN.
    """
    try:
        if np.iscomplexobj(value):
            raise TypeError("complex values")
        array: np.ndarray = np.array(np.ma.filled(np.ma.asarray(value, dtype=float), np.nan), order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers ({error}).") from error
    bad = np.argwhere(np.atleast_1d(np.isinf(array) if gaps else ~np.isfinite(array)))
    if len(bad):
        raise ValueError(
            f"{name} must be finite, but has {len(bad)} {'' if gaps else 'NaN or '}infinite values, the first at index "
            f"{bad[0].tolist()}. {'Write NaN for a missing sample' if gaps else 'Fill them in'}."
        )
    return array


def signal(name: str, value: ArrayLike, gaps: bool = False, optional: bool = False) -> np.ndarray:
    """Return `value` as a new (time, channel) array. A 1-D array is one channel, and `gaps` allows NaN in some cells.

    An `optional` signal may have rows but no channels, as the input of a system that has none does.
    """
    array = numbers(name, value, gaps)
    if optional and array.ndim == 2 and len(array) and not array.size:
        return array
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(
            f"{name} must have shape (time,) or (time, channel); got {array.shape}. Make one Episode for each record."
        )
    array = array.reshape(len(array), -1)
    if gaps and (empty := np.isnan(array).all(axis=0)).any():
        raise ValueError(f"{name}[:, {empty.argmax()}] is NaN in every row. Leave out that channel, or that record.")
    return array


def bridge_gaps(rows: np.ndarray) -> np.ndarray:
    """Return a (time, channel) signal with NaN interpolated linearly, and held constant at either end."""
    missing = np.isnan(rows)
    if not missing.any():
        return rows
    filled, time = rows.copy(), np.arange(len(rows))
    for column, gaps in zip(filled.T, missing.T, strict=True):
        column[gaps] = 0.0 if gaps.all() else np.interp(time[gaps], time[~gaps], column[~gaps])
    return filled


def hold_gaps(rows: np.ndarray) -> np.ndarray:
    """Return a (time, channel) signal with each NaN replaced by the last value before it, or else by the first."""
    missing = np.isnan(rows)
    if not missing.any():
        return rows
    source = np.where(missing, missing.argmin(axis=0), np.arange(len(rows))[:, None])
    return np.take_along_axis(rows, np.maximum.accumulate(source), axis=0)


def is_constant(value: ArrayLike, channels: int) -> bool:
    """Return whether `value` has no time axis: it is one number, or one number for each channel."""
    return np.shape(value) in ((), (channels,))


def held(name: str, value: ArrayLike, rows: int, channels: int) -> np.ndarray:
    """Return `value` as a new (time, channel) array. A constant is repeated for `rows` rows."""
    array = numbers(name, value)
    return np.tile(array * np.ones(channels), (rows, 1)) if is_constant(array, channels) else signal(name, array)
