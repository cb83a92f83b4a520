"""`tune` and `advise`: better gains for a user's own controller, and all the advice that goes with them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.controllers import PID, ScheduledPID
from metaici._util.errors import FitWarning
from metaici._util.wording import plain
from metaici.control.checks import require_model
from metaici.control.measured import narrowed
from metaici.models.description import channel_names
from metaici.models.model import Model
from metaici.models.process import ProcessModel
from metaici.models.simulation import recheck_code
from metaici.recovery.firmware import Firmware
from metaici.recovery.wording import describe
from metaici.tuning import rules
from metaici.tuning.coupling import Coupling
from metaici.tuning.feedforward import FeedforwardAdvice
from metaici.tuning.forms import Units, forms_section
from metaici.tuning.performance import Performance
from metaici.tuning.request import Focus, Request
from metaici.tuning.retuning import Retuning, retune
from metaici.tuning.schedule import GainCurve, ScheduleAdvice, schedule_gains
from metaici.tuning.search import Tuner, gains_of
from metaici.tuning.sections import Section
from metaici.tuning.start import starting_controller

# The coupling is shown for at most this many loops.
MOST_LOOPS = 6


def tune(
    model: Model,
    controller: Any = None,
    *,
    max_sensitivity: float = 1.6,
    setpoint: ArrayLike | None = None,
    tracked: Sequence[int] | None = None,
    load: float = 0.1,
    effort: float = 0.001,
    steps: int | None = None,
    seed: int = 0,
    focus: Focus | None = None,
    schedule: bool = False,
) -> Any:
    """Return a copy of a `PID`, `Gain`, `Cascade` or `ScheduledPID` (by default the model's own) with better gains.

    They minimise, in simulations with the controller's limits and anti-windup,

        w log(E after a step of load) + (1 - w) log(E after a change of setpoint) + a price on the noise in u,
        E = the mean of sqrt(|(y - setpoint) / y_half|^2 + effort |(u - its last value) / u_half|^2),

    where `y_half` and `u_half` are half the ranges of the data. Each gain keeps its shape and sign, and one that is
    zero stays zero. A cascade's inner loop is tuned first. Any feedforward is designed anew, with a lead, a lag and a
    dead time where those clearly help. All other settings stay.

    max_sensitivity: the robustness margin Ms. Over the range of the setpoint, the linearised loop is stable with
        |(I + K G)^-1| <= Ms, for the model, its rivals and 95% of its posterior. It keeps 2 Ms for 98%, and against any
        error at frequencies that the data hardly excited. In a cascade, Ms also holds for the outer loop.
    setpoint: the setpoints to follow, one row per step, from rest at the first. The default is a step of each
        tracked output, up and down, from the middle of the data by a quarter of their range.
    tracked: the outputs that have a setpoint; by default the first nu.
    load: the size of a step disturbance at each input, as a share of the input's range; at most half way to a limit.
    steps: the length of the default steps and of the loads; by default it suits the data and the plant.
    focus: "load", "both" or "setpoint", for w = 0.9, 0.5 or 0.05. The default is "load", or "both" with a `setpoint`
        and for a cascade.
    schedule: return a `ScheduledPID` for a PID, if the plant's gain changes enough with the operating point.

    The given gains come back unchanged, with a `FitWarning` that says why, if they keep Ms on the model and no safe
    gains do better; or if the log was recorded under them and no gains are safe. Otherwise, where no gains are safe,
    it raises ValueError. It also warns of weak data, of a poor pairing, and of a gain that calls for a schedule.
    """
    require_model(model, "tune")
    if controller is None and model.controller is None:
        raise ValueError("tune needs a PID or a Gain, and this model has none. Pass one, or call advise(model).")
    request = Request(None, focus, max_sensitivity, seed, None, setpoint, tracked, load, effort, steps)
    proposal = Proposal.of(model, request, controller)
    if proposal.proposed is None:
        raise ValueError(proposal.advice)
    if schedule and proposal.schedule and proposal.schedule.controller:
        return proposal.schedule.controller
    remarks, curve = [proposal.advice, proposal.coupling.warning if proposal.coupling else ""], proposal.gain_curve
    if curve and curve.matters and not isinstance(proposal.proposed, ScheduledPID):
        remedy = "No safe schedule was found." if schedule else "Pass schedule=True to schedule them."
        remarks.append(
            f"The plant's gain changes by a factor of {plain(curve.ratio, 2)} with the operating point, so these "
            f"gains are slow where it is low. {remedy}"
        )
    for remark in filter(None, remarks):
        warnings.warn(remark, FitWarning, stacklevel=2)
    return proposal.proposed


def advise(
    model: Model,
    controller: Any = None,
    *,
    terms: str | None = None,
    form: str | None = None,
    max_sensitivity: float = 1.6,
    focus: Focus | None = None,
    seed: int = 0,
) -> Proposal:
    """Return all the advice on a loop, which prints itself: gains, their forms, feedforward, a schedule and coupling.

    controller: the present one; by default the model's own. Without any, a PI is proposed for each loop.
    terms: "P", "PI" or "PID", to give a single loop other terms than it has.
    form: "series" keeps Ti >= 4 Td, so that the gains have a series form. "klipper" and "marlin" use that firmware's
        derivative filter, and give the lines to paste. Those two are also known by the names of their logs' columns.

    The other keywords are those of `tune`.

        advice = advise(model)
        print(advice)
        model.simulate_loop(controller=advice.proposed, setpoint=55, steps=300)
    """
    require_model(model, "advise")
    request = Request(terms, focus, max_sensitivity, seed, form, firmware=firmware_behind(model, form))
    return Proposal.of(model, request, controller)


def firmware_behind(model: Model, form: str | None) -> Firmware | None:
    """Return the printer firmware that `form` names, or else the one that the names of the model's signals show."""
    return Firmware.of(model.names, form, model.profile.u_range[1].max(initial=0))


@dataclass(frozen=True, eq=False, repr=False)
class Proposal:
    """The advice on one model, as `advise` returns it. Parts that take time are computed when they are first read.

    present: the controller that runs now, or None.
    proposed: the controller to use, or None if no gains are safe.
    kept: whether its feedback gains are the present ones.
    advice: why gains were kept, held back or not found; or nothing.
    """

    tuner: Tuner
    request: Request
    present: Any
    proposed: Any
    kept: bool
    advice: str
    feedforward_advice: FeedforwardAdvice | None = None

    @classmethod
    def of(cls, model: Model, request: Request, present: Any = None) -> Proposal:
        """Tune `present`, which is by default the model's own controller."""
        request.check()
        recheck_code(model)
        present = narrowed(model.controller if present is None else present, model)
        firmware = request.firmware
        start = starting_controller(model, present, request.terms or ("PID" if firmware and not present else None))
        if firmware is not None and isinstance(start, PID) and start.kp.size == 1:
            start = firmware.running(start)
        tuner = Tuner.of(model, start, request)
        rival = present if request.is_present_known and _may_stay(present, start) else None
        found = _retune_schedule(tuner, start) if isinstance(start, ScheduledPID) else retune(tuner, start, rival)
        proposed, designs = found.controller, None
        if getattr(proposed, "feedforward", None) is not None and (designs := FeedforwardAdvice.of(tuner, proposed)):
            proposed = designs.controller
        return cls(tuner, tuner.request, present, proposed, found.kept, found.advice, designs)

    @property
    def model(self) -> Model:
        """The model on which the gains were tried. It has no sticking valve and no dry friction."""
        return self.tuner.scenarios.model

    @cached_property
    def processes(self) -> dict[tuple[int, int], ProcessModel]:
        """The process model of each (output, driven input) pair that has one, for a plant of a few loops."""
        shape, found = (self.model.ny, self.model.nu - self.model.disturbances), {}
        for output, input in np.ndindex(shape) if max(shape) <= MOST_LOOPS else ():
            with suppress(ValueError):
                found[output, input] = self.model.process_model(output=output, input=input)
        return found

    @property
    def process(self) -> ProcessModel | None:
        """The process model of a single loop, and None for any other plant."""
        single = (self.model.ny, self.model.nu - self.model.disturbances) == (1, 1)
        return self.processes.get((0, 0)) if single else None

    @cached_property
    def controllers(self) -> dict[str, Any]:
        """The controllers to compare, among "present", "proposed" and the textbook rules "SIMC" and "lambda"."""
        found, like, process = {"present": self.present, "proposed": self.proposed}, self.proposed, self.process
        if isinstance(like, PID) and like.ki.any() and process and rules.applies(process):
            gains = {"SIMC": rules.simc(process, like.dt, bool(like.kd)), "lambda": rules.lambda_rule(process, like.dt)}
            found |= {name: like.replace(kp=kp, ki=ki, kd=kd) for name, (kp, ki, kd) in gains.items()}
        return {name: each for name, each in found.items() if hasattr(each, "linear")}

    @cached_property
    def performance(self) -> dict[str, Performance]:
        """The margins and responses of each of the `controllers`, on the model."""
        return {name: Performance.of(self.tuner, each) for name, each in self.controllers.items()}

    @property
    def keeps_margin(self) -> bool:
        """Whether the proposed gains keep the requested Ms on the model. Gains that were only kept may not."""
        return self.proposed is not None and self.tuner.margin(self.proposed).model >= 1 / self.request.max_sensitivity

    @property
    def improvement(self) -> float:
        """The share by which the proposed gains cut the summed error after a load, on the model. NaN if unknown."""
        if not {"present", "proposed"} <= self.performance.keys():
            return np.nan
        return 1 - self.performance["proposed"].load_error / (self.performance["present"].load_error or np.nan)

    @cached_property
    def feedforward(self) -> FeedforwardAdvice | None:
        """Feedforward designs for the proposed gains, if the model has a measured disturbance."""
        return self.feedforward_advice or (self.proposed and FeedforwardAdvice.of(self.tuner, self.proposed))

    @cached_property
    def gain_curve(self) -> GainCurve | None:
        """The plant's gain against the operating point, for a single loop with a nonlinear model."""
        return GainCurve.of(self.tuner)

    @cached_property
    def schedule(self) -> ScheduleAdvice | None:
        """The `gain_curve`, with a scheduled controller where the gain changes enough to matter."""
        rival = self.present if self.request.is_present_known and _may_stay(self.present, self.proposed) else None
        return ScheduleAdvice.of(self.tuner, self.gain_curve, self.proposed, rival) if self.gain_curve else None

    @cached_property
    def coupling(self) -> Coupling | None:
        """The relative gains and the pairing, for two loops or more."""
        if not 1 < self.model.ny == self.model.nu - self.model.disturbances <= MOST_LOOPS:
            return None
        return Coupling.of(self.model, self.present or self.proposed)

    def sections(self, units: Units = Units()) -> list[Section]:  # noqa: B008
        """Return the advice on coupling, feedforward and a schedule, and the gains to type in, where each applies."""
        inputs = channel_names(self.model)[1][: self.model.nu - self.model.disturbances]
        found = [self.coupling.section(units, self.processes)] if self.coupling else []
        found += [part.section(units) for part in (self.feedforward, self.schedule) if part]
        typed = None if self.kept else forms_section(self.proposed, inputs, units, self.request.firmware)
        if typed and self.schedule and self.schedule.controller:
            typed = replace(typed, title=f"{typed.title}, if the controller has no schedule")
        return [*found, typed] if typed else found

    def __repr__(self) -> str:
        lines = [
            f"{name.capitalize()}: {describe(self.controllers[name])}"
            for name in ("present", "proposed")
            if name in self.controllers
        ]
        if self.improvement > 0:
            lines.append(f"On the model, that cuts the summed error after a load by {self.improvement:.0%}.")
        return "\n\n".join(["\n".join(filter(None, [*lines, self.advice])), *map(str, self.sections())])


def _may_stay(present: Any, start: Any) -> bool:
    """Return whether the present controller is an answer to the request: it has no term that `start` lacks."""
    if present is None or type(present) is not type(start):
        return False
    return all(gains_of(start)[name].any() or not gain.any() for name, gain in gains_of(present).items())


def _retune_schedule(tuner: Tuner, present: ScheduledPID) -> Retuning:
    """Tune a schedule at each of its own points."""
    tuned = schedule_gains(tuner, None, present, present)
    if tuned is None or all(np.allclose(getattr(tuned, name), gain) for name, gain in gains_of(present).items()):
        return Retuning(present, True, "The present schedule is kept: no safe gains do better at all of its points.")
    return Retuning(tuned, False, "")
