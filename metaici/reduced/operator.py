"""An energy-preserving quadratic model of the loop in POD coordinates, for plants with many measured states."""

from dataclasses import dataclass
from itertools import combinations
from math import comb
from typing import ClassVar, Literal

import numpy as np

from closedloop_envs.arrays import join
from closedloop_envs.checks import check_fields, count
from closedloop_envs.system import System
from metaici._util.differences import variation
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.operators.contract import Arrays, Operator
from metaici.reduced.basis import POD, pod
from metaici.reduced.contexts import hidden_parameters
from metaici.reduced.dynamics import Dynamics
from metaici.reduced.library import Library
from metaici.reduced.loop import CompiledLoop, QuadraticLoop
from metaici.reduced.memory import require_memory
from metaici.reduced.recipe import Recipe
from metaici.reduced.regression import window_width
from metaici.reduced.runs import Run
from metaici.reduced.selection import Search, check_class
from metaici.systems.certificate import REBUILT_PLANT, Claim

# The convex fit sees about this many steps.
SETUP_ROWS = 40_000
# Up to this order every entry of the matrices is a parameter.
FULL_ORDER = 4
# S differs between tasks only while that needs no more energy equalities than this, for their cost is cubic.
MOST_EQUALITIES = 2000
# A unit of a free parameter changes its part of the model by about this share.
FREEDOM = 0.3


@dataclass(frozen=True)
class Quadratic(Operator):
    """A loop operator for plants with many measured states: an energy-preserving quadratic model in POD coordinates.

        x' = (J - R + S(x)) x + B r + d,  y = offset + decoder x,  with J and S(x) skew and R positive definite

    Its gain from r to y is finite for all weights. x are the POD coordinates of y, so y must hold the whole
    state of the loop. Convex operator inference on the tasks gives the matrices, and the few directions in
    which they differ between tasks; the parameters are amounts of those directions (`context`) and of some
    general ones (`free`).

    order: the number of POD modes. None keeps those that stand above the noise, up to 20.
    """

    order: int | None = None

    kind: ClassVar[Literal["plant", "loop"]] = "loop"
    learners: ClassVar[tuple[str, ...]] = ("Context",)

    def __post_init__(self) -> None:
        if self.order is not None:
            check_fields(self, count, "order")

    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        """Run operator inference on the tasks, and return zero parameters and, as constants, the POD
        maps and matrices.
        """
        tasks = [excerpt(task, max(100, SETUP_ROWS // len(tasks))) for task in tasks]
        episodes = [episode for task in tasks for episode in task]
        if (self.order or 0) > episodes[0].ny:
            raise ValueError(
                f"Quadratic takes its state from the {episodes[0].ny} outputs, so order cannot be {self.order}. "
                "For hidden states use StateSpace, the default operator."
            )
        y = np.concatenate([episode.y for episode in episodes])
        # Advection preserves the energy about the true zero. An operating point far from it is another matter.
        far = np.linalg.norm(y.mean(axis=0) / (variation(y) + variation(y).mean())) > np.sqrt(y.shape[1])
        basis = pod([episode.y for episode in episodes], rank=self.order, centre=bool(far), seed=seed)
        dynamics, size = _infer(tasks, basis)

        root, (origin, *units) = dynamics.frame.root, np.eye(size + 1, size, -1)
        fields = [dynamics.field(mu).within(dynamics.frame) for mu in (origin, *units)]
        linear, skew = (np.stack([getattr(field, name) for field in fields]) for name in ("linear", "skew"))
        linear[1:], skew[1:] = linear[1:] - linear[0], skew[1:] - skew[0]
        maps = {
            "offset": basis.offset,
            "encoder": basis.modes @ root.T,
            "decoder": np.linalg.solve(root.T, basis.modes.T),
        }
        free = _free_directions(linear[0], skew[0], episodes, maps)
        constants = {
            "linear": np.concatenate([linear, [FREEDOM * direction for direction, _ in free]]),
            "skew": np.concatenate([skew, [FREEDOM * direction for _, direction in free]]),
            "rate": dynamics.rate,
            "dt": dynamics.dt,
            "substeps": dynamics.substeps,
        }
        return {"context": np.zeros(size), "free": np.zeros(len(free))}, constants | maps

    def build(self, params: Arrays, constants: Arrays) -> System:
        """Return the loop, whose matrices are the mean ones plus the parameters (context, free) times
        their directions.
        """
        return QuadraticLoop(join(params["context"], params["free"]), constants)

    def compile(self, params: Arrays, constants: Arrays) -> CompiledLoop:
        """Return the same loop as `build` on NumPy arrays, with a compiled kernel for whole runs."""
        return CompiledLoop(join(params["context"], params["free"]), constants)

    def belief(self, params: Arrays, constants: Arrays) -> dict[str, tuple[np.ndarray, float]]:
        """Return the prior of each parameter, a Gaussian with mean 0 and standard deviation 3."""
        return {name: (np.zeros_like(p), 3.0) for name, p in params.items()}

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        """Return the proof of a finite gain: d|x|/dt <= -decay_rate |x| + |B r + d|, with the least eigenvalue of R."""
        loop = self.compile(params, constants)
        linear = loop.linear(loop.theta)
        a, b, d = np.split(linear, [len(linear), -1], axis=1)
        rate, reach = -np.linalg.eigvalsh(a + a.T)[-1] / 2, np.linalg.norm(constants["decoder"], 2)
        found = {
            "decay_rate": rate,
            "gain": reach * np.linalg.norm(b, 2) / rate,
            "bias": reach * np.linalg.norm(d) / rate,
            "start_gain": reach * np.linalg.norm(constants["encoder"], 2),
            "y_centre": constants["offset"],
        }
        finite = (
            "The learned loop r -> y has a finite gain, by construction: at every step, |y - y_centre| is at most "
            "start_gain exp(-decay_rate t) |y[0] - y_centre| + bias + gain sup |r|. It is not proved to contract."
        )
        return [Claim("finite_gain", "proved", finite, found), REBUILT_PLANT]


def _infer(tasks: list[list[Episode]], basis: POD) -> tuple[Dynamics, int]:
    """Return a stable model that is affine in the tasks' hidden parameters, and the number of those parameters."""
    first = tasks[0][0]
    grouped = [[Run(basis.project(e.y), e.r[: e.steps], np.zeros(0)) for e in task] for task in tasks]
    runs = [run for task in grouped for run in task]
    rows, width = sum(len(run.u) for run in runs), window_width(runs, basis.reduces)

    def recipe(runs: list[Run], dependence: dict[str, list[tuple[int, ...]]]) -> Recipe:
        library = Library.of(basis.rank, first.nu, "quadratic", True, dependence, np.array([run.mu for run in runs]))
        require_memory(library, rows, "global", sparse=False)
        return Recipe(library, runs, first.dt, "global", width, not basis.reduces)

    search, size = Search(recipe(runs, {})), 0
    if len(tasks) > 1:
        mu, blocks, setting, _ = hidden_parameters(search.recipe, grouped)
        size, runs = mu.shape[1], [run._replace(mu=row) for task, row in zip(grouped, mu, strict=True) for run in task]
        blocks = blocks if comb(basis.rank + 2, 3) * (1 + size) <= MOST_EQUALITIES else "cAB"
        search = Search(recipe(runs, {name: [(), *((d,) for d in range(size))] for name in blocks}), usual=setting)
    return check_class(search, may_learn=True, advise=False)[0].dynamics, size


def _free_directions(
    linear: np.ndarray, skew: np.ndarray, episodes: list[Episode], maps: Arrays
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return pairs of changes of [A B d] and of S along which a new plant may differ, scaled to those matrices."""
    n, r = len(linear), np.concatenate([episode.r[: episode.steps] for episode in episodes])
    x = (np.concatenate([episode.y[: episode.steps] for episode in episodes]) - maps["offset"]) @ maps["encoder"]
    a, b = linear[:, :n], linear[:, n:-1]
    if n <= FULL_ORDER:
        sizes, speed = variation(x), np.abs(np.linalg.eigvals(a)).max()
        scale = speed * np.outer(sizes, 1 / np.concatenate([sizes, variation(r), [1.0]]))
        changes, skew_changes = list(np.eye(linear.size).reshape(-1, *linear.shape) * scale), []
        for k in range(n):
            for i, j in combinations(range(n), 2):
                skew_changes.append(np.zeros_like(skew))
                skew_changes[-1][k, [i, j], [j, i]] = np.array([1, -1]) * min(scale[i, j], scale[j, i]) / sizes[k]
    else:
        # Losses, coupling, each actuator's strength and offset, and a retuning of the feedback that the data had.
        feedback = np.concatenate([episode.u[: episode.steps] for episode in episodes]) - r
        law = np.linalg.lstsq(x - x.mean(axis=0), feedback)[0].T
        columns = np.eye(linear.shape[1])
        changes = [part @ columns[:n] for part in ((a + a.T) / 2, (a - a.T) / 2)]
        for j, actuator in enumerate(b.T):
            rows = [columns[n + j], variation(r)[j] * columns[-1], *(law @ columns[:n] if law.any() else ())]
            changes += [np.outer(actuator, row) for row in rows]
        skew_changes = [skew]
    return [(change, 0 * skew) for change in changes] + [(0 * linear, twist) for twist in skew_changes]
