"""The saturated state-space form in which the hand-written kernels take a controller."""

from typing import Any, NamedTuple

import numpy as np


class Law(NamedTuple):
    """With v = (setpoint, y):

        s   = clip(a xc + b v, state_limits)
        C   = clip(c xc + c_new s + d v, feedback_limits)
        u   = clip(r + C, limits)
        xc+ = s + tracking (u - r - C)

    State i keeps its old value instead while it moves further into the limit of the input that row i of
    `freeze` marks. Each pair of limits is a (2, size) array, low then high, infinite where there is none.
    """

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    c_new: np.ndarray
    d: np.ndarray
    tracking: np.ndarray
    freeze: np.ndarray
    state_limits: np.ndarray
    feedback_limits: np.ndarray
    limits: np.ndarray

    @classmethod
    def of(cls, nc: int, ny: int, nu: int, **parts: np.ndarray) -> "Law":
        """A law from its non-trivial parts. Other matrices are zero and other limits absent."""
        shapes = {
            "a": (nc, nc),
            "b": (nc, 2 * ny),
            "c": (nu, nc),
            "c_new": (nu, nc),
            "d": (nu, 2 * ny),
            "tracking": (nc, nu),
            "freeze": (nc, nu),
        }
        fields = {name: np.zeros(shape) for name, shape in shapes.items()}
        for name, size in (("state_limits", nc), ("feedback_limits", nu), ("limits", nu)):
            fields[name] = np.outer([-np.inf, np.inf], np.ones(size))
        for name, value in parts.items():
            fields[name][...] = value
        return cls(**fields)

    @classmethod
    def lower(cls, controller: Any, ny: int) -> "Law":
        """The law of a `Gain`, a `LinearController` or a textbook `PID`."""
        forms = {"setpoint_weight", "setpoint_rate", "measurement_filter", "dead_band", "rate_limit", "outer"}
        if not controller.pure or forms & set(controller.chosen_settings()):
            raise ValueError(f"{controller!r} has no saturated state-space form.")
        a, b, c, d = controller.linear(ny) if hasattr(controller, "k") else (None,) * 4
        limits, error = controller.bounds(ny), np.hstack([np.eye(ny), -np.eye(ny)])
        nu = limits.shape[1]
        if d is not None:
            bound = np.inf if controller.feedback_limit is None else controller.feedback_limit
            return cls.of(0, ny, nu, d=d @ error, limits=limits, feedback_limits=np.outer([-1, 1], bound))
        if hasattr(controller, "on"):
            signals = error if controller.on == "error" else np.eye(2 * ny)
            a, b, c, d = controller.a, controller.b @ signals, controller.c, controller.d @ signals
            return cls.of(len(a), ny, nu, a=a, b=b, c=c, d=d, limits=limits)
        (kp, ki, kd), i_rows, d_rows, _ = controller._layout(ny)
        dt, tf, ni, nd = controller.dt, controller.derivative_filter, len(i_rows), len(d_rows)
        slope = kd @ (error if controller.derivative_on == "error" else np.minimum(error, 0))
        a = np.diag([1.0] * ni + [tf / (tf + dt)] * nd)
        b = np.vstack([dt * i_rows @ ki @ error, -dt / (tf + dt) * d_rows @ slope])
        law = cls.of(ni + nd, ny, nu, a=a, b=b, d=kp @ error + slope / (tf + dt), limits=limits)
        law.c_new[:, :ni] = i_rows.T
        law.c[:, ni:] = d_rows.T / (tf + dt)
        if controller.anti_windup == "clamp":
            law.state_limits[:, :ni] = limits[:, ki.any(axis=1)]
        elif controller.anti_windup == "conditional":
            law.freeze[:ni] = i_rows
        else:
            integral_time = (i_rows @ np.abs(kp).sum(axis=1)) / (i_rows @ np.abs(ki).sum(axis=1))
            law.tracking[:ni] = i_rows * dt / np.maximum(controller.tracking_time or integral_time[:, None], dt)
        return law
