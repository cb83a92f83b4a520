"""One fit at given ridge weights: regress, prune, and bring the result into its stability class."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg

from metaici.reduced import frames
from metaici.reduced.constraints import Constraints, Solution
from metaici.reduced.dynamics import CONSERVING, Dynamics
from metaici.reduced.field import Field, Frame
from metaici.reduced.library import Library
from metaici.reduced.regression import RidgeEstimate, RidgeRegression, weak_form
from metaici.reduced.runs import Run

# A stable model loses at least this share of its distance from rest over the longest run.
LEAST_DECAY = 1e-3

Ridge = float | tuple[float, float]
"""The weights (wA, wH) themselves, or log10 of wH relative to the size of the regressors."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """All the settings of one operator-inference fit except its ridge weights, with the methods that carry it out.

    runs: all the data. They set scales only; what is fitted is the regression that `fit` is given.
    width: the steps in a window of the weak form.
    mixed_units: whether each state may have a unit of its own, as it does without POD.
    threshold: the share of its equation below which a term is pruned.
    frame: Q. None is the identity for an energy-preserving H, and otherwise comes from a Lyapunov equation.
    """

    library: Library
    runs: list[Run]
    dt: float
    stability: str
    width: int
    mixed_units: bool
    threshold: float = 0.0
    frame: Frame | None = None

    @cached_property
    def states(self) -> np.ndarray:
        """The reduced states of all the runs, as (rows, r)."""
        return np.concatenate([run.x for run in self.runs])

    @cached_property
    def units(self) -> np.ndarray:
        """The size by which errors in each state are divided."""
        spread = self.states.std(axis=0)
        spread = np.where(spread > 1e-12 * np.abs(self.states).max(axis=0), spread, spread.max())
        return spread if self.mixed_units else np.full(len(spread), np.sqrt(np.mean(spread**2)))

    @cached_property
    def constraints(self) -> Constraints:
        """The stability constraints, imposed at the parameter values that span the others best, such as
        both extremes.
        """
        mu = np.unique([run.mu for run in self.runs], axis=0)
        weights = np.array([self.library.weights("A", row) for row in mu])
        pivots = scipy.linalg.qr(weights.T, mode="r", pivoting=True)[1][: 2 * weights.shape[1] - 2 or 1]
        rate = LEAST_DECAY / (self.dt * max(len(run.u) for run in self.runs))
        return Constraints(self.library, self.stability in CONSERVING, mu[pivots], rate)

    @property
    def conserves_energy(self) -> bool:
        """Whether the model has a quadratic term that must conserve energy, which then also constrains Q."""
        return self.stability in CONSERVING and self.library.count("H") > 0

    def regression(self, runs: list[Run]) -> RidgeRegression:
        """Return the weak-form regression problem of these runs."""
        return RidgeRegression(*weak_form(self.library, runs, self.dt, self.width), self.mixed_units)

    def ridge(self, regression: RidgeRegression, setting: Ridge) -> np.ndarray:
        """Return the ridge weight of each column. POD modes share one weight, so the weak modes' terms shrink most."""
        names, sizes = self.library.columns[0], np.where(regression.sizes > 0, regression.sizes, 1.0)
        nonlinear = np.isin(names, ("H", "G"))
        if isinstance(setting, tuple):
            return np.where(nonlinear, setting[1], setting[0])
        for name in () if self.mixed_units else {"A", "H", "G"} & set(names):
            sizes[names == name] = sizes[names == name].max()
        return 10**setting * sizes * np.where(nonlinear | ~nonlinear.any(), 1, 0.01)

    def fit(self, regression: RidgeRegression, setting: Ridge) -> Dynamics:
        """Solve the regression, prune the terms below the threshold, and bring the result into its stability class."""
        ridge = self.ridge(regression, setting)
        if self.stability == "none" and not self.threshold:
            return self._dynamics(regression.solution(ridge), self._identity)
        active = np.ones((self.library.order, len(ridge)), dtype=bool)
        estimate = regression.estimate(ridge, active)
        while self.threshold:
            theta = self.constraints.solve(estimate, self.frame or self._identity).theta
            kept = np.abs(theta) * regression.sizes > self.threshold * np.linalg.norm(regression.rates, axis=0)[:, None]
            if np.array_equal(kept, active):
                break
            active, estimate = kept, regression.estimate(ridge, kept)
        dynamics = self.constrain(estimate, active)
        if dynamics is None:
            active |= self._damping
            dynamics = self.constrain(regression.estimate(ridge, active), active)
        assert dynamics is not None
        return dynamics

    def constrain(self, estimate: RidgeEstimate, active: np.ndarray) -> Dynamics | None:
        """Return the nearest model in the stability class, or None if that needs damping terms which are not active."""
        if self.stability == "none":
            return self._dynamics(estimate.theta, self._identity)
        constraints, damped = self.constraints, (active & self._damping).any(axis=1)
        frame = self.frame or (self._identity if self.conserves_energy else self._lyapunov(estimate))
        forced = active[:, np.isin(self.library.columns[0], ("c", "B"))].any()
        if self.conserves_energy and not damped.all() and not forced:
            # Pruning found states without losses. Nothing pushes them, so the energy still cannot rise.
            return replace(self._dynamics(constraints.solve(estimate, frame, damped).theta, frame), rate=0.0)
        options = [frame]
        if self.stability == "attractor" or not damped.all():
            field = self._field(constraints.solve(estimate, frame).theta).within(frame)
            options = self._centres(field, frame) if self.stability == "attractor" else options
            if not damped.all() and field.about(frame.coordinates(options[0].centre)).decay_rate < constraints.rate:
                return None
        solutions = [constraints.solve(estimate, option, damped | True) for option in options]
        best = int(np.argmin([solution.cost for solution in solutions]))
        theta, centre = solutions[best].theta, options[best].centre
        if self.stability == "attractor" and len(constraints.anchors) == 1:
            field = self._field(theta).within(frame)
            z = frames.tightest_centre(field, frame.coordinates(centre), constraints.rate)
            centre = frame.inverse.coordinates(z)
        return self._dynamics(theta, frame._replace(centre=centre))

    def with_learned_metric(self, regression: RidgeRegression, setting: Ridge) -> "Recipe":
        """Return the recipe with the Lyapunov matrix Q under which the constraints cost least (diagonal if sparse)."""
        ridge, r = self.ridge(regression, setting), self.library.order
        everything = np.ones((r, len(ridge)), dtype=bool)
        estimate, diagonal = regression.estimate(ridge, everything), self.threshold > 0 and self.conserves_energy
        starts = [self._identity, Frame.of(np.diag(self.units**-2))][: 1 + self.mixed_units]
        starts += [] if diagonal else [self._lyapunov(estimate)]

        def learn(centre: np.ndarray, damped: np.ndarray | None) -> "Recipe":
            def solve(frame: Frame) -> Solution:
                return self.constraints.solve(estimate, frame._replace(centre=centre), damped)

            start = min(starts, key=lambda frame: solve(frame).cost)
            starts.append(frames.learned_frame(solve, start, estimate.residual, diagonal))
            return replace(self, frame=starts[-1])

        centre = np.zeros(r)
        if self.stability == "attractor":
            # The centre depends on Q, so a first Q answers to the energy equalities alone.
            first = learn(centre, None).constrain(estimate, everything)
            centre = centre if first is None else first.frame.centre
        return learn(centre, np.ones(r, dtype=bool))

    @property
    def _identity(self) -> Frame:
        return Frame.of(np.eye(self.library.order))

    @property
    def _damping(self) -> np.ndarray:
        """The (r, columns) mask of the diagonal of A."""
        return self.library.columns[2] == 1 + np.arange(self.library.order)[:, None]

    def _field(self, theta: np.ndarray) -> Field:
        """Return the vector field of theta, averaged over the parameter values at which the constraints are imposed."""
        spreads = [theta @ self.library.spread(mu) for mu in self.constraints.anchors]
        return Field.of(self.library, np.mean(spreads, axis=0))

    def _lyapunov(self, estimate: RidgeEstimate) -> Frame:
        """Return the best-conditioned Lyapunov matrix that costs next to nothing, or else the cheapest one.

        A better-conditioned matrix proves a larger region of attraction.
        """
        a, constraints, tried = self._field(estimate.theta).A, replace(self.constraints, conserving=False), []
        for condition in (1, 1e3, 1e6, 1e12):
            frame = frames.lyapunov_frame(a, 5 * constraints.rate, self.units, condition)
            frame = self._identity if condition == 1 and not self.mixed_units else frame
            theta, cost, _ = constraints.solve(estimate, frame, np.ones(len(a), dtype=bool))
            # Under a very uneven Q the solver may fall short.
            tried.append((cost if self._field(theta).within(frame).decay_rate > 0 else np.inf, frame))
            if tried[-1][0] < 0.01 * estimate.residual:
                break
        return min(tried, key=lambda pair: pair[0])[1]

    def _centres(self, field: Field, frame: Frame) -> list[Frame]:
        """Return candidate centres of the trapping ball: the most damped one, and if need be the data's
        mean and zero.
        """
        z = frames.most_damped_centre(field, frame.coordinates(self.states))
        traps = field.about(z).decay_rate > 2 * self.constraints.rate
        centres = [frame.inverse.coordinates(z), self.states.mean(axis=0), frame.centre]
        return [frame._replace(centre=centre) for centre in centres[: 1 if traps else 3]]

    def _dynamics(self, theta: np.ndarray, frame: Frame) -> Dynamics:
        rate = 0.0 if self.stability == "none" else self.constraints.rate
        return Dynamics(self.library, np.ascontiguousarray(theta), self.stability, frame, rate, self.dt)
