"""The search for the process model of one plant: the choice of data, and then the fit of each output."""

from typing import NamedTuple, cast

import numpy as np

from metaici._util.errors import ADVICE, FitError, NotApplicable
from metaici.data.episode import Episode
from metaici.estimation.improve import improve
from metaici.estimation.windows import Table
from metaici.learners.contract import Job
from metaici.learners.process import stretches
from metaici.learners.process.fitting import ProcessFit
from metaici.learners.process.loads.shared import unexplained_part, with_further_inputs
from metaici.learners.process.misfit import misfit
from metaici.learners.process.record import Record
from metaici.learners.process.structure import BLOCKS, a_path_from_a_load, best_fit, first_fit, moves_of, suitable_size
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


def search(first: Weights, task: list[Episode], job: Job) -> Found:
    """Return the best fit of each output of one plant. `first` gives the operator's settings and its scales."""
    if not (task[0].nu and is_long_enough(task)):
        raise FitError(f"A Process needs an input, and episodes of {FEWEST_STEPS} steps or more. Try StateSpace.")
    operator, shutdowns, outputs = cast(Process, first.operator), stretches.shutdowns(task), task[0].ny
    steps = [episode.steps for episode in task]
    size = max(1, min(sum(steps) // FEWEST_BLOCKS, int(np.median(steps)) // FEWEST_IN_EPISODE, LONGEST_BLOCK))
    while True:  # A faster plant needs shorter blocks, and its fit then needs fewer rows.
        table = Table.of(stretches.cut(task, used := stretches.informative(task, BLOCKS * size, shutdowns)))
        starts = [first_fit(Record.of(table, first.constants, output, size), operator) for output in range(outputs)]
        if size == (size := min(map(suitable_size, starts))):
            break
    fits = []
    for output, start in enumerate(starts):
        job.progress.report(0.8 * output / outputs)
        fit = best_fit(start, moves_of(operator))
        if fit.cost == np.inf:
            raise FitError(f"No process model could be fitted to y[:, {output}]. {ADVICE}")
        if job.has_rivals and misfit(fit) > HOPELESS:
            raise NotApplicable("Lags and dead times leave much of these data unexplained.")
        fits.append(fit)
    return Found(with_loads_in_common(fits, operator), used, shutdowns)


def with_loads_in_common(fits: list[ProcessFit], operator: Process) -> list[ProcessFit]:
    """Return each output's fit after a further search, if the other outputs show part of its load in advance."""
    if len(fits) == 1:
        return fits
    left = [unexplained_part(fit) for fit in fits]
    wider = [with_further_inputs(fit, left[:i] + left[i + 1 :]) for i, fit in enumerate(fits)]
    helped = [improve(fit, [a_path_from_a_load]) for fit in wider]
    return [
        old if new is old else improve(new, moves_of(operator)).refined()
        for old, new in zip(wider, helped, strict=True)
    ]
