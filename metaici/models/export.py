"""A model as python-control systems."""

from typing import Any

import control
import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import finite
from metaici.models.base import LearnedPlant
from metaici.models.operating import operating_point, scale_of
from metaici.models.simulation import recheck_code
from metaici.systems.equilibria import linear_part


def linearize(model: LearnedPlant, y: ArrayLike | None, u: ArrayLike | None) -> control.StateSpace:
    """Return the discrete linear model dx+ = A dx + B du, dy = C dx at the equilibrium with this y, this u or both."""
    recheck_code(model)
    held = None if u is None else _point("u", u, model.nu)
    output = model.profile.y_mean if y is None else _point("y", y, model.ny)
    by_input = y is None and u is not None
    point = operating_point(model, output, held, [] if by_input else list(range(model.ny)))
    if by_input and not point.at_rest:
        raise ValueError(f"The model has no rest point near its data under u = {u!r}. Give the output y as well.")
    a, b, c = linear_part(model.sliding.plant, point.x, point.u, scale_of(model))
    return control.ss(a, b, c, np.zeros((model.ny, model.nu)), float(model.dt))


def to_control(model: LearnedPlant) -> control.NonlinearIOSystem:
    """Return the model as a discrete python-control system. `model.plant.init(y0)` gives an initial state."""
    recheck_code(model)
    plant = model.plant

    def update(t: float, x: np.ndarray, u: np.ndarray, params: Any) -> np.ndarray:
        return plant.step(np.asarray(x, dtype=float), np.asarray(u, dtype=float))

    def output(t: float, x: np.ndarray, u: np.ndarray, params: Any) -> np.ndarray:
        return plant.output(np.asarray(x, dtype=float))

    states = len(model.profile.state_scale)
    return control.nlsys(update, output, inputs=model.nu, outputs=model.ny, states=states, dt=float(model.dt))


def _point(name: str, value: ArrayLike, channels: int) -> np.ndarray:
    array = np.atleast_1d(finite(name, value))
    if array.shape != (channels,):
        raise ValueError(f"{name} must have shape ({channels},), one value for each channel; got {np.shape(value)}.")
    return array
