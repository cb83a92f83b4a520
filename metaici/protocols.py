"""The two open-loop tests of the Meta-ICI paper, for any model of its Lienard or pendulum family."""

from functools import lru_cache
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from closedloop_envs.system import System
from metaici.data.collect import collect
from metaici.models.evaluation import fit_percent
from metaici.models.model import Model
from metaici.systems.loops import Drive, run


def lienard_fit(model: Model | System, *, c: float = 1.57, seed: int = 12345) -> float:
    """Return a model's mean FIT on 100 new inputs like those of training, applied in open loop from the true y[0]."""
    y0, u, true = _lienard_cases(c, seed)
    return float(fit_percent(true, _outputs(model, y0, u)).mean())


@lru_cache(maxsize=1)
def _lienard_cases(c: float, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    env = gym.make("Lienard-ClosedLoop-v0", c=c, noise=0.0)
    episodes = collect(env, 100, seed=seed)
    u, y0 = np.stack([e.r for e in episodes]), np.stack([e.y[0] for e in episodes])
    return y0, u, _outputs(env.get_wrapper_attr("plant"), y0, u)


class Rollouts(NamedTuple):
    """The pendulum's true and predicted states, each (free or step, case, 200 samples, angle or rate)."""

    true: np.ndarray
    predicted: np.ndarray

    @property
    def nrmse(self) -> np.ndarray:
        """The normalised rms error, averaged over the cases, as (free swing or step, quarter of the
        run, angle or rate).
        """
        true, predicted = (states.reshape(2, -1, 4, 50, 2) for states in self)
        with np.errstate(all="ignore"):
            ratio = np.mean((true - predicted) ** 2, axis=3) / (np.mean(true**2, axis=3) + 1e-8)
        return np.sqrt(np.nan_to_num(ratio, nan=np.inf, posinf=np.inf)).mean(axis=1)


def pendulum_cases(angles: tuple[float, ...], steps: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return y0 and u for free swings from `angles`, followed by constant inputs of the sizes `steps` from rest."""
    cases = len(angles)
    y0, u = np.zeros((2 * cases, 2)), np.zeros((2 * cases, 199, 1))
    y0[:cases, 0], u[cases:, :, 0] = angles, np.reshape(steps, (cases, 1))
    return y0, u


def pendulum_rollouts(
    model: Model | System,
    *,
    zeta: float = 0.1,
    omega: float = 2.0,
    angles: tuple[float, ...] = (0.5, 1.0, 1.8, 2.5, 2.8),
    steps: tuple[float, ...] = (0.5, 1.0, 1.8, 2.4, 2.9),
) -> Rollouts:
    """Simulate the true pendulum and the model on free swings from `angles` and on steps of the sizes `steps`."""
    true = gym.make("Pendulum-OpenLoop-v0", zeta=zeta, omega=omega).get_wrapper_attr("plant")
    y0, u = pendulum_cases(angles, steps)
    return Rollouts(*(_outputs(plant, y0, u).reshape(2, len(angles), 200, 2) for plant in (true, model)))


def _outputs(model: Model | System, y0: np.ndarray, u: np.ndarray) -> np.ndarray:
    if isinstance(model, Model):
        return model.simulate(u, y0=y0)
    return run(model, model.init(y0), Drive.open(u, y0.shape[1])).y
