"""Built-in controllers. Each gives u = clip(r + C(setpoint, y), limits), with C the negative feedback.

A gain is a number (the same loop on every channel), a vector (one input, one entry per output) or an
(nu, ny) matrix. `limits` is (low, high), each a number or one value per input; None is no limit.
"""

from abc import ABC, abstractmethod
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.arrays import Array, join, like, namespace
from closedloop_envs.checks import choice, finite, positive, sides
from closedloop_envs.law import Law

Limits = tuple[ArrayLike | None, ArrayLike | None] | None


class BuiltinController(ABC):
    """An immutable controller that lowers to a `Law`. Equal settings make equal controllers."""

    pure = True
    dt: float | None
    limits: np.ndarray | None
    _settings: dict[str, Any]
    _laws: dict[int, Law]

    def _store(self, **settings: Any) -> None:
        self.__dict__.update({"dt": None, **settings}, _settings=settings, _laws={})

    @abstractmethod
    def _lower(self, ny: int) -> Law: ...

    def law(self, ny: int) -> Law:
        """The saturated state-space form, for a plant with `ny` outputs."""
        if ny not in self._laws:
            law = self._lower(ny)
            law.limits[...] = _per_input(self.limits, len(law.d))
            self._laws[ny] = law
        return self._laws[ny]

    def init(self, y0: Array, setpoint0: Array, u0: Array | None = None) -> Array:
        """The state before the first sample. With `u0`, the nearest one from which C starts at u0."""
        law, v = self.law(y0.shape[-1]), join(setpoint0, y0)
        rest, movable = self._rest(law)
        xc = v @ like(rest, v).T
        if u0 is None:
            return xc
        from_state, from_signals = law.unsaturated()
        miss = u0 - xc @ like(from_state, v).T - v @ like(from_signals, v).T
        return xc + miss @ like(np.linalg.pinv(from_state * movable), v).T

    def _rest(self, law: Law) -> tuple[np.ndarray, np.ndarray]:
        """The map from the first (setpoint, y) to the first state, and which states may move to meet u0."""
        return np.zeros_like(law.b), np.ones(len(law.a))

    def step(self, xc: Array, y: Array, setpoint: Array, r: Array) -> tuple[Array, Array]:
        """The next state and the applied u."""
        return self.law(y.shape[-1]).step(xc, y, setpoint, r)

    def feedback(self, xc: Array, y: Array, setpoint: Array) -> Array:
        """C(setpoint, y), before r is added and the actuator limit applied."""
        return self.law(y.shape[-1]).feedback(xc, y, setpoint)[1]

    def linear(self, ny: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """(a, b, c, d) of K: y -> -C, with no limit active. The loop is then K G under negative feedback."""
        law = self.law(ny)
        from_state, from_signals = law.unsaturated()
        return law.a, law.b[:, ny:], -from_state, -from_signals[:, ny:]

    def to_control(self, ny: int = 1) -> Any:
        """`linear` as a python-control system, for margins and Bode plots."""
        import control

        return control.ss(*self.linear(ny), self.dt)

    def settings(self) -> dict[str, Any]:
        """The constructor's keywords, as plain numbers, lists and strings."""
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in self._settings.items()}

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return type(self)(**(self.settings() | changes))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A controller is immutable; use controller.replace({name}=...).")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.settings() == other.settings()

    def __hash__(self) -> int:
        return hash((type(self), self.dt))

    def __repr__(self) -> str:
        shown = ", ".join(f"{k}={v!r}" for k, v in self.settings().items() if v is not None)
        return f"{type(self).__name__}({shown})"


class Gain(BuiltinController):
    """C = clip(k (setpoint - y), +-feedback_limit)."""

    k: np.ndarray
    feedback_limit: np.ndarray | None

    def __init__(self, k: ArrayLike, *, feedback_limit: ArrayLike | None = None, limits: Limits = None) -> None:
        bound = None if feedback_limit is None else _finite("feedback_limit", feedback_limit)
        if bound is not None and (bound.ndim > 1 or np.any(bound <= 0)):
            raise ValueError(f"feedback_limit must be positive, or one such per input; got {feedback_limit!r}.")
        self._store(k=_finite("k", k), feedback_limit=bound, limits=_limits(limits))

    def _lower(self, ny: int) -> Law:
        k = _matrix("k", self.k, ny)
        bound = None if self.feedback_limit is None else np.stack([-self.feedback_limit, self.feedback_limit])
        return Law.of(0, ny, len(k), d=np.hstack([k, -k]), feedback_limits=_per_input(bound, len(k)))


class PID(BuiltinController):
    """C[k] = kp e[k] + I[k] + D[k], with e = setpoint - y and

        I[k] = clip(I[k-1] + ki dt e[k], limits)
        D[k] = (tf D[k-1] + kd (e[k] - e[k-1])) / (tf + dt)

    `dt` and `derivative_filter` (tf) are in the data's time unit. It starts with I = D = 0 and e[-1] = e[0].
    `derivative_on="measurement"` differentiates -y in place of e. `anti_windup` is one of

    - "clamp": as above;
    - "conditional": I is not clipped, but keeps its old value while it pushes u further into a limit;
    - "back_calculation": I is not clipped, but gains dt / tracking_time of (u - r - C) after each step.
      `tracking_time` defaults to the integral time kp / ki.
    """

    kp: np.ndarray
    ki: np.ndarray
    kd: np.ndarray
    dt: float
    derivative_on: str
    derivative_filter: float
    anti_windup: str
    tracking_time: float | None

    def __init__(
        self,
        kp: ArrayLike,
        ki: ArrayLike = 0,
        kd: ArrayLike = 0,
        *,
        dt: float,
        limits: Limits = None,
        derivative_on: Literal["error", "measurement"] = "error",
        derivative_filter: float = 0,
        anti_windup: Literal["clamp", "conditional", "back_calculation"] = "clamp",
        tracking_time: float | None = None,
    ) -> None:
        if not 0 <= derivative_filter < np.inf:
            raise ValueError(f"derivative_filter must be a time of 0 or more; got {derivative_filter}.")
        self._store(
            kp=_finite("kp", kp),
            ki=_finite("ki", ki),
            kd=_finite("kd", kd),
            dt=positive("dt", dt),
            limits=_limits(limits),
            derivative_on=choice("derivative_on", derivative_on, "error", "measurement"),
            derivative_filter=float(derivative_filter),
            anti_windup=choice("anti_windup", anti_windup, "clamp", "conditional", "back_calculation"),
            tracking_time=None if tracking_time is None else positive("tracking_time", tracking_time),
        )

    @classmethod
    def from_standard(cls, kc: ArrayLike, ti: float | None = None, td: float = 0, **options: Any) -> "PID":
        """C = Kc (e + (1 / Ti) integral of e + Td de/dt). `ti=None` is no integral action."""
        gain = _finite("kc", kc)
        return cls(gain, 0 if ti is None else gain / positive("ti", ti), gain * td, **options)

    def _gains(self, ny: int) -> list[np.ndarray]:
        named = {"kp": self.kp, "ki": self.ki, "kd": self.kd}
        # A plain 0 means "no such term", whatever the shape of the others.
        given = {name: _matrix(name, k, ny) for name, k in named.items() if k.ndim or k}
        shapes = {k.shape for k in given.values()} or {(ny, ny)}
        if len(shapes) > 1:
            found = ", ".join(f"{name} {k.shape}" for name, k in given.items())
            raise ValueError(f"kp, ki and kd must have one shape (nu, ny); got {found}.")
        zero = np.zeros(shapes.pop())
        return [given.get(name, zero) for name in named]

    def _lower(self, ny: int) -> Law:
        kp, ki, kd = self._gains(ny)
        nu, dt, tf = len(kp), self.dt, self.derivative_filter
        error = np.hstack([np.eye(ny), -np.eye(ny)])
        slope = kd @ (error if self.derivative_on == "error" else np.minimum(error, 0))
        # An input has an integrator only where ki is not zero: an idle one would be a pole at 1.
        # The derivative needs one state, q[k] = tf D[k] - kd e[k].
        i_rows, d_rows = np.eye(nu)[ki.any(axis=1)], np.eye(nu)[kd.any(axis=1)]
        ni, nd = len(i_rows), len(d_rows)
        law = Law.of(
            ni + nd,
            ny,
            nu,
            a=np.diag([1.0] * ni + [tf / (tf + dt)] * nd),
            b=np.vstack([dt * i_rows @ ki @ error, -dt / (tf + dt) * d_rows @ slope]),
            d=kp @ error + slope / (tf + dt),
        )
        law.c_new[:, :ni] = i_rows.T
        law.c[:, ni:] = d_rows.T / (tf + dt)
        if self.anti_windup == "clamp":
            law.state_limits[:, :ni] = _per_input(self.limits, nu)[:, ki.any(axis=1)]
        elif self.anti_windup == "conditional":
            law.freeze[:ni] = i_rows
        else:
            integral_time = (i_rows @ np.abs(kp).sum(axis=1)) / (i_rows @ np.abs(ki).sum(axis=1))
            law.tracking[:ni] = i_rows * dt / np.maximum(self.tracking_time or integral_time[:, None], dt)
        return law

    def _rest(self, law: Law) -> tuple[np.ndarray, np.ndarray]:
        integrator = law.c_new.any(axis=0)
        settled = law.b / np.where(integrator, np.inf, 1 - np.diag(law.a))[:, None]
        return settled, integrator.astype(float)


class LinearController(BuiltinController):
    """xc+ = a xc + b v,  C = c xc + d v, starting from xc = 0.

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
        parts = {k: np.atleast_2d(_finite(k, m)) for k, m in zip("abcd", (a, b, c, d), strict=True)}
        nc, (nu, nv) = len(parts["a"]) if parts["a"].size else 0, parts["d"].shape
        for name, shape in (("a", (nc, nc)), ("b", (nc, nv)), ("c", (nu, nc))):
            found = parts[name]
            if found.shape != shape and not (min(shape) <= 1 and found.size == shape[0] * shape[1]):
                raise ValueError(
                    f"With {nc} states and d of shape {(nu, nv)}, {name} must have shape {shape}; got {found.shape}."
                )
            parts[name] = found.reshape(shape)
        self._store(**parts, dt=positive("dt", dt), limits=_limits(limits), on=choice("on", on, "error", "both"))

    @classmethod
    def from_control(cls, system: Any, *, dt: float | None = None, **options: Any) -> "LinearController":
        """From a python-control system. A continuous one is discretised at `dt` by Tustin's method."""
        import control

        try:
            system = control.ss(system)
        except ValueError as error:
            raise ValueError(
                f"The controller has no state-space form ({error}). An ideal PID is improper: "
                "use PID(kp, ki, kd, dt=..., derivative_filter=...)."
            ) from error
        own = None if system.dt is True else system.dt
        if own and dt is not None and not np.isclose(own, dt, atol=0):
            raise ValueError(f"The system has sample time {own}, but dt={dt} was given. Leave dt out.")
        period = own or dt
        if period is None:
            raise ValueError("The system has no sample time. Pass dt, the period at which it runs.")
        if own == 0:
            system = system.sample(float(period), method="tustin")
        return cls(system.A, system.B, system.C, system.D, dt=period, **options)

    def _lower(self, ny: int) -> Law:
        signals = np.hstack([np.eye(ny), -np.eye(ny)]) if self.on == "error" else np.eye(2 * ny)
        if self.d.shape[1] != len(signals):
            raise ValueError(
                f"With {ny} outputs and on={self.on!r}, b and d need {len(signals)} columns; got {self.d.shape[1]}."
            )
        return Law.of(len(self.a), ny, len(self.d), a=self.a, b=self.b @ signals, c=self.c, d=self.d @ signals)


def feedback(controller: Any, xc: Array, y: Array, setpoint: Array, u: Array) -> Array:
    """C(setpoint, y) of any controller: u - C is the r under which it applies `u`.

    Without a `feedback` method, C is read off `step` at an r that leaves the actuator unsaturated.
    """
    if hasattr(controller, "feedback"):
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


def _finite(name: str, value: Any) -> np.ndarray:
    array = finite(name, value)
    if array.ndim > 2:
        raise ValueError(f"{name} must have at most two axes; got shape {array.shape}.")
    array.flags.writeable = False
    return array


def _matrix(name: str, gain: np.ndarray, ny: int) -> np.ndarray:
    matrix = gain * np.eye(ny) if gain.ndim == 0 else np.atleast_2d(gain)
    if matrix.shape[1] != ny:
        raise ValueError(f"{name} must be a number or have shape (nu, {ny}) for {ny} outputs; got {gain.shape}.")
    return matrix


def _limits(limits: Limits) -> np.ndarray | None:
    return None if limits is None else sides("limits", limits)


def _per_input(bounds: np.ndarray | None, nu: int) -> np.ndarray:
    """(2, nu) low and high limits."""
    pairs = np.reshape([-np.inf, np.inf] if bounds is None else bounds, (2, -1))
    if pairs.shape[1] not in (1, nu):
        raise ValueError(f"The controller drives {nu} inputs, but has limits for {pairs.shape[1]}.")
    return np.broadcast_to(pairs, (2, nu))
