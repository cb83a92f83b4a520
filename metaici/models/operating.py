"""The operating point of a model, from its output, its input or both, and the linear plant there."""

from typing import NamedTuple

import numpy as np

from closedloop_envs.system import System
from metaici._util.differences import jacobian
from metaici.models.model import Model
from metaici.systems.equilibria import holding_input, least_squares

# A rest point may move, or miss its output, by this share of the data's variation.
TOLERANCE = 1e-6


class Point(NamedTuple):
    """A state and an input, and whether the plant stays there."""

    x: np.ndarray
    u: np.ndarray
    at_rest: bool


def operating_point(model: Model, y: np.ndarray, u: np.ndarray | None, fixed: list[int]) -> Point:
    """The point nearest to rest at which the `fixed` outputs are those of y, under u if that is given.

    The other outputs of y are a first guess.
    """
    plant, profile = model.plant, model.profile
    x, n = plant.init(y), len(profile.state_scale)
    y_scale = np.ptp(profile.y_range, axis=0)

    def parts(v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return v[..., :n], v[..., n:] if u is None else np.broadcast_to(u, v[..., n:].shape)

    def misses(v: np.ndarray) -> np.ndarray:
        state, held = parts(v)
        motion = (plant.step(state, held) - state) / profile.state_scale
        # Where both cannot be had, as with a pendulum at speed, the output comes first.
        return np.concatenate([motion, 1e3 * ((plant.output(state) - y) / y_scale)[..., fixed]], axis=-1)

    first = np.append(x, holding_input(plant, x[None], profile)[0] if u is None else u)
    found = least_squares(misses, first[None], scale_of(model))[0]
    return Point(*parts(found), bool(np.abs(misses(found)).max() < TOLERANCE))


def linear_part(plant: System, x: np.ndarray, u: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, ...]:
    """A, B and C at the (..., n) states x under u. `scale` is the typical variation of (x, u)."""
    n = x.shape[-1]
    slopes = jacobian(lambda v: plant.step(v[..., :n], v[..., n:]), np.concatenate([x, u], axis=-1), scale)
    return slopes[..., :n], slopes[..., n:], jacobian(plant.output, x, scale[:n])


def scale_of(model: Model) -> np.ndarray:
    """The typical variation of (x, u)."""
    return np.append(model.profile.state_scale, np.ptp(model.profile.u_range, axis=0))
