"""Any linear controller, in state-space form."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.arrays import Array, join, times
from closedloop_envs.checks import choice, positive
from closedloop_envs.controllers.base import BuiltinController, Limits, checked_limits, frozen_array


class LinearController(BuiltinController):
    """A discrete linear controller in state-space form: xc+ = a xc + b v,  C = c xc + d v, starting from xc = 0.

    v is setpoint - y or, with `on="both"`, the setpoint stacked on y.
    """

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    d: np.ndarray
    dt: float
    on: str

    def __init__(
        self,
        a: ArrayLike,
        b: ArrayLike,
        c: ArrayLike,
        d: ArrayLike,
        *,
        dt: float,
        limits: Limits = None,
        on: Literal["error", "both"] = "error",
    ) -> None:
        parts = {k: np.atleast_2d(frozen_array(k, m)) for k, m in zip("abcd", (a, b, c, d), strict=True)}
        nc, (nu, nv) = len(parts["a"]) if parts["a"].size else 0, parts["d"].shape
        for name, shape in (("a", (nc, nc)), ("b", (nc, nv)), ("c", (nu, nc))):
            found = parts[name]
            if found.shape != shape and not (min(shape) <= 1 and found.size == shape[0] * shape[1]):
                raise ValueError(
                    f"With {nc} states and d of shape {(nu, nv)}, {name} must have shape {shape}; got {found.shape}."
                )
            parts[name] = found.reshape(shape)
        self._store(**parts, dt=positive("dt", dt), limits=checked_limits(limits), on=choice("on", on, "error", "both"))

    @classmethod
    def from_control(cls, system: Any, *, dt: float | None = None, **options: Any) -> LinearController:
        """Build the controller from a python-control system.

        A continuous one is discretised at `dt` by Tustin's method.
        """
        import control

        try:
            system = control.ss(system)
        except control.ControlMIMONotImplemented as error:
            raise ValueError(
                "python-control needs Slycot for a transfer function with several inputs or outputs. Install slycot, "
                "or pass the controller as control.ss(a, b, c, d)."
            ) from error
        except ValueError as error:
            raise ValueError(
                f"The controller has no state-space form ({error}). An ideal PID is improper: "
                "use PID(kp, ki, kd, dt=..., derivative_filter=...)."
            ) from error
        if system.dt is None and system.nstates:
            raise ValueError("The system has dt=None, so it may be continuous or discrete. Give it dt=0, or a period.")
        own = None if system.dt is True else system.dt
        if own and dt is not None and not np.isclose(own, dt):  # As python-control compares time bases.
            raise ValueError(f"The system has sample time {own}, but dt={dt} was given. Leave dt out.")
        period = own or dt
        if period is None:
            raise ValueError("The system has no sample time. Pass dt, the period at which it runs.")
        if own == 0:
            system = system.sample(float(period), method="tustin")
        return cls(system.A, system.B, system.C, system.D, dt=period, **options)

    def inputs(self, ny: int) -> int:
        columns = ny if self.on == "error" else 2 * ny
        if self.d.shape[1] != columns:
            raise ValueError(
                f"With {ny} outputs and on={self.on!r}, b and d need {columns} columns; got {self.d.shape[1]}."
            )
        return len(self.d)

    def init(self, y0: Array, setpoint0: Array, u0: Array | None = None) -> Array:
        v = self._signals(y0, setpoint0)
        return times(0 * self.b, v) if u0 is None else times(np.linalg.pinv(self.c), u0 - times(self.d, v))

    def _advance(self, xc: Array, y: Array, setpoint: Array) -> tuple[Array, Array]:
        v = self._signals(y, setpoint)
        return times(self.a, xc) + times(self.b, v), times(self.c, xc) + times(self.d, v)

    def _signals(self, y: Array, setpoint: Array) -> Array:
        return setpoint - y if self.on == "error" else join(setpoint, y)
