"""The structure of a family, as a few of its sources show it when each is searched alone."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from metaici._util.errors import FitError
from metaici._util.progress import SILENT, Progress
from metaici._util.threads import spread
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.estimation.search import Search
from metaici.estimation.selection import Candidate
from metaici.learners.contract import Job
from metaici.operators.contract import Weights
from metaici.operators.state_space import StateSpace

# Steps of one source on which the structure is searched.
PROBE_ROWS = 2000


class Probe(NamedTuple):
    """One source's search, and the model that it chose."""

    search: Search
    best: Candidate

    @property
    def shape(self) -> StateSpace:
        return cast(StateSpace, self.best.fit.form.operator)


def probed(first: Weights, tasks: list[list[Episode]], job: Job, progress: Progress) -> list[Probe]:
    """Of the two sources with most data and, if they disagree, a third. The simplest structure comes first."""
    ranks = job.ranks
    steps = ranks.gather([sum(episode.steps for episode in task) for task in tasks])
    richest = np.argsort(-np.array(steps), kind="stable")[:3]
    samples = ranks.gather(
        [excerpt(task, PROBE_ROWS) for i, task in zip(ranks.share, tasks, strict=True) if i in richest]
    )
    errors: list[FitError] = []

    def probe(i: int) -> Probe | None:
        search = Search.of(cast(StateSpace, first.operator), first.constants, samples[i], job.seed)
        try:
            return Probe(search, search.best(SILENT if i == 1 else progress.part(i / 3, min(1, (i + 2) / 3))))
        except FitError as error:
            errors.append(error)
            return None

    found = [result for result in spread(probe, range(len(samples[:2]))) if result]
    shapes = {replace(p.shape, method=None) for p in found}
    if len(samples) > 2 and (errors or len(shapes) > 1) and (third := probe(2)):
        found.append(third)
    if not found:
        raise errors[0]
    return sorted(found, key=lambda p: (p.shape.order, p.shape.delay))
