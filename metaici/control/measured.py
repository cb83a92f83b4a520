"""Holding a model's measured disturbances constant, so that a controller sees only the inputs that it may move."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from closedloop_envs.system import System
from metaici.data.disturbances import GAINS, Widened
from metaici.data.episode import same_controller
from metaici.models.model import Model
from metaici.systems.kalman import KalmanFilter


@dataclass(frozen=True, eq=False)
class Held:
    """A plant whose last inputs are fixed at the values `measured`: x+ = step(x, (u, measured))."""

    plant: System
    measured: np.ndarray

    def init(self, y0: np.ndarray) -> np.ndarray:
        return self.plant.init(y0)

    def output(self, x: np.ndarray) -> np.ndarray:
        return self.plant.output(x)

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        measured = np.broadcast_to(self.measured, (*v.shape[:-1], len(self.measured)))
        return self.plant.step(x, np.concatenate([v, measured], axis=-1))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _HeldModel(Model):
    whole: Model

    @cached_property
    def plant(self) -> System:
        return Held(self.whole.plant, self.whole.profile.u_mean[self.nu :])

    @cached_property
    def estimator(self) -> KalmanFilter:
        estimator = with_queue(self.whole)
        return replace(estimator, plant=Held(estimator.plant, self.whole.profile.u_mean[self.nu :]))


def with_queue(model: Model) -> KalmanFilter:
    """Return the model's Kalman filter, extended to the delayed inputs that the plant's state holds."""
    estimator, profile = model.estimator, model.profile
    queue = len(estimator.plant.init(profile.y_mean)) - len(estimator.state_scale)
    scale = profile.state_scale[len(profile.state_scale) - queue :]
    return estimator.with_states(estimator.plant, 0 * scale, 0 * scale, scale)


def driven(model: Model) -> Model:
    """Return the model with only the inputs that a controller drives. Measured disturbances stay at their mean."""
    nu, profile = model.nu - model.disturbances, model.profile
    if not model.disturbances:
        return model
    own = {name: getattr(profile, name)[..., :nu] for name in ("u_range", "u_mean", "r_mean", "r_rest", "inputs")}
    parts: dict[str, Any] = {field.name: getattr(model, field.name) for field in fields(Model)} | {
        "signature": model.signature._replace(nu=nu),
        "controller": narrowed(model.controller, model),
        "profile": replace(profile, **own),
        "disturbances": 0,
    }
    return _HeldModel(**parts, whole=model)


def narrowed(controller: Any, model: Model) -> Any:
    """Undo `widened`: return the model's own controller without its channels for measured disturbances.

    Any other controller is returned unchanged.
    """
    if not model.disturbances or controller is None or not same_controller(controller, model.controller):
        return controller
    if isinstance(controller, Widened):
        return controller.controller
    nu, changes = model.nu - model.disturbances, {}
    for name in (*GAINS[type(controller)], "feedback_limit"):
        if np.ndim(getattr(controller, name, 0)):
            changes[name] = getattr(controller, name)[:nu]
    return controller.replace(**changes, limits=None if controller.limits is None else controller.limits[:, :nu])
