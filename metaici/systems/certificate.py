"""What is proved about a model's stability, what is only tested, and what is not known."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class Claim:
    """One statement about a model's stability.

    name: a short key, such as "local".
    status: "proved", "tested" (by simulation only) or "not proved".
    statement: the claim in words.
    constants: the numbers that back it, such as a spectral radius.
    """

    name: str
    status: Literal["proved", "tested", "not proved"]
    statement: str
    constants: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = textwrap.wrap(f"{self.name} [{self.status}]: {self.statement}", 100, subsequent_indent="    ")
        for name, value in self.constants.items():
            array = np.asarray(value)
            shown = np.array2string(array, precision=6) if array.size <= 8 and array.ndim < 2 else None
            lines.append(f"    {name} = {shown or f'array of shape {array.shape}'}")
        return "\n".join(lines)


# An operator that models the closed loop proves nothing about the plant that is rebuilt from that loop.
REBUILT_PLANT = Claim(
    "bounded",
    "not proved",
    "The plant rebuilt from the loop may be unstable in open loop, or under another controller.",
)


@dataclass(frozen=True)
class Certificate:
    """The stability claims about a model, which say nothing about the true plant.

    Print it, iterate over its `Claim` objects, or look one up by name, as in `certificate["local"]`.
    """

    claims: tuple[Claim, ...]

    @property
    def proved(self) -> tuple[str, ...]:
        """The names of the claims that are proved."""
        return tuple(claim.name for claim in self.claims if claim.status == "proved")

    def __iter__(self) -> Iterator[Claim]:
        return iter(self.claims)

    def __contains__(self, name: object) -> bool:
        return any(name in (claim, claim.name) for claim in self.claims)

    def __getitem__(self, name: str) -> Claim:
        return {claim.name: claim for claim in self.claims}[name]

    def __repr__(self) -> str:
        closing = "These claims are about the model. Nothing is proved about the true plant."
        return "\n".join([*map(str, self.claims), closing])
