"""A model together with the data that it is being fitted to, and the minimisation of its cost.

    cost = -2 log posterior = sum over plants of the weighted squared errors + the prior's penalty

The errors come from each plant's `MultipleShooting` or `PredictionError`, and the prior from a `Point`. Each plant's
own unknowns are eliminated first, so an iteration takes time in proportion to the data.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from metaici._util.process_group import ProcessGroup
from metaici._util.progress import SILENT, Progress
from metaici._util.threads import spread
from metaici.estimation.levenberg_marquardt import NEGLIGIBLE, Damping, Normal, damped_solve
from metaici.estimation.prediction import PredictionError
from metaici.estimation.residuals import FLOOR, Residuals, rough_weighting
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.windows import Table
from metaici.operators.weights import Weights

T = TypeVar("T")

# Cross-validation leaves out each of this many stretches of the data in turn.
FOLDS = 10


class Point(Protocol):
    """The unknowns from which each plant's parameters follow, with their prior."""

    @property
    def thetas(self) -> np.ndarray:
        """The (plants, P) parameters."""

    @property
    def penalty(self) -> float:
        """-2 log prior."""

    def step(self, normals: list[Normal], damping: float) -> Self:
        """Return the point after one damped Gauss-Newton step."""

    def reweight(self, normals: list[Normal]) -> Self:
        """Return the same parameters under prior widths that the data support better."""

    def freedom(self, normals: list[Normal]) -> float:
        """Return the effective number of parameters: those that the data determine, rather than the prior."""


P = TypeVar("P", bound=Point)


@dataclass(frozen=True, eq=False)
class Fit(Generic[P]):
    """A fit in progress. `form` gives the operator and its constants, and `point` the parameters.

    problems: one for each plant that this rank holds. Costs and residuals are pooled over `ranks`, so all decide alike.
    greatest_gain, least_gain: bounds on each channel's weight, for data too few to show their noise.
    steps: the number of iterations that have led here.
    """

    form: Weights
    point: P
    problems: list[MultipleShooting]
    greatest_gain: np.ndarray | float = np.inf
    ranks: ProcessGroup = field(default_factory=ProcessGroup)
    damping: float = 1e-4
    least_gain: np.ndarray | float = 0.0
    steps: int = 0

    @cached_property
    def weights(self) -> list[Weights]:
        """Each plant's weights."""
        return [self.form.at(theta) for theta in self.point.thetas]

    @property
    def result(self) -> Weights:
        """The first plant's weights, with its dead times and any noise model."""
        return self.problems[0].result(self.weights[0])

    @property
    def table(self) -> Table:
        """The first plant's data."""
        return self.problems[0].table

    @cached_property
    def dead_times(self) -> np.ndarray:
        """The (plants, nu) dead times of the plants of all the ranks."""
        return np.array(self.ranks.gather([problem.dead_times for problem in self.problems]))

    @property
    def is_predictor(self) -> bool:
        """Whether the criterion is the prediction error, and not the simulation error."""
        return isinstance(self.problems[0], PredictionError)

    def each(self, function: Callable[[Any, Weights], T]) -> list[T]:
        """Return function(problem, weights) for each plant."""
        return spread(lambda pair: function(*pair), list(zip(self.problems, self.weights, strict=True)))

    @cached_property
    def variation(self) -> np.ndarray:
        """The spread of each channel of (y, u) in a typical plant's data."""
        return self.ranks.sum(sum(problem.table.variation for problem in self.problems)) / self.ranks.tasks

    @cached_property
    def residuals(self) -> Residuals:
        """The statistics of all the plants' errors together."""
        return Residuals.of(self.ranks.sum(sum(self.each(lambda p, weights: p.moments(weights)))), self.variation)

    def residuals_after(self, rows: int) -> Residuals:
        """Return the residuals with each episode's first rows left out of `loss` and `counts`."""
        whole, knee = self.residuals, self.residuals.weighting[1]
        counts, losses = self.ranks.sum(sum(self.each(lambda p, weights: p.first_losses(weights, rows, knee))))
        floor, left = (FLOOR * self.variation) ** 2, whole.counts - counts
        loss = np.maximum((whole.loss - floor) * whole.counts - losses, 0) / np.maximum(left, 1)
        return whole._replace(loss=loss + floor, counts=left)

    @property
    def weighting(self) -> np.ndarray:
        """The weighting that the residuals call for, with its gains within their bounds."""
        gain, knee = self.residuals.weighting
        return np.array([np.clip(gain, self.least_gain, self.greatest_gain), knee])

    @property
    def diverged(self) -> bool:
        """Whether the simulation is so far off that Gauss-Newton has nothing to go on."""
        return not np.all(self.residuals.loss < 1e8 * self.variation**2)

    @property
    def is_white(self) -> bool:
        """Whether the errors have no memory left for a larger model to explain."""
        return not self.diverged and self.residuals.correlation_time < 1.3

    @property
    def tolerance(self) -> float:
        """The share of the cost that still matters. Under the prediction error, noise makes up most of that cost."""
        return 1e-4 if self.is_predictor else 1e-3

    @cached_property
    def freedom(self) -> float:
        """The effective number of parameters, or infinity if the sensitivities overflow."""
        return self.point.freedom(normals) if self.usable(normals := self.normals()) else np.inf

    @cached_property
    def held_out_growth(self) -> float:
        """By how much the log rms error of one plant under a `Single` prior grows on data that it was not fitted to.

        The errors in a stretch b, after one Gauss-Newton step on the other stretches, are

            e_b + J_b (J'J - J_b'J_b + prior precision)^-1 J_b'e_b.

        That linearisation can be far off in one stretch, so the stretches are averaged by their logarithms.
        """
        (problem,), size = self.problems, 1 + len(self.form.theta)
        grams = np.zeros((FOLDS, size, size))
        with np.errstate(all="ignore"):
            for index, batch in enumerate(problem.batches):
                rows = problem.reduced_jacobian(self.weights[0], self.weighting, index)[..., :size]
                folds = batch.rows * FOLDS // len(problem.table.y)
                for fold in np.unique(folds):
                    own = rows[folds == fold].reshape(-1, size)
                    grams[fold] += own.T @ own
        if not abs(grams.sum()) < 1e40:
            return np.inf
        others = (grams.sum(axis=0) - grams)[:, 1:, 1:] + np.diag(self.point.prior.std**-2.0)  # type: ignore[attr-defined]
        steps = [np.append(1.0, damped_solve(m, gram[1:, 0], 0.0)) for m, gram in zip(others, grams, strict=True)]
        growth = np.einsum("fi,fij,fj->f", steps, grams, steps) / (grams[:, 0, 0] + 1e-300)
        return float(np.log(np.maximum(growth, 1)).mean() / 2)

    def cost(self, weighting: np.ndarray) -> float:
        """Return -2 log posterior, up to a constant."""
        return self.point.penalty + float(self.ranks.sum(sum(self.each(lambda p, w: p.cost(w, weighting)))))

    def normals(self, weighting: np.ndarray | None = None) -> list[Normal]:
        """Return each plant's normal equations in its parameters theta."""
        return self._in_theta(self._linearise(self.weighting if weighting is None else weighting), 0.0)

    def usable(self, normals: list[Normal]) -> bool:
        """Return False if a sensitivity has overflowed, as it does where a simulated loop is chaotic."""
        return not self.ranks.sum(not all(abs(normal.matrix.trace()) + normal.saving < 1e40 for normal in normals))

    def with_best_starts(self, weighting: np.ndarray | None = None, iterations: int = 3) -> "Fit[P]":
        """Fit the windows' initial states, with the weights held."""
        used = rough_weighting(self.variation) if weighting is None else weighting
        return replace(self, problems=self.each(lambda p, weights: p.with_best_starts(weights, used, iterations)))

    def recut(self, length: int | None = None, dead_times: np.ndarray | None = None) -> "Fit[P]":
        """Return the same plants on windows of another length, or under other dead times."""
        return replace(self, problems=self.each(lambda problem, weights: problem.recut(weights, length, dead_times)))

    def minimise_in_stages(self, lengths: list[int], iterations: int, progress: Progress = SILENT) -> "Fit[P]":
        """Minimise the cost on windows of each of these lengths in turn."""
        fit = self
        for i, length in enumerate(lengths):
            fit = fit if length == fit.problems[0].length else fit.recut(length)
            part = progress.part(i / len(lengths), (i + 1) / len(lengths))
            fit = fit.minimise(iterations, 3e-3 if length == lengths[-1] else 1e-2, part)
            if fit.diverged:
                break
        return fit

    def minimise(self, iterations: int, tolerance: float, progress: Progress = SILENT) -> "Fit[P]":
        """Iterate Levenberg-Marquardt until its steps gain less than `tolerance` of the cost.

        The noise levels and the prior's widths are estimated anew whenever the cost has halved, and every few steps:
        the objective is the posterior with those at their most likely values. A diverged fit is returned as it is.
        """
        fit, damping, stalls, age = self, Damping(min(self.damping, 1e-3)), 0.0, 0
        cost = reference = np.inf

        def gain_of(trial: Fit[P]) -> float:
            return cost - trial.cost(weighting)

        for iteration in range(0 if self.diverged else iterations):
            progress.report(iteration / iterations)
            if refresh := age % 8 == 0 or cost < reference / 2:
                weighting = fit.weighting
            if not fit.usable(normals := fit._linearise(weighting)):
                break
            if refresh:
                fit = replace(fit, point=fit.point.reweight(fit._in_theta(normals, 0.0))) if iteration else fit
                cost = reference = fit.cost(weighting)
                age = 0
            if not (found := damping.descend(partial(fit._step, normals), gain_of, NEGLIGIBLE)):
                break
            fit, gain, agreement = found
            # A step that kept its promise and was small may only have been damped too much.
            stalls = stalls + (1 if agreement < 0.9 or fit.damping < 1e-7 else 0.5) if gain < tolerance * cost else 0
            cost, age = cost - gain, age + 1
            if stalls >= 2:
                break
        return fit

    def _linearise(self, weighting: np.ndarray) -> list[Normal]:
        return self.each(lambda problem, weights: problem.normal(weights, weighting))

    def _in_theta(self, normals: list[Normal], damping: float) -> list[Normal]:
        """Eliminate the parameters of each plant's noise model, which follow theta."""
        pairs = zip(normals, self.problems, strict=True)
        return [normal.without_last(p.own_unknowns, damping) if p.own_unknowns else normal for normal, p in pairs]

    def _step(self, normals: list[Normal], damping: float) -> tuple["Fit[P]", float]:
        """Return the fit one step on, and the fall in cost that the linearisation promises."""
        in_theta, share = self._in_theta(normals, damping), 1 / (1 + damping)
        point, problems, promise = self.point.step(in_theta, damping), [], 0.0
        moves = point.thetas - self.point.thetas
        for problem, normal, reduced, move in zip(self.problems, normals, in_theta, moves, strict=True):
            own = reduced.own_step(move)[0] if problem.own_unknowns else move[:0]
            problems.append(problem.move(normal.own_step(whole := np.append(move, own), share), own))
            promise += normal.gain(whole, share)
        promise = float(self.ranks.sum(promise)) + self.point.penalty - point.penalty
        return replace(self, point=point, problems=problems, damping=damping, steps=self.steps + 1), promise
