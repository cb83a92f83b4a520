"""The learner of `Network`."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from closedloop_envs.checks import check_fields, count, positive
from metaici._util.threads import serial_blas
from metaici.data.episode import Episode
from metaici.learners.contract import Job
from metaici.learners.network.adaptation import condition, errors_of
from metaici.learners.network.forecasts import EpisodeRows, mean_square
from metaici.operators.weights import Weights

# A plant is outside the family if its typical error is this many times the rms error of the sources.
OUTSIDE = 4.0


@dataclass(frozen=True)
class Minibatch:
    """Stochastic descent of the error of `horizon`-step forecasts, with each episode's controller in the loop.

    Meta-training fits the layers and every source's context together. Adaptation fits the context, and then moves the
    last matrix as far as the data ask; it needs no torch.

    updates: how many batches. None takes more for more data: 3,000 for 10,000 steps.
    batch: the rows in each, at first. Later batches are a quarter as many forecasts.
    rate: the largest learning rate.
    """

    updates: int | None = None
    batch: int = 256
    horizon: int = 5
    rate: float = 0.01

    needs: ClassVar[str] = "it is made for the layers of a Network"
    sorts: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_fields(self, count, "batch", "horizon", *["updates"] * (self.updates is not None))
        check_fields(self, positive, "rate")

    def fit(self, first: Weights, task: list[Episode], job: Job) -> Weights:
        """Train a network on the episodes of one plant, and return its weights."""
        return self.meta_fit(first, [task], job)

    def meta_fit(self, first: Weights, tasks: list[list[Episode]], job: Job) -> Weights:
        """Train one network for all the source plants, with a context vector for each, and return it as a prior."""
        from metaici.learners.network.training import Training

        training = Training(first, tasks, job)
        updates = self.updates or int(np.clip(30 * training.steps**0.5, 500, 30_000))
        return training.run(updates, self.batch, self.horizon, self.rate)

    def adapt(self, prior: Weights, task: list[Episode], job: Job) -> Weights:
        """Estimate the context vector of a new plant, and if that helps also the last layer, and return its weights."""
        learned = prior.learned
        with serial_blas(0):
            weights = condition(prior, task)
            # The last matrix can follow any plant over a short record, so the context alone is judged.
            member = replace(weights, params=weights.params | {"head": prior.params["head"]})
            errors, counts = errors_of(member, EpisodeRows.of(task, prior.constants))
        typical = np.median(mean_square(errors, 2 * learned["variance"])[counts.any(axis=-1)]) ** 0.5
        if typical > OUTSIDE:
            job.warnings.append(
                f"This plant is outside the family, or its data are noisier: the nearest member misses it by "
                f"{typical:.0f} times the sources' error. The network's last layer was loosened to fit it, so it may "
                "need more data than usual."
            )
        return weights
