"""One unbroken record of a plant, with the controller that it ran under."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import positive, same_period  # noqa: F401
from closedloop_envs.controllers import Cascade, check_controller, count_inputs, is_builtin
from closedloop_envs.system import Controller
from metaici.data.arrays import bridge_gaps, held, hold_gaps, is_constant, signal
from metaici.data.disturbances import Widened, feedforward, widened
from metaici.data.replay import Replay, anchored_replay, replay


class Episode:
    """One unbroken record of a plant's inputs and outputs, with the controller that it ran under.

    At step k, y[k] is measured, and then u[k] = clip(r[k] + C(setpoint, y)[k]) is held for `dt`. Arrays are
    (time, channel) in your own units, and a 1-D array is one channel.

    y: the (T, ny) or (T + 1, ny) measured outputs. NaN marks a missing sample.
    u: the (T, nu) inputs that the plant received. For a system with no input, pass shape (T, 0). If u is left out it is
        computed from the controller, and `u_assumed` is True. NaN is filled in from the controller where that can be
        replayed, and otherwise with the previous value.
    r: the (T, nu) excitation that was added to the controller's output, or a constant.
    setpoint: the (T, ny) setpoint, or a constant.
    dt: the sample time, in seconds.
    controller: the feedback law, such as a `PID`. Without one, the record is taken as open-loop data.
    disturbance: (T, nd) measured signals that act on the plant. They become the last `disturbances` channels of u and
        of r. The attribute `controller` is then extended to those channels, and `own_controller` is the one that was
        passed.
    names: the names of the channels, such as {"y": ["temp"], "u": ["pwm"]}.

    With a controller, whichever of r and the setpoint is left out is 0. If both are left out, the setpoint is 0 and r =
    u - C(y), and rows with u at a limit count as open loop.

    An episode is immutable, and its arrays are read-only copies. `len(episode)` is T, and `episode[a:b]` is an episode.

        episode = metaici.Episode(temperature, power, setpoint=target, dt=1.0, controller=metaici.PID(2.0, 0.1))
    """

    y: np.ndarray
    y_filled: np.ndarray  # y with straight lines across its missing samples
    u: np.ndarray
    r: np.ndarray
    setpoint: np.ndarray
    closed: np.ndarray  # (T,): whether the loop was closed in each row
    dt: float
    controller: Any
    u_assumed: bool  # whether u was computed from the controller
    r_derived: bool  # whether r was computed as u - C(y)
    referenced: bool  # whether r or a setpoint was given
    manual: bool  # whether `split` found the controller switched off
    disturbances: int
    own_controller: Any
    names: dict[str, list[str]]

    def __init__(
        self,
        y: ArrayLike,
        u: ArrayLike | None = None,
        *,
        r: ArrayLike | None = None,
        setpoint: ArrayLike | None = None,
        dt: float,
        controller: Controller | None = None,
        disturbance: ArrayLike | None = None,
        names: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        outputs, dt = signal("y", y, gaps=True), positive("dt", dt)
        filled, ny = bridge_gaps(outputs), outputs.shape[1]
        if len(outputs) < 2:
            raise ValueError(f"y needs two rows or more; got {outputs.shape}. Arrays are (time, channel).")
        if u is None and (controller is None or (r is None and setpoint is None)):
            raise ValueError("u is missing. Pass u, or a controller with the r or setpoint that drove it.")
        given = {} if u is None else {"u": signal("u", u, gaps=True, optional=controller is None)}
        _check_rows(outputs, given)
        nu = given["u"].shape[1] if given else count_inputs(controller, ny, *np.shape(r)[1:2])  # type: ignore[arg-type]
        if isinstance(controller, Cascade) and setpoint is not None and not is_constant(setpoint, ny):
            check_controller(controller, ny, nu, dt)
            if (outer := signal("setpoint", setpoint, gaps=True)).shape[1] == ny - 1:
                setpoint = np.insert(outer, controller.inner_output % ny, 0.0, axis=1)
        optional = {"r": (r, nu), "setpoint": (setpoint, ny)}
        for name, (value, channels) in optional.items():
            if value is not None and not is_constant(value, channels):
                given[name] = hold_gaps(signal(name, value, gaps=True))
        rows = _check_rows(outputs, given)
        for name, (value, channels) in optional.items():
            given[name] = held(name, given.get(name, 0.0 if value is None else value), rows, channels)[:rows]
            if given[name].shape != (rows, channels):
                raise ValueError(f"{name} must have shape {(rows, channels)}; got {np.shape(value)}.")  # type: ignore[arg-type]

        measured = np.zeros((rows, 0)) if disturbance is None else hold_gaps(signal("disturbance", disturbance, True))
        if len(measured) not in (rows, len(outputs)):
            raise ValueError(f"disturbance must have the {rows} rows of u; got {measured.shape}.")
        measured, extra = measured[:rows], measured.shape[1]

        referenced = r is not None or setpoint is not None
        derived = controller is not None and not referenced
        closed = np.full(rows, controller is not None)
        if controller is None:
            given["u"] = hold_gaps(given["u"])
        else:
            check_controller(controller, ny, nu, dt)
            xc0 = controller.init(filled[0], given["setpoint"][0])
            added = given["r"] + feedforward(controller, measured, nu)
            if u is None:
                given["u"] = signal("u", replay(controller, xc0, filled, given["setpoint"], added).u)
            elif derived:
                given["u"] = hold_gaps(given["u"])
                given["r"] = replay(controller, xc0, filled, given["setpoint"], given["u"], True).r - added
                closed = ~saturated(controller, given["u"], ny)
            elif np.isnan(given["u"]).any():
                replayed_u = anchored_replay(controller, outputs, given["setpoint"], added, given["u"]).u
                given["u"] = signal("u", _fill_from(replayed_u, given["u"]))
        whole: Any = controller
        if extra:
            given |= {name: np.hstack([given[name], measured]) for name in ("u", "r")}
            whole = None if controller is None else widened(controller, ny, nu, extra)
        self._set(y=outputs, y_filled=filled, closed=closed, **given)
        self._set(
            dt=dt,
            controller=whole,
            u_assumed=u is None,
            r_derived=derived,
            referenced=referenced,
            manual=False,
            disturbances=extra,
            own_controller=controller,
            names=_names(names or {}, y=ny, u=nu, disturbance=extra),
        )

    def _set(self, **attributes: Any) -> None:
        """Set attributes of an episode that is still being built, and make the arrays among them read-only."""
        for name, value in attributes.items():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
            object.__setattr__(self, name, value)

    @property
    def steps(self) -> int:
        """The number of transitions from one y to the next."""
        return len(self.y) - 1

    @property
    def ny(self) -> int:
        """The number of outputs."""
        return self.y.shape[1]

    @property
    def nu(self) -> int:
        """The number of inputs."""
        return self.u.shape[1]

    @cached_property
    def replayed(self) -> Replay:
        """The controller's states, and the u that its law gives, along the logged signals.

        Where y is missing the law cannot be followed: u is the logged one, and the state is found afresh afterwards.
        """
        if self.controller is None:
            return Replay(np.zeros((len(self) + 1, 0)), self.r, self.u)
        y = self.y_filled if self.u_assumed or self.r_derived else self.y
        return anchored_replay(self.controller, y, self.setpoint, self.r, self.u)

    def __len__(self) -> int:
        return len(self.u)

    def __getitem__(self, rows: slice) -> Episode:
        if not isinstance(rows, slice):
            raise TypeError(f"An episode is indexed by a slice such as [10:50]; got {rows!r}.")
        start, stop, stride = rows.indices(len(self))
        if stride != 1 or stop <= start:
            raise ValueError(f"A slice must keep one or more consecutive rows of {len(self)}; got {rows}.")
        whole, part = self.replayed, copy.copy(self)
        inputs = {name: getattr(self, name)[start:stop] for name in ("u", "r", "setpoint", "closed")}
        outputs = slice(start, stop + len(self.y) - len(self))
        part._set(y=self.y[outputs], y_filled=self.y_filled[outputs], **inputs)
        part._set(replayed=Replay(whole.xc[start : stop + 1], part.r, whole.u[start:stop]))
        return part

    def transition(self, k: int) -> Episode:
        """Return the one-step episode from y[k] to y[k + 1]."""
        part = self[k : k + 1]
        part._set(y=self.y[k : k + 2], y_filled=self.y_filled[k : k + 2])
        return part

    def under(self, controller: Controller | None, *, bias: ArrayLike = 0.0) -> Episode:
        """Return the same signals under another controller, with `bias` added to r.

        A manual stretch stays open loop.
        """
        return self if self.manual else self._remake(0, len(self), controller, bias)

    def with_signals(self, **signals: ArrayLike) -> Episode:
        """Return a copy with the signals given by keyword replaced: `y`, `u`, `r`, `setpoint` or `disturbance`."""
        episode = self._remake(0, len(self), self.own_controller, **signals)
        episode._set(manual=self.manual)
        return episode

    def split(self, manual: ArrayLike) -> list[Episode]:
        """Split the episode where the loop switches between manual and automatic, and return the parts.

        manual: (T,) booleans, True in the rows where u was set by hand.

        Manual stretches are open-loop data. An automatic one finds its controller's state from its own rows,
        so it does not matter how the controller took over.
        """
        mode = np.asarray(manual)
        if mode.shape not in ((len(self),), (len(self.y),)) or not np.isin(mode, (0, 1)).all():
            raise ValueError(f"manual must be True or False for each of {len(self)} rows; got shape {mode.shape}.")
        mode, parts = mode[: self.steps].astype(bool), []
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(mode)) + 1), len(self)]):
            if np.isnan(self.y[start : stop + 1]).all(axis=0).any():  # Nothing was measured in this stretch.
                continue
            parts.append(self._remake(start, stop, None if mode[start] else self.own_controller))
            parts[-1]._set(manual=bool(mode[start]))
        return parts

    def _remake(
        self, start: int, stop: int, controller: Controller | None, bias: ArrayLike = 0.0, **changes: Any
    ) -> Episode:
        """Build a new episode from rows `start` to `stop`, under `controller` and with some signals replaced."""
        nu, rows = self.nu - self.disturbances, slice(start, stop)
        signals: dict[str, Any] = {
            "y": self.y[start : stop + 1],
            "u": None if self.u_assumed else self.u[rows, :nu],
            "r": self.r[rows, :nu] + bias if self.referenced else None,
            "setpoint": self.setpoint[rows] if self.referenced else None,
            "disturbance": self.u[rows, nu:] if self.disturbances else None,
        }
        return Episode(**signals | changes, dt=self.dt, controller=controller, names=self.names)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"An Episode is immutable; make a new one to change {name}.")

    def __repr__(self) -> str:
        return (
            f"Episode({self.steps} steps, ny={self.ny}, nu={self.nu}, dt={self.dt:g}, controller={self.controller!r})"
        )


def _fill_from(replayed_u: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Return u with its gaps filled from the controller's replayed output.

    The difference between the two is interpolated across each gap, so an inexact law leaves no notch in u.
    """
    return np.where(np.isnan(u), replayed_u + bridge_gaps(u - replayed_u), u)


def _check_rows(y: np.ndarray, inputs: dict[str, np.ndarray]) -> int:
    """Check that the inputs have as many rows as y or one fewer, and return their number of rows."""
    for name, array in inputs.items():
        if len(y) - len(array) not in (0, 1):
            raise ValueError(
                f"y must have as many rows as {name}, or one more; got y {y.shape} and {name} {array.shape}. "
                "Arrays are (time, channel)."
            )
    # A setpoint logged beside y may share its extra row.
    lengths = {name: len(a) for name, a in inputs.items() if name != "setpoint" or len(inputs) == 1}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"u and r must have the same number of rows; got {lengths}.")
    return min(lengths.values(), default=len(y))


def _names(names: Mapping[str, Sequence[str]], **sizes: int) -> dict[str, list[str]]:
    listed = {role: [given] if isinstance(given, str) else list(given) for role, given in names.items()}
    for role, size in sizes.items():
        if role in listed and len(listed[role]) != size:
            raise ValueError(f"names[{role!r}] must have one name for each of {size} channels; got {names[role]!r}.")
    return listed


def same_controller(a: Controller | None, b: Controller | None) -> bool:
    """Return whether two controllers are equal. One whose `==` raises, as it compares arrays, equals only itself."""
    try:
        return a is b or bool(a == b)
    except (ValueError, RuntimeError):
        return False


def saturated(controller: Any, u: np.ndarray, ny: int) -> np.ndarray:
    """Return a mask of the rows of u in which an input sits at a limit of a built-in controller."""
    own = controller.controller if isinstance(controller, Widened) else controller
    if not is_builtin(own):
        return np.zeros(len(u), dtype=bool)
    low, high = own.bounds(ny)
    return ((u[:, : len(low)] <= low) | (u[:, : len(low)] >= high)).any(axis=1)
