"""The two ways to learn: one plant alone, or the prior of a family."""

import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass, replace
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
from metaici.estimation.valve import behind_valve
from metaici.learners.checkpoint import Checkpoint, stable_name
from metaici.learners.contract import Job, Learner, in_order
from metaici.learners.network.learner import Minibatch
from metaici.learners.registry import built_in, is_built_in
from metaici.models.acceptance import accept
from metaici.models.choice import may_need_network, needs_network, small_or_network
from metaici.models.model import Model
from metaici.models.prior import Prior
from metaici.operators.contract import Operator
from metaici.operators.network import Network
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
    """The model of one plant from its episodes, with no prior.

    operator: by default `StateSpace()`; or `Network()` for a nonlinear plant of 8 outputs or more, or one with angles.
    learner: by default the operator's usual one.
    order: the number of states. None leaves it to the operator; `StateSpace` chooses it from the data.
    effort: bounds the search for nonlinear terms. 1 allows the work of a minute or two, which only a long, clean,
        nonlinear record uses up; 0 leaves that search out. It counts work and not time, so results repeat.
    device: where torch does the training, such as "cuda".
    checkpoint: a file that keeps the run's state. The same call resumes from it, to the same result.

    Raises `FitError` if the model diverges in closed loop, and gives a `FitWarning` if it is doubtful.
    """
    task, seed = as_episodes(episodes), count("seed", seed, least=0)
    if operator is None and learner is None and order is None and needs_network([task]):
        operator = Network()
    operator, learner = _method(operator, learner, order)
    given, notes = prepare(operator, as_task(task, every_y=not isinstance(operator, Network)))
    given, notes = behind_valve(given, notes) if isinstance(operator, StateSpace) else (given, notes)
    task = in_order(learner, given)
    require_excitation([operator.alignment(episode) for episode in task])
    first = _first(operator, [task], seed)
    require_measured_state(first, [task])
    kept = Checkpoint.of(checkpoint, _settings("fit", operator, learner, seed, effort), [task], ProcessGroup())
    with progress_bar("fit", progress) as bar:
        job = Job(seed, bar, require_device(device), checkpoint=kept, effort=effort)
        weights = learner.fit(first, task, job)
    return accept(Model, weights, given, notes + shortcomings(task) + job.warnings)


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
    """The prior of a family, from one list of episodes for each source plant. Settings are as in `fit`.

    Under `torchrun` the ranks share out the tasks, and each returns the same prior. A task may be a function
    that returns its episodes; only the rank that holds it calls it.

    By default a `Network` is also tried where `StateSpace` leaves a large error on a nonlinear family.
    """
    listed, seed = _listed(tasks), count("seed", seed, least=0)
    is_open = operator is None and learner is None and order is None
    operator, learner = _method(operator, learner, order)
    # An address is its process's own.
    alike = re.sub(r" at 0x\w+", "", _settings("meta_fit", operator, learner, seed, effort))
    ranks = ProcessGroup.joined(len(listed), lambda: {"settings": alike, "data": _checksum(listed)})
    own = [as_episodes(task() if callable(task := listed[i]) else task, f"tasks[{i}]") for i in ranks.share]
    overview = _overview(own, ranks)
    signature = Signature.of(overview[0][0])
    for i, task in enumerate(overview):
        signature.require(task[0], f"tasks[{i}]", "tasks[0]")

    def learn(operator: Operator, learner: Learner, given: list[list[Episode]], path: Any) -> Prior:
        tasks = []
        for i, task in zip(ranks.share, given, strict=True):
            task = as_task(task, f"tasks[{i}]", every_y=not isinstance(operator, Network))
            task, notes = prepare(operator, task, f"tasks[{i}]")
            tasks.append(in_order(learner, task))
            for note in notes:
                warnings.warn(f"tasks[{i}]: {note}", FitWarning, stacklevel=3)
        first = _first(operator, _overview(tasks, ranks), seed)
        require_measured_state(first, tasks)
        kept = Checkpoint.of(path, _settings("meta_fit", operator, learner, seed, effort), tasks, ranks)
        with progress_bar("meta_fit", progress and ranks.rank == 0) as bar:
            weights = learner.meta_fit(first, tasks, Job(seed, bar, require_device(device), ranks, kept, effort=effort))
        return Prior(weights, signature, learner)

    if is_open and needs_network(overview):
        return learn(Network(), Minibatch(), own, checkpoint)
    if not (is_open and may_need_network(overview)):
        return learn(operator, learner, own, checkpoint)
    return small_or_network(
        lambda: learn(operator, learner, own, checkpoint),
        lambda tasks: learn(Network(), Minibatch(), tasks, None),
        own,
        ranks,
    )


def _overview(tasks: list[list[Episode]], ranks: ProcessGroup) -> list[list[Episode]]:
    return ranks.gather([excerpt(task, max(100, SETUP_ROWS // ranks.tasks)) for task in tasks])


def _first(operator: Operator, tasks: list[list[Episode]], seed: int) -> Weights:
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
    """Of the tasks that are at hand. Those that are loaded on demand cannot be compared."""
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
    """The operator and the learner, checked against each other."""
    if operator is None:
        operator = Network() if isinstance(learner, Minibatch) else StateSpace()
    if not isinstance(operator, Operator):
        raise ValueError(f"operator must be an Operator, such as StateSpace() or REN(); got {operator!r}.")
    name = type(operator).__name__
    if order is not None:
        if not (is_dataclass(operator) and hasattr(operator, "order")):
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
