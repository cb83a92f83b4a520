"""The prior of a family of processes, and the fit of one more plant under it.

The plants share a structure, and the numbers of each output's paths are Gaussian across the family. Each plant has
its own disturbances and its own valve.
"""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from metaici._util import archive
from metaici._util.errors import NotApplicable
from metaici.data.episode import Episode
from metaici.learners.bayes.population import (
    Gaussian,
    most_likely_population,
    predictive_prior,
    square_root_of,
    stacked,
)
from metaici.learners.contract import Job, source_summary
from metaici.learners.process.fitting import PlantPrior, ProcessFit
from metaici.learners.process.misfit import is_explained, misfit, needs_no_rival
from metaici.learners.process.posterior import likelihood
from metaici.learners.process.search import Found, search
from metaici.learners.process.starts import in_given_form
from metaici.learners.process.stretches import is_step_test
from metaici.learners.process.weights import filter_noise, forms_of, plant_weights
from metaici.operators.process.operator import PathForm, Process
from metaici.operators.weights import Weights

# The structure is chosen on this many sources.
PROBES = 4
# Where other forms are tried too, a process model is given up once two sources have a `misfit` above this.
# Data that are richer than a step test must be explained in full, as they suit those other forms.
POOR = 0.1
# A plant lies outside the family if the prior adds this much more to its cost than it does for a typical member.
OUTSIDE = 25.0


def family_prior(first: Weights, tasks: list[list[Episode]], job: Job) -> Weights:
    """Return the typical plant of a family, with all that `adapt`, `Prior.sample` and the online estimator need."""
    first, explains = _shared_structure(first, tasks, job)
    quiet, members = replace(job, has_rivals=False, progress=job.progress.part(0, 0)), []
    for i, task in enumerate(tasks):
        job.progress.report(0.2 + 0.8 * i / len(tasks))
        members.append(search(first, task, quiet).fits)
    costs = zip(*job.ranks.gather([[likelihood(fit) for fit in fits] for fits in members]), strict=True)
    learned: Any = source_summary([fits[0].record.table for fits in members], job.ranks)
    for output, plants in enumerate(map(stacked, map(list, costs))):
        vague = Gaussian(0 * plants.theta[0], np.diag(10 * np.abs(plants.theta).max(axis=0) + 1e-6))
        gaussian = predictive_prior(plants, most_likely_population(plants, vague), vague)
        learned |= archive.prefixed(**{f"paths{output}": gaussian._asdict()})
    sources = [_without_valves(first, fits) for fits in members]
    rows = [(w.theta, w.operator.dead_times(tasks[0][0].nu), w.learned["filter_noise"]) for w in sources]
    thetas, dead_times, noises = map(np.array, zip(*job.ranks.gather(rows), strict=True))
    typical = job.ranks.gather(sources[:1])[0]
    deviations = thetas - (mean := thetas.mean(axis=0))
    root = square_root_of(np.vstack([deviations * np.sqrt(2 / len(thetas)), np.diag(0.1 * np.abs(mean) + 1e-9)]))
    learned |= {"root": root, "basis": root, "scale": np.array(1.0), "sources": np.linalg.solve(root, deviations.T).T}
    learned |= {"dead_times": dead_times, "filter_noise": np.median(noises, axis=0), "explained": np.array(explains)}
    kept = {name: value for name, value in typical.learned.items() if name != "posterior"}
    weights = replace(typical.at(mean), learned=kept | learned, traced=first.traced)
    return weights.with_dead_times(np.quantile(dead_times, 0.5, axis=0, method="lower"))


def _without_valves(first: Weights, fits: list[ProcessFit]) -> Weights:
    """Return a source's weights in the family's structure, which has no valve."""
    weights = plant_weights(first, fits, [filter_noise(fit) for fit in fits])
    paths = tuple(path._replace(has_valve=False) for path in cast(Process, weights.operator).paths or ())
    params = {name: value for name, value in weights.params.items() if not name.startswith("valve")}
    free = Weights(replace(cast(Process, weights.operator), paths=paths), params, weights.constants, weights.learned)
    states = free.core.init(first.constants["y_offset"]).size + 2 * len(fits)
    return replace(free, learned=free.learned | {"gain": np.zeros((states, len(fits)))}, traced={})


def _shared_structure(first: Weights, tasks: list[list[Episode]], job: Job) -> tuple[Weights, bool]:
    """Return the operator with the paths that suit a few sources best in all, and whether it explains them."""
    operator, picks = cast(Process, first.operator), np.linspace(0, job.ranks.tasks - 1, PROBES).round()
    probes, poor = [], 0
    for task in job.ranks.gather([task for i, task in zip(job.ranks.share, tasks, strict=True) if i in picks]):
        probes.append(search(first, task, replace(job, progress=job.progress.part(0, 0.2))).fits)
        poor += max(map(misfit, probes[-1])) > POOR or not (is_step_test(task) or all(map(is_explained, probes[-1])))
        if job.has_rivals and poor > 1:
            raise NotApplicable("Lags and dead times leave much of these data unexplained.")
    paths, unexplained = list[PathForm](), 0
    for fits in zip(*probes, strict=True):
        forms = dict.fromkeys(tuple(form._replace(delay=0, has_valve=False) for form in forms_of(fit)) for fit in fits)
        trials = {form: [in_given_form(fit, replace(operator, paths=form)) for fit in fits] for form in forms}
        paths += (best := min(trials, key=lambda form: sum(fit.score for fit in trials[form])))
        unexplained = max(unexplained, sum(not needs_no_rival(fit) for fit in trials[best]))
    return replace(first, operator=replace(operator, paths=tuple(paths))), unexplained <= len(probes) // PROBES


def member(prior: Weights, task: list[Episode], job: Job) -> tuple[Found, bool]:
    """Return the fit of one plant under a family's prior, and whether the plant lies outside the family."""
    gaussians = [Gaussian(**archive.group(dict(prior.learned), f"paths{i}")) for i in range(task[0].ny)]  # type: ignore[arg-type]
    found = search(prior, task, job, [PlantPrior(mean, np.linalg.inv(root)) for mean, root in gaussians])
    surprises = (fit.cost - replace(fit, prior=None).refined().cost for fit in found.fits)
    return found, any(surprise > len(mean) + OUTSIDE for surprise, (mean, _) in zip(surprises, gaussians, strict=True))
