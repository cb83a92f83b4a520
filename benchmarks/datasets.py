"""The measured data sets as episodes, each with its controller's law."""

from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io

import metaici


def counts(celsius: np.ndarray) -> np.ndarray:
    """Minus the thermistor's ADC reading, on which the Peltier chamber's PID works. It rises with temperature."""
    ohms = 11800 * np.exp(3977 * (1 / (celsius + 273.15) - 1 / 294.15))
    return -1023 * ohms / (9853 + ohms)


def celsius(reading: np.ndarray) -> np.ndarray:
    """The inverse of `counts`."""
    ohms = -9853 * reading / (1023 + reading)
    return 1 / (np.log(ohms / 11800) / 3977 + 1 / 294.15) - 273.15


def peltier(folder: Path) -> dict[int, metaici.Episode]:
    """Each run by its number, with y in `counts`. The firmware assumes 0.1 s but runs every 0.25 s."""
    runs = {}
    for run in pd.read_csv(folder / "index.csv").itertuples():
        setpoint, y, u = np.loadtxt(folder / run.file, delimiter=",", unpack=True)
        pid = metaici.PID(run.kp, run.ki / 2.5, run.kd * 2.5, dt=0.25, limits=(0, 255), derivative_on="measurement")
        runs[run.run] = metaici.Episode(counts(y), u, setpoint=counts(setpoint), dt=0.25, controller=pid)
    return runs


def emps(folder: Path) -> list[metaici.Episode]:
    """The training record and the test record, under u = kv (kp (setpoint - y) - (y[k] - y[k-2]) / 2 ms)."""
    episodes = []
    for name in ("DATA_EMPS.mat", "DATA_EMPS_PULSES.mat"):
        data = scipy.io.loadmat(folder / name, squeeze_me=True)
        kp, kv = float(data["kp"]), float(data["kv"])
        cascade = metaici.LinearController(
            [[0, 0], [1, 0]],
            [[0, 1], [0, 0]],
            [[0, kv / 0.002]],
            [[kv * kp, -kv * kp - kv / 0.002]],
            dt=1e-3,
            on="both",
        )
        pulses = data.get("pulses_N", 0.0)
        episodes.append(
            metaici.Episode(data["qm"], data["vir"], r=pulses, setpoint=data["qg"], dt=1e-3, controller=cascade)
        )
    return episodes


def go2(folder: Path) -> list[metaici.Episode]:
    """The 12 joints, three to a leg. The torque was not logged, so it comes from the presumed PD law."""
    pd_law = metaici.PID(kp=20, kd=1.5, dt=0.005, derivative_on="measurement")
    with np.load(folder / "go2_air.npz") as data:
        joints = zip(data["dof_pos"].T, data["des_dof_pos"].T, strict=True)
        return [metaici.Episode(y, setpoint=setpoint, dt=0.005, controller=pd_law) for y, setpoint in joints]


def servos(folder: Path) -> list[dict[int, list[metaici.Episode]]]:
    """For each of the eight loads, its runs by their kp. The duty was not logged, so it comes from the P law."""
    with np.load(folder / "sts3215.npz") as data:
        y, goals, gains, masses, lengths = (data[name] for name in ("y", "setpoint", "kp", "mass", "length"))
    # The firmware moves its setpoint towards the goal at up to 5 rad/s.
    setpoints, last = np.empty(goals.shape), np.median(y[:, :5], axis=1)
    for k, goal in enumerate(goals.T):
        setpoints[:, k] = last = np.clip(goal, last - 0.05, last + 0.05)
    loads: dict[tuple[float, float], dict[int, list[metaici.Episode]]] = {}
    for i, kp in enumerate(gains):
        run = metaici.Episode(y[i], setpoint=setpoints[i], dt=0.01, controller=metaici.Gain(0.165 * kp, limits=(-1, 1)))
        loads.setdefault((masses[i], lengths[i]), {}).setdefault(int(kp), []).append(run)
    return [loads[load] for load in sorted(loads)]
