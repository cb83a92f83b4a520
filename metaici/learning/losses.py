"""The simulation error as a differentiable loss, for learners that follow gradients."""

from dataclasses import dataclass

import numpy as np
import torch

from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.differences import variation
from metaici.learning.windows import LONGEST_WINDOW, Table
from metaici.loops import unroll
from metaici.operators.contract import Arrays, Operator, Weights, tensors


@dataclass(frozen=True)
class SimulationLoss:
    """mean over samples of |(y - simulated y) / y_scale|^2 + the operator's penalty, from `init(y[0])`.

    A loop is driven by r. A plant runs in the episode's own closed loop.
    """

    operator: Operator
    constants: Arrays
    y_scale: torch.Tensor

    @classmethod
    def of(cls, weights: Weights, episodes: list[Episode]) -> "SimulationLoss":
        """In the operator's own `y_scale`, or else in that of these episodes."""
        scale = weights.constants.get("y_scale", variation(stack(episodes, "y")))
        return cls(weights.operator, tensors(weights.constants), torch.tensor(scale))

    def __call__(self, params: Arrays, tasks: list[list[Episode]]) -> torch.Tensor:
        """The (tasks,) losses. Every parameter has a leading axis over the tasks."""
        if self.operator.kind == "loop":
            return torch.vmap(self._loop)(params, *_padded(tasks))
        return torch.stack([self._plant({k: p[i] for k, p in params.items()}, task) for i, task in enumerate(tasks)])

    def _loop(self, params: Arrays, r: torch.Tensor, y: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        system = self.operator.build(params, self.constants)
        states = [system.init(y[:, 0])]
        for k in range(r.shape[1]):
            states.append(system.step(states[k], r[:, k]))
        error = (system.output(torch.stack(states, dim=1)) - y) / self.y_scale
        return (error.square().sum(dim=-1) * real).sum() / real.sum() + self.operator.penalty(params, self.constants, y)

    def _plant(self, params: Arrays, task: list[Episode]) -> torch.Tensor:
        system, table = self.operator.build(params, self.constants), Table.of(task)
        errors = []
        for batch in table.cut(LONGEST_WINDOW):
            y = torch.tensor(table.y[batch.rows])
            simulated = unroll(system, system.init(y[:, 0]), batch.drive)[0][..., : y.shape[-1]]
            errors.append(((simulated - y) / self.y_scale)[torch.tensor(batch.scored[..., 0])])
        penalty = self.operator.penalty(params, self.constants, torch.tensor(table.y))
        return torch.cat(errors).square().sum(dim=-1).mean() + penalty


def _padded(tasks: list[list[Episode]]) -> tuple[torch.Tensor, ...]:
    """r, y and the mask of real samples, each (tasks, episodes, time, ...). Padding repeats real values."""
    count, steps = max(map(len, tasks)), max(e.steps for task in tasks for e in task)
    time = np.arange(steps + 1)
    grid = [[task[j % len(task)] for j in range(count)] for task in tasks]
    r = [[e.r[np.minimum(time[:-1], e.steps - 1)] for e in row] for row in grid]
    y = [[e.y[np.minimum(time, e.steps)] for e in row] for row in grid]
    real = [
        [(time <= e.steps) & (j < len(task)) for j, e in enumerate(row)] for row, task in zip(grid, tasks, strict=True)
    ]
    return tuple(torch.tensor(np.array(part, dtype=float)) for part in (r, y, real))
