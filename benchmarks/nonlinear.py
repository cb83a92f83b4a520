"""The defaults on random plants beyond the linear class: python -m benchmarks.nonlinear [FIRST LAST] [--family]

Each plant is fitted on one noisy record. The test is a fresh one with a fifth more amplitude and, in closed loop, under
other gains. The error is that of a free run against the noise-free output, as a share of its standard deviation.
"""

import argparse
import contextlib
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.signal

import metaici

WARMUP = 50


class Plant(NamedTuple):
    """x+ = step(x, u),  y = x[0], from rest at 0. A `gain` closes a P loop around it."""

    step: Callable[[np.ndarray, float], np.ndarray]
    order: int
    cutoff: float  # of the excitation, as a share of the Nyquist frequency
    gain: float = 0.0
    drift: float = 0.0  # the size of an unmeasured random walk at the input


def integrated(slope: Callable[..., Any], substeps: int = 8) -> Callable[[np.ndarray, float], np.ndarray]:
    def step(x: np.ndarray, u: float) -> np.ndarray:
        for _ in range(substeps):
            x = x + np.array(slope(*x + np.array(slope(*x, u)) / (2 * substeps), u)) / substeps
        return x

    return step


def curve(rng: np.random.Generator) -> Callable[[float], float]:
    """A saturation, a dead zone, a kink or a bend."""
    a = rng.uniform(0.3, 0.8)
    curves = (
        lambda v: a * np.tanh(v / a),
        lambda v: v - np.clip(v, -a / 2, a / 2),
        lambda v: v - 0.7 * max(v - a / 2, 0),
        lambda v: np.expm1(a * v / 2),
    )
    return curves[rng.integers(len(curves))]


def blocks(rng: np.random.Generator, before: bool, after: bool) -> Plant:
    """A static curve with a lag before it, a resonance after it, or both."""
    f, lag, w, zeta = curve(rng), rng.uniform(2, 6), rng.uniform(0.15, 0.4), rng.uniform(0.2, 0.9)

    def slope(y: float, v: float, z: float, u: float) -> tuple[float, ...]:
        pushed = f(z if before else u) - y
        return v if after else pushed, (w * w * pushed - 2 * zeta * w * v) * after, (u - z) / lag

    return Plant(integrated(slope), 3, 0.12)


def reactor(rng: np.random.Generator) -> Plant:
    """The flow carries in and washes out, so the gain and the lags depend on it."""
    a, b = rng.uniform(0.05, 0.15, 2)
    return Plant(integrated(lambda y, c, u: (b * (c - y) - 0.3 * b * u * y, a * (u - c - 0.3 * u * c)), 2), 2, 0.05)


def duffing(rng: np.random.Generator) -> Plant:
    w, zeta, cubic = rng.uniform(0.2, 0.5), rng.uniform(0.08, 0.3), rng.uniform(0.05, 0.3)
    return Plant(integrated(lambda y, v, u: (v, w * w * (u - y - cubic * y**3) - 2 * zeta * w * v)), 2, 0.2)


def tanks(rng: np.random.Generator) -> Plant:
    """Two in series, which overflow. Levels are deviations from 1."""
    (a, b), top = rng.uniform(0.04, 0.12, 2), rng.uniform(0.4, 0.8)

    def flow(level: float) -> float:
        return max(1 + level, 0) ** 0.5

    move = integrated(lambda y, z, u: (b * (flow(z) - flow(y)), a * (max(1 + 0.4 * u, 0) - flow(z))), 2)
    return Plant(lambda x, u: np.clip(move(x, u), -1, [top, 1.3 * top]), 2, 0.025)


def friction(rng: np.random.Generator) -> Plant:
    """An arm under gravity, with dry friction that peaks at rest (Stribeck)."""
    (level, gravity), lag = rng.uniform(0.05, 0.25, 2), rng.uniform(3, 10)

    def step(x: np.ndarray, u: float) -> np.ndarray:
        y, v = x
        for _ in range(8):
            push, most = u - v - gravity * np.sin(y), level * (1 + 0.3 * np.exp(-((v / 0.05) ** 2)))
            v += (push - np.clip(push + 8 * lag * v, -most, most)) / (8 * lag)
            y += 0.05 * v / 8
        return np.array([y, v])

    return Plant(step, 2, 0.02, gain=rng.uniform(1, 2))


def backlash(rng: np.random.Generator) -> Plant:
    """A motor that drives its load through a gap and a stiff shaft."""
    gap, lag, load = rng.uniform(0.05, 0.3), rng.uniform(3, 8), rng.uniform(0.3, 1)

    def slope(y: float, v: float, z: float, w: float, u: float) -> tuple[float, ...]:
        twist = z - y - np.clip(z - y, -gap, gap)
        torque = 20 * twist + 2 * (w - v) * (twist != 0)
        return 0.05 * v, (torque / load - v) / lag, 0.05 * w, (u - w - torque) / lag

    return Plant(integrated(slope), 4, 0.02, gain=rng.uniform(1, 2))


def modes(rng: np.random.Generator) -> Plant:
    """A linear structure with four to seven light modes."""
    count = rng.integers(4, 8)
    poles = np.exp(np.geomspace(0.1, 2, count) * rng.uniform(0.85, 1.15, count) * (1j - rng.uniform(0.02, 0.06, count)))
    residues = rng.choice([-1, 1], count) * (1 - abs(poles)) * 1j

    def step(x: np.ndarray, u: float) -> np.ndarray:
        z = poles * (x[1 : 1 + count] + 1j * x[1 + count :]) + u
        return np.concatenate([[(residues @ z).real], z.real, z.imag])

    return Plant(step, 1 + 2 * count, 0.8)


def drifting(rng: np.random.Generator) -> Plant:
    """Two lags under an unmeasured load, which no term must learn by heart."""
    a, b = rng.uniform(0.04, 0.3, 2)
    return Plant(integrated(lambda y, z, u: (a * (z - y), b * (u - z)), 2), 2, 0.05, drift=rng.uniform(0.1, 0.3))


KINDS: dict[str, Callable[[np.random.Generator], Plant]] = {
    "hammerstein": lambda rng: blocks(rng, False, True),
    "wiener": lambda rng: blocks(rng, True, False),
    "sandwich": lambda rng: blocks(rng, True, True),
} | {kind.__name__: kind for kind in (reactor, duffing, tanks, friction, backlash, modes, drifting)}


def record(plant: Plant, rng: np.random.Generator, rows: int, noise: float, test: bool = False) -> metaici.Episode:
    """`noise` is a share of the output's deviation. A test has no load."""
    signal = scipy.signal.lfilter(*scipy.signal.butter(2, plant.cutoff), rng.standard_normal(rows))
    signal *= (1.2 if test else 1.0) / signal.std()
    walk = np.cumsum(rng.standard_normal(rows))
    load, gain = plant.drift * (not test) * (walk - walk.mean()) / walk.std(), plant.gain * (1.5 if test else 1.0)

    def run(misses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y, u = np.zeros(plant.order), np.zeros(rows), signal.copy()
        for k in range(rows):
            y[k] = x[0] + misses[k]
            u[k] = np.clip(gain * (signal[k] - y[k]), -2, 2) if gain else u[k]
            x = plant.step(x, u[k] + load[k])
        return y, u

    y, u = run(np.zeros(rows))
    y, u = run(noise * y.std() * rng.standard_normal(rows)) if noise else (y, u)
    loop: Any = {"setpoint": signal, "controller": metaici.Gain(gain, limits=(-2, 2))} if gain else {}
    return metaici.Episode(y, u, dt=1.0, **loop)


def error(model: metaici.Model, test: metaici.Episode) -> float:
    run = model.evaluate(test, warmup=WARMUP).runs[0]
    miss = run.y - test.y[WARMUP:]
    return float(np.nan_to_num(np.sqrt(np.mean(miss**2)) / test.y.std(), nan=np.inf))


def trial(kind: str, seed: int, **settings: Any) -> tuple[float, float, str]:
    """The error, the CPU seconds of the fit, and its operator. A refusal is an infinite error."""
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    plant, rows, noise = (
        KINDS[kind](rng),
        int(rng.integers(600, 2000)),
        np.exp(rng.uniform(np.log(0.003), np.log(0.05))),
    )
    train, test = record(plant, rng, rows, noise), record(plant, rng, 1000, 0.0, test=True)
    start = time.process_time()
    try:
        model = metaici.fit(train, progress=False, **settings)
    except metaici.FitError as refusal:
        return np.inf, time.process_time() - start, str(refusal)
    seconds = time.process_time() - start
    return error(model, test), seconds, repr(model.operator)


def family(kind: str, seed: int, **settings: Any) -> np.ndarray:
    """The errors of `adapt` and of `fit` on 4 plants, as (plant, 100 or 600 rows, way). There are 8 sources."""
    rng = np.random.default_rng([seed, list(KINDS).index(kind), 1])
    plants = [KINDS[kind](rng) for _ in range(12)]
    prior = metaici.meta_fit([[record(p, rng, 600, 0.01)] for p in plants[:8]], progress=False, **settings)
    print(f"{kind} {seed}: {prior.operator}", flush=True)
    found = np.full((4, 2, 2), np.inf)
    for own, plant in zip(found, plants[8:], strict=True):
        train, test = record(plant, rng, 600, 0.01), record(plant, rng, 1000, 0.0, test=True)
        for i, j in np.ndindex(own.shape):
            with contextlib.suppress(metaici.FitError):
                own[i, j] = error((prior.adapt, metaici.fit)[j](train[: (100, 600)[i]], progress=False), test)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 3])
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=list(KINDS))
    parser.add_argument("--effort", type=float)
    parser.add_argument("--linear", action="store_true", help="fit StateSpace(features=0)")
    parser.add_argument("--family", action="store_true", help="adapt from a prior of 8 plants of the kind")
    args = parser.parse_args()
    warnings.simplefilter("ignore", metaici.FitWarning)
    options: dict[str, Any] = {} if args.effort is None else {"effort": args.effort}
    options |= {"operator": metaici.StateSpace(features=0)} if args.linear else {}
    errors = []
    for name in args.kinds:
        for number in range(*args.seeds):
            if args.family:
                table = family(name, number, **options)
                errors += list(table[:, 1, 0])
                print("  median % by adapt and fit, from 100 and from 600 rows:", *np.median(100 * table, 0).round(1))
                continue
            miss, cpu, operator = trial(name, number, **options)
            errors.append(miss)
            print(f"{name} {number}: {miss:.1%} in {cpu:.1f} s, {operator}", flush=True)
    typical = np.exp(np.log(np.minimum(errors, 1)).mean())
    print(f"geometric mean {typical:.1%}; over 20%: {np.sum(np.array(errors) > 0.2)} of {len(errors)}")
