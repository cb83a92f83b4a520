"""Random plants of a learned family, for `Prior.sample` and for the envs that are made from a prior.

The Gaussian from which `adapt` starts will not do for this. It is wider than the family, to allow for a surprise,
and its tails hold plants that cannot exist. One that diverges in a thousand episodes is enough to ruin a policy.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from closedloop_envs.checks import count
from metaici.data.checks import Signature
from metaici.models.model import Model
from metaici.models.typical import typical_model
from metaici.operators.weights import Weights

# The factor on the sources' covariance. Cutting off the tails takes about as much away again.
INFLATION = 2.0
# Candidates are drawn this many at a time.
CANDIDATES = 256


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FamilyModel(Model):
    """The typical plant of a family, whose `sample` draws other plants of that family.

    typical: the typical plant under each dead time that the sources have, with the share of them that have it.
    """

    typical: list[tuple[float, Model]]

    @classmethod
    def of(cls, prior: Weights, signature: Signature) -> "FamilyModel":
        """Build it from a prior's weights. Raises ValueError if the prior holds no distribution over plants."""
        model = typical_model(prior, signature)
        typical = [(1.0, model)]
        if "dead_times" in prior.learned:
            known, counts = np.unique(prior.learned["dead_times"], axis=0, return_counts=True)
            if len(known) > 1:
                models = [typical_model(prior.with_dead_times(samples), signature) for samples in known]
                typical = list(zip(counts / counts.sum(), models, strict=True))
        return cls(**{field.name: getattr(model, field.name) for field in fields(Model)}, typical=typical)

    def structures(self) -> list[tuple[float, Any]]:
        """Return the typical plant under each of the sources' dead times, with the share of sources that have it."""
        return self.typical

    def sample(self, n: int, *, seed: int = 0) -> list[Any]:
        """Return n models drawn from the family, within the range of its sources."""
        (shares, models), learned = zip(*self.typical, strict=True), self.weights.learned
        if "sources" not in learned:  # A network keeps only the spread of its sources' contexts.
            return models[0].sample(n, seed=seed)
        rng = np.random.default_rng(seed)
        thetas = self.weights.theta + _like_the_sources(learned["sources"] @ learned["basis"].T, count("n", n), rng)
        chosen = [models[i] for i in rng.choice(len(models), len(thetas), p=shares)]
        return [replace(model, weights=model.weights.at(theta)) for model, theta in zip(chosen, thetas, strict=True)]


def _like_the_sources(sources: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draw n rows from a Gaussian that is fitted to the rows of `sources`, within each column's range.

    m draws from a uniform distribution fall short of each of its ends by 1 / (m - 1) of their own range, on average.
    So the ranges are widened by that much.
    """
    mean, gaps = sources.mean(axis=0), max(len(sources) - 1, 1)
    deviations = sources - mean
    margin = np.ptp(deviations, axis=0) / gaps + 1e-9 * np.abs(sources).max(initial=0.0)
    low, high = deviations.min(axis=0) - margin, deviations.max(axis=0) + margin
    _, sizes, axes = np.linalg.svd(deviations * np.sqrt(INFLATION / gaps), full_matrices=False)
    kept = np.zeros((0, len(mean)))
    while len(kept) < n:
        candidates = rng.normal(size=(CANDIDATES, len(sizes))) * sizes @ axes
        kept = np.vstack([kept, candidates[((candidates >= low) & (candidates <= high)).all(axis=1)]])
    return mean + kept[:n]
