"""A model as a torch module."""

import torch

from closedloop_envs.controllers import has_feedback
from closedloop_envs.system import System
from metaici.models.base import LearnedPlant
from metaici.operators.contract import tensors
from metaici.systems.loops import open_loop


class PlantModule(torch.nn.Module):
    """A torch module for one step of a model, (x, u) -> (next x, next y), differentiable in x, u and `params`.

    x is (..., n), as in `model.plant`, and u is (..., nu). All are float64 and in the data's units. The module has its
    own copy of the weights, so training it leaves the model as it was.
    """

    def __init__(self, model: LearnedPlant) -> None:
        super().__init__()
        self.operator, self.setpoint = model.operator, model.profile.setpoint
        self.controller = model.controller if model.operator.kind == "loop" else None
        if self.controller is not None and not has_feedback(self.controller):
            raise ValueError(
                "A loop operator's plant holds its controller, so that needs a method "
                f"feedback(xc, y, setpoint) to be exported; {type(self.controller).__name__} has none."
            )
        self.params = torch.nn.ParameterDict(tensors(model.weights.params))
        for name, constant in tensors(model.weights.constants).items():
            self.register_buffer(f"constant_{name}", constant)

    def plant(self) -> System:
        """Return the model as a `System` on tensors at the present weights. Reuse it to make a rollout faster."""
        constants = {name.removeprefix("constant_"): constant for name, constant in self.named_buffers()}
        system = self.operator.build(dict(self.params), constants)
        return system if self.controller is None else open_loop(system, self.controller, self.setpoint)

    def init(self, y0: torch.Tensor) -> torch.Tensor:
        """Return the (..., n) state at rest with the (..., ny) output y0."""
        return self.plant().init(y0)

    def forward(self, x: torch.Tensor, u: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the next state and its output, from the (..., n) state x under the (..., nu) input u."""
        plant = self.plant()
        x = plant.step(x, u)
        return x, plant.output(x)
