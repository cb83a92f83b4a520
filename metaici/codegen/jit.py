"""The settings of the few loops that numba compiles around generated code."""

import contextlib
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
from numba.core.caching import FunctionCache

# These flags let loops vectorise and, unlike `fastmath=True`, keep NaN and infinity visible.
# Kernels are serial and release the GIL: numba's own thread pools do not survive a fork.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz", "arcp"}}

JIT_DISABLED = bool(numba.config.DISABLE_JIT)  # type: ignore[attr-defined]


def intrinsic(function: Callable[..., Any]) -> Any:
    """Numba's decorator for a function that emits LLVM instructions, with a clear error if numba is switched off."""

    def refuse(*_: Any) -> None:
        raise RuntimeError("This operator runs only as compiled code, but NUMBA_DISABLE_JIT is set. Unset it.")

    return refuse if JIT_DISABLED else extending.intrinsic(function)


class _KernelCache(FunctionCache):
    """Numba's cache of one kernel, which also mends damaged files and deletes those of the kernel's older versions."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling a damaged file can raise almost any error.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        # If the disk is full, or a damaged index could not be replaced, the next process compiles again.
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)
        name, digest = self._py_func.__qualname__.rsplit("_", 1)
        module = Path(inspect.getfile(self._py_func)).stem
        for path in Path(self.cache_path).glob(f"{module}.{name}_{'[0-9a-f]' * len(digest)}-*.nb[ic]"):
            if f"_{digest}-" not in path.name:
                with contextlib.suppress(OSError):
                    path.unlink()


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, and keep the result on disk if any cache folder is writable."""
    settings: dict[str, Any] = _OPTIONS | {"no_cfunc_wrapper": True} | options
    # Numba names a cache after the function, and notices a change of that function's own file only.
    function.__qualname__ += "_" + _digest(function.__module__, set())[:8]
    compiled = numba.njit(**settings)(function)
    with contextlib.suppress(RuntimeError):  # There is no folder to write to.
        compiled._cache = _KernelCache(function)  # As `cache=True` does.
    return compiled


def _digest(module: str, seen: set[str]) -> str:
    """Return a hash of a module's source and of the modules of the same package that it imports from."""
    seen.add(module)
    digest = hashlib.sha256(source := Path(inspect.getfile(sys.modules[module])).read_bytes())
    for other in re.findall(rf"^from ({module.partition('.')[0]}\.\S+) import", source.decode(), re.MULTILINE):
        if other in sys.modules and other not in seen:
            digest.update(_digest(other, seen).encode())
    return digest.hexdigest()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that allocates no memory with numba. Without reference counting it compiles far sooner."""
    return jit(function, _nrt=False)


def inner(function: Callable[..., Any]) -> Any:
    """Mark a helper to be inlined into the numba kernels that call it. It must allocate no memory."""
    return extending.register_jitable(_nrt=False, forceinline=True, **_OPTIONS)(function)


def dense(array: np.ndarray) -> np.ndarray:
    """Return the array as writable, C-contiguous float64, the only layout that the kernels are compiled for."""
    flags = array.flags
    ready = flags.c_contiguous and flags.writeable and array.dtype == np.float64
    return array if ready else np.array(array, dtype=np.float64, order="C")
