"""The changes of setpoint and load on which gains are tried, in simulations with the controller's limits."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from closedloop_envs.checks import count, outputs, setpoint_table
from closedloop_envs.controllers import BuiltinController, Cascade
from metaici.control.checks import per_channel
from metaici.control.measured import driven
from metaici.data.disturbances import feedforward, widened
from metaici.models.linearization import linear_plant
from metaici.models.model import Model
from metaici.models.operating import Point, operating_point
from metaici.systems.equilibria import integrates
from metaici.systems.loops import Drive, Trajectory, run
from metaici.tuning.request import Request

# A loop's operating range leaves out this share of the log at each end, so that a brief start-up does not count.
BRIEF = 0.1


@dataclass(frozen=True, eq=False)
class Scenarios:
    """Runs from rest: first those that change the setpoint, and then those with a step of load.

    A load acts on each driven input in turn. In a cascade, one more acts between the inner and the outer process.
    The model has no sticking valve and no dry friction, since no gains cure those.
    """

    model: Model
    tracked: list[int]
    rest: Point
    points: list[Point]  # where the margin is checked, from the middle one on
    changes: int  # how many of the runs change the setpoint
    setpoint: np.ndarray  # (runs, steps, ny)
    loads: np.ndarray  # (runs, driven inputs)
    inner_loads: np.ndarray  # (runs, ny): a load on the outer process, in units of the inner output
    balanced: bool  # whether a controller without integral action gets the bias that holds the plant at rest

    @classmethod
    def of(cls, model: Model, controller: BuiltinController, request: Request) -> "Scenarios":
        """Return the runs that `request` asks for, within the limits of the controller."""
        model, held = model.sliding, driven(model.sliding)
        profile, ny, nu = held.profile, held.ny, held.nu
        inner = controller.inner_output % ny if isinstance(controller, Cascade) else None
        usual = range(min(ny, nu)) if inner is None else [int(inner == 0)]
        tracked = outputs("tracked", usual if request.tracked is None else request.tracked, ny)
        slow = 40 / linear_plant(model).phase_crossover(int(profile.longest))
        length = int(np.clip(profile.longest, 200, max(slow, 2000))) if request.steps is None else request.steps
        length, spans = count("steps", length), np.ptp(profile.y_range, axis=0)

        table = (
            None if request.setpoint is None else setpoint_table("setpoint", request.setpoint, tracked, profile.y_mean)
        )
        rest = operating_point(held, profile.y_range.mean(axis=0) if table is None else table[0], None, tracked)
        level = model.plant.output(rest.x)  # Outputs that are not tracked aim for their value at rest.
        if table is None:
            moves = np.diag(spans / 4)[tracked]
            goals = np.repeat(level + np.vstack([moves, -moves])[:, None], length, axis=1)
        else:
            table = np.where(np.isin(np.arange(ny), tracked), table, level)
            goals = table[None, np.minimum(np.arange(len(table) if len(table) > 1 else length), len(table) - 1)]
        changes, shares = len(goals), per_channel("load", request.load, nu, zero=True)
        loads = np.vstack([np.zeros((changes, nu)), np.diag(_load_sizes(held, controller, rest, shares))])
        inner_loads = np.zeros((len(loads), ny))
        if inner is not None:
            loads = np.vstack([loads, np.zeros(nu)])
            inner_loads = np.vstack([inner_loads, shares[0] * np.diag(spans)[inner]])
        goals = np.concatenate([goals, np.broadcast_to(level, (len(loads) - changes, *goals.shape[1:]))])

        low, high = goals.min(axis=(0, 1)), goals.max(axis=(0, 1))
        levels = [(low + high) / 2, low, high][: 1 + 2 * (low < high).any()]
        points = [operating_point(held, y, None, tracked) for y in levels]
        if table is None and ny == 1 and not model.operator.linear:
            # The gains must also hold wherever else the loop has operated.
            lowest, highest = operating_range(model)
            for i, y in (1, np.minimum(low, lowest)), (2, np.maximum(high, highest)):
                points[i] = wider if (wider := operating_point(held, y, None, tracked)).at_rest else points[i]
        return cls(model, tracked, rest, points, changes, goals, loads, inner_loads, table is None)

    def around(self, y: float, step: float, controller: BuiltinController) -> "Scenarios":
        """Return the default runs of a single loop about the output y, with smaller steps of this size."""
        rest, shape = operating_point(driven(self.model), np.array([y]), None, [0]), (3, *self.setpoint.shape[1:])
        share = np.minimum(step / np.ptp(self.model.profile.y_range, axis=0), 0.1) / 2
        loads = np.outer([0, 0, 1], _load_sizes(driven(self.model), controller, rest, share))
        goals = np.broadcast_to(np.reshape([y + step, y - step, y], (3, 1, 1)), shape)
        return Scenarios(self.model, [0], rest, [rest], 2, goals, loads, 0 * loads, True)

    def of_inner_loop(self, inner: int) -> "Scenarios":
        """Return the runs of a cascade's inner loop on its own: a step of its setpoint, and the load on u."""
        goals = np.repeat(self.setpoint[-1:], 2, axis=0)
        goals[0] += self.inner_loads[-1]
        loads = np.vstack([0 * self.loads[0], self.loads[self.changes]])
        runs = {"setpoint": goals, "loads": loads, "inner_loads": 0 * goals[:, 0]}
        return replace(self, tracked=[inner], changes=1, **runs)  # type: ignore[arg-type]

    def on(self, draw: Model) -> "Scenarios":
        """Return the same runs on a draw from the model's posterior."""
        level, draw = self.model.plant.output(self.rest.x), draw.sliding
        return replace(self, model=draw, rest=operating_point(driven(draw), level, None, self.tracked))

    def after_disturbances(self, controller: BuiltinController, sizes: np.ndarray) -> np.ndarray:
        """Return the (disturbances, steps, ny) errors after a step of these sizes in each measured disturbance."""
        runs = {name: 0 * getattr(self, name)[[-1] * len(sizes)] for name in ("loads", "inner_loads")}
        level = np.repeat(self.setpoint[-1:], len(sizes), axis=0)
        return replace(self, setpoint=level, **runs).run(controller, np.diag(sizes)).y[:, 1:] - level

    def run(self, controller: BuiltinController, disturbances: np.ndarray | None = None) -> Trajectory:
        """Simulate every run. The result's u holds the driven inputs as the controller gives them, without the load.

        disturbances: (runs, disturbances) steps of the measured ones, from the second row on.
        """
        model, (runs, nu), rest = self.model, self.loads.shape, self.rest
        x, measured = np.tile(rest.x, (runs, 1)), model.profile.u_mean[nu:]
        y, bias = model.plant.output(x), model.profile.r_rest[:nu]
        fed = feedforward(controller, measured[None], nu)
        holds = integrates(controller, model.ny)
        if self.balanced and not holds:
            bias = np.ravel(rest.u - fed)
        whole: Any = widened(controller, model.ny, nu, len(measured)) if len(measured) else controller
        # The loop has been at rest, so a step of the setpoint kicks the derivative as it would in use. A load on the
        # outer process is the same as an outer integrator that starts that far from the value which holds y.
        held = y + self.inner_loads
        u0 = np.hstack([rest.u - bias - fed + np.zeros((runs, nu)), np.zeros((runs, len(measured)))])
        xc = whole.init(held, held, u0 if holds else None)
        r = np.hstack([bias + self.loads, np.tile(measured, (runs, 1))])[:, None].repeat(self.setpoint.shape[1], axis=1)
        if disturbances is not None:
            r[:, 1:, nu:] += disturbances[:, None]
        found = run(model.plant, x, Drive.under(whole, xc, r, self.setpoint))
        return found._replace(u=found.u[..., :nu] - self.loads[:, None])


def operating_range(model: Model) -> np.ndarray:
    """Return the (2, ny) lowest and highest outputs at which the logged loop spent some time."""
    return np.quantile(model.plant.output(model.profile.states), [BRIEF, 1 - BRIEF], axis=0)


def _load_sizes(model: Model, controller: BuiltinController, rest: Point, shares: np.ndarray) -> np.ndarray:
    """Return these shares of each input's range, but at most half way to a limit: no gains cure a load beyond it."""
    (low, high), ranges = controller.bounds(model.ny), np.ptp(model.profile.u_range, axis=0)
    return np.minimum(ranges * shares, np.maximum(np.minimum(rest.u - low, high - rest.u) / 2, 0.001 * ranges))
