"""How loops disturb each other: the matrix of process models, and Bristol's relative gain array (RGA).

The relative gain of a pair is its static gain with the other loops in manual, over that with them in automatic:

    RGA = G(0) * inverse(G(0))',    element by element.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.optimize

from closedloop_envs.controllers import PID, Gain
from metaici.models.description import channel_names
from metaici.models.linearization import linear_plant
from metaici.models.model import Model
from metaici.models.process import ProcessModel
from metaici.tuning.forms import Units
from metaici.tuning.sections import Section, aligned, number

DRAWS = 40
# Outside these relative gains, single loops work poorly. Below 0.5 the other loops do more than the loop's own input.
LOWEST, HIGHEST = 0.5, 5.0


def relative_gains(gains: np.ndarray) -> np.ndarray:
    """Return the RGA of (..., n, n) frequency responses near 0. It does not depend on units, nor on integrators."""
    rows = gains / (abs(gains).max(axis=-1, keepdims=True) + 1e-300)
    scaled = rows / (abs(rows).max(axis=-2, keepdims=True) + 1e-300)
    return (scaled * np.linalg.pinv(scaled).mT).real


def best_pairing(rga: np.ndarray) -> list[int]:
    """Return the input for each output that keeps the relative gains positive and nearest to 1."""
    distance = np.where(rga > 0, abs(np.log(abs(rga) + 1e-12)), 1e3)
    return scipy.optimize.linear_sum_assignment(distance)[1].tolist()


def static_gains(model: Model) -> np.ndarray:
    """Return the (ny, driven inputs) response of the model at a frequency near 0."""
    return linear_plant(model).response(np.array([1e-7]))[0, :, : model.nu - model.disturbances]


@dataclass(frozen=True, eq=False)
class Coupling:
    """The coupling of a plant with as many driven inputs as outputs, which prints itself.

    rga: (ny, nu), the relative gains. `low` and `high` bound their 90% intervals.
    pairing: the input that the controller gives each output, or None if it is not made of single loops.
    best: the pairing that the RGA suggests.
    """

    rga: np.ndarray
    low: np.ndarray
    high: np.ndarray
    pairing: list[int] | None
    best: list[int]
    outputs: list[str]
    inputs: list[str]

    @classmethod
    def of(cls, model: Model, controller: Any) -> "Coupling":
        """Return the coupling of a square model under a controller."""
        draws = model.sample(DRAWS) if model.has_posterior else []
        rgas = relative_gains(np.array([static_gains(each) for each in (model, *draws)]))
        (outputs, inputs), pairing = channel_names(model), None
        if isinstance(controller, PID | Gain):
            pid = controller if isinstance(controller, PID) else PID(controller.k, dt=model.dt)
            used = pid.gains(model.ny).any(axis=0)
            if np.all(used.sum(axis=0) == 1) and np.all(used.sum(axis=1) == 1):
                pairing = used.argmax(axis=0).tolist()
        low, high = np.quantile(rgas, [0.05, 0.95], axis=0)
        return cls(rgas[0], low, high, pairing, best_pairing(rgas[0]), outputs, inputs[: model.ny])

    @property
    def warning(self) -> str:
        """What is wrong with the pairing, and what to do about it; or nothing."""
        pairs = [pair for pair in enumerate(self.pairing or ()) if not LOWEST <= self.rga[pair] <= HIGHEST]
        if not pairs:
            return ""
        i, j = pair = min(pairs, key=lambda pair: self.rga[pair])
        if self.rga[pair] < 0:
            effect = "Its gain changes sign when the other loops close, so putting one in manual can make it unstable."
        elif self.rga[pair] < LOWEST:
            effect = f"{self.outputs[i]} moves more through the other loops than through its own input."
        else:
            effect = "The loops work against each other, and need large moves for a small effect."
        remedy = "No other pairing is better: consider decoupling or MPC."
        if self.best != self.pairing:
            remedy = (
                f"Pair {' and '.join(f'{self.outputs[y]} with {self.inputs[u]}' for y, u in enumerate(self.best))}."
            )
        unsure = self.high[pair] >= LOWEST and self.low[pair] <= HIGHEST
        return (
            f"The pairing {'may be' if unsure else 'is'} poor: the relative gain from {self.inputs[j]} to "
            f"{self.outputs[i]} is {number(self.rga[pair])}. {effect} {remedy}"
        )

    def section(self, units: Units, processes: Mapping[tuple[int, int], ProcessModel]) -> Section:
        """Return a row for each (output, input) pair, with its process model and its relative gain."""
        table = [["", "Gain", f"Lags, {units.time}", f"Dead time, {units.time}", "Relative gain", "90% interval"]]
        for i, j in np.ndindex(self.rga.shape):
            cells = ["-"] * 3
            if process := processes.get((i, j)):
                lags = ", ".join(map(number, process.time_constants / units.seconds)) or "-"
                cells = [
                    number(process.gain) + " per s" * process.integrating,
                    lags,
                    number(process.dead_time / units.seconds),
                ]
            paired = " (paired)" * bool(self.pairing and self.pairing[i] == j)
            interval = f"{number(self.low[i, j])} to {number(self.high[i, j])}" if np.any(self.low < self.high) else "-"
            table.append([f"{self.inputs[j]} to {self.outputs[i]}{paired}", *cells, number(self.rga[i, j]), interval])
        sentences = [
            "A relative gain is a pair's gain with the other loops in manual, over its gain with them in automatic. "
            f"At 1 they do not affect it; from {LOWEST:g} to {HIGHEST:g} single loops work."
        ]
        sentences += [self.warning or "The pairing is sound."] if self.pairing else []
        data = {
            name: getattr(self, name)
            for name in ("outputs", "inputs", "rga", "low", "high", "pairing", "best", "warning")
        }
        return Section("coupling", "Coupling of the loops", sentences, table, data=data, action=self.warning)

    def __repr__(self) -> str:
        rows = [[name, *map(number, row)] for name, row in zip(self.outputs, self.rga, strict=True)]
        return f"{aligned([['Relative gain', *self.inputs], *rows])}\n{self.warning}".rstrip()
