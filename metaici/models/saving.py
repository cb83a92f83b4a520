"""Writing models and priors to files. `metaici.loading` reads them."""

import os
from dataclasses import asdict
from typing import Any

import numpy as np

from closedloop_envs.wrappers import Limited
from metaici._util import archive
from metaici._util.notes import NOTE_KINDS
from metaici.data.checks import Signature
from metaici.data.disturbances import Widened
from metaici.learners.contract import Learner
from metaici.learners.registry import is_built_in
from metaici.models.base import LearnedPlant
from metaici.operators.equations import Equations
from metaici.operators.weights import Weights


def save_model(model: LearnedPlant, path: str | os.PathLike[str]) -> None:
    """Write a model to a file. The arrays of its i-th alternative structure are stored under "i/"."""
    controller = model.controller.controller if isinstance(model.controller, Widened) else model.controller
    structures = model.structures()
    arrays: dict[str, np.ndarray] = {}
    for i, (_, own) in enumerate(structures):
        found = _arrays(own.weights) | archive.prefixed(profile=asdict(own.profile))
        arrays |= archive.prefixed(**{str(i): found}) if i else found
    description = {name: getattr(model, name) for name in ("notes", "names", "disturbances")} | {
        "note_kinds": [{kind: name for name, kind in NOTE_KINDS.items()}[type(note)] for note in model.notes],
        "signature": model.signature._asdict(),
        "operator": _describe("operator", model.operator),
        "controller": _describe("controller", controller),
        # They are of the model's own operator, and only its settings differ.
        "alternatives": [{"probability": share, "settings": asdict(own.operator)} for share, own in structures[1:]],  # type: ignore[call-overload]
    }
    archive.write(path, "model", description, arrays)


def save_prior(weights: Weights, signature: Signature, learner: Learner, path: str | os.PathLike[str]) -> None:
    """Write a prior's weights, signature and learner to a file."""
    parts = {"operator": _describe("operator", weights.operator), "learner": _describe("learner", learner)}
    archive.write(path, "prior", parts | {"signature": signature._asdict()}, _arrays(weights))


def _arrays(weights: Weights) -> dict[str, np.ndarray]:
    return archive.prefixed(params=weights.params, constants=weights.constants, learned=weights.learned)


def _describe(role: str, part: Any) -> dict[str, Any] | None:
    """Return the JSON description of a controller, operator or learner. A user's own class gives only its name."""
    if part is None:
        return None
    name = type(part).__name__
    if isinstance(part, Limited):  # `ClosedLoop` put it around the user's own, which is all that the user has.
        return {"name": name, "inner": _describe(role, part.controller), "bounds": [part.low, part.high]}
    if not is_built_in(role, part):
        return {"name": name} | ({"delay": part.delay} if isinstance(part, Equations) else {})
    return {"name": name, "settings": part.settings() if role == "controller" else asdict(part)}
