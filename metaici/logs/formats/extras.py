"""The libraries that only some formats need."""

import importlib
from typing import Any


def optional(module: str) -> Any:
    """A module of the extra `formats`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This format needs {module}: pip install 'metaici[formats]'.") from error
