"""The two ways to learn: one plant alone, or the prior of a family."""

from collections.abc import Iterable
from dataclasses import is_dataclass, replace
from typing import Any

from closedloop_envs.checks import count
from metaici.acceptance import accept
from metaici.data.checks import Signature, as_task, as_tasks, require_excitation
from metaici.data.episode import Episode
from metaici.learning.contract import Learner
from metaici.model import Model
from metaici.operators.contract import Operator, Weights
from metaici.operators.state_space import StateSpace
from metaici.operators.suitability import require_suitable
from metaici.prior import Prior
from metaici.progress import progress_bar
from metaici.registry import LEARNERS


def fit(
    episodes: Episode | Iterable[Episode],
    *,
    operator: Operator | None = None,
    learner: Learner | None = None,
    order: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Model:
    """The model of one plant from its episodes, with no prior.

    operator: `StateSpace()` by default.
    learner: by default the operator's usual one.
    order: the number of states. None leaves it to the operator; `StateSpace` chooses it on held-out data.

    Raises `FitError` if the model diverges in closed loop, and gives a `FitWarning` if it is doubtful.
    """
    task = as_task(episodes)
    require_excitation(task)
    operator, learner = _method(operator, learner, order, [task], seed)
    with progress_bar("fit", progress) as bar:
        weights = learner.fit(operator, task, int(seed), bar)
    return accept(weights, task)


def meta_fit(
    tasks: Iterable[Iterable[Episode]],
    *,
    operator: Operator | None = None,
    learner: Learner | None = None,
    order: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Prior:
    """The prior of a family, from one list of episodes for each source plant. Settings are as in `fit`."""
    sources = as_tasks(tasks)
    operator, learner = _method(operator, learner, order, sources, seed)
    with progress_bar("meta_fit", progress) as bar:
        weights = learner.meta_fit(operator, sources, int(seed), bar)
    return Prior(weights, Signature.of(sources[0][0]), learner)


def _method(
    operator: Any, learner: Any, order: int | None, tasks: list[list[Episode]], seed: int
) -> tuple[Operator, Learner]:
    """The operator and the learner, checked against each other and against the data."""
    operator = StateSpace() if operator is None else operator
    if not isinstance(operator, Operator):
        raise ValueError(f"operator must be an Operator, such as StateSpace() or REN(); got {operator!r}.")
    name = type(operator).__name__
    if order is not None:
        if not (is_dataclass(operator) and hasattr(operator, "order")):
            raise ValueError(f"{name} has no `order` setting. Leave order out.")
        operator = replace(operator, order=order)  # type: ignore[call-arg]
    learner = LEARNERS[operator.learners[0]]() if learner is None else learner
    if isinstance(learner, type) or not isinstance(learner, Learner):
        raise ValueError(f"learner must be a Learner, such as Context() or MAML(); got {learner!r}.")
    if type(learner) in LEARNERS.values() and type(learner).__name__ not in operator.learners:
        raise ValueError(f"{type(learner).__name__} cannot train {name}. Use {' or '.join(operator.learners)}.")
    require_suitable(Weights.first(operator, tasks, count("seed", seed, least=0)), tasks)
    return operator, learner
