"""Levenberg-Marquardt over one or many tasks, on windows that lengthen in stages."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from metaici._util.process_group import ProcessGroup
from metaici._util.progress import SILENT, Progress
from metaici._util.threads import spread
from metaici.estimation.residuals import Residuals, rough_weighting
from metaici.estimation.shooting import MultipleShooting, Normal
from metaici.kernels.algebra import solve_symmetric
from metaici.kernels.plant import dense
from metaici.operators.contract import Weights

T = TypeVar("T")

# A fall of -2 log likelihood by less than this is far within the noise.
NEGLIGIBLE = 0.1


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

    def moved(self, normals: list[Normal], damping: float) -> Self:
        """The point after one damped Gauss-Newton step."""
        ...

    def reweighted(self, normals: list[Normal]) -> Self:
        """The same parameters, under prior widths that the data support better."""
        ...


P = TypeVar("P", bound=Point)


def damped_solve(matrix: np.ndarray, right: np.ndarray, damping: float) -> np.ndarray:
    """(H + damping D)^-1 right. D lies between Marquardt's diag(H) and Levenberg's identity.

    Pure diag(H) would let the weights that matter least take the wildest steps.
    """
    diagonal = np.abs(np.diag(matrix))
    scale = np.sqrt(diagonal * diagonal.mean())
    damped = matrix + np.diag(damping * scale + 1e-13 * diagonal + 1e-200)
    return solve_symmetric(dense(damped), dense(right)) if len(right) < 500 else np.linalg.solve(damped, right)


@dataclass(frozen=True, eq=False)
class Fit(Generic[P]):
    """A fit in progress. `form` gives the operator and its constants; `point` the parameters.

    greatest_gain, least_gain: bounds on each channel's weight, for data too few to show their noise.
    ranks: `problems` are this rank's share. Costs and residuals are pooled, so all ranks decide alike.
    """

    form: Weights
    point: P
    problems: list[MultipleShooting]
    greatest_gain: np.ndarray | float = np.inf
    ranks: ProcessGroup = field(default_factory=ProcessGroup)
    damping: float = 1e-4
    least_gain: np.ndarray | float = 0.0

    @cached_property
    def weights(self) -> list[Weights]:
        """Each task's weights."""
        return [self.form.at(theta) for theta in self.point.thetas]

    def each(self, function: Callable[[MultipleShooting, Weights], T]) -> list[T]:
        """function(problem, weights) of every task."""
        compiled = hasattr(self.weights[0].system, "compiles")
        return spread(lambda pair: function(*pair), list(zip(self.problems, self.weights, strict=True)), compiled)

    @cached_property
    def variation(self) -> np.ndarray:
        """The spread of each channel of (y, u) in a typical task."""
        return self.ranks.sum(sum(problem.table.variation for problem in self.problems)) / self.ranks.tasks

    @cached_property
    def residuals(self) -> Residuals:
        return Residuals.of(self.ranks.sum(np.sum(self.each(MultipleShooting.moments), axis=0)), self.variation)

    @property
    def weighting(self) -> np.ndarray:
        """That of the residuals, within the bounds."""
        gain, knee = self.residuals.weighting
        return np.array([np.clip(gain, self.least_gain, self.greatest_gain), knee])

    @property
    def diverged(self) -> bool:
        """Whether the simulation is so far off that Gauss-Newton has nothing to go on."""
        return not np.all(self.residuals.loss < 1e8 * self.variation**2)

    def cost(self, weighting: np.ndarray) -> float:
        return self.point.penalty + float(
            self.ranks.sum(sum(self.each(lambda p, w: p.costs(w, weighting).sum() + w.restraint[0] ** 2)))
        )

    def normals(self, weighting: np.ndarray | None = None) -> list[Normal]:
        """Each task's normal equations."""
        used = self.weighting if weighting is None else weighting
        return self.each(lambda problem, weights: problem.normal(weights, used))

    def usable(self, normals: list[Normal]) -> bool:
        """False if a sensitivity has blown up, as it does where a simulated loop is chaotic."""
        return not self.ranks.sum(not all(normal.matrix.trace() + normal.saving < 1e40 for normal in normals))

    def settled(self, weighting: np.ndarray | None = None, iterations: int = 3) -> "Fit[P]":
        """With the first states fitted to the present weights."""
        used = rough_weighting(self.variation) if weighting is None else weighting
        return self._alike(problems=self.each(lambda problem, weights: problem.settle(weights, used, iterations)))

    def recut(self, length: int) -> "Fit[P]":
        """On windows of another length."""
        return self._alike(problems=self.each(lambda problem, weights: problem.recut(weights, length)))

    def using_all_data(self) -> "Fit[P]":
        """With the held-out rows put back."""
        return self._alike(problems=[replace(problem, hold_out=False) for problem in self.problems])

    def staged(self, lengths: list[int], iterations: int, progress: Progress = SILENT) -> "Fit[P]":
        """Minimise on each window length in turn. The first must be the present one."""
        fit = self
        for i, length in enumerate(lengths):
            fit = fit.recut(length) if i else fit
            if fit.diverged:
                break
            part = progress.part(i / len(lengths), (i + 1) / len(lengths))
            fit = fit.minimised(iterations, 3e-3 if length == lengths[-1] else 1e-2, part)
        return fit

    def minimised(self, iterations: int, tolerance: float, progress: Progress = SILENT) -> "Fit[P]":
        """Levenberg-Marquardt with Nielsen's damping, until steps gain less than `tolerance` of the cost.

        The noise levels and the prior's widths are estimated anew whenever the cost has halved, and every
        few steps: the objective is the posterior with those at their most likely values.
        """
        fit, damping, floor, stalls, age = self, min(self.damping, 1e-3), 0.1, 0.0, 0
        cost = reference = np.inf
        for iteration in range(iterations):
            progress.report(iteration / iterations)
            refresh = age % 8 == 0 or cost < reference / 2
            if refresh:
                weighting = fit.weighting
            normals = fit.normals(weighting)
            if not fit.usable(normals):
                break
            if refresh:
                if iteration:
                    fit = fit._alike(point=fit.point.reweighted(normals))
                cost = reference = fit.cost(weighting)
                age = 0
            for attempt in range(8):
                trial, promise = fit._stepped(normals, damping)
                if abs(promise) < NEGLIGIBLE:
                    return fit
                gain = cost - trial.cost(weighting)
                if gain > 0:
                    break
                damping, floor = damping * 4 * 2**attempt, 1 / 3  # Once a step has failed, damping falls gently.
            else:
                break
            agreement = min(gain / abs(promise), 1.0)
            # A step that kept its promise and was small may only have been damped too much.
            stalls = stalls + (1 if agreement < 0.9 or damping < 1e-7 else 0.5) if gain < tolerance * cost else 0
            damping = max(damping * max(floor, 1 - (2 * agreement - 1) ** 3), 1e-12)
            fit, cost, age = trial, cost - gain, age + 1
            if stalls >= 2:
                break
        return fit

    def _alike(self, **changes: Any) -> "Fit[P]":
        """With changes that leave the weights as they are."""
        fit = replace(self, **changes)
        fit.__dict__["weights"] = self.weights
        return fit

    def _stepped(self, normals: list[Normal], damping: float) -> tuple["Fit[P]", float]:
        """The fit one step on, and the fall in cost that the linearisation promises."""
        point, share = self.point.moved(normals, damping), 1 / (1 + damping)
        moves = list(zip(self.problems, normals, point.thetas - self.point.thetas, strict=True))
        problems = [p.starting_at(p.starts + normal.start_step(move, share)) for p, normal, move in moves]
        promise = float(self.ranks.sum(sum(normal.gain(move, share) for _, normal, move in moves)))
        return replace(
            self, point=point, problems=problems, damping=damping
        ), promise + self.point.penalty - point.penalty
