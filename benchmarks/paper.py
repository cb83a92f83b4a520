"""What the two experiments of the Meta-ICI paper share: options, the true-equations reference and tables."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import scipy.optimize
from numpy.typing import ArrayLike

import metaici
from benchmarks import common
from closedloop_envs.system import System
from metaici.models.simulation import plant_of
from metaici.operators.weights import Weights
from metaici.systems.loops import Drive, run


def options(description: str | None) -> argparse.ArgumentParser:
    parser = common.options(description)
    parser.add_argument("--out", type=Path, default=Path("build/paper"), help="for the results, and to resume from")
    return parser


def kept(path: Path, train: Callable[[Path], Any], **own: Any) -> Any:
    """The model or prior in that file, which `train(its checkpoint)` makes if it is not there yet."""
    if not path.exists():
        train(path.with_suffix(".run")).save(path)
    return metaici.load(path, **own)


def rebuilt(weights: Weights, data: list[metaici.Episode]) -> System:
    """The plant inside a loop that was learned from these data. Unlike a `Model`, it exists even if it diverges."""
    loop = weights.operator.compile(weights.params, weights.constants)  # Not traced: most are run only once.
    return plant_of(weights, loop, data[0].controller, data[0].setpoint[0])


def true_equations(family: str, data: list[metaici.Episode], **ranges: tuple[float, float]) -> System:
    """The family's own equations, with the parameters in `ranges` fitted to the closed-loop error in y."""
    y, drive = np.stack([episode.y for episode in data]), Drive.logged(data, 0, data[0].steps)

    def plant(values: np.ndarray) -> System:
        return gym.make(f"{family}-OpenLoop-v0", **dict(zip(ranges, values, strict=True))).get_wrapper_attr("plant")

    def error(values: np.ndarray) -> np.ndarray:
        system = plant(values)
        return (run(system, system.init(y[:, 0]), drive).y - y).ravel()

    return plant(scipy.optimize.least_squares(error, np.mean(list(ranges.values()), axis=1), bounds=(0, np.inf)).x)


def cell(values: ArrayLike, digits: int) -> str:
    """mean ± standard deviation over seeds."""
    v = np.asarray(values, dtype=float)
    return f"{v.mean():.{digits}f} ± {v.std():.{digits}f}" if np.all(np.abs(v) < 1e3) else "diverges"


def write_table(path: Path, header: list[str], rows: Iterable[list[str]]) -> None:
    """As Markdown, to the file and the screen."""
    padded = (row + [""] * (len(header) - len(row)) for row in (header, ["---"] * len(header), *rows))
    text = "".join(f"| {' | '.join(row)} |\n" for row in padded)
    path.write_text(text, encoding="utf-8")
    print(f"{path}\n\n{text}")
