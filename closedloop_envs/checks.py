"""Checks of the numbers that users pass."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import numpy as np


def numbers(name: str, value: Any) -> np.ndarray:
    """Return `value` as a new float64 array, or raise ValueError naming the argument `name`."""
    try:
        return np.array(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numeric; got {value!r}.") from error


def finite(name: str, value: Any) -> np.ndarray:
    """Return `value` as a new float64 array, and refuse NaN and infinity."""
    array = numbers(name, value)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite; got {value!r}.")
    return array


def actions(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return an action as a new float64 array of this shape, and refuse NaN. A single input may omit its axis."""
    array = numbers("The action", value)
    if array.shape != shape and (*array.shape, 1) != shape:
        raise ValueError(f"The action must have shape {shape}; got {array.shape}.")
    if np.isnan(array).any():
        raise ValueError("The action must be numbers; got NaN. Check the policy or signal that made it.")
    return array.reshape(shape)


def count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, and refuse anything but a whole number of `least` or more."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of {least} or more; got {value!r}.")
    return int(value)


def row_mask(name: str, value: Any, rows: int) -> np.ndarray:
    """Return a flag for each row, or one for all of them, as a new (rows,) array."""
    mask = np.asarray(value)
    if mask.dtype != bool or mask.shape not in ((), (rows,)):
        raise ValueError(f"{name} must be an array of {rows} bools, one for each row; got {value!r}.")
    return np.full(rows, mask)


def sides(name: str, bounds: Any) -> np.ndarray:
    """Return limits (low, high) as a read-only (2,) or (2, channels) array. A side that is None becomes infinite."""
    problem = f"{name} must be (low, high) with low < high, each a number or one per channel; got {bounds!r}."
    try:
        low, high = bounds
        both = np.broadcast_arrays(-np.inf if low is None else low, np.inf if high is None else high)
        array = np.array(both, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(problem) from error
    if array.ndim > 2 or not np.all(array[0] < array[1]):
        raise ValueError(problem)
    array.flags.writeable = False
    return array


def interval(name: str, bounds: Any) -> np.ndarray:
    """Return finite limits (low, high) as a read-only (2, channels) array."""
    # An env that draws a member at each reset may build a `Task` for it, so the usual form takes a short cut.
    is_table = type(bounds) is np.ndarray and bounds.dtype == float and bounds.ndim == len(bounds) == 2
    if is_table and all(-inf < low < high < inf for low, high in bounds.T.tolist()):
        array = bounds.copy()
        array.flags.writeable = False
        return array
    array = sides(name, bounds)
    finite(name, array)
    return array.reshape(2, -1)


def channel_limits(name: str, limits: Any, channels: int) -> np.ndarray:
    """Return limits (low, high) as a (2, channels) array, with infinity where there is no limit."""
    pairs = sides(name, limits).reshape(2, -1)
    if pairs.shape[1] not in (1, channels):
        raise ValueError(f"Each side of {name} must be a number, or {channels} of them; got {limits!r}.")
    return pairs + np.zeros(channels)


def per_channel(name: str, value: Any, channels: int) -> np.ndarray:
    """Return a size of 0 or more, given as a number or as one per channel, as a (channels,) array."""
    size = finite(name, value)
    if size.shape not in ((), (channels,)) or np.any(size < 0):
        raise ValueError(f"{name} must be a number of 0 or more, or {channels} of them; got {value!r}.")
    return size + np.zeros(channels)


def setpoint_table(name: str, target: Any, tracked: Sequence[int], usual: np.ndarray) -> np.ndarray:
    """Return (steps, ny) setpoints: `target` for the tracked outputs, and the (ny,) values `usual` for the others.

    `target` is a number, one value per tracked output, or one such row per step.
    """
    values, n = finite(name, target), len(tracked)
    if values.ndim < 2:
        values = values.reshape(-1, 1) if n == 1 or values.ndim == 0 else values[None]
    if values.ndim > 2 or not values.size or (np.ndim(target) and values.shape[1] != n):
        raise ValueError(
            f"{name} must be a number or have shape {'(steps,)' if n == 1 else (n,)} or (steps, {n}); "
            f"got {np.shape(target)}."
        )
    table = np.tile(usual, (len(values), 1))
    table[:, list(tracked)] = values
    return table


def outputs(name: str, listed: Sequence[int], ny: int) -> list[int]:
    """Return `listed` as a list of ints, and refuse it unless it names one or more different outputs."""
    if np.ndim(listed) != 1 or not 0 < len(listed) == len(set(listed) & set(range(ny))):
        raise ValueError(f"{name} must list different outputs from 0 to {ny - 1}; got {listed!r}.")
    return [int(i) for i in listed]


def positive(name: str, value: Any) -> float:
    """Return `value` as a float, and refuse anything but a finite number above zero."""
    if type(value) is float and 0 < value < inf:
        return value
    number = finite(name, value)
    if number.ndim or number <= 0:
        raise ValueError(f"{name} must be a number above zero; got {value!r}.")
    return float(number)


def same_period(a: float, b: float) -> bool:
    """Return whether two sample times agree to 0.1%, which allows for one that was read off a clock."""
    return abs(a - b) <= 1e-3 * max(a, b)


def choice(name: str, value: Any, *options: Any) -> Any:
    """Return `value`, and refuse it unless it is one of the options."""
    if value not in options:
        raise ValueError(f"{name} must be one of {options}; got {value!r}.")
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool, and refuse anything but True or False."""
    return bool(choice(name, value, False, True))


def check_fields(record: Any, check: Callable[..., Any], *names: str, **options: Any) -> None:
    """Replace fields of a frozen dataclass by check(name, value, **options), such as a NumPy integer by an int."""
    for name in names:
        object.__setattr__(record, name, check(name, getattr(record, name), **options))
