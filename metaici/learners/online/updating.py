"""Folding recorded episodes into a model with the online filter, which carries on from where it last stopped."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from metaici._util import archive
from metaici.data.episode import Episode
from metaici.estimation.posterior import embed, faded_posterior, square_root
from metaici.learners.online.plants import adaptive_plant
from metaici.learners.online.tracker import Tracker
from metaici.operators.network import Network
from metaici.operators.weights import Weights
from metaici.systems.profile import Profile

# The filter's memory is kept among a model's learned arrays, under this name.
MEMORY = "filter"
# A batch follows on from one that ended with an input if the mean square of its first innovations is under this.
PLAUSIBLE = 12.0


class Updated(NamedTuple):
    """One candidate structure of a model after an update, with its posterior probability."""

    probability: float
    weights: Weights
    profile: Profile
    tracker: Tracker


def update(structures: list[tuple[float, Weights, Profile]], task: list[Episode], forgetting: float) -> list[Updated]:
    """Return each of a model's structures after these episodes, the most probable first.

    The information of earlier data is multiplied by `forgetting`, and that of the first prior never fades. So the
    covariance stays bounded in the directions that new data do not excite.
    """
    results, log_odds = [], []
    for probability, weights, profile in structures:
        tracker, memory = Tracker(adaptive_plant(weights, profile), drifts=False), _memory(weights)
        if memory:
            tracker.restore(memory)
        if forgetting < 1:
            root = faded_posterior(weights, forgetting)[tracker.plant.free]
            tracker.widen(root @ root.T - tracker.plant.covariance)
        cost = tracker.cost
        for episode in task:
            memory = _follow(tracker, weights.operator.alignment(episode), memory)
        found = tracked_weights(tracker)
        kept: Any = archive.prefixed(**{MEMORY: tracker.arrays() | memory})
        results.append((replace(found, learned=found.learned | kept), profile, tracker))
        log_odds.append(forgetting * np.log(max(probability, 1e-300)) - (tracker.cost - cost) / 2)
    shares = scipy.special.softmax(log_odds)
    return [Updated(float(shares[i]), *results[i]) for i in np.argsort(-shares, kind="stable")]


def _memory(weights: Weights) -> dict[str, np.ndarray]:
    """Return the filter state that the last `update` stored, or nothing if the weights have changed since then."""
    memory = archive.group(dict(weights.learned), MEMORY)  # type: ignore[arg-type]
    return memory if memory and np.array_equal(memory["theta"], weights.theta) else {}


def _follow(tracker: Tracker, episode: Episode, end: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Filter one episode, given how the last one ended, and return how this one ends.

    An episode ends with its last y and, if it has as many inputs as outputs, with an input whose effect is yet to come.
    """
    y, u = episode.y, episode.u
    if end and len(end["last_u"]) and tracker.surprise(end["last_u"][0], y[0]) < PLAUSIBLE:
        tracker.step(end["last_u"][0], y[0])
    elif not (end and np.array_equal(end["last_y"], y[0], equal_nan=True) and not len(end["last_u"])):
        tracker.start(y[0])
    for inputs, outputs in zip(u, y[1:], strict=False):
        tracker.step(inputs, outputs)
    return {"last_y": y[-1].copy(), "last_u": u[len(y) - 1 :].copy(), "theta": tracker.theta}


def tracked_weights(tracker: Tracker) -> Weights:
    """Return the weights that the filter has now, with their posterior."""
    weights, free, covariance = tracker.plant.weights.at(tracker.theta), tracker.plant.free, tracker.covariance
    learned: Any = {name: value for name, value in weights.learned.items() if not name.startswith(f"{MEMORY}/")}
    if isinstance(weights.operator, Network):
        size = weights.params["context"].size
        return replace(weights, learned=learned | {"context_precision": np.linalg.inv(covariance[:size, :size])})
    # The root is taken of the correlations, so that parameters of very different sizes keep their precision.
    spread = np.sqrt(np.maximum(np.diag(covariance), 1e-300))
    root = spread[:, None] * square_root(covariance / spread / spread[:, None])
    return replace(weights, learned=learned | {"posterior": embed(root, free, len(weights.theta))})
