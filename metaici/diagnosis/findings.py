"""The kinds of fault that a loop can have, and what to do about each."""

from typing import NamedTuple

_SERVICE = "Have the actuator serviced. Retuning will not cure this."
# What to do about each kind of finding. The worst kind comes first.
ACTIONS = {
    "frozen sensor": "Check the sensor, its wiring and its range.",
    "stiction": _SERVICE,
    "backlash": _SERVICE,
    "aggressive": "Retune the controller with lower gains.",
    "oscillation": "Find the source of the swing.",
    "saturation": "Check the actuator's size, its supply and the setpoint.",
    "manual": "Find out why the loop is not left in automatic.",
    "sluggish": "Retune the controller with higher gains.",
    "noisy sensor": "Filter the measurement, or find the source of its noise.",
}
KINDS = tuple(ACTIONS)
ACTUATOR_FAULTS = ("stiction", "backlash")
# The faults that make a loop swing by itself.
CAUSES_OF_OSCILLATION = (*ACTUATOR_FAULTS, "aggressive")


class Finding(NamedTuple):
    """One fault of a loop.

    kind: "frozen sensor", "stiction", "backlash", "aggressive", "oscillation", "saturation", "manual", "sluggish" or
        "noisy sensor".
    size: in seconds and the log's units. For a frozen sensor it is the time, and for an oscillation the period. For
        stiction it is how far u moves before the actuator slips, and for backlash the play. For saturation and manual
        it is the share of the time. For aggressive tuning it is Ms, and for sluggish tuning the present error divided
        by that under good gains. For a noisy sensor it is the noise's standard deviation.
    sentence: the finding in words.
    """

    kind: str
    size: float
    sentence: str

    @property
    def action(self) -> str:
        """What to do about this kind of fault, in a sentence or two."""
        return ACTIONS[self.kind]

    @property
    def rank(self) -> int:
        """The place of this kind of fault among all kinds, from 0 for the worst."""
        return KINDS.index(self.kind)

    def __str__(self) -> str:
        return self.sentence
