"""`Context`'s meta-training: the structure from a few sources, the family on excerpts, then all the data."""

from dataclasses import asdict, dataclass, replace
from typing import cast

import numpy as np

from metaici import archive
from metaici.data.episode import Episode
from metaici.errors import FitError
from metaici.learning.belief import Belief, Member, Single
from metaici.learning.calibration import MOST_SOURCES, PINNED, Sources, own_error
from metaici.learning.checkpoint import State
from metaici.learning.contract import Job
from metaici.learning.family import Family
from metaici.learning.gauss_newton import Fit
from metaici.learning.posterior import effective_memory, embedded
from metaici.learning.problem import Problem
from metaici.learning.ranking import beats, is_white
from metaici.learning.staging import followed, require_convergence, window_lengths
from metaici.learning.structure import Search
from metaici.learning.windows import LONGEST_WINDOW, excerpt
from metaici.operators.contract import Weights
from metaici.operators.state_space import FEATURES, StateSpace
from metaici.progress import SILENT, Progress

# Steps of one source on which the structure is searched, and of all sources on which the context grows.
PROBE_ROWS = 2000
FAMILY_ROWS = 12_000
LARGEST_CONTEXT = 6
# The last fit runs in rounds, between which it can be checkpointed.
ROUNDS, ROUND_ITERATIONS = 6, 4
WORTH_A_ROUND = 5e-4
# A misfit that all sources share cannot be seen by leaving one out. This factor on the variance allows for it.
SHARED_BIAS = 3.0


@dataclass(frozen=True)
class MetaTraining:
    """One run on this rank's `tasks`. `size` is the context's, or None to choose it."""

    first: Weights
    tasks: list[list[Episode]]
    size: int | None
    job: Job

    def prior(self) -> Weights:
        progress, team = self.job.progress, self.job.team
        if self.size is not None and self.size >= team.tasks:
            raise ValueError(f"A context of size {self.size} needs more than {team.tasks} source tasks.")
        saved = self.job.checkpoint.load()
        fit, done = self._restored(saved) if saved else (self._on_all_data(self._drafted()), 0)
        while done < ROUNDS:
            self.job.checkpoint.save(lambda fit=fit, done=done: self._state(fit, done), now=not done)  # type: ignore[misc]
            progress.report(0.65 + 0.3 * done / ROUNDS, "all data")
            require_convergence(fit)
            before, fit = fit.residuals.size, fit.minimised(ROUND_ITERATIONS, 1e-4)
            done = done + 1 if before - fit.residuals.size > WORTH_A_ROUND else ROUNDS
        self.job.checkpoint.save(lambda: self._state(fit, done), now=True)
        progress.report(0.95, "leaving sources out")
        return self._calibrated(fit)

    def _drafted(self) -> Fit[Family]:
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
            best = family(linear, wanted.features or FEATURES, 0.2, 0.65)
            if wanted.features or not best.diverged:
                return best
        # The sources together may show a state, or a nonlinearity, that is too faint in any one of them.
        best, order = family(linear, 0, 0.2, 0.3), len(linear.form.params["A"]) + 1
        if order in search.orders() and not is_white(best) and (higher := search.linear(order, linear, SILENT)):
            larger = family(higher[-1], 0, 0.3, 0.4)
            best, linear = (larger, higher[-1]) if beats(larger, best) else (best, linear)
        if wanted.features is None and beats(larger := family(linear, FEATURES, 0.4, 0.65), best):
            return larger
        return best

    def _probed(self, wanted: StateSpace, progress: Progress) -> tuple[Search, Fit[Single], list[StateSpace]]:
        """Of up to three sources searched alone: the median one's search and linear plant, and every structure."""
        team = self.job.team
        steps = team.gather([sum(episode.steps for episode in task) for task in self.tasks])
        richest = np.argsort(-np.array(steps), kind="stable")[:3]
        own = [(i, excerpt(task, PROBE_ROWS)) for i, task in zip(team.share, self.tasks, strict=True) if i in richest]
        found, shapes = [], []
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
            if self.size is None and promise < price / 2:
                break
            larger = replace(fit, point=point, damping=1e-4).minimised(15, 1e-2, part)
            if self.size is None and not (beats(larger, fit, 0.5) if whole else larger.cost(weighting) < cost - price):
                break
            fit = larger
        return fit

    def _on_all_data(self, draft: Fit[Family]) -> Fit[Family]:
        require_convergence(draft)
        draft = draft.using_all_data().minimised(30, 2e-4)  # Steps cost least while they see only the excerpts.
        pairs = dict(zip(draft.problems, self.tasks, strict=True))

        def whole(problem: Problem, weights: Weights) -> Problem:
            if problem.table.episodes is pairs[problem]:
                return problem
            return followed(weights, pairs[problem], device=self.job.device).problems[0]

        return replace(draft, problems=draft.each(whole))

    def _calibrated(self, fit: Fit[Family]) -> Weights:
        family, team, a = fit.point, self.job.team, fit.point.adaptable
        release = np.minimum(family.belief.std, np.maximum(1.0, np.abs(family.mean)))
        release[fit.form.at(family.mean).pinned & (family.belief.group == 0)] = PINNED
        root = family.root if family.size else embedded(np.diag(release[a]), a, len(release))
        picks = np.linspace(0, team.tasks - 1, MOST_SOURCES).round()
        alone = [
            Fit(fit.form, Member(theta, root, np.zeros(root.shape[1])), [problem])
            for i, theta, problem in zip(team.share, family.thetas, fit.problems, strict=True)
            if i in picks
        ]
        memories = team.gather([effective_memory(one, root) for one in alone])
        memory = max(float(np.mean(memories)), fit.residuals.correlation_time)
        weighting = fit.residuals.weighting * [[(fit.residuals.correlation_time / memory) ** 0.5], [1.0]]
        normals = fit.normals(weighting)
        sources = Sources.of(
            family, normals, release, fit.form.flatten({name: i for i, name in enumerate(fit.form.params)})
        )
        found = sources.calibrated(family.size)
        if self.size is None and 1 < family.size < team.tasks - 1:  # noqa: SIM102
            if sources.calibrated(family.size - 1).cost < found.cost:
                smaller = replace(fit, point=family.truncated(normals, family.size - 1)).minimised(20, 1e-3)
                if not smaller.diverged:
                    return self._calibrated(smaller)
        error = SHARED_BIAS * own_error(family, normals, release)
        error[0, :, 0] += np.diag(found.spread**2)
        tables = [problem.table for problem in fit.problems]
        starts, low, high, u = zip(
            *team.gather([(t.y[0], t.y.min(0), t.y.max(0), t.u.mean(0)) for t in tables]), strict=True
        )
        learned = {
            "basis": family.root,
            "sources": np.array(team.gather(list(family.z))),
            "error": error,
            "scale": np.array(found.scale),
            "release": release,
            "noise": fit.residuals.variance * fit.residuals.active,
            "memory": np.array(memory),
            "adaptable": a,
            "first_outputs": np.array(starts),
            "y_range": np.array([np.min(low, axis=0), np.max(high, axis=0)]),
            "u_mean": np.mean(u, axis=0),
        }
        return replace(fit.form.at(family.mean), learned=learned)

    def _state(self, fit: Fit[Family], done: int) -> State:
        family, team = fit.point, self.job.team
        arrays = archive.prefixed(
            params=fit.form.at(family.mean).params,
            belief=asdict(family.belief),
            family={"adaptable": family.adaptable, "basis": family.basis, "z": np.array(team.gather(list(family.z)))},
            starts={str(i): starts for i, starts in enumerate(team.gather([p.starts for p in fit.problems]))},
        )
        chosen = asdict(fit.form.operator) if isinstance(fit.form.operator, StateSpace) else None
        return {"done": done, "damping": fit.damping, "operator": chosen}, arrays

    def _restored(self, state: State) -> tuple[Fit[Family], int]:
        (description, arrays), team = state, self.job.team
        operator = StateSpace(**description["operator"]) if description["operator"] else self.first.operator
        form = Weights(operator, archive.group(arrays, "params"), self.first.constants)
        belief, z = Belief(**archive.group(arrays, "belief")), arrays["family/z"][team.share.start : team.share.stop]
        family = Family(belief, arrays["family/adaptable"], form.theta, arrays["family/basis"], z, team)
        problems = [
            Problem.of(form, task, LONGEST_WINDOW, device=self.job.device).starting_at(arrays[f"starts/{i}"])
            for i, task in zip(team.share, self.tasks, strict=True)
        ]
        return Fit(form, family, problems, team=team, damping=description["damping"]), description["done"]
