"""The settings of the few loops that numba compiles around generated code."""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import extending

# These flags let loops vectorise and, unlike `fastmath=True`, keep NaN and infinity visible.
# Kernels are serial and release the GIL: numba's own thread pools do not survive a fork.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz", "arcp"}}

# Numba's annotation keeps the typing context as a first argument, which callers do not pass.
intrinsic: Any = extending.intrinsic


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, and keep the result on disk if any cache folder is writable."""
    settings: dict[str, Any] = _OPTIONS | {"no_cfunc_wrapper": True} | options
    # Numba names a cache after the function, and notices a change of that function's own file only.
    function.__qualname__ += "_" + _digest(function.__module__, set())[:8]
    try:
        return numba.njit(cache=True, **settings)(function)
    except RuntimeError:
        return numba.njit(**settings)(function)


def _digest(module: str, seen: set[str]) -> str:
    """Of a module's source, and of that of all the modules of its package from which it takes names."""
    seen.add(module)
    digest = hashlib.sha256(source := Path(inspect.getfile(sys.modules[module])).read_bytes())
    for other in re.findall(rf"^from ({module.partition('.')[0]}\.\S+) import", source.decode(), re.MULTILINE):
        if other in sys.modules and other not in seen:
            digest.update(_digest(other, seen).encode())
    return digest.hexdigest()


def kernel(function: Callable[..., Any]) -> Any:
    """As `jit`, for code that allocates nothing. Without reference counting it compiles far sooner."""
    return jit(function, _nrt=False)


def inner(function: Callable[..., Any]) -> Any:
    """Compiled into the kernels that call it. It must allocate nothing, as it skips reference counting."""
    return extending.register_jitable(_nrt=False, forceinline=True, **_OPTIONS)(function)


def dense(array: np.ndarray) -> np.ndarray:
    """The one memory layout that kernels are compiled for."""
    flags = array.flags
    ready = flags.c_contiguous and flags.writeable and array.dtype == np.float64
    return array if ready else np.array(array, dtype=np.float64, order="C")
