"""Model-agnostic meta-learning (Finn et al., 2017), the learner of Meta-ICI."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from closedloop_envs.checks import check_fields, choice, count, flag, positive
from metaici.data.episode import Episode
from metaici.learners.contract import Job
from metaici.learners.gradient.adam import Adam, final_weights, generator
from metaici.operators.weights import Weights

if TYPE_CHECKING:
    from metaici.learners.gradient.losses import SimulationLoss


@dataclass(frozen=True)
class MAML:
    """Model-agnostic meta-learning, the learner of Meta-ICI. It finds weights that a few gradient steps adapt well.

        min over theta:  mean over tasks of L_query(theta - inner_rate grad L_support(theta))

    Use it as `meta_fit(sources, operator=REN(), learner=MAML())`.

    L is the squared simulation error, and the outer gradient is exact: it includes the second order.
    The defaults are those of Meta-ICI, but for `over_time`.

    inner_rate, inner_steps: the gradient descent on each source's `support` episodes. With no steps, one model
        is trained on all the sources.
    first_order: whether to drop the second order, and treat the inner gradients as constants.
    meta_rate, epochs, task_batch: Adam on the loss of other `query` episodes. An epoch visits every task once.
    adapt_rate, adapt_steps: the gradient descent on a target's episodes.
    fit_batch: the episodes in each Adam step of `fit`, which also uses `meta_rate` and `epochs`.
    over_time: whether L is the "mean" or the "sum" over an episode's samples. The paper prints the sum, at
        which its own rates diverge.
    clip: the largest norm of an outer gradient, or None.
    """

    inner_rate: float = 0.1
    inner_steps: int = 1
    first_order: bool = False
    meta_rate: float = 1e-3
    epochs: int = 100
    task_batch: int = 8
    support: int = 5
    query: int = 10
    adapt_rate: float = 0.03
    adapt_steps: int = 10
    fit_batch: int = 25
    over_time: Literal["mean", "sum"] = "mean"
    clip: float | None = None

    needs: ClassVar[str] = "its plain gradient steps need weights of like size, which that operator does not have"

    def __post_init__(self) -> None:
        check_fields(self, positive, "inner_rate", "meta_rate", "adapt_rate", *["clip"] * (self.clip is not None))
        check_fields(self, count, "task_batch", "support", "query", "fit_batch")
        check_fields(self, count, "inner_steps", "epochs", "adapt_steps", least=0)
        check_fields(self, flag, "first_order")
        choice("over_time", self.over_time, "mean", "sum")

    def fit(self, first: Weights, task: list[Episode], job: Job) -> Weights:
        """Fit one plant by Adam on the simulation error of batches of its episodes."""
        loss, epoch = _loss(first, [task], job), -(-len(task) // self.fit_batch)

        def gradient(theta: np.ndarray, update: int) -> tuple[float, np.ndarray]:
            batch = [task[i] for i in _batch(len(task), self.fit_batch, update, job)]
            objective = loss.episodes([batch], self.over_time == "sum")
            return loss.gradient(lambda theta: objective(theta[None])[0], theta)

        adam = Adam(self.meta_rate, self.epochs * epoch, self.clip, f"Lower meta_rate, which is {self.meta_rate:g}.")
        return first.at(adam.run(first.theta, gradient, job)[0])

    def meta_fit(self, first: Weights, tasks: list[list[Episode]], job: Job) -> Weights:
        """Learn the weights from which adaptation starts, by Adam on `meta_loss`."""
        if min(job.ranks.gather(list(map(len, tasks)))) < 2:
            raise ValueError(
                "MAML adapts on some episodes of a task and scores on others, so each task needs two or more. "
                "Slice a long episode in two, or use Context."
            )
        loss, own = _loss(first, tasks, job), dict(zip(job.ranks.share, tasks, strict=True))

        def gradient(theta: np.ndarray, update: int) -> tuple[float, np.ndarray]:
            batch = _batch(job.ranks.tasks, self.task_batch, update, job)
            if not (splits := [self._split(own[i], generator(job, update, i)) for i in batch if i in own]):
                return 0.0, np.zeros(len(theta))
            support, query = map(list, zip(*splits, strict=True))
            return loss.gradient(lambda theta: self.meta_loss(loss, theta, support, query) / len(batch), theta)

        advice = f"Lower inner_rate, which is {self.inner_rate:g}, or meta_rate, which is {self.meta_rate:g}."
        adam = Adam(self.meta_rate, self.epochs * -(-job.ranks.tasks // self.task_batch), self.clip, advice)
        return first.at(adam.run(first.theta, gradient, job)[0])

    def adapt(self, prior: Weights, task: list[Episode], job: Job) -> Weights:
        """Fit a new plant by `adapt_steps` gradient steps of size `adapt_rate`, from the prior's weights."""
        advice = f"Lower adapt_rate, which is {self.adapt_rate:g}."
        return prior.at(final_weights(self.path(prior, task, job), job, advice))

    def path(self, prior: Weights, task: list[Episode], job: Job) -> Iterator[tuple[np.ndarray, float]]:
        """Yield the (1, P) weights and their loss after 0 to `adapt_steps` steps of adaptation."""
        loss = _loss(prior, [task], job)
        objective = loss.episodes([task], self.over_time == "sum")
        for step, point in enumerate(loss.descent(objective, prior.theta[None], self.adapt_rate, self.adapt_steps)):
            job.progress.report(step / (self.adapt_steps + 1))
            yield point

    def meta_loss(
        self, loss: "SimulationLoss", theta: Any, support: list[list[Episode]], query: list[list[Episode]]
    ) -> Any:
        """Return the query loss after the inner steps, summed over the tasks and differentiable in the tensor theta."""
        from metaici.learners.gradient.losses import inner_loop

        inner, outer = (loss.episodes(tasks, self.over_time == "sum") for tasks in (support, query))
        thetas = theta.expand(len(support), -1)
        return outer(inner_loop(inner, thetas, self.inner_rate, self.inner_steps, self.first_order)).sum()

    def _split(self, task: list[Episode], rng: np.random.Generator) -> tuple[list[Episode], list[Episode]]:
        """Draw disjoint support and query episodes from a task. A small task is divided in the same proportion."""
        drawn = [task[i] for i in rng.permutation(len(task))[: self.support + self.query]]
        size = max(1, len(drawn) * self.support // (self.support + self.query))
        return drawn[:size], drawn[size:]


def _batch(items: int, size: int, update: int, job: Job) -> list[int]:
    """Return the indices of the batch for one update. Each epoch visits all the items in a new random order."""
    epoch, index = divmod(update, -(-items // size))
    return generator(job, epoch).permutation(items)[index * size : (index + 1) * size].tolist()


def _loss(form: Weights, tasks: list[list[Episode]], job: Job) -> "SimulationLoss":
    from metaici.learners.gradient.losses import SimulationLoss

    return SimulationLoss.of(form, tasks, job)
