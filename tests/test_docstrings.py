"""Every public name has a docstring, and so has each of a public class's methods and properties."""

import inspect
from functools import cached_property

import pytest

import closedloop_envs
import metaici

PACKAGES = (closedloop_envs, metaici, metaici.reduced)
# The contracts `System` and `Controller` describe these, and the docstring of a class gives its equation.
BY_CONTRACT = {"init", "output", "step"}


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_public_names_are_documented(package):
    missing = []
    for name in package.__all__:
        value = getattr(package, name)
        if (value.__doc__ or f"{name}(").startswith(f"{name}("):  # A dataclass makes one up from its signature.
            missing.append(name)
        for member, part in inspect.getmembers(value) if inspect.isclass(value) else ():
            public = not member.startswith("_") and member not in BY_CONTRACT
            if public and (inspect.isfunction(part) or isinstance(part, property | cached_property)):
                documented = any(vars(base)[member].__doc__ for base in value.__mro__ if member in vars(base))
                missing += [] if documented else [f"{name}.{member}"]
    assert missing == []
