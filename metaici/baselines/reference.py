"""The reference of the benchmark: a family's true equations, with their parameters fitted to the shot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.optimize
from numpy.typing import ArrayLike

from closedloop_envs import Family, System
from closedloop_envs.family import FamilyEnv
from closedloop_envs.registry import get_family
from metaici.data.checks import as_episodes
from metaici.data.episode import Episode
from metaici.models.fitting import fit
from metaici.operators.equations import Equations
from metaici.systems.loops import Drive, run

# With more states than this, the Kalman filter that fits `Equations` takes minutes.
MOST_FILTERED_STATES = 16
# A field is fitted on simulations of this many samples.
WINDOW = 10


def true_equations(family: Family | str) -> Callable[[Sequence[list[Episode]]], Any]:
    """Return the method that fits the true equations of this family to each target, and ignores the sources.

    It knows the equations, the dead times and the parameters' ranges, but not the target's parameters. The fit is
    `fit(episodes, operator=Equations(...))`. A large plant whose whole state is measured, such as Burgers' field, needs
    no state estimator: it is fitted by least squares on short simulations that start from measured states.
    """
    return _TrueEquations(get_family(family) if isinstance(family, str) else family)


@dataclass(frozen=True)
class _TrueEquations:
    """The baseline that fits a family's true equations. It learns nothing from the sources, so it is its own prior."""

    family: Family

    def __call__(self, sources: Sequence[list[Episode]]) -> "_TrueEquations":
        return self

    def adapt(self, episodes: Episode | Sequence[Episode]) -> Any:
        family, task = self.family, as_episodes(episodes)
        if family.order == task[0].ny > MOST_FILTERED_STATES and not family.delay:
            return _fit_field(family, task)
        settings: dict[str, Any] = {name: getattr(family, name) for name in ("order", "rest", "substeps", "delay")}
        return fit(task, operator=Equations(family.dynamics, family.parameters, **settings), progress=False)


@dataclass(frozen=True)
class _Field:
    """A plant whose state is its output, so that a forecast starts from the last measurement."""

    plant: System

    def simulate(self, u: ArrayLike, *, history: Episode) -> np.ndarray:
        return self.responses(history.y_filled[-1:], np.reshape(u, (1, -1, history.nu)))[0]

    def responses(self, y0: np.ndarray, u: np.ndarray) -> np.ndarray:
        return run(self.plant, y0, Drive.open(u, y0.shape[1])).y


def _fit_field(family: Family, episodes: list[Episode]) -> _Field:
    """Find the parameters, within their valid ranges, that minimise the squared simulation error over short windows."""
    task, length = FamilyEnv(family, closed_loop=False).task, min(WINDOW, *(episode.steps for episode in episodes))
    windows = [(episode, k) for episode in episodes for k in range(0, episode.steps - length + 1, length)]
    y = np.stack([episode.y_filled[k : k + length + 1] for episode, k in windows])
    u = np.stack([episode.u[k : k + length] for episode, k in windows])

    def member(values: np.ndarray) -> _Field:
        return _Field(family.plant(task, dict(zip(family.parameters, values.tolist(), strict=True))))

    default, low, high, valid = (np.array(column) for column in zip(*family.parameters.values(), strict=True))
    found = scipy.optimize.least_squares(
        lambda values: (member(values).responses(y[:, 0], u) - y).ravel(), default, bounds=valid.T, x_scale=high - low
    )
    return member(found.x)
