"""The libraries that only some formats need."""

import importlib
from typing import Any


def optional(module: str) -> Any:
    """Import a module of the extra `formats`, or raise an ImportError that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This format needs {module}: pip install 'metaici[formats]'.") from error
