"""The plants from which the search for sparse terms starts: linear ones of several orders, with their first terms."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import NamedTuple, cast

import numpy as np

from metaici.estimation.windows import Table
from metaici.learners.bayes.dead_times import dead_time_grid, longest_dead_time
from metaici.learners.bayes.fitting import LikelihoodFit
from metaici.learners.bayes.sparse.candidates import linear_terms
from metaici.learners.bayes.sparse.curves import a_curve
from metaici.learners.bayes.sparse.moves import other_terms
from metaici.operators.sparse import Sparse
from metaici.operators.weights import Weights

# A plant with hidden states has at most this many states, since its time grows with their cube.
MOST_STATES = 6
# This many of the linear plants with hidden states get terms.
FINALISTS = 2
# A plant whose states are its outputs gets at most this many choices of terms before it is compared with larger ones.
MOST_ROUNDS = 8


class StateLayout(NamedTuple):
    """Whether outputs have rates, whether inputs lag, and how many hidden states lie in a chain behind each output."""

    rates: bool
    lag: bool = False
    depth: int = 0


PLAIN_FORMS = StateLayout(False), StateLayout(True)
# Two hidden states in a chain can hold a resonance.
HIDDEN_FORMS = (
    StateLayout(False, True),
    StateLayout(False, False, 1),
    StateLayout(False, True, 1),
    StateLayout(True, False, 1),
    StateLayout(True, False, 2),
)


def first_fit(first: Weights, tables: list[Table], forms: tuple[StateLayout, ...]) -> tuple[LikelihoodFit, float]:
    """Return the most promising of these forms after one choice of terms, and the score of the best linear plant.

    A nonlinearity can pass for dead time, so the plant without one stays in the running.
    """
    linear = [_linear_fit(first, tables, form) for form in forms if _suits(form, first, tables)]
    if first.operator.searches_dead_times and tables[0].u.size:
        linear += [later for fit in linear for later in _with_dead_time(fit)]
    found: list[tuple[float, LikelihoodFit]] = []
    for fit in linear:
        # Rates double the states. They get terms only if they do about as well without any as the plants before.
        if (
            not found
            or not cast(Sparse, fit.form.operator).rates
            or fit.score < min(found, key=itemgetter(0))[0] + fit.rows
        ):
            found.append((_promise(fit := _with_first_terms(fit)), fit))
    return min(found, key=itemgetter(0))[1], min(fit.score for fit in linear)


def hidden_states(first: Weights, fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield the best plant with hidden states after one choice of terms.

    Terms that stood in for a hidden state would mislead a larger plant, so each form starts afresh as a linear one.
    """
    tables = [plant.table for plant in fit.plants]
    forms = [form for form in HIDDEN_FORMS if _suits(form, first, tables)]
    if forms and not (fit.is_explained or cast(Sparse, fit.form.operator).hidden):
        dead_times = {tuple(fit.dead_times), tuple(first.operator.dead_times(len(fit.dead_times)))}
        if first.operator.searches_dead_times:  # Too few states can make one dead time seem to be several.
            dead_times.add((fit.dead_times.max(initial=0),) * len(fit.dead_times))
        linear = [
            _linear_fit(first, tables, form, np.array(each, int)) for form in forms for each in sorted(dead_times)
        ]
        finalists = sorted(linear, key=lambda each: each.score)[:FINALISTS]
        yield min((_with_first_terms(each.with_restarts()) for each in finalists), key=lambda each: each.score)


def _suits(form: StateLayout, first: Weights, tables: list[Table]) -> bool:
    ny, nu = tables[0].y.shape[1], tables[0].u.shape[1]
    is_small = form in PLAIN_FORMS or ny * (1 + form.rates + form.depth) + nu * form.lag <= MOST_STATES
    return form.rates >= cast(Sparse, first.operator).rates and form.lag <= nu and is_small


def _with_first_terms(linear: LikelihoodFit) -> LikelihoodFit:
    """Return a linear fit after one choice of terms.

    Until its terms are about right, a plant whose states are its outputs loses to one with rates, whatever the truth.
    So it gets further choices for as long as each takes more off the score than there are rows.
    """
    fit = linear
    for _ in range(MOST_ROUNDS):
        before, fit = fit, min(fit, next(chain(a_curve(fit), other_terms(fit)), fit), key=lambda each: each.score)
        if not _measures_all_states(fit) or fit.score > before.score - fit.rows:
            break
    return fit


def _measures_all_states(fit: LikelihoodFit) -> bool:
    return cast(Sparse, fit.form.operator).order == len(fit.noise.scales["sensor"])


def _promise(fit: LikelihoodFit) -> float:
    """Return the score to rank a start by. Rates can pass for coloured errors, so a plant without any gets those."""
    if _measures_all_states(fit):
        return min(fit.score, fit.with_noise(fit.noise.with_part("colour")).with_best_noise(10).score)
    return fit.score


def _linear_fit(
    first: Weights, tables: list[Table], form: StateLayout, dead_times: np.ndarray | None = None
) -> LikelihoodFit:
    """Fit all the linear terms of a form, by default under the operator's own dead times."""
    (ny, nu), delay = (tables[0].y.shape[1], tables[0].u.shape[1]), cast(Sparse, first.operator).delay
    equations = ny * (1 + form.depth)
    operator = Sparse(((),) * equations, form.rates, (), tuple(range(equations - ny)), form.lag, delay=delay)
    terms = [term for i in range(equations) for term in linear_terms(operator, first.constants, i)]
    # The outputs' own terms can place the hidden states' poles, so each of those needs only its own decay.
    operator = operator.with_terms([(i, term) for i, term in terms if term[0] != "h" or term == f"h{i - ny}"])
    fit = LikelihoodFit.start(replace(first, operator=operator, params=operator.first_params(nu)), tables)
    fit = fit if dead_times is None else fit.with_dead_times(dead_times)
    # The scale of hidden states is only a guess, so their noise is fitted before the filter is trusted.
    return (fit.with_best_noise(6) if form.depth else fit).converge(4 + 4 * form.depth)


def _with_dead_time(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield the fit under the one dead time for all its inputs that suits it best, unless that is none."""
    sample, grid = replace(fit, plants=fit.plants[:3]), dead_time_grid(longest_dead_time([p.table for p in fit.plants]))
    trials = (sample.with_dead_times(0 * fit.dead_times + samples).with_best_parameters(2) for samples in grid)
    if (best := min(trials, key=lambda trial: trial.score).dead_times).any():
        yield fit.with_dead_times(best).converge(4)
