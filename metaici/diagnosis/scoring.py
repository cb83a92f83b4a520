"""`diagnose` and `scorecard`: every check, on one loop or on a plant's worth of them."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from metaici._util.errors import FitWarning
from metaici.data.checks import as_episodes
from metaici.data.episode import Episode
from metaici.diagnosis import indices
from metaici.diagnosis.actuator import actuator_fault
from metaici.diagnosis.findings import CAUSES_OF_OSCILLATION, KINDS, Finding
from metaici.diagnosis.oscillation import group_by_period, oscillation
from metaici.diagnosis.sensor import frozen_sensor, noisy_sensor
from metaici.diagnosis.signals import LoopSignals
from metaici.diagnosis.tuning import TuningVerdict, tuning_from_routine_data, tuning_on_model
from metaici.models.fitting import fit
from metaici.models.model import Model
from metaici.recovery.laws import check_law
from metaici.tuning.proposal import Proposal
from metaici.tuning.request import Request

Episodes = Episode | Iterable[Episode]
NO_SETPOINT = "No setpoint is logged, so it was taken as constant at the mean of y."


@dataclass(frozen=True)
class LoopScore:
    """The findings and the figures of one loop. With several channels, the figures are of the first y and u.

    findings: the faults, worst first.
    caveats: sentences on what could not be checked, or had to be assumed.
    harris_index: the least mean square error that any controller could reach, divided by the present one.
    dead_time: in seconds, as estimated for that index. It includes one sample.
    rms_error: of setpoint - y, in automatic.
    manual_share, saturated_share: the shares of the time in manual, and with u at a limit.
    travel_per_hour: the sum of u's moves, in its own units.

    A figure that the log does not give is NaN.
    """

    findings: list[Finding]
    caveats: list[str]
    harris_index: float
    dead_time: float
    rms_error: float
    manual_share: float
    saturated_share: float
    travel_per_hour: float
    signals: LoopSignals = field(repr=False, compare=False)

    @property
    def period(self) -> float:
        """The period of the loop's oscillation in seconds, or NaN if it has none."""
        return next((finding.size for finding in self.findings if finding.kind == "oscillation"), np.nan)

    @property
    def figures(self) -> dict[str, float]:
        """Every number of this score, by name."""
        names = "harris_index", "dead_time", "rms_error", "manual_share", "saturated_share", "travel_per_hour", "period"
        return {name: getattr(self, name) for name in names}


class SharedOscillation(NamedTuple):
    """Loops that swing with one period in seconds. `sources` are those of them whose own fault could drive the rest."""

    period: float
    loops: list[str]
    sources: list[str]


@dataclass(frozen=True)
class Scorecard:
    """The scores of several loops.

    loops: each loop's `LoopScore` by its name, from the worst loop to the best.
    """

    loops: dict[str, LoopScore]

    @classmethod
    def ranked(cls, scores: Mapping[str, LoopScore]) -> "Scorecard":
        """Return the scorecard of these scores: sorted by their worst finding, and then by the Harris index."""

        def rank(name: str) -> tuple[int, float]:
            score = scores[name]
            return (score.findings[0].rank if score.findings else len(KINDS)), np.nan_to_num(score.harris_index)

        return cls({name: scores[name] for name in sorted(scores, key=rank)})

    @property
    def shared_oscillations(self) -> list[SharedOscillation]:
        """Each group of loops that swing with the same period, as (period, loops, sources)."""
        periods = {name: score.period for name, score in self.loops.items() if np.isfinite(score.period)}
        found = []
        for group in group_by_period(periods):
            sources = [
                name
                for name, score in self.loops.items()
                if name in group and any(finding.kind in CAUSES_OF_OSCILLATION for finding in score.findings)
            ]
            found.append(SharedOscillation(float(np.mean([periods[name] for name in group])), group, sources))
        return found

    def to_frame(self) -> pd.DataFrame:
        """Return a table with a row for each loop, worst first: the kinds of its findings, and its figures."""
        rows = {
            name: {"findings": ", ".join(finding.kind for finding in score.findings), **score.figures}
            for name, score in self.loops.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index")


def diagnose(episodes: Episodes, *, model: Model | None = None) -> list[Finding]:
    """Return the faults that the logs of one loop show, worst first. The list is empty if they show none.

    Routine data will do: a single loop needs no setpoint change and no known controller.

    model: a model of this plant, on which the tuning is then judged.

        for finding in metaici.diagnose(log):
            print(finding.kind, finding.sentence, finding.action)
    """
    task = as_episodes(episodes)
    return score_loop(task, None if model is None else _proposal(task, model)).findings


def scorecard(loops: Mapping[str, Episodes]) -> Scorecard:
    """Diagnose several loops from their routine data, and rank them from the worst to the best.

    loops: the episodes of each loop, by its name.

        card = metaici.scorecard({"FIC101": flow_log, "TIC102": temperature_log})
        print(card.to_frame())
    """
    if not isinstance(loops, Mapping) or not loops:
        raise ValueError("loops must be a dict from each loop's name to its episodes, with at least one loop.")
    return Scorecard.ranked(
        {str(name): score_loop(as_episodes(log, f"loops[{name!r}]")) for name, log in loops.items()}
    )


def score_loop(task: list[Episode], proposal: Proposal | None = None, fitted: Model | None = None) -> LoopScore:
    """Run every check on the episodes of one loop.

    proposal: the tuning is judged on its model.
    fitted: a model of these very episodes, which saves the search for a faulty actuator.
    """
    pairs = LoopSignals.pairs(task)
    checks = frozen_sensor, oscillation, indices.saturation, indices.manual_mode, noisy_sensor
    findings = list(dict.fromkeys(finding for check in checks for pair in pairs if (finding := check(pair))))
    kinds, loop = {finding.kind for finding in findings}, pairs[0]
    caveats = [] if loop.has_setpoint else [NO_SETPOINT]

    if "frozen sensor" in kinds:
        tuning = TuningVerdict()
        caveats.append("The actuator and the tuning were not judged: the sensor must be mended first.")
    elif len(pairs) == 1 and (fault := actuator_fault(loop, fitted)):
        dead_time = tuning_from_routine_data(loop, "oscillation" in kinds).dead_time
        tuning = TuningVerdict(dead_time=dead_time, obstacle="the actuator must be mended first")
        findings.append(fault)
    else:
        tuning = _judge_tuning(pairs, proposal, "oscillation" in kinds)
        findings += [tuning.finding] if tuning.finding else []
        caveats += ["The actuator was not judged: that needs one y and one u."] * (len(pairs) > 1)
    caveats += [f"The tuning was not judged: {tuning.obstacle}."] * bool(tuning.obstacle)

    return LoopScore(
        findings=sorted(findings, key=lambda finding: finding.rank),
        caveats=caveats,
        harris_index=indices.harris_index(loop, tuning.dead_time) if np.isfinite(tuning.dead_time) else np.nan,
        dead_time=tuning.dead_time,
        rms_error=indices.rms_error(loop),
        manual_share=float(loop.manual.mean()),
        saturated_share=float(loop.at_limit.mean()),
        travel_per_hour=indices.travel_per_hour(loop),
        signals=loop,
    )


def _judge_tuning(pairs: list[LoopSignals], proposal: Proposal | None, oscillates: bool) -> TuningVerdict:
    """Judge the tuning on a model if there is one or the log allows one, and otherwise from the spectrum."""
    task = pairs[0].episodes
    verdict = TuningVerdict(obstacle="with several channels, that needs a known controller and setpoint changes")
    is_excited = any(np.ptp(np.hstack([episode.setpoint, episode.r]), axis=0).any() for episode in task)
    # Gains that do not give the logged u say nothing of the loop.
    if (proposal or is_excited) and not check_law(task).is_rough and (proposal := proposal or _proposal(task)):
        verdict = tuning_on_model(proposal, oscillates)
    return tuning_from_routine_data(pairs[0], oscillates) if verdict.obstacle and len(pairs) == 1 else verdict


def _proposal(task: list[Episode], model: Model | None = None) -> Proposal | None:
    """Return the log's own gains beside better ones, on this model or a new one. None if there are no such gains."""
    if all(episode.controller is None for episode in task) and getattr(model, "controller", None) is None:
        return None
    try:
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            return Proposal.of(model or fit(task, progress=False), Request())
    except ValueError:
        return None
