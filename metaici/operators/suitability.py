"""Refusing data on which an operator would give a wrong model."""

import numpy as np

from metaici.data.checks import stack
from metaici.data.dropouts import drop_failed_reads
from metaici.data.episode import Episode, same_controller
from metaici.operators.contract import Operator
from metaici.operators.network import Network
from metaici.operators.weights import Weights
from metaici.recovery.laws import require_law
from metaici.systems.equilibria import integrates


def prepare(operator: Operator, task: list[Episode], name: str = "episodes") -> tuple[list[Episode], list[str]]:
    """Remove failed reads from a plant's episodes, check their controllers, and return the episodes and the notes.

    Raises ValueError if a controller does not reproduce the logged u, or does not suit the operator.
    """
    task, notes = cleaned(operator, task)
    require_law(task, name)
    if operator.kind == "plant":
        return task, notes
    _require_one_stable_loop(type(operator).__name__, task)
    return [episode if episode.controller is not None else _as_loop(episode) for episode in task], notes


def cleaned(operator: Operator, task: list[Episode]) -> tuple[list[Episode], list[str]]:
    """Return the episodes without failed reads, and the notes. A `Network` keeps them, as contacts look the same."""
    return (task, []) if isinstance(operator, Network) else drop_failed_reads(task)


def _as_loop(episode: Episode) -> Episode:
    """Return an open-loop episode in the form that a loop operator takes, with its u as the loop's input r."""
    u, measured = np.hsplit(episode.u, [episode.nu - episode.disturbances])
    return Episode(
        episode.y, u, r=u, dt=episode.dt, disturbance=measured if measured.size else None, names=episode.names
    )


def require_measured_state(weights: Weights, tasks: list[list[Episode]]) -> None:
    """Refuse scattered transitions for an operator with hidden states."""
    name, first = type(weights.operator).__name__, tasks[0][0]
    if not weights.params:  # The learner has yet to choose the form.
        return
    states = weights.system.init(first.y_filled[0]).shape[-1]
    for task in tasks:
        if states > first.ny and max(episode.steps for episode in task) == 1:
            raise ValueError(
                f"Scattered transitions need a measured state, but this {name} has {states} states for "
                f"{first.ny} outputs. Use unbroken episodes, or measure the whole state and set order={first.ny}."
            )


def _require_one_stable_loop(name: str, task: list[Episode]) -> None:
    controller, remedy = task[0].controller, "Use StateSpace, the default operator, which has no such limit."
    if not all(same_controller(episode.controller, controller) for episode in task):
        raise ValueError(f"{name} learns the loop with its controller inside, so a task needs one controller. {remedy}")
    if controller is None:
        return
    if integrates(controller, task[0].ny):
        raise ValueError(
            f"{name} needs a stable controller, but this one integrates or is unstable: the smallest error in the "
            f"learned loop would grow without bound in the rebuilt plant. {remedy}"
        )
    if np.ptp(stack(task, "setpoint"), axis=0).any():
        raise ValueError(f"{name} learns the loop from r to y, so it needs a constant setpoint. {remedy}")
    if task[0].replayed.xc.shape[1] and max(episode.steps for episode in task) == 1:
        raise ValueError(f"With {name}, scattered transitions need a controller without memory. {remedy}")
