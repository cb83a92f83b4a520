"""`metaici tune`."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np

import metaici
from closedloop_envs.checks import positive
from metaici.cli.controllers import stated
from metaici.cli.learning import (
    episodes_of,
    learner,
    load,
    model_of,
    report,
    require_writable,
    say_process_models,
    unit_is_assumed,
)
from metaici.cli.options import SPEEDS
from metaici.cli.output import NO_GAINS, Output
from metaici.cli.sources import read_all
from metaici.recovery.laws import LawCheck
from metaici.report.tables import comparison, step_sizes
from metaici.report.verdict import NO, Evidence
from metaici.tuning.forms import Units, forms
from metaici.tuning.proposal import firmware_behind
from metaici.tuning.request import Request
from metaici.tuning.sections import aligned


def tune(options: Namespace, out: Output) -> int | None:
    ms = SPEEDS[options.speed] if options.max_sensitivity is None else options.max_sensitivity
    if not ms > 1:
        raise ValueError(f"--max-sensitivity must be above 1, and is usually 1.2 to 2; got {ms}.")
    if options.spans:
        options.spans = tuple(positive("--spans", span) for span in options.spans)
    request = Request(options.terms, options.focus, ms, options.seed, options.form)
    first, logs = options.logs[0], options.logs
    model = load(first, metaici.Model) if _is_saved(first) else None
    if (model or options.prior) and (options.order or options.linear or options.delay or (model and options.prior)):
        raise ValueError("A saved model or a prior has its form already. Leave out --order, --delay and --linear.")
    prior = load(options.prior, metaici.Prior) if options.prior else None
    path = None if options.no_report else options.report or first.with_name(f"{first.stem}.tuning.html")
    require_writable([*logs, *filter(None, [options.prior])], model=options.out, report=path)

    sources, present = read_all(options, logs[bool(model) :], out, model or prior) if logs[bool(model) :] else [], None
    if model is None:
        model = model_of(learner(options, prior), sources)
    elif sources:
        present = next((e.own_controller for e in episodes_of(sources)[::-1] if e.controller is not None), None)
    elif (given := stated(options, [first])[0]) is not None:
        present = given(model.dt)
    last = sources[-1] if sources else None
    request = request._replace(firmware=last.firmware if last else firmware_behind(model, options.form))
    if last and last.law == "firmware":  # It has run the logged loop, even if it replays the log only roughly.
        present = last.controller
        model = model if model.controller or model.disturbances else replace(model, controller=present)
    elif last and last.law == "recovered":
        request = request._replace(is_present_known=not LawCheck(last.residual or 0).is_rough)
    if options.out:
        model.save(options.out)
        out.data["model"] = str(options.out)

    units = Units(options.minutes, options.spans, unit_is_assumed(sources))
    evidence = Evidence(
        model, episodes_of(sources), False, request=request, present=present, unit_is_assumed=units.assumed
    )
    proposal, verdict = evidence.proposal, evidence.uses[0]
    assert proposal is not None
    say_process_models(out, model, proposal, sources)
    # Gains that must not be typed in are not shown.
    shown = [name for name in proposal.controllers if name == "present" or verdict.answer != NO]
    out.data["advice"], out.data["controllers"] = proposal.advice, {}
    for name in shown:
        controller = proposal.controllers[name]
        out.data["controllers"][name] = {
            "settings": {"type": type(controller).__name__, **controller.settings()},
            "gains": forms(controller, units),
            "performance": proposal.performance[name]._asdict(),
        }
    asked = {name: getattr(proposal.request, name) for name in ("terms", "focus", "max_sensitivity", "seed", "form")}
    out.data |= {"request": asked, "kept": proposal.kept, "time_unit": "min" if units.minutes else "s"}
    if shown:
        table = np.array(comparison(proposal, units))
        out.say(f"\n{aligned(table[:, np.isin(table[0], ['', *shown])].tolist())}\n{step_sizes(proposal)}")
    if proposal.advice and verdict.answer != NO:
        out.say(proposal.advice)
    for section in proposal.sections(units):
        if verdict.answer != NO or section.key == "coupling":
            out.data[section.key] = section.data | ({"paste": section.paste} if section.paste else {})
            out.say(f"\n{section}")
    report(evidence, path, out, sources, units, uses=1)
    return NO_GAINS if verdict.answer == NO else None


def _is_saved(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(40)[8:].startswith(b'{"__metadata__"')
