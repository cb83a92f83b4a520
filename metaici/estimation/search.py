"""The search for the order, the dead times and the nonlinearity of a `StateSpace` plant, under one criterion.

Orders are tried upwards. At each, linear plants start from least squares and from the order below, and then get a tanh
layer, since the best linear structure is often not the best nonlinear one. `selection.advantage` makes every choice.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from metaici._util.errors import ADVICE, FitError
from metaici._util.progress import SILENT, Progress
from metaici.estimation import arx, starts
from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.prediction import PredictionError, can_predict
from metaici.estimation.priors import Single
from metaici.estimation.profiling import runs_away, strays
from metaici.estimation.selection import DeadTimeSearch, advantage, best_of, is_white, with_best_decay
from metaici.estimation.staging import POLES, best_predictor, follow, start_simulation, train, window_lengths
from metaici.estimation.subspace import Subspace
from metaici.estimation.windows import Table
from metaici.operators.state_space import FEATURES, StateSpace
from metaici.operators.weights import Weights

Rule = Callable[[list[Fit[Single]]], Fit[Single]]

# RK4 follows a pole faithfully only while |log z| is below about this.
RK4_REACH = 1.2
# With fewer rows than this, no criterion can vouch for a tanh layer.
FEWEST_FOR_TANH = 32
# A tanh layer may stand in for a state that lowers the log rms error by less than this.
NEAR = 0.2
# Below this order, least squares on a few lags starts a fit as well as a subspace method, for one output.
FIRST_SUBSPACE_ORDER = 5
# How many least-squares estimates of each order are refined.
REFINED = 2


class Choice(NamedTuple):
    """A fitted plant, and the linear plant that it grew from."""

    fit: Fit[Single]
    linear: Fit[Single]


@dataclass(frozen=True)
class Search:
    """The search for one task. Settings that `wanted` fixes are not searched.

    predicted: whether the criterion is the prediction error, or else the simulation error.
    hints: linear plants that the other criterion found, as further starts; its best one first.
    """

    wanted: StateSpace
    form: Weights
    table: Table
    seed: int
    predicted: bool
    hints: tuple[Weights, ...] = ()
    linears: list[Fit[Single]] = field(default_factory=list)  # the best of each order so far, with and without delay
    highest: int = 30  # order

    @classmethod
    def of(cls, first: Weights, table: Table, seed: int, predicted: bool, hints: tuple[Weights, ...] = ()) -> "Search":
        """For the `StateSpace` operator of `first`, in its scales."""
        wanted = cast(StateSpace, first.operator)
        blank = replace(wanted, features=0, delay=0, method="euler", input_features=False, rates=False, terms=())
        form = Weights(replace(blank, **wanted.alignment._asdict()), {}, first.constants, traced=first.traced)
        return cls(wanted, form, table.aligned(wanted.alignment), seed, predicted, hints)

    def try_layers(self, found: list[Choice], progress: Progress) -> list[Choice]:
        """Those that `try_orders` found without tanh layers, and the best with one, and that with a state less."""
        best = _best(found).linear
        if not self.may_bend(best, self.wanted.input_features is not False):
            return found
        for fewer in range(2):
            parents = [fit for fit in self.linears if fit.problems[0].order == best.problems[0].order - fewer]
            found = found + self.nonlinear(
                parents, bool(self.wanted.input_features), progress.part(fewer / 3, (fewer + 1) / 3)
            )
        return self.try_input_features(found, progress.part(2 / 3, 1))

    def try_input_features(self, found: list[Choice], progress: Progress) -> list[Choice]:
        """These, and the best with u in its tanh layer. Such a plant may need a state less, or another dead time."""
        if self.wanted.input_features is None:
            progress.report(0, "nonlinear input")
            best = _best(found).linear
            fewer = [fit for fit in self.linears if fit.problems[0].order == best.problems[0].order - 1]
            near = [fit for fit in fewer[-1:] if fit.residuals.size < best.residuals.size + NEAR]
            found = found + self.nonlinear([best, *near], True, progress)
        if (chosen := _best(found)).fit is chosen.linear:
            return found
        return [*found, chosen._replace(fit=DeadTimeSearch(chosen.fit, self.longest_dead_time).climb())]

    def orders(self) -> list[int]:
        """Those that may be tried."""
        ny = self.table.y.shape[1]
        if self.wanted.order is not None or self.wanted.rates:
            return [self.wanted.order or 2 * ny]
        return list(range(ny, max(ny, min(self.highest, ny * (self.table.steps.max() // 4))) + 1))

    @property
    def longest_dead_time(self) -> int:
        """An eighth of a typical episode, or 0 if the dead times are given."""
        return int(np.average(self.table.steps, weights=self.table.steps) // 8) * (self.wanted.delay is None)

    def try_orders(self, layers: bool, progress: Progress) -> list[Choice]:
        """The plants of each order, until further states stop paying; without `layers`, only linear ones.

        The linear ones go into `linears` too.
        """
        orders, ny, misses, white = self.orders(), self.table.y.shape[1], 0, False
        found: list[Choice] = []
        lower, done, usual = self.below(orders[0]), False, min(4 if ny == 1 else 3 * ny, ny + 8)
        for i, order in enumerate(orders):
            # Modes come in pairs and hide behind each other, so a subspace method may see states where the steps end.
            if done and order != self.rival_order:
                continue
            part = progress.part(i / (i + 4), (i + 1) / (i + 5))
            part.report(0, f"order {order}")
            fits = self.linear(order, self.linears[-1] if self.linears else lower)
            if order > usual and (low := [fit for fit in self.linears if len(fit.form.params["A"]) <= usual]):
                # Many states can always gain a little on a logger's jitter, and then fail under another controller.
                fits = [fit for fit in fits if fit.residuals.size < best_of(low).residuals.size - NEAR]
            if not fits:
                done = done or order >= usual
                continue
            new = [] if self.wanted.features else [Choice(self.plain(fit), fit) for fit in fits]
            # tanh is dear, so it is spent only where the new state has already paid off in the linear plant.
            pays = not found or (not white and advantage(fits[-1], best_of(self.linears)) > 0)
            if self.wanted.features or (layers and pays):
                new += self.nonlinear(fits, bool(self.wanted.input_features), part.part(0.3, 1))
            self.linears.extend(fits)
            best = _best(found := found + new)
            misses = 0 if any(choice is best for choice in new) else misses + 1
            # An output may need a state that shows its worth only once the others have theirs. White innovations
            # say little of the plant, but a white simulation error leaves nothing to explain, unless tanh stood in
            # for a state.
            white = is_white(best.fit)
            patience = 1 if self.hints and order >= len(self.hints[0].params["A"]) else np.clip(ny, 2 - white, 3)
            done = misses >= patience or (white and not self.predicted and bool(misses or best.fit is best.linear))
        if not found:
            raise FitError(
                f"No model could be fitted: every start diverged, or the episodes are too short for the order. {ADVICE}"
            )
        return found

    def below(self, order: int) -> Fit[Single] | None:
        """The best linear plant of fewer states than are asked for. More must not make it worse."""
        if self.wanted.order is None or order <= max(2, self.table.y.shape[1]) or self.wanted.rates:
            return None
        free = replace(self, wanted=StateSpace(features=0, delay=self.wanted.delay), linears=[], highest=order - 1)
        with contextlib.suppress(FitError):
            return _best(free.try_orders(False, SILENT)).linear
        return None

    @cached_property
    def subspace(self) -> Subspace:
        """Under the least dead times."""
        return Subspace(self.table, self.form.constants, self.wanted.dead_times(self.table.u.shape[1]))

    @cached_property
    def rival_order(self) -> int:
        """That of the other criterion's best plant, or else the one that the subspace method finds."""
        return len(self.hints[0].params["A"]) if self.hints else self.subspace.best_order(self.orders())

    def linear(self, order: int, lower: Fit[Single] | None) -> list[Fit[Single]]:
        """The best linear plant of this order, last. Before it may stand the best one without dead time.

        `lower` is the best of the order below.
        """
        least = self.wanted.dead_times(self.table.u.shape[1])
        estimates = self.estimates(order)
        undelayed = [estimate for estimate in estimates if (estimate.dead_times == least).all()]
        hints = [hint for hint in dict.fromkeys(self.hints) if len(hint.params["A"]) == order]
        picks = [*_distinct(estimates)[: REFINED if self.predicted else int(not hints)], *undelayed[:1]]
        fits = [self.start(estimate) for estimate in {id(estimate): estimate for estimate in picks}.values()]
        fits += [start_simulation(hint, self.table) for hint in hints]
        first = FIRST_SUBSPACE_ORDER if self.table.y.shape[1] == 1 else 0
        if not hints and first <= order <= self.subspace.highest:
            # Its states already hold the disturbances, of which there may be far fewer than one for each output.
            fits.append(self.start(arx.Estimate(0.0, self.subspace.estimate(order), least, POLES[1], False), False))
        if lower is not None:
            poles = [starts.fast_pole(self.form.constants), -0.1][: 1 if self.predicted or hints else 2]
            fits += [self.with_further_states(lower, order, pole) for pole in poles]
        fits = [train(fit, 5 if self.predicted else 25) for fit in fits]
        # Short windows cannot see a slow mode, and may leave it unstable.
        for whole in (follow(hint.with_noise_model(None), self.table) for hint in hints[:1]):
            if not whole.diverged and advantage(whole, best_of(fits)) > 0:
                fits.append(whole.minimise(25, 3e-3))
        if not (fits := [fit for fit in fits if not fit.diverged]):
            return []
        best = DeadTimeSearch(best_of(fits).minimise(30, fits[0].tolerance), self.longest_dead_time).climb()
        best = with_best_decay(best)
        # Nonlinearity can pass for dead time.
        plain = [fit for fit in fits if (fit.problems[0].dead_times == least).all()]
        kept = [best_of(plain), best] if plain and (best.problems[0].dead_times != least).any() else [best]
        return [self.whiten(fit) for fit in kept]

    def estimates(self, order: int) -> list[arx.Estimate]:
        """By least squares, the best first."""
        table, units, ny = self.table, self.form.constants, self.table.y.shape[1]
        even = order // ny + (np.arange(ny) < order % ny)
        if not arx.has_rows_for(table, even):
            return []
        filters = [(0.0, False)]
        if can_predict(table):
            filters += [(pole, loaded) for pole in POLES if 1 - pole > units["h"] / 8 for loaded in (True, False)]
        least = self.wanted.dead_times(table.u.shape[1])
        grid = arx.dead_time_grid(self.longest_dead_time)[: None if self.longest_dead_time else 0]
        shares = [np.roll(even, shift) for shift in range(min(ny, 3) if order % ny else 1)]
        regressions = [arx.Regression(table, units, orders, *each) for orders in shares for each in filters]
        # Every filter is tried on a few dead times, and the best two on all.
        scans = [r.scan(least, grid[::4] if r.loaded or len(filters) == 1 else grid[:0]) for r in regressions]
        found = [estimate for scan in scans for estimate in scan]
        for i in np.argsort([scan[0].error for scan in scans])[: 2 * (len(grid) > 1)]:
            found += regressions[i].scan(scans[i][0].dead_times, grid, echo=True)
        return sorted(found, key=lambda estimate: estimate.error)

    def start(self, estimate: arx.Estimate, loaded: bool = True) -> Fit[Single]:
        """A fit from a least-squares estimate."""
        weights = starts.with_linear_part(self.form, estimate.linear).with_dead_times(estimate.dead_times)
        if not self.predicted:
            return start_simulation(weights, self.table)
        problem = PredictionError.start(weights, self.table, (max(estimate.pole, POLES[0]), loaded))
        return Fit(weights, Single.at(weights), [problem]).settle(iterations=1)

    def with_further_states(self, lower: Fit[Single], order: int, pole: float) -> Fit[Single]:
        """A fit from a plant of lower order, and lags at about `pole` that do not yet act on it."""
        linear = starts.linear_part(lower.weights[0])
        for i, share in enumerate(np.linspace(1, 0, order - len(linear), endpoint=False)):
            linear = starts.add_state(linear, pole * (1 + share) / 2, self.seed + i)
        weights, n = starts.with_linear_part(lower.result, linear), len(linear)
        if not self.predicted:
            return start_simulation(weights, self.table)
        return Fit(
            weights,
            Single.at(weights),
            [lower.problems[0].transform(np.eye(n, len(lower.form.params["A"])), np.zeros(n))],
        )

    def whiten(self, fit: Fit[Single]) -> Fit[Single]:
        """The same linear plant, with hidden states of unit size for a tanh layer to work on."""
        (problem,), weights, units = fit.problems, fit.result, self.form.constants
        matrix, shift = starts.whitening(weights, problem.states(fit.weights[0]))
        moved = starts.with_linear_part(weights, starts.transform(starts.linear_part(weights), matrix, shift))
        hidden = len(matrix) - len(units["y_scale"])
        scale, offset = np.append(units["y_scale"], np.ones(hidden)), np.append(units["y_offset"], np.zeros(hidden))
        matrix = scale[:, None] * matrix / scale
        found = Fit(moved, Single.at(moved), [problem.transform(matrix, offset + scale * shift - matrix @ offset)])
        found.__dict__.update(residuals=fit.residuals, freedom=fit.freedom)
        return found

    def plain(self, linear: Fit[Single], method: str | None = None) -> Fit[Single]:
        """The linear plant under this step, or else the one that was asked for; and with the terms that were."""
        if (method or self.wanted.method) == "rk4" or self.wanted.rates or self.wanted.terms:
            return train(self.start_layer(linear, self.methods(linear)[0], 0, False, False), 25)
        return linear

    def may_bend(self, linear: Fit[Single], input_features: bool) -> bool:
        """Whether a tanh layer is worth fitting.

        Coloured errors may be its work. If they are white, its first Gauss-Newton step is a score test.
        """
        if self.wanted.features is not None or len(self.table.y) < FEWEST_FOR_TANH:
            return bool(self.wanted.features)
        if not is_white(linear):
            return True
        weights = self.with_layer(linear, "euler", FEATURES, input_features, False)
        fit = Fit(weights, Single.at(weights), linear.problems)
        (normal,) = normals = fit.normals(linear.weighting)
        if not fit.usable(normals):
            return False
        step = fit.point.step(normals, 1e-9)
        gain = normal.gain(step.theta - fit.point.theta, 0.0) + fit.point.penalty - step.penalty
        unknowns = fit.point.freedom(normals) - linear.freedom
        return gain / max(1.0, linear.residuals.bursts.max() / 2) > 10 + 3 * unknowns

    def nonlinear(self, linears: list[Fit[Single]], input_features: bool, progress: Progress) -> list[Choice]:
        """These plants with a tanh layer; also with the outputs' rates as the hidden states, if there are as many."""
        found = []
        for linear in linears if linears and self.may_bend(best_of(linears), input_features) else ():
            forms = [(method, False) for method in self.methods(linear)]
            if self.wanted.rates is None and self.suits_rates(linear) and not input_features:
                forms.append((forms[0][0], True))
            for method, rates in forms:
                start = self.start_layer(linear, method, self.wanted.features or FEATURES, input_features, rates)
                found.append(Choice(train(start, 30, progress), linear))
        return found

    def methods(self, linear: Fit[Single]) -> list[str]:
        """The steps worth trying: RK4 suits a sampled physical plant, but cannot hold very fast poles."""
        speed = starts.fastest_pole(starts.linear_part(linear.weights[0]), float(self.form.constants["h"]))
        usable = ["rk4"] * (speed < RK4_REACH) + ["euler"] * (speed > RK4_REACH / 2)
        return [self.wanted.method] if self.wanted.method else usable

    def suits_rates(self, linear: Fit[Single]) -> bool:
        """Whether this plant has one hidden state for each output."""
        return len(linear.form.params["A"]) == 2 * self.table.y.shape[1]

    def with_layer(self, linear: Fit[Single], method: str, features: int, input_features: bool, rates: bool) -> Weights:
        """The linear plant with a silent tanh layer. `rates` holds where it can."""
        matrices, h = starts.linear_part(linear.weights[0]), float(self.form.constants["h"])
        if method == "rk4" and starts.fastest_pole(matrices, h) < 2 * RK4_REACH:
            matrices = starts.continuous(matrices, h)
        settings = {"method": method, "features": features, "input_features": input_features}
        settings["terms"] = self.wanted.terms or ()
        rates = rates and len(matrices) >= 2 * self.table.y.shape[1]
        matrices = starts.in_rates(matrices, self.table.y.shape[1]) if rates else matrices
        weights = starts.with_linear_part(linear.result, matrices, self.seed, rates=rates, **settings)
        return starts.restrain(weights, starts.growth(linear.weights[0])) if features else weights

    def start_layer(
        self, linear: Fit[Single], method: str, features: int, input_features: bool, rates: bool
    ) -> Fit[Single]:
        """A fit from `with_layer`. A simulation goes back to its shortest windows."""
        weights = self.with_layer(linear, method, features, input_features, bool(rates or self.wanted.rates))
        if weights.fixed.any():  # The hidden states have a new meaning, so their old values do not serve.
            if not self.predicted:
                return start_simulation(weights, self.table)
            return Fit(weights, Single.at(weights), [best_predictor(weights, self.table)])
        if self.predicted:
            return Fit(weights, Single.at(weights), linear.problems)
        return Fit(weights, Single.at(weights), linear.recut(window_lengths(weights, self.table)[0]).problems).settle()


def choose(found: list[Choice], rule: Rule = best_of) -> Choice:
    """The best. One that runs away past the data is chosen only if all do."""
    first = _best(found, rule)
    while found and (runs_away((chosen := _best(found, rule)).fit) or strays(*chosen)):
        found = [choice for choice in found if choice.fit is not chosen.fit]
    return chosen if found else first


def _best(choices: list[Choice], rule: Rule = best_of) -> Choice:
    best = rule([choice.fit for choice in choices])
    return next(choice for choice in choices if choice.fit is best)


def _distinct(estimates: list[arx.Estimate]) -> list[arx.Estimate]:
    """The first under each dead time."""
    first = {tuple(estimate.dead_times): estimate for estimate in reversed(estimates)}
    return sorted(first.values(), key=lambda estimate: estimate.error)
