"""A model as the online filter sees it: the parameters that may change, the variances, and how it is linearised."""

from abc import ABC, abstractmethod
from typing import cast

import numpy as np
import scipy.linalg

from closedloop_envs.system import System
from metaici._util.differences import jacobian, variation
from metaici.codegen.jit import dense
from metaici.codegen.program import OUTPUTS, WEIGHTS, Program
from metaici.learners.bayes.noise import has_noise_variances
from metaici.learners.network.adaptation import head_spreads
from metaici.learners.online import kernels
from metaici.learners.online.kernels import Code, FilterState, Linearisation, Variances
from metaici.operators.network import Network, NetworkPlant
from metaici.operators.weights import Weights
from metaici.systems.compiled import Compiled
from metaici.systems.kalman import nearest_turn
from metaici.systems.loops import split_delay
from metaici.systems.profile import Profile

# The errors of a fit count as white if their variance is under this multiple of that of their white part.
WHITE_RATIO = 1.3
# A model of `Context` whose errors are white keeps this share of the process noise of its state estimator.
PROCESS_NOISE_SHARE = 1e-4
# No more than about this many entries of a network's last matrix may change, each by about HEAD_STD.
HEAD_ENTRIES, HEAD_STD = 120, 0.3


class AdaptivePlant(ABC):
    """A model's plant without its dead time, whose weights at the indices `free` are estimated.

    nu: the number of its inputs, which is that of the taps if an input has several dead times.
    covariance: of those weights, as the model has them.
    start_covariance, state_scale: of the n states, loads included.
    """

    def __init__(self, weights: Weights, profile: Profile, free: np.ndarray, covariances: np.ndarray) -> None:
        self.weights, self.profile, self.free, (self.covariance, prior) = weights, profile, free, covariances
        self.system, noise = split_delay(weights.loaded_system)[0], weights.noise_model
        dead_times, taps = weights.operator.dead_times(len(profile.u_mean)), weights.operator.taps
        self.n, self.nu, ny = len(self.system.init(profile.y_mean)), len(dead_times), len(profile.y_mean)
        inputs = np.repeat(variation(profile.inputs) ** 2, taps)
        estimator = profile.filter(weights.loaded_system, noise and noise.gain)
        self.start_covariance = estimator.start_covariance[: self.n, : self.n]
        self.state_scale = estimator.state_scale[: self.n]
        sensor, process = _noise_variances(weights, profile)
        self.variances = Variances(
            dense(sensor),
            dense(process[: self.n]),
            dense(noise.gain if noise and noise.gain.any() else np.zeros((0, ny))),
            inputs,
            inputs * (taps == 1),  # A plant with several taps has a load for each output among its states already.
            dead_times.astype(np.int64),
            dense(prior),
        )
        size = self.n + self.nu + len(free)
        shapes = (self.n,), (self.n, size), (ny,), (ny, size), (2 * self.n + 2, size)
        self.at = Linearisation(*(np.zeros(shape) for shape in shapes))

    def theta(self, estimated: np.ndarray) -> np.ndarray:
        """Return all the model's weights, with these values for the free ones."""
        theta = self.weights.theta.copy()
        theta[self.free] = estimated
        return theta

    def first_state(self, y: np.ndarray, estimated: np.ndarray) -> np.ndarray:
        """Return the state at rest with the output y, followed by the queue of inputs that would hold it there."""
        return self.weights.at(self.theta(estimated)).loaded_system.init(y)

    @abstractmethod
    def run(self, estimate: FilterState, about: np.ndarray, u: np.ndarray, y: np.ndarray, drifts: bool) -> None:
        """Run the extended Kalman filter over the inputs u and outputs y, updating `estimate` in place."""


class CompiledPlant(AdaptivePlant):
    """A plant whose step and output are machine code, which one kernel calls."""

    def run(self, estimate: FilterState, about: np.ndarray, u: np.ndarray, y: np.ndarray, drifts: bool) -> None:
        kernels.run(self.step, self.output, self.variances, self.at, about, estimate, u, y, drifts)

    def bind(self, step: Program, output: Program) -> "CompiledPlant":
        """Attach the compiled step and output to the plant, and return the plant."""
        self.step, self.output = self._code(step, self.nu), self._code(output, 0)
        return self

    def _code(self, program: Program, inputs: int) -> Code:
        layout, slots = program.layout, program.slots()
        slots[layout[WEIGHTS] : layout[OUTPUTS]] = program.given(cast(Compiled, self.system).theta).T
        of_weights = self.n + inputs + self.free if program.has_weights else np.full(len(self.free), -1)
        columns = np.concatenate([np.arange(self.n + inputs), np.full(self.nu - inputs, -1), of_weights])
        return Code(layout, slots, columns, self.free)


class InterpretedPlant(AdaptivePlant):
    """A plant that cannot be compiled. It runs as it is written, and is linearised by differences."""

    def run(self, estimate: FilterState, about: np.ndarray, u: np.ndarray, y: np.ndarray, drifts: bool) -> None:
        x, offset = estimate.z[: self.n], estimate.z[self.n : self.n + self.nu]
        with np.errstate(all="ignore"):
            for inputs, outputs in zip(u, y, strict=True):
                self.linearise_step(np.append(x, inputs + offset), about)
                kernels.time_update(self.variances, self.at, about, estimate, drifts)
                self.linearise_output(x, outputs)
                kernels.measurement_update(self.variances, self.at, about, estimate, outputs)

    def linearise_step(self, point: np.ndarray, about: np.ndarray) -> None:
        """Set the next state and its slopes at the point (x, u)."""
        steps = 1e-7 * np.sqrt(np.diag(self.variances.prior)) + 1e-9 * np.abs(about)
        self._systems = [self._system_at(each) for each in (about, *(about + np.diag(steps)))]
        self._steps, (x, u), own = steps, np.split(point, [self.n]), self._systems[0]
        values = np.array([system.step(x, u) for system in self._systems])
        scale = np.append(self.state_scale, np.sqrt(self.variances.inputs) + 1e-6)
        of_point = jacobian(lambda points: own.step(*np.hsplit(points, [self.n])), point, scale)
        self.at.next_x[:], self.at.f[:] = values[0], np.hstack([of_point, (values[1:] - values[0]).T / steps])

    def linearise_output(self, x: np.ndarray, y: np.ndarray) -> None:
        """Set the output and its slopes at the state x, under the parameters of the last step. y was measured there."""
        values = np.array([system.output(x) for system in self._systems])
        self.at.y[:], self.at.h[:, : self.n] = values[0], jacobian(self._systems[0].output, x, self.state_scale)
        self.at.h[:, self.n + self.nu :] = (values[1:] - values[0]).T / self._steps

    def _system_at(self, estimated: np.ndarray) -> System:
        system = split_delay(self.weights.at(self.theta(estimated)).loaded_system)[0]
        return system.source if isinstance(system, Compiled) else system


class AdaptiveNetwork(InterpretedPlant):
    """A `Network` whose context vector and some columns of whose last layer (`head_columns`) are estimated online."""

    def linearise_step(self, point: np.ndarray, about: np.ndarray) -> None:
        params, constants, columns = self.weights.params, self.weights.constants, head_columns(self.weights)
        context, entries = np.split(about, [params["context"].size])
        head = params["head"].copy()
        head[:, columns] = entries.reshape(self.n, -1)

        # One batch holds the point itself and then a small move of each of its coordinates.
        point, steps = np.append(point, context), 1e-6 * np.append(constants["scale"], np.ones(len(context)))
        x, u, contexts = np.hsplit(np.vstack([point, point + np.diag(steps)]), [self.n, self.n + self.nu])
        values = NetworkPlant(params | {"head": head, "context": contexts}, constants).step(x, u)
        own = NetworkPlant(params | {"context": context}, constants)
        of_head = np.kron(np.diag(constants["step_scale"]), own.features(own.on_circles(x[0]), u[0])[columns])
        self.at.next_x[:], self.at.f[:] = values[0], np.hstack([(values[1:] - values[0]).T / steps, of_head])

    def linearise_output(self, x: np.ndarray, y: np.ndarray) -> None:
        """Set the output and its Jacobian at the state x.

        An angle is predicted at the turn nearest its measurement y.
        """
        self.at.y[:], self.at.h[:, : self.n] = nearest_turn(x, y, self.weights.constants["wrap"]), np.eye(self.n)


def head_columns(weights: Weights) -> np.ndarray:
    """Return the columns of a network's last matrix that may change online.

    They multiply the constant 1 and, as far as `HEAD_ENTRIES` allows, first the inputs and then the outputs.
    """
    ny, channels = len(weights.params["head"]), len(weights.constants["scale"])
    one = weights.params["layer0"].shape[1] - 1
    first = next((first for first in (0, ny) if ny * (channels - first + 1) <= HEAD_ENTRIES), channels)
    return np.append(np.arange(first, channels), one)


def adaptive_plant(weights: Weights, profile: Profile) -> AdaptivePlant:
    """Return the plant of a model that has a posterior, in compiled code wherever its equations allow."""
    if isinstance(weights.operator, Network):
        return AdaptiveNetwork(weights, profile, *_network_parameters(weights))
    free = np.flatnonzero(weights.learned["root"].any(axis=1))
    roots = weights.learned["posterior"][free], weights.learned["root"][free]
    parts = weights, profile, free, np.array([root @ root.T for root in roots])
    system = split_delay(weights.loaded_system)[0]
    if isinstance(system, Compiled):
        x, u = system.init(profile.y_mean), np.repeat(profile.u_mean, weights.operator.taps)
        system.equations.check_next_uses()
        if (step := system.checked_program("step", x, u)) and (output := system.checked_program("output", x)):
            return CompiledPlant(*parts).bind(step, output)
    return InterpretedPlant(*parts)


def _network_parameters(weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a network's free weights, and their covariances now and before the plant's own data."""
    learned, indices = weights.learned, weights.unflatten(np.arange(weights.theta.size))
    head = indices["head"][:, head_columns(weights)]
    free, context = np.append(indices["context"], head), np.linalg.inv(learned["context_precision"])
    # A model does not keep the spread of its family's contexts. The layers see them beside signals of unit size.
    prior = scipy.linalg.block_diag(context + np.eye(len(context)), HEAD_STD**2 * np.eye(head.size))
    known = np.minimum(np.repeat(head_spreads(weights), head.shape[1]) / 10, HEAD_STD)
    return free, np.array([scipy.linalg.block_diag(context, np.diag(known**2)), prior])


def _noise_variances(weights: Weights, profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances of the sensor noise and of the process noise.

    The profile of a model of `Context` has process noise that guards a state estimate against a wrong model. Here the
    parameters' own covariance does that, and needless process noise would waste what the data say about them.
    """
    sensor, process = profile.sensor_variance, profile.process_variance
    if has_noise_variances(weights) or isinstance(weights.operator, Network):
        return sensor, process
    errors = np.maximum(weights.learned["noise"][: len(sensor)], sensor)
    is_white = weights.noise_model is not None or np.all(errors < WHITE_RATIO * sensor)
    return (errors, PROCESS_NOISE_SHARE * process) if is_white else (sensor, process)
