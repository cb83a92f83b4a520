"""Choosing a family's structure, on excerpts of all its sources."""

from dataclasses import dataclass

import numpy as np

from metaici._util.progress import SILENT, Progress
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.priors import Single
from metaici.estimation.selection import DECISIVE, beats, is_white, score
from metaici.learners.context.family import Family
from metaici.learners.context.growing import Growing
from metaici.learners.context.probing import Probe, probed
from metaici.learners.contract import Job
from metaici.operators.contract import Weights
from metaici.operators.state_space import FEATURES, StateSpace

# Steps of all sources together on which the context grows.
FAMILY_ROWS = 12_000


@dataclass(frozen=True)
class Drafting:
    """For the `StateSpace` family of a `Growing`, from what some of its sources showed alone."""

    growing: Growing
    probes: list[Probe]

    def best(self, progress: Progress) -> Fit[Family]:
        """From the median probe, unless the simplest does as well."""
        lowest, median = self.probes[0], self.probes[(len(self.probes) - 1) // 2]
        if lowest.shape.order == median.shape.order:
            return self._from_probe(median, progress)
        # In one source a spare state can pass by soaking up disturbances. All of them together show that up.
        smaller = self._from_probe(lowest, progress.part(0, 0.5))
        larger = self._from_probe(median, progress.part(0.5, 1))
        return larger if self._needs_its_states(larger, smaller) else smaller

    def _from_probe(self, probe: Probe, progress: Progress) -> Fit[Family]:
        """With the outputs' rates as the hidden states if the order allows it, unless that is clearly worse."""
        if probe.search.wanted.rates is not None or not probe.search.suits_rates(probe.best.linear):
            return self._structured(probe, False, progress)
        # Plants far apart agree on what their hidden states mean only if those are rates.
        in_rates = self._structured(probe, True, progress.part(0, 0.7))
        if is_white(in_rates):
            return in_rates
        free = self._structured(probe, False, progress.part(0.7, 1))
        return free if beats(free, in_rates, 1.5) else in_rates

    def _structured(self, probe: Probe, rates: bool, progress: Progress) -> Fit[Family]:
        """A family from the linear plant of `probe`, with a tanh layer if most probes have one."""
        search, wanted, alone, linear = probe.search, probe.search.wanted, probe.best.fit, probe.best.linear
        growing, probes = self.growing, self.probes
        nonlinear = 2 * sum(bool(p.shape.features) for p in probes) > len(probes)
        inputs = 2 * sum(bool(p.shape.input_features) for p in probes) > len(probes)

        def form(plant: Fit[Single], features: int) -> Weights:
            return search.with_layer(plant, search.methods(plant)[0], features, inputs and features > 0, rates)

        def layered(plain: Fit[Family], plant: Fit[Single]) -> Fit[Family]:
            start = form(plant, wanted.features or FEATURES)
            fit = growing.layered(plain, start, progress.part(0.45, 1))
            # Only if a source alone was fitted far better is it worth a second try.
            return fit if score(fit) < score(alone) + 2 * DECISIVE else growing.or_in_stages(fit, start, DECISIVE)

        if nonlinear:
            # While the errors are mostly nonlinearity, a direction that gains little would only be fitting that.
            best = layered(growing.linear(form(linear, 0), 4, progress.part(0, 0.45)), linear)
            if wanted.features or not (best.diverged or _fits_noise(best)):
                return best
            plain = growing.plain(form(linear, 0), SILENT)
            return best if beats(best, plain, 3 if _fits_noise(plain) else 1.5) else plain

        def best_from(plain: Fit[Family], plant: Fit[Single]) -> Fit[Family]:
            # Where even a linear family fits the noise, held-out rows cannot vouch for a tanh layer.
            if wanted.features == 0 or _fits_noise(plain):
                return plain
            larger = layered(plain, plant)
            return larger if beats(larger, plain, 1.5) else plain

        # The sources together may show a nonlinearity, or a state, that is too faint in any one of them.
        best = best_from(growing.plain(form(linear, 0), progress.part(0, 0.45)), linear)
        order = len(linear.form.params["A"]) + 1
        may_grow = order in search.orders() and not (rates or is_white(best))
        if may_grow and (higher := search.linear(order, linear, SILENT)):
            larger = growing.plain(form(higher[-1], 0), SILENT)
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
        duration = float(mean.constants["h"]) * self.growing.lengths(mean)[-1]
        return int(np.sum(np.linalg.eigvals(mean.params["A"]).real * duration > -1))


def drafted(first: Weights, tasks: list[list[Episode]], size: int | None, job: Job) -> Fit[Family]:
    """The best family on excerpts of this rank's tasks. `size` is the context's, or None to choose it."""
    growing = Growing([excerpt(task, max(300, FAMILY_ROWS // job.ranks.tasks)) for task in tasks], size, job)
    if not isinstance(first.operator, StateSpace):
        return growing.in_stages(first, job.progress.part(0, 0.65))
    return Drafting(growing, probed(first, tasks, job, job.progress.part(0, 0.2))).best(job.progress.part(0.2, 0.65))


def _fits_noise(fit: Fit[Family]) -> bool:
    return not fit.diverged and fit.residuals.held_size > fit.residuals.size + 0.2
