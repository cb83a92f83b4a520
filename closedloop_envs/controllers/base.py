"""What the built-in controllers share: they are immutable values, and can be linearised."""

import copy
import inspect
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self, TypeGuard

import numpy as np

from closedloop_envs.arrays import Array, clip
from closedloop_envs.checks import finite, sides

Limits = tuple[Any, Any] | None


class BuiltinController(ABC):
    """The base of the built-in laws u = clip(r + C(setpoint, y), limits). Equal settings make equal controllers.

    A subclass that overrides `init`, `step` or `feedback` is a user's own controller, and is run as it is written.
    """

    # The settings that take away every limit and dead band.
    _LINEAR: ClassVar[dict[str, Any]] = {"limits": None}
    dt: float | None
    limits: np.ndarray | None
    _settings: dict[str, Any]
    _cache: dict[Any, Any]

    def _store(self, **settings: Any) -> None:
        self.__dict__.update({"dt": None, **settings}, _settings=settings, _cache={})

    @abstractmethod
    def inputs(self, ny: int) -> int:
        """Return how many inputs it drives on a plant with `ny` outputs. Raises ValueError if it fits no such plant."""

    @abstractmethod
    def init(self, y0: Array, setpoint0: Array, u0: Array | None = None) -> Array:
        """Return the state before the first sample. With `u0`, it is the nearest state from which C starts at u0."""

    @abstractmethod
    def _advance(self, xc: Array, y: Array, setpoint: Array) -> tuple[Any, Array]:
        """Return the next state as it would be without limits on u, and C."""

    def _actuate(self, xc: Array, advanced: Any, demand: Array, ny: int) -> tuple[Array, Array]:
        """Return the next state, and the u that is applied when r + C is demanded."""
        return advanced, clip(demand, *self.bounds(ny))

    def step(self, xc: Array, y: Array, setpoint: Array, r: Array) -> tuple[Array, Array]:
        """Return the next state and the applied u."""
        advanced, c = self._advance(xc, y, setpoint)
        # A `feedback` beside an own `step` describes that step, which may in turn call this one.
        if overrides(self, "feedback") and not overrides(self, "step"):
            c = self.feedback(xc, y, setpoint)
        return self._actuate(xc, advanced, r + c, y.shape[-1])

    def feedback(self, xc: Array, y: Array, setpoint: Array) -> Array:
        """Return C(setpoint, y), before r is added and the actuator limit applied."""
        return self._advance(xc, y, setpoint)[1]

    @property
    def pure(self) -> bool:
        """Whether it is known to depend on its arguments alone."""
        return is_builtin(self)

    def bounds(self, ny: int) -> np.ndarray:
        """Return `limits` as a (2, nu) array, low then high, infinite where there is none."""
        if ("bounds", ny) not in self._cache:
            pairs = np.reshape([-np.inf, np.inf] if self.limits is None else self.limits, (2, -1))
            self._cache["bounds", ny] = np.stack([per_channel("limits", side, self.inputs(ny)) for side in pairs])
        return self._cache["bounds", ny]

    def at(self, y: Any) -> "BuiltinController":
        """Return the controller with the gains that hold while the loop rests at y. Only a schedule changes them."""
        return self

    def without_limits(self) -> Self:
        """Return a copy with no limit, on a value or on a rate, and no dead band."""
        return self.replace(**self._LINEAR)

    def linear(self, ny: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return (a, b, c, d) of K: y -> -C, with no limit active. The loop is then K G under negative feedback."""
        free = self.without_limits()
        nc = len(free.init(np.zeros(ny), np.zeros(ny)))
        # The size matters only to a subclass that is not linear. A power of two costs no digit.
        probes = 2.0**-20 * np.eye(nc + ny + 1, nc + ny)
        y, r = probes[:, nc:], np.zeros((len(probes), self.inputs(ny)))
        xc, u = ((signal[:-1] - signal[-1]).T * 2.0**20 for signal in free.step(probes[:, :nc], y, 0 * y, r))
        return xc[:, :nc], xc[:, nc:], -u[:, :nc], -u[:, nc:]

    def to_control(self, ny: int = 1) -> Any:
        """Return `linear` as a python-control system, for margins and Bode plots."""
        import control

        return control.ss(*self.linear(ny), self.dt)

    def settings(self) -> dict[str, Any]:
        """Return the constructor's keywords, as plain numbers, lists and strings."""
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in self._settings.items()}

    def flat_settings(self) -> dict[str, Any]:
        """Return `settings`, with those of a cascade's loops under names such as "inner.kp", which `replace` takes."""
        return self.settings()

    def chosen_settings(self) -> dict[str, Any]:
        """Return the `settings` that differ from the defaults."""
        usual = inspect.signature(_kind(self)).parameters
        return {name: value for name, value in self.settings().items() if value != usual[name].default}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed."""
        twin = copy.copy(self)  # A subclass may have another constructor, and attributes of its own.
        _kind(self).__init__(twin, **(self._settings | changes))
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is _kind(self) or name in self.__dict__.get("_settings", ()):
            raise AttributeError(f"A controller is immutable; use controller.replace({name}=...).")
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return False
        ours, theirs = ({k: v for k, v in vars(c).items() if k not in ("_settings", "_cache")} for c in (self, other))
        return ours.keys() == theirs.keys() and all(np.array_equal(ours[name], theirs[name]) for name in ours)

    def __hash__(self) -> int:
        return hash((type(self), self.dt))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.chosen_settings().items())})"


def _kind(controller: BuiltinController) -> Any:
    """Return the built-in class that a controller is, or derives from."""
    return next(kind for kind in type(controller).__mro__ if kind.__module__.startswith(__package__))


def overrides(controller: BuiltinController, method: str) -> bool:
    """Return whether a subclass has a method of its own in place of the built-in one."""
    return getattr(type(controller), method) is not getattr(_kind(controller), method)


def is_builtin(controller: object) -> TypeGuard[BuiltinController]:
    """Return whether a controller runs the law that its settings state, and not one of a user's own."""
    return isinstance(controller, BuiltinController) and not any(
        overrides(controller, method) for method in ("init", "step", "feedback")
    )


def frozen_array(name: str, value: Any) -> np.ndarray:
    """Return a finite, read-only copy of a setting, with at most two axes."""
    array = finite(name, value)
    if array.ndim > 2:
        raise ValueError(f"{name} must have at most two axes; got shape {array.shape}.")
    array.flags.writeable = False
    return array


def magnitudes(name: str, value: Any, zero: bool = True) -> np.ndarray:
    """Return a setting that is a number or one per channel, after checking that it is positive, or with `zero` >= 0."""
    array = frozen_array(name, value)
    if array.ndim > 1 or np.any(array < 0 if zero else array <= 0):
        raise ValueError(f"{name} must be {'0 or more' if zero else 'positive'}, or one per channel; got {value!r}.")
    return array


def per_channel(name: str, value: np.ndarray, channels: int) -> np.ndarray:
    """Return a number, or one for each of the channels, as a (channels,) array."""
    if value.size not in (1, channels):
        raise ValueError(f"The controller has {channels} such channels, but {name} for {value.size}.")
    return np.full(channels, value)


def gain_matrix(name: str, gain: np.ndarray, ny: int) -> np.ndarray:
    """Return a gain as an (nu, ny) matrix."""
    matrix = gain * np.eye(ny) if gain.ndim == 0 else np.atleast_2d(gain)
    if matrix.shape[1] != ny:
        raise ValueError(f"{name} must be a number or have shape (nu, {ny}) for {ny} outputs; got {gain.shape}.")
    return matrix


def checked_limits(limits: Limits) -> np.ndarray | None:
    """Return `limits` as a read-only array, low then high."""
    return None if limits is None else sides("limits", limits)
