"""`metaici diagnose`: the faults of one loop, or the ranking of many."""

import warnings
from argparse import Namespace
from pathlib import Path

from metaici._util.progress import progress_bar
from metaici.cli.controller_flags import FLAGS
from metaici.cli.controllers import stated
from metaici.cli.learning import require_writable, unit_is_assumed
from metaici.cli.output import BAD_INPUT, Output, error_message
from metaici.cli.sources import Source, logs_in, read_all
from metaici.diagnosis.scoring import LoopScore, Scorecard, score_loop
from metaici.report.scorecard import HEADINGS, brief, cells, shared_sentence, write_scorecard_page
from metaici.report.tables import ASSUMED
from metaici.tuning.sections import aligned


def diagnose(options: Namespace, out: Output) -> int | None:
    """Score each log as a loop of its own, and print the findings, or with several logs their ranking."""
    paths = list(dict.fromkeys(path for log in options.logs for path in logs_in(log)))
    require_writable(paths, report=options.report)
    stated(options, paths)  # Refuses flags that do not match the logs.
    sources: dict[str, Source] = {}
    scores, unread = {}, {}
    with progress_bar("diagnose", len(paths) > 1 and not options.quiet) as progress:
        for i, path in enumerate(paths):
            try:
                source = _read(options, i, path, Output(as_json=True) if len(paths) > 1 else out)
                sources[str(path)], scores[str(path)] = source, score_loop(source.episodes)
            except (ValueError, OSError) as error:
                if len(paths) == 1:
                    raise
                # One log that cannot be read must not end the survey of a whole plant.
                unread[str(path)] = " ".join(error_message(error).split())
            progress.report((i + 1) / len(paths))

    card, assumed = Scorecard.ranked(scores), unit_is_assumed(list(sources.values()))
    out.data["loops"] = [_as_json(name, score, sources[name]) for name, score in card.loops.items()]
    out.data["loops"] += [{"path": name, "error": error, "findings": []} for name, error in unread.items()]
    out.data["shared_oscillations"] = [group._asdict() for group in card.shared_oscillations]
    out.say(_ranking(card, unread) if len(paths) > 1 else _details(*scores.values()))
    if assumed:
        out.say(ASSUMED)
    if options.report:
        write_scorecard_page(card, options.report, unread, assumed)
        out.data["report"] = str(options.report)
        out.say(f"Wrote the scorecard to {options.report}.")
    elif len(paths) > 1:
        out.say("Add --report FILE for a page with the plots and the findings in full.")
    return BAD_INPUT if unread else None


def _read(options: Namespace, i: int, path: Path, out: Output) -> Source:
    """Read log number i, under those of the controller's flags that are meant for it."""
    flags = {name: [values[i % len(values)]] for name in FLAGS if (values := getattr(options, name))}
    with warnings.catch_warnings(action="ignore"):  # They concern fitting, and are among the log's notes too.
        return read_all(Namespace(**vars(options) | flags), [path], out)[0]


def _as_json(name: str, score: LoopScore, source: Source) -> dict[str, object]:
    """Return the entry of one loop in the JSON output."""
    findings = [finding._asdict() | {"action": finding.action} for finding in score.findings]
    return {"path": name, "findings": findings, "caveats": score.caveats, **score.figures, "log": source.summary()}


def _details(score: LoopScore) -> str:
    """Return the findings of one loop in full, and its figures."""
    lines = [f"{finding} {finding.action}" for finding in score.findings] or ["No fault was found."]
    table = aligned([list(row) for row in zip(HEADINGS, cells(score), strict=True)])
    return "\n".join(["", *lines, *score.caveats, "", table])


def _ranking(card: Scorecard, unread: dict[str, str]) -> str:
    """Return a table with a row for each loop, and then the shared oscillations and the logs that were not read."""
    rows = [[name, brief(score), *cells(score)] for name, score in card.loops.items()]
    lines = [aligned([["Log", "Found", *HEADINGS], *rows], numbers=False)] if rows else []
    lines += map(shared_sentence, card.shared_oscillations)
    return "\n".join(
        [*lines, *(f"Not read: {name}: {error.removeprefix(f'{name}: ')}" for name, error in unread.items())]
    )
