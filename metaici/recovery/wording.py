"""Control laws, and the differences between them, in words."""

from typing import Any

import numpy as np

from closedloop_envs.controllers import PID, Cascade, Gain, ScheduledPID, is_builtin
from closedloop_envs.controllers.feedforward import SETTINGS as LEAD_LAG
from metaici._util.wording import listed, plain
from metaici.data.repeats import is_switched, oversampling
from metaici.recovery.trials import Trial

# Gains within this share of each other are the same law. A sensor's curvature moves them by a few percent.
SAME = 0.1


def short(value: Any) -> str:
    """Return a setting with four digits."""
    if value is None or isinstance(value, str):
        return repr(value)
    if np.size(value) == 1:
        return f"{np.asarray(value).item():.4g}" if np.isfinite(value).all() else "None"
    return f"[{', '.join(map(short, value))}]"


def describe(controller: Any) -> str:
    """Return a PID as a call with four digits and no defaults, and any other controller as it prints."""
    if type(controller) is Cascade:
        loops = ", ".join(map(describe, (controller.outer, controller.inner)))
        return f"Cascade({loops}, inner_output={controller.inner_output})"
    if type(controller) not in (PID, ScheduledPID):
        return repr(controller)
    settings = ", ".join(f"{name}={short(value)}" for name, value in controller.chosen_settings().items())
    return f"{type(controller).__name__}({settings})"


def in_words(controller: Any) -> str:
    """Return a controller's kind and its chosen settings as a phrase, such as "PID with kp 2 and ki 0.1"."""
    if type(controller) is Cascade:
        return f"cascade of an outer {in_words(controller.outer)}, and an inner {in_words(controller.inner)}"
    kinds: dict[type, str] = {PID: "PID", ScheduledPID: "scheduled PID", Gain: "proportional controller"}
    if type(controller) not in kinds:
        return "linear controller" if is_builtin(controller) else "controller of the user's own"
    settings = {name: value for name, value in controller.chosen_settings().items() if name != "dt"}
    parts = [f"{name.replace('_', ' ')} {_setting_in_words(name, value)}" for name, value in settings.items()]
    return f"{kinds[type(controller)]} with {listed(parts)}"


def _setting_in_words(name: str, value: Any) -> str:
    """Return the value of one setting of a controller, without exponents or Python's literals."""
    if name == "limits":
        return " to ".join(_setting_in_words("", bound) for bound in value)
    if value is None or isinstance(value, str):
        return (value or "none").replace("_", " ")
    if np.size(value) == 1:
        return plain(float(np.asarray(value).item()), 4)
    return f"({'; '.join(_setting_in_words('', part) for part in value)})"


def requirements(trial: Trial, negligible: float = 0.0) -> list[str]:
    """Return what a trial assumes beyond its controller. A bias below `negligible` of u's spread is left out."""
    parts = []
    if trial.shift:
        rows = f"{abs(trial.shift)} row{'s' * (abs(trial.shift) > 1)} {'late' if trial.shift > 0 else 'early'}"
        parts.append(f"u is logged {rows} (read the log with u_shift={trial.shift})")
    if np.any(np.abs(trial.bias) > negligible * trial.scale):
        parts.append(f"a bias of {short(trial.bias)} is added to the output (add it to r)")
    return parts


def changes(given: Any, rival: Trial) -> list[str]:
    """Return how a rival's law differs from the given controller, where it does by more than a little."""
    found, ny = rival.controller, rival.records[0].y.shape[1]
    if found is given:
        parts = ["the sign is reversed"] * (rival.gain < 0)
        parts += [f"the gain is {abs(rival.gain):.3g} times the given one"] * _differ(abs(rival.gain), 1)
        name = "kp" if isinstance(given, PID) else "k"
        if parts and isinstance(given, PID | Gain) and is_builtin(given):
            parts[-1] += f" ({name}={short(getattr(given, name) * rival.gain)}, not {short(getattr(given, name))})"
        return parts
    if not is_builtin(given) or not isinstance(found, PID):
        return []
    if isinstance(given, Gain):
        given = PID(given.k, dt=found.dt, limits=given.settings()["limits"])
    if not isinstance(given, PID):
        return []

    parts = _gain_changes(given, found, ny)
    u = np.concatenate([record.u for record in rival.records])
    old, new = given.bounds(ny), found.bounds(ny)
    if np.any(np.where(np.isfinite(new), ~np.isclose(old, new), [u.min(axis=0) < old[0], u.max(axis=0) > old[1]])):
        parts.append(f"the limits are {short(found.limits)}")
    shown = {"derivative_on": found.kd.any(), "anti_windup": found.ki.any() and found.limits is not None}
    parts += [f"{n} is {getattr(found, n)!r}" for n in shown if shown[n] and getattr(found, n) != getattr(given, n)]
    # A filter's effect depends on its time plus dt, so a fraction of a sample is a small change.
    if (
        found.kd.any()
        and abs(np.log((found.derivative_filter + found.dt) / (given.derivative_filter + found.dt))) > 0.7
    ):
        parts.append(f"derivative_filter is {short(found.derivative_filter)}")
    for name in (
        *LEAD_LAG,
        "setpoint_weight",
        "setpoint_rate",
        "measurement_filter",
        "dead_band",
        "rate_limit",
        "feedforward",
    ):
        old, new = getattr(given, name), getattr(found, name)
        if (old is None) != (new is None) or (old is not None and _differ(np.ravel(old), np.ravel(new))):
            parts.append(f"{name} is {short(new)}")
    return parts


def _gain_changes(given: PID, found: PID, ny: int) -> list[str]:
    old, new = (dict(zip(("kp", "ki", "kd"), pid.gains(ny), strict=True)) for pid in (given, found))
    moved = [name for name in old if _differ(old[name], new[name])]
    parts = [f"{name} is {short(new[name])} (not {short(old[name])})" for name in moved]
    if any(np.sum(old[name] * new[name]) < 0 for name in moved):
        return [*parts[:-1], f"{parts[-1]}: the sign is reversed"]
    # A law that computes with f dt has f times the ki, and 1 / f times the kd.
    pairs = [(new["ki"], old["ki"]), (old["kd"], new["kd"])]
    factors = [np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs if a.any() and b.any()]
    if parts and factors and "kp" not in moved and _differ(factors[0], 1) and np.ptp(np.log(factors)) < 2 * SAME:
        period = np.mean(factors) * found.dt
        parts[-1] += f", as when the law computes with a sample time of {period:.2g} in place of {found.dt:.3g}"
    return parts


def slower_than_log(period: int, dt: float) -> str:
    """Say what to do about a u that is updated once in `period` rows."""
    return (
        f"u changes only once in {period} rows. If the controller runs that slowly, read the log with "
        f"resample={period * dt:.4g}."
    )


def suspicion(u: np.ndarray, errors: np.ndarray, dt: float) -> str:
    """Return the likely cause of errors in u that no law removes, from how they are spread over the rows."""
    if is_switched(u) and np.ptp(u):
        return "u only switches between fixed values, as under on/off control. Keep the log's sample time."
    if (times := oversampling(u)) > 1:
        return slower_than_log(times, dt)
    total = np.cumsum((errors**2).sum(axis=1))
    start, stop = np.searchsorted(total, np.array([0.02, 0.98]) * total[-1])
    if stop - start < 0.6 * len(u):
        return (
            f"Nearly all of the error is in rows {start} to {stop} of the episode. If the loop was in manual there, "
            "name the mode column; if it was retuned, or an override took the actuator, split the log."
        )
    return (
        "Check that the columns are the controller's own signals, that the loop was in auto, that any feedforward is "
        "given as r, and that the log is as fast as the controller."
    )


def _differ(a: Any, b: Any) -> bool:
    return bool(np.linalg.norm(np.subtract(a, b)) > SAME * max(np.linalg.norm(a), np.linalg.norm(b)))
