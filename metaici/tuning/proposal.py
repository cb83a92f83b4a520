"""Present and proposed gains side by side, with the textbook rules for comparison."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.controllers import PID, Gain
from metaici.control.measured import narrowed
from metaici.models.model import Model
from metaici.models.process import ProcessModel
from metaici.tuning import rules
from metaici.tuning.performance import Performance
from metaici.tuning.search import Focus, Tuner, UnsafeError

# A new derivative is filtered over this share of its time.
FILTER = 0.125


class Request(NamedTuple):
    """terms: "P", "PI" or "PID", and by default those of the present controller. The rest is as in `tune`."""

    terms: str | None = None
    focus: Focus = "load"
    max_sensitivity: float = 1.6
    seed: int = 0


@dataclass(frozen=True, eq=False)
class Proposal:
    """`proposed` is None if no safe gains were found, and `advice` then says why."""

    tuner: Tuner
    request: Request
    process: ProcessModel | None  # for one input and one output
    present: Any
    proposed: Any
    advice: str

    @classmethod
    def of(cls, model: Model, request: Request, present: Any = None) -> "Proposal":
        """For the model's own controller, or another. A single loop needs none."""
        present, process = narrowed(model.controller, model) if present is None else present, None
        if (model.ny, model.nu - model.disturbances) == (1, 1):
            with suppress(ValueError):
                process = model.process_model()
        start = _start(model, present, process, request.terms)
        tuner = Tuner.of(model, start, seed=request.seed)
        try:
            proposed = tuner.best(start, request.max_sensitivity, request.focus)
        except UnsafeError as error:
            return cls(tuner, request, process, present, None, str(error))
        return cls(tuner, request, process, present, proposed, tuner.advice(proposed, request.max_sensitivity))

    @cached_property
    def controllers(self) -> dict[str, Any]:
        """Those of "present", "proposed", "SIMC" and "lambda" that there are."""
        found, like, process = {"present": self.present, "proposed": self.proposed}, self.proposed, self.process
        if isinstance(like, PID) and like.ki.any() and process and rules.applies(process):
            gains = {"SIMC": rules.simc(process, like.dt, bool(like.kd)), "lambda": rules.lambda_rule(process, like.dt)}
            found |= {name: like.replace(kp=kp, ki=ki, kd=kd) for name, (kp, ki, kd) in gains.items()}
        return {name: each for name, each in found.items() if hasattr(each, "linear")}

    @cached_property
    def performance(self) -> dict[str, Performance]:
        """Of each of the `controllers`."""
        return {name: Performance.of(self.tuner, each) for name, each in self.controllers.items()}


def _start(model: Model, present: Any, process: ProcessModel | None, terms: str | None) -> Any:
    """The present controller, with a first guess for each term that it lacks, and without those not asked for."""
    if terms is None and present is not None:
        return present
    if process is None:
        raise ValueError("Only a loop with one input and one output can be tuned afresh. Give its controller.")
    if isinstance(present, Gain):
        present = PID(present.k, dt=model.dt, limits=present.settings()["limits"])
    if present is None:
        # The inputs of an unstable model act against its gain in the end, but with it at first.
        sign = np.prod(np.sign(process.time_constants + (process.time_constants == 0)))
        present = PID(sign * rules.simc(process, model.dt)[0], dt=model.dt, derivative_on="measurement")
    if not isinstance(present, PID):
        raise ValueError(f"Only a PID or a Gain can be given other terms; got {present!r}.")
    terms, (kp, ki, _), (pid_p, _, pid_d) = (
        terms or "PI",
        rules.simc(process, model.dt),
        rules.simc(process, model.dt, True),
    )
    gain = present.kp.item() or np.sign(present.ki.item()) * abs(kp)
    changes: dict[str, Any] = {"kp": gain, "ki": (present.ki.item() or gain * ki / kp) * ("I" in terms)}
    changes["kd"] = present.kd.item() * ("D" in terms)
    if "D" in terms and not changes["kd"]:
        time = pid_d / pid_p + (process.dead_time + model.dt / 2) / 3
        # On the error, a new derivative would kick the valve at each change of the setpoint.
        changes |= {
            "kd": gain * time,
            "derivative_filter": float(f"{FILTER * time:.2g}"),
            "derivative_on": "measurement",
        }
    return present.replace(**changes)
