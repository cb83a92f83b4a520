"""The moves of the search for a process model, and their list."""

from collections.abc import Iterable, Iterator

from metaici.estimation.improve import Move, improve
from metaici.learners.process import dynamics
from metaici.learners.process.fitting import ProcessFit
from metaici.learners.process.loads.colour import with_colour
from metaici.learners.process.loads.drift import with_drift, with_other_memory
from metaici.learners.process.loads.events import with_event
from metaici.learners.process.loads.start import Start, with_other_start
from metaici.learners.process.loads.steps import with_moved_steps, with_steps
from metaici.learners.process.loads.waves import with_wave
from metaici.learners.process.valves import with_best_valve, without_valve
from metaici.operators.process.operator import Process
from metaici.operators.process.shapes import SHAPES

# Each of these yields fits with other disturbances, which have yet to be refined.
PROPOSERS = (
    with_other_start,
    with_drift,
    with_other_memory,
    with_colour,
    with_wave,
    with_steps,
    with_moved_steps,
    with_event,
)


def finalists(proposals: Iterable[ProcessFit], rival: ProcessFit, most: int = 3) -> list[ProcessFit]:
    """Refine the most promising proposals for as long as they might beat the rival, and return them, best first."""
    refined, best = [], rival.score
    for proposal in sorted(proposals, key=lambda fit: fit.score)[:most]:
        refined.append(proposal.refined(rival=best))
        best = min(best, refined[-1].score)
    return sorted(refined, key=lambda fit: fit.score)


def more_disturbances(fit: ProcessFit) -> list[ProcessFit]:
    """Return the best fits with further or other disturbances."""
    return finalists((trial for propose in PROPOSERS for trial in propose(fit)), fit)


def fewer_disturbances(fit: ProcessFit) -> list[ProcessFit]:
    """Return the best fits that lack one disturbance."""
    return finalists((fit.exchanged(part, None) for part in fit.disturbances if not isinstance(part, Start)), fit)


def other_paths(fit: ProcessFit) -> list[ProcessFit]:
    """Return the best fits in which one input has a fresh first-order path, or none unless it is the main input."""
    fresh = [dynamics.with_path(fit, channel) for channel in range(len(fit.record.inputs))]
    trials = [*fresh, *(fit.exchanged(path, None) for path in fit.paths[1:])]
    return finalists(filter(dynamics.can_rest, trials), fit)


def other_curves(fit: ProcessFit) -> list[ProcessFit]:
    """Return the best fit with another static curve."""
    return [trial for trial in finalists(dynamics.with_other_curve(fit), fit, 1) if dynamics.is_monotonic(trial)]


DISTURBANCE_MOVES: list[Move[ProcessFit]] = [more_disturbances, fewer_disturbances]


def moves_of(operator: Process) -> list[Move[ProcessFit]]:
    """List the moves that the operator's settings allow."""

    def other_shapes(fit: ProcessFit) -> Iterator[ProcessFit]:
        for path in fit.paths:
            yield from finalists(dynamics.reshaped(fit, path, SHAPES), fit, 4 if path is fit.paths[0] else 2)

    def other_valves(fit: ProcessFit) -> Iterator[ProcessFit]:
        is_free = operator.shape is None and operator.paths is None
        yield from without_valve(fit, lambda trial: improve(trial, moves))
        yield from with_best_valve(fit, lambda trial: improve(trial, DISTURBANCE_MOVES), is_free)

    moves = list(DISTURBANCE_MOVES)
    if operator.paths is None:
        moves += [other_paths, other_shapes] * (operator.shape is None)
        moves += [other_curves] * operator.actuator
    return [*moves, *[other_valves] * operator.actuator]
