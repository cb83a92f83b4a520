"""Running compiled work on all cores. The kernels release the interpreter's lock, so plain threads serve."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

_NAME = "metaici"


def cores() -> int:
    """Return how many threads to use: OMP_NUM_THREADS if it is set, and else the cores available to this process."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(asked))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """Return the thread pool of a process. A forked child needs its own, since it inherits none of the threads."""
    return ThreadPoolExecutor(size, _NAME)


def spread(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return [function(item) for item in items], computed on threads. The result does not depend on their number."""
    if len(items) < 2 or (size := cores()) < 2 or threading.current_thread().name.startswith(_NAME):
        return [function(item) for item in items]
    stride = -(-len(items) // (2 * size))
    parts = [items[start : start + stride] for start in range(0, len(items), stride)]
    done = _pool(os.getpid(), size).map(lambda part: [function(item) for item in part], parts)
    return [result for part in done for result in part]


def serial_blas(size: int) -> AbstractContextManager[Any]:
    """Return a context that limits BLAS to one thread for small matrices, as its idle threads would waste cores."""
    return _blas().limit(limits=1, user_api="blas") if size < 1000 else nullcontext()


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401 (SciPy brings a BLAS of its own, which must be loaded to be found.)

    return ThreadpoolController()
