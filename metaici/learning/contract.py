"""The contract of a learner."""

from typing import Protocol, runtime_checkable

from metaici.data.episode import Episode
from metaici.operators.contract import Operator, Weights
from metaici.progress import Progress


@runtime_checkable
class Learner(Protocol):
    """A way to find an operator's weights. It is configuration only, and is handed checked data."""

    def fit(self, operator: Operator, task: list[Episode], seed: int, progress: Progress) -> Weights:
        """The weights of one plant, with no prior."""
        ...

    def meta_fit(self, operator: Operator, tasks: list[list[Episode]], seed: int, progress: Progress) -> Weights:
        """The prior of a family. What `adapt` needs besides the parameters goes in `learned`."""
        ...

    def adapt(self, prior: Weights, task: list[Episode], progress: Progress) -> Weights:
        """The weights of one more plant. A posterior N(theta, L L') goes in `learned["posterior"]` as L."""
        ...
