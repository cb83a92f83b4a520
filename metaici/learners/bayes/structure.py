"""Where the search starts for each operator, which moves it has, and how it is kept in a checkpoint."""

from collections.abc import Iterable
from dataclasses import asdict, replace

import numpy as np

from metaici._util import archive
from metaici._util.errors import NotApplicable
from metaici.estimation.improve import MOST_WORK, History, Move, improve
from metaici.estimation.windows import Table
from metaici.learners.bayes.dead_times import likeliest_dead_times, other_dead_times
from metaici.learners.bayes.disturbances import DISTURBANCE_MOVES
from metaici.learners.bayes.fitting import LikelihoodFit
from metaici.learners.bayes.innovations import DelayedData, Innovations, Linearisation
from metaici.learners.bayes.noise import Noise
from metaici.learners.bayes.population import Gaussian
from metaici.learners.bayes.sparse import moves
from metaici.learners.bayes.sparse.curves import a_curve
from metaici.learners.bayes.sparse.mechanisms import a_mass_matrix, elastic_drive
from metaici.learners.bayes.sparse.starts import PLAIN_FORMS, first_fit, hidden_states
from metaici.learners.checkpoint import State
from metaici.learners.contract import Job
from metaici.operators.sparse import Sparse
from metaici.operators.weights import Weights

# Episodes need this many steps to show any state but the outputs.
FEWEST_STEPS = 6
# Where other forms are tried too, the first nonlinear terms must gain the price of this many parameters.
CLEARLY_NONLINEAR = 2


def best_structure(first: Weights, tables: list[Table], job: Job) -> LikelihoodFit:
    """Return the fit of these plants under the best noise model, and with whatever the operator leaves open."""
    has_memory = bool(max(table.steps.max() for table in tables) >= FEWEST_STEPS)
    timing: list[Move[LikelihoodFit]] = [other_dead_times] * (
        first.operator.searches_dead_times and tables[0].u.size > 0
    )
    is_open = isinstance(first.operator, Sparse) and first.operator.equations is None
    history = History(MOST_WORK * (job.effort if is_open else 1))
    if saved := job.checkpoint.load():
        fit, history = _restored(saved, first, tables), History(**saved[0]["history"])
    elif is_open:
        fit, linear_score = first_fit(first, tables, PLAIN_FORMS[: 1 + has_memory])
        _require_nonlinearity(fit, job, is_clear=fit.score < linear_score - CLEARLY_NONLINEAR * fit.price)
    else:
        start = first.with_dead_times(likeliest_dead_times(first, tables[:3])) if timing else first
        fit = LikelihoodFit.start(start, tables).converge(20)

    def keep(fit: LikelihoodFit, now: bool = False) -> None:
        job.progress.report(0.8 * history.steps / (history.steps + 6))
        job.checkpoint.save(lambda: _state(fit, history), now=now or not history.steps)

    listed = (
        _sparse_moves(first, timing, has_memory, history)
        if is_open
        else [DISTURBANCE_MOVES[0], *timing, *DISTURBANCE_MOVES[1:]]
    )
    keep(fit := improve(fit, listed, history, keep), now=True)
    _require_nonlinearity(fit, job)
    return fit


def _require_nonlinearity(fit: LikelihoodFit, job: Job, is_clear: bool = True) -> None:
    if job.has_rivals and (fit.form.operator.linear or not is_clear):
        raise NotApplicable("The data show no clear nonlinearity, and StateSpace knows more about linear plants.")


def _sparse_moves(
    first: Weights, timing: list[Move[LikelihoodFit]], has_memory: bool, history: History
) -> list[Move[LikelihoodFit]]:
    """List the moves of the search for terms. Each physical effect comes before the moves that could imitate it."""
    fewer_disturbances, *more_disturbances = DISTURBANCE_MOVES
    usual: list[Move[LikelihoodFit]] = [fewer_disturbances, moves.more_substeps, moves.other_terms, *timing]
    if not has_memory:
        return [*usual, a_curve, *more_disturbances, moves.tanh_terms]

    def a_larger_plant(fit: LikelihoodFit) -> Iterable[LikelihoodFit]:
        """Yield a plant with hidden states, once. This move starts afresh, so it would fail again on a better fit."""
        return () if fit.is_precise or "a_larger_plant" in history.failures else hidden_states(first, fit)

    def an_elastic_drive(fit: LikelihoodFit) -> Iterable[LikelihoodFit]:
        """Yield a drive with backlash, once, since this move starts afresh too."""
        return () if "an_elastic_drive" in history.failures else elastic_drive(first, fit)

    physical: list[Move[LikelihoodFit]] = [
        moves.other_starts,
        an_elastic_drive,
        moves.other_lag,
        a_mass_matrix,
        a_larger_plant,
    ]
    return [*usual, *physical, a_curve, *more_disturbances, moves.masked_terms, moves.later_inputs, moves.tanh_terms]


def _state(fit: LikelihoodFit, history: History) -> State:
    plants = [filtered.plant for filtered in fit.plants]
    arrays = archive.prefixed(noise=fit.noise.arrays(len(fit.dead_times))) | {"dead_times": fit.dead_times}
    for i, plant in enumerate(plants):
        own = {"theta": plant.weights.theta, "states": plant.states, "loads": plant.loads, "starts": plant.starts}
        arrays |= archive.prefixed(**{str(i): own})
    operator = plants[0].weights.operator
    return {"history": asdict(history), "settings": asdict(operator) if isinstance(operator, Sparse) else None}, arrays


def _restored(state: State, first: Weights, tables: list[Table]) -> LikelihoodFit:
    (description, arrays), plants = state, []
    if description["settings"]:
        operator = Sparse(**description["settings"])
        first = replace(first, operator=operator, params=operator.first_params(len(arrays["dead_times"])))
    for i, table in enumerate(tables):
        own = archive.group(arrays, str(i))
        plants.append(
            Linearisation(first.at(own.pop("theta")), DelayedData(table, np.array(arrays["dead_times"])), **own)
        )
    noise = Noise.from_arrays(archive.group(arrays, "noise"))
    return LikelihoodFit([Innovations(plant, noise) for plant in plants], Gaussian.belief_of(first))
