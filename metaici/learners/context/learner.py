"""The default learner: related plants differ in a few numbers, found by Levenberg-Marquardt."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from closedloop_envs.checks import check_fields, count
from metaici._util.errors import FitError
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.posterior import USUAL_MEMORY, embedded, posterior
from metaici.estimation.priors import GaussianPrior, Single
from metaici.estimation.search import Search
from metaici.estimation.selection import beats
from metaici.estimation.staging import begin, followed, require_convergence, restarted, stages
from metaici.estimation.windows import Table
from metaici.learners.context.adaptation import Adaptation
from metaici.learners.context.draft_state import draft_state, restored_draft
from metaici.learners.context.meta import MetaTraining
from metaici.learners.contract import Job
from metaici.operators.contract import Weights
from metaici.operators.state_space import StateSpace

# Structure is chosen on an excerpt of about this many steps; the last fit then sees all the data.
SEARCH_ROWS = 12_000
FEWEST_STEPS = 16


@dataclass(frozen=True)
class Context:
    """theta_i = mean + basis z_i,  z_i ~ N(0, I), on the closed-loop simulation error in y and u.

    Meta-training fits the mean, the basis and every source's z together. Adaptation fits z from the source
    that suits the target best, and frees the other weights as far as the data's evidence asks.
    The controller's gains are never used to tell plants apart.

    size: the length of z. None grows it while the held-out error falls.
    """

    size: int | None = None

    needs: ClassVar[str] = "it fits by least squares, which has no place for that operator's penalty"

    def __post_init__(self) -> None:
        if self.size is not None:
            check_fields(self, count, "size", least=0)

    def fit(self, first: Weights, task: list[Episode], job: Job) -> Weights:
        if saved := job.checkpoint.load():
            draft, belief = restored_draft(saved, first)
        else:
            fit = _drafted(first, task, job)
            draft, belief = fit.weights[0], fit.point.belief
            job.checkpoint.save(lambda: draft_state(draft, belief), True)
        if (steps := sum(episode.steps for episode in task)) < FEWEST_STEPS:
            job.warnings.append(f"{steps} steps are too few to check a model on. Record more, or adapt a prior.")
        return _finished(draft, belief, task, job)

    def meta_fit(self, first: Weights, tasks: list[list[Episode]], job: Job) -> Weights:
        return MetaTraining(first, tasks, self.size, job).prior()

    def adapt(self, prior: Weights, task: list[Episode], job: Job) -> Weights:
        adaptation = Adaptation(prior, task)
        found, why = adaptation.best()
        if not why:
            return adaptation.weights(found)
        alone = _rival(prior, found.fit, task, job)
        remedy = "The prior was loosened to fit it" if alone is None else "It was fitted alone, without the prior"
        job.warnings.append(f"This plant is outside the family: {why}. {remedy}, so it may need more data than usual.")
        return alone or adaptation.weights(found)


def _drafted(first: Weights, task: list[Episode], job: Job) -> Fit[Single]:
    """A fit with no prior, on an excerpt of the data and without its held-out rows."""
    progress, sample = job.progress.part(0, 0.8), excerpt(task, SEARCH_ROWS)
    if isinstance(first.operator, StateSpace):
        best = Search.of(first.operator, first.constants, sample, job.seed).best(progress.part(0, 0.8))
        if sample is task:
            return best.fit
        wider = Search.of(first.operator, first.constants, excerpt(task, 4 * SEARCH_ROWS), job.seed)
        return wider.reconsidered(best, progress.part(0.8, 1)).fit
    fit = begin(first, Table.of(sample, first.operator.kind == "loop"), False, job.device)
    return fit.staged(stages(first, sample), 50, progress)


def _finished(draft: Weights, belief: GaussianPrior, task: list[Episode], job: Job) -> Weights:
    job.progress.report(0.8, "all data")
    fit = replace(followed(draft, task, device=job.device), point=Single(belief, draft.theta))
    fit = restarted(fit) if fit.diverged else fit
    require_convergence(fit)
    fit = fit.minimised(60, 1e-3, job.progress.part(0.8, 1))
    a = np.flatnonzero(draft.adaptable & ~fit.weights[0].gauge)
    root = embedded(np.diag(fit.point.belief.pooled[a]), a, len(draft.theta))
    return replace(fit.weights[0], learned=posterior(fit, root, USUAL_MEMORY))


def _rival(prior: Weights, adapted: Fit, task: list[Episode], job: Job) -> Weights | None:
    """The plant fitted alone, if that predicts held-out rows better than the loosened prior does."""
    if not isinstance(prior.operator, StateSpace):
        return None
    order = prior.operator.order if max(episode.steps for episode in task) == 1 else None
    try:
        draft = _drafted(Weights.first(StateSpace(order=order), [task], job.seed), task, job)
        if not adapted.diverged:
            held = followed(adapted.weights[0], draft.problems[0].table.episodes, hold_out=True)
            if not beats(draft, replace(held, point=adapted.point).minimised(20, 2e-3), 0.5):
                return None
        return _finished(draft.weights[0], draft.point.belief, task, job)
    except FitError:
        return None
