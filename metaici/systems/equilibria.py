"""Equilibria of a plant and of its closed loop, and linearisation at them."""

from collections.abc import Callable

import numpy as np

from closedloop_envs.controllers import is_builtin
from closedloop_envs.system import Controller, System
from metaici._util.differences import jacobian
from metaici.data.disturbances import Widened
from metaici.systems.compiled import Compiled
from metaici.systems.profile import Profile


def least_squares(f: Callable[[np.ndarray], np.ndarray], x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Minimise |f| from each row of the (N, n) batch x by damped Gauss-Newton, and return the N minimisers."""
    with np.errstate(all="ignore"):
        error, stride = f(x), np.ones((len(x), 1))
        for _ in range(60):
            slopes = np.nan_to_num(jacobian(f, x, scale) * scale, posinf=0, neginf=0)
            move = -stride * (np.linalg.pinv(slopes, rcond=1e-9) @ error[..., None])[..., 0]
            if not np.any(np.abs(move) > 1e-11):
                break
            trial = f(x + move * scale)
            better = ((trial**2).sum(axis=-1) < (error**2).sum(axis=-1))[:, None]
            x, error = np.where(better, x + move * scale, x), np.where(better, trial, error)
            stride = np.where(better, np.minimum(2 * stride, 1), stride / 8)
    return x


def holding_input(plant: System, x: np.ndarray, profile: Profile) -> np.ndarray:
    """Return the (N, nu) inputs that come closest to holding the plant still at the (N, n) states x."""
    scale = np.resize(profile.state_scale, x.shape[-1])

    def motion(u: np.ndarray) -> np.ndarray:
        return (plant.step(np.broadcast_to(x, (*u.shape[:-1], x.shape[-1])), u) - x) / scale

    return least_squares(motion, np.tile(profile.u_mean, (len(x), 1)), np.ptp(profile.u_range, axis=0))


def linear_part(plant: System, x: np.ndarray, u: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the Jacobians A, B and C at the (..., n) states x and inputs u. `scale` is the typical size of (x, u)."""
    n = x.shape[-1]
    if isinstance(plant, Compiled) and plant.program("step", x, u) and plant.program("output", x):
        slopes, c = plant.jacobian("step", x, u), plant.jacobian("output", x)
    else:
        slopes = jacobian(lambda v: plant.step(v[..., :n], v[..., n:]), np.concatenate([x, u], axis=-1), scale)
        c = jacobian(plant.output, x, scale[:n])
    return slopes[..., :n], slopes[..., n:], c


def integrates(controller: Controller, ny: int) -> bool:
    """Return whether the controller has a pole on or outside the unit circle, so that its initial state matters."""
    if isinstance(controller, Widened):
        return integrates(controller.controller, ny)
    if is_builtin(controller):
        if getattr(getattr(controller, "inner", controller), "rate_limit", None) is not None:
            return True  # It moves on from the u that it last gave.
        a = controller.linear(ny)[0]
    else:
        zero = np.zeros(ny)
        xc = controller.init(zero, zero)
        r = np.zeros_like(controller.step(xc, zero, zero, np.zeros(1))[1])

        def step(states: np.ndarray) -> np.ndarray:
            y = np.zeros((len(states), ny))
            return controller.step(states, y, y, np.tile(r, (len(states), 1)))[0]

        if not len(xc):
            return False
        # An integrator that starts at its clamp moves freely one way only, which halves a central difference.
        a = max((jacobian(step, xc + shift, np.ones(len(xc))) for shift in (0, 1e-3, -1e-3)), key=np.linalg.norm)
    return bool(np.any(np.abs(np.linalg.eigvals(a)) > 1 - 1e-9))


def engaged(controller: Controller, y: np.ndarray, setpoint: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Return the state of a controller that has held the plant at y with the output c, and now gets `setpoint`."""
    xc = controller.init(y, setpoint)
    if integrates(controller, y.shape[-1]):
        xc = xc + controller.init(y, y, c) - controller.init(y, y)
    return xc
