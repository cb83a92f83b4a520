"""Sections on measured data. docs/reference/accuracy.md describes the sets."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.ndimage

import metaici
from benchmarks import datasets, measured
from benchmarks.regression.figures import Figure, Figures, Trial, count, error, fit

# The sample time, the training rows, and the rows of each test.
OPEN_LOOP = {
    "silverbox": (1 / 610.35, (40650, 105712), {"multisine": (105712, 127400), "arrow": (100, 40575)}),
    "wiener_hammerstein": (1 / 51200, (5200, 105200), {"test": (105200, 184000)}),
    "cascaded_tanks": (4.0, (0, 1024), {"test": (1024, 2048)}),
    "heat_exchanger": (1.0, (0, 3000), {"test": (3000, 4000)}),
    "glass_furnace": (1.0, (0, 900), {"test": (900, 1247)}),
}
WARMUP = 50
LOGS = {
    "dcs_flow_loop.txt": {"time": 0, "y": "PV", "u": "MV"},
    "reflow_preamble.log": {"time": "time", "y": "oven temperature", "u": "PWM controller"},
    "box_heater_pi.csv": {"time": "time_s", "y": "int_temp_c", "u": "amps"},
    "chamber_no_time.csv": {"dt": 1, "y": "adc", "u": "output"},
    "tank_level_pid.mat": {"time": "Zeit", "y": "NiveauTank2", "u": "PumpeRechts"},
    "motor_pi.csv": {"time": "Tempo", "y": "Vel", "u": "Controle", "u_shift": 1},
}


def protocol(run: Callable[[Path, int], dict[str, float]], trial: Trial) -> Figures:
    """One of `benchmarks.measured`. A pole has no known truth, so it is only shown."""
    results = [run(trial.data, seed) for seed in trial.seeds]
    trial.say(*results)
    columns = {label: [result[label] for result in results] for label in results[0]}
    poles = columns.pop("pole", None)
    figures = {f"{label}: FIT": fit(values) for label, values in columns.items()}
    return figures | ({"pole, 1/s": Figure(float(np.median(poles)))} if poles else {})


def go2(trial: Trial) -> Figures:
    """Each seed leaves out one leg."""
    return protocol(lambda folder, seed: measured.go2(folder, seed, legs=[seed % 4]), trial)


def forecast(model: metaici.Model, log: metaici.Episode, first: int, start: int, end: int) -> np.ndarray:
    """y[start:end] minus a free run, whose state comes from the rows first:start."""
    history = metaici.Episode(log.y[first:start], log.u[first : start - 1], dt=log.dt)
    return log.y[start:end] - model.simulate(log.u[start - 1 : end - 1], history=history)[1:]


def open_loop(name: str, trial: Trial) -> Figures:
    """A free run over each test, after 50 rows that set the state. FIT is the mean over outputs."""
    dt, (first, last), tests = OPEN_LOOP[name]
    with np.load(trial.data / "open_loop" / f"{name}.npz") as data:
        log = metaici.Episode(data["y"], data["u"], dt=dt)
    train = metaici.Episode(log.y[first:last], log.u[first:last], dt=dt)
    models, figures = [measured.fitted([train], seed) for seed in trial.seeds], {}
    for label, (start, end) in tests.items():
        squares = np.array([np.mean(forecast(m, log, start, start + WARMUP, end) ** 2, axis=0) for m in models])
        figures[f"{label}: FIT"] = fit(100 * np.mean(1 - np.sqrt(squares) / log.y[start + WARMUP : end].std(axis=0), 1))
        figures[f"{label}: rms"] = error(np.sqrt(squares.mean(axis=1)))
    return figures


def logs(trial: Trial) -> Figures:
    """Logs as their authors saved them, with no controller. They have no truth, so this only guards against change.

    The first 70% is fitted. The rest is forecast in ten pieces, and the error is set against the whole log's spread.
    """
    figures = {}
    for name, columns in LOGS.items():
        log, scores = max(metaici.read_log(trial.data / "ordinary_logs" / name, **columns), key=len), []
        edges = np.linspace(0.7 * len(log), len(log), 11).astype(int)
        for seed in trial.seeds:
            try:
                model = metaici.fit(log[: edges[0]], seed=seed, progress=False)
            except (ValueError, metaici.FitError) as refusal:
                trial.say(name, "refused:", refusal)
                scores.append(-np.inf)
                continue
            misses = np.concatenate([forecast(model, log, 0, *edges[i : i + 2]) for i in range(10)])
            scores.append(100 * (1 - np.sqrt(np.nanmean(misses**2)) / np.nanstd(log.y)))
            trial.say(f"{name}: FIT {scores[-1]:.1f}, {model.operator}", *model.notes)
        figures[f"{name}: FIT"] = fit(scores)
    return figures


def _servo_error(model: metaici.Model, test: metaici.Episode) -> float:
    """The mean absolute error of a free run of the loop, in mrad, without the bus's failed reads."""
    y = test.y[:, 0]
    typical = scipy.ndimage.median_filter(y, 9, mode="nearest")
    y = np.where(abs(y - typical) <= 0.1, y, typical)
    run = model.simulate_loop(setpoint=test.setpoint, controller=test.controller, y0=y[0])
    return 1000 * float(np.mean(abs(run.y[: len(y), 0] - y)))


def servos(trial: Trial) -> Figures:
    """Each seed leaves out one load. The sources ran under kp 8 and 24, the target under 16, the tests otherwise."""
    loads, errors = datasets.servos(trial.data / "servo_pendulums"), {}
    for seed in trial.seeds:
        own = loads[seed % len(loads)]
        prior = metaici.meta_fit([runs[8] + runs[24] for runs in loads if runs is not own], progress=False)
        trial.say(f"seed {seed}: {prior.operator}")
        for way, learn in {"adapt": prior.adapt, "fit": metaici.fit}.items():
            for rows in (200, 590):
                try:
                    model = learn(own[16][0][:rows], progress=False)
                    miss = np.mean([_servo_error(model, test) for test in own[4] + own[12] + own[32]])
                    trial.say(f"seed {seed}, {way}, {rows} rows: {miss:.1f} mrad, {model.operator}", *model.notes)
                except (ValueError, metaici.FitError) as refusal:
                    trial.say(f"seed {seed}, {way}, {rows} rows: refused:", refusal)
                    miss = np.inf
                errors.setdefault(f"{way}, {rows / 100:g} s: mrad", []).append(miss)
    adapted, alone = np.split(np.array(list(errors.values())), 2)
    figures = {label: error(values) for label, values in errors.items()}
    return figures | {"adapt over 20% worse than fit": count((adapted > 1.2 * alone).any(axis=0), "lower")}
