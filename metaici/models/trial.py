"""Running fitted weights on their own data, in the way that suits how they were fitted."""

from typing import NamedTuple

import numpy as np

from metaici._util.differences import variation
from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.data.excitation import is_unexcited
from metaici.estimation.diagnostics import can_simulate, residual_tests
from metaici.estimation.fit import Fit
from metaici.estimation.profiling import is_fragile, profile_of
from metaici.estimation.staging import follow
from metaici.estimation.windows import Table
from metaici.learners.bayes.noise import has_noise_variances
from metaici.learners.bayes.profile import filter_profile
from metaici.learners.network.profile import network_profile
from metaici.learners.process.findings import used_stretches
from metaici.learners.process.profile import process_profile
from metaici.learners.process.stretches import cut
from metaici.models.base import plant_of
from metaici.operators.network import Network
from metaici.operators.process.operator import Process
from metaici.operators.weights import Weights
from metaici.systems.loops import Drive, run
from metaici.systems.profile import Profile, leading

# A model may be biased if its loop is not known exactly, and its innovations follow u with a p-value below this.
BIASED = 1e-3


class Trial(NamedTuple):
    """How a model does on its own data.

    profiles: that of the model, and then that of each rival structure.
    error: (ny,), the rms error as a share of each output's spread. It is infinite if the model diverges.
    misfit: the same without the sensors' noise, where the operator has named parameters that a misfit would bend.
    is_biased: whether feedback that is not known may have biased the fit.
    """

    profiles: list[Profile]
    error: np.ndarray
    misfit: np.ndarray | None = None
    is_biased: bool = False


def trial(weights: Weights, task: list[Episode], earlier: Profile | None) -> Trial:
    """Run the weights on their data. `earlier` is the profile of a model that these data update."""
    if isinstance(weights.operator, Network):
        # Contacts make long runs part from the data whatever the model, so a network is judged by short forecasts.
        profile, error = network_profile(weights, task)
        return Trial([earlier or profile], error)
    if isinstance(weights.operator, Process):
        # A prior's mean plant was fitted to no log, and so has no findings.
        used = cut(task, used_stretches(weights.learned["findings"])) if "findings" in weights.learned else task
        profiles = [process_profile(each, used) for each in (weights, *(other for _, other in weights.alternatives))]
        return Trial(profiles, _process_error(weights, used) / variation(stack(used, "y_filled")))
    if has_noise_variances(weights):
        profile, error = filter_profile(weights, task)
        # A forecast's error holds the sensor's noise, and about as much again from its noisy start.
        noise_share = 2 * profile.sensor_variance / variation(stack(task, "y_filled")) ** 2
        return Trial([profile], error, np.sqrt(np.maximum(error**2 - noise_share, 0)))
    return _whole_runs(weights, task, earlier)


def _process_error(weights: Weights, task: list[Episode]) -> np.ndarray:
    """Return the rms error of a `Process` in each output. Its loads may be most of y, so this is of its innovations.

    But a predictor follows even noise well. So if nothing moved the loop, not even a valve that makes it hunt, this is
    the error of a free run, which only the way from the start can make small.
    """
    if not is_unexcited(task) or weights.operator.sliding(weights.params) is not weights.params:
        return np.sqrt(weights.learned["noise"][: task[0].ny])
    plant = weights.system
    runs = [run(plant, plant.init(e.y_filled[:1]), Drive.logged([e], 0, e.steps)).y[0] - e.y_filled for e in task]
    return np.sqrt(np.mean(np.concatenate(runs) ** 2, axis=0))


def _whole_runs(weights: Weights, task: list[Episode], earlier: Profile | None) -> Trial:
    """Run the weights along whole episodes, as their predictor if they have one, and else freely."""
    table, last = Table.of(task, weights.operator.kind == "loop"), leading(task)
    fit, predicts = follow(weights, table, noise=weights.learned.get("noise")), weights.noise_model is not None
    spread = fit.variation[: last.ny] if earlier is None else np.ptp(earlier.y_range, axis=0) / 4
    if last.ny > 10:  # In a field some points hardly move, so each is judged against a typical one.
        spread = np.maximum(spread, np.median(spread))
    if fit.diverged or (last.controller is None and is_fragile(fit)):
        return Trial([], np.full(last.ny, np.inf))

    def profile(own: Weights, own_fit: Fit | None = None) -> Profile:
        plant = plant_of(own, own.system, last.controller, last.setpoint[0])
        return earlier or profile_of(plant, own_fit or follow(own, table, noise=own.learned.get("noise")))

    profiles = [profile(weights, fit), *(profile(other) for _, other in weights.alternatives)]
    # A predictor follows even noise well, so unexcited data and named parameters are judged by a free run.
    unexcited, is_named = is_unexcited(task), weights.operator.has_named_parameters
    free = follow(weights.with_noise_model(None), table) if predicts and (unexcited or is_named) else fit
    error = np.minimum(np.sqrt(free.residuals.variance[: last.ny]) / spread, 5) if predicts and unexcited else None
    # The sensors' white noise is no misfit, and leaves a correlation time of 1.
    misfit = np.sqrt(free.residuals.variance * (1 - 1 / free.residuals.times))[: last.ny] / spread
    is_exact = not predicts or can_simulate(fit)
    return Trial(
        profiles,
        np.sqrt(fit.residuals.variance[: last.ny]) / spread if error is None else error,
        misfit if is_exact else None,
        not is_exact and residual_tests(fit)[1] < BIASED,
    )
