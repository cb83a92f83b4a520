"""`fit` beside SIPPY on the same process loops: python -m benchmarks.sippy [METHOD ...]

SIPPY is given each plant's true order and dead time, and `fit` neither. Its prediction-error methods run on the
signals less their means, and on their differences, which suit a drifting load. Times are CPU seconds.
"""

import argparse
import contextlib
import io
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

import numpy as np
from sippy_unipi import system_identification

import metaici
from benchmarks.loops import draw, response_of

Response = Callable[[np.ndarray], np.ndarray]


class Case(Protocol):
    """What is needed of a loop with one input and one output, from any population."""

    episode: metaici.Episode
    order: int
    delay: int  # whole samples of dead time
    angles: np.ndarray  # radians per sample

    def error(self, response: np.ndarray) -> float:
        """The relative error of a frequency response on `angles`."""


def ours(loop: Case) -> Response:
    model = metaici.fit(loop.episode, progress=False)
    return lambda angles: response_of(model, angles)[:, 0, 0]


def theirs(method: str, differences: bool, loop: Case) -> Response:
    """The numerator has one term more than the order, which holds a fraction of a sample of dead time."""
    n, rows = loop.order, len(loop.episode) - loop.delay
    # SIPPY's own dead time pads its regressors, so the signals are shifted instead.
    y, u = loop.episode.y[loop.delay :][:rows, 0], loop.episode.u[:rows, 0]
    y, u = (np.diff(v) if differences else v - v.mean() for v in (y, u))
    settings = {
        "ARMAX": {"ARMAX_orders": [n, n + 1, n + differences, 0]},
        "BJ": {"BJ_orders": [n + 1, 1, 1, n, 0]},
        "PARSIM-K": {"SS_fixed_order": n},
    }[method]
    with contextlib.redirect_stdout(io.StringIO()):
        plant = system_identification(y, u, method, **settings).G
    return lambda angles: np.ravel(plant(np.exp(1j * angles))) * np.exp(-1j * angles * loop.delay)


METHODS: dict[str, Callable[[Case], Response]] = {
    "fit": ours,
    "ARMAX": partial(theirs, "ARMAX", False),
    "ARMAX-differences": partial(theirs, "ARMAX", True),
    "BJ": partial(theirs, "BJ", False),
    "BJ-differences": partial(theirs, "BJ", True),
    "PARSIM-K": partial(theirs, "PARSIM-K", False),
}


def compare(loops: Iterable[Case], methods: Iterable[str] = METHODS) -> dict[str, np.ndarray]:
    """For each method, the (loops, 2) errors and seconds, which are also printed. A failure is an infinite error."""
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in methods}
    for loop in loops:
        for name, rows in results.items():
            start = time.process_time()
            try:
                with warnings.catch_warnings(action="ignore"):
                    response = METHODS[name](loop)
            except (ValueError, RuntimeError, metaici.FitError) as failure:
                rows.append((np.inf, time.process_time() - start))
                print(f"{name} failed: {str(failure).splitlines()[0]}")
            else:
                seconds = time.process_time() - start
                rows.append((loop.error(response(loop.angles)), seconds))
        print(*(f"{name} {rows[-1][0]:.1%} in {rows[-1][1]:.2f} s;" for name, rows in results.items()), flush=True)
    for name, rows in results.items():
        errors, seconds = np.transpose(rows)
        print(
            f"{name}: within 25% on {np.sum(errors <= 0.25)} of {len(errors)}; "
            f"median error {np.median(errors):.1%}; median time {np.median(seconds):.2f} s"
        )
    return {name: np.array(rows) for name, rows in results.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", default=list(METHODS), help=", ".join(METHODS))
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.methods) - set(METHODS):
        parser.error(f"there is no method {unknown.pop()!r}; choose from {', '.join(METHODS)}")
    compare(map(draw, range(args.first_seed, args.first_seed + args.seeds)), args.methods)
