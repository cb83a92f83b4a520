"""The interface that every learning method implements: `fit`, `meta_fit` and `adapt`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from metaici._util.errors import ADVICE, FitError
from metaici._util.process_group import ProcessGroup
from metaici._util.progress import SILENT, Progress
from metaici._util.threads import serial_blas
from metaici.data.checks import in_fixed_order
from metaici.data.episode import Episode
from metaici.estimation.windows import Table
from metaici.learners.checkpoint import Checkpoint
from metaici.operators.weights import Learned, Weights


@dataclass(frozen=True)
class Job:
    """The settings of one call of a learner. Of these, only the seed and the effort may change the result.

    effort: a factor on the work that a search for the structure may do.
    warnings: the learner adds a sentence here for each thing that the user should be warned of.
    has_rivals: whether other forms will be tried too. A learner may then raise `NotApplicable` to save their time.
    """

    seed: int = 0
    progress: Progress = SILENT
    device: str = "cpu"
    ranks: ProcessGroup = field(default_factory=ProcessGroup)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    warnings: list[str] = field(default_factory=list)
    effort: float = 1.0
    has_rivals: bool = False


@runtime_checkable
class Learner(Protocol):
    """A method that estimates an operator's weights. A learner holds only settings, and receives checked data."""

    def fit(self, first: Weights, task: list[Episode], job: Job) -> Weights:
        """Return the weights that fit the episodes of one plant, starting from the `first` weights, with no prior."""
        ...

    def meta_fit(self, first: Weights, tasks: list[list[Episode]], job: Job) -> Weights:
        """Return the prior of a family of plants. `tasks` holds the episodes of each source plant of this process.

        Every process must return the same result.

        What `adapt` needs besides the parameters goes in `learned`.
        """
        ...

    def adapt(self, prior: Weights, task: list[Episode], job: Job) -> Weights:
        """Return the weights of a new plant, given the family's prior and that plant's episodes.

        A Gaussian posterior N(theta, L L') is returned by storing L in `learned["posterior"]`.
        """
        ...


def source_summary(tables: list[Table], ranks: ProcessGroup) -> Learned:
    """Return the sources' initial outputs, range of y and mean u, gathered from the `tables` of all processes."""
    starts, low, high, u = zip(
        *ranks.gather([(t.y[0], t.y.min(0), t.y.max(0), t.u.mean(0)) for t in tables]), strict=True
    )
    y_range = np.array([np.min(low, axis=0), np.max(high, axis=0)])
    return Learned(first_outputs=np.array(starts), y_range=y_range, u_mean=np.mean(u, axis=0))


def in_order(learner: Learner, task: list[Episode]) -> list[Episode]:
    """Return the episodes sorted by content if the learner's `sorts` asks for it, and else as they were given.

    A learner that splits the episodes by position would be biased by sorting them.
    """
    return in_fixed_order(task) if getattr(learner, "sorts", False) else task


@contextmanager
def guarded_numerics() -> Iterator[None]:
    """Run with one BLAS thread, as the matrices are small. Overflow is an answer, and a breakdown a `FitError`."""
    with serial_blas(0), np.errstate(all="ignore"):
        try:
            yield
        except np.linalg.LinAlgError as error:
            raise FitError(f"The model's sensitivities overflowed on the data. {ADVICE}") from error
