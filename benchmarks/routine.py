"""Seeded loops in routine operation, each with one known fault or none, and how often `diagnose` names it.

    python -m benchmarks.routine [FIRST LAST] [--faults stiction healthy]

The plants are flows, lags, double lags, levels and long dead times. A flow's controller runs five times for each
logged row. Setpoints are constant, stepped, or moved by a master loop. Loads drift, walk, step or switch, at the
input or the output. Some sensors are coarse, and some valves curved. No episode holds its controller.
Time is counted in the controller's steps.
"""

import argparse
import time
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.signal

import metaici
from benchmarks.loops import ANGLES, Path, Plant, load_signal

KINDS = ("flow", "lag", "two lags", "level", "dead time", "flow", "lag")
FAULTS = (
    *("healthy", "healthy", "healthy", "sluggish", "sluggish", "aggressive", "aggressive", "stiction", "stiction"),
    *("stiction", "backlash", "oscillation", "oscillation", "saturation", "manual", "noisy sensor", "frozen sensor"),
)
VALVE = {"stiction", "backlash"}
BLAME = {*VALVE, "sluggish", "aggressive"}


class RoutineLoop(NamedTuple):
    """A log, the fault that was built into it, and words on how it was drawn."""

    episode: metaici.Episode
    fault: str
    label: str


class StickingValve:
    """A valve whose stem holds until u is `band` away, and then jumps by `slip`.

    One that `slides` follows u until that turns back. The band of each stop varies by the share `scatter`.
    """

    def __init__(self, band: float, slip: float, slides: bool, scatter: float, rng: np.random.Generator) -> None:
        self.band, self.lag, self.slides, self.scatter, self.rng = band, band - slip, slides, scatter, rng
        self.stem, self.heading, self.holds_to = 0.0, 0.0, band

    def __call__(self, u: float) -> float:
        gap = u - self.stem
        if abs(gap) > self.holds_to or self.heading * gap > self.lag:
            side = 1.0 if gap > 0 else -1.0
            self.stem, self.heading = u - side * self.lag, side * self.slides
            self.holds_to = self.lag + (self.band - self.lag) * np.exp(self.scatter * self.rng.normal())
        else:
            self.heading = 0.0
        return self.stem


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Return a number whose logarithm is uniform between those of the bounds."""
    return low * (high / low) ** rng.random()


def draw_plant(rng: np.random.Generator, kind: str) -> tuple[Plant, float, float]:
    """Return a plant, its effective dead time, and the integral time that the SIMC rule gives it."""
    gain, slow = rng.choice([1, 1, -1]) * log_uniform(rng, 0.5, 3), log_uniform(rng, 6, 40)
    lags, dead_time = {
        "flow": ((log_uniform(rng, 1.5, 7),), rng.uniform(1, 5)),
        "lag": ((slow,), slow * log_uniform(rng, 0.08, 0.6)),
        "two lags": ((slow, slow * rng.uniform(0.1, 0.4)), slow * log_uniform(rng, 0.05, 0.3)),
        "level": ((np.inf,), log_uniform(rng, 1.5, 8)),
        "dead time": ((slow / 5,), slow / 5 * rng.uniform(1, 2.5)),
    }[kind]
    plant = Plant(kind, [[Path(gain / (slow if kind == "level" else 1), lags)]], np.array([dead_time]))
    effective = dead_time + 0.5 + sum(lags[1:]) / 2
    return plant, effective, min(lags[0] + sum(lags[1:]) / 2, 8 * effective) * rng.uniform(0.8, 1.3)


def gain_for_peak(plant: Plant, integral_time: float, peak: float) -> float:
    """Return the largest stable kp of a PI with this integral time whose sensitivity stays below `peak`."""
    sign = np.sign(plant.paths[0][0].gain)
    unit = sign * plant.response[:, 0, 0] * (1 + 1 / integral_time / (1 - np.exp(-1j * ANGLES)))
    ultimate = 1 / abs(unit[np.argmax((np.unwrap(np.angle(unit)) < -np.pi) & (0.2 / plant.dead_times[0] < ANGLES))])
    gains = ultimate * np.linspace(0.03, 0.98, 100)
    peaks = 1 / abs(1 + gains[:, None] * unit).min(axis=1)
    return sign * gains[peaks <= max(peak, peaks.min())].max()


def periodic_load(rng: np.random.Generator, steps: int, period: float) -> np.ndarray:
    """Return a sine or a rounded square wave of amplitude 1, as a swinging neighbour gives. Its period may wander."""
    wander = rng.choice([0, 0.05]) * load_signal(rng, "drift", steps, period / 2)
    wave = np.sin(2 * np.pi * np.cumsum(1 + wander) / period)
    return np.tanh(4 * wave) if rng.random() < 0.3 else wave


def draw(seed: int, fault: str | None = None) -> RoutineLoop:
    """Return the loop of this seed, with the given fault or else the next one of FAULTS."""
    rng, kind = np.random.default_rng([6, seed]), KINDS[seed % len(KINDS)]
    fault = fault or FAULTS[seed % len(FAULTS)]
    plant, dead_time, integral_time = draw_plant(rng, kind)
    kp = gain_for_peak(plant, integral_time, rng.uniform(3.5, 9) if fault == "aggressive" else rng.uniform(1.4, 1.7))
    if fault == "sluggish":
        detuning = rng.uniform(6, 14) * (3 if kind == "flow" else 1)
        kp, integral_time = kp / detuning, integral_time * (detuning if kind == "level" else 1)
    elif fault in VALVE and kind == "flow":
        kp /= log_uniform(rng, 1, 10)  # Real flow loops are tuned gently.

    stride = 5 if kind == "flow" else 1
    steps = stride * int(max(log_uniform(rng, 500, 3000), 100 * dead_time / stride))
    pace, gain = 4 * dead_time, abs(plant.paths[0][0].gain) * (8 * dead_time if kind == "level" else 1)
    load_kind, at_output = rng.choice(["drift", "drift", "walk", "steps", "switched"]), rng.random() < 0.3
    if load_kind == "switched":  # Another consumer goes on and off at random.
        load = 2.0 * (np.cumsum(rng.random(steps) < rng.uniform(8, 20) / steps) % 2)
    else:
        load = load_signal(rng, load_kind, steps, 2 * pace)
    # In a calm loop a faulty valve moves only a few times, mostly after a step of the setpoint.
    is_calm = fault in (*VALVE, "healthy", "sluggish") and rng.random() < 0.35
    load *= rng.uniform(1, 3) * (0.1 if is_calm else 0.4 if fault in VALVE else 1)
    if fault == "oscillation":
        load += rng.uniform(3, 6) * periodic_load(rng, steps, min(max(pace, 4 * stride) * rng.uniform(2, 6), steps / 9))
    output_load = gain * scipy.signal.lfilter([2 / pace], [1, 2 / pace - 1], load) * at_output
    noise = gain * log_uniform(rng, 0.01, 0.08)
    if fault == "noisy sensor":
        noise = max(gain * rng.uniform(0.7, 1.5), 1 / abs(kp))
    colour = rng.choice([0, 0, 0.5]) * (fault != "noisy sensor")
    errors = output_load + noise * scipy.signal.lfilter([1], [1, -colour], rng.normal(size=steps))
    moves = "stepped" if is_calm else rng.choice(["constant", "constant", "stepped", "cascaded"])
    master = scipy.signal.lfilter([0.2 / pace], [1, 0.2 / pace - 1], load_signal(rng, "drift", steps, 5 * pace))
    setpoint = (
        2 * gain * {"constant": 0 * load, "stepped": load_signal(rng, "steps", steps, pace), "cascaded": master}[moves]
    )

    valve = None
    if fault in VALVE:
        dead_band = rng.uniform(1, 5)
        slip = dead_band * rng.uniform(0.3, 1) * (fault == "stiction")
        valve = StickingValve((dead_band + slip) / 2, slip, rng.random() < 0.4, rng.choice([0, 0.15, 0.3]), rng)
    start = int(steps * rng.uniform(0.1, 0.4))
    spell = range(start, start + steps // 2 if fault == "manual" else start + steps // 8)
    signals = setpoint, load * (not at_output), errors
    gains, curve = (kp, kp / integral_time), rng.choice([0, 0, 0.02])
    resolution = noise * rng.choice([0.01, 0.01, 0.01, 3])
    run = partial(simulate, plant, gains, *signals, resolution)
    y, u = run(valve=valve, curve=curve, held=spell if fault == "manual" else range(0))
    if fault == "saturation":
        y, u = run(high=np.quantile(u, rng.uniform(0.5, 0.75)))
    if fault == "frozen sensor":
        y, u = run(frozen=spell)

    logged = (np.round(signal[steps // 20 :: stride], 3) for signal in (y + 100, u + 50, setpoint + 100))
    y, u, setpoint = logged
    place = "output" if at_output else "input"
    label = f"{'calm ' * is_calm}{kind}, {load_kind} load at the {place}, {moves} setpoint, {len(y)} rows"
    return RoutineLoop(metaici.Episode(y, u, setpoint=setpoint, dt=10.0), fault, label)


def simulate(
    plant: Plant,
    gains: tuple[float, float],
    setpoint: np.ndarray,
    load: np.ndarray,
    errors: np.ndarray,
    resolution: float,
    *,
    valve: StickingValve | None = None,
    curve: float = 0.0,
    high: float = 50.0,
    held: range = range(0),
    frozen: range = range(0),
) -> tuple[np.ndarray, np.ndarray]:
    """Return y and u, as deviations from rest, under a PI in velocity form. u rests in `held`, and y in `frozen`."""
    (b, a), (kp, ki) = plant.polynomials[:, 0, 0].tolist(), gains
    state, pipe = [0.0] * len(b), [0.0] * int(plant.dead_times[0])
    rows, y, u, last_error = [], 0.0, 0.0, 0.0
    for k, (target, push, miss) in enumerate(zip(setpoint.tolist(), load.tolist(), errors.tolist(), strict=True)):
        y = y if k in frozen else resolution * round((state[0] + miss) / resolution)
        if k not in held:
            u = min(max(u + kp * (target - y - last_error) + ki * (target - y), -50.0), high)
        last_error, stem = target - y, valve(u) if valve else u
        pipe.append((np.expm1(curve * stem) / curve if curve else stem) + push)
        acting = pipe.pop(0)
        state = [*(state[i] + b[i] * acting - a[i] * state[0] for i in range(1, len(b))), 0.0]
        rows.append((y, u))
    return tuple(np.array(rows).T)


def outcome(fault: str, found: set[str]) -> str:
    """Return "right", "missed" or "wrong". A result is wrong if it blames a sound valve or sound tuning."""
    if fault == "healthy":
        return "wrong" if found else "right"
    truth = VALVE if fault in VALVE else {fault}
    return "wrong" if found & BLAME - truth else "right" if found & truth else "missed"


def main() -> None:
    """Print each loop that is not judged rightly, and then the counts for each fault."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 119], help="the first, and one past the last")
    parser.add_argument("--faults", nargs="+", choices=sorted(set(FAULTS)), help="draw each of these at every seed")
    options = parser.parse_args()
    counts, seconds = defaultdict(Counter), []
    for seed in range(*options.seeds):
        for fault in options.faults or [None]:
            loop, start = draw(seed, fault), time.process_time()
            found = {finding.kind for finding in metaici.diagnose(loop.episode)}
            seconds.append(time.process_time() - start)
            counts[loop.fault][result := outcome(loop.fault, found)] += 1
            if result != "right":
                print(f"{seed}: {loop.fault} ({loop.label}): found {sorted(found)}", flush=True)
    for fault, count in counts.items():
        print(f"{fault:14} right {count['right']:3}, missed {count['missed']:3}, wrong {count['wrong']:3}")
    print(f"median {np.median(seconds):.2f} s for each loop")


if __name__ == "__main__":
    main()
