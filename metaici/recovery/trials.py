"""Trying a candidate control law against logged signals."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.controllers import Cascade
from metaici.data.arrays import bridge_gaps
from metaici.data.disturbances import feedforward
from metaici.data.episode import Episode
from metaici.data.repeats import update_period, update_rows
from metaici.data.replay import ANCHOR_ROWS, anchored_replay, quiet_cuts, replay

# A law is judged on at most this many stretches of a log, each of about this many rows.
STRETCHES, STRETCH_ROWS = 6, 1000
# Residuals below the first are all alike. Rounding and a sensor's curvature leave up to the second.
EXACT, SLIGHT = 1e-6, 0.02
# A law is clearly better than another if its residual is this many times smaller.
BETTER = 2.5
# What a term or a setting adds to the `misfit` of a law.
PRICE = 0.05
# A controller that steps n times in each row has summed (n - 1) / 2n of a row's error less than the rows suggest.
# n does not show in the log. That share runs from 0.25 to 0.5.
UNSEEN = 0.4


class Record(NamedTuple):
    """What a controller saw and did. All five have the same rows, and y may have NaN."""

    y: np.ndarray
    setpoint: np.ndarray
    r: np.ndarray
    u: np.ndarray
    measured: np.ndarray  # the disturbances

    @classmethod
    def of(cls, episode: Episode) -> "Record":
        nu = episode.nu - episode.disturbances
        return cls(episode.y[: len(episode)], episode.setpoint, episode.r[:, :nu], episode.u[:, :nu], episode.u[:, nu:])

    def shift(self, rows: int) -> "Record":
        """Return the record with u[k] taken from row k + `rows`."""
        size = len(self.u) - abs(rows)
        seen, done = slice(max(-rows, 0), max(-rows, 0) + size), slice(max(rows, 0), max(rows, 0) + size)
        return Record(self.y[seen], self.setpoint[seen], self.r[seen], self.u[done], self.measured[seen])

    def at_updates(self, period: int) -> "Record":
        """Return only the rows in which a controller that runs once in `period` rows has set u."""
        if period == 1:
            return self
        rows = update_rows(self.u, period)
        return Record(*(signal[rows] for signal in self))


def with_sample_time(controller: Any, dt: float) -> Any:
    """Return a built-in controller with the same gains per unit of time, at another sample time."""
    if isinstance(controller, Cascade):
        return controller.replace(
            **{name: with_sample_time(getattr(controller, name), dt) for name in ("outer", "inner")}
        )
    return controller if controller.dt is None else controller.replace(dt=dt)


def busiest_stretches(episodes: list[Episode], weights: list[np.ndarray]) -> list[Record]:
    """Return the stretches of the episodes in which `weights`, one number for each row, add up to the most."""
    # Where the controller is slower than the log, it takes more rows to see as many of its steps.
    longest, pieces = STRETCH_ROWS * min(update_period([Record.of(e).u for e in episodes]), 10), []
    for i, weight in enumerate(weights):
        cuts = np.linspace(0, len(weight), -(-len(weight) // longest) + 1).astype(int)
        record = Record.of(episodes[i])
        cuts = quiet_cuts(cuts, np.hstack([record.setpoint, record.measured]), int(cuts[1]))
        pieces += [(weight[start:stop].sum(), i, start, stop) for start, stop in pairwise(cuts)]
    pieces = sorted(pieces, key=lambda piece: -piece[0])[: 10 * STRETCHES]
    rows = np.cumsum([stop - start for *_, start, stop in pieces])
    stretches: list[list[int]] = []
    for i, start, stop in sorted(piece[1:] for piece in pieces[: np.searchsorted(rows, STRETCHES * longest) + 1]):
        if stretches and (stretches[-1][0], stretches[-1][2]) == (i, start):
            stretches[-1][2] = stop
        else:
            stretches.append([i, start, stop])
    return [Record(*(signal[start:stop] for signal in Record.of(episodes[i]))) for i, start, stop in stretches]


@dataclass(frozen=True, eq=False)
class Trial:
    """The hypothesis u[k + shift] = clip(r[k] + bias + C(gain setpoint, gain y)[k]), on some records.

    scale: for each input, the spread of u against which errors are measured.
    slow: the log has only some of the steps of this PID, whose integrator therefore cannot be followed for long.
    period: the controller runs only once in this many rows. It is given with the log's sample time all the same.
    """

    records: list[Record]
    scale: np.ndarray
    controller: Any
    shift: int = 0
    bias: Any = 0.0
    gain: float = 1.0
    slow: bool = False
    period: int = 1

    def but(self, **changes: Any) -> "Trial":
        return replace(self, **changes)

    @cached_property
    def aligned(self) -> list[Record]:
        """The records as the controller would have met them."""
        moved = (record.shift(self.shift) for record in self.records if len(record.u) > abs(self.shift))
        moved = (kept for record in moved if len((kept := record.at_updates(self.period)).u))
        return [Record(self.gain * y, self.gain * setpoint, r + self.bias, u, d) for y, setpoint, r, u, d in moved]

    @cached_property
    def law(self) -> Any:
        """The controller as it steps from one of the `aligned` rows to the next."""
        if self.period == 1 or self.controller.dt is None:
            return self.controller
        return with_sample_time(self.controller, self.period * self.controller.dt)

    @property
    def anchor_rows(self) -> int:
        """After how many rows the controller's state is found afresh."""
        return ANCHOR_ROWS // 10 if self.slow else ANCHOR_ROWS

    @cached_property
    def errors(self) -> np.ndarray:
        """(u - the law's u) / scale, for every row and input."""
        return self._errors(self.anchor_rows)

    @property
    def local_errors(self) -> np.ndarray:
        """Return the errors in u with the controller's state estimated anew often, so that they stay
        near their cause.
        """
        return self._errors(ANCHOR_ROWS // 10)

    def _errors(self, anchor_rows: int) -> np.ndarray:
        law, parts = self.law, []
        if self.slow:
            law = law.replace(kp=law.kp - UNSEEN * law.dt * law.ki)
        with np.errstate(all="ignore"):
            for y, setpoint, r, u, measured in self.aligned:
                added = r + feedforward(law, measured, u.shape[1])
                parts.append(u - anchored_replay(law, y, setpoint, added, u, anchor_rows).u)
        return np.concatenate(parts or [np.full((1, len(self.scale)), np.nan)]) / self.scale

    @cached_property
    def residual(self) -> float:
        """The rms of `errors`, on the worst input."""
        return _worst_rms(self.errors)

    @cached_property
    def rounding(self) -> float:
        """The residual that this law would leave if it were right, but had seen more digits than the log has."""
        law, copies = self.law, []
        for record in self.aligned:
            (y, setpoint, r, u, measured), rng = unround(record), np.random.default_rng(1)
            added = r + feedforward(law, measured, u.shape[1])
            lawful = replay(law, law.init(y[0], setpoint[0], u[0] - added[0]), y, setpoint, added).u
            copies.append(record._replace(u=lawful + last_digit(u) * rng.uniform(-0.5, 0.5, u.shape)))
        return Trial(copies, self.scale, law).residual

    @property
    def explained(self) -> bool:
        """Whether the law leaves little more than the log's rounding."""
        digit = last_digit(np.concatenate([record.u for record in self.records])) / np.sqrt(12) / self.scale
        return self.residual < EXACT or is_rounding(self.residual, digit.max(), self.rounding)

    @property
    def excess(self) -> float:
        """The part of the residual that rounding does not account for."""
        return float(np.sqrt(max(self.residual**2 - self.rounding**2, 0.0)))


def _worst_rms(errors: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.sqrt(np.mean(errors**2, axis=0)), nan=np.inf, posinf=np.inf).max())


def is_rounding(residual: float, of_u: float, of_all: float) -> bool:
    """Return whether rounding explains a residual: that of u alone, or that of all the signals."""
    return residual < 1.3 * of_u + EXACT or 0.6 * of_all < residual < 1.5 * of_all


def misfit(residual: float, explained: bool) -> float:
    """Return the cost of a residual, against which each term of a law has to pay its `PRICE`.

    Where the best law explains the log down to its rounding, a term pays if it cuts a slight residual by 5 to 20%.
    Otherwise it may be fitting a sensor's curvature, and must cut it to a third.
    """
    if explained:
        return float(np.log(np.hypot(residual, SLIGHT / 4)) + np.log(residual + EXACT) / 4)
    return float(np.log(np.hypot(residual, SLIGHT)) + PRICE * np.log(residual + EXACT))


def wanders(errors: np.ndarray) -> bool:
    """Return whether errors drift like a random walk, as they do if an integrator sums samples that the log lacks."""
    return len(errors) > 40 and bool(np.std(errors[20:] - errors[:-20]) > 1.25 * np.std(np.diff(errors)))


def free_rows(records: list[Record]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return which cells of u are not at its extremes, which are not reached at its top speed, and that (nu,) step.

    A top speed is a step that recurs in two rows running, or often. An input without one has an infinite step.
    """
    u = np.concatenate([record.u for record in records])
    owner = np.repeat(np.arange(len(records)), [len(record.u) for record in records])
    hurried, strides = np.zeros(u.shape, dtype=bool), np.full(u.shape[1], np.inf)

    def change(signal: np.ndarray, span: int) -> np.ndarray:
        return (signal[span:] - signal[:-span]) * (owner[span:] == owner[:-span])

    for i, (signal, digit) in enumerate(zip(u.T, last_digit(u), strict=True)):
        # A step of a few digits says little, so the speed is then taken over several rows.
        span = int(np.clip(np.ceil(4 * digit / (np.abs(change(signal, 1)).max(initial=0) + 1e-30)), 1, 8))
        steps = change(signal, span)
        fastest = np.abs(steps) >= np.abs(steps).max(initial=0) * (1 - 1e-6) - 1.01 * digit
        recurs = fastest.sum() > 2 or np.any(fastest[1:] & fastest[:-1] & (steps[1:] * steps[:-1] > 0))
        if recurs and np.abs(steps[fastest]).min() > 1.5 * digit:
            hurried[1:, i] = np.convolve(fastest, np.ones(span)) > 0
            strides[i] = np.abs(steps[fastest]).mean() / span
    return (u > u.min(axis=0)) & (u < u.max(axis=0)), ~hurried, strides


def unround(record: Record) -> Record:
    """Return the record with its gaps bridged, and with random digits for those that y, the setpoint and d lost."""
    rng = np.random.default_rng(0)

    def finer(signal: np.ndarray, digit: np.ndarray) -> np.ndarray:
        # A value that is held loses the same digits in every row.
        held = np.cumsum(np.diff(signal, axis=0, prepend=0) != 0, axis=0)
        return signal + digit * np.take_along_axis(rng.uniform(-0.5, 0.5, (len(held) + 1, len(digit))), held, axis=0)

    y, digit = bridge_gaps(record.y), last_digit(record.y)
    # A setpoint with few decimals is as it was typed.
    typed = np.isclose(record.setpoint, record.setpoint.round(1), rtol=1e-12, atol=0).all(axis=0)
    return record._replace(
        y=y + digit * rng.uniform(-0.5, 0.5, y.shape),
        setpoint=finer(record.setpoint, np.minimum(digit, last_digit(record.setpoint, 2)) * ~typed),
        measured=finer(record.measured, last_digit(record.measured, fewest=30)),
    )


def last_digit(signal: np.ndarray, fewest: int = 5) -> np.ndarray:
    """Return the smallest step of each channel, or 0 if it has so few levels that they are not those of rounding."""
    steps = [np.diff(np.unique(column[~np.isnan(column)])) for column in signal.T]
    return np.array([step.min() if len(step) >= fewest - 1 else 0.0 for step in steps])
