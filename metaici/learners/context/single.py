"""One plant with no relatives: its structure and criterion are chosen on an excerpt, and then fitted to all the data.

The prediction error is efficient if its model is adequate. The simulation error needs the exact controller and suffers
under slow loads, but stays right if the model class is too poor. So the search starts on the first, goes on to the
second if the data allow it and might need it, and `advantage` chooses between the two results.
"""

from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np

from metaici._util import archive
from metaici._util.progress import Progress
from metaici.data.excerpts import excerpt
from metaici.estimation.comparison import FEW_SAMPLES, PLAUSIBLE, advantage, best_of, improvements, probabilities
from metaici.estimation.diagnostics import can_simulate, controllers_are_exact, is_open_loop, residual_tests
from metaici.estimation.fit import Fit
from metaici.estimation.posterior import USUAL_MEMORY, embed, mixture, with_posterior
from metaici.estimation.prediction import can_predict
from metaici.estimation.priors import GaussianPrior, Single
from metaici.estimation.profiling import runs_away
from metaici.estimation.staging import (
    best_predictor,
    follow,
    require_convergence,
    restart,
    simulation_of,
    start_simulation,
    train,
)
from metaici.estimation.windows import Table
from metaici.learners.checkpoint import State
from metaici.learners.context.dead_times import scan_dead_times
from metaici.learners.context.linear import LinearFits, last_stable, other_loads
from metaici.learners.context.moves import Moves
from metaici.learners.contract import Job
from metaici.operators.state_space import StateSpace
from metaici.operators.weights import Weights

# The structure is chosen on about this many steps.
SEARCH_ROWS = 12_000
# A test of the innovations fails below this p-value.
LEVEL = 0.01
# Terms that were fitted to the prediction error may raise the log rms error of a simulation by less than this.
MUCH_WORSE = 0.05


class Candidate(NamedTuple):
    """Fitted weights, with their prior as the data have shaped it."""

    weights: Weights
    prior: GaussianPrior


def candidates(first: Weights, table: Table, job: Job) -> list[Candidate]:
    """Return the best model of an excerpt and, if it is linear, those of other orders that are plausible."""
    if (sample := excerpt(table.episodes, SEARCH_ROWS)) is not table.episodes:
        table = Table.of(sample, table.as_loop)
    best, linear = best_fit(first, table, job.seed, job.effort, job.progress.part(0, 0.8))
    others = [fit for fit in linear.known.values() if fit and fit is not best] if best.form.operator.linear else []
    alike = [fit for fit in others if fit.is_predictor == best.is_predictor and linear.wanted.order is None]
    rivals = [fit for fit in alike if advantage(fit, best) > -PLAUSIBLE and not runs_away(fit)]
    return [Candidate(fit.result, fit.point.prior) for fit in [best, *rivals]]


def best_fit(
    first: Weights, table: Table, seed: int, effort: float, progress: Progress
) -> tuple[Fit[Single], LinearFits]:
    """Return the best fit from the operator's `first` weights, and the linear plants that were fitted on the way."""
    # A u that was computed from the logged y carries the logger's noise and timing, which a predictor takes as exact.
    linear = LinearFits(first, table, seed, can_predict(table) and not all(e.u_assumed for e in table.episodes))
    if not isinstance(first.operator, StateSpace):
        return _best_criterion(first, table, progress), linear
    progress.report(0, "linear plants")
    plant, found = linear.best(), []
    if linear.predicted and _may_simulate_better(plant):
        found.append(_with_terms(Moves(linear, False, progress=progress.part(0.15, 0.85)), plant, effort))
    # Simulation errors that hold no slow load leave a nonlinear predictor nothing to do better.
    if not (found and found[0].residuals.independent_samples > FEW_SAMPLES and advantage(found[0], plant) > 0):
        found.insert(0, _with_terms(Moves(linear, linear.predicted, progress=progress.part(0.85, 1)), plant, effort))
    return best_of(found), linear


def _with_terms(moves: Moves, linear: Fit[Single], effort: float) -> Fit[Single]:
    """Return the linear plant under the criterion of the moves, with the user's settings and what the moves add."""
    wanted = moves.wanted
    path = moves.search(moves.with_terms_of(wanted, moves.start(moves.in_form(linear, bool(wanted.rates)))), effort)
    if moves.predicted == linear.is_predictor and not (
        wanted.features or wanted.terms or wanted.rates or wanted.method
    ):
        path = [linear, *(fit for fit in path if not fit.form.operator.linear or fit.table.alignment.latency)]
    if moves.predicted and len(path) > 1 and can_simulate(linear):
        # A tanh layer can gain on single steps, and yet spoil the slow response that the loads hide.
        worst = simulation_of(path[0]).residuals.size + MUCH_WORSE
        path = [path[0], *(fit for fit in path[1:] if simulation_of(fit).residuals.size < worst)]
    return last_stable(path)


def _may_simulate_better(predicted: Fit) -> bool:
    """Return whether the innovations fail their tests, or the simulation error shows a misfit that is no slow load.

    A predictor can take friction for a load, and sensor noise can hide from it what a simulation shows plainly.
    """
    if not can_simulate(predicted):
        return False
    if min(residual_tests(predicted)) < LEVEL or (simulated := simulation_of(predicted).minimise(4, 1e-2)).diverged:
        return True
    # With no controller to fight it, a misfit is as slow as a load. Only a larger model can tell them apart.
    is_telling = simulated.residuals.independent_samples > FEW_SAMPLES or is_open_loop(predicted)
    return advantage(simulated, predicted) > 0 or (is_telling and not simulated.is_white)


def _best_criterion(first: Weights, table: Table, progress: Progress) -> Fit[Single]:
    """Fit an operator whose structure is given. White simulation errors leave nothing for a noise model to do."""
    simulated = []
    if controllers_are_exact(table) or not can_predict(table):
        simulated.append(train(start_simulation(first, table), 50, progress.part(0, 0.5)))
        if simulated[0].is_white or not can_predict(table):
            return simulated[0]
    # A load may have led the simulation astray, so its weights are only a second start.
    starts, prior = [first, *(fit.result for fit in simulated if not fit.diverged)], GaussianPrior.of(first)
    fits = (Fit(weights, Single(prior, weights.theta), [best_predictor(weights, table)]) for weights in starts)
    predicted = improvements(best_of(train(fit, 50, progress.part(0.5, 1)) for fit in fits), [other_loads])[-1]
    return best_of([predicted, *simulated * can_simulate(predicted)])


def finish(found: list[Candidate], first: Weights, table: Table, job: Job) -> Weights:
    """Fit the candidates to all the data, and return one posterior over their weights, orders and dead times."""
    job.progress.report(0.8, "all data")
    fits = [_on_all_data(candidate, table, job.progress.part(0.8, 1)) for candidate in found]
    require_convergence(fits[0])
    # On a long record, a nonlinear plant is too dear to fit again, and leaves little doubt of its dead time.
    scans = isinstance(first.operator, StateSpace) and (fits[0].form.operator.linear or len(table.y) <= SEARCH_ROWS)
    longest = LinearFits(first, table, job.seed, True).longest_dead_time if scans else 0
    shares = probabilities([pair for fit in fits for pair in scan_dead_times(fit, longest)])
    return mixture([(share, _with_posterior(fit)) for share, fit in shares])


def _on_all_data(candidate: Candidate, table: Table, progress: Progress) -> Fit[Single]:
    fit = replace(follow(candidate.weights, table), point=Single(candidate.prior, candidate.weights.theta))
    return (restart(fit) if fit.diverged else fit).minimise(60, fit.tolerance / 2, progress)


def _with_posterior(fit: Fit[Single]) -> Weights:
    free = np.flatnonzero(fit.form.adaptable & ~fit.weights[0].gauge)
    return with_posterior(fit, embed(np.diag(fit.point.prior.pooled[free]), free, len(fit.form.theta)), USUAL_MEMORY)


def state_of(found: list[Candidate]) -> State:
    """Return candidates as the state of a checkpoint. Only a `StateSpace` has settings that are searched."""
    arrays: dict[str, np.ndarray] = {}
    for i, (weights, prior) in enumerate(found):
        groups = {"params": weights.params, "constants": weights.constants, "learned": weights.learned}
        arrays |= archive.prefixed(**{f"{i}/{name}": g for name, g in (groups | {"prior": asdict(prior)}).items()})
    operators = [candidate.weights.operator for candidate in found]
    return {"operators": [asdict(each) if isinstance(each, StateSpace) else None for each in operators]}, arrays


def candidates_in(state: State, first: Weights) -> list[Candidate]:
    """Return the candidates that `state_of` was given, in the run that began at `first`."""
    found = []
    for i, settings in enumerate(state[0]["operators"]):
        *groups, prior = (archive.group(state[1], f"{i}/{n}") for n in ("params", "constants", "learned", "prior"))
        operator = type(first.operator)(**settings) if settings else first.operator
        found.append(Candidate(Weights(operator, *groups, traced=first.traced), GaussianPrior(**prior)))  # type: ignore[arg-type, misc]
    return found
