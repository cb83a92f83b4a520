"""Whether a process model explains its data, by score tests against dynamics and terms that it cannot state."""

import numpy as np

from metaici.learners.process.fitting import ProcessFit
from metaici.learners.process.loads.events import Event
from metaici.learners.process.loads.start import Start
from metaici.learners.process.loads.steps import MOST_STEPS, Step
from metaici.learners.process.loads.waves import Wave
from metaici.learners.process.paths import Path
from metaici.learners.process.stretches import is_step_test

# The innovations' memory is judged over this many lags.
LAGS = 20
# A fit that explains its data has at most this `misfit`, and this many steps of load.
NEGLIGIBLE, FEW_STEPS = 0.02, 8


def misfit(fit: ProcessFit) -> float:
    """Return what a richer model would take off the cost beyond its price, for each block. It is 0 if nothing.

    The richer models have further lags; feedback from y, which may make them unstable; or products of the outputs,
    their rates and the input.
    """
    record, size = fit.record, fit.record.size
    # A gap holds the last measurement. Bridging it would bring in the next one, which is to be predicted.
    last = np.maximum.accumulate(record.table.seen * np.arange(len(record.table.y))[:, None])
    y = (
        (np.take_along_axis(record.table.y, last, axis=0)[record.kept] - record.units["y_offset"])
        / record.units["y_scale"]
    ).T
    own, u = y[record.output], record.inputs[record.main]
    rate = own - np.append(np.full(2 * size, own[0]), own[: -2 * size])
    terms = np.array([*y**2, own**3, own * u, rate * np.abs(rate), np.tanh(5 * rate / rate.std()), rate * own**2])
    # Every path waits for a block, so that it brings nothing of the block that it predicts.
    early = fit.paths[0].at(delay=record.least_delay, degree=1)
    lags = [Path(0, "lag", record.least_delay, 1 / time) for time in np.geomspace(size, record.duration / 4, 6)]
    groups = [
        early.responses(record, False, terms),
        early.responses(record, False, np.array([own, rate])),
        np.concatenate([lag.responses(record, False, record.inputs[: record.table.u.shape[1]]) for lag in lags]),
    ]
    savings = [fit.savings(group[None])[0] / dependence(fit) - fit.price * len(group) for group in groups]
    return max(0.0, *savings) / record.count


def is_explained(fit: ProcessFit) -> bool:
    """Return whether the fit leaves only noise. Events and many steps of load may be hiding what it cannot explain."""
    kinds = [type(part) for part in fit.disturbances]
    memory = np.sum(autocorrelations(fit) ** 2) - (LAGS + 6 * fit.price) / fit.record.count
    return Event not in kinds and kinds.count(Step) <= FEW_STEPS and max(memory, misfit(fit)) <= NEGLIGIBLE


def needs_no_rival(fit: ProcessFit) -> bool:
    """Return whether the fit explains its data so well that no other form of model need be tried.

    A drift can imitate a nonlinear or unstable plant, and the tests of `misfit` may not show that. A few steps cannot
    show it to any other form either, but rich data can. Only a wave is safe there, and other forms would take it for
    a mode of the plant.
    """
    kinds = {type(part) for part in fit.disturbances}
    if is_step_test(fit.record.table.episodes):
        return sum(isinstance(part, Step) for part in fit.disturbances) < MOST_STEPS and misfit(fit) <= NEGLIGIBLE
    # With no setpoint the inputs may be the weather, and a wave can then stand in for their effect.
    has_setpoint = any(e.controller is not None or e.referenced for e in fit.record.table.episodes)
    return not fit.record.tolerance and (kinds == {Start} or (Wave in kinds and has_setpoint)) and is_explained(fit)


def autocorrelations(fit: ProcessFit) -> np.ndarray:
    """Return the autocorrelations of the innovations, from lag 1 up to LAGS."""
    errors = fit.errors
    return np.array([errors[lag:] @ errors[:-lag] for lag in range(1, LAGS + 1)]) / (fit.record.count * fit.variance)


def dependence(fit: ProcessFit) -> float:
    """Return how many blocks count as one. Memory in the innovations is partly the model's own error."""
    beyond_chance = autocorrelations(fit)[:5] ** 2 - 2 / fit.record.count
    return float(1 + 2 * np.sqrt(beyond_chance.clip(0)).sum())
