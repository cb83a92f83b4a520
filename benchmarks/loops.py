"""Seeded process loops under PI control, each with the true plant beside its log.

Time is counted in samples here, and frequency in radians per sample. Only the episode knows the sample time.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg
import scipy.signal
import scipy.sparse
import scipy.sparse.linalg

import metaici

# The counts have no common factor, so consecutive seeds go through every pair.
KINDS = ("lag", "two lags", "inverse", "level", "three lags", "swinging")
LOADS = ("none", "drift", "steps", "walk", "periodic")
ANGLES = np.geomspace(2e-5, np.pi, 600)


@dataclass(frozen=True)
class Path:
    """G(s) = gain (lead s + 1) / prod (lag s + 1), from one input to one output.

    A pair of complex lags swings, and an infinite lag stands for the factor s of an integrator.
    """

    gain: float
    lags: tuple[complex, ...]
    lead: float = 0.0

    def sampled(self, dead_time: float) -> tuple[np.ndarray, np.ndarray]:
        """b and a of the exact y = b(1/z) / a(1/z) u[k - floor(dead_time)], under a zero-order hold."""
        denominator = np.ones(1)
        for lag in self.lags:
            denominator = np.convolve(denominator, [1, 0] if np.isinf(lag) else [lag, 1])
        a, b, c, _ = scipy.signal.tf2ss(self.gain * np.trim_zeros(np.array([self.lead, 1]), "f"), denominator.real)
        n, held = len(a), np.block([[a, b], [0 * c, 0]])
        whole, late = scipy.linalg.expm(held)[:n], scipy.linalg.expm((1 - dead_time % 1) * held)[:n, n:]
        # The newer input acts for the end of the sample, and the older one before that.
        (newer, poles), (older, _) = (scipy.signal.ss2tf(whole[:, :n], g, c, 0) for g in (late, whole[:, n:] - late))
        return np.r_[newer[0], 0] + np.r_[0, older[0]], np.r_[poles, 0]


@dataclass(frozen=True)
class Plant:
    """y_i = sum_j paths[i][j] u_j(t - dead_times[j])."""

    kind: str
    paths: list[list[Path]]
    dead_times: np.ndarray

    @cached_property
    def polynomials(self) -> np.ndarray:
        """(2, ny, nu, taps): b and a of each path."""
        sampled = [[path.sampled(late) for path, late in zip(row, self.dead_times, strict=True)] for row in self.paths]
        return np.moveaxis(np.array(sampled), 2, 0)

    @cached_property
    def response(self) -> np.ndarray:
        """(len(ANGLES), ny, nu)."""
        b, a = self.polynomials @ np.exp(-1j * np.outer(np.arange(self.polynomials.shape[-1]), ANGLES))
        return np.moveaxis(b / a, -1, 0) * np.exp(-1j * ANGLES[:, None, None] * np.floor(self.dead_times))

    def loop_gain(self, kp: np.ndarray, ki: np.ndarray) -> np.ndarray:
        """L = G (kp + ki / (1 - 1/z)), with a PI for each pair of output and input."""
        return self.response * (kp + ki / (1 - np.exp(-1j * ANGLES))[:, None, None])

    def band(self, kp: np.ndarray, ki: np.ndarray) -> slice:
        """The ANGLES that decide what a retuned loop does: a fifth of the crossover, up to 180 degrees of lag."""
        own = np.diagonal(self.loop_gain(kp, ki), axis1=1, axis2=2)
        crossover = ANGLES[np.argmax(abs(own) < 1, axis=0)]
        beyond = (np.unwrap(np.angle(own), axis=0) < -np.pi) & (ANGLES[:, None] > crossover)
        beyond[-1] = True
        return slice(np.searchsorted(ANGLES, crossover.min() / 5), np.argmax(beyond, axis=0).max())


@dataclass(frozen=True)
class Loop:
    """A log and its truth. `band` is the part of ANGLES on which a model is judged."""

    label: str
    plant: Plant
    episode: metaici.Episode
    band: slice

    @property
    def order(self) -> int:
        return len(self.plant.paths[0][0].lags)

    @property
    def delay(self) -> int:
        """The first input's dead time, in whole samples."""
        return int(self.plant.dead_times[0])

    @property
    def angles(self) -> np.ndarray:
        return ANGLES[self.band][::4]

    def error(self, response: np.ndarray) -> float:
        """The largest |response - G| / |G| on `angles`. With several channels these are spectral norms."""
        true = self.plant.response[self.band][::4]
        if not np.isfinite(response).all():
            return np.inf
        miss, size = np.linalg.norm([np.reshape(response, true.shape) - true, true], 2, axis=(2, 3))
        return float(np.max(miss / size))


def response_of(model: metaici.Model, angles: np.ndarray) -> np.ndarray:
    """C (z - A)^-1 B + D of `model.linearize()`, as (len(angles), ny, nu). A dead time makes A large and sparse."""
    plant = model.linearize()
    a, eye = scipy.sparse.csc_matrix(plant.A), scipy.sparse.identity(len(plant.A), format="csc")
    states = [scipy.sparse.linalg.splu(z * eye - a).solve(plant.B.astype(complex)) for z in np.exp(1j * angles)]
    return plant.C @ np.array(states) + plant.D


def draw(seed: int, kinds: tuple[str, ...] = KINDS, rows: int | None = None) -> Loop:
    """A loop with one input and one output."""
    rng = np.random.default_rng([1, seed])
    kind, slow = kinds[seed % len(kinds)], _log_uniform(rng, 8, 120)
    path = _path(rng, kind, rng.choice([1, 1, -1]) * _log_uniform(rng, 0.4, 4), slow)
    plant = Plant(kind, [[path]], _dead_times(rng, slow, 1))
    return _logged(rng, plant, LOADS[seed % len(LOADS)], rng.choice([0.2, 1.0, 10.0]), rows)


def draw_pair(seed: int) -> Loop:
    """Two coupled loops, in which each input has its own dead time and each path its own lag."""
    rng = np.random.default_rng([2, seed])
    slow = _log_uniform(rng, 8, 50)
    coupling = np.where(np.eye(2), 1, rng.uniform(-0.6, 0.6, (2, 2)))
    gains = coupling * rng.choice([1, 1, -1], 2) * rng.uniform(0.7, 2, 2)
    paths = [[_path(rng, "lag", gain, slow * _log_uniform(rng, 0.6, 1.7)) for gain in row] for row in gains]
    return _logged(rng, Plant("2 x 2", paths, _dead_times(rng, slow, 2)), LOADS[seed % len(LOADS)], 1.0, None)


def draw_member(fleet: int, member: int, short: bool = False) -> Loop:
    """One of a fleet of like plants, with its own gain, lags, dead time, operating point, controller and load.

    A short log holds one change of the setpoint, and else it holds several.
    """
    kind, slow = KINDS[fleet % len(KINDS)], _log_uniform(np.random.default_rng([3, fleet]), 15, 50)
    rng = np.random.default_rng([4, fleet, member])
    path = _path(rng, kind, _log_uniform(rng, 1, 2), slow * _log_uniform(rng, 0.7, 1.4))
    loop = _logged(rng, Plant(kind, [[path]], _dead_times(rng, slow, 1)), LOADS[member % len(LOADS)], 1.0, None)
    if not short:
        return loop
    first, second = np.flatnonzero(np.diff(loop.episode.setpoint[:, 0]))[:2]
    return replace(loop, episode=loop.episode[max(first - 20, 0) : second])


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _path(rng: np.random.Generator, kind: str, gain: float, slow: float) -> Path:
    second, third = slow * rng.uniform(0.15, 0.6), slow * rng.uniform(0.05, 0.15)
    swing = slow / 2 * np.exp(1j * np.arccos(rng.uniform(0.2, 0.6)))  # The cosine is the damping ratio.
    return {
        "lag": Path(gain, (slow,)),
        "two lags": Path(gain, (slow, second)),
        "inverse": Path(gain, (slow, second), -slow * rng.uniform(0.1, 0.6)),
        "level": Path(gain / slow, (np.inf,)),
        "three lags": Path(gain, (slow, second, third)),
        "swinging": Path(gain, (swing, swing.conjugate())),
    }[kind]


def _dead_times(rng: np.random.Generator, slow: float, inputs: int) -> np.ndarray:
    """Half of the plants have whole samples."""
    times = np.array([slow * _log_uniform(rng, 0.04, 1) for _ in range(inputs)])
    return times if rng.random() < 0.5 else times.round()


def tuning(plant: Plant, peak: float) -> tuple[np.ndarray, np.ndarray]:
    """kp and ki, raised from almost nothing until the sensitivity reaches `peak`. So the loop is stable."""
    own = [row[i] for i, row in enumerate(plant.paths)]
    gain, lags = np.array([path.gain for path in own]), np.array([sum(path.lags).real for path in own])

    def gains(strength: float) -> tuple[np.ndarray, np.ndarray]:
        if plant.kind == "level":
            return strength / 30 / gain, (strength / 30) ** 2 / 4 / gain
        return strength / gain, strength / gain / lags

    strength = 0.02
    while strength < 4:
        distance = np.linalg.svd(np.eye(len(own)) + plant.loop_gain(*gains(1.1 * strength)), compute_uv=False)
        if distance.min() < 1 / peak:
            break
        strength *= 1.1
    return gains(strength)


def load_signal(rng: np.random.Generator, kind: str, rows: int, pace: float) -> np.ndarray:
    """A signal that starts at 0, with a standard deviation of 1. `pace` is the loop's time constant."""
    white, time = rng.normal(size=rows), np.arange(rows)
    if kind == "none":
        return np.zeros(rows)
    signal = {
        "drift": scipy.signal.lfilter([1], [1, -np.exp(-1 / (pace * rng.uniform(1, 6)))], white),
        "steps": (time[:, None] > rng.integers(1, rows - 1, 4)) @ white[:4],
        "walk": white.cumsum(),
        "periodic": np.sin(time / (pace * rng.uniform(0.7, 4))),
    }[kind]
    return (signal - signal[0]) / signal.std()


def _logged(rng: np.random.Generator, plant: Plant, load: str, dt: float, rows: int | None) -> Loop:
    """The plant under a PI, cautious or at times aggressive, through four to six changes of each setpoint."""
    n = len(plant.paths)
    aggressive, at_output, saturates, mid_run = rng.random(4) < (0.2, 0.35, 0.25, 0.35)
    kp, ki = tuning(plant, rng.uniform(2, 3) if aggressive else rng.uniform(1.15, 1.6))
    band = plant.band(kp, ki)
    pace = 1 / (5 * ANGLES[band.start])
    rows = rows or int(np.clip(30 * pace, 600, 5000))
    skipped = int(mid_run * rows * rng.uniform(0.2, 0.3))
    total, size, changes = rows + skipped, rng.uniform(3, 8), rng.integers(4, 7)

    y_rest, u_rest = rng.uniform(20, 300, n), rng.uniform(35, 65, n)
    times = total * (np.arange(changes)[:, None] + rng.uniform(0.2, 0.8, (changes, n))) / (changes + 0.3)
    moves = size * rng.uniform(0.6, 1, (changes, n)) * (-1) ** ((np.arange(changes)[:, None] + 1) // 2)
    setpoint = y_rest + ((np.arange(total)[:, None, None] > times) * moves).sum(axis=1)

    # What a change of the setpoint asks of u, which sets the size of a load at the input.
    effort = size * abs(kp if plant.kind == "level" else 1 / np.diag([[p.gain for p in row] for row in plant.paths]))
    loads = rng.uniform(0.1, 0.3) * np.column_stack([load_signal(rng, load, total, pace) for _ in range(n)])
    errors = size * (_log_uniform(rng, 0.003, 0.03) * rng.normal(size=(total, n)) + at_output * loads)
    signals = setpoint - y_rest, (not at_output) * effort * loads, errors
    limits = -u_rest, 100 - u_rest
    y, u = _run(plant, kp, ki, limits, *signals)
    if saturates:
        limits = limits[0], np.maximum(np.quantile(u, 0.88, axis=0), 0.1 * effort)
        y, u = _run(plant, kp, ki, limits, *signals)

    pi = metaici.PID(np.diag(kp), np.diag(ki) / dt, dt=dt, limits=(limits[0] + u_rest, limits[1] + u_rest))
    y, u, setpoint = (signal[skipped:] for signal in (y + y_rest, u + u_rest, setpoint))
    traits = {"aggressive": aggressive, "saturates": saturates, "mid-run": mid_run, "reverse": kp.min() < 0}
    label = [
        plant.kind,
        f"load {load}" + " at output" * bool(at_output and load != "none"),
        "dead time " + " and ".join(f"{late:.3g}" for late in plant.dead_times),
        *(trait for trait, present in traits.items() if present),
    ]
    return Loop(", ".join(label), plant, metaici.Episode(y, u, setpoint=setpoint, dt=dt, controller=pi), band)


def _run(
    plant: Plant,
    kp: np.ndarray,
    ki: np.ndarray,
    limits: tuple[np.ndarray, np.ndarray],
    setpoint: np.ndarray,
    load: np.ndarray,
    errors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """y and u, as deviations from rest. `load` adds to u, and `errors` to y, which is read to two decimals."""
    (b, a), (rows, n), delays = plant.polynomials, setpoint.shape, plant.dead_times.astype(int)
    y, u, acting = np.zeros((rows, n)), np.zeros((rows, n)), np.zeros((rows + delays.max(), n))
    state, integral, inputs, (low, high) = np.zeros(b.shape), np.zeros(n), np.arange(n), limits
    for k in range(rows):
        y[k] = (state[..., 0].sum(axis=1) + errors[k]).round(2)
        error = setpoint[k] - y[k]
        integral = np.minimum(np.maximum(integral + ki * error, low), high)
        u[k] = np.minimum(np.maximum(kp * error + integral, low), high)
        acting[k + delays, inputs] = u[k] + load[k]
        state[..., :-1] = state[..., 1:] + b[..., 1:] * acting[k, :, None] - a[..., 1:] * state[..., :1]
    return y, u
