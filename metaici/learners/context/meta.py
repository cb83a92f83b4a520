"""`Context`'s meta-training: a search on excerpts, then rounds on all the data that can be checkpointed."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from metaici._util import archive
from metaici.data.episode import Episode
from metaici.estimation.fit import Fit
from metaici.estimation.prediction import PredictionError
from metaici.estimation.residuals import Residuals
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.staging import follow, require_convergence, restart
from metaici.estimation.windows import Table
from metaici.learners.checkpoint import State
from metaici.learners.context.family import Family
from metaici.learners.context.pooling import best_family
from metaici.learners.context.single import Candidate, candidates_in, state_of
from metaici.learners.context.summary import summarise
from metaici.learners.contract import Job
from metaici.operators.weights import Weights

ROUNDS, ROUND_ITERATIONS = 6, 4
# The least fall of the log rms error that earns another round.
WORTH_A_ROUND = 5e-4


@dataclass(frozen=True)
class MetaTraining:
    """One run on this rank's `tasks`. `size` is that of the context, or None to choose it."""

    first: Weights
    tasks: list[list[Episode]]
    size: int | None
    job: Job

    def prior(self) -> Weights:
        """Fit the family, or resume that from the checkpoint, and return its prior."""
        progress, ranks = self.job.progress, self.job.ranks
        if self.size is not None and self.size >= ranks.tasks:
            raise ValueError(f"A context of size {self.size} needs more than {ranks.tasks} source tasks.")
        saved = self.job.checkpoint.load()
        if saved:
            fit, done = self._restore(saved)
        else:
            fit, done = self._on_all_data(best_family(self.first, self.tasks, self.size, self.job)), 0
        while done < ROUNDS:
            self.job.checkpoint.save(partial(self._state, fit, done), now=not done)
            progress.report(0.65 + 0.3 * done / ROUNDS, "all data")
            require_convergence(fit)
            before, fit = fit.residuals.size, fit.minimise(ROUND_ITERATIONS, 1e-4)
            done = done + 1 if before - fit.residuals.size > WORTH_A_ROUND else ROUNDS
        self.job.checkpoint.save(partial(self._state, fit, done), now=True)
        progress.report(0.95, "leaving sources out")
        return summarise(fit, self.size is None)

    def _on_all_data(self, found: Fit[Family]) -> Fit[Family]:
        require_convergence(found)
        found = found.minimise(30, 2e-4)  # Steps cost least while they see only the excerpts.
        pairs = dict(zip(found.problems, self.tasks, strict=True))

        def whole(problem: MultipleShooting, weights: Weights) -> MultipleShooting:
            if (problem.table.logged or problem.table).episodes is pairs[problem]:
                return problem
            table = Table.of(pairs[problem], problem.table.as_loop)
            noise = Residuals.of(problem.moments(weights), problem.table.variation).variance
            return follow(problem.result(weights), table, noise).problems[0]

        fit = replace(found, problems=found.each(whole))
        return restart(fit) if fit.diverged else fit

    def _state(self, fit: Fit[Family], done: int) -> State:
        family, ranks = fit.point, self.job.ranks
        description, arrays = state_of([Candidate(fit.form.at(family.mean), family.prior)])
        z = np.array(ranks.gather(list(family.z)))
        arrays |= archive.prefixed(family={"adaptable": family.adaptable, "basis": family.basis, "z": z})
        for i, own in enumerate(ranks.gather([problem.arrays() for problem in fit.problems])):
            arrays |= archive.prefixed(**{f"task{i}": own})
        return description | {"done": done, "damping": fit.damping}, arrays

    def _restore(self, state: State) -> tuple[Fit[Family], int]:
        (description, arrays), ranks, ((form, prior),) = state, self.job.ranks, candidates_in(state, self.first)
        z = arrays["family/z"][ranks.share.start : ranks.share.stop]
        family = Family(prior, arrays["family/adaptable"], form.theta, arrays["family/basis"], z, ranks)
        problems = []
        for i, task in zip(ranks.share, self.tasks, strict=True):
            own, table = archive.group(arrays, f"task{i}"), Table.of(task, form.operator.kind == "loop")
            kind = PredictionError if "gain" in own else MultipleShooting
            problems.append(kind.from_arrays(table.aligned(form.operator.alignment), own))
        return Fit(form, family, problems, ranks=ranks, damping=description["damping"]), description["done"]
