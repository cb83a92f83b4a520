"""Model selection: the one rule that compares two fits of the same data, and the search over dead times by it.

    -2 log evidence = n log(mean squared error) + 2 k log log n        (Hannan and Quinn's criterion)

n counts independent samples, so slow errors weigh little. k counts the unknowns that the data determine, so a term
pays only for the weights that it uses.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.prediction import PredictionError

F = TypeVar("F", bound=Fit)

# Structures whose -2 log evidence is within this of the best share the posterior.
PLAUSIBLE = 8.0
# Coloured errors are partly the model's own misfit, which more data do not average out. Beyond about this many
# samples of a plant, any gain at all would otherwise pass for evidence.
MOST_SAMPLES = 500


def advantage(new: Fit, old: Fit, old_is_free: bool = False) -> float:
    """2 log (evidence for `new` / evidence for `old`), on the rows that both cover.

    old_is_free: `old` was fitted by another criterion, so it has had no chance to adapt to these errors.
    """
    if new.diverged or old.diverged:
        return -np.inf if new.diverged else np.inf
    a, b = (fit.residuals_after(max(_longest_dead_time(new), _longest_dead_time(old))) for fit in (new, old))
    ny, time = new.problems[0].table.y.shape[1], (a.correlation_time * b.correlation_time) ** 0.5
    samples = 1 / (time / max(a.counts[:ny].sum(), 1) + (1 - 1 / time) / (MOST_SAMPLES * new.ranks.tasks))
    gain = 2 * samples * (b.size - a.size)
    layers = [bool(getattr(fit.form.operator, "features", 0)) for fit in (new, old)]
    if layers[0] != layers[1] and isinstance(new.problems[0], PredictionError):
        # A predictor's tanh layer can learn a few steps of a load by heart, whose bursts are then most of its gain.
        gain /= 2 * max(min(a.bursts[:ny].mean(), b.bursts[:ny].mean()) / time, 1.0)
    price = _price(new, samples)  # It is infinite where the sensitivities blow up, as they may in both.
    return float(gain - price + _price(old, samples, old_is_free)) if price < np.inf else -np.inf


def _longest_dead_time(fit: Fit) -> int:
    return max(fit.ranks.gather([max(int(problem.dead_times.max()) for problem in fit.problems)]))


def _price(fit: Fit, samples: float, starts_only: bool = False) -> float:
    """2 k log log n, where a first state has only its window's share of n. Below Akaike's 2 k, noise would pay."""
    pairs = zip(fit.problems, fit.weights, strict=True)
    own = sum(np.array([p.own_freedom, p.starts.size, len(p.starts), p.start_cost(w)]) for p, w in pairs)
    unknowns, starts, windows, exact = fit.ranks.sum(own)
    each, each_start = 2 * np.log(np.log(np.maximum([samples, samples / windows], np.e**np.e)))
    return max(starts * each_start, exact) + (0.0 if starts_only else (unknowns + _shared_unknowns(fit)) * each)


def _shared_unknowns(fit: Fit) -> float:
    """The weights that the data determine, and the choices of structure that could follow noise."""
    operator, dead_times = fit.form.operator, fit.ranks.gather([fit.problems[0].dead_times])[0]
    unknowns, features = fit.freedom, getattr(operator, "features", 0)
    if features:
        # A few features can follow a slow load at little cost in weights, so none comes free. A layer that sees u
        # extrapolates worse, so its weights on u count whether the data determine them or not.
        on_inputs = features * len(dead_times) * bool(getattr(operator, "input_features", False))
        unknowns = max(unknowns, features + 2 * fit.problems[0].order) + on_inputs
    unknowns += len(getattr(operator, "terms", None) or ()) + bool(operator.alignment.latency)
    # In a simulation any misfit can pass for dead time, so there it is two choices: whether, and how long.
    return unknowns + np.count_nonzero(dead_times) * (1 if isinstance(fit.problems[0], PredictionError) else 2)


def best_of(fits: Iterable[F]) -> F:
    """The first, unless a later one has the advantage."""
    best, *others = fits
    for other in others:
        best = other if advantage(other, best) > 0 else best
    return best


def is_white(fit: Fit) -> bool:
    """Whether the errors have no memory left for a larger model to explain."""
    return not fit.diverged and fit.residuals.correlation_time < 1.3


def with_best_decay(fit: Fit) -> Fit:
    """A one-task fit whose loads are random walks, or the same with loads that fade, whichever has the advantage."""
    (problem,) = fit.problems
    if not isinstance(problem, PredictionError) or problem.own_freedom == problem.own_unknowns or fit.diverged:
        return fit
    return best_of([fit, replace(fit, problems=[problem.with_fading_loads()]).minimise(20, fit.tolerance)])


class DeadTimeSearch:
    """Fits of one structure under dead times from 0 to `longest`, which all the tasks share."""

    def __init__(self, fit: Fit, longest: int, minimise: Callable[[Fit, int, float], Fit] = Fit.minimise) -> None:
        self.best, self.longest, self.minimise = fit, longest, minimise
        self.tried = {tuple(fit.problems[0].dead_times): fit}

    def _at(self, near: Fit, channel: int, change: int) -> Fit | None:
        if not self.longest:
            return None
        dead_times = near.problems[0].dead_times.copy()
        dead_times[channel] = np.clip(dead_times[channel] + change, 0, self.longest)
        if (key := tuple(dead_times)) not in self.tried:
            moved = near.recut(dead_times=dead_times).settle(near.weighting, 1)
            moved = moved if moved.diverged else self.minimise(moved, 2, moved.tolerance)
            promising = advantage(moved, self.best) > -4 * PLAUSIBLE
            self.tried[key] = self.minimise(moved, 6, moved.tolerance) if promising else moved
        return None if self.tried[key] is near else self.tried[key]

    def climb(self, stride: int | None = None) -> Fit:
        """The best fit, by a pattern search: each input's stride grows while it gains, and halves while it loses."""
        strides = np.maximum(1, self.best.problems[0].dead_times // 8).clip(max=stride)
        left: list[Fit] = []  # Fits are compared on rows that differ, so the search might go round in a circle.
        while strides.any() and not self.best.diverged:
            for channel in np.flatnonzero(strides).tolist():
                others = (self._at(self.best, channel, side * strides[channel]) for side in (-1, 1))
                better = next(
                    (fit for fit in others if fit and fit not in left and advantage(fit, self.best) > 0), None
                )
                if better is None:
                    strides[channel] //= 2
                else:
                    left.append(self.best)
                    self.best, strides[channel] = better, strides[channel] * 3 // 2 + 1
        return self.best

    def plausible(self) -> list[tuple[Fit, float]]:
        """The best fit and those around it that are `PLAUSIBLE`, each with how many dead times it stands for."""
        found = [(self.best, 1.0)]
        for channel in range(len(self.best.problems[0].dead_times)):
            for side in (-1, 1):
                fit, stride = self.best, 1.0
                while (other := self._at(fit, channel, side * int(stride))) and advantage(
                    other, self.best
                ) > -PLAUSIBLE:
                    found.append((other, (int(stride) + int(1.6 * stride)) / 2))
                    fit, stride = other, 1.6 * stride
        return found


def probabilities(candidates: list[tuple[F, float]]) -> list[tuple[float, F]]:
    """The posterior probability of each plausible fit, from its prior weight; the most probable first."""
    best = best_of(fit for fit, _ in candidates)
    odds = [(0.0 if fit is best else min(advantage(fit, best), 0.0), fit, weight) for fit, weight in candidates]
    kept = [(weight * np.exp(log / 2), fit) for log, fit, weight in odds if log > -PLAUSIBLE]
    total = sum(share for share, _ in kept)
    return sorted(((float(share / total), fit) for share, fit in kept), key=lambda pair: -pair[0])
