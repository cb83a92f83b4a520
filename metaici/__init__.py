"""Learn a plant's open-loop dynamics from closed-loop data, with a prior meta-learned from similar plants."""

import lazy_loader

__version__ = "0.4.0"

# The public names are those of __init__.pyi. Each loads on first use, so a program pays only for what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
