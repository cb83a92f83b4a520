"""Model-agnostic meta-learning (Finn et al., 2017), with the settings of Meta-ICI as defaults."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from closedloop_envs.checks import count, positive
from metaici.data.episode import Episode
from metaici.errors import FitError
from metaici.learning.contract import Job
from metaici.operators.contract import Arrays, Weights, tensors
from metaici.progress import Progress


@dataclass(frozen=True)
class MAML:
    """min over theta of the mean over tasks of L_query(theta - inner_rate grad L_support(theta)).

    L is the mean squared simulation error, and the outer gradient is exact: it includes the second order.

    inner_rate, inner_steps: the gradient descent on each source's `support` episodes.
    meta_rate, epochs, task_batch: Adam on the loss of other `query` episodes. An epoch visits every task once.
    adapt_rate, adapt_steps: the gradient descent on a target's episodes.
    fit_batch: the episodes in each Adam step of `fit`, which also uses `meta_rate` and `epochs`.
    clip: the largest norm of an outer gradient.
    """

    inner_rate: float = 0.1
    inner_steps: int = 1
    meta_rate: float = 1e-3
    epochs: int = 100
    task_batch: int = 8
    support: int = 5
    query: int = 10
    adapt_rate: float = 0.03
    adapt_steps: int = 10
    fit_batch: int = 25
    clip: float = 1.0

    def __post_init__(self) -> None:
        for name in ("inner_rate", "meta_rate", "adapt_rate", "clip"):
            object.__setattr__(self, name, positive(name, getattr(self, name)))
        for name in ("inner_steps", "epochs", "adapt_steps", "task_batch", "support", "query", "fit_batch"):
            least = 0 if name.endswith(("steps", "epochs")) else 1
            object.__setattr__(self, name, count(name, getattr(self, name), least))

    def fit(self, first: Weights, task: list[Episode], job: Job) -> Weights:
        from metaici.learning.losses import SimulationLoss

        loss = SimulationLoss.of(first, task)

        def objective(params: Arrays, batch: np.ndarray, rng: np.random.Generator) -> Any:
            return loss(_per_task(params, 1), [[task[i] for i in batch]])[0]

        return self._adam(first, objective, len(task), self.fit_batch, job.seed, job.progress)

    def meta_fit(self, first: Weights, tasks: list[list[Episode]], job: Job) -> Weights:
        from metaici.learning.losses import SimulationLoss

        if min(map(len, tasks)) < 2:
            raise ValueError(
                "MAML adapts on some episodes of a task and scores on others, so each task needs two or more. "
                "Slice a long episode in two, or use Context."
            )
        loss = SimulationLoss.of(first, [episode for task in tasks for episode in task])

        def objective(params: Arrays, batch: np.ndarray, rng: np.random.Generator) -> Any:
            support, query = zip(*(self._split(tasks[i], rng) for i in batch), strict=True)
            return self.meta_loss(loss, params, list(support), list(query))

        return self._adam(first, objective, len(tasks), self.task_batch, job.seed, job.progress)

    def meta_loss(self, loss: Any, params: Arrays, support: list[list[Episode]], query: list[list[Episode]]) -> Any:
        """The mean query loss after the inner steps, differentiable in `params`."""
        adapted = _per_task(params, len(support))
        for _ in range(self.inner_steps):
            adapted = _descend(loss, adapted, support, self.inner_rate, "inner_rate", keep_graph=True)
        return loss(adapted, query).mean()

    def adapt(self, prior: Weights, task: list[Episode], job: Job) -> Weights:
        from metaici.learning.losses import SimulationLoss

        loss, params = SimulationLoss.of(prior, task), _per_task(tensors(prior.params), 1)
        for step in range(self.adapt_steps):
            job.progress.report(step / self.adapt_steps)
            params = {name: p.detach().requires_grad_() for name, p in params.items()}
            params = _descend(loss, params, [task], self.adapt_rate, "adapt_rate", keep_graph=False)
        return replace(prior, params={name: p[0].detach().numpy() for name, p in params.items()})

    def _split(self, task: list[Episode], rng: np.random.Generator) -> tuple[list[Episode], list[Episode]]:
        """Disjoint support and query episodes. A small task is shared out in the same proportion."""
        drawn = [task[i] for i in rng.permutation(len(task))[: self.support + self.query]]
        size = max(1, len(drawn) * self.support // (self.support + self.query))
        return drawn[:size], drawn[size:]

    def _adam(
        self, first: Weights, objective: Callable[..., Any], items: int, size: int, seed: int, progress: Progress
    ) -> Weights:
        import torch

        rng = np.random.default_rng(seed)
        params = {name: p.requires_grad_() for name, p in tensors(first.params).items()}
        optimiser = torch.optim.Adam(params.values(), lr=self.meta_rate)
        for epoch in range(self.epochs):
            order = rng.permutation(items)
            for start in range(0, items, size):
                optimiser.zero_grad()
                with torch.enable_grad():
                    value = objective(params, order[start : start + size], rng)
                    value.backward()
                if not torch.nn.utils.clip_grad_norm_(params.values(), self.clip).isfinite():
                    raise FitError(f"The loss became non-finite in epoch {epoch}. Lower meta_rate or inner_rate.")
                optimiser.step()
                progress.report((epoch + start / items) / self.epochs, f"loss {value.item():.3g}")
        return replace(first, params={name: p.detach().numpy() for name, p in params.items()})


def _per_task(params: Arrays, tasks: int) -> Arrays:
    return {name: p.expand(tasks, *p.shape) for name, p in params.items()}


def _descend(
    loss: Any, params: Arrays, tasks: list[list[Episode]], rate: float, setting: str, keep_graph: bool
) -> Arrays:
    """One gradient step of each task's own parameters."""
    import torch

    with torch.enable_grad():
        value = loss(params, tasks).sum()
        gradients = torch.autograd.grad(value, list(params.values()), create_graph=keep_graph, materialize_grads=True)
        stepped = {name: p - rate * g for (name, p), g in zip(params.items(), gradients, strict=True)}
    if not all(p.isfinite().all() for p in stepped.values()):
        raise FitError(f"A gradient step gave non-finite weights. Lower {setting}, which is {rate:g}.")
    return stepped
