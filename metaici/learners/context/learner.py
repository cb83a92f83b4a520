"""The learner of `StateSpace`: related plants differ in a few numbers, found by Levenberg-Marquardt."""

from dataclasses import dataclass
from typing import ClassVar

from closedloop_envs.checks import check_fields, count
from metaici._util.errors import FitError
from metaici._util.notes import PoorDataNote
from metaici._util.threads import serial_blas
from metaici.data.episode import Episode
from metaici.estimation.comparison import advantage
from metaici.estimation.fit import Fit
from metaici.estimation.staging import follow
from metaici.estimation.windows import Table
from metaici.learners.context import single
from metaici.learners.context.adaptation import adapt
from metaici.learners.context.meta import MetaTraining
from metaici.learners.contract import Job
from metaici.operators.state_space import StateSpace
from metaici.operators.weights import Weights

FEWEST_STEPS = 16
# A plant that is fitted alone must take this much off the log rms error of its fit under the prior.
CLEARLY = 0.05


@dataclass(frozen=True)
class Context:
    """The learner of `StateSpace`, under which the plants of a family differ in a short context vector z.

    theta_i = mean + basis z_i,  z_i ~ N(0, I), on the prediction error or the closed-loop simulation error.

    Meta-training fits the mean, the basis and every source's z together. Each plant has its own dead times and noise
    model. Adaptation fits z from the source that suits the target best, and frees the other weights as far as the
    data's evidence asks. The controller's gains are never used to tell plants apart.

    size: the length of z. None grows it while the evidence rises.
    """

    size: int | None = None

    needs: ClassVar[str] = "it fits by least squares, which has no place for that operator's penalty"
    sorts: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.size is not None:
            check_fields(self, count, "size", least=0)

    def fit(self, first: Weights, task: list[Episode], job: Job) -> Weights:
        """Return the weights and the structure that explain the episodes of one plant best, with no prior."""
        first, table = first.economise(), Table.of(task, first.operator.kind == "loop")
        if (steps := int(table.steps.sum())) < FEWEST_STEPS:
            job.warnings.append(
                PoorDataNote(f"{steps} steps are too few to check a model on. Record more, or adapt a prior.")
            )
        with serial_blas(first.theta.size):
            if saved := job.checkpoint.load():
                found = single.candidates_in(saved, first)
            else:
                found = single.candidates(first, table, job)
                job.checkpoint.save(lambda: single.state_of(found), True)
            return single.finish(found, first, table, job)

    def meta_fit(self, first: Weights, tasks: list[list[Episode]], job: Job) -> Weights:
        """Return the structure and the mean weights of a family, and the directions in which its plants differ."""
        first = first.economise()
        with serial_blas(first.theta.size):
            return MetaTraining(first, tasks, self.size, job).prior()

    def adapt(self, prior: Weights, task: list[Episode], job: Job) -> Weights:
        """Return the weights of a new plant with their posterior, given the family's prior and that
        plant's episodes.
        """
        with serial_blas(prior.theta.size):
            found = adapt(prior, Table.of(task, prior.operator.kind == "loop"))
            if not found.outside:
                return found.weights()
            alone = _fitted_alone(prior, found.fit, task, job)
            remedy = "The prior was loosened to fit it" if alone is None else "It was fitted alone, without the prior"
            job.warnings.append(
                f"This plant is outside the family: {found.outside}. {remedy}, so it may need more data than usual."
            )
            return alone or found.weights()


def _fitted_alone(prior: Weights, adapted: Fit, task: list[Episode], job: Job) -> Weights | None:
    """Return the plant fitted without the prior, if that fits better than the loosened prior, and has more evidence."""
    if not isinstance(prior.operator, StateSpace):
        return None
    table = adapted.table.logged or adapted.table
    first = Weights.first(StateSpace(prior.operator.order if table.steps.max() == 1 else None), [task], job.seed)
    try:
        alone = single.finish(single.candidates(first, table, job), first, table, job)
    except FitError:
        return None
    # Having fewer weights is not enough: those of the prior also hold what the sources showed beyond these data.
    rival = follow(alone, table)
    fits_better = rival.is_predictor != adapted.is_predictor or rival.residuals.size < adapted.residuals.size - CLEARLY
    return alone if fits_better and advantage(rival, adapted) > 0 else None
