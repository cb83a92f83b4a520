"""The one function that compares two fits of the same data, `advantage`, and the choices that are made by it.

    -2 log evidence = n log(mean squared error) + 2 k log log n        (Hannan and Quinn's criterion)

n counts independent samples, so slow errors weigh little. k counts the parameters that the data determine, so a term
pays only for the weights that it uses. n depends on the errors of both fits, so only differences have a meaning.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce, wraps
from typing import Generic, TypeVar

import numpy as np

from metaici.estimation.fit import Fit
from metaici.estimation.improve import History, improve
from metaici.estimation.priors import Single
from metaici.estimation.staging import simulation_of

F = TypeVar("F", bound=Fit)

# A fit whose -2 log evidence is within this of the best one's is not refuted by the data.
PLAUSIBLE = 8.0
# Coloured errors are partly the model's own misfit, which more data do not average out. Beyond about this many
# samples of a plant, any gain at all would otherwise pass for evidence.
MOST_SAMPLES = 500
# Simulation errors that amount to fewer independent samples than this are mostly a slow load.
FEW_SAMPLES = 35
# A term counts as this many parameters besides its own. Within the data, one physical effect can imitate another.
TERM_CHOICES = 3


def advantage(new: Fit, old: Fit) -> float:
    """Return 2 log (evidence for `new` / evidence for `old`), on the rows that both cover.

    A predictor and a simulation are compared on the simulation error, which is a specification test after Hausman. The
    predictor is the more efficient if its model is adequate, so the simulation must win by a margin. The predictor's
    weights were not fitted to those errors, so they cost nothing.
    """
    if new.diverged or old.diverged:
        return -np.inf if new.diverged else np.inf
    if new.is_predictor and not old.is_predictor:
        return -advantage(old, new)
    margin = 0.0
    if across_criteria := old.is_predictor and not new.is_predictor:
        # Errors that are mostly a slow load make a poor test, since a fit shortens their correlation time too.
        margin = PLAUSIBLE * (1 if new.residuals.independent_samples > FEW_SAMPLES else 3)
        if (old := simulation_of(old)).diverged:
            return np.inf
    a, b = (fit.residuals_after(max(new.dead_times.max(), old.dead_times.max())) for fit in (new, old))
    time, count = (a.correlation_time * b.correlation_time) ** 0.5, a.counts[: new.table.y.shape[1]].sum()
    samples = 1 / (time / max(count, 1) + (1 - 1 / time) / (MOST_SAMPLES * new.ranks.tasks))
    if (unknowns := _unknowns(new)) == np.inf:
        return -np.inf
    extra = unknowns - (0.0 if across_criteria else _unknowns(old))
    price = extra * _unit_price(samples) + _start_price(new, samples) - _start_price(old, samples) + margin
    if all(isinstance(fit.point, Single) for fit in (new, old)) and not all(f.form.operator.linear for f in (new, old)):
        # Counting samples cannot show that a record has been to some states only once. Held-out data can, and the
        # larger model pays for that. On noise alone, each parameter would raise their cost by about 2.
        rise = 2 * samples * (new.held_out_growth - (0.0 if across_criteria else old.held_out_growth)) - 2 * extra
        price += rise if rise * extra > 0 else 0.0
    return float(2 * samples * (b.size - a.size) - price)


def _unit_price(samples: float) -> float:
    """Return 2 log log n, and at least Akaike's 2, below which fitting noise would pay."""
    return 2 * np.log(np.log(max(samples, np.e**np.e)))


def _unknowns(fit: Fit) -> float:
    """Count the effective weights, the noise model's parameters, and the choices of structure that can follow noise."""
    operator, dead_times = fit.form.operator, fit.dead_times
    # A few features can follow a slow load at little cost in weights, and those that see u extrapolate worse.
    choices = (getattr(operator, "features", 0) or 0) * (1 + bool(getattr(operator, "input_features", False)))
    choices += TERM_CHOICES * len(getattr(operator, "terms", None) or ())
    choices += np.count_nonzero(operator.alignment) + np.count_nonzero(np.unique(dead_times, axis=0))
    return float(fit.freedom + choices + fit.ranks.sum(sum(problem.own_freedom for problem in fit.problems)))


def _start_price(fit: Fit, samples: float) -> float:
    """Return the price of the initial states, each of which has only its window's share of the samples."""
    own = fit.each(lambda problem, w: np.array([problem.starts.size, len(problem.starts), problem.start_cost(w)]))
    states, windows, exact = fit.ranks.sum(sum(own))
    return max(states * _unit_price(samples / windows), exact)


def best_of(fits: Iterable[F]) -> F:
    """Return the fit with the most evidence. Of two equal ones it is the first."""
    return reduce(lambda best, other: other if advantage(other, best) > 0 else best, fits)


def probabilities(candidates: Sequence[tuple[F, float]]) -> list[tuple[float, F]]:
    """Return each plausible fit with its posterior probability, given its prior weight. The most probable is first."""
    best = best_of(fit for fit, _ in candidates)
    odds = [(0.0 if fit is best else min(advantage(fit, best), 0.0), fit, weight) for fit, weight in candidates]
    kept = [(weight * np.exp(log / 2), fit) for log, fit, weight in odds if log > -PLAUSIBLE]
    total = sum(share for share, _ in kept)
    return sorted(((float(share / total), fit) for share, fit in kept), key=lambda pair: -pair[0])


@dataclass(frozen=True)
class _Scored(Generic[F]):
    """A fit as `improve` sees it. Its score is that of the fit that it came from, less its `advantage` over that."""

    fit: F
    score: float = 0.0
    price: float = 4.0
    work: float = 0.0

    @property
    def cost(self) -> float:
        return self.score


def improvements(fit: F, moves: Sequence[Callable[[F], Iterable[F]]], history: History | None = None) -> list[F]:
    """Run `improve` with `advantage` as the judge, and return the fits that it passed through, the best one last."""

    def judged(move: Callable[[F], Iterable[F]]) -> Callable[[_Scored[F]], Iterator[_Scored[F]]]:
        @wraps(move)
        def trials(old: _Scored[F]) -> Iterator[_Scored[F]]:
            return (_Scored(new, old.score - min(advantage(new, old.fit), 1e6)) for new in move(old.fit))

        return trials

    path: list[_Scored[F]] = []
    last = improve(_Scored(fit), [judged(move) for move in moves], history, path.append)
    return list(dict.fromkeys(each.fit for each in [*path, last]))
