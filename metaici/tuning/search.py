"""Better gains for a user's own controller, found on the learned model, and safe for the plants that it leaves open."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar

import numpy as np
import scipy.optimize
from numpy.typing import ArrayLike

from closedloop_envs.checks import choice, count, positive
from closedloop_envs.controllers import PID, BuiltinController, Cascade, Gain
from metaici._util.errors import FitWarning
from metaici.control.checks import per_channel, require_model
from metaici.control.measured import narrowed
from metaici.data.episode import check_controller
from metaici.models.model import Model
from metaici.models.simulation import recheck_code
from metaici.tuning.robustness import Uncertainty
from metaici.tuning.scenarios import Scenarios

Tunable = TypeVar("Tunable", PID, Gain, Cascade)
Focus = Literal["load", "setpoint", "both"]

# The weight of the load's error, against that of the setpoint's.
FOCUS = {"load": 0.9, "both": 0.5, "setpoint": 0.05}
# A gain may grow or shrink by this factor.
REACH = 1000.0
# Random gains are tried first, and the best few are refined, each for so many trials for each gain.
DRAWS, REFINED, TRIALS = 24, 2, 12
# Sensor noise that moves u by this share of its range in the data costs as much as e times the error.
JITTER = 0.08
# The cost of gains under which a simulation runs away.
DIVERGED = 50.0


class UnsafeError(ValueError):
    """No gains were found that keep the margin."""


def tune(
    model: Model,
    controller: Tunable | None = None,
    *,
    max_sensitivity: float = 1.6,
    setpoint: ArrayLike | None = None,
    tracked: Sequence[int] | None = None,
    load: float = 0.1,
    effort: float = 0.001,
    steps: int | None = None,
    seed: int = 0,
    focus: Focus | None = None,
) -> Tunable:
    """A copy of a `PID`, `Gain` or `Cascade` (by default the model's own) with the gains that minimise

        w log(E after a step of load) + (1 - w) log(E after a change of setpoint) + a price on the noise in u,
        E = the mean of sqrt(|(y - setpoint) / y_half|^2 + effort |(u - its last value) / u_half|^2),

    in simulations with its limits and anti-windup. `y_half` and `u_half` are half the ranges of the data. Only gains
    change. Each keeps its shape and sign, and one that is zero stays zero.

    max_sensitivity: the robustness margin Ms. At the lowest, middle and highest setpoint the linearised loop is
        stable with |(I + K G)^-1| <= Ms, for the model and for 95% of its posterior. It keeps 2 Ms for the rest, and
        against any error at frequencies that the data hardly excited.
    setpoint: the setpoints to follow, one row per step, from rest at the first. The default is a step of each
        tracked output, up and down, from the middle of the data by a quarter of their range.
    tracked: the outputs that have a setpoint; by default the first nu.
    load: the size of a step disturbance at each input, as a share of the input's range; at most half way to a limit.
    steps: the length of the default steps and of the loads; by default it suits the data and the plant.
    focus: "load", "both" or "setpoint", for w = 0.9, 0.5 or 0.05. The default is "load", or "both" with a `setpoint`.

    Measured disturbances are held at their mean. Where weak data hold the gains back, a `FitWarning` names the
    experiment that would allow more. Raises ValueError if no gains that were tried meet the margin.
    """
    require_model(model, "tune")
    recheck_code(model)
    start = narrowed(model.controller if controller is None else controller, model)
    tuner = Tuner.of(model, start, setpoint, tracked, load, steps, seed)
    tuned = tuner.best(start, max_sensitivity, focus or ("load" if setpoint is None else "both"), effort)
    if advice := tuner.advice(tuned, max_sensitivity):
        warnings.warn(advice, FitWarning, stacklevel=2)
    return tuned


def gains_of(controller: BuiltinController) -> dict[str, np.ndarray]:
    """The settings that tuning changes, by the names that `replace` takes."""
    settings = controller.flat_settings().items()
    return {name: np.array(value) for name, value in settings if name.rpartition(".")[2] in ("kp", "ki", "kd", "k")}


@dataclass(frozen=True, eq=False)
class Tuner:
    """What controllers of one model are scored on."""

    scenarios: Scenarios
    uncertainty: Uncertainty
    seed: int

    @classmethod
    def of(
        cls,
        model: Model,
        start: Any,
        setpoint: ArrayLike | None = None,
        tracked: Sequence[int] | None = None,
        load: float = 0.1,
        steps: int | None = None,
        seed: int = 0,
    ) -> "Tuner":
        """For controllers like `start`. The rest is as in `tune`."""
        if not isinstance(start, PID | Gain | Cascade):
            raise ValueError(f"tune needs a PID or a Gain, or a Cascade of them; got {start!r}.")
        check_controller(start, model.ny, model.nu - model.disturbances, model.dt)
        if tracked is None and isinstance(start, Cascade):
            tracked = [int(start.inner_output % model.ny == 0)]
        scenarios, seed = (
            Scenarios.of(model, start.bounds(model.ny), setpoint, tracked, load, steps),
            count("seed", seed, least=0),
        )
        return cls(scenarios, Uncertainty.of(model, scenarios.points, start, seed), seed)

    def cost(self, controller: BuiltinController, focus: Focus, effort: ArrayLike = 0.001) -> float:
        """That of `tune`, without the price on noise."""
        scenarios, u_half = self.scenarios, self.uncertainty.u_scale / 2
        y_half, found = np.ptp(scenarios.model.profile.y_range, axis=0) / 2, scenarios.run(controller)
        with np.errstate(all="ignore"):
            errors = np.sum(((found.y[:, 1:] - scenarios.setpoint) / y_half)[..., scenarios.tracked] ** 2, axis=-1)
            errors += ((found.u - found.u[:, -1:]) / u_half) ** 2 @ per_channel(
                "effort", effort, len(u_half), zero=True
            )
            # The floor is for a run with nothing to do, as under a load of 0.
            parts = np.log([np.sqrt(part).mean() + 1e-7 for part in np.split(errors, [scenarios.changes])])
            cost = parts @ [1 - FOCUS[focus], FOCUS[focus]]
        return float(cost) if cost < DIVERGED else DIVERGED

    def best(self, start: Tunable, max_sensitivity: float, focus: Focus, effort: ArrayLike = 0.001) -> Tunable:
        """`start` with the gains of least cost that keep the margin."""
        if not positive("max_sensitivity", max_sensitivity) > 1:
            raise ValueError(f"max_sensitivity must be above 1, and is usually 1.2 to 2; got {max_sensitivity}.")
        choice("focus", focus, *FOCUS)
        gains, uncertainty = gains_of(start), self.uncertainty
        if not (size := sum(int(np.count_nonzero(gain)) for gain in gains.values())):
            raise ValueError(
                "Every gain is zero, and zero gains stay zero. Start from a rough guess of the right sign."
            )
        margins: dict[tuple[float, ...], tuple[np.ndarray, float]] = {}

        def candidate(logs: tuple[float, ...]) -> Tunable:
            factors = iter(np.exp(logs))
            scaled = {name: [k and k * next(factors) for k in gain.flat] for name, gain in gains.items()}
            return start.replace(**{name: np.reshape(scaled[name], gain.shape) for name, gain in gains.items()})

        def slack(logs: tuple[float, ...]) -> np.ndarray:
            if logs not in margins:
                loops = uncertainty.loops(candidate(logs))
                noise = loops[0].noise(self.scenarios.model.profile.sensor_variance) / (JITTER * uncertainty.u_scale)
                margins[logs] = np.array(uncertainty.margin(loops)) - 1 / max_sensitivity, min(noise @ noise, DIVERGED)
            return margins[logs][0]

        @cache
        def cost(logs: tuple[float, ...]) -> float:
            slack(logs)
            return self.cost(candidate(logs), focus, effort) + margins[logs][1]

        def rank(logs: tuple[float, ...]) -> tuple[float, float]:
            return (0.0, cost(logs)) if slack(logs).min() >= 0 else (-slack(logs).min(), 0.0)

        # A loop that is slowed keeps its shape if the integral gain falls as the square of the others.
        powers: np.ndarray = np.concatenate(
            [np.full(np.count_nonzero(k), 1 + name.endswith("ki")) for name, k in gains.items()]
        )
        rng, limit, own = np.random.default_rng(self.seed), np.log(REACH), (0.0,) * size
        draws: np.ndarray = rng.uniform(-3, 3, (DRAWS, 1)) + rng.uniform(-1.5, 1.5, (DRAWS, size))
        tried = [own, *map(tuple, np.vstack([draws, np.outer(np.linspace(-3, 1.5, 10), powers)]))]
        # The search aims just inside the margin, because it nears a constraint from both sides.
        inside = {"type": "ineq", "fun": lambda logs: slack(tuple(logs)) - 0.004 / max_sensitivity}

        def refine(first: tuple[float, ...]) -> None:
            most = len(margins) + TRIALS * (size + 1)

            def stop(_: np.ndarray) -> None:  # At a kink of the margin, the search may dither for long.
                if len(margins) > most:
                    raise StopIteration

            with suppress(StopIteration):
                scipy.optimize.minimize(
                    lambda logs: cost(tuple(logs)),
                    first,
                    method="SLSQP",
                    bounds=[(-limit, limit)] * size,
                    constraints=inside,
                    callback=stop,
                    options={"ftol": 1e-3, "eps": 2e-3},
                )

        for first in sorted(tried, key=rank)[: REFINED + (size > 3)]:
            refine(first)
        best = min(margins, key=rank)
        if rank(best)[0] > 0 or cost(best) >= DIVERGED:
            nominal, *_ = reached = slack(best) + 1 / max_sensitivity
            found = f"the most robust had {1 / reached.min():.3g}" if reached.min() > 0 else "none was even stable"
            remedy = "Raise it, check the gains' signs, or start from a controller with more terms."
            if nominal > 0 and reached.min() < 0.8 * nominal:
                found, remedy = f"{found} for all the plants that the data allow", self._experiment(candidate(best))
            raise UnsafeError(f"No gains were found with max_sensitivity <= {max_sensitivity}; {found}. {remedy}")
        return candidate(best)

    def advice(self, controller: BuiltinController, max_sensitivity: float) -> str:
        """What would allow a larger move, if the data and not the model have set these gains; or else nothing."""
        margin = self.uncertainty.margin(self.uncertainty.loops(controller))
        if not min(margin) < 1 / (1 + 0.6 * (max_sensitivity - 1)) < margin.model:
            return ""
        cause = "could hide a resonance or a lag" if margin.hidden < margin.posterior else "leave the model uncertain"
        return (
            f"The gains are held back, to Ms {1 / margin.model:.2f} on the model, as the data {cause}. "
            f"{self._experiment(controller)}"
        )

    def _experiment(self, controller: BuiltinController) -> str:
        half = np.pi / self.uncertainty.weakest(self.uncertainty.loops(controller)) * self.scenarios.model.dt
        return (
            f"To allow more, record abrupt steps of the setpoint, up and down about every {float(f'{half:.2g}'):g} s "
            "and as large as the process permits, and fit again."
        )
