"""The opening of a report, for a reader who is no control engineer: what to change, what that gains, how sure it is."""

from typing import NamedTuple

import numpy as np

from metaici._util.wording import duration, listed, plain
from metaici.diagnosis.findings import CAUSES_OF_OSCILLATION
from metaici.models.description import channel_names
from metaici.report.verdict import NO, WITH_CARE, YES, Evidence
from metaici.tuning.forms import Units, single_loops
from metaici.tuning.proposal import Proposal
from metaici.tuning.sections import Section

CONFIDENCE = {YES: "confident", WITH_CARE: "go with care", NO: "not sure enough to propose gains"}
# The findings that new gains cure. Any other finding has its own action.
CURED_BY_GAINS = {"aggressive", "sluggish"}
# A figure that changes by less than this share is not mentioned.
NOTICEABLE = 0.1


class Summary(NamedTuple):
    """The advice in sentences, and the `sections` that hold its details. `is_withheld` if no gains may be shown."""

    changes: list[str]
    benefits: list[str]
    confidence: str
    doubts: list[str]
    sections: list[Section]
    is_withheld: bool

    @classmethod
    def of(cls, evidence: Evidence, units: Units) -> "Summary":
        """Return the summary of this evidence, with repairs before new gains."""
        proposal, answer = evidence.proposal, evidence.uses[0].answer
        sections = (
            [each for each in proposal.sections(units) if answer != NO or each.key == "coupling"] if proposal else []
        )
        has_new_gains = proposal is not None and answer != NO and not proposal.kept
        kinds = {finding.kind for finding in evidence.findings}
        # A swing that has a known cause needs no search for its source.
        skipped = (CURED_BY_GAINS if has_new_gains else set()) | (
            {"oscillation"} if kinds & set(CAUSES_OF_OSCILLATION) else set()
        )
        changes = [f"{finding} {finding.action}" for finding in evidence.findings if finding.kind not in skipped]
        benefits = []
        if proposal is not None and has_new_gains:
            changes += _new_gains(proposal, units)
            # Gains that do not give the logged u are no yardstick.
            benefits = [] if evidence.law.is_rough else _benefits(proposal)
        elif proposal is not None and answer != NO:
            changes.append(proposal.advice or "Keep the present gains.")
        else:
            changes.append("Leave the gains as they are: no new ones follow from this model.")
        changes += [section.action for section in sections if section.action]
        doubts = evidence.doubts + evidence.retuning_doubts
        return cls(changes, benefits, CONFIDENCE[answer], doubts, sections, answer == NO)


def _new_gains(proposal: Proposal, units: Units) -> list[str]:
    """Return a sentence for each PID loop that says what to set, in standard form."""
    model = proposal.model
    inputs = channel_names(model)[1][: model.nu - model.disturbances]
    old_loops, sentences = single_loops(proposal.present, inputs), []
    for label, gains in single_loops(proposal.proposed, inputs).items():
        if not gains[0] or proposal.request.firmware:
            continue
        old, new = _standard_form(old_loops.get(label, (0, 0, 0)), units), _standard_form(gains, units)
        parts = [
            f"the {name} to {value}" + (f" (now {old[name]})" if name in old else "") for name, value in new.items()
        ]
        parts += [f"the {name} to none" for name in old if name not in new]
        place = f"In the {label} loop, set" if label else "Set"
        sentences.append(f"{place} {listed(parts)}.")
    return sentences or ["Enter the new gains that stand under the settings below."]


def _standard_form(gains: tuple[float, float, float], units: Units) -> dict[str, str]:
    """Return as text, by its name, each of Kc, Ti and Td that these kp, ki and kd give."""
    kp, ki, kd = gains
    if not kp:
        return {}
    unit = "min" if units.minutes else "s"
    times = {"integral time": ki and kp / ki, "derivative time": kd / kp}
    return {"gain": plain(kp)} | {name: f"{plain(time / units.seconds)} {unit}" for name, time in times.items() if time}


def _benefits(proposal: Proposal) -> list[str]:
    """Return sentences on how the proposed gains differ from the present ones on the model, for better and worse."""
    new, old = proposal.performance["proposed"], proposal.performance.get("present")
    y = channel_names(proposal.model)[0][proposal.tuner.scenarios.tracked[0]]
    if old is None or np.isinf(old.ms):
        found = ["The loop becomes stable, which on the model it is not now."] * (old is not None)
        settles = f"{y} settles within {duration(new.settling_time)} of a change of the setpoint."
        return found + [settles] * bool(np.isfinite(new.settling_time))
    errors = {"total": _change(old.load_error, new.load_error), "largest": _change(old.load_peak, new.load_peak)}
    parts = [f"the {name} error {change}" for name, change in errors.items() if change]
    found = [f"After a sudden disturbance, {listed(parts)}."] if parts else []
    if np.isfinite(new.settling_time) and _change(old.settling_time, new.settling_time):
        before = (
            f"in place of {duration(old.settling_time)}" if np.isfinite(old.settling_time) else "far sooner than now"
        )
        found.append(f"After a change of the setpoint, {y} settles in {duration(new.settling_time)}, {before}.")
    if abs(new.overshoot - old.overshoot) > 100 * NOTICEABLE / 2:
        found.append(f"It overshoots a new setpoint by {new.overshoot:.0f}%, in place of {old.overshoot:.0f}%.")
    if old.ms > (1 + NOTICEABLE) * new.ms:
        found.append("The loop swings less, and has more margin against changes in the plant.")
    if change := _change(old.noise, new.noise):
        found.append(
            f"{'The price: t' if new.noise > old.noise else 'T'}he actuator's jitter from sensor noise {change}."
        )
    return found


def _change(old: float, new: float) -> str:
    """Return how a positive figure changes, such as "falls by 40%", or nothing if the change is slight or unknown."""
    ratio = new / old if old else np.nan
    if not abs(ratio - 1) > NOTICEABLE:
        return ""
    if ratio < 1:
        return f"falls by {min(1 - ratio, 0.99):.0%}"
    return f"rises by {ratio - 1:.0%}" if ratio < 1.95 else f"grows {plain(ratio, 2)}-fold"
