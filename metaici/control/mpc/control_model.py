"""The plant as MPC sees it, whether that is a learned model or known equations."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs import System
from metaici._util.differences import jacobian
from metaici.control.measured import driven, with_queue
from metaici.control.plants import batched
from metaici.models.model import Model
from metaici.models.prior import Prior
from metaici.models.simulation import recheck_code
from metaici.models.typical import typical_model
from metaici.systems.kalman import KalmanFilter


@dataclass(frozen=True, eq=False)
class ControlModel:
    """A plant together with what MPC needs to control it: a state estimator and the ranges of its signals.

    source: what the user gave, or else the typical plant of the `prior` that the user gave.
    plant: it takes the driven inputs and then any measured disturbances. Its state includes any loads and queue.
    estimator: the filter of that plant, with the measured disturbances held at their mean, `measured`.
    """

    source: Model | System
    plant: System
    estimator: KalmanFilter
    y_range: np.ndarray
    u_range: np.ndarray
    y_nominal: np.ndarray
    measured: np.ndarray
    prior: Prior | None = None

    @classmethod
    def of(cls, given: object, adapt: bool) -> "ControlModel":
        """Build it from the user's `Model`, or with `adapt` from the typical plant of a `Prior`."""
        if isinstance(given, Prior) and adapt:
            return replace(cls.of_model(typical_model(given.weights, given.signature)), prior=given)
        if not isinstance(given, Model):
            raise ValueError(
                f"MPC needs a Model; got {type(given).__name__}. For a Prior, call its adapt first, or pass adapt=True."
            )
        return cls.of_model(given)

    @classmethod
    def of_model(cls, model: Model) -> "ControlModel":
        """Build it from a learned model, with the Kalman filter and the signal ranges of that model's data."""
        recheck_code(model)
        own = driven(model)
        profile, estimator = own.profile, with_queue(own)
        estimator, measured = replace(estimator, plant=batched([estimator.plant])), model.profile.u_mean[own.nu :]
        return cls(model, model.estimator.plant, estimator, profile.y_range, profile.u_range, profile.y_mean, measured)

    @classmethod
    def of_equations(cls, plant: System, y_range: np.ndarray, u_range: np.ndarray, noise: ArrayLike) -> "ControlModel":
        """Build it from known equations, taken as nearly exact and starting at rest. `noise` is the sensors' rms."""
        y, y_scale = y_range.mean(axis=0), np.ptp(y_range, axis=0) / 2
        sensor = np.maximum(noise, 1e-6 * y_scale) ** 2
        rest = jacobian(plant.init, y, y_scale)
        scale = np.abs(rest) @ y_scale
        scale = np.where(scale > 0, scale, y_scale.max())
        estimator = KalmanFilter(plant, sensor, (1e-5 * scale) ** 2, (rest * sensor) @ rest.T, scale)
        return cls(plant, plant, estimator, y_range, u_range, y, np.zeros(0))

    @cached_property
    def model(self) -> Model | None:
        """The learned model, or None if the plant was given as equations."""
        return self.source if isinstance(self.source, Model) else None

    @property
    def order(self) -> int:
        """The number of states."""
        return len(self.estimator.state_scale)

    def replaced_by(self, new: object) -> "ControlModel":
        """Return the `ControlModel` of another model or other equations, after checking that the
        signals are the same.
        """
        ny, nu = len(self.y_nominal), self.u_range.shape[1]
        if isinstance(new, Model):
            if self.model is not None:
                self.model.signature.require(new.signature, "The new model", "the present one")
            found = ControlModel.of_model(new)
            sizes = new.ny, new.nu - new.disturbances, new.disturbances
        elif isinstance(new, System):
            found = ControlModel.of_equations(new, self.y_range, self.u_range, self.estimator.sensor_variance**0.5)
            sizes = len(new.output(new.init(self.y_nominal))), nu, 0
        else:
            raise ValueError(f"model must be a Model or a System; got {type(new).__name__}.")
        if sizes != (wanted := (ny, nu, len(self.measured))):
            raise ValueError(
                f"The new model has {sizes} outputs, driven inputs and measured disturbances, but this MPC has "
                f"{wanted}. Make a new MPC for it."
            )
        return found

    def shares_states(self, other: "ControlModel") -> bool:
        """Say whether a state of this plant means the same in the other, which may have other parameters."""
        # What started from a prior may have chosen another dead time since.
        if self.order != other.order or (self.model is None) != (other.model is None) or other.prior is not None:
            return False
        if self.model is None or other.model is None:
            return True
        ours, theirs = self.model.weights, other.model.weights
        is_measured = self.order == len(self.y_nominal) and all(
            np.array_equal(each.plant.init(self.y_nominal), self.y_nominal) for each in (self, other)
        )
        same_loads = len({each.noise_model and each.noise_model.channels for each in (ours, theirs)}) == 1
        # Models that come from one prior, or from one another, share their traced equations and their scales.
        return is_measured or (ours.traced is theirs.traced and ours.operator == theirs.operator and same_loads)
