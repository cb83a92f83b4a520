"""The advice beyond a single loop, scored on true plants: cascades, feedforward, schedules and coupled loops."""

import argparse
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.signal

import metaici
from metaici.data.disturbances import widened
from metaici.models.process import ProcessModel
from metaici.tuning.rules import simc


@dataclass
class Path:
    """gain exp(-dead_time s) / prod(lag s + 1) under a zero-order hold, in deviations from rest."""

    gain: float
    lags: Sequence[float]
    dead_time: float
    dt: float

    def __post_init__(self) -> None:
        denominator = np.prod(self.lags) * np.poly(-1 / np.array(self.lags))
        b, self.a, _ = scipy.signal.cont2discrete(([self.gain], denominator), self.dt)
        self.b = np.append(np.zeros(round(self.dead_time / self.dt)), b[0])

    def stepper(self) -> Callable[[float], float]:
        """Return a function that takes u[k] and gives y[k + 1], starting from rest."""
        n, b, a = len(self.lags), self.b[-len(self.lags) :].tolist(), self.a[1:].tolist()
        inputs, outputs = deque([0.0] * (len(self.b) - 1), len(self.b) - 1), deque([0.0] * n, n)

        def step(u: float) -> float:
            inputs.appendleft(u)
            outputs.appendleft(sum(b[i] * inputs[i - n] - a[i] * outputs[i] for i in range(n)))
            return outputs[0]

        return step

    def response(self, angles: np.ndarray) -> np.ndarray:
        """Return the frequency response at these angles, in radians per sample."""
        return scipy.signal.freqz(self.b, self.a, angles)[1]

    @property
    def process(self) -> ProcessModel:
        """The path as the tuning rules take it."""
        return ProcessModel(self.gain, np.sort(self.lags)[::-1], self.dead_time, False, 0.0, 1.0, 0.0)


ANGLES = np.geomspace(1e-6, np.pi, 6000)


def peak(loop_gain: np.ndarray) -> float:
    """Return Ms from a stable plant's loop gain at `ANGLES`, or infinity if the loop is unstable."""
    return np.inf if abs(np.unwrap(np.angle(1 + loop_gain))[-1]) > np.pi else float(1 / abs(1 + loop_gain).min())


def pi_response(pi: metaici.PID) -> np.ndarray:
    """Return a PI's frequency response at `ANGLES`."""
    return pi.kp.item() + pi.ki.item() * pi.dt / (1 - np.exp(-1j * ANGLES))


def wander(rng: np.random.Generator, rows: int, std: float, memory: float) -> np.ndarray:
    """Return a load with this standard deviation, which forgets over `memory` rows."""
    pole = np.exp(-1 / memory)
    return scipy.signal.lfilter([std * np.sqrt(1 - pole**2)], [1, -pole], rng.normal(size=rows))


def close(
    advance: Callable[[int, np.ndarray], Any], law: Any, rest: tuple, setpoint: np.ndarray, noise: np.ndarray, d=None
) -> metaici.Episode:
    """Return the log of a loop that starts at rest = (y, u). `advance(k, u)` gives the plant's next y."""
    (y, u0), setpoint = map(np.atleast_1d, rest), setpoint.reshape(len(setpoint), -1)
    measured = np.zeros((len(setpoint), 0)) if d is None else d[:, None]
    whole = law if d is None else widened(law, len(y), len(u0), 1)
    state, outputs, inputs = whole.init(y, y, np.append(u0, measured[0])), [], []
    for k, target in enumerate(setpoint):
        outputs.append(y + noise[k])
        state, u = whole.step(state, outputs[k], target, np.append(0 * u0, measured[k]))
        inputs.append(u[: len(u0)])
        y = np.atleast_1d(advance(k, inputs[k]))
    return metaici.Episode(outputs, inputs, setpoint=setpoint, dt=law.dt, controller=law, disturbance=d)


def _float_pi(pi: Any, integral: float) -> Callable[[float], float]:
    """Return a function from the error to the output of this PI, whose integrator is clamped to its limits."""
    kp, ki, (low, high) = pi.kp.item(), pi.ki.item() * pi.dt, pi.limits.tolist()

    def step(error: float) -> float:
        nonlocal integral
        integral = min(max(integral + ki * error, low), high)
        return min(max(kp * error + integral, low), high)

    return step


def summed_error(log: metaici.Episode) -> float:
    """Return the sum of |setpoint - y| of the first output."""
    return float(abs(log.setpoint - log.y)[:, 0].sum())


@dataclass
class TemperatureOnFlow:
    """A valve sets a flow, and the flow a temperature. A load drifts at the input of each."""

    flow: Path
    temperature: Path
    SLOW = metaici.Cascade(
        metaici.PID(0.5, 0.0025, dt=1.0, limits=(0, 200)), metaici.PID(0.2, 0.025, dt=1.0, limits=(0, 100))
    )

    @classmethod
    def draw(cls, seed: int) -> "TemperatureOnFlow":
        """Return a plant whose every gain, lag and dead time lies between half and twice its usual value."""
        usual = np.array([2, 5, 2, 0.8, 120, 20, 20])
        gain, lag, late, outer_gain, slow, fast, outer_late = usual * 2 ** np.random.default_rng(seed).uniform(-1, 1, 7)
        return cls(Path(gain, [lag], round(late), 1.0), Path(outer_gain, [slow, fast], round(outer_late), 1.0))

    def log(self, law: metaici.Cascade, seed: int, rows: int = 5400) -> metaici.Episode:
        """Return a run with three steps of the setpoint. The PIs are written out in floats, which is far faster."""
        rng, valve, heat = np.random.default_rng(seed), self.flow.stepper(), self.temperature.stepper()
        loads = np.column_stack([wander(rng, rows, 1.5, 200), wander(rng, rows, 0.5, 1000)])
        level = np.array([150.0, 154, 148, 151])[np.searchsorted([0.055, 0.37, 0.685], np.arange(rows) / rows)]
        outer, inner = _float_pi(law.outer, 60.0), _float_pi(law.inner, 45.0)
        temperature, flow, y, u = 0.0, 0.0, [], []
        for target, load, noise in zip(
            level, loads.tolist(), rng.normal(0, [0.03, 0.2], (rows, 2)).tolist(), strict=True
        ):
            y.append((150 + temperature + noise[0], 60 + flow + noise[1]))
            u.append(inner(outer(target - y[-1][0]) - y[-1][1]))
            temperature, flow = heat(flow + load[1]), valve(u[-1] - 45 + load[0])
        return metaici.Episode(y, u, setpoint=level, dt=1.0, controller=law)

    def simc(self) -> metaici.Cascade:
        """Return SIMC's PI for each true process. The closed inner loop counts as twice its dead time."""
        kp, ki, _ = simc(self.flow.process, 1.0)
        outer = self.temperature
        seen = Path(outer.gain, outer.lags, outer.dead_time + 2 * self.flow.dead_time + 1, 1.0)
        outer_kp, outer_ki, _ = simc(seen.process, 1.0)
        return self.SLOW.replace(**{"inner.kp": kp, "inner.ki": ki, "outer.kp": outer_kp, "outer.ki": outer_ki})

    def peaks(self, law: Any) -> tuple[float, float]:
        """Return the true Ms of the inner and of the outer loop."""
        inner = pi_response(law.inner) * self.flow.response(ANGLES)
        return peak(inner), peak(pi_response(law.outer) * self.temperature.response(ANGLES) * inner / (1 + inner))


HEATER, FEED = Path(1.5, [80], 10, 2.0), Path(-2, [40], 30, 2.0)
HEATER_PI = metaici.PID(1.0, 0.01, dt=2.0, limits=(0, 100))
# -FEED / HEATER. Backward differences add half a sample to a lead and to a lag.
IDEAL = {"feedforward": 2 / 1.5, "feedforward_lead": 79, "feedforward_lag": 39, "feedforward_delay": 20}


def heater_log(law: metaici.PID, seed: int, moves: bool = True, rows: int = 3600) -> metaici.Episode:
    """Return a run of a heater that a measured feed cools, under a drifting load."""
    rng, heater, cooling = np.random.default_rng(seed), HEATER.stepper(), FEED.stepper()
    feed, load = np.repeat(np.r_[0, rng.uniform(-4, 4, 11)], rows // 12), wander(rng, rows, 0.5, 600)
    setpoint = 80 + moves * np.array([0.0, 3, -2, 0])[np.searchsorted([0.08, 0.42, 0.75], np.arange(rows) / rows)]

    def advance(k: int, u: np.ndarray) -> float:
        return 80 + heater(u[0] - 50 + load[k]) + cooling(feed[k])

    return close(advance, law, (80.0, 50.0), setpoint, rng.normal(0, 0.05, rows), feed)


EXCHANGER = Path(1.0, [60, 10], 10, 2.0)
LEVELS = (40.0, 70.0, 120.0)
EXCHANGER_PI = metaici.PID(0.4, 0.4 / 60, dt=2.0, limits=(0, 100))


def exchanger_log(law: Any, seed: int, hold: int = 450, load: float = 0.03) -> metaici.Episode:
    """Return steps about each of `LEVELS` behind an equal-percentage valve, whose gain changes fivefold among them."""
    rng, lags = np.random.default_rng(seed), EXCHANGER.stepper()
    setpoint = np.repeat(np.add.outer(LEVELS, [0, 2, -2, 0]).ravel(), hold)
    supply = 1 + wander(rng, len(setpoint), load, 600)

    def advance(k: int, u: np.ndarray) -> float:
        return 40 + lags(150 * 50 ** (u[0] / 100 - 1) * supply[k] - 20)

    rest = 40.0, 100 + 100 * np.log(20 / 150) / np.log(50)
    return close(advance, law, rest, setpoint, rng.normal(0, 0.05, len(setpoint)))


def exchanger_peaks(law: Any) -> list[float]:
    """Return the true Ms at each of `LEVELS`."""
    gains = {y: (y - 20) * np.log(50) / 100 for y in LEVELS}
    return [peak(pi_response(law.at(y)) * gain * EXCHANGER.response(ANGLES)) for y, gain in gains.items()]


def coupled_log(gains: np.ndarray, law: metaici.PID, seed: int, rows: int = 800) -> metaici.Episode:
    """Return steps of both setpoints of two loops with these (2, 2) static gains."""
    paths = [[Path(gains[i, j], [12 + 6 * abs(i - j)], 2, 1.0).stepper() for j in range(2)] for i in range(2)]
    setpoint = np.repeat([[0.0, 0], [2, 0], [2, 2], [-1, 2], [-1, -1]], rows // 5, axis=0)

    def advance(k: int, u: np.ndarray) -> list[float]:
        return [sum(path(value) for path, value in zip(row, u, strict=True)) for row in paths]

    noise = np.random.default_rng(seed).normal(0, 0.02, setpoint.shape)
    return close(advance, law, ([0.0, 0.0], [0.0, 0.0]), setpoint, noise)


def cascades(seeds: range) -> None:
    """Print the summed error and the true Ms of each cascade under SIMC and as tuned, and then the totals."""
    rows: dict[str, list[tuple[float, ...]]] = {"SIMC": [], "tuned": []}
    for seed in seeds:
        plant = TemperatureOnFlow.draw(seed)
        model = metaici.fit(plant.log(plant.SLOW, seed), progress=False)
        laws = plant.simc(), metaici.tune(model)
        for own, law in zip(rows.values(), laws, strict=True):
            # An outer integral time far beyond the lags would leave an offset for long.
            integral_time = law.outer.kp.item() / law.outer.ki.item() / sum(plant.temperature.lags)
            own.append((summed_error(plant.log(law, seed + 10_000)), max(plant.peaks(law)), integral_time))
        print(seed, *(f"{name}: {own[-1][0]:.0f}, {own[-1][1]:.2f};" for name, own in rows.items()), flush=True)
    for name, own in rows.items():
        error, ms, integral_time = np.transpose(own)
        print(
            f"{name}: median error {np.median(error):.0f}; true Ms {np.median(ms):.2f}, at most {ms.max():.2f}; "
            f"outer Ti at most {integral_time.max():.1f} times the sum of the lags"
        )


def feedforward(seeds: range) -> None:
    """Print the summed error at a constant setpoint under the same PI, over that under the ideal feedforward."""
    for seed in seeds:
        model = metaici.fit(heater_log(HEATER_PI, seed), progress=False)
        ideal, cells = summed_error(heater_log(HEATER_PI.replace(**IDEAL), seed + 10_000, False)), []
        for name, law in metaici.advise(model).feedforward.controllers.items():
            same_pi = law.replace(kp=HEATER_PI.kp, ki=HEATER_PI.ki)
            cells.append(f"{name} {summed_error(heater_log(same_pi, seed + 10_000, False)) / ideal:.2f}")
        print(f"{seed}: {', '.join(cells)}", flush=True)


def schedules(seeds: range) -> None:
    """Print the true Ms of the proposed schedule at each operating point."""
    for seed in seeds:
        model, start = metaici.fit(exchanger_log(EXCHANGER_PI, seed), progress=False), time.process_time()
        new = metaici.tune(model, schedule=True)
        seconds = time.process_time() - start
        peaks = ", ".join(f"{ms:.2f}" for ms in exchanger_peaks(new))
        print(f"{seed}: {type(new).__name__}, true Ms {peaks}; {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    sets = {function.__name__: function for function in (cascades, feedforward, schedules)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", choices=list(sets))
    parser.add_argument("seeds", nargs=2, type=int, help="the first, and one past the last")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sets[options.plants](range(*options.seeds))
