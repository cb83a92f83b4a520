"""The controller check and `fit_controller`.

    python -m benchmarks.laws DATA               on measured logs; DATA holds the folders peltier_pid and emps
    python -m benchmarks.laws --seeds 0 200      on simulated loops with a random mix of forms, in rounded logs
    python -m benchmarks.laws --seeds 0 50 --slow    on PI loops of which every 2nd to 10th step is logged

The simulated controllers are written out here, and share no code with the library's.
"""

import argparse
import re
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import metaici
from metaici.recovery.wording import describe


def counts(celsius: float) -> float:
    """What the Peltier chamber's ADC reads from its thermistor."""
    ohms = 11800 * np.exp(3977 * (1 / (celsius + 273.15) - 1 / 294.15))
    return 1023 * ohms / (9853 + ohms)


def peltier_episode(file: Path, step: float = 0.1) -> metaici.Episode:
    """A run under the gains in its file name, linearised at 27 C. The firmware computes with `step` seconds."""
    gains = np.array(re.findall(r"-[pid]([\d.]+)", file.name), dtype=float) * (counts(26.5) - counts(27.5))
    pid = metaici.PID(*gains * [1, step / 0.25, 0.25 / step], dt=0.25, limits=(0, 255), derivative_on="measurement")
    return metaici.read_log(file, setpoint=0, y=1, u=2, controller=pid)[0]


def emps_episode(file: Path) -> metaici.Episode:
    """The test file under its published law, which differences the position over two samples."""
    kp, kd = 243.45 * 160.18, 243.45 / 0.002
    law = metaici.LinearController([[0, 0], [1, 0]], [[0, 1], [0, 0]], [0, kd], [kp, -kp - kd], dt=0.001, on="both")
    return metaici.read_log(file, time="t", y="qm", u="vir", setpoint="qg", r="pulses_N", controller=law)[0]


def measured(data: Path) -> None:
    for file in sorted((data / "peltier_pid").glob("run*.csv"), key=lambda file: int(re.findall(r"\d+", file.name)[0])):
        episode = peltier_episode(file)
        print(file.name, metaici.check_law(episode), sep="\n  named gains: ")
        if episode.controller.ki or episode.controller.kd:
            print("  with 0.25 s in the law:", metaici.check_law(peltier_episode(file, 0.25)))
        found = metaici.fit_controller(episode)
        print(f"  recovered: {describe(found)}, kp {found.kp / episode.controller.kp:.3f} of the named one")
    episode = emps_episode(data / "emps" / "DATA_EMPS_PULSES.mat")
    print(f"EMPS, test file\n  {metaici.check_law(episode)}\n  recovered: {describe(metaici.fit_controller(episode))}")


@dataclass
class Loop:
    """One PID as a PLC runs it, at one step a second. It starts at rest, with every signal at 50."""

    kp: float
    ki: float
    kd: float = 0.0
    on_error: bool = False
    weight: float = 1.0
    ramp: float = np.inf
    smoothing: float = 0.0
    band: float = 0.0
    cut: bool = False
    rate: float = np.inf
    forward: float = 0.0
    limits: tuple[float, float] = (0.0, 100.0)
    windup: str = "clamp"
    s: float = 50.0
    m: float = 50.0
    e: float = 0.0
    u: float = 50.0
    level: float = 50.0  # the integral, less what the weight takes off at this m

    def step(self, y: float, setpoint: float, d: float = 0.0) -> float:
        s = min(max(setpoint, self.s - self.ramp), self.s + self.ramp)
        m = self.m + (y - self.m) / (1 + self.smoothing)
        e = 0.0 if abs(s - m) <= self.band else s - m - (0 if self.cut else np.sign(s - m) * self.band)
        held = self.level - self.kp * (1 - self.weight) * (m - self.m)
        level = held + self.ki * e
        if self.windup == "clamp":
            level = min(max(level, self.limits[0]), self.limits[1])
        slope = e - self.e if self.on_error else self.m - m
        demand = self.kp * (e - (1 - self.weight) * (s - m)) + level + self.kd * slope + self.forward * d
        u = min(max(demand, self.u - self.rate, self.limits[0]), self.u + self.rate, self.limits[1])
        if self.windup == "conditional" and (demand - u) * self.ki * e > 0:
            level = held
        if self.windup == "back_calculation":
            level += (u - demand) * min(self.ki / self.kp, 1)
        self.s, self.m, self.e, self.u, self.level = s, m, e, u, level
        return u


def draw(seed: int, slow: bool = False) -> tuple[metaici.Episode, list[Loop]]:
    """A log, and the loops behind it, outermost first. Each form is present with a chance of 0.3."""
    rng = np.random.default_rng([11, seed])

    def between(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    def maybe(value: float, otherwise: float, chance: float = 0.3) -> float:
        return value if rng.random() < chance and not slow else otherwise

    gain, lag, every = between(0.5, 3), between(10, 100), int(rng.integers(2, 11)) if slow else 1
    delay, cascade = max(1, round(lag * between(0.05, 0.5))), bool(maybe(1, 0, 0.15))
    sign = float(rng.choice([1, -1]))
    kp = min(lag / (gain * (delay + 5) * rng.uniform(2.5, 5)), 3.0)
    outer = Loop(sign * kp, sign * kp / (lag * rng.uniform(0.8, 1.5)), sign * kp * maybe(between(1, 6), 0))
    outer.on_error, outer.cut = rng.random(2) < 0.5
    outer.weight = maybe(float(rng.choice([0, rng.uniform(0.2, 0.8)])), 1)
    outer.ramp, outer.smoothing = maybe(between(0.05, 1), np.inf), maybe(between(1, 0.2 * lag + 1), 0)
    outer.band = maybe(between(0.1, 1), 0)
    loops = [outer, Loop(between(0.5, 2), between(0.05, 0.3))] if cascade else [outer]
    last = loops[-1]
    last.rate, last.forward = maybe(kp * between(0.2, 2), np.inf), maybe(-sign * rng.uniform(0.4, 1) / gain, 0)
    last.limits, last.windup = (
        (0, maybe(50 + 5 / gain, 100)),
        str(rng.choice(["clamp", "conditional", "back_calculation"])),
    )

    rows = int(rng.integers(1000, 3000)) * every
    setpoint = np.full(rows, 50.0)
    for i, start in enumerate((rows * (np.arange(4) + rng.uniform(0.3, 0.8, 4)) / 4.3).astype(int)):
        setpoint[start:] += round(rng.uniform(4, 8), 1) * (1, -1, -1, 1)[i]
    d = np.repeat(rng.uniform(-2, 2, 12), rows // 12 + 1)[:rows] * (rng.random() < 0.7) + 0.1 * rng.normal(size=rows)
    load = np.cumsum(rng.normal(size=rows)) * between(0.3, 2) / gain / np.sqrt(rows)
    noise, decimals = between(0.02, 0.2) * rng.normal(size=(rows, 2)), rng.integers(1, 4, 2)
    quantised = rng.random() < 0.5  # whether the controller, too, sees only the logged digits
    x, flows, log = 0.0, [0.0] * delay, []
    for k in range(rows):
        y = 50 + np.array([x, flows[-1]]) + noise[k]
        y = y.round(decimals[0]) if quantised else y
        target = outer.step(y[0], setpoint[k], d[k])
        u = last.step(y[1], target, d[k]) if cascade else target
        flows.append(flows[-1] + (u - 50 - flows[-1]) / 4 if cascade else u - 50)
        x += (sign * gain * (flows[-1 - delay] + load[k]) + d[k] * bool(last.forward) - x) / lag
        log.append([*y, setpoint[k], target, u])
    table, ny = np.array(log)[::every], len(loops)
    table[:, 3] *= rng.random() < 0.5  # The inner setpoint of a cascade may not be logged.
    y, setpoints = table[:, :ny].round(decimals[0]), table[:, 2 : 2 + ny].round(decimals[0])
    disturbance = d[::every].round(decimals[0]) if last.forward else None
    return metaici.Episode(
        y, table[:, 4].round(decimals[1]), setpoint=setpoints, dt=every, disturbance=disturbance
    ), loops


def gain_error(found: metaici.PID | metaici.Cascade, loops: list[Loop]) -> float:
    """The largest relative error of kp, ki and kd in any loop. A false kd counts by its share of C in one step."""
    pids = [found.outer, found.inner] if isinstance(found, metaici.Cascade) else [found]
    if len(pids) != len(loops):
        return np.inf
    true = np.array([[loop.kp, loop.ki, loop.kd] for loop in loops])
    gains = np.array(
        [[pid.kp, pid.ki, pid.kd / (1 if loop.kd else pid.dt)] for pid, loop in zip(pids, loops, strict=True)]
    )
    return float(np.max(np.abs(gains - true) / np.abs(np.where(true == 0, true[:, :1], true))))


def population(seeds: range, slow: bool) -> None:
    errors, seconds, fine, accepted = [], [], [], 0
    for seed in seeds:
        (episode, loops), start = draw(seed, slow), time.process_time()
        try:
            with warnings.catch_warnings(action="ignore"):
                found = metaici.fit_controller(episode)
            error, outcome = gain_error(found, loops), describe(found)
        except metaici.FitError as refusal:
            error, outcome = np.nan, str(refusal)
        errors.append(error)
        fine.append(not any(np.array_equal(signal, signal.round(1)) for signal in (episode.y, episode.u[:, 0])))
        seconds.append(time.process_time() - start)
        accepted += not np.isnan(error) and metaici.check_law(episode.under(found)).agrees
        if not error <= 0.05:
            print(f"seed {seed}: off by {error:.0%}", *loops, outcome, sep="\n  ", flush=True)
    off = np.array(errors)
    for name, part in (
        ("all", off),
        ("y and u with 2 or 3 decimals", off[fine]),
        ("either with 1", off[~np.array(fine)]),
    ):
        print(
            f"{name}, {len(part)}: gains within 5% in {np.sum(part <= 0.05)}; off by over 20% and accepted in "
            f"{np.sum(part > 0.2)}; refused in {np.isnan(part).sum()}"
        )
    print(f"check_law agrees in {accepted}; CPU time: median {np.median(seconds):.2f} s, longest {max(seconds):.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 200], metavar=("FIRST", "LAST"))
    parser.add_argument("--slow", action="store_true")
    options = parser.parse_args()
    measured(options.data) if options.data else population(range(*options.seeds), options.slow)


if __name__ == "__main__":
    main()
