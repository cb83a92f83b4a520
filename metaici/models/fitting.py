"""The two ways to learn: one plant alone, or the prior of a family."""

from __future__ import annotations

import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass, replace
from math import inf
from numbers import Real
from typing import Any

from closedloop_envs.checks import count
from metaici._util.devices import require_device
from metaici._util.errors import FitWarning
from metaici._util.process_group import ProcessGroup
from metaici._util.progress import progress_bar
from metaici.data.checks import Signature, as_episodes, as_task
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.data.excitation import require_excitation, shortcomings
from metaici.learners.checkpoint import Checkpoint, stable_name
from metaici.learners.contract import Job, Learner, in_order
from metaici.learners.network.learner import Minibatch
from metaici.learners.registry import built_in, is_built_in
from metaici.models.acceptance import ASSUMED, accept
from metaici.models.choice import Candidate, best_form, candidates, held_out, model_error, prior_error
from metaici.models.model import Model
from metaici.models.prior import Prior
from metaici.operators.contract import Operator
from metaici.operators.network import Network
from metaici.operators.process.operator import Process
from metaici.operators.state_space import StateSpace
from metaici.operators.suitability import prepare, require_measured_state
from metaici.operators.weights import Weights

Source = Iterable[Episode] | Callable[[], Iterable[Episode]]

# An operator takes its scales from about this many steps of a family, so that every rank can hold them.
SETUP_ROWS = 60_000


def fit(
    episodes: Episode | Iterable[Episode],
    *,
    operator: Operator | None = None,
    learner: Learner | None = None,
    order: int | None = None,
    effort: float = 1.0,
    seed: int = 0,
    progress: bool = True,
    device: str = "cpu",
    checkpoint: str | os.PathLike[str] | None = None,
) -> Model:
    """Identify the open-loop dynamics of one plant from its episodes, with no prior, and return a `Model`.

        model = metaici.fit(metaici.read_log("oven.csv", time="t", y="temp", u="pwm", setpoint="target"))

    episodes: one `Episode` or a list of them, recorded in closed or in open loop at one sample time.
    operator: the model's structure. By default the data choose among `Process`, `Sparse`, `StateSpace` and `Network`.
    learner: the estimation method. The default is the operator's usual one.
    order: the number of states. Giving it selects `StateSpace`, unless you also give an operator.
    effort: a factor on the work that the search for nonlinear terms may do, which at 1 can be minutes. 0 leaves that
        search out. It counts work and not time, so results repeat.
    seed: seeds the initial weights, and anything else that is random.
    progress: whether to show a progress bar once the fit has taken a second.
    device: the torch device on which `HybridMAML` trains, such as "cuda". The default learners stay on the CPU.
    checkpoint: a file that keeps the run's progress. The same call resumes from it, and reaches the same result.

    Raises `FitError` if the model diverges in closed loop. A doubtful model gives a `FitWarning`, which is also kept in
    `model.notes`.
    """
    task, seed = as_episodes(episodes), count("seed", seed, least=0)
    is_default, method = operator is None and learner is None and order is None, _method(operator, learner, order)
    kept = Checkpoint.of(
        checkpoint, _settings("fit", *method, seed, effort), [in_order(method[1], task)], ProcessGroup()
    )
    options = candidates([task], effort) if is_default else [Candidate(method[0])]

    def learn(operator: Operator) -> Model:
        learner = _method(operator, None, None)[1] if is_default else method[1]
        given, notes = prepare(operator, as_task(task, every_y=not isinstance(operator, Network)))
        ordered = in_order(learner, given)
        require_excitation([operator.alignment(episode) for episode in ordered])
        first = _first(operator, [ordered], seed)
        require_measured_state(first, [ordered])
        with progress_bar("fit", progress) as bar:
            job = Job(seed, bar, require_device(device), checkpoint=kept.section(operator), effort=effort)
            weights = learner.fit(first, ordered, replace(job, has_rivals=len(options) > 1))
        # Only the form that is chosen may warn.
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            return accept(Model, weights, given, notes + shortcomings(ordered) + job.warnings)

    model = best_form(options, learn, lambda model: model_error(model, task))
    for note in model.notes:
        if note != ASSUMED:
            warnings.warn(note, FitWarning, stacklevel=2)
    return model


def meta_fit(
    tasks: Iterable[Source],
    *,
    operator: Operator | None = None,
    learner: Learner | None = None,
    order: int | None = None,
    effort: float = 1.0,
    seed: int = 0,
    progress: bool = True,
    device: str = "cpu",
    checkpoint: str | os.PathLike[str] | None = None,
) -> Prior:
    """Learn what a family of similar plants has in common, and return it as a `Prior` that adapts to a new plant.

        prior = metaici.meta_fit([episodes_of_plant_1, episodes_of_plant_2, episodes_of_plant_3])
        model = prior.adapt(episodes_of_a_new_plant)

    tasks: one list of episodes for each source plant, all with the same channels and sample time. In place of a list
        you may give a function that returns it.

    The other arguments are those of `fit`. Under `torchrun` the processes share out the source plants, each calls only
    the functions of its own, and all return the same prior.
    """
    listed, seed = _listed(tasks), count("seed", seed, least=0)
    is_default, method = operator is None and learner is None and order is None, _method(operator, learner, order)
    settings = _settings("meta_fit", *method, seed, effort)
    # An address is its process's own.
    alike = re.sub(r" at 0x\w+", "", settings)
    ranks = ProcessGroup.joined(len(listed), lambda: {"settings": alike, "data": _checksum(listed)})
    own = [as_episodes(task() if callable(task := listed[i]) else task, f"tasks[{i}]") for i in ranks.share]
    overview = _overview(own, ranks)
    signature = Signature.of(overview[0][0])
    for i, task in enumerate(overview):
        signature.require(task[0], f"tasks[{i}]", "tasks[0]")
    kept = Checkpoint.of(checkpoint, settings, [in_order(method[1], task) for task in own], ranks)
    options, notes = candidates(overview, effort) if is_default else [Candidate(method[0])], {}

    def learn(operator: Operator, given: list[list[Episode]] = own) -> Prior:
        learner, tasks = _method(operator, None, None)[1] if is_default else method[1], []
        for i, task in zip(ranks.share, given, strict=True):
            task = as_task(task, f"tasks[{i}]", every_y=not isinstance(operator, Network))
            task, notes[i] = prepare(operator, task, f"tasks[{i}]")
            tasks.append(in_order(learner, task))
        first = _first(operator, _overview(tasks, ranks), seed)
        require_measured_state(first, tasks)
        section = kept.section(operator) if given is own else Checkpoint()
        with progress_bar("meta_fit", progress and ranks.rank == 0) as bar:
            job = Job(seed, bar, require_device(device), ranks, section, effort=effort)
            # Sparse terms make a prior of a linear family too, so only a Process may give up early.
            job = replace(job, has_rivals=len(options) > 1 and isinstance(operator, Process))
            return Prior(learner.meta_fit(first, tasks, job), signature, learner)

    def is_judged_apart(operator: Operator) -> bool:
        """Return whether the operator must be judged on held-out data, as a network must, which can
        memorise its own.
        """
        return isinstance(operator, Network) and len(options) > 1

    prior = best_form(
        options,
        lambda operator: learn(operator, [held_out(task)[0] for task in own] if is_judged_apart(operator) else own),
        lambda prior: prior_error(prior, own, ranks),
    )
    prior = learn(Network()) if is_judged_apart(prior.operator) else prior
    for i, found in notes.items():
        for note in found:
            warnings.warn(f"tasks[{i}]: {note}", FitWarning, stacklevel=2)
    return prior


def _overview(tasks: list[list[Episode]], ranks: ProcessGroup) -> list[list[Episode]]:
    """Return an excerpt of every source plant's episodes, gathered from all the processes."""
    return ranks.gather([excerpt(task, max(100, SETUP_ROWS // ranks.tasks)) for task in tasks])


def _first(operator: Operator, tasks: list[list[Episode]], seed: int) -> Weights:
    """Return the operator's initial weights for these plants."""
    return Weights.first(operator.chosen(tasks) if isinstance(operator, Network) else operator, tasks, seed)


def _listed(tasks: Any) -> list[Any]:
    found = list(tasks) if isinstance(tasks, Iterable) else [tasks]
    if not found:
        raise ValueError("tasks is empty. Pass one list of episodes for each source plant.")
    if any(isinstance(task, Episode) for task in found):
        raise ValueError(
            "tasks must be a list of lists, one list of episodes for each source plant; got bare episodes. "
            "If each is from another plant, pass [[episode] for episode in episodes]."
        )
    return found


def _checksum(tasks: list[Any]) -> int:
    """Return a checksum of the episodes that are in memory. Those that a function loads on demand are left out."""
    total = 0
    for episode in (episode for task in tasks if isinstance(task, list | tuple) for episode in task):
        for name in ("y", "u", "r", "setpoint") if isinstance(episode, Episode) else ():
            total = zlib.crc32(getattr(episode, name).tobytes(), total)
    return total


def _settings(call: str, operator: Operator, learner: Learner, seed: int, effort: float) -> str:
    if not (isinstance(effort, Real) and 0 <= effort < inf):
        raise ValueError(f"effort must be a finite number, 0 or more; got {effort!r}.")
    return f"{call} {stable_name(operator)} {stable_name(learner)} {seed} {float(effort)}"


def _method(operator: Any, learner: Any, order: int | None) -> tuple[Operator, Learner]:
    """Return the operator and the learner that these arguments select, after checking that they suit each other."""
    if operator is None:
        operator = Network() if isinstance(learner, Minibatch) else StateSpace()
    if not isinstance(operator, Operator):
        raise ValueError(f"operator must be an Operator, such as StateSpace() or REN(); got {operator!r}.")
    name = type(operator).__name__
    if order is not None:
        if not (is_dataclass(operator) and "order" in {field.name for field in fields(operator)}):
            raise ValueError(f"{name} has no `order` setting. Leave order out.")
        operator = replace(operator, order=order)  # type: ignore[call-arg]
    learner = built_in("learner", operator.learners[0])() if learner is None else learner
    if isinstance(learner, type) or not isinstance(learner, Learner):
        raise ValueError(f"learner must be a Learner, such as Context() or MAML(); got {learner!r}.")
    if is_built_in("learner", learner) and type(learner).__name__ not in operator.learners:
        raise ValueError(
            f"{type(learner).__name__} cannot train {name}: {getattr(learner, 'needs', 'it is not made for it')}. "
            f"Use {' or '.join(operator.learners)}."
        )
    return operator, learner
