"""Correlation tests on what a model's simulation leaves unexplained.

Under feedback the error correlates with u even for a perfect model. So it is tested against what came from outside
the loop: r and the setpoint's changes, or u in open loop.
"""

from typing import NamedTuple

import numpy as np
import scipy.signal
import scipy.stats

from metaici.models.evaluation import Run

LAGS = 40


class ResidualTest(NamedTuple):
    """Of one output's simulation error, at lags 0 to LAGS."""

    auto: np.ndarray
    auto_bound: float  # for white noise
    cross: np.ndarray | None  # with the outside signal that it follows most; None if none of them moves
    cross_bound: float  # for noise of the error's own colour
    driver: str

    @property
    def passes(self) -> bool | None:
        """Whether the error is unrelated to the outside signals."""
        return None if self.cross is None else bool(np.abs(self.cross).max() <= self.cross_bound)

    @property
    def white(self) -> bool:
        return bool(np.abs(self.auto[1:]).max() <= self.auto_bound)


def residual_tests(runs: list[Run]) -> list[ResidualTest | None]:
    """One test for each output, at a false-alarm rate of 1% each. None where the run diverged or is too short."""
    closed = [run for run in runs if run.episode.controller is not None]
    usable = [run for run in closed or runs if len(run.u) > LAGS and (closed or not run.diverged)]
    errors = [(run.episode.y[run.warmup :] - run.y)[:-1] for run in usable]
    outside: dict[str, list[np.ndarray]] = {}
    for run in usable:
        e, rows = run.episode, slice(run.warmup, run.episode.steps)
        changes = np.diff(e.setpoint, axis=0, prepend=e.setpoint[:1])
        signals = {"r": e.r, "the setpoint's changes": changes} if closed else {"u": e.u}
        for name, signal in signals.items():
            for i, channel in enumerate(signal[rows].T):
                outside.setdefault(name + f" [{i}]" * (signal.shape[1] > 1), []).append(channel)
    moving = {name: parts for name, parts in outside.items() if any(np.ptp(part) for part in parts)}
    return [_test([error[:, i] for error in errors], moving) for i in range(runs[0].episode.ny)]


def _test(error: list[np.ndarray], outside: dict[str, list[np.ndarray]]) -> ResidualTest | None:
    if not error or not all(np.abs(part).max() < 1e100 for part in error) or not any(map(np.ptp, error)):
        return None
    rows, auto = sum(map(len, error)), _correlation(error, error)
    quantile = float(scipy.stats.norm.isf(0.005 / (LAGS + 1) / max(len(outside), 1)))
    tests = [ResidualTest(auto[: LAGS + 1], quantile / np.sqrt(rows), None, 0.0, "")]
    for name, signal in outside.items():
        # Bartlett: the variance of a cross-correlation is the sum of the product of both autocorrelations, over N.
        variance = max(2 * np.dot(auto, _correlation(signal, signal)) - 1, 0.25) / rows
        cross = _correlation(error, signal)[: LAGS + 1]
        tests.append(tests[0]._replace(cross=cross, cross_bound=quantile * np.sqrt(variance), driver=name))
    return max(tests, key=lambda test: -1 if test.cross is None else np.abs(test.cross).max() / test.cross_bound)


def _correlation(later: list[np.ndarray], earlier: list[np.ndarray]) -> np.ndarray:
    """corr(later[k + lag], earlier[k]) within episodes, for lags from 0 to a quarter of the longest."""
    total, power = np.zeros(max(LAGS + 1, max(map(len, later)) // 4)), np.zeros(2)
    for a, b in zip(later, earlier, strict=True):
        a, b = a - a.mean(), b - b.mean()
        part = scipy.signal.correlate(a, b)[len(b) - 1 :][: len(total)]
        total[: len(part)] += part
        power += a @ a, b @ b
    return total / np.sqrt(power.prod())
