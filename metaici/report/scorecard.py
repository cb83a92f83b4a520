"""The page that ranks many loops, and the words and figures that the terminal shares with it."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metaici._util.wording import duration, listed, plain
from metaici._util.writing import require_replaceable
from metaici.diagnosis.findings import ACTIONS, Finding
from metaici.diagnosis.scoring import LoopScore, Scorecard, SharedOscillation
from metaici.report.rendering import envelope, write_html
from metaici.report.tables import ASSUMED

HEADINGS = ("Harris index", "Error, rms", "In manual", "At a limit", "Travel per hour")
TITLES = {
    "frozen sensor": "Frozen sensor",
    "stiction": "Actuator sticks",
    "backlash": "Actuator has play",
    "aggressive": "Aggressive tuning",
    "oscillation": "Swings",
    "saturation": "At a limit",
    "manual": "In manual",
    "sluggish": "Sluggish tuning",
    "noisy sensor": "Noisy sensor",
}
# The width and the height of a trend, in the units of its SVG.
WIDTH, HEIGHT = 400, 40


class Trend(NamedTuple):
    """A small plot: its label, its range in words, and the SVG points of each line by the line's CSS class."""

    label: str
    extent: str
    lines: dict[str, str]


def write_scorecard(card: Scorecard, path: str | os.PathLike[str]) -> None:
    """Write one self-contained HTML page that ranks the loops of a scorecard, with what to do about each.

    metaici.write_scorecard(metaici.scorecard(logs), "unit.html")
    """
    if not isinstance(card, Scorecard):
        raise ValueError(f"card must be the result of metaici.scorecard; got {type(card).__name__}.")
    require_replaceable(path, "report")
    write_scorecard_page(card, Path(path), {}, unit_is_assumed=False)


def write_scorecard_page(card: Scorecard, path: Path, unread: Mapping[str, str], unit_is_assumed: bool) -> None:
    """Write the page. `unread` holds, by name, why each further log could not be read."""
    labels = _short_names([*card.loops, *unread])
    worst = Counter(score.findings[0].kind for score in card.loops.values() if score.findings)
    shared = [
        group._replace(loops=[labels[name] for name in group.loops], sources=[labels[name] for name in group.sources])
        for group in card.shared_oscillations
    ]
    write_html(
        "scorecard.html",
        path,
        loops=[(labels[name], score, cells(score), _trends(score)) for name, score in card.loops.items()],
        worst=worst,
        shared=list(map(shared_sentence, shared)),
        unread={labels[name]: error for name, error in unread.items()},
        assumed=ASSUMED * unit_is_assumed,
        headings=HEADINGS,
        titles=TITLES,
        actions=ACTIONS,
        size=(WIDTH, HEIGHT),
    )


def cells(score: LoopScore) -> list[str]:
    """Return the figures of a loop as text, in the order of HEADINGS. A dash stands for one that is not known."""
    figures = (
        (score.harris_index, "{:.2f}".format),
        (score.rms_error, lambda value: plain(value, 2)),
        (score.manual_share, "{:.0%}".format),
        (score.saturated_share, "{:.0%}".format),
        (score.travel_per_hour, lambda value: plain(value, 2)),
    )
    return [write(value) if np.isfinite(value) else "-" for value, write in figures]


def brief(score: LoopScore) -> str:
    """Return the kinds of a loop's findings in one line, with any period."""

    def words(finding: Finding) -> str:
        return f"oscillation ({duration(finding.size)})" if finding.kind == "oscillation" else finding.kind

    return ", ".join(map(words, score.findings)) or "nothing"


def shared_sentence(group: SharedOscillation) -> str:
    """Return, in words, which loops swing together and where to look for the cause."""
    cause = "None of them shows a cause of its own, so look upstream."
    if group.sources:
        cause = f"The likely source is {' or '.join(group.sources)}, so mend that first."
    return f"{listed(group.loops)} swing with the same period, {duration(group.period)}. {cause}"


def _short_names(names: list[str]) -> dict[str, str]:
    """Return each name without the folder that all the names share."""
    in_one_folder = len({os.path.dirname(name) for name in names}) == 1
    return {name: os.path.basename(name) if in_one_folder else name for name in names}


def _trends(score: LoopScore) -> list[Trend]:
    """Return the plots of y with its setpoint, and of u."""
    loop = score.signals
    measured = {"setpoint": loop.setpoint} if loop.has_setpoint else {}
    return [_trend(loop.y_name, {"y": loop.y} | measured), _trend(loop.u_name, {"u": loop.u})]


def _trend(label: str, signals: dict[str, np.ndarray]) -> Trend:
    """Return the plot of these signals on one scale."""
    low, high = min(map(np.min, signals.values())), max(map(np.max, signals.values()))
    lines = {}
    for name, values in signals.items():
        rows = envelope(values, WIDTH)
        heights = (values[rows] - low) / (high - low) if high > low else np.full(len(rows), 0.5)
        points = zip(WIDTH * rows / max(len(values) - 1, 1), HEIGHT * (1 - heights), strict=True)
        lines[name] = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return Trend(label, f"{plain(low, 4)} to {plain(high, 4)}" if high > low else plain(low, 4), lines)
