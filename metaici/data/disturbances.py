"""Measured disturbances as extra inputs: the controller leaves them alone, and r carries them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from closedloop_envs.arrays import Array, join, times
from closedloop_envs.controllers import PID, BuiltinController, Gain, LinearController, Policy
from closedloop_envs.controllers.feedforward import LeadLag
from closedloop_envs.system import Controller

GAINS: dict[type, tuple[str, ...]] = {PID: ("kp", "ki", "kd"), Gain: ("k",), LinearController: ("c", "d")}


@dataclass(frozen=True)
class Widened:
    """A controller extended to measured disturbances, which follow its own `nu` inputs and pass through as u = r.

    The controller's feedforward from those disturbances is added to its own inputs. The state is the controller's,
    followed by that of any lead, lag and dead time in the feedforward.
    """

    controller: Controller
    nu: int
    disturbances: int

    @cached_property
    def _lead_lag(self) -> LeadLag | None:
        return LeadLag.of(self.controller, self.disturbances)

    @property
    def pure(self) -> bool:
        """Whether the controller's result is known to depend on its arguments alone."""
        return getattr(self.controller, "pure", False) or isinstance(self.controller, Policy)

    def init(self, y0: Array, setpoint0: Array, u0: Array | None = None) -> Array:
        xc = self.controller.init(y0, setpoint0, None if u0 is None else u0[..., : self.nu])
        if self._lead_lag is None:
            return xc
        return join(xc, times(np.zeros((self._lead_lag.states, xc.shape[-1])), xc))

    def step(self, xc: Array, y: Array, setpoint: Array, r: Array) -> tuple[Array, Array]:
        own, measured = r[..., : self.nu], r[..., self.nu :]
        memory, shaped = xc[..., :0], measured
        if self._lead_lag is not None:
            xc, memory = xc[..., : -self._lead_lag.states], xc[..., -self._lead_lag.states :]
            memory, shaped = self._lead_lag.step(memory, measured)
        xc, u = self.controller.step(xc, y, setpoint, own + _times_gain(self.controller, shaped, self.nu))
        return xc if self._lead_lag is None else join(xc, memory), join(u, measured)


def feedforward(controller: Any, measured: np.ndarray, nu: int) -> Array:
    """Return what a controller adds to its `nu` inputs along a (T, disturbances) record, starting from rest."""
    lead_lag = LeadLag.of(controller, measured.shape[-1]) if measured.size else None
    return _times_gain(controller, measured if lead_lag is None else lead_lag.along(measured), nu)


def _times_gain(controller: Any, measured: Array, nu: int) -> Array:
    """Return F d, where F is the controller's feedforward gain."""
    gain, extra = getattr(controller, "feedforward", None), measured.shape[-1]
    if gain is None or not isinstance(controller, BuiltinController):
        return 0.0
    if gain.shape != (nu, extra) and (min(nu, extra) != 1 or gain.size != nu * extra):
        raise ValueError(
            f"With {nu} inputs and {extra} measured disturbances, feedforward must have shape {(nu, extra)}; got "
            f"{gain.tolist()}. Pass the signals that it acts on as `disturbance`."
        )
    return times(gain.reshape(nu, extra), measured)


def widened(controller: Any, ny: int, nu: int, extra: int) -> Controller:
    """Return the controller with `extra` more inputs, on which it gives no feedback and has no limit."""
    if type(controller) not in GAINS or {"feedforward", "rate_limit"} & set(controller.chosen_settings()):
        return Widened(controller, nu, extra)
    changes: dict[str, Any] = {}
    for name in GAINS[type(controller)]:
        gain = getattr(controller, name)
        if gain.ndim or gain or name in ("k", "kp"):
            matrix = np.atleast_2d(gain) if gain.ndim else gain * np.eye(nu, ny)
            changes[name] = np.pad(matrix, ((0, extra), (0, 0)))
    if controller.limits is not None:
        changes["limits"] = np.hstack([controller.bounds(ny), np.outer([-np.inf, np.inf], np.ones(extra))])
    if getattr(controller, "feedback_limit", None) is not None:
        changes["feedback_limit"] = np.append(controller.feedback_limit * np.ones(nu), np.ones(extra))
    return controller.replace(**changes)
