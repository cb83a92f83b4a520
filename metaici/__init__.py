"""Learn a plant's open-loop dynamics from closed-loop data, with a prior meta-learned from similar plants."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from closedloop_envs import PID, Gain, LinearController

__version__ = "0.1.0"

if TYPE_CHECKING:
    from metaici.certificate import Certificate
    from metaici.control.env import make_env
    from metaici.data.collect import collect, sample_transitions
    from metaici.data.episode import Episode
    from metaici.errors import FitError, FitWarning
    from metaici.evaluation import fit_percent
    from metaici.files import load
    from metaici.fitting import fit, meta_fit
    from metaici.learning.context import Context
    from metaici.learning.maml import MAML
    from metaici.loops import close_loop, open_loop
    from metaici.model import Model
    from metaici.operators.conformance import check_operator
    from metaici.operators.contract import Operator
    from metaici.operators.ren import REN
    from metaici.operators.state_space import StateSpace
    from metaici.prior import Prior

# Modules load on first use, so that a program pays only for the libraries that it needs.
_MODULES = {
    "Certificate": "certificate",
    "Context": "learning.context",
    "Episode": "data.episode",
    "FitError": "errors",
    "FitWarning": "errors",
    "MAML": "learning.maml",
    "Model": "model",
    "Operator": "operators.contract",
    "Prior": "prior",
    "REN": "operators.ren",
    "StateSpace": "operators.state_space",
    "check_operator": "operators.conformance",
    "close_loop": "loops",
    "collect": "data.collect",
    "fit": "fitting",
    "fit_percent": "evaluation",
    "load": "files",
    "make_env": "control.env",
    "meta_fit": "fitting",
    "open_loop": "loops",
    "sample_transitions": "data.collect",
}

__all__ = ["PID", "Gain", "LinearController", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'metaici' has no attribute {name!r}")
    return getattr(import_module(f"metaici.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
