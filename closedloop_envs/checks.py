"""Checks of the numbers that users pass."""

from typing import Any

import numpy as np


def numbers(name: str, value: Any) -> np.ndarray:
    """A float64 copy of `value`."""
    try:
        return np.array(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numeric; got {value!r}.") from error


def finite(name: str, value: Any) -> np.ndarray:
    """A float64 copy of `value`, which holds no NaN or infinity."""
    array = numbers(name, value)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite; got {value!r}.")
    return array


def count(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, if it is a whole number of `least` or more."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of {least} or more; got {value!r}.")
    return int(value)


def interval(name: str, bounds: Any) -> np.ndarray:
    """(low, high), each a number or one value per channel, as a read-only (2, channels) array."""
    problem = f"{name} must be (low, high) with low < high on every channel; got {bounds!r}."
    try:
        low, high = bounds
        sides = np.broadcast_arrays(np.atleast_1d(low), np.atleast_1d(high))
    except (TypeError, ValueError) as error:
        raise ValueError(problem) from error
    array = finite(name, sides)
    if array.ndim != 2 or not np.all(array[0] < array[1]):
        raise ValueError(problem)
    array.flags.writeable = False
    return array


def positive(name: str, value: Any) -> float:
    """`value` as a float, if it is a finite number above zero."""
    number = finite(name, value)
    if number.ndim or number <= 0:
        raise ValueError(f"{name} must be a number above zero; got {value!r}.")
    return float(number)


def choice(name: str, value: Any, *options: Any) -> Any:
    """`value`, if it is one of the options."""
    if value not in options:
        raise ValueError(f"{name} must be one of {options}; got {value!r}.")
    return value
