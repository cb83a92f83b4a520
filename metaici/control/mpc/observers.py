"""The two ways in which MPC follows a running plant: under a fixed model, and under one that adapts."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from metaici.control.measured import Held
from metaici.control.mpc.planning_model import PlantEstimate
from metaici.models.model import Model
from metaici.models.online import OnlineEstimator
from metaici.models.prior import Prior
from metaici.systems.disturbance import Disturbed
from metaici.systems.kalman import Estimate, KalmanFilter


class FixedObserver:
    """The observer of an MPC with a fixed model, which estimates the state and constant disturbances.

    estimator: the result of `with_disturbances`.
    measured: the number of measured disturbances.
    """

    def __init__(self, estimator: KalmanFilter, measured: int) -> None:
        self.estimator, self._of_measured = estimator, np.zeros(measured)
        self.estimate: Estimate
        self._predictor = estimator  # That of the model under which the present input was chosen.

    def clone(self) -> "FixedObserver":
        """Return an observer of the same model, for another episode."""
        return FixedObserver(self.estimator, len(self._of_measured))

    def take_over(self, other: Any) -> None:
        """Carry on from the estimate of another fixed observer, whose states mean the same."""
        self.estimate, self._predictor = other.estimate, other._predictor

    def start(self, y: np.ndarray) -> None:
        """Initialise the state estimate from the first output y of an episode."""
        self.estimate, self._predictor = self.estimator.start(y[None]), self.estimator

    def step(self, u: np.ndarray, measured: np.ndarray, y: np.ndarray) -> None:
        """Take in the last input and measured disturbances, and the output that followed them."""
        predictor, self._predictor = self._predictor, self.estimator
        if len(measured):
            disturbed = cast(Disturbed, predictor.plant)
            held = Held(cast(Held, disturbed.plant).plant, measured)
            predictor = replace(predictor, plant=replace(disturbed, plant=held))
        self.estimate = self.estimator.correct(predictor.predict(self.estimate, u[None]), y[None])

    def present(self) -> PlantEstimate:
        """Return the current estimates of the state and of the input and output disturbances."""
        offsets, x = cast(Disturbed, self.estimator.plant).split(self.estimate.x[0])
        return PlantEstimate(x, np.concatenate([offsets.on_input, self._of_measured]), offsets.on_output)


class AdaptingObserver:
    """The observer of an adapting MPC, which also estimates the parameters and keeps them between episodes."""

    def __init__(self, model: Model, prior: Prior | None) -> None:
        self.estimator, self._model, self._prior = OnlineEstimator(prior or model), model, prior
        self._no_bias = np.zeros(model.ny)
        self._chooses_dead_times = prior is not None and np.ptp(prior.weights.learned.get("dead_times", [0]), 0).any()

    def clone(self) -> "AdaptingObserver":
        """Return an observer that starts from the same model or prior, and has learned nothing yet."""
        return AdaptingObserver(self._model, self._prior)

    def take_over(self, other: Any) -> None:
        """Carry on from the state of another observer, whose states mean the same."""
        x = other.present().x
        self.estimator.reset(self._model.estimator.plant.output(x), state=x)

    def start(self, y: np.ndarray) -> None:
        """Initialise the state estimate from the first output y of an episode, and keep the parameters."""
        self.estimator.reset(y)

    def step(self, u: np.ndarray, measured: np.ndarray, y: np.ndarray) -> None:
        """Take in the last input and measured disturbances, and the output that followed them."""
        self.estimator.step(np.concatenate([u, measured]), y)

    def present(self) -> PlantEstimate:
        """Return the current estimates of the state, the input load, the parameters and the dead times."""
        estimator, dead_times = self.estimator, None
        if self._chooses_dead_times:
            dead_times = tuple(estimator.model.operator.dead_times(self._model.nu).tolist())
        return PlantEstimate(estimator.state, estimator.offset, self._no_bias, estimator.theta, dead_times)
