"""The default learner: related plants differ in a few numbers, found by Levenberg-Marquardt."""

from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np

from closedloop_envs.checks import count
from metaici.data.episode import Episode
from metaici.errors import FitError
from metaici.learning.belief import Belief, Member
from metaici.learning.contract import Job
from metaici.learning.family import Family
from metaici.learning.gauss_newton import Fit
from metaici.learning.problem import Problem
from metaici.learning.residuals import rough_gain
from metaici.learning.staging import begin, followed, stages
from metaici.learning.structure import Search, beats
from metaici.learning.windows import Table, excerpt
from metaici.operators.contract import Weights
from metaici.operators.state_space import FEATURES, StateSpace
from metaici.progress import Progress

# Structure is chosen on an excerpt of about this many steps; the last fit then sees all the data.
SEARCH_ROWS = 12_000
FAMILY_ROWS = 60_000
LARGEST_CONTEXT = 6
# How far -2 log evidence must fall before a plant may leave the family.
RELEASE_EVIDENCE = 20.0


@dataclass(frozen=True)
class Context:
    """theta_i = mean + basis z_i,  z_i ~ N(0, I), on the closed-loop simulation error in y and u.

    Meta-training fits the mean, the basis and every source's z together. Adaptation fits z alone, from the
    source that suits the target best, and frees the other weights as far as the data's evidence asks.
    The controller's gains are never used to tell plants apart.

    size: the length of z. None grows it while the held-out error falls.
    """

    size: int | None = None

    needs: ClassVar[str] = "it fits by least squares, which has no place for that operator's penalty"

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", count("size", self.size, 0))

    def fit(self, first: Weights, task: list[Episode], job: Job) -> Weights:
        operator, seed, progress = first.operator, job.seed, job.progress
        if isinstance(operator, StateSpace):
            sample = excerpt(task, SEARCH_ROWS)
            fit = Search.of(operator, first.constants, sample, seed).best(progress.part(0, 0.8)).fit
            if sample is not task:
                fit = replace(followed(fit.weights[0], task), point=fit.point)
        else:
            fit = begin(first, Table.of(task, operator.kind == "loop"), hold_out=False)
            fit = fit.staged(stages(first, task), 50, progress.part(0, 0.8))
        progress.report(0.8, "all data")
        fit = _finished(fit.using_all_data(), 100, progress.part(0.8, 1))
        return replace(fit.weights[0], learned={"posterior": fit.point.posterior_root(fit.normals()[0])})

    def meta_fit(self, first: Weights, tasks: list[list[Episode]], job: Job) -> Weights:
        operator, seed, progress = first.operator, job.seed, job.progress
        if self.size is not None and self.size >= len(tasks):
            raise ValueError(f"A context of size {self.size} needs more than {len(tasks)} source tasks.")
        samples = [excerpt(task, min(SEARCH_ROWS, max(400, FAMILY_ROWS // len(tasks)))) for task in tasks]
        starts = [first]
        if isinstance(operator, StateSpace):
            starts = _probe(operator, starts[0], tasks, seed, progress.part(0, 0.15))
        best = None
        for i, start in enumerate(starts):
            part = progress.part(0.15, 0.75).part(i / len(starts), (i + 1) / len(starts))
            fit = self._family(start, samples, part)
            best = fit if best is None or beats(fit, best) else best
        assert best is not None
        progress.report(0.75, "all data")
        fit = best.using_all_data()
        if not fit.diverged and any(sample is not task for sample, task in zip(samples, tasks, strict=True)):
            problems = [followed(w, task).problems[0] for w, task in zip(fit.weights, tasks, strict=True)]
            fit = replace(fit, problems=problems)
        fit = _finished(fit, 30, progress.part(0.75, 1))
        family = fit.point
        learned = {"basis": family.root, "sources": family.z, "release": np.minimum(family.belief.std, 1.0)}
        return replace(
            fit.form.at(family.mean), learned=learned | {"noise": fit.residuals.variance * fit.residuals.active}
        )

    def _family(self, start: Weights, tasks: list[list[Episode]], progress: Progress) -> Fit[Family]:
        """From one model of all the plants, add directions on short windows and again on whole episodes."""
        movable = start.operator.adaptable or tuple(start.params)
        adaptable = np.flatnonzero(start.flatten({name: name in movable for name in start.params}))
        family = Family(
            Belief.of(start), adaptable, start.theta, np.zeros((len(adaptable), 0)), np.zeros((len(tasks), 0))
        )
        lengths = stages(start, [episode for task in tasks for episode in task])
        fit = Fit(start, family, [Problem.of(start, task, lengths[0], hold_out=True) for task in tasks]).settled()
        fit = self._grown(fit.staged(lengths[:1], 5, progress.part(0, 0.1)), len(lengths) == 1, progress.part(0.1, 0.6))
        if len(lengths) > 1 and not fit.diverged:
            fit = fit.recut(lengths[1]).staged(lengths[1:], 15, progress.part(0.6, 0.8))
            fit = self._grown(fit, True, progress.part(0.8, 1))
        return fit

    def _grown(self, fit: Fit[Family], whole: bool, progress: Progress) -> Fit[Family]:
        """A short window may lie wholly in held-out rows, so there a direction must only pay for its unknowns."""
        tasks = len(fit.problems)
        limit = min(LARGEST_CONTEXT, tasks - 1, len(fit.point.adaptable)) if self.size is None else self.size
        while (size := fit.point.z.shape[1]) < limit and not fit.diverged:
            part = progress.part(size / limit, (size + 1) / limit)
            part.report(0, f"context of {size + 1}")
            point, promise = fit.point.grown(fit.normals())
            cost = fit.cost(fit.residuals.gain)
            price = 2 * (tasks + len(fit.point.adaptable)) + 0.01 * cost
            if self.size is None and promise < price / 2:
                break
            larger = replace(fit, point=point).minimised(15, 5e-3, part)
            worth = beats(larger, fit, 0.5) if whole else larger.cost(fit.residuals.gain) < cost - price
            if self.size is None and not worth:
                break
            fit = larger
        return fit

    def adapt(self, prior: Weights, task: list[Episode], job: Job) -> Weights:
        progress = job.progress
        basis, sources, release = (prior.learned[name] for name in ("basis", "sources", "release"))
        lengths = stages(prior, task)
        problem = Problem.of(prior, task, lengths[0])
        gain = 100 * rough_gain(problem.table)
        problem = problem.settle(prior, gain)
        z = min(sources, key=lambda z: problem.costs(prior.at(prior.theta + basis @ z), gain).sum())
        # A few samples can show a noise level far too low, and so claim far too much.
        few = sum(episode.steps for episode in task) < 20 * len(task)
        fit = Fit(prior, Member(prior.theta, basis, z), [problem], prior.learned["noise"] * (1.0 if few else 0.1))
        fit = fit.settled().staged(lengths, 20, progress.part(0, 0.3))
        width = 0.0
        for round_ in range(4):
            if fit.diverged:
                break
            normal = fit.normals()[0]
            wanted = _release_width(fit.point, basis, release, normal.matrix, normal.gradient)
            if wanted <= 1.5 * width:
                break
            z, freed = np.split(fit.point.z, [basis.shape[1]])
            z = np.concatenate([z, freed * width / wanted if width else np.zeros(len(release))])
            width, part = wanted, progress.part(0.3, 1).part(round_ / 4, (round_ + 1) / 4)
            fit = replace(fit, point=Member(prior.theta, np.hstack([basis, np.diag(width * release)]), z))
            fit = fit.minimised(40, 1e-3, part)
        _require_convergence(fit)
        learned = {"posterior": fit.point.posterior_root(fit.normals()[0]), "release_width": np.array(width)}
        return replace(fit.weights[0], learned=learned | {"context": fit.point.z[: basis.shape[1]]})


def _probe(
    wanted: StateSpace, first: Weights, tasks: list[list[Episode]], seed: int, progress: Progress
) -> list[Weights]:
    """Starts for the family, the simpler first, with the median structure of three sources fitted alone."""
    richest = np.argsort([-sum(episode.steps for episode in task) for task in tasks], kind="stable")[:3]
    found = []
    for i, index in enumerate(richest):
        search = Search.of(wanted, first.constants, excerpt(tasks[index], SEARCH_ROWS // 4), seed)
        found.append((search, *search.best(progress.part(i / len(richest), (i + 1) / len(richest)))))
    found.sort(key=lambda probe: (len(probe[1].form.params["A"]), probe[1].form.operator.dead_time()))
    search, _, linear = found[(len(found) - 1) // 2]
    chosen = [cast(StateSpace, fit.form.operator) for _, fit, _ in found]
    widths = [0] * (not all(operator.features for operator in chosen)) + [FEATURES]
    inputs = 2 * sum(bool(operator.input_features) for operator in chosen) > len(chosen)
    method = search.methods(linear)[0]
    return [
        search.layered(linear, method, width, inputs and width > 0).form
        for width in (widths if wanted.features is None else [wanted.features])
    ]


def _release_width(
    member: Member, basis: np.ndarray, release: np.ndarray, matrix: np.ndarray, gradient: np.ndarray
) -> float:
    """The w of greatest evidence for theta ~ N(mean, basis basis' + w^2 diag(release^2)), or 0 if none is clear.

    The evidence is that of the problem linearised at `member`, where it has a closed form.
    """
    pull = gradient - matrix @ (member.thetas[0] - member.mean)
    push = matrix @ basis
    explained = push @ np.linalg.inv(basis.T @ push + np.eye(basis.shape[1]))
    information, directions = np.linalg.eigh((matrix - explained @ push.T) * np.outer(release, release))
    along = directions.T @ (release * (pull - explained @ (basis.T @ pull)))
    widths = np.geomspace(1e-5, 3, 40)
    growth = 1 + np.outer(widths**2, np.maximum(information, 0))
    evidence = (np.outer(widths, along) ** 2 / growth - np.log(growth)).sum(axis=1)
    return float(widths[evidence.argmax()]) if evidence.max() > RELEASE_EVIDENCE else 0.0


def _finished(fit: Fit, iterations: int, progress: Progress) -> Fit:
    _require_convergence(fit)
    return fit.minimised(iterations, 3e-4, progress)


def _require_convergence(fit: Fit) -> None:
    if fit.diverged:
        raise FitError(
            "The model's closed loop diverged on the data that it was being fitted to. Check each episode's "
            "controller (its gains, and that C is negative feedback), or record more."
        )
