"""The default's choice of operator: learn each form that suits the data, and keep the one that forecasts them best."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from metaici._util.differences import variation
from metaici._util.errors import FitError, FitWarning, NotApplicable
from metaici._util.process_group import ProcessGroup
from metaici.data.checks import in_fixed_order, stack
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.estimation.profiling import settling_rows
from metaici.learners.process.search import is_long_enough
from metaici.learners.process.stretches import is_step_test
from metaici.models.evaluation import forecasts
from metaici.models.model import Model
from metaici.models.network_choice import LARGE, may_need_network, needs_network
from metaici.models.prior import Prior
from metaici.operators.contract import Operator
from metaici.operators.network import Network
from metaici.operators.process.operator import Process
from metaici.operators.sparse import Sparse
from metaici.operators.state_space import StateSpace

Learned = TypeVar("Learned", Model, Prior)

# A family's priors are compared on this many sources, and any two forms on about this many steps of a plant.
JUDGES, JUDGED_ROWS = 4, 1500
# With fewer steps than this, a search through thousands of terms would find some by chance.
FEWEST_STEPS = 60
# A `Process` is tried on plants with up to this many pairs of an input and an output.
MOST_PATHS = 25
# A form that is not the preferred one must have an error below this share of that one's.
CLEARLY = 0.75
# The search for a family's `StateSpace` takes minutes, so it is only made if sparse terms miss by the first share of
# the outputs' spread. A network is only tried on a small family if both miss by the second.
SMALL_ERROR, LARGE_ERROR = 0.02, 0.1


class Candidate(NamedTuple):
    """An operator that the default may try.

    handicap: the factor on its error when forms are compared.
    needed_above: it is only tried if the forms before it leave a larger error than this.
    is_always_tried: whether it is tried even after a form that seems to leave only noise.
    """

    operator: Operator
    handicap: float = 1.0
    needed_above: float = 0.0
    is_always_tried: bool = False


def candidates(tasks: Sequence[list[Episode]], effort: float) -> list[Candidate]:
    """List the forms that suit these plants' data, in the order in which they are tried."""
    first, is_family = tasks[0][0], len(tasks) > 1
    if not first.nu:
        return [Candidate(Sparse())]
    if needs_network(tasks):
        return [Candidate(Network())]
    found = [Candidate(StateSpace(), 1.0, SMALL_ERROR) if is_family else Candidate(StateSpace(), CLEARLY)]
    if effort and first.ny < LARGE and sum(episode.steps for task in tasks for episode in task) >= FEWEST_STEPS:
        # A drifting load can hide a nonlinearity in each step test. A family's many tests can still show it.
        found.insert(0, Candidate(Sparse(), is_always_tried=is_family))
    if _suits_process(tasks):
        if all(map(is_step_test, tasks)):
            found.insert(0, Candidate(Process(), CLEARLY**2))
        # On a rich open-loop record of several outputs, short forecasts cannot show that a path ramps wrongly.
        elif first.ny == 1 or first.controller is not None or first.referenced:
            found.insert(-1, Candidate(Process(), 1.0, SMALL_ERROR) if is_family else Candidate(Process(), CLEARLY**2))
    if is_family and may_need_network(tasks):
        found.append(Candidate(Network(), 1 / CLEARLY, LARGE_ERROR))
    return found


def _suits_process(tasks: Sequence[list[Episode]]) -> bool:
    """Return whether the plants have few enough channels for a path from each to each, and records to show them."""
    return tasks[0][0].ny * tasks[0][0].nu <= MOST_PATHS and all(map(is_long_enough, tasks))


def best_form(
    options: list[Candidate], learn: Callable[[Operator], Learned], error_of: Callable[[Learned], float]
) -> Learned:
    """Learn the forms in turn until one leaves only noise, and return the one with the least error.

    A form that fails is passed over. If all do, the last failure is raised.
    """
    found: list[tuple[float, Learned]] = []
    failure: ValueError = FitError("No form of model suits these data. Record more, or name an operator.")
    is_explained = False
    for i, candidate in enumerate(options):
        least = min((error for error, _ in found), default=np.inf)
        if least < candidate.needed_above or (is_explained and not candidate.is_always_tried):
            continue
        try:
            result = learn(candidate.operator)
        except NotApplicable:
            continue
        except FitError as error:
            failure = error
            continue
        is_network = isinstance(candidate.operator, Network) and len(options) > 1
        # If an earlier form leaves only noise too, their errors decide between them.
        is_first_to_explain = bool(result.weights.learned.get("explained", False)) and not is_explained
        is_explained |= is_first_to_explain
        is_final = is_first_to_explain and not any(later.is_always_tried for later in options[i + 1 :])
        if is_final or (candidate is options[-1] and not (found or is_network)):
            return result
        # A network is a last resort. It must be good in itself, and not only better than a failure.
        if (miss := candidate.handicap * error_of(result)) < LARGE_ERROR or found or not is_network:
            found.append((miss, result))
    if not found:
        raise failure
    return min(found, key=lambda pair: pair[0])[1]


def model_error(model: Model, test: list[Episode]) -> float:
    """Return the error of a model's forecasts in closed loop, as a share of the outputs' spread.

    A forecast lasts for about the time in which the loop acts. Its error counts without its white part, which is the
    sensors' noise, and which would make good models look alike.
    """
    horizon = min(settling_rows(test), max(episode.steps for episode in test) // 4 + 1)
    # Without a controller the plant may be unstable.
    reach = horizon if all(episode.controller is not None for episode in test) else max(2, horizon // 2)
    pairs = [
        pair
        for e in excerpt(test, JUDGED_ROWS)
        for pair in forecasts(model, model.operator.alignment(e), horizon, reach)
    ]
    if not pairs:
        return np.inf
    logged, predicted = map(np.concatenate, zip(*pairs, strict=True))
    with np.errstate(all="ignore"):
        miss = np.where(np.isnan(logged), 0.0, predicted - logged) / variation(stack(test, "y_filled"))
        # A hundredth of the whole power stays, or two errors that are both white would differ by chance alone.
        power = np.mean(miss[1:] * miss[:-1], axis=0).clip(0) + 0.01 * np.mean(miss**2, axis=0)
    return float(np.nan_to_num(np.sqrt(power).mean(), nan=np.inf, posinf=np.inf))


def prior_error(prior: Prior, tasks: list[list[Episode]], ranks: ProcessGroup) -> float:
    """Return the typical `model_error` on the held-out data of a few sources, after adapting to a short record."""
    errors = []
    for known, test in (held_out(task) for i, task in zip(ranks.share, tasks, strict=True) if i < JUDGES):
        longest = max(known, key=len)
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            try:
                errors.append(
                    model_error(prior.adapt(longest[: max(100, len(longest) // 2)][:2000], progress=False), test)
                )
            except ValueError:  # It diverges, or this one record shows too little.
                errors.append(np.inf)
    return float(np.exp(np.mean(np.log(np.clip(ranks.gather(errors), 1e-12, 10)))))


def held_out(task: list[Episode]) -> tuple[list[Episode], list[Episode]]:
    """Split a task into about three quarters to learn from, and a quarter to test on."""
    episodes = in_fixed_order(task)
    if len(episodes) >= 4:
        return [e for i, e in enumerate(episodes) if i % 4 != 3], episodes[3::4]
    cuts = [max(1, min(3 * len(episode) // 4, len(episode) - 2)) for episode in episodes]
    pairs = list(zip(episodes, cuts, strict=True))
    return [episode[:cut] for episode, cut in pairs], [episode[cut - 1 :] for episode, cut in pairs]
