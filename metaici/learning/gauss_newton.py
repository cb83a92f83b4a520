"""Levenberg-Marquardt over one or many tasks, on windows that lengthen in stages."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from metaici.learning.problem import Problem, Reduced
from metaici.learning.residuals import Residuals, rough_gain
from metaici.operators.contract import Weights
from metaici.progress import SILENT, Progress


class Point(Protocol):
    """The unknowns of a fit: they give each task's parameters, and have a prior cost."""

    @property
    def thetas(self) -> np.ndarray:
        """(tasks, P)."""
        ...

    @property
    def penalty(self) -> float:
        """-2 log prior."""
        ...

    def moved(self, normals: list[Reduced], damping: float) -> Self:
        """The point after one damped Gauss-Newton step."""
        ...

    def reweighted(self, normals: list[Reduced]) -> Self:
        """The same parameters, under prior widths that the data support better."""
        ...


P = TypeVar("P", bound=Point)


def damped_solve(matrix: np.ndarray, right: np.ndarray, damping: float) -> np.ndarray:
    """(H + damping D)^-1 right. D lies between Marquardt's diag(H) and Levenberg's identity.

    Pure diag(H) would let the weights that matter least take the wildest steps.
    """
    diagonal = np.abs(np.diag(matrix))
    scale = np.sqrt(diagonal * diagonal.mean())
    return np.linalg.solve(matrix + np.diag(damping * scale + 1e-13 * diagonal + 1e-200), right)


@dataclass(frozen=True, eq=False)
class Fit(Generic[P]):
    """A fit in progress. `form` gives the operator and its constants; `point` the parameters.

    `least_variance` is a floor under the noise level of each channel, for data too few to show it.
    """

    form: Weights
    point: P
    problems: list[Problem]
    least_variance: np.ndarray | float = 0.0

    @cached_property
    def weights(self) -> list[Weights]:
        """Each task's weights."""
        return [self.form.at(theta) for theta in self.point.thetas]

    @property
    def pairs(self) -> list[tuple[Problem, Weights]]:
        return list(zip(self.problems, self.weights, strict=True))

    @cached_property
    def residuals(self) -> Residuals:
        found = Residuals.of(self.pairs)
        return found._replace(variance=np.maximum(found.variance, self.least_variance))

    @property
    def diverged(self) -> bool:
        """Whether the simulation is so far off that Gauss-Newton has nothing to go on."""
        typical = np.min([rough_gain(problem.table) for problem in self.problems], axis=0)
        return not np.all(self.residuals.variance * typical**2 < 1e8)

    def cost(self, gain: np.ndarray) -> float:
        return self.point.penalty + sum(float(p.costs(w, gain).sum()) for p, w in self.pairs)

    def normals(self, gain: np.ndarray | None = None) -> list[Reduced]:
        """Each task's normal equations, its first states eliminated."""
        gain = self.residuals.gain if gain is None else gain
        return [problem.linearize(weights, gain).eliminate(0.0) for problem, weights in self.pairs]

    def settled(self, gain: np.ndarray | None = None, iterations: int = 3) -> "Fit[P]":
        """With the first states fitted to the present weights."""
        problems = [p.settle(w, 100 * rough_gain(p.table) if gain is None else gain, iterations) for p, w in self.pairs]
        return replace(self, problems=problems)

    def recut(self, length: int) -> "Fit[P]":
        """On windows of another length."""
        return replace(self, problems=[problem.recut(weights, length) for problem, weights in self.pairs])

    def using_all_data(self) -> "Fit[P]":
        """With the held-out rows put back."""
        return replace(self, problems=[replace(problem, hold_out=False) for problem in self.problems])

    def staged(self, lengths: list[int], iterations: int, progress: Progress = SILENT) -> "Fit[P]":
        """Minimise on each window length in turn. The first must be the present one."""
        fit = self
        for i, length in enumerate(lengths):
            fit = fit.recut(length) if i else fit
            if fit.diverged:
                break
            fit = fit.minimised(iterations, 2e-3, progress.part(i / len(lengths), (i + 1) / len(lengths)))
        return fit

    def minimised(self, iterations: int, tolerance: float, progress: Progress = SILENT) -> "Fit[P]":
        """Levenberg-Marquardt, until two steps in a row each gain less than `tolerance` of the cost.

        The noise levels and the prior's widths are estimated anew whenever the cost has halved, and every
        few steps: the objective is the posterior with those at their most likely values.
        """
        fit, damping, stalls, age = self, 1e-4, 0, 0
        cost = reference = np.inf
        for iteration in range(iterations):
            progress.report(iteration / iterations)
            refresh = age % 8 == 0 or cost < reference / 2
            if refresh:
                gain = fit.residuals.gain
            with np.errstate(all="ignore"):
                normals = [problem.linearize(weights, gain) for problem, weights in fit.pairs]
            if not all(np.isfinite(normal.tt).all() and np.isfinite(normal.xx).all() for normal in normals):
                break
            if refresh:
                if iteration:
                    fit = replace(fit, point=fit.point.reweighted([n.eliminate(0.0) for n in normals]))
                cost = reference = fit.cost(gain)
                age = 0
            for _ in range(12):
                trial = fit._stepped([normal.eliminate(damping) for normal in normals], damping)
                trial_cost = trial.cost(gain)
                if trial_cost < cost:
                    break
                damping *= 5
            else:
                break
            stalls = stalls + 1 if cost - trial_cost < tolerance * cost else 0
            fit, cost, damping, age = trial, trial_cost, max(damping / 5, 1e-12), age + 1
            if stalls >= 2 + (damping > 1e-6):
                break
        return fit

    def _stepped(self, normals: list[Reduced], damping: float) -> "Fit[P]":
        point = self.point.moved(normals, damping)
        moves = zip(self.problems, normals, point.thetas - self.point.thetas, strict=True)
        problems = [replace(p, starts=p.starts + normal.start_step(move)) for p, normal, move in moves]
        return replace(self, point=point, problems=problems)
