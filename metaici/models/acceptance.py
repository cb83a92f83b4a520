"""From fitted weights to a model, or to a refusal: no diverging model is handed out as a success."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from metaici._util.errors import ADVICE, FitError, FitWarning
from metaici._util.notes import PassingNote
from metaici.data.checks import Signature
from metaici.data.episode import Episode
from metaici.data.excitation import REMEDY, is_unexcited
from metaici.models.base import LearnedPlant
from metaici.models.parameters import identifiability_notes
from metaici.models.trial import Trial, trial
from metaici.models.uncertainty import unsettled
from metaici.operators.network import Network
from metaici.operators.process.operator import Process
from metaici.operators.weights import Weights
from metaici.systems.profile import leading
from metaici.systems.stability import Loop

M = TypeVar("M", bound=LearnedPlant)

# Below this FIT on its own data, a model comes with a warning.
POOR_FIT = 25.0
# Equations of the user's own come with a warning if their forecasts miss by this share of an output's spread.
MISFIT = 0.1
ASSUMED = "u was not logged: the controller's law was assumed."


def accept(
    kind: type[M], weights: Weights, task: list[Episode], known: Sequence[str] = (), earlier: M | None = None
) -> M:
    """Return the model after running it on its data and beyond them. It gives the `known` warnings, and its own.

    `earlier` is the `Network` or the model of a loop that these data update. Raises `FitError` if the model diverges.
    """
    if not np.isfinite(weights.theta).all():
        raise FitError(f"The fit ended with weights that are not finite. {ADVICE}")
    result, last = trial(weights, task, None if earlier is None else earlier.profile), leading(task)
    if not result.error.max() < 10:
        raise FitError(f"The fitted model diverges when it is simulated on its own data. {ADVICE}")
    profile, *others = (each.extend(task, earlier.controller) if earlier else each for each in result.profiles)
    model = kind(
        weights, Signature.of(last), last.controller, profile, (), last.names, last.disturbances, tuple(others)
    )
    found = _network_doubts(model, result) if isinstance(weights.operator, Network) else _doubts(model, result, task)
    return announce(model, [*known, *found], task)


def _doubts(model: LearnedPlant, result: Trial, task: list[Episode]) -> list[str]:
    """Say if the model explains little of its data, if they leave it open, or if its closed loop is unstable."""
    found: list[str] = [*map(PassingNote, identifiability_notes(model.weights))]
    worst = 100 * (1 - result.error.max())
    if worst >= POOR_FIT:
        found += map(PassingNote, filter(None, [unsettled(model)]))
    elif is_unexcited(task):
        raise FitError(f"Neither r nor the setpoint varies and y is mostly noise, so there is no model. {REMEDY}")
    else:
        channel = result.error.argmax()
        found.append(f"The model explains little of y[:, {channel}]: FIT {worst:.0f} on its own data. {ADVICE}")
    if model.operator.has_named_parameters and (misfit := result.misfit) is not None and misfit.max() > MISFIT:
        found.append(
            f"The equations leave part of the data unexplained: they miss y[:, {misfit.argmax()}] by "
            f"{misfit.max():.0%} of its spread. A load that nobody measures does that. So does a missing state, term "
            "or dead time, and the parameters then make up for it."
        )
    if result.is_biased:
        found.append(
            "The model may be biased: its errors still follow u, which feedback moved, and the controller is not known "
            "exactly. Give each episode the controller that it ran under, or recover that with fit_controller."
        )
    if model.controller is not None:
        steps = sum(episode.steps for episode in task)
        found += map(PassingNote, check_loop(loop_of(model), leading(task).referenced, steps))
    return found


def _network_doubts(model: LearnedPlant, result: Trial) -> list[str]:
    """Say if a network's short forecasts are poor, or if its closed loop drifts away."""
    found, profile = [], model.profile
    if (typical := 100 * (1 - np.median(result.error))) < 2 * POOR_FIT:
        found.append(
            f"The model explains little of y: FIT {typical:.0f} over a few steps of its own data. A Network needs "
            "the whole state in y, rates included, and no dead time. Otherwise use StateSpace."
        )
    if model.controller is not None:
        # An angle may turn on, and one record may show little of where the family goes.
        y = loop_of(model).outputs(200, slice(4, None, 8))
        distance = np.abs(y - profile.y_mean) * (model.weights.constants["period"] == 0)
        width = np.maximum(np.ptp(profile.y_range, axis=0), 4 * profile.state_scale)
        if np.mean(~(distance < 10 * width).all(axis=(1, 2))) > 0.5:
            drifts = "The model's closed loop drifts far from the data when it runs on. Trust only short runs."
            found.append(PassingNote(drifts))
    return found


def loop_of(model: LearnedPlant) -> Loop:
    """Return the model under its own controller. A valve that sticks is left out, as it has no linearisation."""
    assert model.controller is not None
    plant = model.sliding.plant if isinstance(model.operator, Process) else model.plant
    return Loop(plant, model.controller, model.profile.setpoint, model.profile)


def announce(model: M, found: list[str], task: list[Episode]) -> M:
    """Warn of each of these doubts, and return the model with them as its notes."""
    for warning in found:
        warnings.warn(warning, FitWarning, stacklevel=4)
    assumed = any(episode.u_assumed for episode in task)
    return replace(model, notes=(*[ASSUMED] * assumed, *found))


def check_loop(loop: Loop, referenced: bool, steps: float = np.inf) -> list[str]:
    """Refuse a model whose closed loop diverges, and return a warning if that loop is unstable but bounded.

    A loop that grows less than tenfold in the data's `steps` does not contradict them, so it gets a warning too.
    """
    if loop.diverges() and not (referenced and loop.nears_setpoint()):
        if 1 < loop.spectral_radius < 10 ** (1 / steps):
            return [
                "The model's closed loop diverges slowly when it runs on past the data, which are too short to show "
                "whether the real loop does. Trust only runs as short as the data, or record for longer."
            ]
        raise FitError(
            f"The fitted model's closed loop diverges when it runs on past the data. {ADVICE} "
            "If the real loop is unstable too, record under a controller that stabilises it."
        )
    if not loop.spectral_radius > 1 + 1e-6:
        return []
    return [
        f"The model's closed loop is unstable at its equilibrium (spectral radius {loop.spectral_radius:.5f}), though "
        "it stays bounded. Trust it only if the real loop hunts too."
    ]
