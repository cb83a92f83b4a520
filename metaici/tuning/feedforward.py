"""Feedforward from measured disturbances: a static gain, or one with a lead, a lag and a dead time.

With the feedback K, the plant G and the disturbance's own path Gd, a feedforward F H(z) leaves

    u = (I + K G)^-1 (F H - K Gd) d,    y = G u + Gd d.

The squared error after a step of d is quadratic in the gain F, so only the lead, lag and dead time of H are searched.
It is averaged over the posterior, which shrinks a gain that the data leave uncertain.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import scipy.optimize

from closedloop_envs.controllers import PID, Cascade, Gain
from closedloop_envs.controllers.feedforward import SETTINGS, LeadLag
from metaici.models.description import channel_names
from metaici.tuning.forms import Units
from metaici.tuning.search import Tuner
from metaici.tuning.sections import Section, number

DRAWS = 16
# A lead amplifies the noise of the measured disturbance by lead / lag, which is held to this.
LARGEST_LEAD = 10.0
# Adding feedforward, or adding its lead, lag and dead time, must leave at most this share of the error.
WORTH_ADDING = 0.8


@dataclass(frozen=True, eq=False)
class FeedforwardAdvice:
    """Feedforward designs for one feedback controller, which prints itself.

    controllers: that controller with the feedforward "none", "present" (if it has one), "static" and "dynamic".
    errors: for each of them, the error that a step in each measured disturbance leaves on the model, summed over
        time and disturbances, in units of y times seconds.
    best: the simplest of them that no other clearly beats.
    steps: the size of each disturbance's step, by its name.
    """

    controllers: dict[str, Any]
    errors: dict[str, float]
    best: str
    steps: dict[str, float]

    @classmethod
    def of(cls, tuner: Tuner, controller: Any) -> "FeedforwardAdvice | None":
        """Return the designs, or None if the model has no measured disturbance or the controller cannot take any."""
        model, scenarios = tuner.scenarios.model, tuner.scenarios
        nu = model.nu - model.disturbances
        if not model.disturbances or isinstance(getattr(controller, "inner", controller), Gain):
            return None
        if isinstance(controller, Cascade) and not isinstance(controller.inner, PID):
            return None
        costs = _quadratic_costs(tuner, controller)
        static, dynamic = ([design(cost) for cost in costs] for design in (_static, _dynamic))
        controllers = {"none": _with_feedforward(controller, [], model.dt)}
        controllers |= {"present": controller} if controller.feedforward is not None else {}
        controllers |= {"static": _with_feedforward(controller, static, model.dt)}
        controllers |= {"dynamic": _with_feedforward(controller, dynamic, model.dt)}
        sizes, errors = np.ptp(model.profile.u_range, axis=0)[nu:] / 4, {}
        for name, each in controllers.items():
            left = abs(scenarios.after_disturbances(each, sizes)[..., scenarios.tracked]).sum() * model.dt
            errors[name] = float(np.nan_to_num(left, nan=np.inf, posinf=np.inf))
        best = "present" if "present" in errors else "none"
        for name in ("none", "static", "dynamic"):
            # Another value of a setting that is in use already costs nothing, so a small gain is enough.
            in_use = name != "dynamic" or LeadLag.of(controller, model.disturbances) is not None
            if errors[name] < (0.98 if best == "present" and in_use else WORTH_ADDING) * errors[best]:
                best = name
        return cls(controllers, errors, best, dict(zip(channel_names(model)[1][nu:], sizes.tolist(), strict=True)))

    @property
    def controller(self) -> Any:
        """The controller with the best feedforward."""
        return self.controllers[self.best]

    def section(self, units: Units = Units()) -> Section:  # noqa: B008
        """Return the designs side by side."""
        names, data = ", ".join(self.steps), {}
        table = [["", "Gain", *(f"{word}, {units.time}" for word in ("Lead", "Lag", "Dead time")), "Summed error"]]
        for label, each in self.controllers.items():
            loop = getattr(each, "inner", each)
            settings = {name: loop.settings()[name] for name in ("feedforward", *SETTINGS)}
            data[label] = settings | {"error": self.errors[label]}
            times = [
                number(getattr(loop, name) / units.seconds) if getattr(loop, name).any() else "-" for name in SETTINGS
            ]
            gain = number(None if loop.feedforward is None else loop.feedforward.squeeze())
            table.append([label.capitalize(), gain, *times, number(self.errors[label] / units.seconds)])
        steps = " and ".join(f"{number(size)} in {name}" for name, size in self.steps.items())
        sentences = [
            f"Feedforward adds gain (lead s + 1) exp(-dead time s) / (lag s + 1) times {names} to u. "
            f"The summed error is of the model, after a step of {steps}."
        ]
        now, action = "present" if "present" in self.errors else "none", ""
        if self.best == now:
            sentences.append(f"No {'other ' * (now == 'present')}feedforward from {names} would clearly help.")
        else:
            cut = 1 - self.errors[self.best] / self.errors[now]
            kind = {"none": "no", "static": "static", "dynamic": "lead-lag"}[self.best]
            action = f"Use {kind} feedforward from {names}: on the model, that cuts its error by {cut:.0%}."
            sentences.append(action)
        return Section("feedforward", "Feedforward", sentences, table, data=data | {"best": self.best}, action=action)

    def __repr__(self) -> str:
        return str(self.section())


@dataclass(frozen=True, eq=False)
class _QuadraticCost:
    """The cost, up to a constant, of feedforward from one disturbance: sum of |H|^2 F' A F + 2 F' Re(H b) over angles.

    longest: the longest lag or dead time that is worth trying, in samples.
    """

    angles: np.ndarray
    a: np.ndarray  # (angles, nu, nu)
    b: np.ndarray  # (angles, nu)
    longest: float

    def best_gains(self, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N, nu) gains of least cost, and those costs, for (N, 3) leads, lags and dead times in samples."""
        h = LeadLag(*shapes.T).response(self.angles)
        a, b = np.tensordot(abs(h.T) ** 2, self.a, 1), (h.T @ self.b).real
        gains = -(np.linalg.pinv(a, hermitian=True) @ b[..., None])[..., 0]
        return gains, np.sum(gains * b, axis=1)


def _quadratic_costs(tuner: Tuner, controller: Any) -> list[_QuadraticCost]:
    """Return the cost of each disturbance's feedforward, summed over the model and some of its draws."""
    model, plants = tuner.scenarios.model, tuner.uncertainty.linear_plants[0][: 1 + DRAWS]
    loop, rows = tuner.uncertainty.nominal_loop(controller), int(model.profile.longest)
    used, nu = loop.plants.angles > plants[0].lowest_angle(rows) / 10, len(loop.u_scale)
    angles, law = loop.plants.angles[used], loop.law[used]
    responses = np.array([plant.response(angles) for plant in plants])
    g, gd = responses[..., :nu], responses[..., nu:]
    u_fed = np.linalg.inv(np.eye(nu) + law @ g)
    u_free = -u_fed @ law @ gd

    # The spectrum of a step weights the errors. Only the fast part of u counts, since the rest has to move.
    step, slow = abs(1 - np.exp(-1j * angles)), plants[0].phase_crossover(rows) / 10
    y_weight = np.isin(np.arange(model.ny), tuner.scenarios.tracked) / np.ptp(model.profile.y_range, axis=0)
    u_weight = np.sqrt(tuner.request.effort) / loop.u_scale
    weights = np.hstack([np.outer(1 / step, y_weight), np.outer(1 / np.hypot(step, slow), u_weight)])
    weights = (weights * np.sqrt(np.gradient(angles))[:, None])[..., None]
    fed = weights * np.concatenate([g @ u_fed, u_fed], axis=2)
    free = weights * np.concatenate([g @ u_free + gd, u_free], axis=2)
    a, b = np.einsum("nwsi,nwsj->wij", fed.conj(), fed).real, np.einsum("nwsd,nwsi->dwi", free.conj(), fed)
    return [_QuadraticCost(angles, a, own, rows / 4) for own in b]


def _static(cost: _QuadraticCost) -> tuple[np.ndarray, np.ndarray]:
    """Return the best (nu,) gain, and a lead, lag and dead time of 0."""
    return cost.best_gains(np.zeros((1, 3)))[0][0], np.zeros(3)


def _dynamic(cost: _QuadraticCost) -> tuple[np.ndarray, np.ndarray]:
    """Return the best (nu,) gain, and its lead, lag and dead time in samples: from a grid, and then refined."""
    times = np.geomspace(1, max(cost.longest, 2), 14)
    grid = np.array(list(product([0, 0.25, 0.5, 1, 1.5, 2.5, 4, 8], times, [0, *times])))

    def shapes(unknowns: np.ndarray) -> np.ndarray:
        ratio, lag, delay = np.atleast_2d(unknowns).T
        return np.column_stack([ratio * lag, lag, delay])

    best = grid[cost.best_gains(shapes(grid))[1].argmin()]
    delays = (0, times[-1])
    for _ in range(2):  # The dead time is first free, and then held at a whole number of samples.
        bounds = [(0, LARGEST_LEAD), (1, times[-1]), delays]
        found = scipy.optimize.minimize(
            lambda v: cost.best_gains(shapes(v))[1][0], best, method="Nelder-Mead", bounds=bounds
        )
        best = np.append(found.x[:2], np.round(found.x[2]))
        delays = (best[2], best[2])
    return cost.best_gains(shapes(best))[0][0], shapes(best)[0]


def _with_feedforward(controller: Any, designs: list[tuple[np.ndarray, np.ndarray]], dt: float) -> Any:
    """Return the controller with a gain and a (lead, lag, dead time) in samples for each disturbance, or with none."""
    changes: dict[str, Any] = dict.fromkeys(SETTINGS, 0) | {"feedforward": None}
    if designs:
        gains, shapes = (np.transpose(part) for part in zip(*designs, strict=True))
        changes["feedforward"] = gains if min(gains.shape) > 1 else gains.squeeze()
        changes |= {name: dt * times.squeeze() for name, times in zip(SETTINGS, shapes, strict=True) if times.any()}
    prefix = "inner." * isinstance(controller, Cascade)
    return controller.replace(**{prefix + name: value for name, value in changes.items()})
