"""Noticing data that cannot identify the plant."""

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from metaici._util.differences import variation
from metaici._util.notes import PoorDataNote
from metaici.data.checks import stack
from metaici.data.episode import Episode, same_controller, saturated

REMEDY = "Record with a richer r or setpoint, such as steps of both signs and of several lengths."
UNEXCITED = "Neither r nor the setpoint varies, so the data show only how the loop leaves its start."
# Episodes shorter than this have no shape to judge, and longer ones are judged by this many first rows.
SHORTEST, LONGEST = 16, 20_000
LAGS = 8


def require_excitation(task: list[Episode]) -> None:
    """Refuse data in which u is a fixed linear function of y. A fit could only return the controller's inverse."""
    if any(episode.controller is not None for episode in task):
        u = stack(task, "u")
        y = np.concatenate([episode.y[: len(episode)] for episode in task])
        seen = ~np.isnan(y).any(axis=1)
        copied = _unexplained(u[seen], y[seen]) < 1e-4
    else:
        copied = _follows_y(max(task, key=len)[:LONGEST])
    if copied.any():
        raise ValueError(
            f"u[:, {copied.argmax()}] is a fixed linear function of y, so the data cannot tell the plant from its "
            f"controller. {REMEDY}"
        )


def shortcomings(task: list[Episode]) -> list[str]:
    """Return a warning for each lack of excitation: no moving reference, a single sine, or a mostly saturated u."""
    found, long = [], sorted((e for e in task if e.steps >= SHORTEST), key=len)[-8:]
    if is_unexcited(task):
        found.append(UNEXCITED)
    elif len(long) == min(len(task), 8) and _one_sine(long):
        found.append("The excitation is a single sine, which shows the plant at one frequency only.")
    limited = [e for e in task if getattr(e.own_controller, "limits", None) is not None]
    share = sum(saturated(e.controller, e.u, e.ny).sum() for e in limited) / sum(map(len, task))
    if share > 0.7:
        found.append(
            f"u is saturated in {share:.0%} of the rows, so the data hardly show its effect inside the limits."
        )
    return [PoorDataNote(f"{sentence} {REMEDY}") for sentence in found]


def _external_signals(episode: Episode) -> np.ndarray:
    """Return the signals that excite an episode: r and the setpoint, or u in open loop."""
    return episode.u if episode.controller is None else np.hstack([episode.r, episode.setpoint])


def is_unexcited(task: list[Episode]) -> bool:
    """Return whether all the episodes ran under one known controller, with r and the setpoint held."""
    if any(e.controller is None or not same_controller(e.controller, task[0].controller) for e in task):
        return False
    # An r that was derived from u holds the log's rounding.
    faint = stack(task, "r").std(axis=0) < 0.01 * stack(task, "u").std(axis=0)
    return bool(faint.all() and not np.ptp(stack(task, "setpoint"), axis=0).any())


def _one_sine(episodes: list[Episode]) -> bool:
    frequencies = []
    for episode in episodes:
        signals = _external_signals(episode)[:LONGEST]
        for column in signals.T[np.ptp(signals, axis=0) > 0]:
            size = scipy.fft.next_fast_len(32 * len(column), real=True)
            window = np.hanning(len(column))
            centred = column - np.average(column, weights=window)
            frequency = np.abs(scipy.fft.rfft(centred * window, size)).argmax() / size
            phase = 2 * np.pi * frequency * np.arange(len(column))
            wave = np.column_stack([np.sin(phase), np.cos(phase)])
            # The second pair of columns takes up the last error in the frequency.
            if _unexplained(column[:, None], np.hstack([wave, wave * phase[:, None]]))[0] > 0.05:
                return False
            frequencies.append(frequency)
    return bool(frequencies) and max(frequencies) < 1.1 * min(frequencies)


def _follows_y(episode: Episode) -> np.ndarray:
    """Return, for each input, whether a PID-like filter of y explains both its slow trend and its fast changes."""
    rows, fewest = len(episode) - LAGS, 4 * (LAGS + 2) * (episode.ny + episode.nu)
    if rows < fewest:
        return np.zeros(episode.nu, dtype=bool)
    y, u = episode.y_filled[: len(episode)], episode.u
    whole = ~sliding_window_view(np.isnan(episode.y[: len(episode)]).any(axis=1), LAGS + 1).any(axis=1)
    if whole.sum() < fewest:
        return np.zeros(episode.nu, dtype=bool)
    recent_y, recent_u = (sliding_window_view(a, LAGS + 1, axis=0) for a in (y, u))
    outputs, past, now = recent_y.reshape(rows, -1), recent_u[..., :-1].reshape(rows, -1), u[LAGS:]
    slow = np.column_stack([np.cumsum(y - y.mean(axis=0), axis=0)[LAGS:], np.arange(rows)])
    outputs, past, now, slow = (a[whole] for a in (outputs, past, now, slow))
    course = _unexplained(now, np.hstack([outputs, slow]))
    jumps = _unexplained(now, past)
    return (course < 0.05) & (jumps > 1e-4) & (_unexplained(now, np.hstack([past, outputs])) < 0.1 * jumps)


def _unexplained(signals: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    """Return the share of each signal's standard deviation that a linear regression with an offset leaves over."""
    if len(signals) <= regressors.shape[1] + 1:
        return np.ones(signals.shape[1])
    signals, regressors = ((a - a.mean(axis=0)) / variation(a) for a in (signals, regressors))
    return (signals - regressors @ np.linalg.lstsq(regressors, signals)[0]).std(axis=0)
