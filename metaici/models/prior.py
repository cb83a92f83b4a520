"""The `Prior` that `meta_fit` returns: what a family of plants has in common, and how its members differ."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.controllers import is_builtin
from closedloop_envs.system import Controller
from metaici._util.progress import progress_bar
from metaici.data.checks import Signature, as_task
from metaici.data.episode import Episode
from metaici.data.excitation import require_excitation, shortcomings
from metaici.learners.context.design import Knowledge, design_excitation
from metaici.learners.contract import Job, Learner, in_order
from metaici.models.acceptance import accept
from metaici.models.family_draws import FamilyModel
from metaici.models.model import Model
from metaici.models.saving import save_prior
from metaici.operators.contract import Operator
from metaici.operators.network import Network
from metaici.operators.suitability import prepare, require_measured_state
from metaici.operators.weights import Weights


@dataclass(frozen=True, eq=False, repr=False)
class Prior:
    """The structure that a family of plants shares, and the distribution of its members' parameters.

    `meta_fit` and `load` make one. It holds no controller, and adapting leaves it unchanged.

        model = prior.adapt(metaici.collect(new_plant, episodes=1))
    """

    weights: Weights
    signature: Signature
    learner: Learner

    @property
    def operator(self) -> Operator:
        """The family's model structure, such as a `Sparse` or a `StateSpace`, with every setting as the
        fit chose it.
        """
        return self.weights.operator

    def adapt(self, episodes: Episode | Iterable[Episode], *, progress: bool = True) -> Model:
        """Return the `Model` of a new plant of the family, from its episodes. One short episode is often enough.

        The episodes need the sources' channels and sample time, and may have run under any controller.

        Raises `FitError` if that model diverges. Gives a `FitWarning` if the plant lies outside the family, or
        the data show too little of it.
        """
        task = as_task(episodes, every_y=not isinstance(self.operator, Network))
        self.signature.require(task[0], "episodes[0]", "the prior")
        task, notes = prepare(self.operator, task)
        if all(episode.controller is None for episode in task):
            require_excitation([self.operator.alignment(episode) for episode in task])
        require_measured_state(self.weights, [task])
        with progress_bar("adapt", progress) as bar:
            weights = self.learner.adapt(self.weights, in_order(self.learner, task), job := Job(progress=bar))
        return accept(Model, weights, task, notes + shortcomings(task) + job.warnings)

    def sample(self, n: int, *, seed: int = 0) -> list[Model]:
        """Return n random plants of the learned family, as models without a controller.

        Their parameters vary together as the sources' do, and each stays about within the sources' range. Each plant
        has the dead time of a random source. For a `Network`, the context is drawn from a Gaussian.

        Raises ValueError for a prior that holds no distribution over plants, as that of `MAML` or of a loop operator.
        """
        return FamilyModel.of(self.weights, self.signature).sample(n, seed=seed)

    def design_excitation(
        self,
        controller: Controller,
        steps: int,
        limit: ArrayLike,
        *,
        y_limits: ArrayLike | None = None,
        setpoint: ArrayLike | None = None,
        y0: ArrayLike | None = None,
        seed: int = 0,
    ) -> np.ndarray:
        """Return the (steps, nu) excitation r, with |r| <= limit, that tells most about a new plant
        under `controller`.

        y_limits: (low, high), each a number or one for each output. The default is the range of the sources'
            data. They hold in the noise-free simulation of plants from the middle and the edges of the family.
        setpoint: a constant. The default is 0 if the sources' data reach it, and else their middle.
        y0: the output at the start. By default the design serves the sources' starts.

        Any last inputs that the controller does not drive are measured disturbances, held at the sources' mean.
        """
        learned, (ny, nu, dt) = self.weights.learned, self.signature
        if "basis" not in learned or self.operator.kind != "plant" or not learned["basis"].size:
            raise ValueError(
                "Designing an excitation needs a prior that Context learned with a plant operator, such as the "
                "default one, from sources that differ."
            )
        low, high = learned["y_range"]
        if setpoint is None:
            setpoint = np.where(low * high <= 0, 0.0, (low + high) / 2)
        # A prior does not record which inputs are measured disturbances: they are those that the controller leaves.
        driven = min(nu, controller.inputs(ny)) if is_builtin(controller) else nu
        known, signature = Knowledge.of_family(self.weights), Signature(ny, driven, dt)
        return design_excitation(known, signature, controller, steps, limit, y_limits, setpoint, y0, seed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prior to one safetensors file, which `metaici.load` reads.

        A failed write leaves any old file whole.
        """
        save_prior(self.weights, self.signature, self.learner, path)

    def __repr__(self) -> str:
        ny, nu, dt = self.signature
        return f"Prior({self.operator}, {self.learner}, ny={ny}, nu={nu}, dt={dt:g})"
