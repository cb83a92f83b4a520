"""The processes that share a `meta_fit`: one, or the ranks of torch.distributed."""

import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


@dataclass
class ProcessGroup:
    """The processes (ranks) that share a `meta_fit`, each of which holds a consecutive part of the source plants.

    Every rank must make the same calls in the same order.

    sent: the bytes that this rank has put into exchanges so far.
    """

    tasks: int = 1
    rank: int = 0
    size: int = 1
    sent: int = 0
    group: Any = None  # torch's, where its default one cannot exchange arrays on the CPU

    @classmethod
    def joined(cls, tasks: int, shared: Callable[[], dict[str, Any]] | None = None) -> "ProcessGroup":
        """Return the present torch.distributed group, which is started here under `torchrun`, or else a
        single process.

        Raises ValueError, on every rank, if they differ in the number of tasks or in any value that `shared` gives.
        """
        launched = "TORCHELASTIC_RUN_ID" in os.environ
        if not launched and "torch" not in sys.modules:
            return cls(tasks)
        import torch.distributed as dist

        if launched and not dist.is_initialized():
            dist.init_process_group("gloo")
        if not (dist.is_available() and dist.is_initialized()):
            return cls(tasks)
        group = None if "gloo" in dist.get_backend_config() else dist.new_group(backend="gloo")
        ranks = cls(tasks, dist.get_rank(), dist.get_world_size(), group=group)
        first, *others = ranks.gather([{"number of tasks": tasks} | (shared() if shared else {})])
        for rank, other in enumerate(others, 1):
            if differences := [name for name in first if other[name] != first[name]]:
                raise ValueError(
                    f"Ranks 0 and {rank} differ in their {' and '.join(differences)}. Every rank must make the same "
                    "call, with the whole list of tasks. A task may be a function that only its own rank calls."
                )
        if tasks < dist.get_world_size():
            raise ValueError(f"{dist.get_world_size()} processes need as many tasks or more; got {tasks}.")
        return ranks

    @property
    def share(self) -> range:
        """The indices of the source plants that this process holds."""
        return range(self.rank * self.tasks // self.size, (self.rank + 1) * self.tasks // self.size)

    def sum(self, array: np.ndarray | float) -> np.ndarray:
        """Return the sum of the array over all the processes."""
        total = np.array(array, dtype=float, order="C")
        if self.size > 1:
            import torch

            self.sent += total.nbytes
            torch.distributed.all_reduce(torch.from_numpy(total), group=self.group)
        return total

    def gather(self, items: list[T]) -> list[T]:
        """Return the items of all the processes, concatenated in the order of their ranks."""
        if self.size == 1:
            return items
        import torch

        self.sent += len(pickle.dumps(items))
        parts: list[list[T]] = [[] for _ in range(self.size)]
        torch.distributed.all_gather_object(parts, items, group=self.group)
        return [item for part in parts for item in part]
