"""An actuator that sticks or has play."""

from metaici._util.wording import plain
from metaici.diagnosis.findings import Finding
from metaici.diagnosis.signals import LoopSignals
from metaici.diagnosis.slips import find_slips
from metaici.estimation.valve import valve_of_loop


def actuator_fault(loop: LoopSignals) -> Finding | None:
    """Return a finding if the log shows slips, or if a faulty actuator explains it clearly better than a sound one."""
    if (slips := find_slips(loop)).is_convincing:
        sentence = (
            f"The actuator sticks: {slips.count} times, {loop.y_name} did not answer until {loop.u_name} had moved by "
            f"about {plain(slips.travel, 2)}, and then jumped."
        )
        return Finding("stiction", slips.travel, sentence)
    if (valve := valve_of_loop(loop.episodes)) is None:
        return None
    return Finding(valve.kind, valve.band if valve.kind == "stiction" else 2 * valve.band - valve.slip, str(valve))
