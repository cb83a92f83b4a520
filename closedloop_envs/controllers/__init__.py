"""Built-in controllers. Each gives u = clip(r + C(setpoint, y), limits), with C the negative feedback.

A gain is a number (the same loop on every channel), a vector (one input, one entry per output) or an
(nu, ny) matrix. `limits` is (low, high), each a number or one value per input; None is no limit.
"""

from closedloop_envs.controllers.base import BuiltinController, is_builtin
from closedloop_envs.controllers.cascade import Cascade
from closedloop_envs.controllers.contract import check_controller, count_inputs, feedback, has_feedback
from closedloop_envs.controllers.gain import Gain
from closedloop_envs.controllers.linear import LinearController
from closedloop_envs.controllers.pid import PID
from closedloop_envs.controllers.policy import Policy, as_controller
from closedloop_envs.controllers.schedule import ScheduledPID

__all__ = [
    "PID",
    "BuiltinController",
    "Cascade",
    "Gain",
    "LinearController",
    "Policy",
    "ScheduledPID",
    "as_controller",
    "check_controller",
    "count_inputs",
    "feedback",
    "has_feedback",
    "is_builtin",
]
