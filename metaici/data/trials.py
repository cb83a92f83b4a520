"""Trying a candidate control law against logged signals."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from metaici.data.arrays import bridge_gaps
from metaici.data.episode import Episode
from metaici.data.replay import anchored_replay, replay

# A law is judged on at most this many stretches of a log, each of at most this many rows.
STRETCHES, STRETCH_ROWS = 6, 1000


class Record(NamedTuple):
    """What a controller saw and did. All four have the same rows, and y may have NaN."""

    y: np.ndarray
    setpoint: np.ndarray
    r: np.ndarray
    u: np.ndarray

    @classmethod
    def of(cls, episode: Episode) -> "Record":
        nu = episode.nu - episode.disturbances
        return cls(episode.y[: len(episode)], episode.setpoint, episode.r[:, :nu], episode.u[:, :nu])

    def shifted(self, rows: int) -> "Record":
        """With u[k] taken from row k + `rows`."""
        size = len(self.u) - abs(rows)
        seen, done = slice(max(-rows, 0), max(-rows, 0) + size), slice(max(rows, 0), max(rows, 0) + size)
        return Record(self.y[seen], self.setpoint[seen], self.r[seen], self.u[done])


def telling(episodes: list[Episode], weights: list[np.ndarray]) -> list[Record]:
    """The stretches of the episodes in which `weights`, one number for each row, add up to the most."""
    found = []
    for episode, weight in zip(episodes, weights, strict=True):
        parts = -(-len(episode) // STRETCH_ROWS)
        columns = (np.array_split(signal, parts) for signal in (*Record.of(episode), weight))
        found += [(part.sum(), Record(*signals)) for *signals, part in zip(*columns, strict=True)]
    records = [record for _, record in sorted(found, key=lambda pair: -pair[0])[: 10 * STRETCHES]]
    starts = np.cumsum([0, *(len(record.u) for record in records)])
    return [record for record, start in zip(records, starts, strict=False) if start < STRETCHES * STRETCH_ROWS]


@dataclass(frozen=True, eq=False)
class Trial:
    """The hypothesis u[k + shift] = clip(r[k] + bias + C(gain setpoint, gain y)[k]), on some records.

    scale: for each input, the spread of u against which errors are measured.
    """

    records: list[Record]
    scale: np.ndarray
    controller: Any
    shift: int = 0
    bias: Any = 0.0
    gain: float = 1.0

    def but(self, **changes: Any) -> "Trial":
        return replace(self, **changes)

    @cached_property
    def aligned(self) -> list[Record]:
        """The records as the controller would have met them."""
        moved = (record.shifted(self.shift) for record in self.records if len(record.u) > abs(self.shift))
        return [Record(self.gain * y, self.gain * setpoint, r + self.bias, u) for y, setpoint, r, u in moved]

    @cached_property
    def errors(self) -> np.ndarray:
        """(u - the law's u) / scale, for every row and input."""
        with np.errstate(all="ignore"):
            parts = [record.u - anchored_replay(self.controller, *record).u for record in self.aligned]
        return np.concatenate(parts or [np.full((1, len(self.scale)), np.nan)]) / self.scale

    @cached_property
    def residual(self) -> float:
        """The rms of `errors`, on the worst input."""
        return _worst_rms(self.errors)

    @cached_property
    def rounding(self) -> float:
        """The residual that this law would leave if it were right, but had seen more digits than the log has."""
        rng, parts = np.random.default_rng(0), []
        for logged, setpoint, r, u in self.aligned:
            y = bridge_gaps(logged)
            xc0 = self.controller.init(y[0], setpoint[0], u[0] - r[0])
            finer = y + _last_digit(logged) * rng.uniform(-0.5, 0.5, y.shape)
            moved = replay(self.controller, xc0, finer, setpoint, r).u - replay(self.controller, xc0, y, setpoint, r).u
            parts.append(np.hypot(moved, _last_digit(u) / np.sqrt(12)))
        return _worst_rms(np.concatenate(parts) / self.scale)

    @property
    def excess(self) -> float:
        """The part of the residual that rounding does not account for."""
        return float(np.sqrt(max(self.residual**2 - self.rounding**2, 0.0)))


def _worst_rms(errors: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.sqrt(np.mean(errors**2, axis=0)), nan=np.inf, posinf=np.inf).max())


def _last_digit(signal: np.ndarray) -> np.ndarray:
    """The smallest step of each channel. Fewer than five levels are steps of the signal, and not of its digits."""
    steps = [np.diff(np.unique(column[~np.isnan(column)])) for column in signal.T]
    return np.array([step.min() if len(step) > 3 else 0.0 for step in steps])
