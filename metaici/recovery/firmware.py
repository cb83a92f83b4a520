"""The heater PIDs of the 3D-printer firmwares Klipper and Marlin: their laws, their units, and their gains in a log.

Both run a parallel PID whose gains are for an output of 0 to 255, with time in seconds and a filtered derivative on the
measurement. Klipper logs that output as `pwm`, from 0 to 1. Marlin drops its last bit, and logs `@` from 0 to 127.
The sources are Klipper's klippy/extras/heaters.py and Marlin's Marlin/src/module/temperature.h and temperature.cpp.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from closedloop_envs.controllers import PID

FULL_OUTPUT = 255.0
# The time between two steps of each PID, in seconds. Marlin's depends a little on the board.
KLIPPER_PERIOD, MARLIN_PERIOD = 0.3, 0.16
# Marlin's PID_K1: the share of its derivative term that it keeps at each step.
MARLIN_SMOOTHING = 0.95
# The G-code that sets the gains of each of Marlin's heaters, by the letter before the @.
MARLIN_CODES = {"": "M301", "B": "M304", "C": "M309"}


@dataclass(frozen=True)
class Firmware:
    """The PID of one heater.

    name: "klipper" or "marlin".
    heater: Klipper's name of the heater, or the G-code that sets its gains in Marlin. Empty if it is not known.
    full_power: the logged u at an output of 255.
    derivative_lag: how long the derivative's filter delays its signal, in seconds.
    max_power: the share of full power that the heater may use.
    gains: Kp, Ki and Kd in the firmware's own units, if the log states them.
    """

    name: str
    heater: str
    full_power: float
    derivative_lag: float
    max_power: float = 1.0
    gains: tuple[float, ...] | None = None

    @classmethod
    def of(cls, names: Mapping[str, Sequence[str]], form: str | None, highest_u: float) -> "Firmware | None":
        """Return the firmware that `form` names, or else the one that the names of a log's columns show, or None.

        Raises ValueError if `form` names one, and the log's highest u is not in that firmware's units.
        """
        y, u = (" ".join(names.get(role, ())) for role in ("y", "u"))
        section, column = re.fullmatch(r"(\w+)\.pwm", u), re.fullmatch(r"([BC]?)@(\d*)", u)
        if form == "klipper" or (form is None and section and y == f"{section[1]}.temp"):
            found = cls("klipper", section[1] if section else "", 1.0, 1.0 - KLIPPER_PERIOD / 2)
        elif form == "marlin" or (form is None and column):
            code = MARLIN_CODES[column[1]] + f" E{column[2]}" * bool(column[2]) if column else ""
            lag = MARLIN_PERIOD * (MARLIN_SMOOTHING / (1 - MARLIN_SMOOTHING) + 0.5)
            found = cls("marlin", code, FULL_OUTPUT / 2, lag)
        else:
            return None
        if found.full_power / 100 < highest_u <= 1.001 * found.full_power:
            return found
        if form is None:
            return None
        raise ValueError(
            f"form={form!r} needs u as that firmware logs it, from 0 to {int(found.full_power)}; this u reaches "
            f"{highest_u:g}. Rescale the column."
        )

    def as_logged(self, text: str) -> "Firmware":
        """Return the firmware with the last settings of this heater that the text of its log states, if any.

        Klipper writes its whole configuration at each start. Marlin echoes its gains at M503.
        """
        if self.name == "marlin":
            code, _, hotend = self.heater.partition(" ")
            index = f" {hotend}" if hotend not in ("", "E0") else "(?: E0)?"
            stated = re.findall(rf"\b{code}{index} P(\d+\.?\d*) I(\d+\.?\d*) D(\d+\.?\d*)", text) if code else []
            return replace(self, gains=tuple(map(float, stated[-1]))) if stated else self
        dump = text.rpartition("===== Config file =====")[2].partition("=======================")[0]
        header = rf"^\[(?:heater_generic )?{re.escape(self.heater)}\]\s*$"
        if not (block := re.search(header + r"(?s:(.*?))(?=^\[|\Z)", dump, re.MULTILINE)):
            return self
        settings = {key.lower(): value for key, value in re.findall(r"^(\w+) *[=:] *(\S+)", block[1], re.MULTILINE)}
        try:
            gains = tuple(float(settings[f"pid_k{term}"]) for term in "pid")
            smooth_time, max_power = (float(settings.get(key, 1.0)) for key in ("smooth_time", "max_power"))
        except (KeyError, ValueError):
            return self
        lag = max(smooth_time, KLIPPER_PERIOD) - KLIPPER_PERIOD / 2
        return replace(
            self, gains=gains if settings.get("control") == "pid" else None, derivative_lag=lag, max_power=max_power
        )

    def controller(self, dt: float) -> PID | None:
        """Return the PID with the stated gains, in the units of the log and at its sample time; or None."""
        if self.gains is None:
            return None
        kp, ki, kd = (gain * self.full_power / FULL_OUTPUT for gain in self.gains)
        return self.running(PID(kp, ki, kd, dt=dt))

    def running(self, pid: PID) -> PID:
        """Return the gains of `pid` with the firmware's own filter, limits and anti-windup."""
        is_klippers = (self.name, pid.derivative_on, pid.anti_windup) == ("klipper", "measurement", "conditional")
        if is_klippers and self.gains is None:  # It may hold a smooth_time or max_power that is not known here.
            return pid
        return PID(
            pid.kp,
            pid.ki,
            pid.kd,
            dt=pid.dt,
            limits=(0, self.full_power * self.max_power),
            derivative_on="measurement",
            derivative_filter=max(self.derivative_lag - pid.dt / 2, 0),  # A difference lags by half a sample itself.
            anti_windup="conditional" if self.name == "klipper" else "clamp",
        )

    def settings(self, kp: float, ki: float, kd: float) -> dict[str, float]:
        """Return gains that are in the units of the log in the firmware's own units, under its names for them."""
        keys = ("pid_Kp", "pid_Ki", "pid_Kd") if self.name == "klipper" else ("P", "I", "D")
        return {key: gain * FULL_OUTPUT / self.full_power for key, gain in zip(keys, (kp, ki, kd), strict=True)}

    def lines(self, kp: float, ki: float, kd: float) -> str:
        """Return the configuration or the G-code that sets these gains, which are in the units of the log."""
        settings = self.settings(kp, ki, kd).items()
        if self.name == "klipper":
            return "\n".join(["control: pid", *(f"{key}: {value:.3f}" for key, value in settings)])
        return " ".join([self.heater or "M301", *(f"{key}{value:.3f}" for key, value in settings)])

    @property
    def instruction(self) -> str:
        """A sentence on where `lines` go."""
        if self.name == "klipper":
            return (
                f"For Klipper, put these lines in the section of {self.heater or 'the heater'} in printer.cfg, and "
                "remove any saved copy of them from the SAVE_CONFIG block at the end of that file:"
            )
        return (
            "For Marlin, send this line" + ", with M304 for a bed" * (not self.heater) + ", and then M500 to store it:"
        )
