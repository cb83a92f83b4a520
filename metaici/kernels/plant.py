"""A `System` on NumPy arrays that runs the compiled `StateSpace` kernels."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from closedloop_envs.controllers import BuiltinController
from closedloop_envs.law import Law
from metaici.kernels import loop, state_space
from metaici.kernels.filter import follow
from metaici.kernels.rest import rest
from metaici.systems.loops import Drive, Trajectory


def dense(array: np.ndarray) -> np.ndarray:
    """The one memory layout that kernels are compiled for."""
    flags = array.flags
    ready = flags.c_contiguous and flags.writeable and array.dtype == np.float64
    return array if ready else np.array(array, dtype=np.float64, order="C")


_NO_JACOBIAN = np.empty((0, 0, 0, 0))
_NO_TARGET = loop.Target(np.empty((0, 0, 0)), np.empty((0, 0, 0), np.int8), 0, np.empty((0, 0)), np.empty(0))
_columns, _no_law = cache(state_space.columns), cache(Law.of)


@dataclass(frozen=True)
class CompiledPlant:
    """Compiled twin of the system that `StateSpace.build` makes."""

    network: state_space.Network

    def init(self, y0: np.ndarray) -> np.ndarray:
        net = self.network
        if y0.shape[-1] != net.ny:
            raise ValueError(f"Expected (..., {net.ny}) outputs; got {y0.shape}.")
        if net.n == net.ny and not net.delay:
            return y0
        return rest(net, dense(y0.reshape(-1, net.ny))).reshape(*y0.shape[:-1], net.n + net.delay * net.nu)

    def output(self, x: np.ndarray) -> np.ndarray:
        return x[..., : self.network.ny]

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        net = self.network
        # Compiled code checks no bounds.
        if x.shape[-1] != net.n + net.delay * net.nu or v.shape != (*x.shape[:-1], net.nu):
            raise ValueError(
                f"Expected (..., {net.n + net.delay * net.nu}) states and (..., {net.nu}) inputs with the "
                f"same leading axes; got {x.shape} and {v.shape}."
            )
        rows = state_space.step(net, dense(x.reshape(-1, x.shape[-1])), dense(v.reshape(-1, net.nu)))
        return rows.reshape(x.shape)

    def follow(self, x: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        """See `kernels.filter.follow`."""
        x = np.array(x, dtype=float, order="C")
        follow(self.network, x, *map(dense, arrays))
        return x

    def compiles(self, drive: Drive) -> bool:
        """Whether the kernel knows this drive's controller."""
        return drive.controller is None or isinstance(drive.controller, BuiltinController)

    def run(self, x0: np.ndarray, drive: Drive) -> Trajectory:
        """Twin of `loops.run`."""
        return Trajectory(*loop.run(*self._loops(x0, drive)))

    def sensitivities(
        self, x0: np.ndarray, drive: Drive, weight: np.ndarray, of_weights: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Twin of `learning.sensitivities.sensitivities`."""
        columns = self._columns(of_weights)
        jacobian = np.zeros((*weight.shape, self.network.n + len(columns) - 1))
        loop.linearize(*self._loops(x0, drive), _NO_TARGET, columns, jacobian)
        jacobian *= weight[..., None]
        return self.run(x0, drive).signals, jacobian

    def normal(
        self, x0: np.ndarray, drive: Drive, target: loop.Target, of_weights: bool
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """See `kernels.loop.linearize`."""
        return loop.linearize(*self._loops(x0, drive), target, self._columns(of_weights), _NO_JACOBIAN)

    def _columns(self, of_weights: bool) -> np.ndarray:
        net = self.network
        return _columns(net.n, net.nu, net.q, net.m)[: None if of_weights else 1]

    def _loops(self, x0: np.ndarray, drive: Drive) -> tuple[state_space.Network, Law, loop.Runs]:
        net = self.network
        law = _no_law(0, net.ny, net.nu) if drive.controller is None else drive.controller.law(net.ny)
        arrays = map(dense, (x0, drive.xc0, drive.r, drive.setpoint, drive.forced))
        return net, law, loop.Runs(*arrays, drive.closed, drive.steps)  # type: ignore[call-arg]
