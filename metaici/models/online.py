"""A model that is kept up to date while its plant runs."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from metaici.learners.online.plants import adaptive_plant
from metaici.learners.online.tracker import Tracker
from metaici.learners.online.updating import tracked_weights
from metaici.models.model import Model
from metaici.models.prior import Prior
from metaici.models.typical import typical_model
from metaici.models.updating import change_notes

# From a prior, up to this many of its sources' dead times are tried side by side. One is dropped once its
# -2 log likelihood lies REFUTED above the best, and all but the best are dropped after TRIAL steps.
DEAD_TIMES, REFUTED, TRIAL = 6, 100.0, 1000
# An output that lies this many times the range of all the outputs so far from their middle is a failed read.
FAILED_READ = 30.0


class _Candidate(NamedTuple):
    """One candidate dead time: the model that it started from, and the filter that follows the plant under it."""

    first: Model
    tracker: Tracker
    waived: float = 0.0

    @property
    def cost(self) -> float:
        """Minus twice the log likelihood of the samples so far, without that of the first samples (`waived`)."""
        return self.tracker.cost - self.waived


class OnlineEstimator:
    """Estimates a plant's state, loads and parameters at every sample, starting from a `Model` or a `Prior`.

        estimator = metaici.OnlineEstimator(prior)
        estimator.reset(y[0])
        for k in range(len(u)):
            estimator.step(u[k], y[k + 1])
        model = estimator.model

    Call `reset` with the first output, and then `step` with each input and the output that followed it. The estimator
    follows slow drift and sudden changes. It keeps the form and the dead time of a model. From a prior whose
    sources differ in dead time, it chooses among theirs during its first steps, and `state` may then change in length.

    changed: True after the step that detects a change of the plant, or a load that the model does not have.
    """

    def __init__(self, model: Model | Prior) -> None:
        if not isinstance(model, Model | Prior):
            raise TypeError(f"OnlineEstimator needs a Model or a Prior, as fit and meta_fit give; got {model!r}.")
        firsts = _typical_models(model) if isinstance(model, Prior) else [model]
        if not firsts[0].has_posterior or firsts[0].operator.kind != "plant":
            raise ValueError(
                "OnlineEstimator needs a model of the plant with a posterior, as the default, Equations and Network "
                f"give; got a {type(model.operator).__name__} from another learner or of a loop. Fit one of those."
            )
        self._candidates = [_Candidate(m, Tracker(adaptive_plant(m.weights, m.profile), drifts=True)) for m in firsts]
        (self._first, self._tracker, _), self._steps = self._candidates[0], 0
        self._y_range, self._u_range = self._first.profile.y_range.copy(), self._first.profile.u_range.copy()
        self._is_started = self.changed = False

    def reset(self, y: ArrayLike, *, state: ArrayLike | None = None) -> None:
        """Start a new run at the (ny,) output y. What has been learned of the parameters stays.

        state: a first estimate of `state`, such as another estimator's. The default is the state at rest with y.
        """
        y = _sample("y", y, self._first.ny, gaps=True)
        if state is not None:  # A state belongs to one dead time.
            state, self._candidates = _sample("state", state, len(self._tracker.state)), self._candidates[:1]
        for candidate in self._candidates:
            candidate.tracker.start(y, state)
        _extend(self._y_range, y)
        self._is_started, self.changed = True, False

    def step(self, u: ArrayLike, next_y: ArrayLike) -> None:
        """Take in the (nu,) input that was applied, and the (ny,) output one sample later. NaN is a missing output.

        u ends with any measured disturbances, as it does in the model's episodes. An output that leaps to 30 times the
        range of all earlier ones, as a sensor's error code does, counts as missing too.
        """
        u, y = _sample("u", u, self._first.nu), _sample("next_y", next_y, self._first.ny, gaps=True)
        low, high = self._y_range
        y[np.abs(y - (low + high) / 2) > FAILED_READ * (high - low)] = np.nan
        self.changed = self._started.step(u, y)
        if len(self._candidates) > 1:
            self._step_rivals(u, y)
        _extend(self._y_range, y)
        _extend(self._u_range, u)

    @property
    def state(self) -> np.ndarray:
        """The present state of `model.estimator.plant`: the plant's own, any loads, and any inputs in its dead time."""
        return self._started.state

    @property
    def theta(self) -> np.ndarray:
        """The current flat weights, as in `model.weights.theta`, without the cost of building a model."""
        return self._tracker.theta

    @property
    def offset(self) -> np.ndarray:
        """The (nu,) load that adds to the inputs, beyond any in the model. It is zero until one has been detected."""
        return self._tracker.offset

    @property
    def model(self) -> Model:
        """The plant as it is known now, with its posterior. Later steps leave the returned model as it is."""
        first = self._first
        return replace(
            first,
            weights=tracked_weights(self._tracker),
            profile=replace(first.profile, y_range=self._y_range.copy(), u_range=self._u_range.copy()),
            notes=tuple(dict.fromkeys([*first.notes, *change_notes(self._tracker)])),
            other_profiles=(),
        )

    def _step_rivals(self, u: np.ndarray, y: np.ndarray) -> None:
        """Step the candidates of other dead times too, put the most likely first, and drop those that are refuted."""
        for rival in self._candidates[1:]:
            rival.tracker.step(u, y)
        self._steps += 1
        # The first samples follow inputs from before the start. A longer dead time knows less of those, and would lose.
        if self._steps <= max(candidate.tracker.queued for candidate in self._candidates):
            self._candidates = [each._replace(waived=each.tracker.cost) for each in self._candidates]
        best, *rivals = sorted(self._candidates, key=lambda candidate: candidate.cost)
        kept = [rival for rival in rivals if rival.cost < best.cost + REFUTED and self._steps < TRIAL]
        self._candidates, self._first, self._tracker = [best, *kept], best.first, best.tracker

    @property
    def _started(self) -> Tracker:
        if not self._is_started:
            raise RuntimeError("The estimator has no state yet. Call reset(y) with the first output.")
        return self._tracker


def _typical_models(prior: Prior) -> list[Model]:
    """Return the family's typical plant under each of its sources' most common dead times, the commonest first."""
    if not (known := prior.weights.learned.get("dead_times", np.zeros(0))).size:
        return [typical_model(prior.weights, prior.signature)]
    dead_times, counts = np.unique(known, axis=0, return_counts=True)
    chosen = dead_times[np.argsort(-counts, kind="stable")[:DEAD_TIMES]]
    return [typical_model(prior.weights.with_dead_times(samples), prior.signature) for samples in chosen]


def _extend(limits: np.ndarray, values: np.ndarray) -> None:
    """Widen the (2, channels) lowest and highest values, in place, to hold these values."""
    np.fmin(limits[0], values, out=limits[0])
    np.fmax(limits[1], values, out=limits[1])


def _sample(name: str, value: ArrayLike, size: int, gaps: bool = False) -> np.ndarray:
    """Return one sample of a signal as a (size,) array. With `gaps` it may hold NaN."""
    sample = np.array(value, dtype=float, ndmin=1)
    if sample.shape != (size,):
        raise ValueError(f"{name} must be one sample, of shape ({size},); got shape {sample.shape}.")
    if (np.isinf(sample) if gaps else ~np.isfinite(sample)).any():
        raise ValueError(f"{name} must be finite{', or NaN where it is missing' * gaps}; got {sample}.")
    return sample
