"""Writing the report."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from metaici import __version__
from metaici._util.writing import require_replaceable, write_file
from metaici.data.episode import Episode
from metaici.data.wording import describe, short
from metaici.models.evaluation import band, free_runs
from metaici.models.model import Model
from metaici.report import figures
from metaici.report.labels import labels
from metaici.report.verdict import Evidence

# The page plots at most this many episodes, rows of each, channels, and pairs of an output and an input.
EPISODES, ROWS, CHANNELS, PAIRS = 3, 30_000, 6, 9


def write_report(
    model: Model, episodes: Episode | Iterable[Episode], path: str | os.PathLike[str], *, unseen: bool = False
) -> None:
    """Write one self-contained HTML page that judges a model on some episodes.

    unseen: whether they were kept out of the fit. If not, the verdict is never a plain yes.
    """
    require_replaceable(path, "report")
    write_page(Evidence(model, model.evaluate(episodes), unseen), Path(path), {})


def write_page(evidence: Evidence, path: Path, logs: Mapping[str, Sequence[str]]) -> None:
    """`logs` holds the notes on each log, by its name."""
    model, (outputs, inputs) = evidence.model, labels(evidence.model)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"number": _number, "short": short, "describe": describe}
    tests = zip(outputs[:CHANNELS], evidence.tests, strict=False)
    page = environment.get_template("page.html").render(
        evidence=evidence,
        model=model,
        outputs=outputs,
        inputs=inputs,
        ranges=list(zip([*outputs, *inputs], *np.hstack([model.profile.y_range, model.profile.u_range]), strict=True)),
        fits=_fits(evidence, outputs, inputs),
        runs=_episodes(evidence, outputs, inputs),
        tests=[(name, test, test and figures.correlations(test)) for name, test in tests],
        pairs=_pairs(evidence, outputs, inputs),
        logs=logs,
        version=__version__,
    )
    write_file(path, "report", page.encode(errors="replace"))


def _number(value: float | None) -> str:
    if value is None or not np.isfinite(value):
        return "\u2013"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def _fits(evidence: Evidence, outputs: list[str], inputs: list[str]) -> list[tuple[str, str, list[str]]]:
    """(channel, loop, its FIT on the scored data and on any held back)."""
    sets: list[Any] = [evidence.scores, *([evidence.trial] if evidence.trial and not evidence.trial.failure else [])]
    driven = inputs[: len(inputs) - evidence.model.disturbances]
    closed = [("fit_y", "closed", outputs), ("fit_u", "closed", driven)] if evidence.scores.fit_u is not None else []

    def cell(fit: np.ndarray | None, i: int, field: str) -> str:
        if fit is None or fit[i] < -1000:
            return "\u2013" if fit is None and field == "fit_u" else "diverges"
        return f"{fit[i]:.1f}" if np.isfinite(fit[i]) else "\u2013"

    return [
        (name, loop, [cell(getattr(scores, field), i, field) for scores in sets])
        for field, loop, names in [*closed, ("fit_open_loop", "open", outputs)]
        for i, name in enumerate(names)
    ]


def _episodes(evidence: Evidence, outputs: list[str], inputs: list[str]) -> list[dict[str, Any]]:
    runs, found = evidence.scores.runs, []
    for i in sorted(sorted(range(len(runs)), key=lambda i: -runs[i].episode.steps)[:EPISODES]):
        whole = runs[i].episode
        episode, warmup = whole[:ROWS] if len(whole) > ROWS else whole, runs[i].warmup
        run, *draws = (free_runs(m, [episode], warmup)[0] for m in (evidence.model, *evidence.draws))
        plots = [
            (name, figures.simulation(run, draws, symbol, channel))
            for symbol, names in (("y", outputs), ("u", inputs))
            for channel, name in enumerate(names[:CHANNELS])
        ]
        found.append({"number": i + 1, "run": run, "rows": len(whole), "plots": plots})
    return found


def _pairs(evidence: Evidence, outputs: list[str], inputs: list[str]) -> list[dict[str, Any]]:
    dynamics, draws = evidence.dynamics, evidence.drawn_dynamics
    if dynamics is None:
        return []
    pairs = list(product(range(len(outputs)), range(len(inputs))))
    plotted = sorted(sorted(pairs, key=lambda pair: abs(pair[0] - pair[1]))[:PAIRS])
    plots = dict(zip(plotted, figures.responses(dynamics, draws, plotted), strict=True))
    # A draw that does not settle has no gain, and so leaves the interval open.
    gains = [draw.gain for draw in draws if draw.settles]
    bounded = len(gains) >= max(10, 0.9 * len(draws))
    low, high = band(gains, 0.9) if bounded else np.full((2, *dynamics.gain.shape), np.nan)
    facts = {"gain": dynamics.gain, "low": low, "high": high, "dead_time": dynamics.dead_time}
    facts |= {"start": dynamics.time_to(0.05), "rise": dynamics.time_to(0.632)}
    return [
        {"y": outputs[i], "u": inputs[j], "plot": plots.get((i, j))}
        | {name: fact[i, j] for name, fact in facts.items()}
        for i, j in pairs
    ]
