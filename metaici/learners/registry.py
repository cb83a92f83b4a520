"""The built-in parts, by the names under which files store them."""

from typing import Any

import metaici

NAMES = {
    "controller": ("Gain", "PID", "LinearController", "Cascade", "ScheduledPID"),
    "operator": ("StateSpace", "REN", "SchurKoopman", "Quadratic", "Network", "Sparse", "Process"),
    "learner": ("Context", "EmpiricalBayes", "MAML", "HybridMAML", "Minibatch", "BoxJenkins"),
}


def built_in(role: str, name: str) -> Any:
    """Return the built-in controller, operator or learner class of this name, or None."""
    return getattr(metaici, name) if name in NAMES[role] else None


def is_built_in(role: str, part: object) -> bool:
    """Return whether the object's class is a built-in one. A user's subclass of a built-in class is not."""
    return built_in(role, type(part).__name__) is type(part)
