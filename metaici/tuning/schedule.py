"""The plant's gain against its operating point, and a schedule of PID gains where that gain changes much."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from closedloop_envs.controllers import PID, ScheduledPID
from metaici._util.wording import plain
from metaici.control.measured import driven
from metaici.models.description import channel_names
from metaici.models.linearization import linear_plant
from metaici.models.operating import operating_point
from metaici.tuning.forms import Units
from metaici.tuning.retuning import retune
from metaici.tuning.robustness import Uncertainty, linear_plants
from metaici.tuning.search import Tuner
from metaici.tuning.sections import Section, number

# The gain is found at this many operating points, on the model and on this many draws.
POINTS, DRAWS = 9, 20
# A schedule is proposed if the gain changes by this factor, on the model and on 90% of the draws.
WORTH_SCHEDULING = 1.5
# The gain changes by at most this factor between two points of a schedule, so that interpolating is 4% off at most.
SPACING = 1.5
MOST_POINTS = 7


@dataclass(frozen=True, eq=False)
class GainCurve:
    """The gain of a single loop's plant over the range in which the logged loop operated.

    y, u: the (POINTS,) outputs, and the inputs that hold them.
    gains: (1 + draws, POINTS), the static gain of the model and then of its draws; per second if `integrating`.
    loop_gains: the same shape; |G| at the frequency of 180 degrees of lag, which is what limits a controller's gain.
    """

    y: np.ndarray
    u: np.ndarray
    gains: np.ndarray
    loop_gains: np.ndarray
    integrating: bool

    @classmethod
    def of(cls, tuner: Tuner) -> "GainCurve | None":
        """Return the curve, or None for a linear model, for several channels, or if y does not set a rest point."""
        model = tuner.scenarios.model
        if model.operator.linear or (model.ny, model.nu - model.disturbances) != (1, 1):
            return None
        ends = [model.plant.output(point.x).item() for point in tuner.scenarios.points]
        levels, rows = np.linspace(min(ends), max(ends), POINTS), int(model.profile.longest)
        points = [operating_point(driven(model), y[None], None, [0]) for y in levels]
        levels, points = levels[[point.at_rest for point in points]], [point for point in points if point.at_rest]
        if len(points) < 3 or levels[0] == levels[-1]:
            return None
        draws = model.sample(DRAWS, seed=tuner.request.seed) if model.has_posterior else []
        middle = linear_plant(model)
        lowest = middle.lowest_angle(rows)
        # A plant whose gain still grows far below the slowest motion of the log has shown no static gain.
        slower, slow = abs(middle.response(np.array([lowest / 10, lowest]))[:, 0, 0])
        integrating = bool(slower > 5 * slow)
        angles = np.array([lowest if integrating else 1e-9, middle.phase_crossover(rows)])
        responses = [
            [plant.response(angles)[:, 0, 0] for plant in linear_plants(model, point, draws)] for point in points
        ]
        slow, fast = np.transpose(responses)
        gains = (slow * 1j * angles[0] / model.dt if integrating else slow).real
        return cls(levels, np.array([point.u[0] for point in points]), gains, abs(fast), integrating)

    @property
    def ratio(self) -> float:
        """The factor by which the model's gain changes over the range, at the frequency that limits a controller."""
        return float(self.loop_gains[0].max() / self.loop_gains[0].min())

    @property
    def matters(self) -> bool:
        """Whether the gain certainly changes enough for a schedule."""
        ratios = self.loop_gains[:, self.loop_gains[0].argmax()] / self.loop_gains[:, self.loop_gains[0].argmin()]
        return bool(min(self.ratio, np.quantile(ratios, 0.1)) > WORTH_SCHEDULING)

    def schedule_points(self) -> np.ndarray:
        """Return rounded values of y between which the gain changes by equal factors."""
        change = np.cumsum(abs(np.diff(np.log(self.loop_gains[0]), prepend=np.log(self.loop_gains[0, 0]))) + 1e-9)
        count = int(np.clip(np.ceil(change[-1] / np.log(SPACING)) + 1, 2, MOST_POINTS))
        digits = 1 - int(np.floor(np.log10(np.ptp(self.y) / 2)))
        return np.unique(np.interp(np.linspace(0, change[-1], count), change, self.y).round(digits))


def schedule_gains(tuner: Tuner, curve: GainCurve | None, start: Any, present: Any) -> ScheduledPID | None:
    """Return a schedule whose gains are tuned at each of its points, or None if some point has no safe gains.

    start: a PID that is safe over the whole range, or a schedule, whose points and settings are then kept.
    present: as in `retune`.
    """
    model, scheduled = tuner.scenarios.model, isinstance(start, ScheduledPID)
    points = start.points if scheduled or curve is None else curve.schedule_points()
    step, found = float(np.ptp(points)) / 20, {}
    sizes = np.ones(len(points)) if scheduled or curve is None else np.interp(points, curve.y, curve.loop_gains[0])
    guess, size = start, sizes.max()
    for i in np.argsort(-sizes):  # Each point starts from the gains of the one before, scaled by the plant's gain.
        guess = start.at(points[i]) if scheduled else guess
        guess = guess.replace(**{name: getattr(guess, name) * size / sizes[i] for name in ("kp", "ki", "kd")})
        scenarios = tuner.scenarios.around(points[i], step, guess)
        local = Tuner(scenarios, Uncertainty.of(model, scenarios.points, guess, tuner.request.seed), tuner.request)
        found[i] = retune(local, guess, present and present.at(points[i]), near=True).controller
        if not isinstance(found[i], PID):
            return None
        guess, size = guess.replace(**{name: getattr(found[i], name) for name in ("kp", "ki", "kd")}), sizes[i]
        found[i] = guess
    return ScheduledPID.from_pids(
        points, [found[i] for i in sorted(found)], on=start.on if scheduled else "measurement"
    )


@dataclass(frozen=True, eq=False)
class ScheduleAdvice:
    """The gain against the operating point, which prints itself.

    controller: a `ScheduledPID`, or None if one set of gains will do or no safe schedule was found.
    names: of the output and the input.
    is_in_use: whether the present controller is a schedule already, whose new gains are then simply the proposed ones.
    """

    curve: GainCurve
    controller: ScheduledPID | None
    names: tuple[str, str]
    is_in_use: bool

    @classmethod
    def of(cls, tuner: Tuner, curve: GainCurve, tuned: Any, present: Any) -> "ScheduleAdvice":
        """Return the advice. `tuned` is the controller that was proposed for the whole range, or None."""
        outputs, inputs = channel_names(tuner.scenarios.model)
        controller = tuned if isinstance(tuned, ScheduledPID) else None
        if curve.matters and isinstance(tuned, PID) and tuned.ki.any():
            controller = schedule_gains(tuner, curve, tuned, present)
        return cls(curve, controller, (outputs[0], inputs[0]), isinstance(tuned, ScheduledPID))

    def section(self, units: Units = Units()) -> Section:  # noqa: B008
        """Return a row for each point of the schedule, or for five points of the curve if there is none."""
        curve, controller, (y, u) = self.curve, self.controller, self.names
        points = curve.y[::2] if controller is None else controller.points
        bounds = np.quantile(curve.gains, [0.05, 0.95], axis=0)
        held, gain, low, high = (np.interp(points, curve.y, row) for row in (curve.u, curve.gains[0], *bounds))
        columns = {y: points, u: held, "Process gain" + " per s" * curve.integrating: gain}
        cells = {name: [number(value) for value in values] for name, values in columns.items()}
        if len(curve.gains) > 1:
            cells["90% interval"] = [f"{number(a)} to {number(b)}" for a, b in zip(low, high, strict=True)]
        data: dict[str, Any] = {"y": curve.y, "u": curve.u, "gain": curve.gains[0], "low": bounds[0], "high": bounds[1]}
        data |= {"ratio": curve.ratio, "controller": controller and {"type": "ScheduledPID", **controller.settings()}}
        span = f"between {y} = {number(curve.y[0])} and {number(curve.y[-1])}"
        change = f"gain changes by a factor of {plain(curve.ratio, 2)}"
        sentences, action = [f"The plant's {change} {span}."], ""
        if controller is not None:
            kp, ki, kd = np.broadcast_arrays(controller.kp, controller.ki, controller.kd, points)[:3]
            with np.errstate(divide="ignore", invalid="ignore"):
                cells["Kc"], cells[f"Ti, {units.time}"] = [*map(number, kp)], [*map(number, kp / ki / units.seconds)]
                cells |= {f"Td, {units.time}": [*map(number, kd / kp / units.seconds)]} if kd.any() else {}
            variable = y if controller.on == "measurement" else f"the setpoint of {y}"
            if not self.is_in_use:
                action = f"Schedule the gains on {variable}, as the plant's {change}."
                sentences.append(
                    "One set of gains must suit the highest gain, and is slow elsewhere. Schedule them on "
                    f"{variable} instead: interpolate between these rows, and hold the end rows beyond them."
                )
        elif curve.matters:
            sentences.append("The proposed gains suit the highest gain, and are slow elsewhere.")
        else:
            sentences.append(
                "One set of gains will do." if curve.ratio <= WORTH_SCHEDULING else "The data leave that uncertain."
            )
        table = [list(cells), *map(list, zip(*cells.values(), strict=True))]
        return Section("schedule", "Gain against the operating point", sentences, table, data=data, action=action)

    def __repr__(self) -> str:
        return str(self.section())
