"""A learned plant."""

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
from metaici.operators.suitability import cleaned, prepare, require_measured_state
from metaici.systems.certificate import Certificate, Claim
from metaici.systems.stability import Loop

if TYPE_CHECKING:
    import control
    import pandas as pd

    from metaici.models.module import PlantModule


@dataclass(frozen=True, eq=False, repr=False)
class Model(LearnedPlant):
    """The open-loop dynamics of one plant, in the units of its data. Made by `fit`, `Prior.adapt` or `load`.

    controller: that of the last episode, and the default for `simulate_loop` and `certificate`.
    notes: what was assumed, and any reason for doubt.
    names: of the channels, where the episodes had them.
    disturbances: how many of the last inputs are measured disturbances, which no controller moves.
    """

    def simulate(
        self, u: ArrayLike, *, y0: ArrayLike | None = None, history: History = None, device: str = "cpu"
    ) -> np.ndarray:
        """The plant without its controller: (T, nu) inputs give (T + 1, ny) outputs.

        y0: the first output. Hidden states start at rest with it, and any unmeasured load is at its mean in the
            data. The default is the data's mean.
        history: in place of y0, an episode whose last y is row 0 of the result, as the estimator sees it. Any
            load then starts as that episode leaves it.
        device: a torch device, such as "cuda", for a large batch. The result is NumPy all the same.
        A leading batch axis on u or y0, or a list of histories, gives a batch. Nothing is clamped.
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
        """The plant under its own or another controller; the result has `.y` and `.u`.

        r and setpoint are signals or constants; with constants alone, give `steps`. r defaults to 0, or to the
        data's constant bias, and the setpoint to the history's last or the data's median. An integrator starts at
        the input that holds y0, or takes over from the history without a bump. Starts and batches are as in `simulate`.
        """
        return simulation.simulate_loop(self, r, setpoint, steps, controller, y0, history, require_device(device))

    def evaluate(self, episodes: Episode | Iterable[Episode], *, warmup: int | None = None) -> Evaluation:
        """Score free runs, in closed and in open loop, against recorded episodes.

        The state is estimated from the first `warmup` samples, which are not scored. 0 starts at rest with
        the first y. The default suits the plant's speed, and is at most 100 samples or a fifth of an episode.
        """
        records = as_episodes(episodes)
        self.signature.require(records[0], "episodes[0]", "the model")
        skipped = None if warmup is None else count("warmup", warmup, least=0)
        return evaluate(self, cleaned(self.operator, records)[0], skipped)

    def certificate(self, *, controller: Controller | None = None, setpoint: ArrayLike | None = None) -> Certificate:
        """What stability is proved for this model, under its own or another controller, and what is not."""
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
        """The discrete-time poles of the plant at rest with output y (the data's mean by default).

        A pole outside the unit circle is unstable, and log(pole) / dt is its rate.
        """
        plant = linear_plant(self, y)
        return np.append(np.linalg.eigvals(plant.a), np.zeros(plant.dead_times.max(initial=0) * self.nu))

    def band(
        self, u: ArrayLike, *, y0: ArrayLike | None = None, history: History = None, level: float = 0.9, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """(low, high), shaped like `simulate`: at each step the noise-free output lies between with chance `level`."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.9; got {level!r}.")
        runs = np.array([model.simulate(u, y0=y0, history=history) for model in self.sample(DRAWS, seed=seed)])
        if has_noise_variances(self.weights):
            forecast, noise = self.simulate(u, y0=y0, history=history), Noise.from_arrays(self.weights.learned)
            spread = forecast_spread(self.estimator, noise, forecast, u, history)
            runs = runs + spread * np.random.default_rng(seed).permuted(normal_scores(runs.shape), axis=0)
        return band(list(runs), level)

    def update(self, episodes: Episode | Iterable[Episode], *, forgetting: float = 1.0) -> "Model":
        """A new model with these data folded in. The cost depends on them alone, and not on earlier data.

        forgetting: in (0, 1], the weight that all earlier data keep. Below 1, the model follows a drifting plant.
        It follows a sudden change in any case, and notes it. An episode that begins where the last one ended carries
        on from there, so a record may come in batches of any length. A `Network` and a loop operator do neither.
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
        """The excitation r, with |r| <= limit, that teaches most about what this model's data left open.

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

    def linearize(self, y: ArrayLike | None = None, u: ArrayLike | None = None) -> "control.StateSpace":
        """The discrete python-control system of small deviations about an operating point.

        Give the output y at rest, the input u, or both. The default is the data's mean y.
        """
        from metaici.models.export import linearize

        return linearize(self, y, u)

    def process_model(self, y: ArrayLike | None = None, *, output: int = 0, input: int = 0) -> ProcessModel:
        """The nearest gain, one or two lags, zero and dead time from one input to one output, with 90% intervals.

        y is the operating point, and the data's mean by default. The form is the simplest whose frequency response
        is within 5% of the model's, from the slowest motion that the data could show up to 180 degrees of lag.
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
        """Return what the fit of a `Process` made of its log: the rows that it used or left out, and the disturbances.

        Each has a `kind`, its rows as `episode`, `start` and `stop`, and prints as a sentence.
        """
        return from_array(self.weights.learned.get("findings", np.zeros((0, 6))), channel_names(self)[0], self.dt)

    def parameters(self) -> "pd.DataFrame":
        """Return the named parameters of `Equations` or of your own operator, with a row for each.

        The columns are `value`, and `low` and `high`, which bound the 90% interval. Parameters that the data cannot
        tell apart are named in `notes`.
        """
        return parameter_table(self)

    def to_control(self) -> "control.NonlinearIOSystem":
        """The whole model as a discrete python-control system."""
        from metaici.models.export import to_control

        return to_control(self)

    def to_torch(self) -> "PlantModule":
        """One step of the model, (x, u) -> (next x, next y), as a differentiable `torch.nn.Module`."""
        from metaici.models.module import PlantModule

        return PlantModule(self)

    def export_c(self, path: str | os.PathLike[str]) -> None:
        """Write the model's first state, step and output as one C99 file, which needs <math.h> alone."""
        export_c(self, path)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write one step of the model, (x, u) -> (next x, next y), as an ONNX file."""
        from metaici.models.onnx import export_onnx

        export_onnx(self, path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically. `metaici.load` reads it."""
        save_model(self, path)

    def __repr__(self) -> str:
        head = f"Model({self.operator}, ny={self.ny}, nu={self.nu}, dt={self.dt:g}, controller={self.controller})"
        return "\n".join([head, *self.notes])
