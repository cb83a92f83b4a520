"""The path from one input to the output: an actuator, a dead time and a shape. Its gains enter linearly."""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from closedloop_envs.arrays import Array, join
from metaici.codegen.graph import traced_graph
from metaici.codegen.program import Program
from metaici.learners.process import kernels
from metaici.learners.process.parts import Part, Unknown
from metaici.learners.process.record import Record
from metaici.operators.process.actuator import Valve, curve_terms
from metaici.operators.process.shapes import SHAPES, SHORTEST_LAG, matrices_of

# A dead time may be up to this share of a stretch.
LONGEST_DEAD_TIME = 0.3
# A lead may be up to this many times the shorter lag. A longer one would only imitate a plant of lower order.
LONGEST_LEAD = 10.0
# Two short lags can trade off against each other without limit. This share of its size bounds the doubt of each.
LAG_DOUBT = 0.7
# Any path but the main one may be too weak to show its lag. This share of its rate keeps its draws stable.
WEAK_RATE_DOUBT = 0.3
# A few steps visit a few levels of u, and a curve can bend through any drift between those. So it costs more.
CURVE_PRICE = 2.0
# An integrator saves only this share of a parameter's price, since most plants do settle in the end.
RATE_PRICE = 0.6


@dataclass(frozen=True)
class Path(Part):
    """A transfer function of `shapes.SHAPES`, with its times in rows.

    input: which input it starts from.
    degree: that of the actuator's static curve. The path has one gain for each power of the input.
    valve: in the input's scaled units, or None for an actuator that follows freely.
    first_gap: how far the valve's stem is behind the input in the record's first row.
    """

    input: int
    shape: str
    delay: float
    rate: float = 0.0
    second: float = SHORTEST_LAG
    third: float = SHORTEST_LAG
    lead: float = 0.0
    degree: int = 1
    valve: Valve | None = None
    first_gap: float = 0.0

    def unknowns(self, record: Record) -> list[Unknown]:
        """List the dead time, and the parameters of the shape."""
        shape, rows = SHAPES[self.shape], record.duration
        lead = LONGEST_LEAD * self.second
        rate_doubt = 3.0 if self.input == record.main else WEAK_RATE_DOUBT
        known = {
            "rate": (self.rate + 1 / rows, 0.01 / rows, 1 / (SHORTEST_LAG * shape.equal_lags), rate_doubt),
            "second": (self.second, SHORTEST_LAG, rows, LAG_DOUBT),
            "third": (self.third, SHORTEST_LAG, rows, LAG_DOUBT),
            "lead": (abs(self.lead) + self.second, -lead, lead),
        }
        delay = Unknown("delay", record.size + self.response_time / 4, record.least_delay, LONGEST_DEAD_TIME * rows)
        return [delay, *(Unknown(name, *known[name]) for name in shape.parameters)]

    def complexity(self, record: Record) -> float:
        """Count the gains, the dead time, the shape's parameters, and a valve's band, slip and kind."""
        shape = SHAPES[self.shape]
        valve = 0 if self.valve is None else 2 + (self.valve.slip > 0)
        curve = CURVE_PRICE * (self.degree - 1)
        return curve + 2 + len(shape.parameters) - (1 - RATE_PRICE) * (not shape.integrates) + valve

    @property
    def values(self) -> dict[str, float]:
        """The parameters of the shape."""
        return {name: getattr(self, name) for name in SHAPES[self.shape].parameters}

    @property
    def response_time(self) -> float:
        """About the rows that pass before y moves the right way in earnest. No loop can act any faster."""
        values, n = self.values, SHAPES[self.shape].equal_lags
        lags = values.get("second", 0.0) + values.get("third", 0.0)
        return float(self.delay + 0.5 + max(lags - values.get("lead", 0.0), 0) + (n - 1) / (2 * n * self.rate + 1e-9))

    def matrices(self, size: int = 1) -> tuple[np.ndarray, ...]:
        """Return f, g and h of x+ = f x + g w,  y = h x, for steps of `size` rows and without the dead time."""
        values = self.rate * size, self.second / size, self.third / size, self.lead / size
        return _matrices(self.shape, values)

    def responses(self, record: Record, was_off: bool, positions: np.ndarray | None = None) -> np.ndarray:
        """Return the (degree, blocks) responses to each power of the actuator's position.

        was_off: whether u was 0 before each stretch. Otherwise it had its first value.
        positions: (candidates, rows), to be used in place of the path's own. Each gives `degree` responses in turn.
        """
        if positions is None:
            positions = record.cached((self.input, self.valve, self.first_gap), lambda: self._positions(record))
        before = self.terms_before(record, was_off, positions[:, record.ends[:-1]])
        signals = self._terms(record, positions), before
        return kernels.respond(*self.matrices(), float(self.delay), *signals, record.ends, record.weights)

    def _positions(self, record: Record) -> np.ndarray:
        if self.valve is None:
            return record.inputs[[self.input]]
        return stems(record, self.input, np.array([[*self.valve, self.first_gap]]))

    def terms_before(self, record: Record, was_off: bool, first: np.ndarray) -> np.ndarray:
        """Return the powers of the position before each stretch, given the (candidates, stretches) first positions."""
        if was_off and self.input < record.table.driven:
            first = np.full_like(first, -record.units["v_offset"][self.input] / record.units["v_scale"][self.input])
        return self._terms(record, first)

    def _terms(self, record: Record, positions: np.ndarray) -> np.ndarray:
        if self.degree == 1:
            return np.ascontiguousarray(positions)
        low, high = record.units["v_range"][:, self.input]
        terms = curve_terms(positions, low, high, self.degree)
        return np.ascontiguousarray(np.stack(terms, axis=1).reshape(-1, positions.shape[1]))


@lru_cache(256)
def _matrices(shape: str, numbers: tuple[float, ...]) -> tuple[np.ndarray, ...]:
    values = dict(zip(("rate", "second", "third", "lead"), numbers, strict=True))
    return matrices_of(SHAPES[shape], {name: values[name] for name in SHAPES[shape].parameters})


def stems(record: Record, channel: int, valves: np.ndarray) -> np.ndarray:
    """Return the (valves, rows) stem positions under one input, for rows of (band, slip, slides, first_gap)."""
    program, found = _valve_program(), []
    for i, u in enumerate(np.split(record.inputs[channel], record.ends[1:-1])):
        start = np.column_stack([u[0] - valves[:, 3] * (i == 0), np.zeros(len(valves)), valves[:, :3]])
        inputs = np.broadcast_to(u[:, None], (len(valves), len(u), 1))
        found.append(program.scan(program.given(np.zeros(0)), start, inputs)[..., 0])
    return np.hstack(found)


@cache
def _valve_program() -> Program:
    """Return `Valve.move` as machine code. The valve's figures are part of the state, so one call runs many."""

    def step(x: Array, u: Array, _: Array) -> Array:
        return join(*Valve(x[..., 2:3], x[..., 3:4], x[..., 4:]).move(x[..., :1], x[..., 1:2], u), x[..., 2:])

    return Program(*traced_graph(step, [5, 1, 0], 0))
