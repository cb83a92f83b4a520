"""The learner of a `Process`."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np

from metaici.data.episode import Episode
from metaici.learners.contract import Job, guarded_numerics
from metaici.learners.process import findings
from metaici.learners.process.family import family_prior, member
from metaici.learners.process.misfit import is_explained, needs_no_rival
from metaici.learners.process.search import Found, is_long_enough, search
from metaici.learners.process.weights import with_rivals
from metaici.operators.process.operator import Process
from metaici.operators.weights import Weights

OUTSIDE = "This plant is outside the family: no member of the family explains its data."


@dataclass(frozen=True)
class BoxJenkins:
    """Fits a `Process` beside a separate model of its disturbances, by maximum likelihood. It needs no controller.

    The disturbances are loads that drift, step at unknown times or swing, a coloured sensor, and events that no plant
    explains. A search adds and removes these parts, and changes each path's shape and actuator, by one criterion.
    Shapes that the data cannot refute stay as rivals, which the model's intervals and draws cover.

    A family's prior is a Gaussian over the gains, lags and dead times. Each plant has disturbances of its own.
    """

    needs: ClassVar[str] = "it fits transfer functions only"

    def fit(self, first: Weights, task: list[Episode], job: Job) -> Weights:
        """Return the weights of one plant, with their posterior and their rivals."""
        with guarded_numerics():
            operator = cast(Process, first.operator)
            return _finished(first, search(first, task, job), operator.shape is None and operator.paths is None)

    def meta_fit(self, first: Weights, tasks: list[list[Episode]], job: Job) -> Weights:
        """Return the prior of a family: the structure that suits its sources best, and a Gaussian over its numbers."""
        with guarded_numerics():
            return family_prior(first, tasks, job)

    def adapt(self, prior: Weights, task: list[Episode], job: Job) -> Weights:
        """Return the weights of one more plant of the family."""
        first = replace(prior, params={}, learned={})
        with guarded_numerics():
            found, is_outside = member(prior, task, job)
            is_doubtful = is_outside or (prior.learned["explained"] and not all(map(is_explained, found.fits)))
            if is_doubtful and is_long_enough(task):
                free = replace(first, operator=replace(cast(Process, prior.operator), paths=None))
                alone = search(free, task, job)
                if is_outside or all(map(is_explained, alone.fits)):
                    job.warnings.append(f"{OUTSIDE} It was fitted alone, so it may need more data than usual.")
                    return _finished(free, alone, seeks_rivals=True)
            if is_outside:
                job.warnings.append(f"{OUTSIDE} Record for longer, so that it can be fitted alone.")
            return _finished(first, found, seeks_rivals=False)


def _finished(first: Weights, found: Found, seeks_rivals: bool) -> Weights:
    """Return the weights of these fits, with what they found in the log and whether they explain it."""
    weights = with_rivals(first, found.fits, seeks_rivals)
    learned: Any = {"findings": findings.as_array(*found), "explained": np.array(all(map(needs_no_rival, found.fits)))}
    return replace(weights, learned=weights.learned | learned)
