"""The report on one model: the values and plots that fill `page.html`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from metaici._util.writing import require_replaceable
from metaici.control.measured import narrowed
from metaici.data.episode import Episode
from metaici.models.description import channel_names
from metaici.models.evaluation import free_runs
from metaici.models.linearization import linear_plant
from metaici.models.model import Model
from metaici.recovery.wording import in_words
from metaici.report import figures
from metaici.report.coverage import Coverage
from metaici.report.rendering import write_html
from metaici.report.summary import Summary
from metaici.report.tables import ASSUMED, Units, comparison, gain_remark, process_models, shown_pairs, step_sizes
from metaici.report.verdict import Evidence
from metaici.systems.certificate import Claim
from metaici.tuning.proposal import Proposal

# The page plots at most this many episodes, rows of each, and channels.
EPISODES, ROWS, CHANNELS = 3, 30_000, 6


# What each claim of a certificate says, in plain words. Any other claim is shown as it states itself.
CLAIMS = {
    "bounded": "Without a controller, the output stays within bounds as long as the input does.",
    "local": "Under the present controller, the loop returns to rest after a small upset.",
    "settles": "Under the present controller, the loop comes to rest from the states that the log shows.",
    "contraction": "Runs that start apart come together under the same input.",
    "latent": "The model's hidden states fade.",
}


def write_report(
    model: Model, episodes: Episode | Iterable[Episode], path: str | os.PathLike[str], *, unseen: bool = False
) -> None:
    """Write one self-contained HTML page: what to change, what that gains, how sure that is, and then the evidence.

    unseen: whether the episodes were kept out of the fit. If not, a nonlinear model never gets a plain yes.
    """
    require_replaceable(path, "report")
    evidence = Evidence.of(model, episodes, unseen)
    if getattr(episodes, "unit_assumption", None):
        evidence = replace(evidence, unit_is_assumed=True)
    units = Units(assumed=evidence.unit_is_assumed)
    write_page(evidence, Path(path), {}, Summary.of(evidence, units), units)


def write_page(
    evidence: Evidence, path: Path, logs: Mapping[str, Sequence[str]], summary: Summary, units: Units
) -> None:
    """Write the report. `logs` holds the notes on each log, by its name."""
    model, (outputs, inputs) = evidence.model, channel_names(evidence.model)
    proposal, test = evidence.proposal, evidence.test
    present = proposal.present if proposal else narrowed(model.controller, model)
    with figures.style():
        write_html(
            "page.html",
            path,
            evidence=evidence,
            summary=summary,
            model=model,
            outputs=outputs,
            inputs=inputs,
            controller=present and in_words(present),
            ranges=zip([*outputs, *inputs], *np.hstack([model.profile.y_range, model.profile.u_range]), strict=True),
            parameters=model.parameters() if model.operator.has_named_parameters else None,
            processes=process_models(model, proposal),
            gain_remark=gain_remark(proposal),
            table=_gains_table(proposal, units, summary.is_withheld),
            sizes=proposal and step_sizes(proposal),
            comparisons={} if summary.is_withheld else _comparisons(evidence, outputs, inputs),
            coverage=Coverage.of(evidence),
            fits=_fits(evidence, outputs, inputs) if evidence.episodes else [],
            runs=_episodes(evidence, outputs, inputs) if evidence.episodes else [],
            errors=[(name, figures.errors(test, i, model.dt)) for i, name in enumerate(outputs[:CHANNELS]) if test],
            pairs=_pairs(evidence, outputs, inputs),
            claims=[(CLAIMS.get(claim.name, claim.statement), _status(claim)) for claim in model.certificate()],
            assumed=ASSUMED * units.assumed,
            logs=logs,
        )


def _gains_table(proposal: Proposal | None, units: Units, is_withheld: bool) -> list[list[str]]:
    """Return the table that compares the controllers. Gains that must not be typed in are left out."""
    if proposal is None or (is_withheld and "present" not in proposal.controllers):
        return []
    return [row[: 2 if is_withheld else None] for row in comparison(proposal, units)]


def _status(claim: Claim) -> str:
    """Return whether a claim is proved or, if it was only tested, in how many of the runs it held."""
    if claim.status == "tested" and "share" in claim.constants:
        return f"held in {claim.constants['share']:.0%} of simulated runs"
    return claim.status


def _comparisons(evidence: Evidence, outputs: list[str], inputs: list[str]) -> dict[str, str]:
    """Return the plots of the present and the proposed gains on the model, by their titles."""
    if (proposal := evidence.proposal) is None or proposal.proposed is None or proposal.kept:
        return {}
    scenarios, runs = proposal.tuner.scenarios, {}
    output, variants = scenarios.tracked[0], [scenarios, *map(scenarios.on, evidence.draws)]
    for name, controller in proposal.controllers.items():
        if name in ("present", "proposed"):
            found = [variant.run(controller) for variant in variants]
            runs[name] = np.array([np.stack([run.y[:, :-1, output], run.u[..., 0]], axis=-1) for run in found])
            # Each draw rests at a u of its own, which says nothing of the gains.
            runs[name][..., 1] += runs[name][0, -1, 0, 1] - runs[name][:, -1:, :1, 1]
    return {
        title: figures.comparison(
            {name: each[:, i] for name, each in runs.items()},
            scenarios.setpoint[i, -1, output],
            evidence.model.dt,
            (outputs[output], inputs[0]),
        )
        for title, i in (("After a change of the setpoint", 0), ("After a sudden disturbance", scenarios.changes))
    }


def _fits(evidence: Evidence, outputs: list[str], inputs: list[str]) -> list[tuple[str, str, list[str]]]:
    """Return each channel's name, "closed" or "open", and its FIT on the scored data and on any held back."""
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
    """Return the longest episodes, each with its run and the plots of data against simulation."""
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
    """Return the plots of the step response and the frequency response from each input to each output."""
    if (dynamics := evidence.dynamics) is None:
        return []
    draws = [linear_plant(draw, near=dynamics.plant) for draw in evidence.draws]
    return [
        {"y": outputs[i], "u": inputs[j], "plots": figures.responses(dynamics, draws, (i, j), (outputs[i], inputs[j]))}
        for i, j in shown_pairs(evidence.model)
    ]
