"""What a family of plants has in common."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from metaici.acceptance import accept
from metaici.data.checks import Signature, as_task
from metaici.data.episode import Episode
from metaici.data.laws import require_law
from metaici.learning.contract import Job, Learner
from metaici.model import Model
from metaici.operators.contract import Operator, Weights
from metaici.operators.suitability import require_suitable
from metaici.progress import progress_bar


@dataclass(frozen=True, eq=False, repr=False)
class Prior:
    """Made by `meta_fit` or `load`. It holds no controller, and adapting leaves it unchanged."""

    weights: Weights
    signature: Signature
    learner: Learner

    @property
    def operator(self) -> Operator:
        """The operator, with every setting that was left open as it was chosen."""
        return self.weights.operator

    def adapt(self, episodes: Episode | Iterable[Episode], *, progress: bool = True) -> Model:
        """The model of one more plant, from its episodes. Raises `FitError` if that model diverges."""
        task = as_task(episodes)
        self.signature.require(task[0], "episodes[0]", "the prior")
        require_law(task)
        require_suitable(self.weights, [task])
        with progress_bar("adapt", progress) as bar:
            weights = self.learner.adapt(self.weights, task, job := Job(progress=bar))
        return accept(weights, task, job.doubts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically. `metaici.load` reads it."""
        from metaici.files import save

        save(self, path)

    def __repr__(self) -> str:
        ny, nu, dt = self.signature
        return f"Prior({self.operator}, {self.learner}, ny={ny}, nu={nu}, dt={dt:g})"
