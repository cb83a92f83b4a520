"""Growing the context of a family whose structure is given, one direction at a time.

A `StateSpace` family starts linear, on whole episodes. Its directions are then in place when the tanh layer comes,
which would otherwise be spent on telling the plants apart.
"""

from dataclasses import dataclass, replace

import numpy as np

from metaici._util.progress import SILENT, Progress
from metaici.data.episode import Episode
from metaici.estimation import starts
from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.priors import GaussianPrior
from metaici.estimation.selection import beats, score
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.staging import window_lengths
from metaici.learners.context.family import Family
from metaici.learners.contract import Job
from metaici.operators.contract import Weights

LARGEST_CONTEXT = 6


@dataclass(frozen=True)
class Growing:
    """On this rank's `tasks`, less their held-out rows. `size` is the context's, or None to choose it."""

    tasks: list[list[Episode]]
    size: int | None
    job: Job

    def lengths(self, start: Weights) -> list[int]:
        """The `window_lengths`, alike on every rank."""
        return window_lengths(start, max(self.job.ranks.gather([max(e.steps for t in self.tasks for e in t)])))

    def linear(self, start: Weights, margins: float, progress: Progress) -> Fit[Family]:
        """On whole episodes. On short windows, a hidden state's free start would stand in for a plant's offset."""
        fit = self._alike(start, self.lengths(start)[-1])
        if fit.diverged or not fit.usable(normals := fit.normals()):
            return self.in_stages(start, progress)
        # Plants at different operating points need their own c before one model of them all means anything.
        if self._limit(fit):
            a, offsets = fit.point.adaptable, np.flatnonzero(start.flatten({n: n == "c" for n in start.params}))
            within = np.intersect1d(a, offsets)
            point, promise = replace(fit.point, adaptable=within, basis=np.zeros((len(within), 0))).grown(normals, 1.0)
            point = replace(point, adaptable=a, basis=point.root[a])
            if promise > 0.3 * fit.cost(fit.weighting):
                fit = replace(fit, point=point).settled()
        return self._grown(fit.minimised(10, 1e-2, progress.part(0, 0.2)), margins, progress.part(0.2, 1))

    def layered(self, plain: Fit[Family], start: Weights, progress: Progress) -> Fit[Family]:
        """The linear family, with the tanh layer of `start`."""
        if plain.diverged:
            return self.in_stages(start, progress)
        start = starts.restrained(start, max(plain.ranks.gather([starts.growth(w) for w in plain.weights])))
        family, old = self._copies(start), plain.point
        shared = start.flatten({name: p.size == plain.form.params[name].size for name, p in start.params.items()})
        mean, root = start.theta.copy(), np.zeros((len(shared), old.size))
        mean[shared], root[shared] = old.mean, old.root
        family = replace(family, mean=mean, basis=root[family.adaptable], z=old.z)
        fit = Fit(start, family, plain.problems, ranks=plain.ranks).minimised(30, 3e-3, progress.part(0, 0.6))
        return self._grown(fit, 0.5, progress.part(0.6, 1))

    def plain(self, start: Weights, progress: Progress) -> Fit[Family]:
        """The best linear family."""
        return self.or_in_stages(self.linear(start, 0.5, progress), start, 0.01)

    def or_in_stages(self, fit: Fit[Family], start: Weights, margin: float) -> Fit[Family]:
        """Whole episodes have local minima, so short windows may lower the held-out error by more than `margin`."""
        if not fit.diverged and fit.residuals.correlation_time < 1.6:  # A local minimum leaves slow errors.
            return fit
        other = self.in_stages(start, SILENT)
        return other if score(other) < score(fit) - margin else fit

    def in_stages(self, start: Weights, progress: Progress) -> Fit[Family]:
        """From one model of all the plants, add directions on short windows and again on whole episodes."""
        first, *longer = self.lengths(start)
        fit = self._alike(start, first).staged([first], 4, progress.part(0, 0.1))
        fit = self._grown(fit, None if longer else 0.5, progress.part(0.1, 0.6))
        if longer and not fit.diverged:
            fit = fit.recut(longer[0]).staged(longer, 15, progress.part(0.6, 0.8))
            fit = self._grown(fit, 0.5, progress.part(0.8, 1))
        return fit

    def _copies(self, start: Weights) -> Family:
        """The family in which every plant is `start`."""
        belief = GaussianPrior.of(start)
        # Coordinates that vary with z can make the family more nearly affine, but a bend in them only overfits.
        a = np.flatnonzero(start.adaptable & ~(start.gauge & (belief.group > 0)))
        return Family(belief, a, start.theta, np.zeros((len(a), 0)), np.zeros((len(self.tasks), 0)), self.job.ranks)

    def _alike(self, start: Weights, length: int) -> Fit[Family]:
        problems = [MultipleShooting.of(start, task, length, True, self.job.device) for task in self.tasks]
        return Fit(start, self._copies(start), problems, ranks=self.job.ranks).settled()

    def _limit(self, fit: Fit[Family]) -> int:
        most = min(LARGEST_CONTEXT, self.job.ranks.tasks - 1) if self.size is None else self.size
        return min(most, len(fit.point.adaptable))

    def _grown(self, fit: Fit[Family], margins: float | None, progress: Progress) -> Fit[Family]:
        """With further directions, while each lowers the held-out error by `margins`.

        None is for short windows, which may lie wholly in held-out rows: a direction must then pay for its unknowns.
        """
        tasks, width, limit = self.job.ranks.tasks, len(fit.point.adaptable), self._limit(fit)
        while (size := fit.point.size) < limit and not fit.diverged:
            part, weighting = progress.part(size / limit, (size + 1) / limit), fit.residuals.weighting
            part.report(0, f"context of {size + 1}")
            if not fit.usable(normals := fit.normals()):
                break
            (point, promise), cost = fit.point.grown(normals), fit.cost(weighting)
            price = 2 * (tasks + width) + 0.01 * cost
            # Even a size that is given needs sources that differ in so many ways. The first direction is always
            # tried: one model of unlike plants may be so far off that its promise means nothing.
            if promise < (price / 2 if self.size is None and size else 1e-6):
                break
            larger = replace(fit, point=point, damping=1e-4).minimised(15, 1e-2, part)
            pays = larger.cost(weighting) < cost - price if margins is None else beats(larger, fit, margins)
            if self.size is None and not pays:
                break
            fit = larger
        return fit
