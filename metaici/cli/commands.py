"""One function for each command. Each returns an exit code, or None for 0."""

import warnings
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

import metaici
from metaici._util.writing import write_file
from metaici.cli.learning import (
    episodes_of,
    learner,
    load,
    model_of,
    operator_of,
    report,
    require_writable,
    say_process_models,
    unit_is_assumed,
)
from metaici.cli.output import BELOW_MINIMUM, Output
from metaici.cli.simulation import simulated
from metaici.cli.sources import logs_in, read_all
from metaici.logs.overview import overview


def inspect(options: Namespace, out: Output) -> None:
    """List the columns of each log or, once they are named, show its episodes and its controller."""
    if options.y is not None:
        read_all(options, options.logs, out)
        return
    for path in options.logs:
        columns = overview(path, options.decimal, options.sheet, options.encoding)
        out.data.setdefault("logs", []).append({"path": str(path), "columns": columns.to_dict("records")})
        out.say(f"{path}\n{columns.to_string(index=False, na_rep='', float_format='{:g}'.format)}")
    out.say("Add --y, --u, --setpoint and --time to see the episodes and the controller.")


def fit(options: Namespace, out: Output) -> None:
    """Learn one plant from its logs."""
    _learn(options, out)


def adapt(options: Namespace, out: Output) -> None:
    """Learn one plant from its logs and a saved prior."""
    _learn(options, out, load(options.saved, metaici.Prior))


def meta_fit(options: Namespace, out: Output) -> None:
    """Learn a family's prior from one log, or one folder of logs, for each plant."""
    plants = [logs_in(log) for log in options.logs]
    if len(plants) < 2:
        raise ValueError("A prior needs two plants or more. Give one log, or one folder of logs, for each.")
    paths = [path for plant in plants for path in plant]
    require_writable(paths, prior=options.out)
    sources = read_all(options, paths, out, groups=[i for i, plant in enumerate(plants) for _ in plant])
    tasks = [episodes_of(source for source in sources if source.group == i) for i in range(len(plants))]
    prior = metaici.meta_fit(
        tasks, operator=operator_of(options, episodes_of(sources)), seed=options.seed, progress=not options.quiet
    )
    prior.save(options.out)
    out.data |= {"prior": str(options.out), "plants": len(tasks)}
    out.say(f"Saved the prior of {len(tasks)} plants as {options.out}.")


def evaluate(options: Namespace, out: Output) -> int | None:
    """Score a saved model on logs."""
    model = load(options.saved, metaici.Model)
    require_writable(options.logs, report=options.report)
    sources = read_all(options, options.logs, out, model)
    scores = model.evaluate(episodes_of(sources), warmup=options.warmup)
    out.data |= {name: getattr(scores, name) for name in ("fit_y", "fit_u", "fit_open_loop")}
    out.say(scores)
    if options.report:
        from metaici.report.verdict import Evidence, has_extremes_of

        seen = has_extremes_of(model, episodes_of(sources))
        assumed = unit_is_assumed(sources)
        evidence = Evidence(model, episodes_of(sources), not seen, warmup=options.warmup, unit_is_assumed=assumed)
        report(evidence, options.report, out, sources)
    return BELOW_MINIMUM if options.min_fit is not None and not np.all(scores.fit_y >= options.min_fit) else None


def simulate(options: Namespace, out: Output) -> None:
    """Run a saved model, and write the run as CSV."""
    require_writable([options.logs] if options.logs else [], simulation=options.out)
    frame, signals = simulated(load(options.saved, metaici.Model), options, out)
    text = frame.to_csv(index=False, lineterminator="\n", float_format="%.10g")
    if options.out:
        write_file(options.out, "simulation", text.encode("utf-8-sig"))
        out.data["out"] = str(options.out)
        out.say(f"Wrote {len(frame)} rows to {options.out}.")
    else:
        out.data |= signals
        out.say(text.rstrip())


def tune(options: Namespace, out: Output) -> int | None:
    """Propose gains from logs or from a saved model."""
    from metaici.cli import tuning

    return tuning.tune(options, out)


def diagnose(options: Namespace, out: Output) -> int | None:
    """Find the faults of each loop, and rank the loops."""
    from metaici.cli import diagnosis

    return diagnosis.diagnose(options, out)


def benchmark(options: Namespace, out: Output) -> None:
    """Score a method on the plant families."""
    from metaici.cli.benchmark import benchmark

    benchmark(options, out)


def _learn(options: Namespace, out: Output, prior: Any = None) -> None:
    """Learn a model, save it, judge it on data that it has not seen, and write its report."""
    from metaici.report.holdout import holdout
    from metaici.report.verdict import Evidence

    paths, page = [*options.logs, *(options.validate or [])], options.report
    page = page or options.out.with_name(f"{options.out.stem}.report.html")
    require_writable(paths, model=options.out, report=page)
    sources = read_all(options, paths, out, prior, [int(i >= len(options.logs)) for i in range(len(paths))])
    training, unseen = ([source for source in sources if source.group == group] for group in (0, 1))

    model = model_of(learn := learner(options, prior), training)
    model.save(options.out)
    out.data["model"] = str(options.out)
    out.say(f"Saved the model as {options.out}.")

    evidence = Evidence(model, episodes_of(unseen or training), bool(unseen), unit_is_assumed=unit_is_assumed(sources))
    if not unseen and not options.no_holdout:
        with warnings.catch_warnings(action="ignore"):  # Doubts about a model that nobody gets would only confuse.
            evidence = replace(evidence, trial=holdout(learn, [run.episode for run in evidence.scores.runs]))
    say_process_models(out, model, evidence.proposal, sources)
    out.data |= {name: getattr(evidence.scores, name) for name in ("fit_y", "fit_u", "fit_open_loop")}
    out.say(f"\nOn {'the validation logs' if unseen else 'its own data'}:\n{evidence.scores}")
    report(evidence, page, out, sources)
