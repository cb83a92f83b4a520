"""A penalty on plans that leave a network's training data, where the model's errors could pass for reward."""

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
    """The cost of unfamiliar steps: price f' (P / n)^-1 f / len(f), where f is the network's last hidden layer.

    This is the leverage of a step in the regression of the last layer, and it averages at most 1 over the data.

    P is the precision of the last matrix, from n steps. So the data of `adapt` and `update` count as known, too.
    """

    plant: NetworkPlant
    root: np.ndarray
    measured: np.ndarray  # the mean of any measured disturbances
    price: float

    @classmethod
    def of(cls, model: Model, reward: Batched, weight: float) -> "Caution":
        """Build the penalty. Its price is `weight` times the rms change of the reward under the model's
        one-step error.
        """
        weights, profile, nu = model.weights, model.profile, model.nu - model.disturbances
        y, u = np.tile(model.plant.output(profile.states), (TRIALS, 1)), np.tile(profile.inputs[:, :nu], (TRIALS, 1))
        errors = np.random.default_rng(0).normal(0, np.sqrt(weights.learned["variance"][0]), (2, *y.shape))
        change = np.nan_to_num(reward(y + errors[0], u, y + errors[1]) - reward(y, u, y), posinf=0, neginf=0)
        # The model's own layers are flat beyond their reach, where a plan could then go on at no further cost.
        unbounded = np.full_like(weights.constants["reach"], np.inf) * [[-1], [1]]
        plant = NetworkPlant(weights.params, weights.constants | {"reach": unbounded})
        return cls(plant, head_root(weights), profile.u_mean[nu:], weight * np.sqrt(np.mean(change**2)))

    def __call__(self, y: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Return the (...) penalty of the steps from the (..., ny) outputs y under the (..., nu) inputs u."""
        v = join(u, np.broadcast_to(self.measured, (*u.shape[:-1], len(self.measured))))
        features = self.plant.features(y.reshape(-1, y.shape[-1]), v.reshape(-1, v.shape[-1]))
        return self.price * np.square(features @ self.root).sum(axis=-1).reshape(y.shape[:-1])
