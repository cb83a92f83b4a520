"""The simulation error as a differentiable loss, and the gradient descent that adapts weights to it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
import torch

from metaici._util.differences import variation
from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.estimation.windows import LONGEST_WINDOW, Table
from metaici.learners.contract import Job
from metaici.learners.gradient.segments import Segments
from metaici.learners.registry import is_built_in
from metaici.operators.contract import Arrays, Operator
from metaici.operators.weights import Weights
from metaici.systems.loops import unroll

Objective: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
"""From each task's own parameters, (tasks, P), to the (tasks,) losses."""


@runtime_checkable
class OwnRollout(Protocol):
    """A built-in loop operator with a faster way to train on the CPU."""

    def rollout(
        self, params: Arrays, constants: Arrays, y0: torch.Tensor, r: torch.Tensor, penalised: bool
    ) -> tuple[torch.Tensor, Any]:
        """Return the (tasks, N, T + 1, ny) simulated outputs and, if `penalised`, each task's penalty at y0.

        Every parameter has a leading axis over the tasks. y0, r and y are in the operator's scaled units.
        """
        ...


@dataclass(frozen=True, eq=False)
class SimulationLoss:
    """The loss |(y - simulated y) / y_scale|^2 of a simulation from `init(y[0])`, plus the operator's penalty.

    A loop is driven by r. A plant runs in the episode's own closed loop. With `compiled`, the operator's `rollout`
    runs on signals that were scaled beforehand, so float32 loses nothing to their offsets.
    """

    form: Weights
    y_scale: np.ndarray
    device: str = "cpu"
    compiled: bool = False
    dtype: torch.dtype = torch.float64

    @classmethod
    def of(cls, form: Weights, tasks: list[list[Episode]], job: Job, *, wide: bool = False) -> "SimulationLoss":
        """Return the fastest loss for this job, in the operator's own `y_scale` or else in that of every rank's tasks.

        A built-in operator's CPU kernels beat a GPU on long rollouts, whose steps are many and small. So they give
        way to the job's device only if the work is `wide`: a few steps of many rollouts.
        """
        scale = form.constants.get("y_scale")
        if scale is None:
            scale = variation(
                np.concatenate(job.ranks.gather([stack(excerpt(task, 2000), "y_filled") for task in tasks]))
            )
        has_kernels = is_built_in("operator", form.operator) and isinstance(form.operator, OwnRollout)
        if has_kernels and (job.device == "cpu" or not wide):
            return cls(form, scale, compiled=True, dtype=torch.float32)
        return cls(form, scale, job.device)

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        """Return a copy of the array on the loss's device, in its working precision."""
        return torch.tensor(array, dtype=self.dtype, device=self.device)

    def episodes(self, tasks: list[list[Episode]], summed: bool) -> Objective:
        """Return the loss of each task's episodes: the mean over samples, or if `summed` the sum over time."""
        if self.form.operator.kind == "plant":
            tables = [Table.of(task) for task in tasks]
            return lambda thetas: torch.stack([self._plant(*pair, summed) for pair in zip(thetas, tables, strict=True)])
        batch = Segments.whole(tasks)
        error = self.segments(batch, summed)
        if type(self.form.operator).penalty is Operator.penalty:
            return error
        outputs = [y[real] for y, real in zip(batch.y, batch.real, strict=True)]
        return lambda thetas: error(thetas) + torch.stack(list(map(self.penalty, thetas, outputs)))

    def segments(self, batch: Segments, summed: bool = True, penalised: bool = False) -> Objective:
        """Return a loop operator's loss on a batch of segments, with the penalty at their first outputs
        if `penalised`.
        """
        y, r = self._signal(batch.y, "y"), self._signal(batch.r, "v")
        terms = (batch.real[..., :1] if summed else batch.real).sum(axis=(1, 2), keepdims=True)
        weight = self.tensor((batch.real / terms)[..., None] / (1.0 if self.compiled else self.y_scale**2))
        operator: Any = self.form.operator

        def one_task(params: Arrays, y0: torch.Tensor, r: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            system = operator.build(params, self._constants)
            states = [system.init(y0)]
            for k in range(r.shape[1]):
                states.append(system.step(states[k], r[:, k]))
            penalty = operator.penalty(params, self._constants, y0) if penalised else 0.0
            return system.output(torch.stack(states, dim=1)), y0.new_zeros(()) + penalty

        def objective(thetas: torch.Tensor) -> torch.Tensor:
            params = self._params(thetas)
            if self.compiled:
                simulated, penalty = operator.rollout(params, self._constants, y[:, :, 0], r, penalised)
            else:
                simulated, penalty = torch.vmap(one_task)(params, y[:, :, 0], r)
            return ((simulated - y).square() * weight).sum(dim=(1, 2, 3)) + penalty

        return objective

    def penalty(self, theta: torch.Tensor, y: np.ndarray) -> torch.Tensor:
        """Return the operator's penalty for one parameter vector, at the (..., ny) outputs y."""
        value = self.form.operator.penalty(self._params(theta), self._constants, self._signal(y, "y"))
        return theta.new_zeros(()) + value

    def gradient(self, function: Callable[[torch.Tensor], torch.Tensor], at: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the value and the gradient of a scalar function at `at`, or NaN if the weights have overflowed."""
        theta = self.tensor(at).requires_grad_()
        try:
            with torch.enable_grad():
                value = function(theta)
            return value.item(), torch.autograd.grad(value, theta)[0].cpu().double().numpy()
        except torch.linalg.LinAlgError:
            return np.nan, np.full(at.shape, np.nan)

    def descent(
        self, objective: Objective, start: np.ndarray, rate: np.ndarray | float, steps: int
    ) -> Iterator[tuple[np.ndarray, float]]:
        """Run gradient descent from the (tasks, P) weights `start`, and yield the weights and total
        loss at each step.
        """
        for _ in range(steps + 1):
            value, gradient = self.gradient(lambda thetas: objective(thetas).sum(), start)
            yield start, value
            with np.errstate(all="ignore"):
                start = start - rate * gradient

    @cached_property
    def _constants(self) -> Arrays:
        constants = self.form.constants
        if self.compiled:
            return {name: self.tensor(np.full(c.shape, name.endswith("scale"))) for name, c in constants.items()}
        return {
            name: self.tensor(c) if c.dtype.kind == "f" else torch.tensor(c, device=self.device)
            for name, c in constants.items()
        }

    def _signal(self, values: np.ndarray, symbol: str) -> torch.Tensor:
        units = self.form.constants
        return self.tensor((values - units[f"{symbol}_offset"]) / units[f"{symbol}_scale"] if self.compiled else values)

    def _params(self, theta: torch.Tensor) -> Arrays:
        """Split flat weights into the named parameters along the last axis. One split is cheap to differentiate."""
        named = sorted(self.form.params.items())
        parts = theta.split([p.size for _, p in named], dim=-1)
        return {name: part.reshape((*theta.shape[:-1], *p.shape)) for (name, p), part in zip(named, parts, strict=True)}

    def _plant(self, theta: torch.Tensor, table: Table, summed: bool) -> torch.Tensor:
        system, errors = self.form.operator.build(self._params(theta), self._constants), []
        for batch in table.cut(LONGEST_WINDOW):
            y = self.tensor(table.y[batch.rows])
            simulated = unroll(system, system.init(y[:, 0]), batch.drive).y
            errors.append(
                ((simulated - y) / self.tensor(self.y_scale))[
                    self.tensor(batch.scored[..., : y.shape[-1]].min(axis=-1)) > 0
                ]
            )
        squares = torch.cat(errors).square()
        return squares.sum() / len(table.episodes if summed else squares) + self.penalty(theta, table.y)


def inner_loop(
    support: Objective, thetas: torch.Tensor, rate: torch.Tensor | float, steps: int, first_order: bool
) -> torch.Tensor:
    """Take `steps` gradient steps on the support loss, and return weights that are differentiable in theta and rate.

    With `first_order` the gradients count as constants.
    """
    for _ in range(steps):
        thetas = thetas - rate * torch.autograd.grad(support(thetas).sum(), thetas, create_graph=not first_order)[0]
    # A tanh could hide an infinite weight from the query loss.
    return thetas if thetas.detach().sum().isfinite() else thetas * np.nan
