"""The learner for equations with few parameters."""

from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np

from metaici._util.errors import ADVICE, FitError
from metaici._util.threads import spread
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.estimation.improve import improve
from metaici.estimation.windows import Table
from metaici.learners.bayes import adaptation
from metaici.learners.bayes.dead_times import other_dead_times
from metaici.learners.bayes.fitting import LikelihoodFit
from metaici.learners.bayes.population import Gaussian, most_likely_population, predictive_prior, slack, stacked
from metaici.learners.bayes.structure import best_structure
from metaici.learners.contract import Job, guarded_numerics, source_summary
from metaici.operators.contract import Operator
from metaici.operators.sparse import Sparse, within
from metaici.operators.weights import Learned, Weights
from metaici.systems.profile import data_range

# The structure and the noise model are chosen on about this many steps, of about this many sources.
SEARCH_ROWS, FEWEST_SOURCES, MOST_SOURCES = 5000, 3, 12
# The plants and their population are fitted in turn this many times.
ROUNDS = 3
# A prior keeps this many of its widest directions apart, for the design of excitation.
DIRECTIONS = 8


@dataclass(frozen=True)
class EmpiricalBayes:
    """The learner of `Sparse` and `Equations`, which searches for the structure and estimates a Gaussian prior.

    theta_i ~ N(mean, covariance) for each plant i, with the likelihood of an extended Kalman filter.

    `meta_fit` estimates the mean and the full covariance from the sources, so there is no size of a context to choose.
    `adapt` finds the most probable parameters under that prior, and widens it if the plant's data contradict it.
    The filter's noise model is estimated too: sensor noise and, where the data show them, process noise, loads on the
    inputs and coloured sensors. The controller is not used, so it need not be known.
    """

    needs: ClassVar[str] = "it needs a plant whose outputs are its first states, with few parameters"
    sorts: ClassVar[bool] = True

    def fit(self, first: Weights, task: list[Episode], job: Job) -> Weights:
        """Return the weights and the structure that explain the episodes of one plant best, with no prior."""
        with guarded_numerics():
            fit = best_structure(first, [Table.of(sample := _sample(task, SEARCH_ROWS))], job)
            if sample is not task:
                fit = LikelihoodFit.approach(fit.form, Table.of(task), fit.noise, fit.prior)
            return _finished(adaptation.with_posterior(_converged(fit)), fit, [fit], job)

    def meta_fit(self, first: Weights, tasks: list[list[Episode]], job: Job) -> Weights:
        """Return the structure that the source plants share, and the Gaussian prior of their parameters."""
        longest = max(job.ranks.gather([max(episode.steps for episode in task) for task in tasks]))
        rows = int(np.clip(longest, SEARCH_ROWS // MOST_SOURCES, SEARCH_ROWS // FEWEST_SOURCES))
        picks = np.linspace(0, job.ranks.tasks - 1, min(SEARCH_ROWS // rows, job.ranks.tasks)).round()
        own = [task for i, task in zip(job.ranks.share, tasks, strict=True) if i in picks]
        samples = job.ranks.gather([_sample(task, SEARCH_ROWS // len(picks)) for task in own])
        with guarded_numerics():
            fit = _converged(best_structure(first, [Table.of(sample) for sample in samples], job))
            return _prior(fit, [Table.of(task) for task in tasks], first.operator, job)

    def adapt(self, prior: Weights, task: list[Episode], job: Job) -> Weights:
        """Return the weights of a new plant with their posterior, given the family's prior and that
        plant's episodes.
        """
        with guarded_numerics():
            fit, outside = adaptation.adapt(prior, Table.of(task))
            if outside:
                job.warnings.append(
                    "This plant is outside the family: no member of the family explains its data. The prior was "
                    "loosened to fit it, so it may need more data than usual."
                )
            return adaptation.with_posterior(_converged(fit))


def _sample(task: list[Episode], rows: int) -> list[Episode]:
    """Return about this many steps of a task, in whole episodes if they are short enough. Each start costs data."""
    longest = max(episode.steps for episode in task)
    if longest > 1.3 * rows or (count := round(rows / np.mean([episode.steps for episode in task]))) >= len(task):
        return excerpt(task, rows) if longest > 1.3 * rows else task
    return [task[i] for i in np.linspace(len(task) - 1, 0, max(1, count)).round().astype(int)]


def _finished(weights: Weights, draft: LikelihoodFit, members: list[LikelihoodFit], job: Job) -> Weights:
    """Record whether the draft explains its data. If not, its terms are trusted only within the members' data."""
    weights = replace(weights, learned=weights.learned | Learned(explained=np.array(draft.is_explained)))
    if draft.is_explained or not isinstance(weights.operator, Sparse):
        return weights
    (ny, nu), plants = (
        (len(weights.constants[name]) for name in ("y_scale", "v_scale")),
        [m.plants[0].plant for m in members],
    )
    names, n = weights.operator.state_names(ny, nu), cast(int, weights.operator.order)
    rows = np.concatenate(job.ranks.gather([data_range(np.hstack([p.states[:, :n], p.inputs])) for p in plants]))
    return replace(
        weights, constants=within(weights.constants, [*names[:n], *(f"u{i}" for i in range(nu))], rows), traced={}
    )


def _converged(fit: LikelihoodFit) -> LikelihoodFit:
    if fit.cost == np.inf:
        raise FitError(f"The model diverged on the data that it was being fitted to. {ADVICE}")
    return fit


def _prior(draft: LikelihoodFit, tables: list[Table], given: Operator, job: Job) -> Weights:
    """Fit every source to all its data under the draft's structure, together with the population that they form.

    given: the operator as the user gave it, which says what was left open.
    """
    ranks, belief = job.ranks, Gaussian.belief_of(draft.form)
    costs = stacked([plant.quadratic for plant in draft.plants])
    population = most_likely_population(costs, belief)
    start, wide = draft.form.at(population.mean), population.widened(4.0, slack(population, belief))
    members = spread(lambda table: LikelihoodFit.approach(start, table, draft.noise, wide), tables)
    if given.searches_dead_times:  # A source that the shared dead times do not suit may have its own.
        members = [improve(fit, [other_dead_times]) if _misfits(fit, draft) else fit for fit in members]
    for round_ in range(ROUNDS):
        job.progress.report(0.8 + 0.2 * round_ / ROUNDS, "all data")
        costs = stacked(ranks.gather([fit.plants[0].quadratic for fit in members]))
        population = most_likely_population(costs, belief)
        if round_ < ROUNDS - 1:
            members = [replace(fit, prior=population).with_best_parameters(3) for fit in members]
    prior = predictive_prior(costs, population, belief)
    axes, sizes, _ = np.linalg.svd(prior.root)
    basis, dead_times = (axes * sizes)[:, :DIRECTIONS], np.array(ranks.gather([fit.dead_times for fit in members]))
    learned = source_summary(tables, ranks) | Learned(
        root=prior.root,
        release=slack(population, belief),
        noise=adaptation.innovation_variances(draft),
        dead_times=dead_times,
        searched_dead_times=np.array(given.searches_dead_times),
        searched_terms=np.array(isinstance(given, Sparse) and given.equations is None),
        basis=basis,
        scale=np.array(1.0),
        sources=(costs.theta - prior.mean) @ np.linalg.pinv(basis).T,
    )
    mean = draft.form.at(prior.mean).with_dead_times(np.quantile(dead_times, 0.5, axis=0, method="lower"))
    mean = replace(mean, learned=learned | draft.noise.arrays(dead_times.shape[1]))  # type: ignore[arg-type]
    return _finished(mean, draft, members, job)


def _misfits(member: LikelihoodFit, draft: LikelihoodFit) -> bool:
    return len(draft.noise.parts) > 1 or adaptation.is_surprised(member)
