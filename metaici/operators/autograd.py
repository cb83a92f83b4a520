"""The CPU kernels as torch functions, with exact first and second derivatives."""

from typing import Any

import numpy as np
import torch

from metaici.operators import lanes
from metaici.operators.ren_kernel import Rollout


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: torch.Tensor) -> torch.Tensor:
        out = a.new_empty(a.shape)
        lanes.tanh_rows(*(t.view(-1, lanes.WIDTH).numpy() for t in (a.detach().contiguous(), out)))
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, pull: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.tanh_backward(pull, *ctx.saved_tensors)


def tanh(a: torch.Tensor) -> torch.Tensor:
    """Return tanh(a) by a faster CPU kernel. `torch.tanh` would take a quarter of a small network's training time."""
    return a.tanh() if a.numel() % lanes.WIDTH else _Tanh.apply(a)


class _Rollout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: torch.Tensor, x0: torch.Tensor, v: np.ndarray) -> torch.Tensor:
        ctx.rollout = Rollout.of(matrices.detach().numpy(), x0.detach().numpy(), v)
        ctx.save_for_backward(matrices, x0)
        return torch.from_numpy(ctx.rollout.y)

    @staticmethod
    def backward(ctx: Any, pull: torch.Tensor) -> tuple[Any, ...]:
        # A gradient computed here in NumPy would count as a constant, and lose the second order with no error.
        return *_Gradient.apply(*ctx.saved_tensors, pull, ctx.rollout), None


class _Gradient(torch.autograd.Function):
    """The rollout's gradient as a function of all that it depends on, so that it has a derivative of its own."""

    @staticmethod
    def forward(ctx: Any, matrices: torch.Tensor, x0: torch.Tensor, pull: torch.Tensor, rollout: Rollout) -> Any:
        ctx.rollout, ctx.pull = rollout, pull.detach().numpy().copy()
        return tuple(map(torch.from_numpy, rollout.gradient(ctx.pull)))

    @staticmethod
    def backward(ctx: Any, d_matrices: torch.Tensor, d_x0: torch.Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("The REN kernel has two derivatives. For more, step through REN.build.")
        return *map(torch.from_numpy, ctx.rollout.curvature(ctx.pull, d_matrices.numpy(), d_x0.numpy())), None


def ren_rollout(matrices: torch.Tensor, x0: torch.Tensor, v: np.ndarray) -> torch.Tensor:
    """Return the outputs of a REN's rollout as a tensor that is twice differentiable in `matrices` and x0."""
    return _Rollout.apply(matrices, x0, v)
