"""Reading a model, a prior or a reduced model from a file of any format version."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from closedloop_envs.controllers import as_controller, check_controller, count_inputs
from closedloop_envs.system import Controller
from closedloop_envs.wrappers import Limited
from metaici._util import archive
from metaici._util.notes import NOTE_KINDS
from metaici.data.checks import Signature
from metaici.data.disturbances import widened
from metaici.learners.contract import Learner
from metaici.learners.registry import NAMES, built_in
from metaici.models.model import Model
from metaici.models.prior import Prior
from metaici.operators.contract import Operator
from metaici.operators.equations import Equations
from metaici.operators.weights import Weights
from metaici.systems.profile import Profile


def load(
    path: str | os.PathLike[str],
    *,
    controller: Controller | None = None,
    operator: Operator | None = None,
    learner: Learner | None = None,
) -> Any:
    """Read a file that `save` wrote, and return its `Model`, `Prior` or `ReducedModel`.

    path: a .safetensors file from this release or from any earlier one.
    controller, operator, learner: a file holds no code, so any of these that was a class of your own must be passed
        again. Leave out those that are built in.

    Raises ValueError if the file is damaged or needs a newer release.

        model = metaici.load("oven.safetensors")
    """
    kind, description, arrays = archive.read(path)
    if kind == "reduced":
        from metaici.reduced.files import rebuild

        return rebuild(description, arrays)
    if kind not in ("model", "prior"):
        raise ValueError(f"{os.fspath(path)} holds a {kind}, and not a model or a prior.")
    given = {"controller": as_controller(controller), "operator": operator, "learner": learner}
    parts = {role: _rebuild(role, description.get(role), part) for role, part in given.items()}
    weights = _weights(parts["operator"], arrays)
    signature = Signature(**description["signature"])
    if kind == "prior":
        if "sources" in weights.learned:  # Before version 3, all the sources had the operator's dead time.
            shared = np.tile(weights.operator.dead_times(signature.nu), (len(weights.learned["sources"]), 1))
            weights.learned.setdefault("dead_times", shared)
        return Prior(weights, signature, parts["learner"])
    extra, whole = description["disturbances"], parts["controller"]
    if whole is not None:
        driven = signature.nu - extra
        if extra and count_inputs(whole, signature.ny, driven) == driven:
            whole = widened(whole, signature.ny, driven, extra)
        check_controller(whole, *signature)
    alternatives, profiles = [], [Profile(**archive.group(arrays, "profile"))]
    for i, saved in enumerate(description.get("alternatives", ()), 1):
        own = archive.group(arrays, str(i))
        alternatives.append((saved["probability"], _weights(replace(parts["operator"], **saved["settings"]), own)))
        profiles.append(Profile(**archive.group(own, "profile")))
    kinds = description.get("note_kinds", ["lasting"] * len(description["notes"]))  # They came with version 6.
    notes = tuple(NOTE_KINDS[kind](note) for kind, note in zip(kinds, description["notes"], strict=True))
    weights = replace(weights, alternatives=tuple(alternatives))
    return Model(weights, signature, whole, profiles[0], notes, description["names"], extra, tuple(profiles[1:]))


def _tuples(value: Any) -> Any:
    """Turn JSON's lists back into tuples."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _weights(operator: Operator, arrays: dict[str, np.ndarray]) -> Weights:
    if isinstance(operator, Equations) and set(saved := archive.group(arrays, "params")) != set(operator.parameters):
        raise ValueError(f"The file has the parameters {list(saved)}, but {operator} has others. Pass the same ones.")
    return Weights(operator, *(archive.group(arrays, name) for name in ("params", "constants", "learned")))  # type: ignore[arg-type]


def _rebuild(role: str, saved: dict[str, Any] | None, given: Any) -> Any:
    """Return the controller, operator or learner that a file describes, or check the one that the user passed."""
    if saved is not None and "inner" in saved and not isinstance(given, Limited):
        low, high = saved["bounds"]
        return Limited(_rebuild(role, saved["inner"], given), tuple(low), tuple(high))
    if saved is not None and "settings" not in saved:
        if type(given).__name__ != saved["name"]:
            raise ValueError(
                f"This file was saved with your own {role}, a {saved['name']}; got {given!r}. "
                f"Pass it again: load(path, {role}={saved['name']}(...))."
            )
        # The dead time of `Equations` may have been estimated.
        return replace(given, delay=_tuples(saved["delay"])) if "delay" in saved else given
    if saved is not None and saved["name"] not in NAMES[role]:
        raise ValueError(f"This release has no {role} {saved['name']}, which the file needs. Upgrade metaici.")
    part = None if saved is None else built_in(role, saved["name"])(**saved["settings"])
    if given is not None and given != part:
        raise ValueError(f"The file's {role} is {part!r}, and cannot be replaced by {given!r}. Leave {role} out.")
    return part
