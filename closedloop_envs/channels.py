"""A (batch, n) signal as its n channels: plain floats for a batch of one, and (batch,) columns otherwise."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from closedloop_envs.tracing import Untraceable
from closedloop_envs.unrolling import unroll

Channels: TypeAlias = Any
"""A list of floats, a list of columns, or an (n, batch) array."""

# With more channels than this, arrays are faster than unrolled code.
MOST_CHANNELS = 32


def split(array: np.ndarray) -> Channels:
    """Return the channels of a (batch, n) array: floats for a batch of one, and otherwise its columns."""
    return array.tolist()[0] if len(array) == 1 else array.T


def stack(channels: Channels, batch: int) -> np.ndarray:
    """Return a new (batch, n) array from a list of n channels."""
    array = np.empty((batch, len(channels)))
    for i, channel in enumerate(channels):
        array[:, i] = channel
    return array


def on_channels(function: Callable[..., Any], widths: Sequence[int], batch: int, *, pure: bool) -> Callable[..., Any]:
    """Turn a function of (batch, width) arrays, which returns a tuple of arrays, into a function of their channels.

    A `pure` one is unrolled where that can be done. Overflow gives infinity or NaN, without a warning.
    """

    def on_arrays(*signals: Channels) -> list[Channels]:
        arrays = (np.array(np.transpose(s), dtype=float, order="C").reshape(batch, len(s)) for s in signals)
        with np.errstate(all="ignore"):
            return [split(np.array(result)) for result in function(*arrays)]

    if pure and sum(widths) <= MOST_CHANNELS:
        with contextlib.suppress(Untraceable), np.errstate(all="ignore"):
            unrolled = unroll(function, widths, floats=batch == 1)
            return unrolled if batch == 1 else np.errstate(all="ignore")(unrolled)
    return on_arrays
