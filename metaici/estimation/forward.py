"""Forward selection: a plant on the simulation error takes the one step up that pays best, until none does.

A step is a term, a few features, a state or a sample of latency. It starts out silent, or nearly, so the larger
plant begins where the smaller one ended. Such steps find far better minima than a fit of the final structure does.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np

from metaici._util.progress import Progress
from metaici.estimation import starts
from metaici.estimation.levenberg_marquardt import Extensible, Fit
from metaici.estimation.priors import Single
from metaici.estimation.selection import DeadTimeSearch, advantage, best_of, is_white
from metaici.estimation.validation import held_out_size
from metaici.operators.state_space import StateSpace

P = TypeVar("P", bound=Extensible)

# The multiplications that an effort of 1 allows: about a minute and a half of one core.
WORK = 1.6e12
# Those that the interpreter's time in one step on one task is worth.
OVERHEAD = 2e7
FEATURE_STEP = 4
# Steps that stand for one physical effect. They come first, or a flexible term would imitate it within the data.
NARROW = ("latency", "friction", "limits", "overflow")
# No step leads to more weights than this.
MOST_WEIGHTS = 400


@dataclass
class ForwardSelection:
    """Settings that `wanted` fixes are left alone. Dead times go up to `longest`, and `work` is what is left."""

    wanted: StateSpace
    longest: int
    seed: int
    work: float

    def best(self, chosen: Fit[P], fits: list[Fit[P]], progress: Progress) -> list[Fit[P]]:
        """What these grow into, in turn, while the best of them and `chosen` leaves coloured errors."""
        found: list[Fit[P]] = []
        for i, fit in enumerate(fits):
            if not is_white(most_promising([chosen, *found])):
                kept = self.work * (1 - min(1, 1.5 / (len(fits) - i)))
                found.append(self._grow(fit, kept, progress.part(i / len(fits), (i + 1) / len(fits))))
        return found

    def products(self, linear: Fit[P]) -> list[Fit[P]]:
        """This plant with them. Where a few are the truth, they extrapolate far better than a tanh layer."""
        return [self._minimise(start, 25, 3e-3) for name, start in self._steps(linear) if name == "products"]

    def _grow(self, fit: Fit[P], kept: float, progress: Progress) -> Fit[P]:
        """Until `kept` of the work is left."""
        first = self.work

        def trials(steps: list[tuple[str, Fit[P]]]) -> Iterator[Fit[P]]:
            for name, start in steps:
                if self.work > kept:
                    progress.report((first - self.work) / (first - kept), f"trying {name}")
                    yield self._minimise(start, 25, 3e-3)

        while not (fit.diverged or is_white(fit)) and self.work > kept:
            # The plant goes on too, or a step would get the credit for mere iterations.
            steps = list(self._steps(fit := self._minimise(fit, 30, 1e-3)))
            for narrow in (True, False):
                tried = list(trials([step for step in steps if (step[0] in NARROW) == narrow]))
                larger = self._minimise(most_promising(tried), 30, 1e-3) if tried else fit
                if advantage(larger, fit) > 0 and most_promising([fit, larger]) is not fit:
                    fit = self._with_best_dead_times(larger)
                    break
            else:
                break
        return fit

    def _minimise(self, fit: Fit[P], iterations: int, tolerance: float) -> Fit[P]:
        if fit.diverged:
            return fit
        size, n = fit.form.theta.size, fit.problems[0].order
        each = sum(OVERHEAD + len(p.table.y) * size * (size + 20 * n * n) for p in fit.problems)
        each = float(fit.ranks.sum(each))
        found = fit.minimise(int(np.clip(self.work // each, 1, iterations)), tolerance)
        self.work -= each * (1 + found.steps - fit.steps)
        return found

    def _with_best_dead_times(self, fit: Fit[P]) -> Fit[P]:
        """Any misfit can pass for dead time, so it is sought anew whenever one has gone."""
        if not _shares_dead_times(fit) or not self.longest:
            return fit
        return DeadTimeSearch(fit, self.longest, self._minimise).climb()

    def _steps(self, fit: Fit[P]) -> Iterator[tuple[str, Fit[P]]]:
        """The fits that start one step up, each with its name."""
        for name, settings in self._larger_forms(cast(StateSpace, fit.form.operator), fit):
            if (larger := extend(fit, self.seed, **settings)).form.theta.size <= MOST_WEIGHTS:
                yield name, larger
        assumed = all(episode.u_assumed for problem in fit.problems for episode in problem.table.episodes)
        if self.wanted.latency is None and all(fit.ranks.gather([assumed])):
            later = extend(fit, self.seed, latency=fit.form.operator.alignment.latency + 1)
            yield "latency", later
            if self.longest and _shares_dead_times(fit) and fit.problems[0].dead_times.all():
                yield "latency", later.recut(dead_times=fit.problems[0].dead_times - 1)

    def _larger_forms(self, own: StateSpace, fit: Fit[P]) -> Iterator[tuple[str, dict[str, Any]]]:
        wanted, units, has = self.wanted, fit.form.constants, own.terms or ()
        if wanted.terms is None:
            possible = {"products": True, "friction": bool(own.rates), "limits": "walls" in units}
            yield from ((name, {"terms": (*has, name)}) for name in possible if possible[name] and name not in has)
            n, ny = fit.problems[0].order, len(units["y_scale"])
            if "overflow" not in has and isinstance(fit.point, Single) and ny < n <= 2 * ny:
                for brim in starts.brims(fit.weights[0], fit.problems[0].states(fit.weights[0])):
                    yield "overflow", {"terms": (*has, "overflow"), "first": {"overflow": brim}}
        features = (own.features or 0) + FEATURE_STEP
        if not wanted.input_features or own.input_features:
            yield "features", {"features": features}
        if not own.input_features and wanted.input_features is not False:
            yield "nonlinear input", {"features": features, "input_features": True}
        if wanted.order is None:
            yield "a further state", {"pole": starts.fast_pole(units)}


def extend(fit: Fit[P], seed: int, **settings: Any) -> Fit[P]:
    """A fit of the same plants under `starts.extend`."""
    old, point = fit.form, fit.point
    if (settings.get("features") or "products" in settings.get("terms", ())) and "growth" not in old.constants:
        old = starts.restrain(old, max(fit.ranks.gather([starts.growth(weights) for weights in fit.weights])))
    form, point = point.extend(lambda theta: starts.extend(old.at(theta), seed, **settings))
    n, alignment = len(form.params["A"]), form.operator.alignment
    problems = [problem.transform(np.eye(n, problem.order), np.zeros(n)) for problem in fit.problems]
    larger = Fit(form, point, problems, ranks=fit.ranks)
    if alignment == old.operator.alignment:
        return larger
    return replace(larger, problems=[problem.aligned(alignment) for problem in problems])


def most_promising(fits: list[Fit[P]]) -> Fit[P]:
    """By held-out error. A family has been to its states once for each plant, so there the evidence serves."""
    return min(fits, key=held_out_size) if len(fits) > 1 and isinstance(fits[0].point, Single) else best_of(fits)  # type: ignore[arg-type]


def _shares_dead_times(fit: Fit) -> bool:
    return len(set(fit.ranks.gather([tuple(problem.dead_times) for problem in fit.problems]))) == 1
