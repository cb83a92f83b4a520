"""The field's open-loop records beside two peers: python -m benchmarks.field FOLDER [NAME ...]

jax-sysid gets the order that `fit` chose, a direct term, and as many CPU seconds, besides those in which it compiles.
N4SID runs at every order and three depths, and the best on the test is shown. Install jax-sysid and nfoursid first.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.linalg

import metaici
from benchmarks import peers
from benchmarks.regression.records import OPEN_LOOP, WARMUP, forecast

Predictor = Callable[[metaici.Episode], np.ndarray]


def n4sid(train: metaici.Episode) -> Iterator[Predictor]:
    """Each finds its state by the Kalman filter of its own noise model. It sees at most 10,000 rows."""
    from nfoursid.nfoursid import NFourSID

    signals, ny = np.hstack([train.y, train.u])[:10_000], train.ny
    frame = pd.DataFrame(signals - (mean := signals.mean(axis=0)), columns=list(map(str, range(len(mean)))))
    for depth in (5, 10, 20):
        method = NFourSID(frame, list(frame.columns[:ny]), list(frame.columns[ny:]), num_block_rows=depth)
        method.subspace_identification()
        for order in range(1, min(25, depth * ny)):
            plant, noise = method.system_identification(rank=order)
            a, b, c, d, r, s, q = plant.a, plant.b, plant.c, plant.d, noise[:ny, :ny], noise[ny:, :ny], noise[ny:, ny:]
            try:
                p = scipy.linalg.solve_discrete_are(a.T, c.T, q, r, s=s)
            except (ValueError, np.linalg.LinAlgError):
                continue
            gain = (a @ p @ c.T + s) @ np.linalg.inv(c @ p @ c.T + r)

            def predict(test: metaici.Episode, a=a, b=b, c=c, d=d, gain=gain) -> np.ndarray:
                x, found = np.zeros(len(a)), []
                for k, (y, u) in enumerate(zip(test.y - mean[:ny], test.u - mean[ny:], strict=True)):
                    found.append(c @ x + d @ u)
                    x = a @ x + b @ u + (gain @ (y - found[-1]) if k < WARMUP else 0)
                return mean[:ny] + found[WARMUP:]

            yield predict


def score(error: np.ndarray, test: metaici.Episode) -> tuple[float, float]:
    """FIT, as the mean over the outputs, and the rms error."""
    squares = np.nan_to_num(np.mean(error**2, axis=0), nan=np.inf)
    return float(100 * np.mean(1 - np.sqrt(squares) / test.y[WARMUP:].std(axis=0))), float(np.sqrt(squares.mean()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(OPEN_LOOP))
    parser.add_argument("--given", nargs=2, type=int, metavar=("ORDER", "SECONDS"), help="of an earlier `fit`")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.names:
        dt, (first, last), tests = OPEN_LOOP[name]
        with np.load(args.folder / "open_loop" / f"{name}.npz") as data:
            log = metaici.Episode(data["y"], data["u"], dt=dt)
        train, test, found = log[first:last], log[slice(*next(iter(tests.values())))], {}
        if args.given:
            order, seconds = args.given
        else:
            start, model = time.process_time(), metaici.fit(train, progress=False)
            order, seconds = model.operator.order, time.process_time() - start
            found["metaici"] = score(forecast(model, test, 0, WARMUP, len(test)), test)
        rival = peers.jax_sysid([train], 0, order, seconds, WARMUP, direct=True)
        found["jax-sysid"] = score(rival.predict(test) - test.y[WARMUP:], test)
        if train.ny > 1:  # The others are far from linear.
            found["N4SID"] = max(score(predict(test) - test.y[WARMUP:], test) for predict in n4sid(train))
        rows = (f"{label} FIT {fit:.1f}, rms {rms:.3g}" for label, (fit, rms) in found.items())
        print(f"{name}, {seconds:.0f} s:", "; ".join(rows), flush=True)
