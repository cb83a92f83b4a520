"""What the commands that learn or judge a model share."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import metaici
from metaici._util.errors import FitWarning
from metaici._util.writing import require_replaceable
from metaici.cli.output import Output, as_flags
from metaici.cli.sources import Source
from metaici.data.episode import Episode

if TYPE_CHECKING:
    from metaici.report.verdict import Evidence

Learn = Callable[[list[Episode]], Any]


def operator_of(options: Namespace, episodes: list[Episode]) -> Any:
    """Return the operator that --order, --delay and --linear ask for, or None for the default's own choice."""
    if options.order is None and not options.delay and not options.linear:
        return None
    dt, longest = episodes[0].dt, episodes[0].dt * max(map(len, episodes))
    if options.delay and not all(0 <= seconds < longest for seconds in options.delay):
        raise ValueError(
            f"--delay must be in seconds, from 0 to less than the longest episode's {longest:g}; got {options.delay}."
        )
    delay = tuple(round(seconds / dt) for seconds in options.delay) if options.delay else None
    return metaici.StateSpace(options.order, 0 if options.linear else None, delay)


def learner(options: Namespace, prior: Any = None) -> Learn:
    """Return the function that learns a model from episodes: `adapt` of the prior if there is one, or else `fit`."""
    if prior is not None:
        return partial(prior.adapt, progress=not options.quiet)
    return lambda task: metaici.fit(
        task, operator=operator_of(options, task), seed=options.seed, progress=not options.quiet
    )


def model_of(learn: Learn, sources: list[Source]) -> Any:
    """Return the model of these logs. Its notes are printed with the verdict, so they give no warning here."""
    from metaici.report.verdict import UNIT_ASSUMED

    with warnings.catch_warnings(action="ignore", category=FitWarning):
        model = learn(episodes_of(sources))
    if any(source.law == "unknown" for source in sources):
        doubt = "No controller is known, so the model was fitted directly from u to y. Under feedback that may bias it."
        model = replace(model, notes=(*model.notes, doubt))
    assumptions = [source.unit_assumption for source in sources if source.unit_assumption]
    if assumptions:  # The note is saved with the model, since later logs are read in the model's unit of time.
        implausible = [assumption.note for assumption in assumptions if assumption.implausible]
        model = replace(model, notes=(*model.notes, *implausible[:1], UNIT_ASSUMED))
    return model


def unit_is_assumed(sources: list[Source]) -> bool:
    """Return whether the time column of any of these logs states no unit, and was taken as seconds."""
    return any(source.unit_assumption for source in sources)


def say_process_models(out: Output, model: Any, proposal: Any, sources: list[Source]) -> None:
    """Print the gain, the lags and the dead time from each input to each output."""
    from metaici.report.tables import ASSUMED, gain_remark, process_models

    out.data["process_models"] = []
    for y, u, process in process_models(model, proposal):
        out.data["process_models"].append({"y": y, "u": u, **asdict(process)})
        out.say(f"\n{process!r}".replace(":", f" from {u} to {y}:", 1))
        for remark in filter(None, [gain_remark(proposal), ASSUMED * unit_is_assumed(sources)]):
            out.say(remark)


def report(
    evidence: "Evidence", path: Path | None, out: Output, sources: list[Source], units: Any = None, uses: int = 3
) -> None:
    """Print the advice, the first `uses` of the verdict, the findings and the doubts, and write any page."""
    from metaici.report.page import write_page
    from metaici.report.summary import Summary
    from metaici.tuning.forms import Units

    summary = Summary.of(evidence, units := (units or Units())._replace(assumed=evidence.unit_is_assumed))
    out.data |= {"verdict": [use._asdict() for use in evidence.uses], "doubts": summary.doubts}
    out.data |= {"changes": summary.changes, "benefits": summary.benefits}
    out.data["findings"] = [finding._asdict() for finding in evidence.findings]
    out.data["held_out"] = evidence.trial and evidence.trial._asdict()
    out.data["warnings"] += [note for note in evidence.model.notes if note not in out.data["warnings"]]
    lines = [f"{use.name}: {use.answer}. {use.reason}" for use in evidence.uses[:uses]]
    lines += [f"Found: {finding}" for finding in evidence.findings] + [f"Doubt: {doubt}" for doubt in summary.doubts]
    out.say("\n".join(["", *lines, *(f"To do: {change}" for change in summary.changes)]))
    if path is not None:
        logs = {str(source.path): list(map(as_flags, source.notes)) for source in sources}
        write_page(evidence, path, logs, summary._replace(doubts=list(map(as_flags, summary.doubts))), units)
        out.data["report"] = str(path)
        out.say(f"Wrote the report to {path}.")


def episodes_of(sources: Iterable[Source]) -> list[Episode]:
    """Return the episodes of all these logs, in order."""
    return [episode for source in sources for episode in source.episodes]


def load(path: Path, kind: type) -> Any:
    """Return what a file holds, which must be of this kind."""
    saved = metaici.load(path)
    if not isinstance(saved, kind):
        raise ValueError(f"{path} holds a {type(saved).__name__}, and this command needs a {kind.__name__}.")
    return saved


def require_writable(logs: list[Path], **outputs: Path | None) -> None:
    """Refuse an output, given by its kind, that would replace a log, another output or a file of another kind."""
    taken = [path.resolve() for path in logs]
    for kind, path in outputs.items():
        if path is None:
            continue
        if path.resolve() in taken:
            raise ValueError(f"Writing {path} would replace a file that this command needs. Choose another name.")
        require_replaceable(path, kind)
        taken.append(path.resolve())
