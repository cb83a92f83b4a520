"""Saving and loading models and priors."""

import os
from dataclasses import asdict
from typing import Any

from closedloop_envs.controllers import check_controller, count_inputs
from closedloop_envs.system import Controller
from closedloop_envs.wrappers import Limited
from metaici._util import archive
from metaici.data.checks import Signature
from metaici.data.disturbances import Widened, widened
from metaici.learners.contract import Learner
from metaici.models.model import Model
from metaici.models.prior import Prior
from metaici.models.registry import NAMES, built_in, is_built_in
from metaici.operators.contract import Operator, Weights
from metaici.systems.profile import Profile


def save(thing: Model | Prior, path: str | os.PathLike[str]) -> None:
    """See `Model.save` and `Prior.save`."""
    weights = thing.weights
    description = {"signature": thing.signature._asdict(), "operator": _describe("operator", weights.operator)}
    arrays = archive.prefixed(params=weights.params, constants=weights.constants, learned=weights.learned)
    if isinstance(thing, Prior):
        archive.write(path, "prior", description | {"learner": _describe("learner", thing.learner)}, arrays)
    else:
        own = {name: getattr(thing, name) for name in ("notes", "names", "disturbances")}
        own["controller"] = _describe("controller", _unwrapped(thing.controller))
        archive.write(path, "model", description | own, arrays | archive.prefixed(profile=asdict(thing.profile)))


def load(
    path: str | os.PathLike[str],
    *,
    controller: Controller | None = None,
    operator: Operator | None = None,
    learner: Learner | None = None,
) -> Any:
    """The model or prior in a file. A file holds no code, so pass any part of your own again."""
    kind, description, arrays = archive.read(path)
    if kind == "reduced":
        from metaici.reduced.files import rebuild

        return rebuild(description, arrays)
    if kind not in ("model", "prior"):
        raise ValueError(f"{os.fspath(path)} holds a {kind}, and not a model or a prior.")
    given = {"controller": controller, "operator": operator, "learner": learner}
    parts = {role: _rebuild(role, description.get(role), part) for role, part in given.items()}
    weights = Weights(parts["operator"], *(archive.group(arrays, name) for name in ("params", "constants", "learned")))
    signature = Signature(**description["signature"])
    if kind == "prior":
        return Prior(weights, signature, parts["learner"])
    extra, whole = description["disturbances"], parts["controller"]
    if whole is not None:
        driven = signature.nu - extra
        if extra and count_inputs(whole, signature.ny, driven) == driven:
            whole = widened(whole, signature.ny, driven, extra)
        check_controller(whole, *signature)
    profile = Profile(**archive.group(arrays, "profile"))
    return Model(weights, signature, whole, profile, tuple(description["notes"]), description["names"], extra)


def _unwrapped(controller: Controller | None) -> Controller | None:
    return controller.controller if isinstance(controller, Widened) else controller


def _describe(role: str, part: Any) -> dict[str, Any] | None:
    if part is None:
        return None
    name = type(part).__name__
    if isinstance(part, Limited):  # `ClosedLoop` put it around the user's own, which is all that the user has.
        return {"name": name, "inner": _describe(role, part.controller), "bounds": [part.low, part.high]}
    if not is_built_in(role, part):
        return {"name": name}
    return {"name": name, "settings": part.settings() if role == "controller" else asdict(part)}


def _rebuild(role: str, saved: dict[str, Any] | None, given: Any) -> Any:
    if saved is not None and "inner" in saved and not isinstance(given, Limited):
        low, high = saved["bounds"]
        return Limited(_rebuild(role, saved["inner"], given), tuple(low), tuple(high))
    if saved is not None and "settings" not in saved:
        if type(given).__name__ != saved["name"]:
            raise ValueError(
                f"This file was saved with your own {role}, a {saved['name']}; got {given!r}. "
                f"Pass it again: load(path, {role}={saved['name']}(...))."
            )
        return given
    if saved is not None and saved["name"] not in NAMES[role]:
        raise ValueError(f"This release has no {role} {saved['name']}, which the file needs. Upgrade metaici.")
    part = None if saved is None else built_in(role, saved["name"])(**saved["settings"])
    if given is not None and given != part:
        raise ValueError(f"The file's {role} is {part!r}, and cannot be replaced by {given!r}. Leave {role} out.")
    return part
