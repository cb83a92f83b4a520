"""An actuator that sticks or has play, found by its slips or by the search for a process model."""

import numpy as np

from metaici._util.errors import FitError
from metaici._util.wording import plain
from metaici.diagnosis.findings import Finding
from metaici.diagnosis.signals import LoopSignals
from metaici.diagnosis.slips import LEAST_TRAVEL, find_slips
from metaici.learners.contract import Job
from metaici.learners.process.learner import BoxJenkins
from metaici.models.model import Model
from metaici.models.transfer_functions import valves
from metaici.operators.process.actuator import Valve
from metaici.operators.process.operator import Process
from metaici.operators.weights import Weights


def actuator_fault(loop: LoopSignals, fitted: Model | None = None) -> Finding | None:
    """Return a finding if the log shows slips, or if a faulty actuator explains it clearly better than a sound one.

    fitted: a model of this very log. If it is a `Process`, its search has been made already.
    """
    # The friction of a servo under P or PD control is no fault, and belongs to its model.
    controllers = [episode.own_controller for episode in loop.episodes if episode.own_controller is not None]
    if loop.is_on_off or not np.ptp(loop.u) or any(not np.any(getattr(each, "ki", 0)) for each in controllers):
        return None
    if (slips := find_slips(loop)).is_convincing:
        sentence = (
            f"The actuator sticks: {slips.number} times, {loop.y_name} did not answer until {loop.u_name} had moved by "
            f"about {plain(slips.travel, 2)}, and then jumped."
        )
        return Finding("stiction", slips.travel, sentence)
    valve = fitted.valves().get(0) if fitted and isinstance(fitted.operator, Process) else _search_for_valve(loop)
    if valve is None or 2 * valve.band - valve.slip < LEAST_TRAVEL * loop.span:
        return None
    return valve_finding(valve, loop.u_name)


def valve_finding(valve: Valve, u_name: str) -> Finding:
    """Return the finding for a valve that a model has on this input."""
    if valve.kind == "backlash":
        play = float(2 * valve.band - valve.slip)
        sentence = f"The actuator has play: after each turn, {u_name} travels {plain(play, 2)} before it follows."
        return Finding("backlash", play, sentence)
    band, slip = plain(valve.band, 2), plain(valve.slip, 2)
    sentence = f"The actuator sticks: it holds until {u_name} is {band} away, and then jumps by {slip}."
    return Finding("stiction", float(valve.band), sentence)


def _search_for_valve(loop: LoopSignals) -> Valve | None:
    """Return the valve of the best process model of this log, in u's units.

    The learner is called directly, since `fit` would refuse a log that has no setpoint change.
    """
    try:
        return valves(BoxJenkins().fit(Weights.first(Process(), [loop.episodes], 0), loop.episodes, Job())).get(0)
    except FitError:
        return None
