"""What a plan pays for leaving a network's data, where it would find rewards that are only the model's errors."""

from dataclasses import dataclass

import numpy as np

from closedloop_envs.arrays import join
from metaici.control.like import Batched
from metaici.learners.network.adaptation import head_root
from metaici.models.model import Model
from metaici.operators.network import NetworkPlant

TRIALS = 20


@dataclass(frozen=True, eq=False)
class Caution:
    """price f' (P / n)^-1 f / len(f): the leverage of a step's features f, which averages up to 1 over the data.

    P is the precision of the last matrix, from n steps. So the data of `adapt` and `update` count as known, too.
    """

    plant: NetworkPlant
    root: np.ndarray
    measured: np.ndarray  # the mean of any measured disturbances
    price: float

    @classmethod
    def of(cls, model: Model, reward: Batched, weight: float) -> "Caution":
        """The price is `weight` times the rms change of the reward under the error of one step."""
        weights, profile, nu = model.weights, model.profile, model.nu - model.disturbances
        y, u = np.tile(model.plant.output(profile.states), (TRIALS, 1)), np.tile(profile.inputs[:, :nu], (TRIALS, 1))
        misses = np.random.default_rng(0).normal(0, np.sqrt(weights.learned["variance"][0]), (2, *y.shape))
        change = np.nan_to_num(reward(y + misses[0], u, y + misses[1]) - reward(y, u, y), posinf=0, neginf=0)
        # The model's own layers are flat beyond their reach, where a plan could then go on at no further cost.
        boundless = np.full_like(weights.constants["reach"], np.inf) * [[-1], [1]]
        plant = NetworkPlant(weights.params, weights.constants | {"reach": boundless})
        return cls(plant, head_root(weights), profile.u_mean[nu:], weight * np.sqrt(np.mean(change**2)))

    def __call__(self, y: np.ndarray, u: np.ndarray) -> np.ndarray:
        """For the steps from (..., ny) y under (..., nu) u."""
        v = join(u, np.broadcast_to(self.measured, (*u.shape[:-1], len(self.measured))))
        features = self.plant.features(y.reshape(-1, y.shape[-1]), v.reshape(-1, v.shape[-1]))
        return self.price * np.square(features @ self.root).sum(axis=-1).reshape(y.shape[:-1])
