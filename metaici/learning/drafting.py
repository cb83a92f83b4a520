"""Growing a family's context on excerpts of all its sources.

A `StateSpace` family starts linear, on whole episodes. Its directions are then in place when the tanh layer comes,
which would otherwise be spent on telling the plants apart.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from metaici.data.episode import Episode
from metaici.learning import starts
from metaici.learning.belief import Belief, Single
from metaici.learning.contract import Job
from metaici.learning.excerpts import excerpt
from metaici.learning.family import Family
from metaici.learning.gauss_newton import Fit
from metaici.learning.probing import Probe, probed
from metaici.learning.problem import Problem
from metaici.learning.ranking import DECISIVE, beats, is_white, score
from metaici.learning.staging import window_lengths
from metaici.operators.contract import Weights
from metaici.operators.state_space import FEATURES, StateSpace
from metaici.progress import SILENT, Progress

# Steps of all sources together on which the context grows.
FAMILY_ROWS = 12_000
LARGEST_CONTEXT = 6


@dataclass(frozen=True)
class Drafting:
    """On this rank's `tasks`. `size` is the context's, or None to choose it."""

    first: Weights
    tasks: list[list[Episode]]
    size: int | None
    job: Job

    def best(self) -> Fit[Family]:
        """The best family on excerpts of the data."""
        wanted, progress = self.first.operator, self.job.progress
        if not isinstance(wanted, StateSpace):
            return self._in_stages(self.first, progress.part(0, 0.65))
        probes = probed(self.first, self.tasks, self.job, progress.part(0, 0.2))
        lowest, median = probes[0], probes[(len(probes) - 1) // 2]
        if lowest.shape.order == median.shape.order:
            return self._from_probe(median, probes, progress.part(0.2, 0.65))
        # In one source a spare state can pass by soaking up disturbances. All of them together show that up.
        smaller = self._from_probe(lowest, probes, progress.part(0.2, 0.4))
        larger = self._from_probe(median, probes, progress.part(0.4, 0.65))
        return larger if self._needs_its_states(larger, smaller) else smaller

    def _from_probe(self, probe: Probe, probes: list[Probe], progress: Progress) -> Fit[Family]:
        """With the outputs' rates as the hidden states if the order allows it, unless that is clearly worse."""
        if probe.search.wanted.rates is not None or probe.shape.order != 2 * probe.search.table.y.shape[1]:
            return self._structured(probe, probes, False, progress)
        # Plants far apart agree on what their hidden states mean only if those are rates.
        in_rates = self._structured(probe, probes, True, progress.part(0, 0.7))
        if is_white(in_rates):
            return in_rates
        free = self._structured(probe, probes, False, progress.part(0.7, 1))
        return free if beats(free, in_rates, 1.5) else in_rates

    def _structured(self, probe: Probe, probes: list[Probe], rates: bool, progress: Progress) -> Fit[Family]:
        """A family from the linear plant of `probe`, with a tanh layer if most of `probes` have one."""
        search, wanted, alone, linear = probe.search, probe.search.wanted, probe.best.fit, probe.best.linear
        nonlinear = 2 * sum(bool(p.shape.features) for p in probes) > len(probes)
        inputs = 2 * sum(bool(p.shape.input_features) for p in probes) > len(probes)

        def form(plant: Fit[Single], features: int) -> Weights:
            return search.layered(plant, search.methods(plant)[0], features, inputs and features > 0, rates).form

        def layered(plain: Fit[Family], plant: Fit[Single]) -> Fit[Family]:
            start = form(plant, wanted.features or FEATURES)
            fit = self._layered(plain, start, progress.part(0.45, 1))
            # Only if a source alone was fitted far better is it worth a second try.
            return fit if score(fit) < score(alone) + 2 * DECISIVE else self._or_in_stages(fit, start, DECISIVE)

        if nonlinear:
            # While the errors are mostly nonlinearity, a direction that gains little would only be fitting that.
            best = layered(self._linear(form(linear, 0), 4, progress.part(0, 0.45)), linear)
            if wanted.features or not (best.diverged or _fits_noise(best)):
                return best
            plain = self._plain(form(linear, 0), SILENT)
            return best if beats(best, plain, 3 if _fits_noise(plain) else 1.5) else plain

        def best_from(plain: Fit[Family], plant: Fit[Single]) -> Fit[Family]:
            # Where even a linear family fits the noise, held-out rows cannot vouch for a tanh layer.
            if wanted.features == 0 or _fits_noise(plain):
                return plain
            larger = layered(plain, plant)
            return larger if beats(larger, plain, 1.5) else plain

        # The sources together may show a nonlinearity, or a state, that is too faint in any one of them.
        best = best_from(self._plain(form(linear, 0), progress.part(0, 0.45)), linear)
        order = len(linear.form.params["A"]) + 1
        may_grow = order in search.orders() and not (rates or is_white(best))
        if may_grow and (higher := search.linear(order, linear, SILENT)):
            larger = self._plain(form(higher[-1], 0), SILENT)
            if self._needs_its_states(larger, best):
                return best_from(larger, higher[-1])
        return best

    def _needs_its_states(self, larger: Fit[Family], smaller: Fit[Family]) -> bool:
        """A further state that never fades is suspect: it may be only a free bias in each episode."""
        if not beats(larger, smaller):
            return False
        return score(larger) < score(smaller) - DECISIVE or self._lasting(larger) <= self._lasting(smaller)

    def _lasting(self, fit: Fit[Family]) -> int:
        """How many modes of the mean plant's linear part outlast an episode."""
        mean = fit.form.at(fit.point.mean)
        duration = float(mean.constants["h"]) * self._lengths(mean)[-1]
        return int(np.sum(np.linalg.eigvals(mean.params["A"]).real * duration > -1))

    @cached_property
    def _samples(self) -> list[list[Episode]]:
        return [excerpt(task, max(300, FAMILY_ROWS // self.job.team.tasks)) for task in self.tasks]

    def _lengths(self, start: Weights) -> list[int]:
        return window_lengths(start, max(self.job.team.gather([max(e.steps for t in self._samples for e in t)])))

    def _copies(self, start: Weights) -> Family:
        """The family in which every plant is `start`."""
        belief = Belief.of(start)
        # Coordinates that vary with z can make the family more nearly affine, but a bend in them only overfits.
        a = np.flatnonzero(start.adaptable & ~(start.pinned & (belief.group > 0)))
        return Family(belief, a, start.theta, np.zeros((len(a), 0)), np.zeros((len(self.tasks), 0)), self.job.team)

    def _alike(self, start: Weights, length: int) -> Fit[Family]:
        problems = [Problem.of(start, task, length, True, self.job.device) for task in self._samples]
        return Fit(start, self._copies(start), problems, team=self.job.team).settled()

    def _linear(self, start: Weights, margins: float, progress: Progress) -> Fit[Family]:
        """On whole episodes. On short windows, a hidden state's free start would stand in for a plant's offset."""
        fit = self._alike(start, self._lengths(start)[-1])
        if fit.diverged or not fit.usable(normals := fit.normals()):
            return self._in_stages(start, progress)
        # Plants at different operating points need their own c before one model of them all means anything.
        if self._limit(fit):
            a, offsets = fit.point.adaptable, np.flatnonzero(start.flatten({n: n == "c" for n in start.params}))
            within = np.intersect1d(a, offsets)
            point, promise = replace(fit.point, adaptable=within, basis=np.zeros((len(within), 0))).grown(normals, 1.0)
            point = replace(point, adaptable=a, basis=point.root[a])
            if promise > 0.3 * fit.cost(fit.weighting):
                fit = replace(fit, point=point).settled()
        return self._grown(fit.minimised(10, 1e-2, progress.part(0, 0.2)), margins, progress.part(0.2, 1))

    def _layered(self, plain: Fit[Family], start: Weights, progress: Progress) -> Fit[Family]:
        """The linear family, with the tanh layer of `start`."""
        if plain.diverged:
            return self._in_stages(start, progress)
        start = starts.restrained(start, max(plain.team.gather([starts.growth(w) for w in plain.weights])))
        family, old = self._copies(start), plain.point
        shared = start.flatten({name: p.size == plain.form.params[name].size for name, p in start.params.items()})
        mean, root = start.theta.copy(), np.zeros((len(shared), old.size))
        mean[shared], root[shared] = old.mean, old.root
        family = replace(family, mean=mean, basis=root[family.adaptable], z=old.z)
        fit = Fit(start, family, plain.problems, team=plain.team).minimised(30, 3e-3, progress.part(0, 0.6))
        return self._grown(fit, 0.5, progress.part(0.6, 1))

    def _plain(self, start: Weights, progress: Progress) -> Fit[Family]:
        """The best linear family."""
        return self._or_in_stages(self._linear(start, 0.5, progress), start, 0.01)

    def _or_in_stages(self, fit: Fit[Family], start: Weights, margin: float) -> Fit[Family]:
        """Whole episodes have local minima, so short windows may lower the held-out error by more than `margin`."""
        if not fit.diverged and fit.residuals.correlation_time < 1.6:  # A local minimum leaves slow errors.
            return fit
        other = self._in_stages(start, SILENT)
        return other if score(other) < score(fit) - margin else fit

    def _in_stages(self, start: Weights, progress: Progress) -> Fit[Family]:
        """From one model of all the plants, add directions on short windows and again on whole episodes."""
        first, *longer = self._lengths(start)
        fit = self._alike(start, first).staged([first], 4, progress.part(0, 0.1))
        fit = self._grown(fit, None if longer else 0.5, progress.part(0.1, 0.6))
        if longer and not fit.diverged:
            fit = fit.recut(longer[0]).staged(longer, 15, progress.part(0.6, 0.8))
            fit = self._grown(fit, 0.5, progress.part(0.8, 1))
        return fit

    def _limit(self, fit: Fit[Family]) -> int:
        most = min(LARGEST_CONTEXT, self.job.team.tasks - 1) if self.size is None else self.size
        return min(most, len(fit.point.adaptable))

    def _grown(self, fit: Fit[Family], margins: float | None, progress: Progress) -> Fit[Family]:
        """With further directions, while each lowers the held-out error by `margins`.

        None is for short windows, which may lie wholly in held-out rows: a direction must then pay for its unknowns.
        """
        tasks, width, limit = self.job.team.tasks, len(fit.point.adaptable), self._limit(fit)
        while (size := fit.point.size) < limit and not fit.diverged:
            part, weighting = progress.part(size / limit, (size + 1) / limit), fit.residuals.weighting
            part.report(0, f"context of {size + 1}")
            if not fit.usable(normals := fit.normals()):
                break
            (point, promise), cost = fit.point.grown(normals), fit.cost(weighting)
            price = 2 * (tasks + width) + 0.01 * cost
            # Even a size that is given needs sources that differ in so many ways.
            if promise < (price / 2 if self.size is None else 1e-6):
                break
            larger = replace(fit, point=point, damping=1e-4).minimised(15, 1e-2, part)
            pays = larger.cost(weighting) < cost - price if margins is None else beats(larger, fit, margins)
            if self.size is None and not pays:
                break
            fit = larger
        return fit


def _fits_noise(fit: Fit[Family]) -> bool:
    return not fit.diverged and fit.residuals.held_size > fit.residuals.size + 0.2
