"""The search for the gains of least cost that keep a robustness margin."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from closedloop_envs.checks import count
from closedloop_envs.controllers import PID, BuiltinController, Cascade, Gain, ScheduledPID
from metaici.control.checks import per_channel
from metaici.data.episode import check_controller
from metaici.models.model import Model
from metaici.tuning.request import LOAD_WEIGHTS, Focus, Request
from metaici.tuning.robustness import Margin, Uncertainty
from metaici.tuning.scenarios import Scenarios

# A gain may grow or shrink by this factor.
REACH = 1000.0
# Random gains are tried first, and the best few are refined, each for so many trials for each gain.
DRAWS, REFINED, TRIALS = 24, 2, 12
# Sensor noise that moves u by this share of its range in the data costs as much as e times the error.
JITTER = 0.08
# The cost of gains under which a simulation runs away.
DIVERGED = 50.0


def gains_of(controller: BuiltinController) -> dict[str, np.ndarray]:
    """Return the settings that the search changes, by the names that `replace` takes."""
    settings = controller.flat_settings().items()
    return {name: np.array(value) for name, value in settings if name.rpartition(".")[2] in ("kp", "ki", "kd", "k")}


class Found(NamedTuple):
    """The result of a search. If it is not `safe`, the controller is the most robust one that was tried."""

    controller: Any
    safe: bool
    cost: float
    margin: Margin


@dataclass(frozen=True, eq=False)
class Tuner:
    """The simulations on which controllers of one model are scored, and the plants that they must hold."""

    scenarios: Scenarios
    uncertainty: Uncertainty
    request: Request

    @classmethod
    def of(cls, model: Model, start: Any, request: Request = Request()) -> "Tuner":  # noqa: B008
        """Return the tuner for controllers of the same kind and limits as `start`."""
        if not isinstance(start, PID | Gain | Cascade | ScheduledPID):
            raise ValueError(f"tune needs a PID or a Gain, a Cascade of them, or a ScheduledPID; got {start!r}.")
        check_controller(start, model.ny, model.nu - model.disturbances, model.dt)
        # A cascade's inner loop takes most of the load, which leaves the outer loop free to follow its setpoint too.
        usual: Focus = "load" if request.setpoint is None and not isinstance(start, Cascade) else "both"
        scenarios, request = Scenarios.of(model, start, request), request._replace(focus=request.focus or usual)
        return cls(scenarios, Uncertainty.of(model, scenarios.points, start, count("seed", request.seed, 0)), request)

    def asking(self, **changes: Any) -> "Tuner":
        """Return the same tuner with some fields of its request changed."""
        return replace(self, request=self.request._replace(**changes))

    def margin(self, controller: BuiltinController) -> Margin:
        """Return the controller's margins at the worst operating point."""
        return self.uncertainty.margin(self.uncertainty.loops(controller))

    def cost(self, controller: BuiltinController) -> float:
        """Return the cost that the docstring of `tune` states."""
        scenarios, u_scale = self.scenarios, self.uncertainty.u_scale
        profile, found, weight = (
            scenarios.model.profile,
            scenarios.run(controller),
            LOAD_WEIGHTS[self.request.focus or "load"],
        )
        y_half, effort = (
            np.ptp(profile.y_range, axis=0) / 2,
            per_channel("effort", self.request.effort, len(u_scale), zero=True),
        )
        noise = self.uncertainty.nominal_loop(controller).noise(profile.sensor_variance) / (JITTER * u_scale)
        with np.errstate(all="ignore"):
            errors = np.sum(((found.y[:, 1:] - scenarios.setpoint) / y_half)[..., scenarios.tracked] ** 2, axis=-1)
            errors += ((found.u - found.u[:, -1:]) / (u_scale / 2)) ** 2 @ effort
            # The floor is for a run with nothing to do, as under a load of 0.
            parts = np.log([np.sqrt(part).mean() + 1e-7 for part in np.split(errors, [scenarios.changes])])
            cost = parts @ [1 - weight, weight]
        return float(cost + min(noise @ noise, DIVERGED / 2)) if cost < DIVERGED else DIVERGED

    def search(
        self, start: Any, loop: str = "", *, near: bool = False, also: Sequence[Any] = (), enough: Margin | None = None
    ) -> Found:
        """Return `start` with the gains of least cost that keep the margin.

        The unknowns are the logarithms of the factors on its nonzero gains, so signs and zeros stay.

        loop: only the gains whose names start with this text change, such as "outer.".
        near: `start` is a good guess, so no random gains are tried.
        also: further guesses. Each counts only if it has the same signs and zeros as `start`.
        enough: margins that will do where they are below the requested one.
        """
        gains = {name: gain for name, gain in gains_of(start).items() if name.startswith(loop)}
        values = np.concatenate([gain.ravel() for gain in gains.values()])
        if not (size := np.count_nonzero(values)):
            raise ValueError(
                "Every gain is zero, and zero gains stay zero. Start from a rough guess of the right sign."
            )
        asked = 1 / self.request.max_sensitivity
        least = np.minimum(asked, enough or np.full(3, asked))
        margins: dict[tuple[float, ...], np.ndarray] = {}

        @cache
        def candidate(logs: tuple[float, ...]) -> Any:
            factors = iter(np.exp(logs))
            scaled = {name: [k and k * next(factors) for k in gain.flat] for name, gain in gains.items()}
            return start.replace(**{name: np.reshape(scaled[name], gain.shape) for name, gain in gains.items()})

        def slack(logs: tuple[float, ...]) -> np.ndarray:
            """Return the constraints, each of which is met if it is at least 0."""
            if logs not in margins:
                series = [_series_slack(candidate(logs))] if self.request.form == "series" else []
                margins[logs] = np.append(np.array(self.margin(candidate(logs))) - least, series)
            return margins[logs]

        @cache
        def cost(logs: tuple[float, ...]) -> float:
            slack(logs)
            return self.cost(candidate(logs))

        def rank(logs: tuple[float, ...]) -> tuple[float, float]:
            return (0.0, cost(logs)) if slack(logs).min() >= 0 else (-slack(logs).min(), 0.0)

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
                    bounds=[(-np.log(REACH), np.log(REACH))] * size,
                    # The search aims just inside the margin, because it nears a constraint from both sides.
                    constraints={"type": "ineq", "fun": lambda logs: slack(tuple(logs)) - 0.004 * asked},
                    callback=stop,
                    options={"ftol": 1e-3, "eps": 2e-3},
                )

        guesses = [np.zeros(size)] if near else list(_guesses(gains, self.request.seed))
        for other in (gains_of(each) for each in also if type(each) is type(start)):
            theirs = np.concatenate([np.ravel(other.get(name, ())) for name in gains])
            if np.array_equal(np.sign(theirs), np.sign(values)):
                guesses.append(np.log(theirs[values != 0] / values[values != 0]))
        for first in sorted(map(tuple, guesses), key=rank)[: 1 if near else REFINED + (size > 3)]:
            refine(first)
        best = min(margins, key=rank)
        safe = rank(best)[0] == 0 and cost(best) < DIVERGED
        return Found(candidate(best), safe, cost(best), Margin(*(slack(best)[:3] + least)))


def _guesses(gains: dict[str, np.ndarray], seed: int) -> np.ndarray:
    """Return (guesses, nonzero gains) logarithms of factors: none, random ones, and the same loop slowed or sped up."""
    # A loop that is slowed keeps its shape if the integral gain falls as the square of the others.
    powers = np.concatenate([np.full(np.count_nonzero(k), 1 + name.endswith("ki")) for name, k in gains.items()])
    rng = np.random.default_rng(seed)
    draws = rng.uniform(-3, 3, (DRAWS, 1)) + rng.uniform(-1.5, 1.5, (DRAWS, len(powers)))
    return np.vstack([0 * powers, draws, np.outer(np.linspace(-3, 1.5, 10), powers)])


def _series_slack(controller: BuiltinController) -> float:
    """Return a number that is at least 0 if every PID has Ti >= 4 Td, without which it has no series form."""
    gains, slacks = gains_of(controller), [1.0]
    for name in (name for name in gains if name.endswith("kp")):
        kp, ki, kd = np.broadcast_arrays(*(gains[name[:-2] + term] for term in ("kp", "ki", "kd")))
        slacks += list(np.log((kp**2 + 1e-300)[ki * kd != 0] / abs(4 * ki * kd)[ki * kd != 0]) / 4)
    return min(slacks)
