"""The changes of setpoint and load on which gains are tried, in simulations with the controller's limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import count, outputs, setpoint_table
from closedloop_envs.controllers import BuiltinController
from metaici.control.checks import per_channel
from metaici.control.measured import driven
from metaici.data.disturbances import feedforward, widened
from metaici.models.linearization import linear_plant
from metaici.models.model import Model
from metaici.models.operating import Point, operating_point
from metaici.systems.equilibria import integrates
from metaici.systems.loops import Drive, Trajectory, run


@dataclass(frozen=True, eq=False)
class Scenarios:
    """Runs from rest: first those that change the setpoint, and then a step of load at each driven input."""

    model: Model
    tracked: list[int]
    rest: Point
    points: list[Point]  # at rest at the middle, lowest and highest setpoint
    loads: np.ndarray  # (runs, driven inputs)
    setpoint: np.ndarray  # (runs, steps, ny)
    balanced: bool  # whether a controller without integral action gets the bias that holds the plant at rest

    @classmethod
    def of(
        cls,
        model: Model,
        limits: np.ndarray,
        setpoint: ArrayLike | None,
        tracked: Sequence[int] | None,
        load: float,
        steps: int | None,
    ) -> "Scenarios":
        """`limits` are the (2, inputs) of the actuator. The rest is as in `tune`."""
        held = driven(model)
        profile, ny, nu = held.profile, held.ny, held.nu
        chosen = outputs("tracked", range(min(ny, nu)) if tracked is None else tracked, ny)
        if steps is None:
            slow = 40 / linear_plant(model).phase_crossover(int(profile.longest))
            steps = int(np.clip(profile.longest, 200, max(slow, 2000)))
        length, first, table = count("steps", steps), profile.y_range.mean(axis=0), None
        if setpoint is not None:
            table = setpoint_table("setpoint", setpoint, chosen, profile.y_mean)
            first = table[0]
        rest = operating_point(held, first, None, chosen)
        level = model.plant.output(rest.x)  # Outputs that are not tracked aim for their value at rest.
        if table is None:
            moves = np.diag(np.ptp(profile.y_range, axis=0) / 4)[chosen]
            goals = np.repeat(level + np.vstack([moves, -moves])[:, None], length, axis=1)
        else:
            table = np.where(np.isin(np.arange(ny), chosen), table, level)
            goals = table[None, np.minimum(np.arange(len(table) if len(table) > 1 else length), len(table) - 1)]
        # A load that the actuator cannot take would leave an error that no gains change.
        room = np.maximum(
            np.minimum(rest.u - limits[0], limits[1] - rest.u) / 2, 0.001 * np.ptp(profile.u_range, axis=0)
        )
        sizes = np.minimum(np.ptp(profile.u_range, axis=0) * per_channel("load", load, nu, zero=True), room)
        loads = np.vstack([np.zeros((len(goals), nu)), np.diag(sizes)])
        goals = np.concatenate([goals, np.broadcast_to(level, (nu, *goals.shape[1:]))])
        low, high = goals.min(axis=(0, 1)), goals.max(axis=(0, 1))
        levels = [(low + high) / 2, low, high][: 1 + 2 * (low < high).any()]
        return cls(
            model, chosen, rest, [operating_point(held, y, None, chosen) for y in levels], loads, goals, table is None
        )

    @property
    def changes(self) -> int:
        """How many of the runs change the setpoint."""
        return len(self.loads) - self.loads.shape[1]

    def on(self, draw: Model) -> "Scenarios":
        """The same runs on a draw from the model's posterior."""
        level = self.model.plant.output(self.rest.x)
        return replace(self, model=draw, rest=operating_point(driven(draw), level, None, self.tracked))

    def run(self, controller: BuiltinController) -> Trajectory:
        """u holds the driven inputs as the controller gives them, without the load."""
        model, (runs, nu), rest = self.model, self.loads.shape, self.rest
        x, measured = np.tile(rest.x, (runs, 1)), model.profile.u_mean[nu:]
        y, bias = model.plant.output(x), model.profile.r_rest[:nu]
        fed = feedforward(controller, measured[None], nu)
        holds = integrates(controller, model.ny)
        if self.balanced and not holds:
            bias = np.ravel(rest.u - fed)
        whole: Any = widened(controller, model.ny, nu, len(measured)) if len(measured) else controller
        # The loop has been at rest, so a step of the setpoint kicks the derivative as it would in use.
        xc = controller.init(y, y, rest.u - bias - fed + np.zeros((runs, nu)) if holds else None)
        r = np.hstack([bias + self.loads, np.tile(measured, (runs, 1))])[:, None].repeat(self.setpoint.shape[1], axis=1)
        found = run(model.plant, x, Drive.under(whole, xc, r, self.setpoint))
        return found._replace(u=found.u[..., :nu] - self.loads[:, None])
