"""The data of one output, in scaled units, with y averaged over blocks of rows.

A likelihood of single rows listens mostly to the highest frequencies, where a real log holds rounding, crosstalk and
little of the plant. Blocks of a fraction of the dead time keep all that a loop can act on, and cost far less. The
plant's response is still computed row by row, and is averaged in the same way.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from metaici.estimation.windows import Table
from metaici.operators.contract import Arrays

# No error is taken to be smaller than this share of y's spread, or parts would be added to fit a simulator's rounding.
LEAST_ERROR = 3e-4
# A variance this many times the sensor's stands for "unknown". More would lose the filter's precision.
MOST_VARIANCE = 1e9
# The cache of filters and responses is emptied when it has this many entries.
CACHED = 100

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Record:
    """One output along stretches of a log, which lie end to end and are each cut to a whole number of blocks.

    units: the scales of the operator.
    size: the number of rows in a block.
    tolerance: errors of a row that are below this share of y's range are not worth explaining.
    clues: signals along the table's rows that show a load. They follow the plant's inputs, as further ones.
    input_load: a load along the table's rows that is known to add to the first input, in its scaled units.
    """

    table: Table
    units: Arrays
    output: int
    size: int = 1
    tolerance: float = 0.0
    clues: tuple[np.ndarray, ...] = ()
    input_load: np.ndarray | float = 0.0
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def main(self) -> int:
        """The input along whose path the loads act."""
        return self.output if self.output < self.table.driven else 0

    @cached_property
    def ends(self) -> np.ndarray:
        """The row at which each stretch starts, and then the number of rows."""
        return np.unique(np.append(0, np.cumsum((self.table.steps + 1) // self.size * self.size)))

    @cached_property
    def kept(self) -> np.ndarray:
        """Which rows of the table the blocks hold."""
        return self.table.age < np.repeat((self.table.steps + 1) // self.size * self.size, self.table.steps + 1)

    @cached_property
    def inputs(self) -> np.ndarray:
        """The (channels, rows) inputs, and then the `clues`."""
        u = (self.table.u - self.units["v_offset"]) / self.units["v_scale"]
        u[:, 0] += self.input_load
        return np.ascontiguousarray(np.vstack([u.T, *self.clues])[:, self.kept])

    @cached_property
    def weights(self) -> np.ndarray:
        """The (blocks, size) weights with which the measured rows of each block are averaged."""
        seen = self.table.seen[self.kept, self.output].reshape(-1, self.size)
        return seen / np.maximum(seen.sum(axis=1, keepdims=True), 1)

    @cached_property
    def y(self) -> np.ndarray:
        """The (blocks,) output, less its first value in each stretch. It is 0 where no row of a block was measured."""
        y = self.table.y[self.kept, self.output] / self.units["y_scale"][self.output]
        changes = y - np.repeat(y[self.ends[:-1]], np.diff(self.ends))
        return np.sum(changes.reshape(-1, self.size) * self.weights, axis=1)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gives, which must depend on this record and on the key alone."""
        if (value := self.cache.get(key)) is None:
            if len(self.cache) > CACHED:
                self.cache.clear()
            value = self.cache[key] = make()
        return value

    @property
    def least_delay(self) -> float:
        """The shortest dead time under which a block of u acts on later blocks only.

        Under a shorter one, the fit could explain y by the controller's answer to that same y.
        """
        return self.size - 1.0

    @cached_property
    def seen(self) -> np.ndarray:
        """Whether each block has a measured row."""
        return self.weights.sum(axis=1) > 0

    @cached_property
    def count(self) -> int:
        """The number of blocks that have a measured row."""
        return int(self.seen.sum())

    @cached_property
    def age(self) -> np.ndarray:
        """How many blocks of its stretch lie before each block."""
        return np.arange(len(self.y)) - np.repeat(self.ends[:-1], np.diff(self.ends) // self.size) // self.size

    @cached_property
    def first(self) -> np.ndarray:
        """Whether each block starts a stretch."""
        return self.age == 0

    @cached_property
    def duration(self) -> float:
        """The number of rows of a typical stretch."""
        return float(np.average(np.diff(self.ends), weights=np.diff(self.ends)))

    @cached_property
    def spread(self) -> float:
        """The standard deviation of y."""
        return float(np.std(self.y[self.seen])) or 1.0

    @cached_property
    def least_variance(self) -> float:
        """The least that the variance of the sensor's noise in a block can be.

        A sensor that rounds to steps of q errs by q^2 / 12, and that only averages out as often as its reading changes.
        Without this bound, a reading that stands still would pass for an exact one.
        """
        changes = max(1.0, self.size * np.mean(self._moves > 0)) if self.resolution else 1.0
        return float(self.resolution**2 / 12 / changes + (LEAST_ERROR * self.spread) ** 2)

    @cached_property
    def resolution(self) -> float:
        """The step to which the sensor rounds, if its reading often stands still, and else 0."""
        is_rounded = self._moves.any() and np.mean(self._moves == 0) > 0.1
        return float(np.quantile(self._moves[self._moves > 0], 0.05)) if is_rounded else 0.0

    @cached_property
    def _moves(self) -> np.ndarray:
        y = self.table.y[self.table.seen[:, self.output], self.output] / self.units["y_scale"][self.output]
        return np.abs(np.diff(y)).round(9)

    @cached_property
    def dither(self) -> np.ndarray:
        """The (1, blocks) white noise of the size of the `tolerance`, or no rows if that is 0.

        Its whitened squares add to those of the errors. So the filter is the one that y would need if it had this
        noise too, and yet the noise cannot move the estimate.
        """
        size = self.tolerance * np.ptp(self.table.y[:, self.output]) / self.units["y_scale"][self.output]
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (int(size > 0), len(self.y)))
        return size / np.sqrt(self.size) * signs

    @cached_property
    def wide_variance(self) -> float:
        """The variance of y, as a multiple of that of its noise. It is the prior variance of whatever is unknown."""
        bends = np.abs(np.diff(self.y[self.seen], 2))
        noise = np.mean(np.minimum(bends, np.quantile(bends, 0.9)) ** 2) / 5 if len(bends) else 0.0
        return float(
            min(self.spread**2 / max(noise + np.sum(self.dither**2) / len(self.y), self.least_variance), MOST_VARIANCE)
        )

    def logged_row(self, block: int) -> tuple[int, int]:
        """Return the stretch that holds this block, and the block's first row within it."""
        stretch = int(np.searchsorted(self.ends, block * self.size, side="right")) - 1
        return int(np.flatnonzero(self.table.steps + 1 >= self.size)[stretch]), int(self.age[block]) * self.size
