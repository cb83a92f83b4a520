"""The operating point of a model, from its output, its input or both."""

from typing import NamedTuple

import numpy as np

from metaici.models.base import LearnedPlant
from metaici.models.linearization import UndelayedPlant
from metaici.systems.equilibria import holding_input, least_squares

# A rest point may move, or miss its output, by this share of the data's variation.
TOLERANCE = 1e-6


class Point(NamedTuple):
    """A state and an input, and whether the plant stays there."""

    x: np.ndarray
    u: np.ndarray
    at_rest: bool


def operating_point(model: LearnedPlant, y: np.ndarray, u: np.ndarray | None, fixed: list[int]) -> Point:
    """Return the point nearest to rest at which the `fixed` outputs are those of y, under u if that is given.

    The other outputs of y are a first guess.
    """
    plant, profile = UndelayedPlant.of(model), model.profile
    n = len(x := plant.init(y))
    y_scale = np.ptp(profile.y_range, axis=0)

    def parts(v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return v[..., :n], v[..., n:] if u is None else np.broadcast_to(u, v[..., n:].shape)

    def misses(v: np.ndarray) -> np.ndarray:
        state, held = parts(v)
        motion = (plant.step(state, held) - state) / profile.state_scale[:n]
        # Where both cannot be had, as with a pendulum at speed, the output comes first.
        return np.concatenate([motion, 1e3 * ((plant.output(state) - y) / y_scale)[..., fixed]], axis=-1)

    first = np.append(x, holding_input(plant, x[None], profile)[0] if u is None else u)
    found = least_squares(misses, first[None], np.append(profile.state_scale[:n], scale_of(model)[-model.nu :]))[0]
    x, held = parts(found)
    return Point(
        np.append(x, np.tile(held, plant.dead_times.max(initial=0))),
        held,
        bool(np.abs(misses(found)).max() < TOLERANCE),
    )


def scale_of(model: LearnedPlant) -> np.ndarray:
    """Return the typical variation of (x, u)."""
    return np.append(model.profile.state_scale, np.ptp(model.profile.u_range, axis=0))
