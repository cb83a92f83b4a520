"""Following a plant sample by sample, and deciding what has happened when its innovations grow.

The filter runs on by itself while a cumulative sum of its squared innovations stays low, and while they keep no sign.
After an alarm it seeks the sample at which the cause began, and the samples from there on form a window. The window is
filtered again under each `Cause`, and the most likely result replaces the estimate. That review is repeated each time
the window has doubled in length, since a few samples cannot tell the causes apart. A window also opens at every start.

Each review linearises the plant about the latest parameters. That makes it a Gauss-Newton step, which undoes the
errors that the filter made while it knew less.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from metaici.learners.online.kernels import (
    AGE,
    COST,
    CUSUM,
    DRIFT,
    LOAD_DRIFT,
    NOISE_FACTOR,
    POWER,
    SLOWEST_DRIFT,
    TRENDS,
    FilterState,
)
from metaici.learners.online.plants import AdaptivePlant
from metaici.systems.loops import tapped_inputs

# The cumulative sum raises an alarm at this level. That takes three large innovations, so an outlier raises none.
ALARM = 32.0
# Innovations that keep their sign show a change sooner. If their recent mean lies this many standard deviations from
# zero, a change is sought, and it raises an alarm if it lowers -2 log likelihood by PROOF. That exceeds EVIDENCE, since
# a long rest offers many chances to be wrong.
SUSPICION, PROOF = 3.0, 35.0
# A window is first reviewed at the first of these lengths, and closes at the second.
FIRST_REVIEW, WINDOW = 8, 128
# The cause of an alarm is supposed to have begun each of these numbers of samples ago.
LAGS = (64, 48, 32, 26, 20, 16, 13, 10, 8, 6, 5, 4, 3, 2, 1)
# A cause that begins within this many samples of the last one is the same event, and is not reported again.
SETTLED = 16
# An open window does not move by fewer samples than this. It would keep a verdict on them that is all but a guess.
TOO_SOON = 4
# Any cause may have begun a little before its window did, so the state's covariance there is multiplied by this.
STATE_DOUBT = 5.0
# A cause must lower -2 log likelihood by this much to be believed.
EVIDENCE = 25.0
# At rest, a load and a changed plant fit equally well. A load leaves the model whole, so a change must beat it by this.
PREFERENCE = 4.0
# Without an alarm, causes are tried only if the innovations' power is this many standard deviations too high.
SURPRISE = 3.0


class Cause(IntEnum):
    """Why the innovations grew."""

    NONE = 0
    KICK = 1  # The state jumped.
    NOISE = 2  # The sensors became noisier.
    LOAD = 3  # A load that the model does not have began to act on the inputs.
    PARAMETERS = 4  # The plant changed.


class Hypothesis(NamedTuple):
    """A possible cause of large innovations, and how the filter's covariances change if it is assumed.

    widening: the share of the way by which the covariance of the parameters goes back to the prior's. What exceeds 1
        lets each parameter also move alone, as a plant does that leaves its family.
    drift: the least rate at which the parameters drift from then on.
    wander: if it is given, the offsets make a step, and this is their `LOAD_DRIFT` from then on.
    noise_factor: for NOISE, a further factor on the variance that the innovations show. Clipping understates it.
    is_old: whether the cause began well before the window, so that the estimate of the state is wrong already.
    """

    cause: Cause
    widening: float = 0.0
    drift: float = SLOWEST_DRIFT
    wander: float | None = None
    noise_factor: float = 1.0
    is_old: bool = False


CHANGES = (
    *(Hypothesis(Cause.PARAMETERS, widening) for widening in (1e-4, 1e-2, 1.0, 2.0)),
    *(Hypothesis(Cause.PARAMETERS, 10 * rate, drift=rate) for rate in (1e-5, 1e-3)),
    Hypothesis(Cause.PARAMETERS, 1.0, is_old=True),
)
HYPOTHESES = (
    Hypothesis(Cause.KICK, is_old=True),
    *(Hypothesis(Cause.NOISE, noise_factor=noise_factor) for noise_factor in (1.0, 8.0)),
    *(Hypothesis(Cause.LOAD, wander=wander) for wander in (0.0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)),
    *CHANGES,
)
# These two stand for all the others in the search for the time at which a cause began.
ONSETS = Hypothesis(Cause.PARAMETERS, 1.0), Hypothesis(Cause.KICK, is_old=True)
# A wandering load can imitate a change of the plant. While one is assumed, these are tried as well, in every window.
WITHOUT_WANDER = tuple(change._replace(wander=0.0) for change in CHANGES)


class Explanation(NamedTuple):
    """The result of filtering a window under one cause. `cost` is -2 log likelihood, plus EVIDENCE for a new cause."""

    cost: float
    cause: Cause
    start: FilterState
    end: FilterState


class Tracker:
    """The online estimator of one plant's state and parameters, with change detection.

    `drifts` says whether it follows slow drift as well as sudden changes.

    now: the present estimate.
    anchor: the estimate at the start of the window, whose `length` samples are kept.
    supposed: the anchor under the cause that the last review found.
    is_open: whether the window is under review.
    is_reported: whether `step` has reported a change in this window.
    cause: what the open window's last review found. `causes` marks those of all the windows that have closed.
    """

    def __init__(self, plant: AdaptivePlant, drifts: bool) -> None:
        self.plant, self.drifts, self.first = plant, drifts, plant.n + plant.nu
        ny, dead_times = len(plant.variances.sensor), plant.variances.dead_times
        self.now = self.anchor = self.supposed = self._first_estimate()
        # A filter that takes every output's noise to be as large as its whole range has lost the plant.
        self._largest_noise_factor = np.max(np.ptp(plant.profile.y_range, axis=0) ** 2 / plant.variances.sensor)
        # The inputs begin with those that were still in the dead time's queue at the window's start.
        self.queued, nu = int(dead_times.max(initial=0)), len(plant.profile.u_mean)
        self.inputs, self.outputs = np.zeros((self.queued + WINDOW, nu)), np.zeros((WINDOW, ny))
        self._acting = (self.queued + np.arange(WINDOW)[:, None] - dead_times) * nu + tapped_inputs(dead_times, nu)
        self.length, self.is_open, self.is_reported = 0, False, False
        self.cause, self.causes = Cause.NONE, np.zeros(len(Cause), bool)

    @property
    def state(self) -> np.ndarray:
        """The plant's states and loads, followed by its queue of inputs."""
        return np.append(self.now.z[: self.plant.n], self.inputs[self.length : self.length + self.queued])

    @property
    def offset(self) -> np.ndarray:
        """The estimated load on each input, beyond any that the model's own noise model holds."""
        return self.now.z[self.plant.n : self.first : self.plant.weights.operator.taps].copy()

    @property
    def theta(self) -> np.ndarray:
        """All the model's weights, with the current estimates of those that may change."""
        return self.plant.theta(self.now.z[self.first :])

    @property
    def covariance(self) -> np.ndarray:
        """The covariance of the weights that may change."""
        return self.now.p[self.first :, self.first :]

    @property
    def cost(self) -> float:
        """Minus twice the log likelihood of all the samples so far."""
        return float(self.now.status[COST])

    def has_found(self, cause: Cause) -> bool:
        """Say whether any window so far is put down to this cause."""
        return bool(self.causes[cause] or self.cause == cause)

    def start(self, y: np.ndarray, state: np.ndarray | None = None) -> None:
        """Start afresh from one measurement, and keep what is known of the parameters and the noise.

        state: a better guess than the state at rest with that measurement. Its queue of inputs is taken as exact.
        """
        plant, (z, p, status), n = self.plant, _copy(self.now), self.plant.n
        missing, status[AGE] = np.isnan(y), 0 if state is None else self.queued
        if state is None:
            state = plant.first_state(np.where(missing, plant.profile.y_mean, y), z[self.first :])
        z[:n], z[n : self.first], p[: self.first], p[:, : self.first] = state[:n], 0.0, 0.0, 0.0
        p[:n, :n] = plant.start_covariance + missing.any() * np.diag(plant.state_scale**2)
        p[n : self.first, n : self.first] = self.has_found(Cause.LOAD) * np.diag(plant.variances.loads)
        status[CUSUM] = status[TRENDS:] = 0.0
        self.now = FilterState(z, p, status)
        self._move_window(self.now, self.length, is_open=True)
        self.inputs[: self.queued] = state[n:].reshape(self.queued, self.inputs.shape[1])

    def step(self, u: np.ndarray, y: np.ndarray) -> bool:
        """Take in the input u and the output y that followed it. Return whether this sample revealed a change."""
        self.inputs[self.queued + self.length], self.outputs[self.length] = u, y
        self.length += 1
        self.now = self._filter(_copy(self.now), self.length - 1)
        status, changed = self.now.status, False
        alarm = status[CUSUM] > ALARM or not np.isfinite(status[COST])
        if alarm or max(map(abs, status[TRENDS:].tolist())) > SUSPICION:
            cost, row, before = self._onset(ONSETS if alarm else ONSETS[:1])
            if alarm := alarm or cost < status[COST] - PROOF:
                self._open_window(before, row)
        if alarm or (self.is_open and self.length >= FIRST_REVIEW and self.length.bit_count() == 1):
            self._review(alarm)
            is_new_load = self.cause == Cause.LOAD and not self.anchor.status[LOAD_DRIFT]
            changed = (is_new_load or self.cause == Cause.PARAMETERS) and not self.is_reported
            self.is_reported |= changed
        if self.length == WINDOW:
            self._move_window(self.now, self.length, is_open=bool(self.now.status[LOAD_DRIFT]))
        return changed

    def surprise(self, u: np.ndarray, y: np.ndarray) -> float:
        """Return the mean squared standardised innovation that this sample would give, without taking it in."""
        self.inputs[self.queued + self.length], self.outputs[self.length] = u, y
        power = self._filter(_copy(self.now), self.length, rows=1).status[POWER] - self.now.status[POWER]
        return 1 + power / max(1, np.count_nonzero(~np.isnan(y)))

    def widen(self, covariance: np.ndarray) -> None:
        """Add `covariance` to the parameters' covariance, in the present estimate and in those that a review starts
        from.
        """
        self.now, self.anchor, self.supposed = map(_copy, (self.now, self.anchor, self.supposed))
        for estimate in (self.now, self.anchor, self.supposed):
            estimate.p[self.first :, self.first :] += covariance

    def arrays(self) -> dict[str, np.ndarray]:
        """Return all that the filter remembers, for `restore`."""
        estimates = zip(FilterState._fields, zip(self.now, self.anchor, self.supposed, strict=True), strict=True)
        window = np.array([self.length, self.is_open, self.is_reported, self.cause])
        samples = {"inputs": self.inputs.copy(), "outputs": self.outputs.copy(), "causes": self.causes.astype(int)}
        return {name: np.array(three) for name, three in estimates} | samples | {"window": window}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Restore the filter's memory from what `arrays` returned."""
        self.now, self.anchor, self.supposed = (
            FilterState(*(arrays[name][i].copy() for name in FilterState._fields)) for i in range(3)
        )
        self.inputs, self.outputs, self.causes = arrays["inputs"].copy(), arrays["outputs"].copy(), arrays["causes"] > 0
        self.length, is_open, is_reported, cause = arrays["window"].tolist()
        self.is_open, self.is_reported, self.cause = bool(is_open), bool(is_reported), Cause(cause)

    def _move_window(self, anchor: FilterState, row: int, is_open: bool) -> None:
        """Start the window at one of its rows, where the estimate was `anchor`."""
        self.length -= row
        self.inputs[: self.queued + self.length] = self.inputs[row : row + self.queued + self.length]
        self.outputs[: self.length] = self.outputs[row : row + self.length]
        self.anchor, self.supposed, self.is_open = anchor, anchor, is_open
        self.causes[self.cause], self.cause, self.is_reported = True, Cause.NONE, False

    def _onset(self, hypotheses: tuple[Hypothesis, ...]) -> tuple[float, int, FilterState]:
        """Find the row at which one of these causes most likely began. Return the cost, that row and its estimate.

        A change that is dated too early has to fit samples of the old plant, and then loses to a wandering load.
        """
        about = (self.now if _is_finite(self.now) else self.anchor).z[self.first :]
        running, at, found = _copy(self.supposed), 0, []
        if self._is_prior(self.anchor):  # Its errors may be the filter's own, which a review from the start undoes.
            found.append((_cost(self._filter(_copy(self.anchor), 0, about, drifts=False)) - EVIDENCE, 0, self.anchor))
        for row in dict.fromkeys(max(self.length - lag, 0) for lag in LAGS):
            if row:
                self._filter(running, at, rows=row - at)
            before, at = _copy(running) if row else self.anchor, row
            for hypothesis in hypotheses:
                found.append(
                    (_cost(self._filter(self._apply_hypothesis(hypothesis, before, 0.0), row, about)), row, before)
                )
        # A second event in one window needs evidence of its own. Else a wrong first verdict could never be undone.
        return min(found, key=lambda each: each[0] + EVIDENCE * (each[1] > 0 and self.cause != Cause.NONE))

    def _open_window(self, before: FilterState, row: int) -> None:
        """Put the window under review from this row on, where the estimate was `before`."""
        is_reported = self.is_reported and row < SETTLED
        if row >= (TOO_SOON if self.is_open else 1):
            self._move_window(before, row, is_open=True)
        self.is_open, self.is_reported = True, is_reported

    def _filter(
        self, estimate: FilterState, row: int = 0, about: np.ndarray | None = None, drifts: bool = True, rows: int = 0
    ) -> FilterState:
        """Filter the window from this row on, in place, linearised at `about` or else at the estimate's own theta."""
        samples = slice(row, row + rows if rows else self.length)
        about = estimate.z[self.first :] if about is None else about
        u = self.inputs.take(self._acting[samples])
        self.plant.run(estimate, about, u, self.outputs[samples], drifts and self.drifts)
        return estimate

    def _review(self, alarm: bool) -> None:
        """Filter the window again under its most likely cause."""
        about = (self.now if _is_finite(self.now) else self.anchor).z[self.first :]
        found = self._explain(self.anchor, about, alarm)
        # Innovations that something else explains are no sign of drift.
        best, drifts = found.end, found.cause in (Cause.NONE, Cause.PARAMETERS)
        for _ in range(2):
            if _is_finite(again := self._filter(_copy(found.start), 0, best.z[self.first :], drifts)):
                best = again
        if not _is_finite(best) or best.status[NOISE_FACTOR] > self._largest_noise_factor:
            self._recover()
            return
        if not drifts:
            best.status[DRIFT] = self.anchor.status[DRIFT]
        best.status[CUSUM] = 0.0 if alarm or found.cause != self.cause else self.now.status[CUSUM]
        self.now, self.supposed, self.cause = best, found.start, found.cause

    def _recover(self) -> None:
        """Start again from the first model and the last output, once the filter has lost the plant."""
        self.now, self.cause = self._first_estimate(), Cause.NOISE
        self.now.status[COST] = self.anchor.status[COST] + self.outputs[: self.length].size * ALARM
        self.start(self.outputs[self.length - 1])

    def _first_estimate(self) -> FilterState:
        """Return the model's own parameters and their covariance, with no state yet."""
        z = np.append(np.zeros(self.first), self.plant.weights.theta[self.plant.free])
        p, status = np.zeros((len(z), len(z))), np.zeros(TRENDS + len(self.plant.variances.sensor))
        p[self.first :, self.first :], status[NOISE_FACTOR] = self.plant.covariance, 1.0
        return FilterState(z, p, status)

    def _explain(self, before: FilterState, about: np.ndarray, alarm: bool) -> Explanation:
        """Return the most likely explanation of the window, at whose start the estimate was `before`."""
        # A drift rate that rose during the window would hide a change, so the plain filter is judged without one.
        plain = self._filter(_copy(before), 0, about, drifts=False)
        found = [Explanation(_cost(plain), Cause.NONE, before, plain)]
        samples = max(1, int(np.sum(~np.isnan(self.outputs[: self.length]))))
        excess, wanders = (plain.status[POWER] - before.status[POWER]) / samples, bool(before.status[LOAD_DRIFT])
        if alarm or wanders or not excess < SURPRISE * np.sqrt(2 / samples):
            for hypothesis in HYPOTHESES + WITHOUT_WANDER * wanders:
                if hypothesis.cause == Cause.LOAD and self._is_prior(before):
                    continue  # Whatever acts on a new plant from its first sample on belongs in its model.
                start = self._apply_hypothesis(hypothesis, before, excess)
                end = self._filter(_copy(start), 0, about, drifts=hypothesis.cause == Cause.PARAMETERS)
                is_believed = wanders and hypothesis.cause == Cause.LOAD  # Only the load's pace is in question.
                found.append(Explanation(_cost(end) + EVIDENCE * (not is_believed), hypothesis.cause, start, end))
        best, *others = sorted(found, key=lambda explanation: explanation.cost)
        close_loads = (each for each in others if each.cause == Cause.LOAD and each.cost < best.cost + PREFERENCE)
        return next(close_loads, best) if best.cause == Cause.PARAMETERS else best

    def _is_prior(self, estimate: FilterState) -> bool:
        """Say whether an estimate has seen no data of this plant at all."""
        return np.array_equal(estimate.p[self.first :, self.first :], self.plant.variances.prior)

    def _apply_hypothesis(self, hypothesis: Hypothesis, before: FilterState, excess: float) -> FilterState:
        """Return an estimate under this hypothesis. Without it, the innovations' mean square was 1 + excess."""
        plant, (cause, widening, drift, wander, noise_factor, is_old), estimate = self.plant, hypothesis, _copy(before)
        (_, p, status), n, first, prior = estimate, plant.n, self.first, plant.variances.prior
        p[:n, :n] *= STATE_DOUBT
        if is_old:
            p[:n, :n] += plant.start_covariance
        if cause == Cause.KICK:
            p[:n, :n] += np.diag(plant.state_scale**2)
        if cause == Cause.NOISE:
            status[NOISE_FACTOR] *= noise_factor * max(2.0, 1 + excess)
        if wander is not None:
            p[n:first, n:first] += np.diag(plant.variances.loads)
            status[LOAD_DRIFT] = wander
        share = min(widening, 1.0)
        p[first:] *= np.sqrt(1 - share)
        p[:, first:] *= np.sqrt(1 - share)
        p[first:, first:] += share * prior + (widening - share) * np.diag(np.diag(prior))
        status[DRIFT] = max(status[DRIFT], np.log(drift / SLOWEST_DRIFT))
        return estimate


def _copy(estimate: FilterState) -> FilterState:
    return FilterState(estimate.z.copy(), estimate.p.copy(), estimate.status.copy())


def _is_finite(estimate: FilterState) -> bool:
    return bool(np.isfinite(estimate.z.sum() + estimate.p.trace() + estimate.status[COST]))


def _cost(estimate: FilterState) -> float:
    return estimate.status[COST] if _is_finite(estimate) else np.inf
