"""Learned plants in the form that envs and planners step fastest: one for a whole batch, or one for each row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from closedloop_envs.channels import Channels, split
from closedloop_envs.delay import Delayed
from closedloop_envs.system import System
from metaici.codegen.program import OneRow, Program
from metaici.operators.network import NetworkPlant
from metaici.systems.compiled import Compiled
from metaici.systems.loops import split_delay


def batched(plants: Sequence[System], structures: Sequence[System] = (), y: np.ndarray | None = None) -> System:
    """Return one `System` that steps row i of a batch with plants[i], or every row with the only plant given.

    If the plants may have any of several `structures`, the states are padded to the longest. y is any valid output.
    """
    if len(structures) > 1:
        rows = _PlantPerRow(plants, max(len(structure.init(y)) for structure in structures))
        rows.init(np.array([y] * len(plants)))  # Learns the width of each state, for rows that are under way.
        return rows
    if len(plants) > 1 and isinstance(first := plants[0], NetworkPlant):  # Draws differ only in these.
        own = {name: np.stack([plant.params[name] for plant in plants]) for name in ("context", "head")}  # type: ignore[attr-defined]
        return NetworkPlant(first.params | own, first.constants)
    forms = {(getattr(core, "equations", None), *dead_times) for core, dead_times in map(split_delay, plants)}
    if len(forms) == 1 and isinstance(split_delay(plants[0])[0], Compiled):
        return _SharedEquations(plants)
    return plants[0] if len(plants) == 1 else _PlantPerRow(plants)


class _PlantPerRow:
    """Several plants as one system, in which plant i steps row i of the batch. States are padded to `width`."""

    def __init__(self, plants: Sequence[System], width: int | None = None) -> None:
        self.plants, self.width = plants, width
        self.widths: list[int | None] = [None] * len(plants)
        self.queue_length = getattr(plants[0], "queue_length", 0) if width is None else 0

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


class _CompiledStep(NamedTuple):
    """The compiled step that a batch of plants with the same equations shares."""

    program: Program
    weights: np.ndarray  # a row for each plant
    columns: list[int]  # those of (x, queue, u) that the program reads
    copies: int  # how many of the first states are the output, or 0
    one_row: OneRow


class _SharedEquations(_PlantPerRow):
    """Compiled plants with the same equations and dead times, which one call steps together."""

    def __init__(self, plants: Sequence[System]) -> None:
        super().__init__(plants)
        self._steps: dict[int, _CompiledStep | None] = {}

    def _prepare(self, given: np.ndarray, nu: int) -> _CompiledStep | None:
        """Compile the step for rows of (x, delayed inputs, u) like `given`, or return None if that is not possible."""
        cores: list[Compiled] = [split_delay(plant)[0] for plant in self.plants]  # type: ignore[misc]
        plant = self.plants[0]
        n, found = given.shape[1] - nu - self.queue_length, None
        columns = [*range(n), *(n + tap for tap in (plant.taps if isinstance(plant, Delayed) else range(nu)))]
        step, output = (
            cores[0].program("step", given[:, :n], given[:, columns[n:]]),
            cores[0].program("output", given[:, :n]),
        )
        if step and output:
            weights = np.concatenate([step.given(core.theta) for core in cores])
            found = _CompiledStep(step, weights, columns, output.copies, OneRow(step, weights[:1]))
        return self._steps.setdefault(given.shape[1], found)

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        width = x.shape[-1] + v.shape[-1]
        given = np.ascontiguousarray(np.concatenate([x, v], axis=-1, dtype=float).reshape(-1, width))
        if not (step := self._steps.get(width) or self._prepare(given, v.shape[-1])):
            return super().step(x, v)
        if not self.queue_length:
            return step.program.evaluate(step.weights, given).reshape(x.shape)
        moved = step.program.evaluate(step.weights, given.take(step.columns, 1))
        return np.concatenate([moved, given[:, moved.shape[1] + v.shape[-1] :]], axis=1).reshape(x.shape)

    def step_channels(self, x: Channels, u: Channels) -> tuple[Channels, Channels]:
        given, single = [*x, *u], not isinstance(u[0], np.ndarray)
        step = self._steps.get(len(given)) or self._prepare(np.column_stack(given), len(u))
        if step and step.copies:
            read = [given[i] for i in step.columns]
            moved = step.one_row(read) if single else step.program.evaluate(step.weights, np.array(read).T.copy()).T
            return [*moved, *given[len(moved) + len(u) :]], moved[: step.copies]
        rows = np.column_stack(given)
        y = self.output(states := self.step(rows[:, : len(x)], rows[:, len(x) :]))
        return split(states), split(y)
