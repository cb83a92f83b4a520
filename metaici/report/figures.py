"""The report's plots. They hold no text of the user's, which stays in the page, where it is escaped."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from metaici.models.evaluation import Run, band
from metaici.report.dynamics import Dynamics
from metaici.report.residuals import ResidualTest

DATA, CLOSED, OPEN = "#a5aab2", "#0b62b5", "#d1660a"
# A line is drawn through about this many points.
POINTS = 1500


def _figure(columns: int, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(9.5, height), layout="constrained")
    axes = figure.subplots(1, columns)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="0.92")
    return figure, axes


def _embedded(figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def _line(panel: Any, time: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """A long signal is drawn through the extremes of each stretch, so that no peak is lost."""
    size = 2 * len(values) // POINTS + 1
    blocks = np.pad(values, (0, -len(values) % size), mode="edge").reshape(-1, size)
    kept = np.unique(size * np.arange(len(blocks)) + [blocks.argmin(axis=1), blocks.argmax(axis=1)]).clip(
        max=len(values) - 1
    )
    panel.plot(time[kept], _drawable(values[kept]), **style)


def _drawable(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < 1e15, values, np.nan)


def _band(panel: Any, x: np.ndarray, draws: Sequence[np.ndarray], colour: str) -> None:
    """The middle 90% of the draws. The axes keep the range that they have."""
    if len(draws) >= 10 and len(x):
        every, limits = len(x) // 500 + 1, panel.get_ylim()
        low, high = np.clip(band([draw[::every] for draw in draws], 0.9), -1e15, 1e15)
        panel.fill_between(x[::every], low, high, color=colour, alpha=0.2, lw=0)
        reach = (limits[1] - limits[0]) / 2
        panel.set_ylim(
            np.clip(low.min(), limits[0] - reach, limits[0]), np.clip(high.max(), limits[1], limits[1] + reach)
        )


@matplotlib.style.context("default")
def simulation(run: Run, draws: list[Run], symbol: str, channel: int) -> str:
    """One channel of "y" or "u": the data, and the model's runs with their bands."""
    figure, panel = _figure(1, 2.5)
    episode, closed = run.episode, run.episode.controller is not None
    time, logged = episode.dt * np.arange(len(episode.y)), getattr(episode, symbol)[:, channel]
    _line(panel, time, logged, color=DATA, lw=2, label="data")
    shown = {symbol: ("closed loop", CLOSED, "-")} if closed else {}
    if symbol == "y" and not (run.diverged and closed):
        shown["y_open_loop"] = ("open loop", OPEN, "--")
    if symbol == "y" and closed and np.ptp(episode.setpoint[:, channel]):
        _line(panel, time, episode.setpoint[:, channel], color="black", lw=0.7, ls=":", label="setpoint")
    for name, (label, colour, dash) in shown.items():
        _line(
            panel,
            time[run.warmup :],
            getattr(run, name)[:, channel],
            color=colour,
            lw=1,
            ls=dash,
            label=f"model, {label}",
        )
    # A run that strays must not flatten the data.
    reach = 1.5 * np.ptp(logged)
    if reach:
        panel.set_ylim(max(panel.get_ylim()[0], logged.min() - reach), min(panel.get_ylim()[1], logged.max() + reach))
    for name, (_, colour, _) in shown.items():
        own = time[run.warmup :][: len(getattr(run, name))]
        _band(panel, own, [getattr(draw, name)[:, channel] for draw in draws], colour)
    panel.set_xlabel("time, s")
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    return _embedded(figure)


@matplotlib.style.context("default")
def correlations(test: ResidualTest) -> str:
    """Both correlations of one output's error, each with the band in which chance would keep it."""
    figure, axes = _figure(2, 2.4)
    parts = (("With itself", test.auto, test.auto_bound), (f"With {test.driver}", test.cross, test.cross_bound))
    for panel, (title, values, bound) in zip(axes, parts, strict=True):
        if values is None:
            panel.set_visible(False)
            continue
        panel.axhspan(-bound, bound, color=DATA, alpha=0.25, lw=0)
        panel.vlines(np.arange(len(values)), 0, values, color=CLOSED, lw=2)
        panel.set(xlabel="lag, samples", title=title)
    return _embedded(figure)


@matplotlib.style.context("default")
def responses(dynamics: Dynamics, draws: list[Dynamics], pairs: list[tuple[int, int]]) -> list[str]:
    """For each (output, input): the step response, and the magnitude and phase, each with its band."""
    w = np.geomspace(
        min(1 / dynamics.duration, 0.5 / (dynamics.horizon * dynamics.dt)), 0.99 * np.pi / dynamics.dt, 200
    )
    time = dynamics.step(dynamics.horizon)[0]
    steps = np.array([each.step(dynamics.horizon)[1] for each in (dynamics, *draws)])
    gains = np.array([each.response(w) for each in (dynamics, *draws)])
    # A dead time turns the phase faster than unwrapping can follow, so it is taken out first.
    late = w[:, None, None] * np.nan_to_num(dynamics.dead_time)
    phases = np.unwrap(np.angle(gains[0] * np.exp(1j * late)), axis=0) - late + np.angle(gains * gains[0].conj())
    curves = [(time, steps), (w, 20 * np.log10(np.abs(gains) + 1e-30)), (w, np.degrees(phases))]
    found = []
    for i, j in pairs:
        figure, axes = _figure(3, 2.6)
        for panel, (x, values) in zip(axes, curves, strict=True):
            panel.plot(x, _drawable(values[0, :, i, j]), color=CLOSED)
            _band(panel, x, list(values[1:, :, i, j]), CLOSED)
        axes[0].set(title="Unit step", xlabel="time, s")
        for panel, title in zip(axes[1:], ("Magnitude, dB", "Phase, degrees"), strict=True):
            panel.set(title=title, xlabel="rad/s", xscale="log")
        found.append(_embedded(figure))
    return found
