"""The compiler settings of every kernel."""

from collections.abc import Callable
from typing import Any

import numba
from numba import extending, types
from numba.extending import register_jitable

# These flags let loops vectorise and, unlike `fastmath=True`, keep NaN and infinity visible.
# Kernels are serial and release the GIL: numba's own thread pools do not survive a fork.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz", "arcp"}}

# Numba's annotation keeps the typing context as a first argument, which callers do not pass.
intrinsic: Any = extending.intrinsic


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, and keep the result on disk if any cache folder is writable."""
    settings: dict[str, Any] = _OPTIONS | options
    try:
        return numba.njit(cache=True, **settings)(function)
    except RuntimeError:
        return numba.njit(**settings)(function)


def inner(function: Callable[..., Any]) -> Any:
    """Compiled into the kernels that call it. It must allocate nothing, as it skips reference counting."""
    return register_jitable(_nrt=False, forceinline=True, **_OPTIONS)(function)


def part(function: Callable[..., Any]) -> Any:
    """As `inner`, for code that allocates."""
    return register_jitable(**_OPTIONS)(function)


def brief(function: Callable[..., Any]) -> Any:
    """`jit` for work so short that handing the interpreter's lock over would cost more."""
    return jit(function, nogil=False)


@intrinsic
def few(_: Any, count: Any) -> Any:
    """The count itself, as a hint that this function's loops take few turns.

    The compiler then neither unrolls nor vectorises them, which would double its time and gain nothing.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.function.attributes.add("optsize")
        return values[0]

    return types.intp(types.intp), emit
