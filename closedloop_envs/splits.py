"""The parameters of a family, and the distributions from which its members are drawn."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from closedloop_envs.checks import choice

SPLITS = ("train", "test", "beyond")
# Each range is cut into this many equal bands. "train" draws from the even bands, and "test" from the odd ones.
BANDS = 1000
# "beyond" leaves a range by up to this share of its width.
REACH = 0.25
# It always takes one parameter out of its range, and each of the others with this probability.
CHANCE_OUTSIDE = 0.25


class Parameter(NamedTuple):
    """One physical parameter of a `Family` or of `Equations`, in the plant's own units.

    default: the value that is used when none is given.
    low, high: the usual range. `sample_tasks` draws uniformly from it, and `Equations` takes its prior from it.
    valid: the open interval of the values that are possible at all, such as (0, inf) for a mass.
    """

    default: float
    low: float
    high: float
    valid: tuple[float, float] = (-np.inf, np.inf)


class Split:
    """A distribution of a family's parameters. Calling it with (rng, n) draws n members, as (n, parameters).

    None is uniform in the ranges. "train" and "test" fill the ranges too, but from bands that do not overlap, so they
    never share a member. "beyond" takes one or more parameters out of their ranges. It goes at most half of the way
    to the edge of `valid`, or to zero, so that a mass or a friction keeps its sign and does not all but vanish.
    """

    def __init__(self, parameters: Mapping[str, Parameter], name: str | None) -> None:
        self.name = choice("The split", name, None, *SPLITS)
        table = np.reshape([(p.low, p.high, *p.valid) for p in parameters.values()], (-1, 4))
        self._low, self._high, floor, ceiling = table.astype(float).T
        self._width = self._high - self._low
        floor = np.where(self._low >= 0, np.maximum(floor, 0), floor)
        ceiling = np.where(self._high <= 0, np.minimum(ceiling, 0), ceiling)
        self._below = np.minimum(REACH * self._width, (self._low - floor) / 2).clip(0)
        self._above = np.minimum(REACH * self._width, (ceiling - self._high) / 2).clip(0)
        self._can_leave = self._below + self._above > 0
        if name is not None and not np.any(self._can_leave if name == "beyond" else self._width):
            raise ValueError(
                f"The split {name!r} needs a parameter with low < high, whose valid range is wider still for "
                f"'beyond'; got {dict(parameters)}."
            )

    def __call__(self, rng: np.random.Generator, n: int) -> np.ndarray:
        if self.name is None:
            return rng.uniform(self._low, self._high, (n, len(self._low)))
        # Each split reads its own random numbers, or equal seeds would give members that are almost equal.
        train, test, inside, outside, lottery, chance = rng.random((n, 6, len(self._low))).swapaxes(0, 1)
        if self.name == "beyond":
            lottery = np.where(self._can_leave, lottery, -1.0)
            leaves = (lottery == lottery.max(axis=1, keepdims=True)) | (self._can_leave & (chance < CHANCE_OUTSIDE))
            excess = outside * (self._below + self._above) - self._below
            beyond = np.where(excess < 0, self._low, self._high) + excess
            return np.where(leaves, beyond, self._low + self._width * inside)
        pair, within = np.divmod((train if self.name == "train" else test) * (BANDS // 2), 1.0)
        return self._low + self._width * (2 * pair + (self.name == "test") + within) / BANDS


class Listed:
    """A list of members, as an (n, parameters) table. Calling it with (rng, n) draws n of them.

    One draw repeats no member until it has used them all.
    """

    def __init__(self, table: np.ndarray) -> None:
        self._table = table

    def __call__(self, rng: np.random.Generator, n: int) -> np.ndarray:
        members = len(self._table)
        return self._table[np.resize(rng.choice(members, min(n, members), replace=False), n)]
