"""A PID's gains in the forms and units in which controllers take them."""

from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.controllers import PID, Cascade
from metaici.recovery.firmware import Firmware
from metaici.tuning.search import gains_of
from metaici.tuning.sections import Section, number


class Units(NamedTuple):
    """How a controller takes its gains. With the (y, u) `spans`, the proportional band is given too.

    assumed: whether the log's time column states no unit, so that every time rests on its being seconds.
    """

    minutes: bool = False
    spans: tuple[float, float] | None = None
    assumed: bool = False

    @property
    def seconds(self) -> float:
        """The number of seconds in the unit of time."""
        return 60.0 if self.minutes else 1.0

    @property
    def time(self) -> str:
        """The name of the unit of time."""
        return ("min" if self.minutes else "s") + " (assumed)" * self.assumed


def forms(controller: Any, units: Units) -> dict[str, Any]:
    """Return the gains in parallel form and, for one loop, in standard form: Kc (e + integral(e) / Ti + Td de/dt)."""
    found: dict[str, Any] = {}
    for name, gain in gains_of(controller).items():
        found[name] = gain * units.seconds ** {"ki": 1, "kd": -1}.get(name[-2:], 0)
    if isinstance(controller, PID) and all(gain.size == 1 for gain in found.values()):
        found = {name: gain.item() for name, gain in found.items()}
        kp, ki, kd = found.values()
        if kp:
            found |= {"kc": kp, "ti": kp / ki if ki else np.inf, "td": kd / kp}
            found |= {"band": _band(kp, units.spans)} if units.spans else {}
        found["derivative_filter"] = controller.derivative_filter / units.seconds * bool(kd)
    return found


def series(kc: float, ti: float, td: float) -> tuple[float, float, float] | None:
    """Return Kc, Ti and Td of Kc (1 + 1 / (Ti s)) (1 + Td s), from those of the standard form.

    Returns None if Ti < 4 Td, since the PID's zeros are then complex.
    """
    if not 4 * td / ti <= 1 + 1e-9:
        return None
    factor = (1 + np.sqrt(max(1 - 4 * td / ti, 0))) / 2
    return kc * factor, ti * factor, td / factor


def single_loops(controller: Any, names: list[str]) -> dict[str, tuple[float, float, float]]:
    """Return kp, ki and kd of each single PID loop in a controller, by a label. `names` are those of its inputs.

    A cascade has an outer and an inner loop. A matrix of gains has a loop for each input that follows one output alone.
    """
    if isinstance(controller, Cascade):
        loops = {role: single_loops(getattr(controller, role), [""]) for role in ("outer", "inner")}
        return {f"{role} {label}".strip(): gains for role, own in loops.items() for label, gains in own.items()}
    if not isinstance(controller, PID):
        return {}
    columns = max(np.shape(k)[-1] if k.ndim else len(names) for k in (controller.kp, controller.ki, controller.kd))
    rows = zip(names if len(names) > 1 else [""], controller.gains(columns).swapaxes(0, 1), strict=True)
    return {name: tuple(row.sum(axis=1).tolist()) for name, row in rows if row.any(axis=0).sum() == 1}


def forms_section(controller: Any, inputs: list[str], units: Units, firmware: Firmware | None) -> Section | None:
    """Return the controller's gains in every form that can be typed in, or None if it has no single PID loop."""
    loops = {label: gains for label, gains in single_loops(controller, inputs).items() if gains[0]}
    if not loops:
        return None
    table = [["", "Kc", f"Ti, {units.time}", "Repeats per minute", f"Td, {units.time}"]]
    spans, data, sentences = units.spans if len(loops) == 1 else None, {}, []
    table[0] += ["Kc, % per %", "Proportional band, %"] * bool(spans)
    for label, (kp, ki, kd) in loops.items():
        standard = kp, kp / ki if ki else np.inf, kd / kp
        found: dict[str, Any] = {"standard": standard, "series": series(*standard)}
        for form, gains in found.items():
            if gains is None:
                if firmware is None:
                    sentences.append(
                        f"These {label + ' ' * bool(label)}gains have no series form, as Ti is under 4 Td. "
                        "For a controller in series form, tune again with form='series'."
                    )
                continue
            kc, ti, td = gains
            row = {"kc": kc, "ti": ti / units.seconds, "repeats_per_minute": 60 / ti, "td": td / units.seconds}
            row |= {"kc_percent": kc * spans[0] / spans[1], "band": _band(kc, spans)} if spans else {}
            found[form] = row
            if kd * ki or form == "standard":  # Without both terms, the two forms are the same.
                name = f"{form} form" if kd * ki else "standard or series form"
                cells = ["none" if np.isinf(value) else number(value) for value in row.values()]
                table.append([f"{label}, {name}" if label else name.capitalize(), *cells])
        data[label or "loop"] = found
    if not spans and firmware is None:
        sentences.append(
            "Kc is in units of u per unit of y. If the controller works in percent of span, multiply it by the span "
            "of y over that of u."
        )
    paste = ""
    if firmware is not None and len(loops) == 1:
        gains = next(iter(loops.values()))
        paste, data[firmware.name] = firmware.lines(*gains), firmware.settings(*gains)
        sentences.append(firmware.instruction)
    return Section("forms", "The gains to type in", sentences, table, paste, data)


def _band(kc: float, spans: tuple[float, float]) -> float:
    """Return the proportional band in percent, from the spans of y and u."""
    return 100 * spans[1] / spans[0] / abs(kc)
