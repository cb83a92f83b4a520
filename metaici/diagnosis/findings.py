"""What is wrong with a loop: its valve, its sensor or its tuning."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import scipy.fft

from metaici._util.errors import FitWarning
from metaici.data.checks import as_task, stack
from metaici.data.episode import Episode
from metaici.estimation.valve import Valve, valve_of_loop
from metaici.models.fitting import fit
from metaici.models.model import Model
from metaici.tuning.proposal import Proposal, Request

# Each kind of finding, worst first.
KINDS = ("frozen sensor", "stiction", "backlash", "aggressive", "oscillation", "saturation", "sluggish", "noisy sensor")
# The Ms from which a tuning is aggressive, and the factor on the error after a load from which it is sluggish.
AGGRESSIVE, SLUGGISH = 2.0, 3.0
# The share of the rows at a limit, and the share of u's spread that noise makes up, from which they are reported.
SATURATED, NOISY = 0.1, 0.3


class Finding(NamedTuple):
    """One fault. `size` is in seconds and the log's units:

    "oscillation": its period; "stiction": how far u is from the stem when that slips; "backlash": the play;
    "saturation": the share of the rows at a limit; "frozen sensor": for how long; "noisy sensor": the noise's
    standard deviation; "aggressive": Ms; "sluggish": the error after a load, over that with the proposed gains.
    """

    kind: str
    size: float
    sentence: str

    def __str__(self) -> str:
        return self.sentence


def diagnose(episodes: Episode | Iterable[Episode], *, model: Model | None = None) -> list[Finding]:
    """The faults that the logs of one plant show, worst first. An empty list is a healthy loop, as far as they show.

    The tuning is judged on `model`, or else on one that is fitted here. That needs a known PID, Gain or Cascade, and
    data that settle the model. The valve is judged in loops with one input and one output.
    """
    task, proposal = as_task(episodes), None
    if any(episode.controller is not None for episode in task):
        with suppress(ValueError), warnings.catch_warnings(action="ignore", category=FitWarning):
            proposal = Proposal.of(model or fit(task, progress=False), Request())
    return findings(task, valve_of_loop(task), proposal)


def findings(task: list[Episode], valve: Valve | None, proposal: Proposal | None) -> list[Finding]:
    """`diagnose`, with the valve and a proposal at hand."""
    found = [*_valve(valve), *_saturation(task)]
    for i, name in enumerate(
        task[0].names.get("y") or ["y" if task[0].ny == 1 else f"y[{i}]" for i in range(task[0].ny)]
    ):
        found += [*_oscillation(task, i, name), *_frozen(task, i, name), *_noise(task, i, name)]
    if proposal is not None:
        found += _tuning(proposal, any(finding.kind == "oscillation" for finding in found))
    return sorted(found, key=lambda finding: KINDS.index(finding.kind))


def _valve(valve: Valve | None) -> Iterator[Finding]:
    if valve:
        size = valve.band if valve.kind == "stiction" else 2 * valve.band - valve.slip
        yield Finding(
            valve.kind, size, f"{valve} Retuning will not cure that: have the valve or its positioner serviced."
        )


def _tuning(proposal: Proposal, oscillates: bool) -> Iterator[Finding]:
    present, proposed = (proposal.performance.get(name) for name in ("present", "proposed"))
    if present is None or proposed is None or not proposal.tuner.scenarios.model.has_posterior:
        return
    if np.isinf(present.ms) and not oscillates:  # Then it is the model that is wrong.
        return
    # It is aggressive only if it is so for most of the plants that the log allows.
    peaks = proposal.tuner.uncertainty.loops(proposal.present)[0].peak
    if min(present.ms, np.quantile(peaks, 0.1, method="lower")) > AGGRESSIVE:
        margin = "is unstable" if np.isinf(present.ms) else f"has Ms {present.ms:.2g}, where 1.2 to 2 is usual"
        yield Finding("aggressive", present.ms, f"The tuning is aggressive: on the model, the loop {margin}.")
    elif (ratio := present.load_error / proposed.load_error) > SLUGGISH:
        sentence = (
            f"The tuning is sluggish: on the model, a load leaves {ratio:.2g} times the error that safe gains would."
        )
        yield Finding("sluggish", ratio, sentence)


def _saturation(task: list[Episode]) -> Iterator[Finding]:
    """A limit shows as a value at the end of u's range that u keeps while y moves, so no controller is needed."""
    automatic = [episode for episode in task if episode.referenced and not episode.manual]
    if not automatic:
        return
    u, names = stack(automatic, "u"), task[0].names.get("u")
    for i, column in enumerate(u.T[: u.shape[1] - task[0].disturbances]):
        shares = {end: np.mean(column == end) for end in (column.min(), column.max())}
        ends = [end for end, share in shares.items() if share > SATURATED / 4 and _is_limit(automatic, i, end)]
        if (share := float(sum(shares[end] for end in ends))) > SATURATED:
            name, at = (
                names[i] if names else "u" if u.shape[1] == 1 else f"u[{i}]",
                " or ".join(f"{e:.4g}" for e in ends),
            )
            yield Finding(
                "saturation",
                share,
                f"{name} is at its limit, {at}, in {share:.0%} of the rows. Retuning does nothing there.",
            )


def _is_limit(task: list[Episode], channel: int, end: float) -> bool:
    controller = task[-1].own_controller
    if hasattr(controller, "bounds"):
        return bool(np.isclose(controller.bounds(task[0].ny)[:, channel], end, rtol=1e-3).any())
    held = [(e.setpoint - e.y_filled[: len(e)])[e.u[:, channel] == end] for e in task]
    return bool(np.ptp(np.concatenate(held), axis=0).any())


def _oscillation(task: list[Episode], channel: int, name: str) -> Iterator[Finding]:
    """Thornhill's test: the zeros of the error's autocorrelation are evenly spaced, and it swings well beyond them."""
    episode = max(task, key=lambda each: (not each.manual, len(each)))
    y, setpoint = episode.y_filled[: len(episode), channel], episode.setpoint[:, channel]
    error, changes = setpoint - y, np.flatnonzero(np.diff(setpoint))
    # The answers to evenly spaced changes of the setpoint are no oscillation, so they are clipped.
    error = (error - np.median(error)).clip(*np.quantile(error - np.median(error), [0.1, 0.9]))
    if len(error) < 40 or not error.any():
        return
    size = scipy.fft.next_fast_len(2 * len(error), real=True)
    power = abs(scipy.fft.rfft(error - error.mean(), size)) ** 2
    power[: 3 * size // len(error)] = 0  # Fewer than three cycles are a drift.
    correlation = scipy.fft.irfft(power, size)[: len(error) // 2]
    # White noise adds to lag 0 alone.
    correlation = correlation[1:] / max(correlation[1], 0.3 * correlation[0], 1e-300)
    zeros = np.flatnonzero(np.diff(correlation > 0))[:7]
    if len(zeros) < 5:
        return
    period, peak = 2 * np.diff(zeros).mean(), correlation[zeros[1] : zeros[2] + 1].max()
    if 3 * np.diff(zeros).std() > period / 2 or peak < 0.4 or -correlation[zeros[0] : zeros[1] + 1].min() < 0.4:
        return
    longest = np.diff(changes, prepend=0, append=len(y)).max()
    if len(changes) and (_follows(setpoint, period) or 2 * period > longest > 10):
        return
    swing = float(np.ptp(error)) / 2 / np.sin(0.4 * np.pi)
    yield Finding(
        "oscillation",
        period * episode.dt,
        f"{name} oscillates by about {swing:.2g}, with a period of {period * episode.dt:.3g} s.",
    )


def _follows(setpoint: np.ndarray, period: float) -> bool:
    """Whether the setpoint itself repeats with about this period."""
    power = abs(np.fft.rfft(setpoint - setpoint.mean())) ** 2
    near = abs(np.arange(len(power)) - len(setpoint) / period) <= 1 + 0.15 * len(setpoint) / period
    return bool(power[near].sum() > 0.1 * power.sum())


def _frozen(task: list[Episode], channel: int, name: str) -> Iterator[Finding]:
    """A reading that stays exactly as it is, far longer than it does elsewhere, while u moves or y then jumps."""
    found = []
    for episode in task:
        y, u = episode.y[: len(episode), channel], episode.u
        edges = np.concatenate([[0], np.flatnonzero(np.diff(y) != 0) + 1, [len(y)]])
        lengths, steps = np.diff(edges), abs(np.diff(y)[edges[1:-1] - 1])
        start, stop = edges[lengths.argmax()], edges[lengths.argmax() + 1]
        others = np.sort(lengths)[:-1]
        if stop - start < max(30, 10 * np.quantile(others, 0.95) if len(others) else 0):
            continue
        moved = np.any(np.ptp(u[start:stop], axis=0) > 0.1 * np.ptp(u, axis=0))
        jumps = stop < len(y) and abs(y[stop] - y[stop - 1]) > 10 * np.nanmedian(steps)
        # A reading that is noisy elsewhere cannot rest by chance.
        flickers = (
            len(others) > 50 and np.mean(np.diff(np.sign(np.diff(y[edges[:-1]]))) != 0) > 0.4 and others.mean() < 2
        )
        if flickers or (moved and (jumps or stop == len(y))):
            found.append((stop - start, start, y[start]))
    if found:
        rows, start, value = max(found)
        time = float(rows * task[0].dt)
        sentence = (
            f"{name} stays at exactly {value:.6g} for {time:.3g} s, from row {start}. Check the sensor and its range."
        )
        yield Finding("frozen sensor", time, sentence)


def _noise(task: list[Episode], channel: int, name: str) -> Iterator[Finding]:
    """Noise counts once it makes up much of what both y and u do, and so wears the valve."""

    def white(signals: list[np.ndarray]) -> tuple[float, float]:
        curvature = np.concatenate([np.diff(signal, 2) for signal in signals])
        size = float(np.nanmedian(abs(curvature))) / (0.6745 * 6**0.5) if np.isfinite(curvature).any() else 0.0
        return size, size / (np.nanstd(np.concatenate(signals)) + 1e-300)

    driven = range(task[0].nu - task[0].disturbances)
    (size, in_y), in_u = (
        white([e.y[:, channel] for e in task]),
        max(white([e.u[:, i] for e in task])[1] for i in driven),
    )
    if in_u > NOISY and in_y > NOISY / 3:
        sentence = f"{name} is noisy: its noise of {size:.2g} makes up {min(in_u, 1):.0%} of u's spread. Filter it."
        yield Finding("noisy sensor", size, sentence)
