"""What can be asked of any controller, built in or a user's own."""

from typing import Any

import numpy as np

from closedloop_envs.arrays import Array, namespace
from closedloop_envs.checks import same_period
from closedloop_envs.controllers.base import BuiltinController, is_builtin, overrides
from closedloop_envs.controllers.purity import stand_in
from closedloop_envs.system import Controller


def check_controller(controller: Controller, ny: int, nu: int, dt: float) -> None:
    """Refuse a controller made for other dimensions or another sample time."""
    if (drives := count_inputs(controller, ny, nu)) != nu:
        raise ValueError(
            f"The controller must map {ny} outputs to {nu} inputs, but it drives {drives} inputs. "
            f"Give its gains as ({nu}, {ny}) matrices."
        )
    own = getattr(controller, "dt", None)
    if own is not None and not same_period(own, dt):
        remedy = f" For a PID that ran faster than its log, pass pid.replace(dt={dt:g})." * (own < dt)
        raise ValueError(f"The controller must have the plant's sample time, dt={dt:g}; got dt={own:g}." + remedy)


def count_inputs(controller: Controller, ny: int, expected: int = 1) -> int:
    """Return how many inputs a controller drives. A user's own is tried on an r of the `expected` width."""
    if isinstance(controller, type):
        raise ValueError(f"controller must be an instance, {controller.__name__}(...); got the class itself.")
    if not isinstance(controller, Controller):
        raise ValueError(
            "controller must be a Gain, a PID, a Cascade, a LinearController or an object with the methods init and "
            f"step; got {type(controller).__name__}. For python-control use LinearController.from_control."
        )
    y = np.ones((1, ny))
    try:
        if isinstance(controller, BuiltinController):
            # A law of one input would broadcast against a wider r, so it is asked for its own width.
            expected = controller.bounds(ny).shape[1]
        if is_builtin(controller):
            return expected
        twin = stand_in(controller)  # A trial step must not change the user's object.
        return np.shape(twin.step(twin.init(y, y), y, y, np.zeros((1, expected)))[1])[-1]
    except (ValueError, IndexError) as error:
        raise ValueError(f"The controller must map {ny} outputs to {expected} inputs, and does not: {error}") from error


def has_feedback(controller: Any) -> bool:
    """Return whether a controller has a `feedback` method that describes its own `step`, and not a parent's."""
    if isinstance(controller, BuiltinController):
        return overrides(controller, "feedback") or not overrides(controller, "step")
    return hasattr(controller, "feedback")


def feedback(controller: Any, xc: Array, y: Array, setpoint: Array, u: Array) -> Array:
    """Return C(setpoint, y) of any controller: u - C is the r under which it applies `u`.

    Without a `feedback` method, C is read off `step` at an r that leaves the actuator unsaturated.
    """
    if has_feedback(controller):
        return controller.feedback(xc, y, setpoint)
    xp = namespace(u)
    r = xp.zeros_like(u)
    previous, reach = None, xp.ones_like(u)
    for _ in range(60):
        applied = controller.step(xc, y, setpoint, r)[1]
        if bool(xp.all(xp.abs(u - applied) <= 1e-12 * (xp.abs(u) + xp.abs(r)))):
            break
        if previous is not None:  # An unchanged u means saturation, so stride further.
            reach = xp.where(applied == previous, 2 * reach, xp.ones_like(u))
        r, previous = r + reach * (u - applied), applied
    return u - r
