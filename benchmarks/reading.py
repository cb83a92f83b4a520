"""Time and memory of `read_log` against the number of rows: python -m benchmarks.reading

Each read runs in a fresh process. Time is CPU time, and memory is the rise of its peak over the imports (Linux).
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
import scipy.signal

import metaici
from benchmarks.common import spread
from metaici.logs.table import MAX_BYTES, MAX_ROWS

PI = metaici.PID(1.0, 0.2, dt=1.0)
COLUMNS = {"time": "t", "y": "temp", "u": "pwm", "setpoint": "target", "controller": PI}


def log(rows: int, seed: int) -> pd.DataFrame:
    """0.2 / (z - 0.9) under `PI`, with noise, logged to three decimals."""
    rng = np.random.default_rng(seed)
    target, noise = np.repeat(rng.uniform(20, 40, rows // 200 + 1).round(), 200)[:rows], rng.normal(0, 0.05, rows)
    error = scipy.signal.lfilter([1, -1.9, 0.9], [1, -1.66, 0.7], target - noise)
    signals = {"temp": target - error, "pwm": error + 0.2 * np.cumsum(error), "target": target}
    return pd.DataFrame({"t": np.arange(rows), **signals}).round(3)


def european(frame: pd.DataFrame, path: Path) -> None:
    stamps = pd.Timestamp("2024-02-01") + pd.to_timedelta(frame["t"], unit="s")
    frame.assign(t=stamps.dt.strftime("%d.%m.%Y %H:%M:%S")).to_csv(path, sep=";", decimal=",", index=False)


WRITERS: dict[str, Callable[[pd.DataFrame, Path], None]] = {
    "plain.csv": lambda frame, path: frame.to_csv(path, index=False),
    "dates-and-decimal-commas.csv": european,
    "log.parquet": lambda frame, path: frame.to_parquet(path),
    "log.npz": lambda frame, path: np.savez(path, **frame),
    "log.mat": lambda frame, path: scipy.io.savemat(path, {name: frame[name].to_numpy() for name in frame}),
    "log.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


def peak() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(small: Path, path: Path, check: bool) -> tuple[float, float, float]:
    """Seconds and MB to read, and seconds to check the law."""
    warm = metaici.read_log(small, **COLUMNS)
    if check:
        metaici.check_law(warm)
    before, start = peak(), time.process_time()
    episodes = metaici.read_log(path, **COLUMNS)
    seconds, memory = time.process_time() - start, peak() - before
    assert len(episodes) == 1
    assert not check or metaici.check_law(episodes).agrees
    return seconds, memory, time.process_time() - start - seconds


def refusals(folder: Path) -> None:
    (long := folder / "long.csv").write_text("t,temp,pwm,target\n" + "1,25.000,47.000,26.000\n" * (MAX_ROWS + 1))
    with (large := folder / "large.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    for path in (long, large):
        start = time.process_time()
        try:
            metaici.read_log(path, **COLUMNS)
        except ValueError as error:
            print(f"refused in {time.process_time() - start:.2f} s: {str(error).removeprefix(f'{folder}/')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS)[:-1])
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, spawn.Pool(1, maxtasksperchild=1) as pool:
        for kind in options.formats:
            small, path, check = Path(name, f"small-{kind}"), Path(name, kind), kind == "log.npz"
            WRITERS[kind](log(1000, 0), small)
            for rows in (100_000, 1_000_000):
                results = []
                for seed in range(options.seeds):
                    WRITERS[kind](log(rows, seed), path)
                    results.append(pool.apply(measure, (small, path, check)))
                seconds, memory, checking = np.transpose(results)
                law = f", then check_law {spread(checking, 2)} s" * check
                print(f"{kind}, {rows:,} rows: {spread(seconds, 2)} s, {spread(memory, 0)} MB{law}", flush=True)
        refusals(Path(name))


if __name__ == "__main__":
    main()
