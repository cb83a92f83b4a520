"""Two controllers in cascade."""

from typing import Any, Self

import numpy as np

from closedloop_envs.arrays import Array, join, namespace
from closedloop_envs.checks import same_period
from closedloop_envs.controllers.base import BuiltinController
from closedloop_envs.controllers.gain import Gain
from closedloop_envs.controllers.linear import LinearController
from closedloop_envs.controllers.pid import PID


class Cascade(BuiltinController):
    """Two loops in series, of which the outer one sets the setpoint of the inner one.

    u = inner(outer(setpoint, the other outputs), y[inner_output]).

    The plant has one input. The setpoint's channel `inner_output` is not used. The outer `limits` bound the inner
    setpoint, and the inner ones bound u. Each loop is a built-in controller, or its settings with its "type"; the
    outer one may itself be a cascade. The state is the outer loop's, then the inner loop's.
    """

    outer: BuiltinController
    inner: BuiltinController
    inner_output: int

    def __init__(
        self,
        outer: BuiltinController | dict[str, Any],
        inner: BuiltinController | dict[str, Any],
        *,
        inner_output: int = -1,
    ) -> None:
        if not isinstance(inner_output, int | np.integer):
            raise ValueError(f"inner_output must be the index of one output; got {inner_output!r}.")
        self._store(outer=_loop("outer", outer), inner=_loop("inner", inner), inner_output=int(inner_output))
        periods = [loop.dt for loop in (self.inner, self.outer) if loop.dt is not None]
        if periods and not same_period(periods[0], periods[-1]):
            raise ValueError(f"Both loops must have one sample time; got {periods}.")
        if getattr(self.outer, "feedforward", None) is not None:
            raise ValueError("Feedforward adds to u, so give it to the inner loop of a cascade.")
        self.__dict__.update(dt=periods[0] if periods else None, limits=self.inner.limits)

    @property
    def feedforward(self) -> np.ndarray | None:
        """The feedforward gain of the inner loop, which adds to u."""
        return getattr(self.inner, "feedforward", None)

    def settings(self) -> dict[str, Any]:
        loops = {"outer": self.outer, "inner": self.inner}
        described = {name: {"type": type(loop).__name__, **loop.settings()} for name, loop in loops.items()}
        return described | {"inner_output": self.inner_output}

    def flat_settings(self) -> dict[str, Any]:
        loops = {"outer": self.outer, "inner": self.inner}
        return {f"{name}.{key}": value for name, loop in loops.items() for key, value in loop.flat_settings().items()}

    def chosen_settings(self) -> dict[str, Any]:
        return super().chosen_settings() | {"outer": self.outer, "inner": self.inner}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed. "inner.kp" names a loop's setting; `limits` are the inner ones."""
        changes = {"inner.limits" if name == "limits" else name: value for name, value in changes.items()}
        for loop in ("outer", "inner"):
            if own := {name[6:]: changes.pop(name) for name in list(changes) if name.startswith(f"{loop}.")}:
                changes[loop] = _loop(loop, changes.get(loop, getattr(self, loop))).replace(**own)
        return super().replace(**changes)

    def without_limits(self) -> Self:
        return self.replace(outer=self.outer.without_limits(), inner=self.inner.without_limits())

    def inputs(self, ny: int) -> int:
        if ny < 2 or not -ny <= self.inner_output < ny:
            raise ValueError(f"A cascade needs two outputs or more, with output {self.inner_output} inside; got {ny}.")
        if (self.outer.bounds(ny - 1).shape[1], self.inner.bounds(1).shape[1]) != (1, 1):
            raise ValueError(f"Each loop of a cascade drives one signal: give the outer gains as vectors of {ny - 1}.")
        return 1

    def init(self, y0: Array, setpoint0: Array, u0: Array | None = None) -> Array:
        (y, measured), setpoint = self._split(y0), self._split(setpoint0)[0]
        # A loop that has been holding u0 has its inner output at the inner setpoint.
        outer = self.outer.init(y, setpoint, None if u0 is None else measured + 0 * u0)
        target = self.outer.step(outer, y, setpoint, namespace(y).zeros_like(measured))[1]
        return join(outer, self.inner.init(measured, target, u0))

    def _advance(self, xc: Array, y: Array, setpoint: Array) -> tuple[Any, Array]:
        (y, measured), setpoint, n = self._split(y), self._split(setpoint)[0], self._outer_states(xc)
        outer, target = self.outer.step(xc[..., :n], y, setpoint, namespace(y).zeros_like(measured))
        inner, c = self.inner._advance(xc[..., n:], measured, target)
        return (outer, inner), c

    def _actuate(self, xc: Array, advanced: Any, demand: Array, ny: int) -> tuple[Array, Array]:
        inner, u = self.inner._actuate(xc[..., self._outer_states(xc) :], advanced[1], demand, 1)
        return join(advanced[0], inner), u

    def _outer_states(self, xc: Array) -> int:
        if "inner states" not in self._cache:
            self._cache["inner states"] = len(self.inner.init(np.zeros(1), np.zeros(1)))
        return xc.shape[-1] - self._cache["inner states"]

    def _split(self, signal: Array) -> tuple[Array, Array]:
        """Return the outer loop's channels of a signal, and the inner loop's."""
        i = self.inner_output % signal.shape[-1]
        return join(signal[..., :i], signal[..., i + 1 :]), signal[..., i : i + 1]


KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Gain, PID, LinearController, Cascade)}


def _loop(name: str, given: Any) -> BuiltinController:
    if isinstance(given, dict) and given.get("type") in KINDS:
        return KINDS[given["type"]](**{key: value for key, value in given.items() if key != "type"})
    if type(given) not in KINDS.values():
        raise ValueError(f"The {name} loop must be one of {', '.join(KINDS)}, and no subclass; got {given!r}.")
    return given
