"""The controller from which the search starts: the present one, with a first guess for whatever it lacks."""

from typing import Any

import numpy as np

from closedloop_envs.controllers import PID, Gain
from metaici.models.model import Model
from metaici.models.process import ProcessModel
from metaici.tuning import rules
from metaici.tuning.coupling import best_pairing, relative_gains, static_gains

# A new derivative is filtered over this share of its time.
FILTER = 0.125


def starting_controller(model: Model, present: Any, terms: str | None) -> Any:
    """Return the present controller with the `terms` "P", "PI" or "PID", or a new PI where there is none."""
    if terms is None and present is not None:
        return present
    if present is None and terms in (None, "PI") and model.ny == model.nu - model.disturbances > 1:
        return _paired_loops(model)
    if (model.ny, model.nu - model.disturbances) != (1, 1):
        raise ValueError(
            "Only a single loop can be given other terms, and only a plant with as many inputs as outputs can be "
            "tuned afresh. Give its controller."
        )
    process = model.process_model()
    if isinstance(present, Gain):
        present = PID(present.k, dt=model.dt, limits=present.settings()["limits"])
    if present is None:
        present = PID(_first_pi(process, model.dt)[0], dt=model.dt, derivative_on="measurement")
    if not isinstance(present, PID):
        raise ValueError(f"Only a PID or a Gain can be given other terms; got {present!r}.")
    terms, (kp, ki) = terms or "PI", _first_pi(process, model.dt)
    gain = present.kp.item() or np.sign(present.ki.item()) * abs(kp)
    changes: dict[str, Any] = {"kp": gain, "ki": (present.ki.item() or gain * ki / kp) * ("I" in terms)}
    changes["kd"] = present.kd.item() * ("D" in terms)
    if "D" in terms and not changes["kd"]:
        pid_p, _, pid_d = rules.simc(process, model.dt, derivative=True)
        time = pid_d / pid_p + (process.dead_time + model.dt / 2) / 3
        # On the error, a new derivative would kick the valve at each change of the setpoint.
        changes |= {
            "kd": gain * time,
            "derivative_filter": float(f"{FILTER * time:.2g}"),
            "derivative_on": "measurement",
        }
    return present.replace(**changes)


def _first_pi(process: ProcessModel, dt: float) -> tuple[float, float]:
    """Return kp and ki by SIMC. An unstable plant first moves against its static gain, which sets the sign."""
    sign = np.prod(np.where(process.time_constants < 0, -1, 1))
    kp, ki, _ = rules.simc(process, dt)
    return sign * kp, sign * ki


def _paired_loops(model: Model) -> PID:
    """Return a slow PI for each output, on the input that the relative gain array suggests."""
    kp, ki = np.zeros((2, model.ny, model.ny))
    for output, input in enumerate(best_pairing(relative_gains(static_gains(model)))):
        kp[input, output], ki[input, output] = _first_pi(model.process_model(output=output, input=input), model.dt)
    return PID(kp / 2, ki / 4, dt=model.dt)
