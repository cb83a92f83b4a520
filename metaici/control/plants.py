"""Learned plants in the form that envs and planners step fastest: one for a whole batch, or one for each row."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from closedloop_envs.channels import Channels
from closedloop_envs.system import System
from metaici.codegen.program import Program
from metaici.systems.compiled import Compiled
from metaici.systems.loops import split_delay


def batched(plants: Sequence[System], structures: Sequence[System] = (), y: np.ndarray | None = None) -> System:
    """One plant, for any batch; or several, of which plant i takes row i.

    If they may be of any of several `structures`, each state is padded to the widest that those have at the output y.
    """
    if len(structures) > 1:
        return _Rows(plants, max(len(structure.init(y)) for structure in structures))
    forms = {(getattr(core, "equations", None), *dead_times) for core, dead_times in map(split_delay, plants)}
    if len(forms) == 1 and isinstance(split_delay(plants[0])[0], Compiled):
        return _Alike(plants)
    return plants[0] if len(plants) == 1 else _Rows(plants)


class _Rows:
    def __init__(self, plants: Sequence[System], width: int | None = None) -> None:
        self.plants, self.width = plants, width
        self.widths: list[int | None] = [None] * len(plants)

    def init(self, y0: np.ndarray) -> np.ndarray:
        states = self._each("init", y0)
        self.widths = [x.shape[-1] for x in states]
        return self._pad(states)

    def output(self, x: np.ndarray) -> np.ndarray:
        outputs = self._each("output", x)
        return outputs[0] if len(outputs) == 1 else np.stack(outputs)

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self._pad(self._each("step", x, v))

    def _each(self, method: str, *arrays: np.ndarray) -> list[np.ndarray]:
        parts = [arrays] if len(self.plants) == 1 else zip(*arrays, strict=True)
        return [
            getattr(plant, method)(first if method == "init" else first[..., :width], *rest)
            for plant, width, (first, *rest) in zip(self.plants, self.widths, parts, strict=True)
        ]

    def _pad(self, states: list[np.ndarray]) -> np.ndarray:
        if self.width is not None:
            states = [np.concatenate([x, np.zeros((*x.shape[:-1], self.width - x.shape[-1]))], axis=-1) for x in states]
        return states[0] if len(states) == 1 else np.stack(states)


class _Alike(_Rows):
    """Compiled plants of the same equations and dead times, which one call steps together."""

    def __init__(self, plants: Sequence[System]) -> None:
        super().__init__(plants)
        self._compiled: dict[int, tuple[Program, np.ndarray, np.ndarray, int] | None] = {}

    @cached_property
    def _cores(self) -> list[Compiled]:
        return [split_delay(plant)[0] for plant in self.plants]  # type: ignore[misc]

    def _prepare(self, given: np.ndarray, nu: int) -> tuple[Program, np.ndarray, np.ndarray, int] | None:
        """The step, its weights, the columns of (x, queue, u) that it reads, and how many states are the output."""
        dead_times, core = np.resize(split_delay(self.plants[0])[1], nu), self._cores[0]
        n = given.shape[1] - nu * (1 + dead_times.max())
        columns = np.append(np.arange(n), n + nu * (dead_times.max() - dead_times) + np.arange(nu))
        step, output = core.program("step", given[:, :n], given[:, -nu:]), core.program("output", given[:, :n])
        if step is None or output is None:
            return None
        return step, np.concatenate([step.given(each.theta) for each in self._cores]), columns, output.copies

    def _step(self, given: np.ndarray, nu: int) -> tuple[np.ndarray, int]:
        if given.shape[1] not in self._compiled:
            self._compiled[given.shape[1]] = self._prepare(given, nu)
        if (found := self._compiled[given.shape[1]]) is None:
            return super().step(given[:, :-nu], given[:, -nu:]), 0
        step, weights, columns, copies = found
        if len(columns) == given.shape[1]:
            return step.evaluate(weights, given), copies
        return np.concatenate([step.evaluate(weights, given.take(columns, 1)), given[:, len(columns) :]], 1), copies

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        given = np.concatenate([x, v], axis=-1, dtype=float)
        return self._step(np.ascontiguousarray(given.reshape(-1, given.shape[-1])), v.shape[-1])[0].reshape(x.shape)

    def step_channels(self, x: Channels, u: Channels) -> tuple[Channels, Channels]:
        given = np.array([*x, *u], dtype=float)
        moved, copies = self._step(given[None] if given.ndim == 1 else given.T.copy(), len(u))
        y = moved[:, :copies] if copies else self.output(moved)
        return (moved[0].tolist(), y[0].tolist()) if given.ndim == 1 else (moved.T, y.T)
