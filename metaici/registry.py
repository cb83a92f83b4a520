"""The built-in parts, by the names under which files store them."""

from typing import Any

from closedloop_envs import PID, Gain, LinearController
from metaici.learning.context import Context
from metaici.learning.maml import MAML
from metaici.operators.ren import REN
from metaici.operators.state_space import StateSpace


def _named(*classes: type) -> dict[str, Any]:
    return {cls.__name__: cls for cls in classes}


CONTROLLERS = _named(Gain, PID, LinearController)
OPERATORS = _named(StateSpace, REN)
LEARNERS = _named(Context, MAML)
