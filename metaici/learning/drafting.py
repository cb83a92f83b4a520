"""Choosing a family's structure on a few sources, and growing its context on excerpts of them all."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from metaici.data.episode import Episode
from metaici.errors import FitError
from metaici.learning.belief import Belief, Single
from metaici.learning.contract import Job
from metaici.learning.family import Family
from metaici.learning.gauss_newton import Fit
from metaici.learning.problem import Problem
from metaici.learning.ranking import beats, is_white
from metaici.learning.staging import window_lengths
from metaici.learning.structure import Search
from metaici.learning.windows import excerpt
from metaici.operators.contract import Weights
from metaici.operators.state_space import FEATURES, StateSpace
from metaici.progress import SILENT, Progress

# Steps of one source on which the structure is searched, and of all sources on which the context grows.
PROBE_ROWS = 2000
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
        samples = [excerpt(task, max(300, FAMILY_ROWS // self.job.team.tasks)) for task in self.tasks]
        if not isinstance(wanted, StateSpace):
            return self._family(self.first, samples, progress.part(0, 0.65))
        search, linear, shapes = self._probed(wanted, progress.part(0, 0.2))
        inputs = 2 * sum(bool(shape.input_features) for shape in shapes) > len(shapes)

        def family(plant: Fit[Single], features: int, start: float, end: float) -> Fit[Family]:
            form = search.layered(plant, search.methods(plant)[0], features, inputs and features > 0).form
            return self._family(form, samples, progress.part(start, end))

        if wanted.features or 2 * sum(bool(shape.features) for shape in shapes) > len(shapes):
            best = family(linear, wanted.features or FEATURES, 0.2, 0.55)
            if wanted.features or not (best.diverged or _fits_noise(best)):
                return best
            plain = family(linear, 0, 0.55, 0.65)
            return best if beats(best, plain, 3 if _fits_noise(plain) else 1.5) else plain
        # The sources together may show a state, or a nonlinearity, that is too faint in any one of them.
        best, order = family(linear, 0, 0.2, 0.3), len(linear.form.params["A"]) + 1
        if order in search.orders() and not is_white(best) and (higher := search.linear(order, linear, SILENT)):
            larger = family(higher[-1], 0, 0.3, 0.4)
            best, linear = (larger, higher[-1]) if beats(larger, best) else (best, linear)
        # Where even a linear family fits the noise, held-out rows cannot vouch for a tanh layer.
        if wanted.features == 0 or _fits_noise(best):
            return best
        larger = family(linear, FEATURES, 0.4, 0.65)
        return larger if beats(larger, best, 1.5) else best

    def _probed(self, wanted: StateSpace, progress: Progress) -> tuple[Search, Fit[Single], list[StateSpace]]:
        """Of up to three sources searched alone: the median one's search and linear plant, and every structure."""
        team = self.job.team
        steps = team.gather([sum(episode.steps for episode in task) for task in self.tasks])
        richest = np.argsort(-np.array(steps), kind="stable")[:3]
        own = [(i, excerpt(task, PROBE_ROWS)) for i, task in zip(team.share, self.tasks, strict=True) if i in richest]
        found: list[tuple[StateSpace, Search, Fit[Single]]] = []
        shapes = []
        for i, (_, sample) in enumerate(team.gather(own)):
            search = Search.of(wanted, self.first.constants, sample, self.job.seed)
            try:
                best = search.best(progress.part(i / 3, (i + 1) / 3))
            except FitError:
                if i + 1 == len(richest) and not found:
                    raise
                continue
            found.append((cast(StateSpace, best.fit.form.operator), search, best.linear))
            shapes.append(replace(found[-1][0], method=None))
            if shapes[-1] in shapes[:-1]:
                break
        found.sort(key=lambda probe: (probe[0].order, probe[0].delay))
        _, search, linear = found[(len(found) - 1) // 2]
        return search, linear, shapes

    def _family(self, start: Weights, tasks: list[list[Episode]], progress: Progress) -> Fit[Family]:
        """From one model of all the plants, add directions on short windows and again on whole episodes."""
        team, belief = self.job.team, Belief.of(start)
        # Coordinates that vary with z can make the family more nearly affine, but a bend in them only overfits.
        a = np.flatnonzero(start.adaptable & ~(start.pinned & (belief.group > 0)))
        family = Family(belief, a, start.theta, np.zeros((len(a), 0)), np.zeros((len(tasks), 0)), team)
        lengths = window_lengths(start, max(team.gather([max(e.steps for task in tasks for e in task)])))
        problems = [Problem.of(start, task, lengths[0], True, self.job.device) for task in tasks]
        fit = Fit(start, family, problems, team=team).settled().staged(lengths[:1], 4, progress.part(0, 0.1))
        fit = self._grown(fit, len(lengths) == 1, progress.part(0.1, 0.6))
        if len(lengths) > 1 and not fit.diverged:
            fit = fit.recut(lengths[1]).staged(lengths[1:], 15, progress.part(0.6, 0.8))
            fit = self._grown(fit, True, progress.part(0.8, 1))
        return fit

    def _grown(self, fit: Fit[Family], whole: bool, progress: Progress) -> Fit[Family]:
        """A short window may lie wholly in held-out rows, so there a direction must only pay for its unknowns."""
        tasks, width = self.job.team.tasks, len(fit.point.adaptable)
        limit = min(LARGEST_CONTEXT, tasks - 1, width) if self.size is None else self.size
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
            if self.size is None and not (beats(larger, fit, 0.5) if whole else larger.cost(weighting) < cost - price):
                break
            fit = larger
        return fit


def _fits_noise(fit: Fit[Family]) -> bool:
    return not fit.diverged and fit.residuals.held_size > fit.residuals.size + 0.2
