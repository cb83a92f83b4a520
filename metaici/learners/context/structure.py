"""Choosing a family's structure. A few sources are searched alone, and what they show is tried on excerpts of all."""

from dataclasses import replace
from typing import cast

import numpy as np

from metaici._util.errors import FitError
from metaici._util.progress import SILENT, Progress
from metaici._util.threads import spread
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.estimation.criteria import Selection, can_simulate, select, with_best_loads
from metaici.estimation.diagnostics import controllers_are_exact
from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.prediction import PredictionError, can_predict
from metaici.estimation.priors import Single
from metaici.estimation.search import Search
from metaici.estimation.selection import best_of, is_white
from metaici.estimation.windows import Table
from metaici.learners.context.family import Family
from metaici.learners.context.growth import Growth
from metaici.learners.contract import Job
from metaici.operators.state_space import FEATURES, StateSpace
from metaici.operators.weights import Weights

# The steps of one source that is searched alone, and of all sources together.
PROBE_ROWS, FAMILY_ROWS = 2000, 12_000


def draft_family(first: Weights, tasks: list[list[Episode]], size: int | None, job: Job) -> Fit[Family]:
    """The best family on excerpts of this rank's tasks. `size` is the context's, or None to choose it."""
    as_loop, progress, nu = first.operator.kind == "loop", job.progress.part(0.2, 0.65), tasks[0][0].nu
    probes = [] if as_loop else _probes(first, tasks, job)
    # A load makes a source say little in few rows, and leaves its loop at rest for long.
    predicted = bool(probes) and _needs_prediction(probes, tasks, job)
    rows = max(PROBE_ROWS if predicted else 300, FAMILY_ROWS // job.ranks.tasks)
    tables = [Table.of(excerpt(task, rows), as_loop) for task in tasks]
    growth = Growth(tables, [first.operator.dead_times(nu)] * len(tables), predicted, size, job)
    if not isinstance(first.operator, StateSpace):
        return growth.in_stages(probes[0].choice.fit.weights[0] if probes else first, progress)

    # In one source a spare state can pass by soaking up misfit. All of them together show that up, so the orders are
    # tried upwards: from the lowest that a source chose, or that of a mechanism, to one more than the median.
    probe, ny = probes[(len(probes) - 1) // 2], tasks[0][0].ny
    search, orders = cast(Search, probe.search), [len(each.choice.linear.form.params["A"]) for each in probes]
    seen = np.array([each.choice.fit.problems[0].dead_times for each in probes])
    usual, shifts = np.quantile(seen, 0.5, axis=0, method="lower"), np.zeros((len(tasks), nu), int)
    # Nonlinear plants that nearly agree share one dead time.
    differ = search.wanted.delay is None and (np.ptp(seen, axis=0).max() > 2 or (predicted and seen.any()))
    if differ and (own := _apparent_dead_times(search, search.table.episodes)) is not None:
        apparent = spread(lambda task: _apparent_dead_times(search, task), tasks)
        shifts = np.array([0 * own if each is None else each - own for each in apparent])
    highest = orders[(len(probes) - 1) // 2] + (not _most(probes, "features"))
    found: list[Fit[Family]] = []
    for order in (
        order for order in search.orders() if min(orders[0], 2 * ny) <= order <= highest or search.wanted.order
    ):
        part = progress.part(1 - 0.5 ** len(found), 1 - 0.5 ** (len(found) + 1))
        linears = [fit for fit in search.linears if len(fit.form.params["A"]) == order] or search.linear(order, None)
        if not linears:
            continue
        linear = (
            probe.choice.linear
            if probe.choice.linear in linears
            else linears[0 if _most(probes, "features") and not differ else -1]
        )
        common = linear.problems[0].dead_times if differ else np.minimum(usual, linear.problems[0].dead_times)
        longest = np.array([[table.steps.max() // 3] for table in tables]) * differ
        dead_times = np.clip(common + shifts, 0, longest if differ else None)
        grower, new = replace(growth, dead_times=list(dead_times), longest=list(longest[:, 0])), []
        # Plants far apart agree on what their hidden states mean only if those are rates.
        for rates in (True, False)[search.wanted.rates is not None or not search.suits_rates(linear) :]:
            new.append(_family(grower, search, linear, probes, rates, part))
            if is_white(new[-1]) and not predicted:
                return best_of(found + new)
        if (best := best_of(found := found + new)) not in new or (is_white(best) and order >= max(orders)):
            break
    return best_of(found)


def _family(
    growth: Growth, search: Search, linear: Fit[Single], probes: list[Selection], rates: bool, progress: Progress
) -> Fit[Family]:
    """From this linear plant. It has a tanh layer if that has the advantage."""
    inputs, bends = _most(probes, "input_features"), _most(probes, "features")

    def form(features: int) -> Weights:
        method = search.methods(linear)[0]
        return search.with_layer(
            linear, method, features, bool(features and inputs), rates or bool(search.wanted.rates)
        ).with_noise_model(None)

    plain = growth.linear(form(0), progress.part(0, 0.45))
    plain = growth.with_best_dead_times(plain if bends else growth.or_in_stages(plain, form(0)))
    if search.wanted.features == 0 or (is_white(plain) and not bends and not search.wanted.features):
        return plain
    start = form(search.wanted.features or FEATURES)
    layered = growth.with_layer(plain, start, progress.part(0.45, 1))
    # Only if a source alone was fitted far better is it worth a second try.
    if (
        layered.diverged
        or layered.residuals.excess(np.max([p.choice.fit.residuals.variance for p in probes], axis=0)) > 1.35
    ):
        layered = growth.or_in_stages(layered, start)
    return layered if search.wanted.features else best_of([plain, layered])


def _most(probes: list[Selection], setting: str) -> bool:
    return 2 * sum(bool(getattr(probe.choice.fit.form.operator, setting)) for probe in probes) > len(probes)


def _probes(first: Weights, tasks: list[list[Episode]], job: Job) -> list[Selection]:
    """Of the two sources with most data and, if they disagree, a third. The lowest order comes first."""
    ranks, progress, errors = job.ranks, job.progress.part(0, 0.2), []
    steps = ranks.gather([sum(episode.steps for episode in task) for task in tasks])
    richest = np.argsort(-np.array(steps), kind="stable")[:3]
    samples = ranks.gather([excerpt(t, PROBE_ROWS) for i, t in zip(ranks.share, tasks, strict=True) if i in richest])

    def probe(i: int) -> Selection | None:
        part = SILENT if i == 1 else progress.part(i / 3, min(1, (i + 2) / 3))
        try:
            return select(first, Table.of(samples[i]), job.seed, job.device, part)
        except FitError as error:
            errors.append(error)
            return None

    found = [result for result in spread(probe, range(len(samples[:2])), job.device == "cpu") if result]
    shapes = {(fit.form.theta.size, fit.problems[0].dead_times.any()) for (fit, _), _ in found}
    if len(samples) > 2 and (errors or len(shapes) > 1) and (third := probe(2)):
        found.append(third)
    if not found:
        raise errors[0]
    return sorted(found, key=lambda probe: probe.choice.linear.form.theta.size)


def _needs_prediction(probes: list[Selection], tasks: list[list[Episode]], job: Job) -> bool:
    """Whether to fit the family by prediction error.

    One source under a load would spoil a fit by simulation error, which so needs a reason: sources that chose it for
    their coloured errors, or else nonlinear ones without a load, for which it is cheaper.
    """
    tables = (Table.of(excerpt(task, PROBE_ROWS)) for task in tasks)
    possible, exact = np.all(job.ranks.gather([(can_predict(t), controllers_are_exact(t)) for t in tables]), axis=0)
    if not possible:
        return False
    fits = [probe.choice.fit for probe in probes]
    predicted = [with_best_loads(fit) for fit in fits if isinstance(fit.problems[0], PredictionError)]
    if not (exact and all(map(can_simulate, predicted))):
        return True
    loaded = sum(cast(PredictionError, fit.problems[0]).noise.channels.loads > 0 for fit in predicted)
    coloured = sum(not (isinstance(fit.problems[0], PredictionError) or is_white(fit)) for fit in fits)
    linear = all(getattr(fit.form.operator, "features", None) == 0 for fit in fits)
    return loaded > coloured or (linear and not coloured)


def _apparent_dead_times(search: Search, task: list[Episode]) -> np.ndarray | None:
    """Those of a source's simplest linear plant. With more states, a zero could stand in for part of them."""
    table = Table.of(excerpt(task, PROBE_ROWS))
    simplest = replace(search, table=table, predicted=can_predict(table), hints=(), linears=[])
    fits = simplest.linear(table.y.shape[1], None)
    return fits[-1].problems[0].dead_times if fits else None
