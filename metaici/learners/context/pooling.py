"""The search for a family's structure, on excerpts of its sources.

A few sources are first searched alone, which gives the criterion and a linear plant. That plant is fitted to all the
sources, and gets directions in which they may differ. It then goes through the moves of one plant. The directions are
in place before a tanh layer comes, which would otherwise be spent on telling the plants apart.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from metaici._util.errors import ADVICE, FitError
from metaici._util.progress import SILENT
from metaici._util.threads import spread
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.estimation.arx import arx_estimates
from metaici.estimation.comparison import advantage, best_of, improvements
from metaici.estimation.diagnostics import can_simulate, controllers_are_exact
from metaici.estimation.fit import Fit
from metaici.estimation.prediction import can_predict
from metaici.estimation.priors import Member, Single
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.staging import POLES, best_predictor, window_lengths
from metaici.estimation.windows import Table
from metaici.learners.context.dead_times import dead_time_move
from metaici.learners.context.family import Family
from metaici.learners.context.linear import LinearFits
from metaici.learners.context.moves import FEATURE_STEP, Moves
from metaici.learners.context.single import best_fit
from metaici.learners.contract import Job
from metaici.operators.state_space import FEATURES, StateSpace
from metaici.operators.weights import Weights

# This many sources are searched alone, with this share of the effort.
PROBES, PROBE_EFFORT = 3, 0.01
# The steps of one such source, and of all the sources together.
PROBE_ROWS, FAMILY_ROWS = 2000, 12_000
LARGEST_CONTEXT = 6
# A direction that lowers the log rms error by this much stays until cross-validation has judged it.
WORTH_A_DIRECTION = 0.015


def best_family(first: Weights, tasks: list[list[Episode]], size: int | None, job: Job) -> Fit[Family]:
    """Return the best family on excerpts of this rank's tasks. `size` is that of the context, or None to choose it."""
    as_loop = first.operator.kind == "loop"
    probes = [] if as_loop else _probes(first, tasks, job)
    tables = [Table.of(excerpt(task, PROBE_ROWS), as_loop) for task in tasks]
    possible, exact = np.all(job.ranks.gather([(can_predict(t), controllers_are_exact(t)) for t in tables]), axis=0)
    predictors = [fit for fit, _ in probes if fit.is_predictor]
    loaded = sum(fit.problems[0].order > fit.problems[0].plant_order for fit in predictors)
    predicted = bool(possible and (not exact or 2 * loaded > len(probes) or not all(map(can_simulate, predictors))))
    # Under a load, a few rows say little of a source.
    rows = max(PROBE_ROWS if predicted else 300, FAMILY_ROWS // job.ranks.tasks)
    pool = Pool([Table.of(excerpt(task, rows), as_loop) for task in tasks], predicted, size, job)
    if not isinstance(first.operator, StateSpace):
        return pool.in_stages(probes[0][0].weights[0] if probes else first)

    probe, linear = probes[(len(probes) - 1) // 2]
    moves = FamilyMoves(linear, predicted, progress=job.progress.part(0.4, 0.65), pool=pool)
    order, rates = probe.problems[0].plant_order, cast(StateSpace, probe.form.operator).rates
    start = linear.of_order(order, probe.table.alignment) or linear.best()
    job.progress.report(0.2, "linear family")
    fit = pool.fit(moves.in_form(start, bool(rates)).with_dead_times(probe.dead_times[0]))
    fit = improvements(
        fit, [dead_time_move(linear.longest_dead_time), moves.own_dead_times, moves.as_rates, moves.other_linear_parts]
    )[-1]
    return pool.with_directions(moves.search(moves.with_terms_of(linear.wanted, fit), job.effort)[-1])


def _probes(first: Weights, tasks: list[list[Episode]], job: Job) -> list[tuple[Fit[Single], LinearFits]]:
    """Return `best_fit` of each of the sources with the most data, sorted by order. All ranks get the same."""
    ranks = job.ranks
    steps = ranks.gather([sum(episode.steps for episode in task) for task in tasks])
    richest = np.argsort(-np.array(steps), kind="stable")[:PROBES]
    samples = ranks.gather([excerpt(t, PROBE_ROWS) for i, t in zip(ranks.share, tasks, strict=True) if i in richest])

    def probe(sample: list[Episode]) -> tuple[Fit[Single], LinearFits] | None:
        with contextlib.suppress(FitError):
            return best_fit(first, Table.of(sample), job.seed, PROBE_EFFORT * job.effort, SILENT)
        return None

    if not (found := [result for result in spread(probe, samples) if result]):
        raise FitError(f"No source could be fitted: every start diverged, or the episodes are too short. {ADVICE}")
    return sorted(found, key=lambda pair: pair[0].problems[0].plant_order)


@dataclass(frozen=True, eq=False)
class Pool:
    """This rank's sources, to which families of any structure can be fitted.

    predicted: whether the criterion is the prediction error, or else the simulation error.
    size: that of the context, or None to choose it.
    """

    tables: list[Table]
    predicted: bool
    size: int | None
    job: Job

    def fit(self, form: Weights) -> Fit[Family]:
        """Fit a linear family on whole episodes. On short windows, free initial states would stand in for offsets."""
        fit = self._copies(form, self._lengths(form)[-1])
        fit = self.with_directions(fit.minimise(10, 10 * fit.tolerance))
        # Whole episodes have local minima, which leave slow errors. Short windows may lead to a better one.
        return fit if fit.is_white or len(self._lengths(form)) == 1 else best_of([fit, self.in_stages(form)])

    def in_stages(self, form: Weights) -> Fit[Family]:
        """Fit a family from these weights, adding directions on short windows and again on whole episodes."""
        first, *longer = self._lengths(form)
        fit = self.with_directions(self._copies(form, first).minimise(4, 3e-3))
        return self.with_directions(fit.minimise_in_stages(longer, 15)) if longer and not fit.diverged else fit

    def with_directions(self, fit: Fit[Family]) -> Fit[Family]:
        """Add directions to the family's context, one at a time, while each is worth its price."""
        tasks, is_open = self.job.ranks.tasks, self.size is None
        most = min(min(LARGEST_CONTEXT, tasks - 1) if self.size is None else self.size, len(fit.point.adaptable))
        while fit.point.size < most and not fit.diverged and fit.usable(normals := fit.normals()):
            point, promise = fit.point.with_direction(normals)
            # A direction must promise more than noise would. Even a size that is given needs sources that differ in
            # so many ways. The first is always tried: one model of unlike plants may be too far off to promise much.
            if promise < (2 * tasks if is_open and fit.point.size else 1e-6):
                break
            larger = replace(fit, point=point, damping=1e-4).minimise(15, 10 * fit.tolerance)
            is_clear = not larger.diverged and larger.residuals.size < fit.residuals.size - WORTH_A_DIRECTION
            if is_open and not is_clear and advantage(larger, fit) <= 0:
                break
            fit = larger
        return fit

    def _lengths(self, form: Weights) -> list[int]:
        """Return the `window_lengths`, alike on every rank."""
        lengths = window_lengths(form, self.tables[0], max(self.job.ranks.gather([t.steps.max() for t in self.tables])))
        return lengths[-1:] if self.predicted else lengths

    def _copies(self, form: Weights, length: int) -> Fit[Family]:
        """Return the family in which every source is the plant `form`."""
        form, ranks = form.with_noise_model(None), self.job.ranks
        problems = [
            best_predictor(form, t) if self.predicted else MultipleShooting.of(form, t, length) for t in self.tables
        ]
        return Fit(form, Family.copies(form, len(problems), ranks), problems, ranks=ranks).with_best_starts()


@dataclass(frozen=True, eq=False, kw_only=True)
class FamilyMoves(Moves):
    """The moves of one plant, and those that only a family has. `linear` supplies the linear plants of one source."""

    pool: Pool

    def listed(self) -> list[Callable[[Fit], Iterable[Fit]]]:
        first, *others = (move for move in super().listed() if move != self.other_linear_parts)
        return [first, self.more_directions, *others, self.own_dead_times]

    def start(self, form: Weights) -> Fit:
        return self.pool.fit(form)

    def with_features(self, fit: Fit, more: int = FEATURE_STEP) -> list[Fit]:
        """Return the family with a wider tanh layer, of which the first is a whole one.

        A few features can fit the sources to within their noise, and yet leave an error that no band allows for.
        """
        return super().with_features(fit, more if cast(StateSpace, fit.form.operator).features else FEATURES)

    def as_rates(self, fit: Fit) -> list[Fit]:
        """Yield the family as mechanisms. Plants far apart agree on their hidden states only if those are rates."""
        return [] if fit.form.fixed.any() else self.mechanisms(fit)

    def more_directions(self, fit: Fit) -> Iterator[Fit]:
        """Yield the family with a larger context."""
        yield self.pool.with_directions(fit)

    def own_dead_times(self, fit: Fit[Family]) -> Iterator[Fit]:
        """Yield the family refitted, after each source has found the dead times that suit it best as a member."""
        if self.wanted.delay is not None or fit.diverged:
            return
        family = fit.point

        def best_member(i: int) -> Fit[Member]:
            member = Fit(fit.form, Member(family.mean, family.root, family.z[i]), [fit.problems[i]])
            table, longest = member.table, int(member.table.steps.max()) // 4
            guesses = arx_estimates(table, fit.form.constants, len(table.y.T), 0 * fit.dead_times[0], longest, POLES)
            starts = [member, *(member.recut(dead_times=guess.dead_times) for guess in guesses[:1])]
            return improvements(best_of(each.minimise(4, fit.tolerance) for each in starts), [dead_time_move(longest)])[
                -1
            ]

        members = spread(best_member, range(len(fit.problems)))
        point = replace(family, z=np.array([member.point.z for member in members])).standardise()
        moved = replace(fit, point=point, problems=[member.problems[0] for member in members])
        if not np.array_equal(moved.dead_times, fit.dead_times):
            yield self.pool.with_directions(moved.minimise(10, 10 * fit.tolerance))
