"""Linear `StateSpace` plants for one plant's data: the best of each order, and the moves between them.

Linear regression proposes them, as an ARX model and by a subspace method, so they need no first guess.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from metaici._util.errors import ADVICE, FitError
from metaici.data.alignment import Alignment
from metaici.estimation import starts
from metaici.estimation.arx import arx_estimates
from metaici.estimation.comparison import best_of, improvements
from metaici.estimation.diagnostics import shows_feedthrough
from metaici.estimation.fit import Fit, P
from metaici.estimation.prediction import PredictionError, can_predict
from metaici.estimation.priors import Single
from metaici.estimation.profiling import runs_away
from metaici.estimation.staging import POLES, best_predictor, start_simulation, train
from metaici.estimation.subspace import Subspace
from metaici.estimation.windows import Table
from metaici.learners.context.dead_times import dead_time_move
from metaici.operators.state_space import StateSpace
from metaici.operators.weights import Weights

HIGHEST_ORDER = 30
# For one output and fewer states than this, an ARX model starts a fit as well as the subspace method does.
FIRST_SUBSPACE_ORDER = 5
# On a long record, further states can always gain a little on a distortion or on a logger's jitter. So the step from
# the usual orders to a higher one must take this much off the log rms error. Several outputs in open loop are exempt:
# there the further states hold slow modes, which hardly show in one step.
WORTH_A_HIGH_ORDER = 0.2


@dataclass(frozen=True, eq=False)
class LinearFits:
    """Linear plants in discrete time, each fitted when it is first asked for.

    first: the operator's first weights. They give the scales, and the settings that the user has fixed.
    predicted: whether the criterion is the prediction error, or else the simulation error.
    known: the best fit of each order and alignment so far.
    """

    first: Weights
    table: Table
    seed: int
    predicted: bool
    known: dict[tuple[int, Alignment], Fit[Single] | None] = field(default_factory=dict)
    subspaces: dict[Alignment, Subspace] = field(default_factory=dict)

    @property
    def wanted(self) -> StateSpace:
        """The operator as the user gave it. What it leaves at None is searched."""
        return cast(StateSpace, self.first.operator)

    @property
    def longest_dead_time(self) -> int:
        """How far dead times are searched: an eighth of a typical episode, or 0 if they are given."""
        return int(np.average(self.table.steps, weights=self.table.steps) // 8) * (self.wanted.delay is None)

    @property
    def orders(self) -> range:
        """The orders that are searched. One that is given is approached from below, so spare states do no harm."""
        ny = self.table.y.shape[1]
        highest = self.wanted.order or min(HIGHEST_ORDER, ny * max(1, self.table.steps.max() // 4))
        return range(ny, max(ny, highest) + 1)

    def best(self) -> Fit[Single]:
        """Return the best linear plant of any order that the user's settings allow."""
        # A plant of too low an order may diverge under its controller, as a mass without its inertia does under a PD.
        lowest = (self.of_order(order, self.wanted.alignment) for order in self.orders[: 2 * self.orders[0] + 1])
        fit = next(filter(None, lowest), None)
        fit = fit and last_stable(improvements(fit, [self.feedthrough, self.other_orders]))
        if fit and (order := self.wanted.order or 2 * self.orders[0] * bool(self.wanted.rates)):
            fit = self.of_order(order, fit.table.alignment)
        if fit is None:
            raise FitError(
                f"No model could be fitted: every start diverged, or the episodes are too short for the order. {ADVICE}"
            )
        return fit

    def other_orders(self, fit: Fit[Single]) -> Iterator[Fit[Single]]:
        """Yield the plants of the neighbouring orders, and of the one that the subspace method finds.

        Modes come in pairs, and can hide behind each other, so one state more may gain nothing where several do.
        """
        order, alignment, ny = fit.problems[0].plant_order, fit.table.alignment, self.orders[0]
        has_loop = any(episode.controller is not None for episode in self.table.episodes)
        usual = 4 if ny == 1 else min(3 * ny, ny + 8) if has_loop else HIGHEST_ORDER
        for other in (order + 1, order + 2, self._subspace(alignment).best_order(self.orders), order - 1):
            trial = self.of_order(other, alignment) if other != order and other in self.orders else None
            least_gain = WORTH_A_HIGH_ORDER if order <= usual < other else -np.inf
            if trial and trial.residuals.size < fit.residuals.size - least_gain:
                yield trial

    def feedthrough(self, fit: Fit[Single]) -> Iterator[Fit[Single]]:
        """Yield the plant with a direct term. Only open-loop data may have one: it would fit a controller's inverse."""
        if self.wanted.feedthrough is None and self.predicted and shows_feedthrough(fit):
            order, alignment = fit.problems[0].plant_order, fit.table.alignment._replace(feedthrough=True)
            # The direct term brings a zero, which may need a state of its own.
            yield from filter(None, (self.of_order(n, alignment) for n in (order, order + 1) if n in self.orders))

    def of_order(self, order: int, alignment: Alignment) -> Fit[Single] | None:
        """Return the best plant of this order with its best dead times and loads, or None if every start diverges."""
        if (key := (order, alignment)) not in self.known:
            groups = self._arx_starts(order, alignment), self._subspace_starts(order, alignment)
            rough = [best_of(train(fit, 5 if self.predicted else 25) for fit in group) for group in groups if group]
            self.known[key] = None
            if refined := [fit.minimise(30, fit.tolerance) for fit in rough if not fit.diverged]:
                move = dead_time_move(self.longest_dead_time)
                self.known[key] = improvements(_whitened(best_of(refined)), [move, other_loads])[-1]
        return self.known[key]

    def _arx_starts(self, order: int, alignment: Alignment) -> list[Fit[Single]]:
        """Return starts from the best ARX model, from that with no dead time, and from a plant of lower order."""
        table, units = self.table.aligned(alignment), self.first.constants
        least = self.wanted.dead_times(table.u.shape[1])
        poles = [pole for pole in POLES if can_predict(table) and 1 - pole > units["h"] / 8]
        found = [
            self._start(arx.linear, alignment, arx.dead_times, (max(arx.pole, POLES[0]), True))
            for rank, arx in enumerate(arx_estimates(table, units, order, least, self.longest_dead_time, poles))
            if rank == 0 or np.array_equal(arx.dead_times, least)
        ]
        if lower := [fit for n in range(order) if (fit := self.known.get((n, alignment)))]:
            fit = best_of(lower[-2:])
            for share in np.linspace(1, 0, order - fit.problems[0].plant_order, endpoint=False):
                fit = restructured(fit, self.seed + len(fit.form.theta), pole=starts.fast_pole(units) * (1 + share) / 2)
            found.append(fit)
        return found

    def _subspace_starts(self, order: int, alignment: Alignment) -> list[Fit[Single]]:
        """Return any start from the subspace method. It has no loads, and so keeps slow modes that loads can absorb."""
        subspace, least = self._subspace(alignment), self.wanted.dead_times(self.table.u.shape[1])
        if order > subspace.highest or (subspace.ny == 1 and order < FIRST_SUBSPACE_ORDER):
            return []
        return [self._start(subspace.estimate(order), alignment, least, (POLES[1], False))]

    def _start(
        self, linear: np.ndarray, alignment: Alignment, dead_times: np.ndarray, noise: tuple[float, bool]
    ) -> Fit[Single]:
        """Start a fit from [A B c]. `noise` is the predictor's slowest pole, and whether it has loads."""
        blank = replace(self.wanted, features=0, method="euler", input_features=False, rates=False, terms=())
        form = Weights(replace(blank, **alignment._asdict()), {}, self.first.constants, traced=self.first.traced)
        weights = starts.with_linear_part(form, linear).with_dead_times(dead_times)
        if not self.predicted:
            return start_simulation(weights, self.table)
        problem = PredictionError.start(weights, self.table, noise)
        return Fit(weights, Single.at(weights), [problem]).with_best_starts(iterations=1)

    def _subspace(self, alignment: Alignment) -> Subspace:
        if alignment not in self.subspaces:
            least = self.wanted.dead_times(self.table.u.shape[1])
            self.subspaces[alignment] = Subspace(self.table.aligned(alignment), self.first.constants, least)
        return self.subspaces[alignment]


def other_loads(fit: Fit[P]) -> Iterator[Fit[P]]:
    """Yield one plant's predictor with loads that fade in place of random walks, and with or without any loads."""
    (problem,) = fit.problems
    if isinstance(problem, PredictionError) and not fit.diverged:
        if problem.own_freedom < problem.own_unknowns:
            yield replace(fit, problems=[problem.with_fading_loads()]).minimise(20, fit.tolerance)
        other = best_predictor(fit.result, problem.table, not problem.noise.channels.loads)
        yield train(replace(fit, problems=[other]), 20)


def restructured(fit: Fit, seed: int, **settings: Any) -> Fit:
    """Return the fit of the same plants under `starts.restructure`, with its initial states and prior carried over."""
    old = fit.form
    if (settings.get("features") or "products" in settings.get("terms", ())) and "growth" not in old.constants:
        old = starts.with_growth_limit(old, fit.weights, fit.ranks)
    form, point = fit.point.extend(lambda theta: starts.restructure(old.at(theta), seed, **settings))
    n, alignment = len(form.params["A"]), form.operator.alignment
    problems = [problem.transform(np.eye(n, problem.plant_order), np.zeros(n)) for problem in fit.problems]
    if alignment != old.operator.alignment:
        problems = [problem.aligned(alignment) for problem in problems]
    return Fit(form, point, problems, ranks=fit.ranks)


def last_stable(path: list[Fit]) -> Fit:
    """Return the last of these fits whose loop does not run away past the data, or the last of all if all do."""
    return next((fit for fit in reversed(path) if len(path) == 1 or not runs_away(fit)), path[-1])


def _whitened(fit: Fit[Single]) -> Fit[Single]:
    """Return the same linear plant with uncorrelated hidden states of unit size, which suit a tanh layer."""
    (problem,), weights, units = fit.problems, fit.result, fit.form.constants
    matrix, shift = starts.whitening(weights, problem.states(fit.weights[0]))
    moved = starts.with_linear_part(weights, starts.transform(starts.linear_part(weights), matrix, shift))
    hidden = len(matrix) - len(units["y_scale"])
    scale, offset = np.append(units["y_scale"], np.ones(hidden)), np.append(units["y_offset"], np.zeros(hidden))
    matrix = scale[:, None] * matrix / scale
    return Fit(moved, Single.at(moved), [problem.transform(matrix, offset + scale * shift - matrix @ offset)])
