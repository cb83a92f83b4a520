"""What a user can ask of the tuning."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from numpy.typing import ArrayLike

from closedloop_envs.checks import choice, positive
from metaici.recovery.firmware import Firmware

Focus = Literal["load", "setpoint", "both"]

# The weight of the error after a load, against that after a change of the setpoint.
LOAD_WEIGHTS = {"load": 0.9, "both": 0.5, "setpoint": 0.05}
FORMS = ("series", "klipper", "marlin")


class Request(NamedTuple):
    """The keywords of `tune` and `advise`.

    firmware: the printer firmware that runs the PID, whose filter and limits the gains must then suit.
    is_present_known: False if the present gains are only a rough guess, so that they cannot be kept.
    """

    terms: str | None = None
    focus: Focus | None = None
    max_sensitivity: float = 1.6
    seed: int = 0
    form: str | None = None
    setpoint: ArrayLike | None = None
    tracked: Sequence[int] | None = None
    load: float = 0.1
    effort: ArrayLike = 0.001
    steps: int | None = None
    firmware: Firmware | None = None
    is_present_known: bool = True

    def check(self) -> None:
        """Raise ValueError for a setting that is out of range."""
        if not positive("max_sensitivity", self.max_sensitivity) > 1:
            raise ValueError(f"max_sensitivity must be above 1, and is usually 1.2 to 2; got {self.max_sensitivity}.")
        choice("focus", self.focus or "load", *LOAD_WEIGHTS)
        choice("terms", self.terms or "PI", "P", "PI", "PID")
        choice("form", self.form or FORMS[0], *FORMS)
