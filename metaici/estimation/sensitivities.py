"""Derivatives of a closed-loop simulation, for any operator under any controller.

The step's Jacobians are batched over time: the operator's by torch, the controller's by differences, so that
a user's controller need only run on NumPy. The sensitivities are then one linear recurrence.
"""

from typing import Any

import numpy as np

from metaici._util.differences import jacobian, variation
from metaici.operators.contract import Weights, tensors
from metaici.systems.loops import Drive, unroll


def sensitivities(
    weights: Weights, x0: np.ndarray, drive: Drive, weight: np.ndarray, of_weights: bool, device: str = "cpu"
) -> tuple[np.ndarray, np.ndarray]:
    """The signals (y, u), (N, T + 1, ny + nu), and the derivatives of weight times them.

    The last axis of the derivatives runs over a plant's first state, without its queue of past inputs, and
    then, with `of_weights`, over the parameters. A loop starts from `init` of its first output instead:
    its x0 is that output, and has no columns.
    """
    ny, nu = drive.setpoint.shape[2], drive.r.shape[2]
    from_init = weights.operator.kind == "loop"
    start = weights.system.init(x0) if from_init else x0
    with np.errstate(all="ignore"):
        signals, states, controller_states = unroll(weights.system, start, drive)
        (batch, n), nc, size = start.shape, drive.xc0.shape[1], of_weights * len(weights.theta)
        free = 0 if from_init else n - weights.operator.dead_time() * nu
        (h_x, h_theta), (f_x, f_u, f_theta), init_theta = _operator_jacobians(
            weights, states, signals[..., ny:], x0 if from_init else None, of_weights, device
        )
        law = _controller_jacobians(drive, controller_states[:, :-1], signals[:, :-1, :ny])

        result = np.zeros((*signals.shape, free + size))
        dx, dxc = np.zeros((batch, n, free + size)), np.zeros((batch, nc, free + size))
        dx[:, :free, :free] = np.eye(free)
        dx[..., free:] = init_theta
        for k in range(signals.shape[1]):
            dy = h_x[:, k] @ dx
            dy[..., free:] += h_theta[:, k]
            result[:, k, :ny] = dy
            if k < drive.r.shape[1]:
                both = law[:, k] @ np.concatenate([dxc, dy], axis=1)
                dxc, result[:, k, ny:] = both[:, :nc], both[:, nc:] * drive.closed[:, k, None, None]
                dx = f_x[:, k] @ dx + f_u[:, k] @ result[:, k, ny:]
                dx[..., free:] += f_theta[:, k]
        return signals, np.where(weight[..., None] != 0, weight[..., None] * result, 0.0)


def _operator_jacobians(
    weights: Weights, x: np.ndarray, u: np.ndarray, y0: np.ndarray | None, of_weights: bool, device: str
) -> tuple[list[np.ndarray], list[np.ndarray], Any]:
    """d output / d(x, theta), d step / d(x, u, theta) and d init / d theta."""
    import torch
    from torch.func import jacrev, vmap

    constants, theta = tensors(weights.constants, device), torch.tensor(weights.theta, device=device)

    def derivatives(method: str, *arrays: np.ndarray) -> list[np.ndarray]:
        def call(*values: torch.Tensor) -> torch.Tensor:
            system = weights.operator.build(weights.unflatten(values[-1]), constants)
            return getattr(system, method)(*values[:-1])

        rows = [torch.tensor(a.reshape(-1, a.shape[-1]), device=device) for a in arrays]
        wanted = jacrev(call, argnums=tuple(range(len(rows) + of_weights)))
        found = vmap(wanted, in_dims=(*[0] * len(rows), None), chunk_size=512)(*rows, theta)
        shaped = [j.cpu().numpy().reshape(*arrays[0].shape[:-1], *j.shape[1:]) for j in found]
        return shaped if of_weights else [*shaped, shaped[0][..., :0]]

    return derivatives("output", x), derivatives("step", x, u), 0.0 if y0 is None else derivatives("init", y0)[1]


def _controller_jacobians(drive: Drive, xc: np.ndarray, y: np.ndarray) -> np.ndarray:
    """d(xc+, u) / d(xc, y), (N, T, nc + nu, nc + ny)."""
    nc, point = xc.shape[-1], np.concatenate([xc, y], axis=-1)
    if drive.controller is None:
        return np.zeros((*y.shape[:2], drive.r.shape[2], y.shape[2]))

    def step(points: np.ndarray) -> np.ndarray:
        setpoint, r = (np.broadcast_to(a, (len(points), *a.shape)) for a in (drive.setpoint, drive.r))
        return np.concatenate(drive.controller.step(points[..., :nc], points[..., nc:], setpoint, r), axis=-1)

    return jacobian(step, point, variation(point.reshape(-1, point.shape[-1])))
