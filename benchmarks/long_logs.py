"""Time and memory of `fit` against the length of a log: python -m benchmarks.long_logs

Each seed is one process loop, logged for each number of rows. Each fit runs in a fresh process, after a short one that
loads the compiled code. Time is CPU time, and memory is the peak's rise during the fit (Linux).
"""

import argparse
import multiprocessing
import time
import warnings
from pathlib import Path

import numpy as np

import metaici
from benchmarks.common import spread
from benchmarks.loops import Loop, draw, response_of
from benchmarks.reading import peak


def measure(short: Loop, loop: Loop) -> tuple[float, float, float]:
    """Seconds, MB, and the error of the frequency response in percent."""
    warnings.simplefilter("ignore", metaici.FitWarning)
    metaici.fit(short.episode, progress=False)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present use.
    before, start = peak(), time.process_time()
    model = metaici.fit(loop.episode, progress=False)
    return time.process_time() - start, peak() - before, 100 * loop.error(response_of(model, loop.angles))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rows", type=int, nargs="+", default=[8640, 86_400])
    args, means = parser.parse_args(), []
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for rows in args.rows:
            results = [pool.apply(measure, (draw(seed), draw(seed, rows=rows))) for seed in seeds]
            seconds, memory, errors = np.transpose(results)
            means.append([rows, seconds.mean(), memory.mean()])
            print(f"{rows:,} rows: {spread(seconds, 2)} s, {spread(memory)} MB, error {spread(errors)} %", flush=True)
    growth = np.divide(means[-1], means[0])
    print("{:.3g} times the rows: {:.1f} times the time, and {:.1f} times the memory".format(*growth))


if __name__ == "__main__":
    main()
