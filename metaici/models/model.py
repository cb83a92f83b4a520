"""The `Model` that `fit` and `adapt` return, with the methods that simulate, score, analyse and export it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import count
from closedloop_envs.system import Controller
from metaici._util.devices import require_device
from metaici.data.arrays import held
from metaici.data.checks import as_episodes, require_disturbances
from metaici.data.episode import Episode, same_controller
from metaici.learners.bayes.forecasts import forecast_spread, normal_scores
from metaici.learners.bayes.noise import Noise, has_noise_variances
from metaici.learners.context.design import PLANTS, Knowledge, design_excitation, each
from metaici.learners.process.findings import LogFinding, from_array
from metaici.models import simulation
from metaici.models.base import LearnedPlant
from metaici.models.c_source import export_c
from metaici.models.description import channel_names, equations
from metaici.models.evaluation import DRAWS, Evaluation, band, evaluate
from metaici.models.linearization import linear_plant
from metaici.models.parameters import parameter_table
from metaici.models.process import ProcessModel, process_model
from metaici.models.saving import save_model
from metaici.models.simulation import History, LoopResponse
from metaici.models.transfer_functions import valves
from metaici.models.updating import updated
from metaici.operators.network import Network
from metaici.operators.process.actuator import Valve
from metaici.operators.process.operator import Process
from metaici.operators.suitability import cleaned, prepare, require_measured_state
from metaici.systems.certificate import Certificate, Claim
from metaici.systems.stability import Loop

if TYPE_CHECKING:
    import control
    import pandas as pd

    from metaici.models.module import PlantModule


@dataclass(frozen=True, eq=False, repr=False)
class Model(LearnedPlant):
    """The learned open-loop dynamics of one plant, in the units of its data. `fit`, `Prior.adapt` and `load` make one.

        y = model.simulate(u, y0=20.0)
        print(model.evaluate(test_episodes))

    A model is immutable. Its attributes include:

    controller: the controller of its last episode, which is the default for `simulate_loop` and `certificate`.
    notes: sentences on what was assumed, and on any reason to doubt the model.
    names: the names of the channels, where the episodes had them.
    disturbances: how many of the last inputs are measured disturbances, which no controller moves.
    """

    def simulate(
        self, u: ArrayLike, *, y0: ArrayLike | None = None, history: History = None, device: str = "cpu"
    ) -> np.ndarray:
        """Simulate the plant without its controller, and return the (T + 1, ny) outputs.

        u: the (T, nu) inputs, each held for one sample. Any measured disturbances are its last channels.
        y0: the (ny,) first output; by default the data's mean. Hidden states start at rest, and any unmeasured load is
            at its mean in the data.
        history: in place of y0, an episode that leads up to the run. The state and the load are estimated from it, and
            row 0 of the result is the estimate of its last y.
        device: a torch device, such as "cuda", for a large batch. The result is a NumPy array all the same.

        A leading batch axis on u or y0, or a list of histories, gives a batch of runs. An unstable run is not clamped.
        """
        return simulation.simulate(self, u, y0, history, require_device(device))

    def simulate_loop(
        self,
        *,
        r: ArrayLike | None = None,
        setpoint: ArrayLike | None = None,
        steps: int | None = None,
        controller: Controller | None = None,
        y0: ArrayLike | None = None,
        history: History = None,
        device: str = "cpu",
    ) -> LoopResponse:
        """Simulate the plant under a controller, and return the (T + 1, ny) outputs `.y` and the (T, nu) inputs `.u`.

            y, u = model.simulate_loop(setpoint=60.0, steps=300, controller=metaici.PID(2.0, 0.1, dt=model.dt))

        r: the (T, nu) excitation, or a constant. The default is 0, or the data's r if that was a constant bias.
        setpoint: the (T, ny) setpoint, or a constant. The default is the history's last one, or the data's median.
        steps: the length T, which is needed if r and the setpoint are both constants.
        controller: the default is that of the data.
        y0, history, device: as in `simulate`. An integrator starts at the input that holds y0, or takes over from the
            history without a bump.
        """
        return simulation.simulate_loop(self, r, setpoint, steps, controller, y0, history, require_device(device))

    def evaluate(self, episodes: Episode | Iterable[Episode], *, warmup: int | None = None) -> Evaluation:
        """Simulate recorded episodes in closed and in open loop, and return an `Evaluation` with the
        FIT of each channel.

        warmup: the number of first samples from which the state is estimated, and which are not scored. 0 starts at
            rest with the first y. The default suits the plant's speed, and is at most a fifth of an episode.
        """
        records = as_episodes(episodes)
        self.signature.require(records[0], "episodes[0]", "the model")
        skipped = None if warmup is None else count("warmup", warmup, least=0)
        return evaluate(self, cleaned(self.operator, records)[0], skipped)

    def certificate(self, *, controller: Controller | None = None, setpoint: ArrayLike | None = None) -> Certificate:
        """Return a `Certificate` of what is and is not proved about this model's stability.

        controller, setpoint: the closed loop to check. The defaults are those of the data.
        """
        claims = self.operator.certificate(self.weights.params, self.weights.constants)
        controller = simulation.controller_of(self, controller)
        if controller is None:
            return Certificate((*claims, Claim("local", "not proved", "There is no controller, so no loop.")))
        level = self.profile.setpoint[None] if setpoint is None else held("setpoint", setpoint, 1, self.ny)
        if level.shape != (1, self.ny):
            raise ValueError(f"setpoint must be a number, or one for each of {self.ny} outputs; got {setpoint!r}.")
        loop = Loop(self.plant, controller, level[0], self.profile)
        return Certificate((loop.local_claim(), *claims, loop.settling_claim()))

    def poles(self, y: ArrayLike | None = None) -> np.ndarray:
        """Return the discrete-time poles of the plant at rest with the (ny,) output y, by default the data's mean.

        A pole outside the unit circle is unstable, and log(pole) / dt is its rate.
        """
        plant = linear_plant(self, y)
        return np.append(np.linalg.eigvals(plant.a), np.zeros(plant.dead_times.max(initial=0) * self.nu))

    def band(
        self, u: ArrayLike, *, y0: ArrayLike | None = None, history: History = None, level: float = 0.9, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return arrays (low, high) between which the noise-free output lies with probability `level` at each step.

        They have the shape of the result of `simulate`, whose arguments u, y0 and history they take.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.9; got {level!r}.")
        runs = np.array([model.simulate(u, y0=y0, history=history) for model in self.sample(DRAWS, seed=seed)])
        noise = Noise.from_arrays(self.weights.learned) if has_noise_variances(self.weights) else None
        if noise or isinstance(self.operator, Process):
            spread = forecast_spread(self.estimator, noise, self.simulate(u, y0=y0, history=history), u, history)
            runs = runs + spread * np.random.default_rng(seed).permuted(normal_scores(runs.shape), axis=0)
        return band(list(runs), level)

    def update(self, episodes: Episode | Iterable[Episode], *, forgetting: float = 1.0) -> Model:
        """Return a new model that also accounts for these episodes. The cost does not grow with the earlier data.

        forgetting: the weight, in (0, 1], that all earlier data keep. Below 1, the model follows a drifting plant.

        A sudden change of the plant is followed in any case, and noted. An episode that begins where the last one ended
        continues it, so a record may come in batches of any length. Neither holds for a `Network` or a loop operator.
        """
        self.sample(1)  # Refuses a model that has no posterior.
        if not 0 < forgetting <= 1:
            raise ValueError(f"forgetting must lie in (0, 1]; got {forgetting!r}.")
        task = as_episodes(episodes)
        self.signature.require(task[0], "episodes[0]", "the model")
        task, notes = prepare(self.operator, task)
        require_disturbances(task[0], self.disturbances, "episodes[0]", "the model")
        if self.operator.kind == "loop" and not (
            same_controller(task[0].controller, self.controller)
            and np.array_equal(task[0].setpoint[0], self.profile.setpoint)
        ):
            raise ValueError(
                f"This model holds its controller inside, so it needs data under {self.controller}, at the "
                f"setpoint {self.profile.setpoint}."
            )
        if len(task) > 1:  # One step alone is no scattered transition, but the next of a record.
            require_measured_state(self.weights, [task])
        return updated(self, task, notes, forgetting)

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
        """Return the (steps, nu) excitation r, with |r| <= limit, that would reduce this model's uncertainty most.

        It has a column for each input that `controller` drives, and adds to any bias. Measured disturbances are held
        at their mean. The rest is as in `Prior.design_excitation`, with plants drawn from the posterior; the setpoint
        is by default the middle of the data, and the loop starts at rest there.
        """
        if self.operator.kind != "plant" or isinstance(self.operator, Network):
            raise ValueError("Designing an excitation needs a plant operator that Context fitted, such as StateSpace.")
        level = each("setpoint", self.profile.y_range.mean(axis=0) if setpoint is None else setpoint, self.ny)
        known = Knowledge.of_plant([draw.weights for draw in self.sample(PLANTS, seed=seed)], self.profile, level)
        signature = self.signature._replace(nu=self.nu - self.disturbances)
        return design_excitation(known, signature, controller, steps, limit, y_limits, level, y0, seed)

    def linearize(self, y: ArrayLike | None = None, u: ArrayLike | None = None) -> control.StateSpace:
        """Return the linearised model at an operating point, as a discrete python-control `StateSpace`
        of deviations.

        Give the output y at rest, the input u, or both. The default is the data's mean y.
        """
        from metaici.models.export import linearize

        return linearize(self, y, u)

    def process_model(self, y: ArrayLike | None = None, *, output: int = 0, input: int = 0) -> ProcessModel:
        """Describe the path from one input to one output by a gain, lags, a zero and a dead time, with 90% intervals.

        y: the (ny,) operating point; by default the data's mean.
        output, input: the indices of the two channels.

        The result is a `ProcessModel`, with times in seconds. Its form is the simplest whose frequency response is
        within 5% of the model's, from the slowest motion that the data could show up to 180 degrees of lag.
        """
        return process_model(self, y, output, input)

    def equations(self) -> str:
        """Return the model as text, in the names and units of the data. A prime marks a derivative in time.

        The terms of a `Sparse` model are all written out. Far outside the data, its products stop following their
        variables, which the text does not show. A black box has its linear part written out, if it has one.
        """
        return equations(self)

    def valves(self) -> dict[int, Valve]:
        """Return the valve of each input that sticks or has play, by the input's index. Only a `Process` finds any.

        A valve has a `kind`, "stiction" or "backlash", and a `band` and a `slip` in the units of its input. It acts in
        every simulation, env and export. `linearize` and `process_model` describe the plant behind it.
        """
        return valves(self.weights)

    def findings(self) -> list[LogFinding]:
        """Return what the fit of a `Process` found in its log: the rows that it used or left out, and
        the disturbances.

        Each has a `kind`, its rows as `episode`, `start` and `stop`, and prints as a sentence.
        """
        return from_array(self.weights.learned.get("findings", np.zeros((0, 6))), channel_names(self)[0], self.dt)

    def parameters(self) -> pd.DataFrame:
        """Return the named parameters of `Equations` or of your own operator, with a row for each.

        The columns are `value`, and `low` and `high`, which bound the 90% interval. Parameters that the data cannot
        tell apart are named in `notes`.
        """
        return parameter_table(self)

    def to_control(self) -> control.NonlinearIOSystem:
        """Return the whole nonlinear model as a discrete python-control system."""
        from metaici.models.export import to_control

        return to_control(self)

    def to_torch(self) -> PlantModule:
        """Return one step of the model, (x, u) -> (next x, next y), as a differentiable `torch.nn.Module`."""
        from metaici.models.module import PlantModule

        return PlantModule(self)

    def export_c(self, path: str | os.PathLike[str]) -> None:
        """Write the model's initial state, step and output functions as one C99 file, which needs only <math.h>."""
        export_c(self, path)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write one step of the model, (x, u) -> (next x, next y), as an ONNX file."""
        from metaici.models.onnx import export_onnx

        export_onnx(self, path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one safetensors file, which `metaici.load` reads.

        A failed write leaves any old file whole.
        """
        save_model(self, path)

    def __repr__(self) -> str:
        head = f"Model({self.operator}, ny={self.ny}, nu={self.nu}, dt={self.dt:g}, controller={self.controller})"
        return "\n".join([head, *self.notes])
