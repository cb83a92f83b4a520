"""Faults of the measurement: a reading that is frozen, or so noisy that it wears the actuator."""

import numpy as np

from metaici._util.wording import duration, plain
from metaici.diagnosis.findings import Finding
from metaici.diagnosis.signals import LoopSignals

# A reading is frozen only if it keeps its value for this many rows.
FROZEN_ROWS = 30
# Noise is reported if it moves u by this share of its span, which is about the resolution of a good valve...
NOISE_IN_U = 0.003
# ...and makes up this share of the error's standard deviation.
NOISE_IN_ERROR = 0.5


def frozen_sensor(loop: LoopSignals) -> Finding | None:
    """Return a finding if y keeps one exact value far longer than elsewhere, and cannot have been at rest."""
    if not np.ptp(loop.y) and len(loop.y) >= FROZEN_ROWS:
        sentence = f"{loop.y_name} reads exactly {plain(loop.y[0], 6)} throughout the log."
        return Finding("frozen sensor", len(loop.y) * loop.dt, sentence)
    freezes = []
    for first, episode in zip(loop.starts, loop.episodes, strict=True):
        if rows := _longest_freeze(episode.y[: len(episode), loop.output], episode.u):
            freezes.append((len(rows), first + rows.start))
    if not freezes:
        return None
    length, start = max(freezes)
    when = f"for {duration(length * loop.dt)}, from {duration(start * loop.dt)} into the log"
    return Finding(
        "frozen sensor", length * loop.dt, f"{loop.y_name} stays at exactly {plain(loop.y[start], 6)} {when}."
    )


def _longest_freeze(y: np.ndarray, u: np.ndarray) -> range | None:
    """Return the longest run of equal values in y, if it is a freeze. u has the shape (rows, inputs)."""
    edges = np.concatenate([[0], np.flatnonzero(np.diff(y) != 0) + 1, [len(y)]])
    lengths = np.diff(edges)
    start, stop = edges[lengths.argmax()], edges[lengths.argmax() + 1]
    others = np.sort(lengths)[:-1]
    if stop - start < max(FROZEN_ROWS, 10 * np.quantile(others, 0.95) if len(others) else 0):
        return None
    steps = np.diff(y[edges[:-1]])
    # A reading that is noisy elsewhere cannot rest by chance.
    is_noisy = len(others) > 50 and np.mean(np.diff(np.sign(steps)) != 0) > 0.4 and others.mean() < 2
    u_moved = np.any(np.ptp(u[start:stop], axis=0) > 0.1 * np.ptp(u, axis=0))
    ends_in_jump = stop == len(y) or abs(y[stop] - y[stop - 1]) > 10 * np.nanmedian(np.abs(steps))
    return range(start, stop) if is_noisy or (u_moved and ends_in_jump) else None


def noisy_sensor(loop: LoopSignals) -> Finding | None:
    """Return a finding if noise makes up much of the error, and the controller passes it on to the actuator."""
    if not loop.stretches:
        return None
    in_y = white_noise([stretch.y for stretch in loop.stretches])
    in_u = white_noise([stretch.feedback for stretch in loop.stretches])
    spread = np.concatenate([stretch.error for stretch in loop.stretches]).std()
    if not (in_u > NOISE_IN_U * loop.span and in_y > NOISE_IN_ERROR * spread):
        return None
    sentence = f"{loop.y_name} is noisy: its noise of {plain(in_y, 2)} keeps {loop.u_name} moving by {plain(in_u, 2)}."
    return Finding("noisy sensor", in_y, sentence)


def white_noise(signals: list[np.ndarray]) -> float:
    """Return the standard deviation of the white noise on smooth signals, from the median of their second differences.

    Those have 6 times the variance of the noise, and the median of |x| is 0.6745 times a Gaussian's deviation.
    """
    return float(np.median(np.abs(np.concatenate([np.diff(signal, 2) for signal in signals]))) / (0.6745 * 6**0.5))
