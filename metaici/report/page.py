"""Writing the report."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from metaici import __version__
from metaici._util.writing import require_replaceable, write_file
from metaici.data.episode import Episode
from metaici.models.description import channel_names
from metaici.models.evaluation import free_runs
from metaici.models.linearization import linear_plant
from metaici.models.model import Model
from metaici.recovery.wording import describe, short
from metaici.report import figures
from metaici.report.tables import ASSUMED, Units, comparison, number, process_models, shown_pairs, step_sizes
from metaici.report.verdict import Evidence

# The page plots at most this many episodes, rows of each, and channels.
EPISODES, ROWS, CHANNELS = 3, 30_000, 6


def write_report(
    model: Model, episodes: Episode | Iterable[Episode], path: str | os.PathLike[str], *, unseen: bool = False
) -> None:
    """Write one self-contained HTML page that judges a model on some episodes.

    unseen: whether they were kept out of the fit. If not, a nonlinear model never gets a plain yes.
    """
    require_replaceable(path, "report")
    write_page(Evidence.of(model, episodes, unseen), Path(path), {})


def write_page(evidence: Evidence, path: Path, logs: Mapping[str, Sequence[str]], units: Units | None = None) -> None:
    """`logs` holds the notes on each log, by its name."""
    model, (outputs, inputs) = evidence.model, channel_names(evidence.model)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"number": number, "short": short, "describe": describe}
    proposal, test = evidence.proposal, evidence.test
    with figures.style():
        page = environment.get_template("page.html").render(
            evidence=evidence,
            model=model,
            outputs=outputs,
            inputs=inputs,
            ranges=zip([*outputs, *inputs], *np.hstack([model.profile.y_range, model.profile.u_range]), strict=True),
            parameters=model.parameters() if model.operator.has_named_parameters else None,
            processes=process_models(model, proposal),
            table=proposal and comparison(proposal, units or Units()),
            sizes=proposal and step_sizes(proposal),
            comparisons=_comparisons(evidence, outputs, inputs),
            fits=_fits(evidence, outputs, inputs) if evidence.episodes else [],
            runs=_episodes(evidence, outputs, inputs) if evidence.episodes else [],
            errors=[(name, figures.errors(test, i, model.dt)) for i, name in enumerate(outputs[:CHANNELS]) if test],
            pairs=_pairs(evidence, outputs, inputs),
            assumed=ASSUMED if units and units.assumed else "",
            logs=logs,
            version=__version__,
        )
    write_file(path, "report", page.encode(errors="replace"))


def _comparisons(evidence: Evidence, outputs: list[str], inputs: list[str]) -> dict[str, str]:
    if (proposal := evidence.proposal) is None or proposal.proposed is None:
        return {}
    scenarios, runs = proposal.tuner.scenarios, {}
    output, variants = scenarios.tracked[0], [scenarios, *map(scenarios.on, evidence.draws)]
    for name, controller in proposal.controllers.items():
        if name in ("present", "proposed"):
            found = [variant.run(controller) for variant in variants]
            runs[name] = np.array([np.stack([run.y[:, :-1, output], run.u[..., 0]], axis=-1) for run in found])
    return {
        title: figures.comparison(
            {name: each[:, i] for name, each in runs.items()},
            scenarios.setpoint[i, -1, output],
            evidence.model.dt,
            (outputs[output], inputs[0]),
        )
        for title, i in (("A step of the setpoint", 0), ("A step of load", scenarios.changes))
    }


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
    runs = evidence.scores.runs
    found: list[dict[str, Any]] = []
    for i in sorted(sorted(range(len(runs)), key=lambda i: -runs[i].episode.steps)[:EPISODES]):
        whole = runs[i].episode
        episode, warmup = whole[:ROWS] if len(whole) > ROWS else whole, runs[i].warmup
        run, *draws = (free_runs(m, [episode], warmup)[0] for m in (evidence.model, *evidence.draws * (not found)))
        # If many draws miss the data entirely, their band would only hide the plot.
        reach, logged = np.ptp(evidence.model.profile.y_range, axis=0), episode.y_filled[warmup:]
        draws *= 5 * sum(not np.all(abs(draw.y - logged) < reach) for draw in draws) < len(draws)
        plots = [
            (name, figures.simulation(run, draws, symbol, channel, name))
            for symbol, names in (("y", outputs), ("u", inputs))
            for channel, name in enumerate(names[:CHANNELS])
        ]
        found.append({"number": i + 1, "run": run, "rows": len(whole), "plots": plots})
    return found


def _pairs(evidence: Evidence, outputs: list[str], inputs: list[str]) -> list[dict[str, Any]]:
    if (dynamics := evidence.dynamics) is None:
        return []
    draws = [linear_plant(draw, near=dynamics.plant) for draw in evidence.draws]
    return [
        {"y": outputs[i], "u": inputs[j], "plots": figures.responses(dynamics, draws, (i, j), (outputs[i], inputs[j]))}
        for i, j in shown_pairs(evidence.model)
    ]
