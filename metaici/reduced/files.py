"""A reduced model in the library's one file format."""

import os
from dataclasses import asdict
from typing import Any

import numpy as np

from metaici._util import archive
from metaici.reduced.basis import POD
from metaici.reduced.dynamics import Dynamics
from metaici.reduced.field import Frame
from metaici.reduced.library import Library
from metaici.reduced.model import ReducedModel


def save(model: ReducedModel, path: str | os.PathLike[str]) -> None:
    """See `ReducedModel.save`."""
    dynamics, library = model.dynamics, asdict(model.dynamics.library)
    description = {name: getattr(dynamics, name) for name in ("stability", "rate", "dt", "substeps")}
    arrays = archive.prefixed(
        basis=asdict(model.basis),
        frame=dynamics.frame._asdict(),
        library={name: library.pop(name) for name in ("offset", "scale")},
    )
    arrays |= {"theta": dynamics.theta} | ({} if model.readout is None else {"readout": model.readout})
    own = {"library": library, "regularisation": model.regularisation, "notes": model.notes}
    archive.write(path, "reduced", {"dynamics": description} | own, arrays)


def rebuild(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> ReducedModel:
    """The model that `save` wrote."""
    saved = description["library"]
    products = {name: list(map(tuple, listed)) for name, listed in saved["products"].items()}
    settings = saved | {"functions": tuple(saved["functions"]), "products": products}
    library, frame = Library(**settings | archive.group(arrays, "library")), Frame(**archive.group(arrays, "frame"))
    return ReducedModel(
        POD(**archive.group(arrays, "basis")),
        Dynamics(library, arrays["theta"], frame=frame, **description["dynamics"]),
        tuple(description["regularisation"]),
        arrays.get("readout"),
        tuple(description["notes"]),
    )
