"""Where the search for a process model starts, and the list of its moves."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from metaici.estimation.improve import Move, improve
from metaici.learners.process import dynamics
from metaici.learners.process.fitting import PlantPrior, ProcessFit, best_of
from metaici.learners.process.loads.colour import with_colour
from metaici.learners.process.loads.drift import Drift, calmed, with_drift, with_other_memory
from metaici.learners.process.loads.events import with_event
from metaici.learners.process.loads.start import Start, with_other_start
from metaici.learners.process.loads.steps import with_moved_steps, with_steps
from metaici.learners.process.loads.waves import with_wave
from metaici.learners.process.misfit import is_explained
from metaici.learners.process.parts import LOAD, OFFSET
from metaici.learners.process.paths import Path
from metaici.learners.process.record import Record
from metaici.learners.process.valves import with_other_valve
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

# A long log is cut down to about this many blocks.
BLOCKS = 5000
# A record needs this many blocks to be fitted without a prior.
FEWEST_ALONE = 30
# The plant's response time spans at least this many blocks.
BLOCKS_TO_RESPOND = 4
# The loads may add this much to the log of an innovation's deviation. Loads that move more within a block make the
# controller move too, and the blocks would then mix up cause and effect.
MOST_INFLATION = 0.2
# Few real plants follow a few lags any better than to this share of y's range.
TOLERANCE = 0.01
# A fit is refuted if its cost exceeds that of another by the price of this many parameters.
REFUTED = 1.5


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


def a_wave(fit: ProcessFit) -> list[ProcessFit]:
    """Return the fit with one more periodic load, if its errors suggest one."""
    return finalists(with_wave(fit), fit)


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
        return with_other_valve(fit, lambda trial: improve(trial, DISTURBANCE_MOVES), is_free)

    if operator.paths is not None:
        return [*DISTURBANCE_MOVES, *[other_valves] * operator.actuator]
    plant = [other_paths, other_shapes] if operator.shape is None else []
    return [*DISTURBANCE_MOVES, *plant, *[other_curves, other_valves] * operator.actuator]


def first_fit(record: Record, operator: Process) -> ProcessFit:
    """Return the best paths from a grid of first-order lags and dead times, under a few guesses of the disturbances.

    One guess is a drifting load on a moving plant. The other is almost no load, on a plant that starts from rest.
    """
    drifting, calm = [], []
    for time in np.geomspace(record.duration / 10, 2 * record.size, 4):
        grid = dynamics.lag_grid(record, record.main, [time])
        drifts = [Drift(LOAD, 4 * np.log(min(speed * record.size / time, 1))) for speed in (1, 5)]
        drifting += [_on_grid(ProcessFit(record, (grid[0],), (Start(False), drift)), grid) for drift in drifts]
        parts = Start(True), Drift(OFFSET, -3.0)
        calm += [_on_grid(ProcessFit(record, (grid[0],), parts, was_off), grid) for was_off in (False, True)]
    # A periodic load comes before the shapes, or a swinging plant would take its place for good.
    fit = improve(best_of(start.refined(6) for start in sorted(drifting, key=lambda fit: fit.score)[:2]), [a_wave])
    fits = [fit, best_of(calm).refined(6)]
    if operator.shape is not None or operator.paths is not None:
        return best_of(in_given_form(fit, operator) for fit in fits)
    return best_of(
        [*fits, *finalists((trial for fit in fits for trial in dynamics.reshaped(fit, fit.paths[0], SHAPES)), fit, 8)]
    )


def _on_grid(fit: ProcessFit, grid: list[Path]) -> ProcessFit:
    """Return the fit with the best main path of the grid, and the best first-order path from each other input."""
    fit = dynamics.best_path(fit, fit.paths[0], grid)
    for channel in (channel for channel in range(len(fit.record.inputs)) if channel != fit.record.main):
        fit = dynamics.with_path(fit, channel)
    return fit if len(fit.paths) == 1 else dynamics.best_path(fit, fit.paths[0], grid)


def in_given_form(fit: ProcessFit, operator: Process) -> ProcessFit:
    """Return the fit with the shapes, and any paths and curves, that the operator prescribes."""
    forms = {form.input: form for form in operator.paths or () if form.output == fit.record.output}
    for channel in range(fit.record.table.u.shape[1]):
        if operator.paths is not None and channel not in forms:
            fit = fit.with_parts(part for part in fit.parts if not (isinstance(part, Path) and part.input == channel))
            continue
        if channel not in [path.input for path in fit.paths]:
            fit = dynamics.with_path(fit, channel)
        old = next(path for path in fit.paths if path.input == channel)
        shape, degree = (forms[channel].shape, forms[channel].degree) if forms else (str(operator.shape), 1)
        if (old.shape, old.degree) != (shape, degree):
            fit = dynamics.best_path(fit, old, dynamics.starts_in(shape, replace(old, degree=degree), fit.record))
            fit = fit.refined()
    return fit.refined()


def fit_under_prior(record: Record, operator: Process, prior: PlantPrior) -> ProcessFit:
    """Return a first fit under a family's prior, from the family's mean or else from the record alone."""
    forms = [form for form in operator.paths or () if form.output == record.output]
    values, paths = iter(prior.mean[sum(form.degree for form in forms) :].tolist()), []
    for form in forms:
        delay, numbers = next(values), {name: next(values) for name in SHAPES[form.shape].parameters}
        paths.append(Path(form.input, form.shape, max(delay, record.least_delay), degree=form.degree).at(**numbers))
    drift = Drift(LOAD, 4 * np.log(min(0.3 * record.size / paths[0].response_time, 1)))
    starts = [ProcessFit(record, tuple(paths), (Start(False), drift), prior=prior)]
    starts += [replace(first_fit(record, operator), prior=prior)] if record.count >= FEWEST_ALONE else []
    return best_of(start.refined() for start in starts)


def suitable_size(fit: ProcessFit) -> int:
    """Return the length of block that this plant needs: the present one, unless that is clearly too long."""
    size = fit.record.size
    wanted = fit.paths[0].response_time / BLOCKS_TO_RESPOND
    # No dead time can be shorter than a block. That only matters if it is a fair part of the response time.
    wanted = min(wanted, *(max(path.delay / 2 + 0.5, path.response_time / 15) for path in fit.plant_paths))
    return max(1, int(wanted), size // 4) if wanted < size / 1.4 else size


def best_fit(fit: ProcessFit, moves: list[Move[ProcessFit]]) -> ProcessFit:
    """Return the fit on which these moves cannot improve, in blocks that are short enough for its plant and loads."""
    while True:
        fit = improve(fit, moves)
        record = fit.record
        wanted = round(record.size * MOST_INFLATION / max(np.log(fit.filter.inflation), MOST_INFLATION))
        wanted = max(1, min(wanted, suitable_size(fit)), record.size // 3, len(record.table.y) // BLOCKS)
        if wanted >= record.size / 1.4:
            return fit.refined()
        fit = in_blocks(fit, replace(record, size=wanted)).refined()


def trusted_fit(start: ProcessFit, operator: Process) -> ProcessFit:
    """Return the best fit of all the record's detail, unless the record's large moves refute it.

    The finest detail of a real log holds effects that no model here states, such as crosstalk and a logger's jitter.
    To fit those, a search may give the plant a dead time that is far too short, and leave the large moves to a drifting
    load. So the plant is checked on the same record with a tolerance. Feedback biases that criterion where the loads
    are large, so it is only asked if the fit fails its own tests, and has no prior to hold it in place.
    """
    fine = best_fit(start, moves_of(operator))
    if fine.prior is not None or is_explained(fine):
        return fine
    record, margin = replace(fine.record, tolerance=TOLERANCE), REFUTED * fine.price
    held = best_of(replace(fit, record=record, has_fixed_paths=True) for fit in (fine, calmed(fine))).refined()
    starts = replace(held, has_fixed_paths=False).refined(), first_fit(record, operator)
    rough = improve(best_of(starts), moves_of(operator)).refined()
    again = replace(rough, paths=fine.paths, was_off=fine.was_off, has_fixed_paths=True).refined(rival=rough.score)
    return fine if min(held.cost, again.cost) < rough.cost + margin else rough


def in_blocks(fit: ProcessFit, record: Record) -> ProcessFit:
    """Return the same fit on a record of the same rows in other blocks."""
    parts = tuple(part.in_blocks(record.size / fit.record.size) for part in fit.disturbances)
    return replace(fit, record=record, disturbances=parts)
