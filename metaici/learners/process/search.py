"""The search for the process model of one plant: the choice of data, and then the fit of each output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from metaici._util.errors import ADVICE, FitError, NotApplicable
from metaici.data.episode import Episode
from metaici.estimation.improve import improve
from metaici.estimation.windows import Table
from metaici.learners.contract import Job
from metaici.learners.process import stretches
from metaici.learners.process.detail import BLOCKS, suitable_size, trusted_fit
from metaici.learners.process.fitting import PlantPrior, ProcessFit, best_of
from metaici.learners.process.loads.shared import records_after
from metaici.learners.process.misfit import misfit
from metaici.learners.process.record import Record
from metaici.learners.process.starts import first_fit, fit_under_prior
from metaici.learners.process.structure import moves_of
from metaici.operators.contract import Arrays
from metaici.operators.process.operator import Process
from metaici.operators.weights import Weights

# The first blocks are as long as leaves this many in all and in a typical episode, but no longer than this.
FEWEST_BLOCKS, FEWEST_IN_EPISODE, LONGEST_BLOCK = 500, 50, 64
# A typical episode needs this many steps, since each has its own first state and load.
FEWEST_STEPS = 30
# Where other forms are tried too, a process model is given up if its `misfit` exceeds this.
HOPELESS = 0.7


class Found(NamedTuple):
    """The fit of each output, the stretches that it used, and the shutdowns that it left out."""

    fits: list[ProcessFit]
    used: list[stretches.Stretch]
    shutdowns: list[stretches.Stretch]


def is_long_enough(task: list[Episode]) -> bool:
    """Return whether the episodes are long enough for a process model, and every output has enough measured rows."""
    measured = sum(np.sum(~np.isnan(episode.y), axis=0) for episode in task)
    return bool(np.median([episode.steps for episode in task]) >= FEWEST_STEPS and np.min(measured) >= FEWEST_STEPS)


def search(first: Weights, task: list[Episode], job: Job, priors: Sequence[PlantPrior] = ()) -> Found:
    """Return the best fit of each output of one plant. `first` gives the operator's settings and its scales.

    priors: that of a family, for each output.
    """
    if not (priors or (task[0].nu and is_long_enough(task))):
        raise FitError(f"A Process needs an input, and episodes of {FEWEST_STEPS} steps or more. Try StateSpace.")
    operator, shutdowns = cast(Process, first.operator), stretches.shutdowns(task)

    def begin(record: Record) -> ProcessFit:
        return fit_under_prior(record, operator, priors[record.output]) if priors else first_fit(record, operator)

    starts, used = _first_fits(begin, first.constants, task, shutdowns)
    fits: dict[int, ProcessFit] = {}
    # The output that responds soonest shows a shared load first, so it lends that clue to the slower ones.
    for start in sorted(starts, key=lambda fit: fit.paths[0].response_time):
        job.progress.report(0.8 * len(fits) / len(starts))
        if fits:
            start = best_of(map(begin, records_after(start.record, list(fits.values()))))
        fit = fits[start.record.output] = trusted_fit(start, operator)
        if fit.cost == np.inf:
            raise FitError(f"No process model could be fitted to y[:, {start.record.output}]. {ADVICE}")
        if job.has_rivals and misfit(fit) > HOPELESS:
            raise NotApplicable("Lags and dead times leave much of these data unexplained.")
    return Found(_with_shared_valves([fits[output] for output in sorted(fits)], operator), used, shutdowns)


def _with_shared_valves(fits: list[ProcessFit], operator: Process) -> list[ProcessFit]:
    """Return the fits with each valve that one of them found on all the paths from its input, wherever that helps."""
    valved = {fit.record.main: fit.paths[0] for fit in fits if fit.paths[0].valve is not None}

    def with_valves(fit: ProcessFit) -> Iterator[ProcessFit]:
        for path in fit.plant_paths:
            if path.valve is None and (known := valved.get(path.input)):
                yield fit.exchanged(path, replace(path, valve=known.valve, first_gap=known.first_gap)).refined()

    shared = [improve(fit, [with_valves]) for fit in fits]
    return [new if new is old else improve(new, moves_of(operator)) for old, new in zip(fits, shared, strict=True)]


def _first_fits(
    begin: Callable[[Record], ProcessFit], units: Arrays, task: list[Episode], shutdowns: list[stretches.Stretch]
) -> tuple[list[ProcessFit], list[stretches.Stretch]]:
    """Return a first fit of each output, in the longest blocks that suit it, and the stretches that they use.

    A faster plant needs shorter blocks, and its fit then needs fewer rows.
    """
    steps = [episode.steps for episode in task]
    longest = min(sum(steps) // FEWEST_BLOCKS, int(np.median(steps)) // FEWEST_IN_EPISODE, LONGEST_BLOCK)
    sizes, fits, used = [max(1, longest)] * task[0].ny, list[ProcessFit](), list[stretches.Stretch]()
    while sizes != [fit.record.size for fit in fits]:
        if used != (used := stretches.informative(task, BLOCKS * min(sizes), shutdowns)):
            table, fits = Table.of(stretches.cut(task, used)), []
        done = {(fit.record.output, fit.record.size): fit for fit in fits}
        records = (Record(table, units, output, size) for output, size in enumerate(sizes))
        fits = [done.get((record.output, record.size)) or begin(record) for record in records]
        sizes = [suitable_size(fit) for fit in fits]
    return fits, used
