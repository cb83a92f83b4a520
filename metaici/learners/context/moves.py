"""The moves that take a `StateSpace` plant beyond the linear class, or back towards it.

Most start from the present fit, with a part that does not act yet. The larger plant then begins where the smaller one
ended, which finds far better minima than a fit of the final structure does. A few start again from a linear plant,
because the best linear structure is often not the best nonlinear one.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, cast

import numpy as np

from metaici._util.progress import SILENT, Progress
from metaici.estimation import starts
from metaici.estimation.comparison import advantage, best_of, improvements
from metaici.estimation.fit import Fit
from metaici.estimation.improve import History
from metaici.estimation.priors import Single
from metaici.estimation.staging import best_predictor, follow, start_simulation, train
from metaici.learners.context.dead_times import dead_time_move
from metaici.learners.context.linear import LinearFits, restructured
from metaici.operators.state_space import FEATURES, StateSpace
from metaici.operators.weights import Weights

# The multiplications that an effort of 1 allows, which take about two minutes of one core. The interpreter's
# time in one iteration on one plant is worth `OVERHEAD` of them.
WORK, OVERHEAD = 2.4e12, 2e7
# No move leads to more weights than this.
MOST_WEIGHTS = 400
# With fewer rows than this, no criterion can vouch for a nonlinear term.
FEWEST_ROWS = 32
# The tanh layer grows by this many features at a time.
FEATURE_STEP = 4
# A trial is given up if its first iterations take less than this off the log rms error.
PROMISING = 0.01
# RK4 follows a pole z faithfully only while |log z| is below about this.
RK4_REACH = 1.2


@dataclass(frozen=True, eq=False)
class Moves:
    """The moves of one plant.

    linear: supplies linear plants to start from.
    predicted: whether the criterion is the prediction error, or else the simulation error.
    history: holds the work that is left.
    """

    linear: LinearFits
    predicted: bool
    history: History = field(default_factory=History)
    progress: Progress = SILENT

    def listed(self) -> list[Callable[[Fit], Iterable[Fit]]]:
        """List the moves. Each physical effect comes before the flexible terms, which would imitate it."""
        physical = [self.mechanism_with_friction, self.other_latency, self.friction, self.limits, self.overflow]
        general = [self.more_flexible, self.fewer_terms, self.other_linear_parts]
        return [self.more_iterations, self.other_dead_times, *physical, *general]

    def search(self, start: Fit, effort: float) -> list[Fit]:
        """Return the fits that the search passes through from this one, the best last.

        A term can be an imitation of some other effect, and lead the search astray. So if simulation errors stay
        coloured, the search is repeated from a black box with a whole tanh layer.
        """
        work = effort * WORK * (self.wanted.features != 0 and len(self.linear.table.y) >= FEWEST_ROWS)
        self.history.work = work / 2
        path = improvements(start, self.listed(), self.history)
        self.history.work, self.history.steps, self.history.failures = self.history.work + work / 2, 0, {}
        if work and not self.wanted.features and not (self.predicted or path[-1].is_white):
            for black_box in self.black_box(start):
                other = improvements(black_box, self.listed(), self.history)
                path = path + other if advantage(other[-1], path[-1]) > 0 else path
        return path

    @property
    def wanted(self) -> StateSpace:
        """The operator as the user gave it."""
        return self.linear.wanted

    def black_box(self, fit: Fit) -> Iterable[Fit]:
        """Yield a linear fit with a whole tanh layer, and with any further states that had the evidence on their side.

        Such states gained too little to be kept in a linear plant, but its distortion may have hidden their worth.
        """
        order, alignment = fit.problems[0].plant_order, fit.table.alignment
        larger = [linear for n in range(order, order + 3) if (linear := self.linear.known.get((n, alignment)))]
        if larger and (best := best_of(larger)).problems[0].plant_order > order:
            fit = self.with_terms_of(self.wanted, self.start(self.in_form(best, bool(self.wanted.rates))))
        return self.finalist(self.with_features(fit, FEATURES), fit)

    def more_iterations(self, fit: Fit) -> Iterator[Fit]:
        """Yield the fit nearer its minimum, or another move would get the credit for mere iterations."""
        self.progress.report(self.history.steps / (self.history.steps + 5), "nonlinear terms")
        if (moved := self.minimise(fit, 30, fit.tolerance)).residuals.size < fit.residuals.size - PROMISING / 3:
            yield moved

    def other_dead_times(self, fit: Fit) -> Iterable[Fit]:
        """Yield a nonlinear fit under its best shared dead times. In a linear one, misfit would pass for them."""
        is_open = (fit.dead_times == fit.dead_times[0]).all() and not _structure(fit).linear
        return dead_time_move(self.linear.longest_dead_time * is_open)(fit)

    def mechanism_with_friction(self, fit: Fit) -> Iterator[Fit]:
        """Yield a linear plant anew as a mechanism with friction, for which it may have taken dead time or a state."""
        if _structure(fit).linear and not _structure(fit).rates and self.seeks_terms(fit):
            for mechanism in self.mechanisms(fit):
                best = improvements(mechanism, [self.other_latency, self.friction, self.other_dead_times])[-1]
                yield from [best] if _structure(best).terms else []

    def other_latency(self, fit: Fit) -> Iterator[Fit]:
        """Where u was not logged, yield the fit with the setpoint a sample earlier or later."""
        assumed = all(episode.u_assumed for problem in fit.problems for episode in problem.table.episodes)
        if self.wanted.latency is None and not fit.is_predictor and all(fit.ranks.gather([assumed])):
            now = fit.table.alignment.latency
            trials = [restructured(fit, self.linear.seed, latency=n) for n in (now + 1, now - 1) if n >= 0]
            if self.linear.longest_dead_time and fit.dead_times.all():  # Under one gain, the two look much alike.
                trials.append(trials[0].recut(dead_times=fit.dead_times[0] - 1))
            yield from self.finalist(trials, fit)

    def friction(self, fit: Fit) -> Iterable[Fit]:
        """Yield the fit with dry friction on its rates."""
        return self.finalist(self.with_term(fit, "friction") if _structure(fit).rates else [], fit)

    def limits(self, fit: Fit) -> Iterable[Fit]:
        """Yield the fit with its outputs clipped where the data show them to stop."""
        return self.finalist(self.with_term(fit, "limits") if "walls" in fit.form.constants else [], fit)

    def overflow(self, fit: Fit) -> Iterable[Fit]:
        """Yield one plant's fit with the hidden level that is likeliest to overflow."""
        problem, ny = fit.problems[0], fit.table.y.shape[1]
        if not (isinstance(fit.point, Single) and ny < problem.plant_order <= 2 * ny):
            return ()
        levels = starts.overflow_levels(fit.weights[0], problem.states(fit.weights[0]))
        return self.finalist([t for w in levels for t in self.with_term(fit, "overflow", first={"overflow": w})], fit)

    def more_flexible(self, fit: Fit) -> Iterable[Fit]:
        """Yield the best of the fit with products, with more tanh features, and with a state more."""
        trials = [*self.with_term(fit, "products"), *self.with_features(fit)]
        if self.wanted.order is None and not (_structure(fit).linear and fit.is_predictor):
            trials.append(restructured(fit, self.linear.seed, pole=starts.fast_pole(fit.form.constants)))
        return self.finalist(trials * self.lacks_something(fit), fit)

    def fewer_terms(self, fit: Fit) -> Iterator[Fit]:
        """Yield the fit without each term, and without its tanh layer. A later move may have taken over their work."""
        own = _structure(fit)
        terms = (own.terms or ()) if self.wanted.terms is None else ()
        options: list[dict[str, Any]] = [{"terms": tuple(t for t in terms if t != name)} for name in terms]
        if own.features and self.wanted.features is None:
            options.append({"features": 0, "input_features": False})
        for settings in options:
            yield self.minimise(restructured(fit, self.linear.seed, **settings), 10, 3 * fit.tolerance)

    def other_linear_parts(self, fit: Fit) -> Iterator[Fit]:
        """Yield the same terms and layer anew: on a neighbouring order, under Euler's step, and on a mechanism."""
        own, order = _structure(fit), fit.problems[0].plant_order
        if own.linear and isinstance(fit.point, Single) and self.predicted == self.linear.predicted:
            return  # `LinearFits` has compared these already.
        if self.wanted.terms is None:  # The level of an overflow means nothing in other states.
            own = replace(own, terms=tuple(name for name in own.terms or () if name != "overflow"))
        orders = [order, *[order - 1, order + 1][: 1 + own.linear] * (self.wanted.order is None)]
        methods = dict.fromkeys([own.method, own.method if self.wanted.method or own.linear or own.rates else "euler"])
        for other, method in list(product(orders, methods))[1:]:
            allowed = other in self.linear.orders[self.linear.orders[0] * bool(own.rates) :]
            if allowed and (linear := self.linear.of_order(other, fit.table.alignment)):
                yield self.with_terms_of(own, self.start(self.in_form(linear, bool(own.rates), method)))
        if not own.rates and not own.linear:
            yield from (self.with_terms_of(own, mechanism) for mechanism in self.mechanisms(fit))

    # The rest is what the moves share.

    def lacks_something(self, fit: Fit) -> bool:
        """Return whether a larger plant might do better. Only white simulation errors rule that out."""
        return fit.is_predictor or not fit.is_white

    def seeks_terms(self, fit: Fit) -> bool:
        """Return whether the user has left the terms open, and the fit might need one."""
        return self.wanted.terms is None and self.wanted.features is None and self.lacks_something(fit)

    def with_term(self, fit: Fit, name: str, **settings: Any) -> list[Fit]:
        """Return the fit with this term added, as a list that is empty if the term is not to be tried."""
        terms = _structure(fit).terms or ()
        if name in terms or not self.seeks_terms(fit):
            return []
        return [restructured(fit, self.linear.seed, terms=(*terms, name), **settings)]

    def with_features(self, fit: Fit, more: int = FEATURE_STEP) -> list[Fit]:
        """Return the fit with a wider tanh layer, which sees the states alone or the inputs too."""
        own, wanted = _structure(fit), self.wanted
        width = wanted.features or (own.features or 0) + more
        options = [True] if own.input_features else [False, True]
        return [
            restructured(fit, self.linear.seed, features=width, input_features=sees_u)
            for sees_u in options
            if wanted.input_features in (None, sees_u) and (width, sees_u) != (own.features, own.input_features)
        ]

    def with_terms_of(self, operator: StateSpace, fit: Fit) -> Fit:
        """Return a linear fit with the terms and the tanh layer of this operator added and fitted."""
        if not (operator.features or operator.terms) or fit.diverged:
            return fit
        layer = {"features": operator.features or 0, "input_features": bool(operator.input_features)}
        return restructured(fit, self.linear.seed, terms=operator.terms or (), **layer).minimise(40, 2 * fit.tolerance)

    def finalist(self, trials: list[Fit], fit: Fit) -> Iterator[Fit]:
        """Fit each trial roughly, and yield the best one after further iterations."""
        begun = [self.minimise(t, 5, 3 * fit.tolerance) for t in trials if t.form.theta.size <= MOST_WEIGHTS]
        if promising := [trial for trial in begun if trial.residuals.size < fit.residuals.size - PROMISING]:
            yield self.minimise(best_of(self.minimise(t, 20, 3 * fit.tolerance) for t in promising), 30, fit.tolerance)

    def minimise(self, fit: Fit, iterations: int, tolerance: float) -> Fit:
        """Return `fit.minimise` within the work that is left, and take its work off that."""
        size, n = fit.form.theta.size, fit.problems[0].order
        each = float(fit.ranks.sum(sum(OVERHEAD + len(p.table.y) * size * (size + 20 * n * n) for p in fit.problems)))
        found = fit.minimise(int(np.clip(self.history.work // each, 1, iterations)), tolerance)
        self.history.work -= each * (1 + found.steps - fit.steps)
        return found

    def mechanisms(self, fit: Fit) -> list[Fit]:
        """Return the best linear plant in the `rates` form with no dead time, as a list that is empty if there is none.

        A zero spoils one that is made from a plant of that order, so one is also made from a plant of half the order.
        """
        ny, forms = self.linear.orders[0], []
        if self.wanted.rates is False or self.wanted.order not in (None, 2 * ny):
            return []
        least = self.wanted.dead_times(fit.table.u.shape[1])
        if full := self.linear.of_order(2 * ny, fit.table.alignment):
            forms.append(self.in_form(full, True))
        if half := self.linear.of_order(ny, fit.table.alignment):  # Its dead time may stand for the lag of an inertia.
            lag = float(half.form.constants["h"]) * (2 + (half.dead_times - least).min())
            linear = starts.behind_lag(starts.linear_part(half.result), 1 / lag)
            forms.append(starts.with_linear_part(half.result, linear, method=self.wanted.method or "rk4", rates=True))
        return [best_of(self.start(form.with_dead_times(least)) for form in forms)] if forms else []

    def in_form(self, linear: Fit[Single], rates: bool, method: str | None = None) -> Weights:
        """Return a linear plant in the form that nonlinear terms are added to.

        RK4 suits a sampled physical plant, but cannot hold very fast poles. A plant of high order is a black box,
        which Euler's step serves as well at a quarter of the work.
        """
        matrices, h, ny = starts.linear_part(linear.result), float(linear.form.constants["h"]), self.linear.orders[0]
        speed = starts.fastest_pole(matrices, h)
        method = method or self.wanted.method or ("rk4" if speed < RK4_REACH and len(matrices) <= 3 * ny else "euler")
        matrices = starts.continuous(matrices, h) if method == "rk4" and speed < 2 * RK4_REACH else matrices
        matrices = starts.in_rates(matrices, ny) if rates else matrices
        # In the rates form the hidden states have a new meaning, so a predictor's gain does not carry over.
        noise = None if rates else linear.result.noise_model
        return starts.with_linear_part(linear.result, matrices, method=method, rates=rates).with_noise_model(noise)

    def start(self, form: Weights) -> Fit:
        """Fit a linear plant from these weights."""
        table = self.linear.table
        if not self.predicted:
            return train(start_simulation(form.with_noise_model(None), table), 25)
        problem = follow(form, table).problems[0] if form.noise_model else best_predictor(form, table)
        return train(Fit(form, Single.at(form), [problem]), 25)


def _structure(fit: Fit) -> StateSpace:
    return cast(StateSpace, fit.form.operator)
