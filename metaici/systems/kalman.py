"""The extended Kalman filter that estimates the state of any `System`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from closedloop_envs.delay import Delayed
from closedloop_envs.system import System
from metaici._util.differences import jacobian
from metaici.codegen.jit import dense
from metaici.systems import kalman_kernels as kernels
from metaici.systems.compiled import Compiled
from metaici.systems.loops import Drive


class Estimate(NamedTuple):
    """A batch of state estimates: the (N, n) means and their (N, n, n) covariances."""

    x: np.ndarray
    covariance: np.ndarray


@dataclass(frozen=True, eq=False)
class KalmanFilter:
    """An extended Kalman filter for x+ = step(x + gain v, u) + w,  y = output(x) + v, with diagonal noise covariances.

    It is driven by the logged u, and its correction keeps it stable when the plant is not. With a fitted `gain` and
    no w, it becomes that predictor once it has forgotten its start. A y of NaN is a missing sample.

    The n states of the arrays may stop short of a `Delayed` plant's queue, which the log then supplies.
    """

    plant: System
    sensor_variance: np.ndarray  # (ny,)
    process_variance: np.ndarray  # (n,) or (N, n)
    start_covariance: np.ndarray  # (n, n): how far a state lies from the rest state with its output
    state_scale: np.ndarray  # (n,)
    gain: np.ndarray | None = None  # (n, ny)

    def with_states(self, plant: System, variance: np.ndarray, start: np.ndarray, scale: np.ndarray) -> "KalmanFilter":
        """Return the filter of a plant with extra states, given their process and initial variances and their scale."""
        added = 0, len(scale)
        return replace(
            self,
            plant=plant,
            process_variance=np.append(self.process_variance, variance),
            start_covariance=np.pad(self.start_covariance, added) + np.diag(np.append(0 * self.state_scale, start)),
            state_scale=np.append(self.state_scale, scale),
            gain=None if self.gain is None else np.pad(self.gain, (added, (0, 0))),
        )

    def start(self, y: np.ndarray) -> Estimate:
        """Return the initial estimate from a first (N, ny) measurement: the state at rest with that output."""
        return Estimate(self.plant.init(y), np.tile(self.start_covariance, (len(y), 1, 1)))

    def predict(self, estimate: Estimate, u: np.ndarray) -> Estimate:
        """Return the estimate one sample later, under the (N, nu) inputs u."""
        x, p = estimate.x, np.array(estimate.covariance, order="C")
        kernels.predict_all(dense(self._jacobian("step", x, u)), self._process_variances(x), p, _work(x))
        return Estimate(self.plant.step(x, u), p)

    def correct(self, estimate: Estimate, y: np.ndarray) -> Estimate:
        """Return the estimate corrected by the (N, ny) measurements y."""
        x, p = (np.array(part, dtype=float, order="C") for part in estimate)
        h, errors = dense(self._jacobian("output", x)), dense(y - self.plant.output(x))
        kernels.correct_all(self._measurement_noise, h, errors, x, p, _work(x))
        return Estimate(x, p)

    def _filter(self, estimate: Estimate, u: np.ndarray, y: np.ndarray) -> Estimate:
        """Return the estimate after the (N, T, nu) inputs, given the outputs that followed them, as far as those go."""
        if not (u.shape[1] and (methods := self._compiled_methods(estimate.x, u[:, 0]))):
            for k in range(u.shape[1]):
                estimate = self.predict(estimate, u[:, k])
                estimate = self.correct(estimate, y[:, k]) if k < y.shape[1] else estimate
            return estimate
        x, p = (np.array(part, dtype=float, order="C") for part in estimate)
        n, ny = x.shape[1], y.shape[2]
        scratch = np.arange(n), np.empty((n, n)), np.empty((ny, n)), np.empty(ny), _work(x)
        data = np.array(u, dtype=float, order="C"), np.array(y, dtype=float, order="C")
        kernels.filter_all(methods, self._measurement_noise, self._process_variances(x), data, (x, p), scratch)
        return Estimate(x, p)

    def _compiled_methods(self, x: np.ndarray, u: np.ndarray) -> tuple[kernels.Method, ...]:
        """Return the code of the plant's step and of its output, or nothing if either cannot be compiled."""
        if not isinstance(self.plant, Compiled):
            return ()
        step, output = self.plant.checked_program("step", x, u), self.plant.checked_program("output", x)
        programs = (step, output) if step and output else ()
        return tuple((program.layout, program.slots(), program.given(self.plant.theta)) for program in programs)

    def _process_variances(self, x: np.ndarray) -> np.ndarray:
        return self.process_variance + np.zeros(x.shape)

    @property
    def _measurement_noise(self) -> tuple[np.ndarray, np.ndarray]:
        has_gain = self.gain is not None and self.gain.any()
        return dense(self.sensor_variance), dense(self.gain) if has_gain else np.zeros((0, 0))  # type: ignore[arg-type]

    def _jacobian(self, method: str, x: np.ndarray, *u: np.ndarray) -> np.ndarray:
        if isinstance(self.plant, Compiled) and self.plant.program(method, x, *u):
            return self.plant.jacobian(method, x, *u)[..., : x.shape[-1]]
        call = getattr(self.plant, method)
        return jacobian(lambda x: call(x, *(np.broadcast_to(v, (len(x), *v.shape)) for v in u)), x, self.state_scale)

    def states(self, y: np.ndarray, u: np.ndarray, filled: np.ndarray, wanted: Sequence[int]) -> list[np.ndarray]:
        """Filter N records, and return the (N, n) state estimates at each of the increasing rows `wanted`.

        u is (N, T, nu), and y is (N, T or T + 1, ny).

        `filled` is y with its gaps bridged, which gives the first state.
        """
        return [estimate.x for estimate in self.estimates(y, u, filled, wanted)]

    def estimates(self, y: np.ndarray, u: np.ndarray, filled: np.ndarray, wanted: Sequence[int]) -> list[Estimate]:
        """Return the `states` with their covariances, which leave out a queue of inputs that the log supplies."""
        plant, own, first, found = self.plant, self, 0, []
        with np.errstate(all="ignore"):
            x, inputs, longest = plant.init(filled[:, 0]), u, 0
            if isinstance(plant, Delayed) and len(self.state_scale) < x.shape[1]:
                own, longest, (x, queue) = replace(self, plant=plant.system), max(plant.dead_times), plant.split(x)
                past = queue.reshape(len(x), longest, plant.nu)
                drive = Drive.open(u, 0)._replace(dead_times=np.array(plant.dead_times), past=past)
                inputs, u = np.concatenate([past, u], axis=1), drive.acting(u)
                # Where the log is long enough, its first inputs only fill the queue. Else the plant was at rest.
                if min(wanted[0], y.shape[1]) > longest + 2:
                    x, first = own.plant.init(filled[:, longest]), longest
            estimate = Estimate(x, np.tile(self.start_covariance, (len(y), 1, 1)))
            for last in wanted:
                estimate, first = own._filter(estimate, u[:, first:last], y[:, first + 1 : last + 1]), last
                waiting = inputs[:, last : last + longest].reshape(len(x), -1)
                found.append(estimate._replace(x=np.hstack([estimate.x, waiting])))
        return found

    def follow(self, y: np.ndarray, u: np.ndarray, filled: np.ndarray) -> np.ndarray:
        """Filter N records, and return the (N, n) state estimates after their last inputs.

        The arguments are as in `states`.
        """
        return self.states(y, u, filled, [u.shape[1]])[0]


def _work(x: np.ndarray) -> np.ndarray:
    """Return scratch memory for the kernels, for states like these."""
    return np.empty((2 * x.shape[1] + 2, x.shape[1]))


def fading_gain(f: np.ndarray, h: np.ndarray, pole: float) -> np.ndarray:
    """Return the observer gain K that moves the slow poles of F (I - K H) to about `pole`, for unit-scaled signals.

    It is Kalman's for (F / sqrt(pole), H) with all but no process noise. The Riccati equation is solved by doubling,
    over a finite horizon, so there is an answer even if no output shows some mode.
    """
    a, g, p, identity = f.T / pole**0.5, h.T @ h, 1e-6 * np.eye(len(f)), np.eye(len(f))
    for _ in range(round(np.log2(-30 / np.log(pole)))):
        shared = np.linalg.solve(identity + g @ p, np.hstack([a, g]))
        a, g, p = a @ shared[:, : len(f)], g + a @ shared[:, len(f) :] @ a.T, p + a.T @ p @ shared[:, : len(f)]
    return np.linalg.solve(h @ p @ h.T + np.eye(len(h)), h @ p).T


def nearest_turn(angles: np.ndarray, near: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return each angle at the whole number of periods that brings it nearest to `near`. A period of 0 leaves it."""
    return angles + periods * np.round((near - angles) / np.where(periods > 0, periods, np.inf))
