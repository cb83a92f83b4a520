"""A model's frequency response, and the gain, lags and dead time that come nearest to it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import count
from metaici._util.wording import plain
from metaici.models.base import LearnedPlant
from metaici.models.evaluation import DRAWS, band
from metaici.models.linearization import LinearPlant, linear_plant
from metaici.operators.process.operator import Process
from metaici.operators.process.shapes import SHAPES

# The relative error of the frequency response at which a simpler form is good enough.
TOLERANCE = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class ProcessModel:
    """One path of a plant as a gain, lags, a zero and a dead time, with times in seconds.

    G(s) = gain (lead s + 1) exp(-dead_time s) / prod (time_constant s + 1), and over s too if `integrating`.

    Times are in seconds, and the gain is in units of y per unit of u, and per second if `integrating`.

    time_constants: slowest first. An unstable pole has a negative one.
    dead_time: without the half sample that the hold adds.
    lead: 0 if there is no zero, and negative for an inverse response.
    damping: 1, unless the plant swings. Both time constants are then T in T^2 s^2 + 2 damping T s + 1.
    mismatch: the largest relative error against the full model's frequency response, over the band of the fit.
    intervals: "gain", "time_constants" and "dead_time" -> (low, high), each shaped like the figure, with a chance of
        90%. An infinite bound says that the plant may never settle. Empty if the model has no posterior.
    """

    gain: float
    time_constants: np.ndarray
    dead_time: float
    integrating: bool
    lead: float
    damping: float
    mismatch: float
    intervals: dict[str, tuple] = field(default_factory=dict)

    @property
    def form(self) -> str:
        """The form in words, such as "one lag and dead time"."""
        parts = ["an integrator"] * self.integrating + [[], ["one lag"], ["two lags"]][len(self.time_constants)]
        parts = ["a swinging pair of poles"] if self.damping < 1 else parts
        return f"{', '.join(parts + ['a zero'] * bool(self.lead))} and dead time"

    @property
    def rows(self) -> list[tuple[str, str, str]]:
        """Return each figure's name, its value and any interval, as text."""

        def row(label: str, name: str, unit: str, i: int = 0) -> tuple[str, str, str]:
            value, *bounds = (np.ravel(v)[i] for v in (getattr(self, name), *self.intervals.get(name, ())))
            return label, plain(value, 4) + unit, " to ".join(plain(bound, 4) for bound in bounds)

        lags = 1 if self.damping < 1 else len(self.time_constants)
        return [
            row("gain", "gain", " per s" * self.integrating),
            *(row("time constant", "time_constants", " s", i) for i in range(lags)),
            *[row("damping", "damping", "")] * (self.damping < 1),
            *[row("lead", "lead", " s")] * bool(self.lead),
            row("dead time", "dead_time", " s"),
        ]

    @property
    def remarks(self) -> list[str]:
        """Return sentences on what the figures leave out."""
        unstable = self.damping < 0 or bool((self.time_constants < 0).any())
        rough = f"This form is up to {self.mismatch:.0%} off the full model's frequency response."
        return ["The model is unstable without its controller."] * unstable + [rough] * (self.mismatch > TOLERANCE)

    def __repr__(self) -> str:
        rows = [f"  {name:<15}{value:<20}{bounds and f'(90%: {bounds})'}".rstrip() for name, value, bounds in self.rows]
        return "\n".join([f"Process model: {self.form}", *rows, *self.remarks])


class _Fit(NamedTuple):
    """A batch of low-order transfer functions that were fitted to frequency responses.

    (1 + lead s) exp(-dead_time s) / (c0 + c1 s + c2 s^2), in samples, for each of N responses.
    """

    denominator: np.ndarray  # (3, N)
    lead: np.ndarray
    dead_time: np.ndarray
    mismatch: np.ndarray


def process_model(model: LearnedPlant, y: ArrayLike | None, output: int, input: int) -> ProcessModel:
    """Return the simplest gain, lags, zero and dead time that match one path of the model at the output y."""
    for name, index, channels in (("output", output, model.ny), ("input", input, model.nu)):
        if count(name, index, least=0) >= channels:
            raise ValueError(f"{name} must be below {channels}, the model's number of {name}s; got {index}.")
    draws = model.sample(DRAWS) if model.has_posterior else []
    # From here on, the model itself is entry 0 of each array, and its draws follow.
    plants = [linear_plant(each, y).path(output, input) for each in (model, *draws)]
    rows = int(model.profile.longest)
    angles = _band(plants[0], rows)
    responses = np.array([plant.response(angles)[:, 0, 0] for plant in plants])
    if not np.all(abs(responses[0]) > 0):
        raise ValueError(f"In this model, input {input} does not move output {output} at that operating point.")
    delays = np.concatenate([plant.input_dead_times for plant in plants])
    stable = bool(abs(np.linalg.eigvals(plants[0].a)).max() < 1 + angles[0])

    # A second lag that the data have proved is reported, though one lag and more dead time may come near it.
    paths = (model.operator.paths or ()) if isinstance(model.operator, Process) else ()
    has_two = any(path[:2] == (output, input) and SHAPES[path.shape].order > 1 for path in paths)
    lags, start = _simplest(responses[0], angles, delays[0], stable, has_two)
    fit = _fit(responses, angles, delays, lags, start, stable)
    gain, times, damping, integrating = _factors(fit.denominator, angles[0], rows)
    figures = {
        "gain": gain / model.dt if integrating else gain,
        "time_constants": times[:, int(integrating) : lags] * model.dt,
        "dead_time": fit.dead_time * model.dt,
    }
    intervals = {name: _interval(values) for name, values in figures.items() if draws}
    if draws:
        # Most draws' dead times are whole samples, and the plant's need not be. A `Process` interpolates between
        # samples, which is right to about a tenth of one.
        (low, high), slack = intervals["dead_time"], (0.1 if paths else 0.5) * model.dt
        intervals["dead_time"] = max(low - slack, 0.0), high + slack
    gain, times, dead_time = (values[0] for values in figures.values())
    lead, mismatch = float(fit.lead[0] * model.dt), float(fit.mismatch[0])
    return ProcessModel(float(gain), times, float(dead_time), integrating, lead, damping, mismatch, intervals)


def _band(plant: LinearPlant, rows: int) -> np.ndarray:
    """Return the angles from half a cycle in the longest record up to 180 degrees of lag, where loops act."""
    lowest, highest = plant.lowest_angle(rows), plant.phase_crossover(rows)
    return np.geomspace(min(lowest, highest / 10), highest, 24)


def _simplest(
    response: np.ndarray, angles: np.ndarray, delay: int, stable: bool, has_two: bool
) -> tuple[int, float | None]:
    """Return the number of lags, and the lead if a zero is needed. A richer form must be clearly better."""
    forms, misses = [], []
    # A zero is found only from a start near it.
    for lags, leads in (1, None), (2, None), (2, np.outer([1, -1], 1 / angles[::3]).ravel()):
        starts = 1 if leads is None else len(leads)
        fit = _fit(np.tile(response, (starts, 1)), angles, np.full(starts, delay), lags, leads, stable)
        # A zero far below the band is one at the origin, which leaves no gain to report.
        mismatch = np.where(abs(fit.lead) * angles[0] < 1 / TOLERANCE, fit.mismatch, np.inf)
        forms.append((lags, None if leads is None else fit.lead[mismatch.argmin()]))
        misses.append(np.inf if has_two and lags == 1 else mismatch.min())
    return forms[np.argmax(np.array(misses) <= max(TOLERANCE, 1.25 * min(misses)))]


def _fit(
    responses: np.ndarray, angles: np.ndarray, delays: np.ndarray, lags: int, start: ArrayLike | None, stable: bool
) -> _Fit:
    """Fit a low-order transfer function with dead time to each of a batch of frequency responses.

    For each of the (N, angles) responses G, minimise over the angles

        |G exp(j angles dead_time) (c0 + c1 s + c2 s^2) / (1 + lead s) - 1|.

    That is linear in c. The dead time is sought on ever finer grids around each model's own `delays`, and at each the
    lead takes a Gauss-Newton step from `start`, which is None for no zero. With s = 2j tan(angle / 2), and the hold
    taken out of G, a sampled lag is matched exactly.
    """
    s, each, n = 2j * np.tan(angles / 2), np.arange(len(responses)), lags + 1
    unheld = responses * (1 + np.exp(1j * angles)) / 2
    lead, ratio = np.full(len(each), 0.0 if start is None else start), np.ones_like(responses)
    dead_time, reach = delays.astype(float), np.pi / angles[-1]
    for i, points in enumerate((17, 9, 9, *[5] * 11)):
        grid = np.maximum(dead_time[:, None] + reach * np.linspace(-1, 1, points), 0)
        advance, numerator = np.exp(1j * grid[..., None] * angles), 1 + lead[:, None] * s
        terms = (unheld / numerator)[..., None] * s[:, None] ** np.arange(n)  # (N, angles, n)
        size = n + (start is not None and i > 0)
        normal, right = np.zeros((*grid.shape, size, size)), np.zeros((*grid.shape, size))
        # The advance has modulus 1, so it drops out of the products among these terms.
        normal[..., :n, :n] = (terms.conj().swapaxes(1, 2) @ terms).real[:, None]
        right[..., :n] = (advance @ terms).real
        if size > n:
            slope = (-s * ratio / numerator).conj()[:, None]
            normal[..., n, :n] = normal[..., :n, n] = (advance * slope @ terms).real
            normal[..., n, n], right[..., n] = np.sum(abs(slope) ** 2, axis=-1), slope.real.sum(axis=-1)
        # The ridge is for a response of lower order than the form, in which a pole and a zero may cancel anywhere.
        solutions = np.linalg.solve(normal * (1 + 1e-12 * np.eye(size)), right[..., None])[..., 0]
        explained = np.sum(solutions * right, axis=-1)
        if stable and lags == 2:  # A fast unstable pole would pass for less dead time.
            explained -= len(angles) * (solutions[..., 1] * solutions[..., 2] < 0)
        best = each, explained.argmax(axis=1)
        c, lead = solutions[best][:, :n], lead + solutions[best][:, n:].sum(axis=1)
        ratio = advance[best] * np.einsum("nwk,nk->nw", terms, c) * numerator / (1 + lead[:, None] * s)
        dead_time, reach = grid[best], reach / 2
    return _Fit(np.pad(c.T, ((0, 2 - lags), (0, 0))), lead, dead_time, abs(1 / ratio - 1).max(axis=1))


def _factors(denominator: np.ndarray, lowest: float, rows: int) -> tuple[np.ndarray, np.ndarray, float, bool]:
    """Return the (N,) gains, the (N, 2) time constants in samples, the model's damping, and whether it integrates.

    It does if its slower pole lies far below the band, or if a record is too short to show that it settles and the
    draws leave that open.
    """
    c0, c1, c2 = denominator
    # c0 + c1 s + c2 s^2 = (c0 + q s) (1 + c2 / q s)
    q = (c1 + np.copysign(1, c1) * np.emath.sqrt(c1**2 - 4 * c0 * c2)) / 2 + 0j
    rate = c0 / q
    low, high = _interval(rate.real) if len(rate) > 1 else (-np.inf, np.inf)
    integrating = bool(abs(rate[0]) < TOLERANCE * lowest or (abs(rate[0]) < 1 / rows and low < 0 < high))
    with np.errstate(all="ignore"):
        # Undo the warping of s. A lag under half a sample stands for a pole at or left of z = 0.
        rates = np.column_stack([rate, q / c2])
        lags = np.where(abs(rates) < 2, 0.5 / np.arctanh(rates / 2), 0)
        gain = 1 / (q.real if integrating else c0)
    swings = lags.imag != 0
    times = np.where(swings, abs(lags), lags.real)
    if not integrating:  # A draw whose pole has crossed 0 lies beyond every finite gain and lag.
        crossed = (rate.real * rate[0].real < 0) & ~swings[:, 0]
        gain[crossed], times[crossed, 0] = np.inf * gain[0], np.inf * times[0, 0]
    return gain, times, float(np.cos(np.angle(lags[0, 0]))) if swings[0, 0] and not integrating else 1.0, integrating


def _interval(values: np.ndarray) -> tuple:
    """Return the interval that holds 90% of the draws, widened if need be to hold the model's own value."""
    low, high = (np.where(abs(v) > 1e200, np.copysign(np.inf, v), v) for v in band(list(values[1:]), 0.9))
    low, high = np.minimum(low, values[0]), np.maximum(high, values[0])
    return (low, high) if low.ndim else (float(low), float(high))
