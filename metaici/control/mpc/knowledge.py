"""What MPC knows of a plant, whether that is a learned model or the plant's own equations."""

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
class Knowledge:
    """A plant with its state estimator and its usual ranges.

    source: what the user gave, or else the typical plant of the `prior` that the user gave.
    plant: it takes the driven inputs and then any measured disturbances. Its state includes any loads and queue.
    estimator: the filter of that plant, with the measured disturbances held at their mean, `measured`.
    """

    source: Model | System
    plant: System
    estimator: KalmanFilter
    y_range: np.ndarray
    u_range: np.ndarray
    y_usual: np.ndarray
    measured: np.ndarray
    prior: Prior | None = None

    @classmethod
    def of(cls, given: object, adapt: bool) -> "Knowledge":
        """Take a model. An MPC that adapts may also start from a prior, as its family's typical plant."""
        if isinstance(given, Prior) and adapt:
            return replace(cls.of_model(typical_model(given.weights, given.signature)), prior=given)
        if not isinstance(given, Model):
            raise ValueError(
                f"MPC needs a Model; got {type(given).__name__}. For a Prior, call its adapt first, or pass adapt=True."
            )
        return cls.of_model(given)

    @classmethod
    def of_model(cls, model: Model) -> "Knowledge":
        """Take the filter and the ranges from the model's data."""
        recheck_code(model)
        own = driven(model)
        profile, estimator = own.profile, with_queue(own)
        estimator, measured = replace(estimator, plant=batched([estimator.plant])), model.profile.u_mean[own.nu :]
        return cls(model, model.estimator.plant, estimator, profile.y_range, profile.u_range, profile.y_mean, measured)

    @classmethod
    def of_equations(cls, plant: System, y_range: np.ndarray, u_range: np.ndarray, noise: ArrayLike) -> "Knowledge":
        """Take the equations as all but exact, and the plant as starting at rest. `noise` is the sensors' rms."""
        y, y_scale = y_range.mean(axis=0), np.ptp(y_range, axis=0) / 2
        sensor = np.maximum(noise, 1e-6 * y_scale) ** 2
        rest = jacobian(plant.init, y, y_scale)
        scale = np.abs(rest) @ y_scale
        scale = np.where(scale > 0, scale, y_scale.max())
        estimator = KalmanFilter(plant, sensor, (1e-5 * scale) ** 2, (rest * sensor) @ rest.T, scale)
        return cls(plant, plant, estimator, y_range, u_range, y, np.zeros(0))

    @cached_property
    def model(self) -> Model | None:
        """The source, if it is a learned model."""
        return self.source if isinstance(self.source, Model) else None

    @property
    def order(self) -> int:
        """The number of states."""
        return len(self.estimator.state_scale)

    def replaced_by(self, new: object) -> "Knowledge":
        """Return the knowledge of another model, or of other equations, after checking that it has the same signals."""
        ny, nu = len(self.y_usual), self.u_range.shape[1]
        if isinstance(new, Model):
            if self.model is not None:
                self.model.signature.require(new.signature, "The new model", "the present one")
            found = Knowledge.of_model(new)
            sizes = new.ny, new.nu - new.disturbances, new.disturbances
        elif isinstance(new, System):
            found = Knowledge.of_equations(new, self.y_range, self.u_range, self.estimator.sensor_variance**0.5)
            sizes = len(new.output(new.init(self.y_usual))), nu, 0
        else:
            raise ValueError(f"model must be a Model or a System; got {type(new).__name__}.")
        if sizes != (wanted := (ny, nu, len(self.measured))):
            raise ValueError(
                f"The new model has {sizes} outputs, driven inputs and measured disturbances, but this MPC has "
                f"{wanted}. Make a new MPC for it."
            )
        return found

    def shares_states(self, other: "Knowledge") -> bool:
        """Say whether a state of this plant means the same in the other, which may have other parameters."""
        # What started from a prior may have chosen another dead time since.
        if self.order != other.order or (self.model is None) != (other.model is None) or other.prior is not None:
            return False
        if self.model is None or other.model is None:
            return True
        ours, theirs = self.model.weights, other.model.weights
        is_measured = self.order == len(self.y_usual) and all(
            np.array_equal(each.plant.init(self.y_usual), self.y_usual) for each in (self, other)
        )
        same_loads = len({each.noise_model and each.noise_model.channels for each in (ours, theirs)}) == 1
        # Models that come from one prior, or from one another, share their traced equations and their scales.
        return is_measured or (ours.traced is theirs.traced and ours.operator == theirs.operator and same_loads)
