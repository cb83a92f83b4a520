"""The fields of a model, and the plant, the state estimator and the posterior that follow from them."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from closedloop_envs.checks import count
from closedloop_envs.system import Controller, System
from metaici.data.checks import Signature
from metaici.learners.network.adaptation import draws
from metaici.operators.contract import Operator
from metaici.operators.network import Network
from metaici.operators.weights import Weights
from metaici.systems.kalman import Estimate, KalmanFilter, nearest_turn
from metaici.systems.loops import open_loop
from metaici.systems.profile import Profile


@dataclass(frozen=True, eq=False, repr=False)
class LearnedPlant:
    """The fields of a `Model`, and the quantities that follow directly from them.

    controller: that of the last episode, and the default for `simulate_loop` and `certificate`.
    notes: what was assumed, and any reason for doubt.
    names: of the channels, where the episodes had them.
    disturbances: how many of the last inputs are measured disturbances, which no controller moves.
    other_profiles: one for each of `weights.alternatives`, whose states differ.
    """

    weights: Weights
    signature: Signature
    controller: Controller | None
    profile: Profile
    notes: tuple[str, ...] = ()
    names: dict[str, list[str]] = field(default_factory=dict)
    disturbances: int = 0
    other_profiles: tuple[Profile, ...] = ()

    @property
    def ny(self) -> int:
        """The number of outputs."""
        return self.signature.ny

    @property
    def nu(self) -> int:
        """The number of inputs, measured disturbances included."""
        return self.signature.nu

    @property
    def dt(self) -> float:
        """The sample time, in seconds."""
        return self.signature.dt

    @property
    def operator(self) -> Operator:
        """The model's structure, such as a `Sparse` or a `StateSpace`, with every setting as the fit chose it."""
        return self.weights.operator

    @cached_property
    def plant(self) -> System:
        """The model as a `System` on NumPy arrays, with any unmeasured load at its mean in the data."""
        return plant_of(self.weights, self.weights.system, self.controller, self.profile.setpoint)

    @cached_property
    def sliding(self) -> Self:
        """The same model without dry friction or a sticking valve, which is what linear analysis needs."""
        params = self.operator.sliding(self.weights.params)
        return self if params is self.weights.params else replace(self, weights=replace(self.weights, params=params))

    @cached_property
    def estimator(self) -> KalmanFilter:
        """The Kalman filter that estimates this model's state and loads, for `history`, `evaluate` and MPC."""
        noise = self.weights.noise_model
        if isinstance(self.operator, Network) and (wrap := self.weights.constants["wrap"]).any():
            plain = self.profile.filter(self.plant)
            return _WrappingFilter(**{part.name: getattr(plain, part.name) for part in fields(plain)}, wrap=wrap)
        return self.profile.filter(self.weights.loaded_system, noise.gain) if noise else self.profile.filter(self.plant)

    @property
    def has_posterior(self) -> bool:
        """Whether the model knows its own uncertainty, as `sample`, `band` and `update` need.

        The default's models do.
        """
        return "posterior" in self.weights.learned or "head_precision" in self.weights.learned

    def structures(self) -> list[tuple[float, Self]]:
        """Return pairs (probability, model): this model, and then any of other forms or dead times that
        fit the data.
        """
        pairs = zip(self.weights.alternatives, self.other_profiles, strict=True)
        others = [
            (share, replace(self, weights=w, profile=profile, other_profiles=())) for (share, w), profile in pairs
        ]
        return [(1 - sum(share for share, _ in others), self), *others]

    def at(self, theta: np.ndarray) -> Self:
        """Return the model with another parameter vector, and without its rival structures."""
        weights = self.weights.at(theta)
        operator, params = self.operator.normalised(weights.params)
        if params is weights.params:
            return replace(self, weights=weights, other_profiles=())
        longer = operator.dead_times(self.nu).max() - self.operator.dead_times(self.nu).max()
        weights = replace(weights, operator=operator, params=params)
        return replace(self, weights=weights, profile=self.profile.with_longer_queue(longer), other_profiles=())

    def possible_plants(self) -> list[System]:
        """Return a plant of each layout of the state that a draw may have, with the widest among them.

        A draw's dead time sets the length of its queue. The longest is taken six standard deviations up.
        """
        plants = []
        for _, own in self.structures():
            plants.append(own.plant)
            if (root := own.weights.learned.get("posterior")) is not None:
                latest = own.at(own.weights.theta + 6 * np.linalg.norm(root, axis=1))
                plants += [latest.plant] * (latest.operator is not own.operator)
        return plants

    def sample(self, n: int, *, seed: int = 0) -> list[Self]:
        """Draw n models from the posterior. Each takes a structure by its probability, and then Gaussian parameters."""
        if not self.has_posterior:
            raise ValueError(
                "This model has no posterior. The default learners give one, and the MAML learners do not."
            )
        rng, (shares, models), found = np.random.default_rng(seed), zip(*self.structures(), strict=True), []
        if "posterior" not in self.weights.learned:
            return [replace(self, weights=weights) for weights in draws(self.weights, count("n", n), rng)]
        for i in rng.choice(len(models), count("n", n), p=shares) if len(models) > 1 else [0] * count("n", n):
            weights, root = models[i].weights, models[i].weights.learned["posterior"]
            found.append(models[i].at(weights.theta + root @ rng.normal(size=root.shape[1])))
        return found


@dataclass(frozen=True, eq=False, kw_only=True)
class _WrappingFilter(KalmanFilter):
    """A Kalman filter that takes each measured angle at the turn nearest its prediction. `wrap` holds the periods."""

    wrap: np.ndarray

    def correct(self, estimate: Estimate, y: np.ndarray) -> Estimate:
        return super().correct(estimate, nearest_turn(y, self.plant.output(estimate.x), self.wrap))


def plant_of(weights: Weights, system: System, controller: Controller | None, setpoint: np.ndarray) -> System:
    """Return the plant u -> y: the operator's own system, or the one that is rebuilt from a learned closed loop."""
    return system if weights.operator.kind == "plant" or controller is None else open_loop(system, controller, setpoint)
