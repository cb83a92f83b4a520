"""What each command does. It returns an exit code, or None for 0."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import metaici
from metaici._util.writing import require_replaceable, write_file
from metaici.cli.output import BELOW_MINIMUM, Output
from metaici.cli.simulation import simulated
from metaici.cli.sources import Source, read_all
from metaici.data.episode import Episode
from metaici.logs.overview import overview


def inspect(options: Namespace, out: Output) -> None:
    if options.y is not None:
        read_all(options, options.logs, out)
        return
    for path in options.logs:
        columns = overview(path, options.decimal, options.sheet, options.encoding)
        out.data.setdefault("logs", []).append({"path": str(path), "columns": columns.to_dict("records")})
        out.say(f"{path}\n{columns.to_string(index=False, na_rep='', float_format='{:g}'.format)}")
    out.say("Add --y, --u, --setpoint and --time to see the episodes and the controller.")


def fit(options: Namespace, out: Output) -> None:
    _learn(
        options, out, lambda task: metaici.fit(task, order=options.order, seed=options.seed, progress=not options.quiet)
    )


def adapt(options: Namespace, out: Output) -> None:
    prior = _load(options.saved, metaici.Prior)
    _learn(options, out, partial(prior.adapt, progress=not options.quiet), prior)


def meta_fit(options: Namespace, out: Output) -> None:
    plants = [sorted(p for p in log.glob("[!.]*") if p.is_file()) if log.is_dir() else [log] for log in options.logs]
    if len(plants) < 2 or not all(plants):
        raise ValueError("A prior needs two plants or more. Give one log, or one folder of logs, for each.")
    paths = [path for plant in plants for path in plant]
    _require_writable(paths, prior=options.out)
    sources = read_all(options, paths, out, groups=[i for i, plant in enumerate(plants) for _ in plant])
    tasks = [_episodes(source for source in sources if source.group == i) for i in range(len(plants))]
    prior = metaici.meta_fit(tasks, order=options.order, seed=options.seed, progress=not options.quiet)
    prior.save(options.out)
    out.data |= {"prior": str(options.out), "plants": len(tasks)}
    out.say(f"Saved the prior of {len(tasks)} plants as {options.out}.")


def evaluate(options: Namespace, out: Output) -> int | None:
    model = _load(options.saved, metaici.Model)
    _require_writable(options.logs, report=options.report)
    sources = read_all(options, options.logs, out, model)
    scores = model.evaluate(_episodes(sources), warmup=options.warmup)
    out.data |= {name: getattr(scores, name) for name in ("fit_y", "fit_u", "fit_open_loop")}
    out.say(scores)
    if options.report:
        # Data with the very extremes that the model remembers are, in all likelihood, those that it was fitted on.
        seen = np.isin(model.profile.y_range, np.concatenate([run.episode.y for run in scores.runs])).all()
        _report(options.report, out, model, sources, scores=scores, unseen=not seen)
    return BELOW_MINIMUM if options.min_fit is not None and not np.all(scores.fit_y >= options.min_fit) else None


def simulate(options: Namespace, out: Output) -> None:
    _require_writable([options.logs] if options.logs else [], simulation=options.out)
    frame, signals = simulated(_load(options.saved, metaici.Model), options, out)
    text = frame.to_csv(index=False, lineterminator="\n", float_format="%.10g")
    if options.out:
        write_file(options.out, "simulation", text.encode("utf-8-sig"))
        out.data["out"] = str(options.out)
        out.say(f"Wrote {len(frame)} rows to {options.out}.")
    else:
        out.data |= signals
        out.say(text.rstrip())


def _learn(options: Namespace, out: Output, learn: Callable[[list[Episode]], Any], prior: Any = None) -> None:
    from metaici.report.holdout import holdout

    paths, report = [*options.logs, *(options.validate or [])], options.report
    report = report or options.out.with_name(f"{options.out.stem}.report.html")
    _require_writable(paths, model=options.out, report=report)
    sources = read_all(options, paths, out, prior, [int(i >= len(options.logs)) for i in range(len(paths))])
    training, unseen = ([source for source in sources if source.group == group] for group in (0, 1))

    model = learn(_episodes(training))
    if any(source.law == "unknown" for source in training):
        doubt = "No controller is known, so the model was fitted directly from u to y. Under feedback that may bias it."
        model = replace(model, notes=(*model.notes, doubt))
        out.warn(doubt)
    model.save(options.out)
    out.data["model"] = str(options.out)
    out.say(f"Saved the model as {options.out}.")

    trial = None
    if not unseen and not options.no_holdout:
        with warnings.catch_warnings(action="ignore"):  # Doubts about a model that nobody gets would only confuse.
            trial = holdout(learn, _episodes(training))
    scores = model.evaluate(_episodes(unseen or training))
    out.data |= {name: getattr(scores, name) for name in ("fit_y", "fit_u", "fit_open_loop")}
    out.say(f"On {'the validation logs' if unseen else 'its own data'}:\n{scores}")
    _report(report, out, model, sources, scores=scores, unseen=bool(unseen), trial=trial)


def _report(path: Path, out: Output, model: Any, sources: list[Source], **evidence: Any) -> None:
    from metaici.report.page import write_page
    from metaici.report.verdict import Evidence

    found = Evidence(model, **evidence)
    write_page(found, path, {str(source.path): source.notes for source in sources})
    out.data |= {"report": str(path), "verdict": [use._asdict() for use in found.uses], "doubts": found.doubts}
    out.data["held_out"] = found.trial and found.trial._asdict()
    out.say("\n".join(f"{use.name}: {use.answer}. {use.reason}" for use in found.uses))
    for doubt in found.doubts:
        out.say(f"Doubt: {doubt}")
    out.say(f"Wrote the report to {path}.")


def _episodes(sources: Iterable[Source]) -> list[Episode]:
    return [episode for source in sources for episode in source.episodes]


def _load(path: Path, kind: type) -> Any:
    saved = metaici.load(path)
    if not isinstance(saved, kind):
        raise ValueError(f"{path} holds a {type(saved).__name__}, and this command needs a {kind.__name__}.")
    return saved


def _require_writable(logs: list[Path], **outputs: Path | None) -> None:
    """Before any long work: no output, given by its kind, replaces a log, another output or another kind of file."""
    taken = [path.resolve() for path in logs]
    for kind, path in outputs.items():
        if path is None:
            continue
        if path.resolve() in taken:
            raise ValueError(f"Writing {path} would replace a file that this command needs. Choose another name.")
        require_replaceable(path, kind)
        taken.append(path.resolve())
