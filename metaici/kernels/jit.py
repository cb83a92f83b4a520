"""The compiler settings of every kernel."""

from collections.abc import Callable
from typing import Any

import numba

# These flags let loops vectorise and, unlike `fastmath=True`, keep NaN and infinity visible.
# Kernels are serial and release the GIL: numba's own thread pools do not survive a fork.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz", "arcp"}}


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, and keep the result on disk if any cache folder is writable."""
    settings: dict[str, Any] = _OPTIONS | options
    try:
        return numba.njit(cache=True, **settings)(function)
    except RuntimeError:
        return numba.njit(**settings)(function)


def inner(function: Callable[..., Any]) -> Any:
    """`jit` for the body of a hot loop. It must allocate nothing, as it skips reference counting."""
    return jit(function, _nrt=False, forceinline=True)
