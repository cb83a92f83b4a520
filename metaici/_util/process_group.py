"""The processes that share a `meta_fit`: one, or the ranks of torch.distributed."""

import os
import pickle
import sys
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

T = TypeVar("T")


@dataclass
class ProcessGroup:
    """Each rank holds one consecutive share of `tasks` tasks. Every rank must make the same calls in order.

    sent: the bytes that this rank has put into exchanges so far.
    """

    tasks: int = 1
    rank: int = 0
    size: int = 1
    sent: int = 0

    @classmethod
    def joined(cls, tasks: int) -> "ProcessGroup":
        """The ranks of the present process group, which is started here under `torchrun`."""
        launched = "TORCHELASTIC_RUN_ID" in os.environ
        if not launched and "torch" not in sys.modules:
            return cls(tasks)
        import torch.distributed as dist

        if launched and not dist.is_initialized():
            dist.init_process_group("gloo")
        if not (dist.is_available() and dist.is_initialized()):
            return cls(tasks)
        if tasks < dist.get_world_size():
            raise ValueError(f"{dist.get_world_size()} processes need as many tasks or more; got {tasks}.")
        return cls(tasks, dist.get_rank(), dist.get_world_size())

    @property
    def share(self) -> range:
        """The indices, among all the tasks, of this rank's own."""
        return range(self.rank * self.tasks // self.size, (self.rank + 1) * self.tasks // self.size)

    def sum(self, array: np.ndarray | float) -> np.ndarray:
        """The sum of every rank's array."""
        total = np.array(array, dtype=float, order="C")
        if self.size > 1:
            import torch

            self.sent += total.nbytes
            torch.distributed.all_reduce(torch.from_numpy(total))
        return total

    def gather(self, items: list[T]) -> list[T]:
        """Every rank's items, in the order of the ranks."""
        if self.size == 1:
            return items
        import torch

        self.sent += len(pickle.dumps(items))
        parts: list[list[T]] = [[] for _ in range(self.size)]
        torch.distributed.all_gather_object(parts, items)
        return [item for part in parts for item in part]
