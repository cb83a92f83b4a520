"""The report's plots, as SVG images. A browser runs nothing inside an image, and the user's names stay plain text."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from metaici.models.evaluation import Run, band
from metaici.models.linearization import LinearPlant
from metaici.report.dynamics import Dynamics, step_response
from metaici.report.rendering import envelope
from metaici.report.residuals import TOLERANCE, ResidualTest

DATA, CLOSED, OPEN = "#a5aab2", "#0b62b5", "#d1660a"
# A line is drawn through about this many points.
POINTS = 1500


@contextmanager
def style() -> Iterator[None]:
    """Use Matplotlib's defaults in place of the user's settings. The browser draws the text, in any script."""
    own = {
        "svg.fonttype": "none",
        "svg.hashsalt": "metaici",
        "text.parse_math": False,
        "axes.formatter.useoffset": False,
    }
    with matplotlib.style.context(["default", own]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _figure(height: float, rows: int = 1, wide: bool = False) -> tuple[Figure, Any]:
    """Return a figure and its axes. A narrow one fits a phone. The margins are fixed, since fitting them is slow."""
    figure, width = Figure(figsize=(9.5 if wide else 4.7, height)), 9.5 if wide else 4.7
    margins = {"left": 0.8 / width, "right": 1 - 0.15 / width, "bottom": 0.5 / height, "top": 1 - 0.35 / height}
    axes = figure.subplots(rows, sharex=True, gridspec_kw=margins | {"hspace": 0.12})
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="0.92")
        panel.locator_params(nbins=5)
    return figure, axes


def _name(text: str) -> str:
    """Return a name cut short enough for an axis, and without the characters that XML cannot hold."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= 24 else f"{text[:14]}\u2026{text[-9:]}"


def _time_unit(seconds: float) -> tuple[str, float]:
    """Return the name and the length of the unit for an axis that spans this time."""
    return ("h", 3600.0) if seconds >= 10_800 else ("s", 1.0)


def _legend(panel: Any) -> None:
    panel.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=4, frameon=False, borderaxespad=0, columnspacing=1)


def _log_axis(panel: Any, label: str) -> None:
    panel.set(xscale="log", xlabel=label)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.minorticks_off()


def _embedded(figure: Figure) -> str:
    """Return the figure as the data URL of an SVG image."""
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def _line(panel: Any, time: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """Draw a signal, thinned to about POINTS points."""
    kept = envelope(values, POINTS)
    panel.plot(time[kept], _drawable(values[kept]), **style)


def _drawable(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < 1e15, values, np.nan)


def _band(panel: Any, x: np.ndarray, draws: Sequence[np.ndarray], colour: str) -> None:
    """Shade the middle 90% of the draws. The axes keep the range that they have."""
    if len(draws) >= 10 and len(x):
        every, limits = len(x) // 500 + 1, panel.get_ylim()
        low, high = np.clip(band([draw[::every] for draw in draws], 0.9), -1e15, 1e15)
        panel.fill_between(x[::every], low, high, color=colour, alpha=0.2, lw=0)
        reach = (limits[1] - limits[0]) / 2
        panel.set_ylim(
            np.clip(low.min(), limits[0] - reach, limits[0]), np.clip(high.max(), limits[1], limits[1] + reach)
        )


def simulation(run: Run, draws: list[Run], symbol: str, channel: int, label: str) -> str:
    """Plot one channel of "y" or "u": the data, and the model's runs with their bands."""
    figure, panel = _figure(2.5, wide=True)
    episode, closed = run.episode, run.episode.controller is not None
    unit, seconds = _time_unit(episode.dt * len(episode))
    time = episode.dt / seconds * np.arange(len(episode.y))
    logged = (episode.y_filled if symbol == "y" else episode.u)[:, channel]
    _line(panel, time, logged, color=DATA, lw=2, label="data")
    shown = {symbol: ("closed loop", CLOSED, "-")} if closed else {}
    if symbol == "y" and not (run.diverged and closed):
        shown["y_open_loop"] = ("open loop", OPEN, "--")
    if symbol == "y" and closed and np.ptp(episode.setpoint[:, channel]):
        _line(panel, time, episode.setpoint[:, channel], color="black", lw=0.7, ls=":", label="setpoint")
    for name, (loop, colour, dash) in shown.items():
        _line(
            panel,
            time[run.warmup :],
            getattr(run, name)[:, channel],
            color=colour,
            lw=1,
            ls=dash,
            label=f"model, {loop}",
        )
    # A run that strays must not flatten the data.
    reach = 1.5 * np.ptp(logged)
    if reach:
        panel.set_ylim(max(panel.get_ylim()[0], logged.min() - reach), min(panel.get_ylim()[1], logged.max() + reach))
    for name, (_, colour, _) in shown.items():
        own = time[run.warmup :][: len(getattr(run, name))]
        _band(panel, own, [getattr(draw, name)[:, channel] for draw in draws], colour)
    panel.set(xlabel=f"time, {unit}", ylabel=_name(label))
    _legend(panel)
    return _embedded(figure)


def comparison(runs: dict[str, np.ndarray], goal: float, dt: float, names: Sequence[str]) -> str:
    """Plot y and u under the "present" and "proposed" gains. Each run is (1 + draws, rows, 2), the model's first."""
    figure, axes = _figure(3.9, rows=2)
    # The plot ends soon after the slower of the two has done most of its moving.
    motion = [abs(each[0, :, 0] - each[0, -1, 0]) for each in runs.values()]
    rows = max(int(1.4 * np.flatnonzero(~(own <= 0.04 * own.max())).max(initial=10)) for own in motion)
    for i, panel in enumerate(axes):
        shown = {name: each[:, : rows + 5, i] for name, each in runs.items()}
        for name, values in shown.items():
            time, new = dt * np.arange(values.shape[1]), name == "proposed"
            _line(panel, time, values[0], color=CLOSED if new else OPEN, ls="-" if new else "--", label=name)
        if "proposed" in shown:  # A loop that is unstable now must not flatten the new one.
            low, high = np.min(shown["proposed"][0]), np.max(shown["proposed"][0])
            panel.set_ylim(np.clip(panel.get_ylim(), low - 12 * (high - low) - 1e-9, high + 12 * (high - low) + 1e-9))
        for name, values in shown.items():
            _band(panel, time, list(values[1:]), CLOSED if name == "proposed" else OPEN)
        panel.set_ylabel(_name(names[i]))
    axes[0].axhline(goal, color="black", lw=0.7, ls=":", label="setpoint")
    axes[1].set_xlabel("time, s")
    _legend(axes[0])
    return _embedded(figure)


def stretches(y: np.ndarray, dt: float, label: str, spans: dict[str, list[tuple[int, int]]]) -> str:
    """Plot a whole log, and mark the (start, stop) rows that a fit "used" or "left out", and each "step of load"."""
    figure, panel = _figure(2.3, wide=True)
    unit, seconds = _time_unit(dt * len(y))
    _line(panel, dt / seconds * np.arange(len(y)), y, color="0.25", lw=0.8)
    for kind, colour, opacity in ("used", CLOSED, 0.15), ("left out", "#c4212b", 0.3), ("step of load", OPEN, 0.9):
        for i, rows in enumerate(spans.get(kind, [])):
            times = dt / seconds * np.array(rows)
            panel.axvspan(*times, color=colour, alpha=opacity, lw=0.8 * (kind != "used"), label=None if i else kind)
    panel.set(xlabel=f"time in the log, {unit}", ylabel=_name(label))
    _legend(panel)
    return _embedded(figure)


def errors(test: ResidualTest, output: int, dt: float) -> str:
    """Plot the error of the response that one output's residuals imply in each octave, beside that of chance."""
    figure, panel = _figure(2.7)
    periods, share = 2 * np.pi * dt / test.edges, 100 * test.share[:, output].clip(max=1)
    allowed = 100 * test.chance[:, output].clip(TOLERANCE, 1.05)
    panel.fill_between(periods.ravel(), allowed.repeat(2), color=DATA, alpha=0.3, lw=0, label="chance, or under 10%")
    panel.plot(periods.prod(axis=1) ** 0.5, share, "o", color=CLOSED, label="found", clip_on=False)
    panel.set(ylabel="error of the response, %", ylim=(0, 105))
    _log_axis(panel, "period, s")
    _legend(panel)
    return _embedded(figure)


def responses(dynamics: Dynamics, draws: list[LinearPlant], pair: tuple[int, int], names: Sequence[str]) -> list[str]:
    """Plot the step response, and the magnitude and the phase, from one input to one output."""
    (i, j), dt, plants = pair, dynamics.dt, [dynamics.plant, *draws]
    rows = np.arange(0, dynamics.horizon, -(-dynamics.horizon // 300))
    steps = np.array([step_response(plant, rows)[:, i, j] for plant in plants])
    step, panel = _figure(3.3)
    panel.plot(dt * rows, _drawable(steps[0]), color=CLOSED)
    _band(panel, dt * rows, list(steps[1:]), CLOSED)
    panel.set(xlabel="time, s", ylabel=_name(names[0]), title=f"Change after a step of 1 in {_name(names[1])}")
    panel.title.set_size(10)

    # Beyond two turns of the dead time's phase, nothing is of interest.
    late, lowest = dynamics.plant.path(i, j).dead_times.min(), min(dt / dynamics.duration, 0.5 / dynamics.horizon)
    angles = np.geomspace(lowest, min(0.99 * np.pi, 4 * np.pi / (late + 1)), 200)
    gains = np.array([plant.response(angles)[:, i, j] for plant in plants])
    phases = np.unwrap(np.angle(gains[0])) + np.angle(gains * gains[0].conj())
    bode, axes = _figure(3.3, rows=2)
    curves = {"magnitude, dB": 20 * np.log10(abs(gains) + 1e-30), "phase, degrees": np.degrees(phases)}
    for panel, (label, values) in zip(axes, curves.items(), strict=True):
        panel.plot(angles / dt, values[0], color=CLOSED)
        _band(panel, angles / dt, list(values[1:]), CLOSED)
        panel.set_ylabel(label)
    _log_axis(axes[1], "frequency, rad/s")
    return [_embedded(step), _embedded(bode)]
