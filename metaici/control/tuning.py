"""Better gains for a user's own controller, found on the learned model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.optimize
from numpy.typing import ArrayLike

from closedloop_envs import PID, Gain
from closedloop_envs.checks import count, outputs, positive, setpoint_table
from metaici.control.checks import per_channel, require_model
from metaici.control.measured import driven, narrowed
from metaici.control.sensitivity import respond
from metaici.data.episode import check_controller
from metaici.models.model import Model
from metaici.models.operating import Point, operating_point, scale_of
from metaici.systems.equilibria import engaged, linear_part
from metaici.systems.loops import Drive, run

Tunable = TypeVar("Tunable", PID, Gain)

# A gain may grow or shrink by this factor.
REACH = 1000.0
# Random gains are tried first, and the best few of them and the user's own are refined.
DRAWS, REFINED = 48, 2
# The cost of gains under which a simulation runs away.
DIVERGED = 1e12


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
) -> Tunable:
    """A copy of a `PID` or `Gain` (by default the model's own) with the gains that minimise

        the mean of |(y - setpoint) / y_half|^2 + effort |(u - u at rest) / u_half|^2

    in simulations with its limits and anti-windup, plus what the sensor noise adds. `y_half` and `u_half` are half
    the ranges of the data. Only gains change. Each keeps its shape and sign, and one that is zero stays zero.

    max_sensitivity: the robustness margin Ms. At the lowest, middle and highest setpoint the linearised loop is
        stable, with |(I + K G)^-1| <= Ms at every frequency. So at each input the gain may grow by Ms / (Ms - 1),
        or the phase shift by 2 asin(1 / (2 Ms)): by default 2.67 times, or 36 degrees.
    setpoint: the setpoints to follow, one row per step, from rest at the first. The default is a step of each
        tracked output, up and down, from the middle of the data by a quarter of their range.
    tracked: the outputs that have a setpoint; by default the first nu.
    load: the size of a step disturbance at each input, as a share of the input's range.
    steps: the length of the default steps and of the loads; by default that of the data, from 200 to 2000.

    Measured disturbances are held at their mean. Raises ValueError if no gains that were tried meet the margin.
    """
    require_model(model, "tune")
    start = narrowed(model.controller if controller is None else controller, model)
    model = driven(model)
    if not isinstance(start, PID | Gain):
        raise ValueError(f"tune needs a PID or a Gain; got {start!r}.")
    check_controller(start, model.ny, model.nu, model.dt)
    if not positive("max_sensitivity", max_sensitivity) > 1:
        raise ValueError(f"max_sensitivity must be above 1, and is usually 1.2 to 2; got {max_sensitivity}.")
    trial = _Trial.of(model, setpoint, tracked, load, effort, steps)
    gains = {name: getattr(start, name) for name in (("kp", "ki", "kd") if isinstance(start, PID) else ("k",))}
    size: int = sum(int(np.count_nonzero(gain)) for gain in gains.values())
    if not size:
        raise ValueError("Every gain is zero, and zero gains stay zero. Start from a rough guess of the right sign.")
    seen: dict[tuple[float, ...], _Score] = {}

    def candidate(logs: Sequence[float]) -> PID | Gain:
        factors = iter(np.exp(logs))
        scaled = {name: [k and k * next(factors) for k in gain.flat] for name, gain in gains.items()}
        return start.replace(**{name: np.reshape(scaled[name], gain.shape) for name, gain in gains.items()})

    def score(logs: np.ndarray) -> _Score:
        if (key := tuple(logs)) not in seen:
            seen[key] = trial.score(candidate(key))
        return seen[key]

    def rank(key: tuple[float, ...]) -> tuple[float, float]:
        return max(1 / max_sensitivity - seen[key].margin, 0.0), seen[key].cost

    rng = np.random.default_rng(count("seed", seed, least=0))
    draws = rng.uniform(-3, 3, (DRAWS, 1)) + rng.uniform(-1.5, 1.5, (DRAWS, size))
    for draw in np.vstack([np.zeros(size), draws]):
        score(draw)
    # The search aims just inside the margin, because it nears a constraint from both sides.
    inside = {"type": "ineq", "fun": lambda logs: score(logs).margin - 1.002 / max_sensitivity}
    for first in dict.fromkeys([(0.0,) * size, *sorted(seen, key=rank)[:REFINED]]):
        scipy.optimize.minimize(
            lambda logs: np.log(score(logs).cost),
            first,
            method="SLSQP",
            bounds=[(-np.log(REACH), np.log(REACH))] * size,
            constraints=inside,
            options={"maxiter": 40, "ftol": 1e-4, "eps": 1e-4},
        )
    best = min(seen, key=rank)
    if rank(best)[0] > 0 or seen[best].cost >= DIVERGED:
        margin = seen[best].margin
        found = f"the most robust had {1 / margin:.3g}" if margin > 0 else "none was even stable"
        raise ValueError(
            f"No gains were found that follow the setpoints with max_sensitivity <= {max_sensitivity}; {found}. "
            "Raise it, check the gains' signs, or start from a controller with more terms."
        )
    return candidate(best)  # type: ignore[return-value]


class _Score(NamedTuple):
    cost: float
    margin: float  # 1 / Ms, at the worst operating point. For an unstable loop, 1 - its spectral radius.


@dataclass(frozen=True, eq=False)
class _Trial:
    """The simulations and the operating points on which a controller is scored."""

    model: Model
    rest: Point
    r: np.ndarray  # (runs, steps, nu)
    setpoint: np.ndarray  # (runs, steps, ny)
    weights: np.ndarray  # (ny + nu,)
    plants: list[tuple[np.ndarray, ...]]

    @classmethod
    def of(
        cls,
        model: Model,
        setpoint: ArrayLike | None,
        tracked: Sequence[int] | None,
        load: float,
        effort: float,
        steps: int | None,
    ) -> "_Trial":
        profile, ny, nu = model.profile, model.ny, model.nu
        chosen = outputs("tracked", range(min(ny, nu)) if tracked is None else tracked, ny)
        y_half, u_half = np.ptp(profile.y_range, axis=0) / 2, np.ptp(profile.u_range, axis=0) / 2
        length = int(np.clip(profile.longest, 200, 2000)) if steps is None else count("steps", steps)
        first, table = profile.y_range.mean(axis=0), None
        if setpoint is not None:
            table = setpoint_table("setpoint", setpoint, chosen, profile.y_mean)
            first = table[0]
        rest = operating_point(model, first, None, chosen)
        level = model.plant.output(rest.x)  # Outputs that are not tracked aim for their value at rest.
        if table is None:
            moves = np.diag(y_half / 2)[chosen]
            goals = np.repeat(level + np.vstack([moves, -moves])[:, None], length, axis=1)
        else:
            table = np.where(np.isin(np.arange(ny), chosen), table, level)
            goals = table[None, np.minimum(np.arange(len(table) if len(table) > 1 else length), len(table) - 1)]
        loads = np.diag(2 * u_half * per_channel("load", load, nu, zero=True))
        r = profile.r_rest + np.vstack([np.zeros((len(goals), nu)), loads])[:, None] + np.zeros((goals.shape[1], 1))
        goals = np.concatenate([goals, np.broadcast_to(level, (nu, *goals.shape[1:]))])
        low, high = goals.min(axis=(0, 1)), goals.max(axis=(0, 1))
        points = [operating_point(model, y, None, chosen) for y in np.unique([low, (low + high) / 2, high], axis=0)]
        weights = np.append(np.isin(np.arange(ny), chosen) / y_half**2, per_channel("effort", effort, nu, zero=True))
        weights[ny:] /= u_half**2
        plants = [linear_part(model.plant, point.x, point.u, scale_of(model)) for point in points]
        return cls(model, rest, r, goals, weights, plants)

    def score(self, controller: PID | Gain) -> _Score:
        model, profile, runs = self.model, self.model.profile, len(self.r)
        x, u = np.tile(self.rest.x, (runs, 1)), np.tile(self.rest.u, (runs, 1))
        y = model.plant.output(x)
        # The loop has been at rest, so a step of the setpoint kicks the derivative as it would in use.
        xc = engaged(controller, y, y, u - profile.r_rest)
        simulated = run(model.plant, x, Drive.under(controller, xc, self.r, self.setpoint))
        linear = controller.linear(model.ny)
        responses = [respond(plant, linear, np.ptp(profile.u_range, axis=0)) for plant in self.plants]
        with np.errstate(all="ignore"):
            errors = np.concatenate([simulated.y[:, 1:] - self.setpoint, simulated.u - self.rest.u], axis=-1)
            noise = np.nan_to_num(np.mean([r.noise for r in responses], axis=0), posinf=0) @ profile.sensor_variance
            cost = (np.mean(errors**2, axis=(0, 1)) + noise) @ self.weights
        margin = min(1 / r.peak if np.isfinite(r.peak) else min(1 - r.spectral_radius, 0) for r in responses)
        return _Score(float(cost) + 1e-300 if cost < DIVERGED else DIVERGED, margin)
