"""Reading a reduced model from the library's one file format."""

from typing import Any

import numpy as np

from metaici._util import archive
from metaici.reduced.basis import POD
from metaici.reduced.dynamics import Dynamics
from metaici.reduced.field import Frame
from metaici.reduced.library import Library
from metaici.reduced.model import ReducedModel


def rebuild(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> ReducedModel:
    """Rebuild a `ReducedModel` from the description and the arrays that its `save` wrote."""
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
