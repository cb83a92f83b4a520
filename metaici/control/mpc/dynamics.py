"""The two things that a planner asks of a plant: its trajectories under feedback, and its slopes along them.

A trajectory holds z = (x, the last u) at each step. `limits` is as in `riccati`.
"""

from typing import NamedTuple

import numpy as np

from closedloop_envs.system import System
from metaici._util.differences import jacobian
from metaici.codegen.jit import dense, inner, kernel
from metaici.codegen.llvm import LANES
from metaici.codegen.program import FORWARD, OUTPUTS, Program, call, evaluate, prepare

NO_FEEDBACK = np.zeros((0, 0, 0, 0))
"""In place of the laws: apply the old plans' inputs as they are."""


class Rollouts(NamedTuple):
    """Simulated trajectories, one for each pair of a plan and a line-search step size (stride)."""

    z: np.ndarray  # (N strides, H + 1, n + nu)
    y: np.ndarray  # (N strides, H, ny): the output after each step


class Slopes(NamedTuple):
    """The outputs and the Jacobians of a plant along N trajectories of H steps."""

    y: np.ndarray  # (N, H, ny): the output after each step
    of_step: np.ndarray  # (N, H, n, n + nu): the Jacobian of the next x in (x, u)
    of_output: np.ndarray  # (N, H, ny, n): that of y in the next x


class Dynamics:
    """Simulates and linearises any NumPy plant for the planner, by finite differences. `scale` is z's typical size."""

    def __init__(self, plant: System, nu: int, scale: np.ndarray) -> None:
        self.plant, self.n, self.scale = plant, len(scale) - nu, scale

    def roll_out(
        self, start: np.ndarray, old: np.ndarray, laws: np.ndarray, strides: np.ndarray, limits: np.ndarray
    ) -> Rollouts:
        """Simulate from z = `start` under u = clip(old u + law (z - old z, stride)), for each old plan
        and each stride.

        old: (N, H + 1, n + nu). laws: (N, H, nu, n + nu + 1), or `NO_FEEDBACK`.
        """
        z = np.empty((len(old) * len(strides), *old.shape[1:]))
        z[:, 0] = start
        return Rollouts(z, self._run(z, dense(old), laws, strides, limits))

    def _run(
        self, z: np.ndarray, old: np.ndarray, laws: np.ndarray, strides: np.ndarray, limits: np.ndarray
    ) -> np.ndarray:
        """Fill in the trajectories z from their first step, and return the outputs y along them."""
        x, u = z[..., : self.n], z[..., self.n :]
        for t in range(len(limits)):
            _apply_law_to_all(z, t, old, laws, strides, limits)
            x[:, t + 1] = self.plant.step(x[:, t], u[:, t + 1])
        return self.plant.output(x[:, 1:])

    def linearise(self, z: np.ndarray) -> Slopes:
        """Return the outputs and the Jacobians along the (N, H + 1, n + nu) trajectories z."""
        plant, n, (acting, after) = self.plant, self.n, self._arguments(z)
        of_step = jacobian(lambda v: plant.step(v[..., :n], v[..., n:]), acting, self.scale)
        return Slopes(plant.output(after), dense(of_step), dense(jacobian(plant.output, after, self.scale[:n])))

    def _arguments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (x, u) of each step, and the x after it."""
        return np.concatenate([z[:, :-1, : self.n], z[:, 1:, self.n :]], axis=-1), z[:, 1:, : self.n].copy()


class CompiledDynamics(Dynamics):
    """Simulates and linearises a compiled plant for the planner, with exact Jacobians from the compiler."""

    def __init__(self, plant: System, scale: np.ndarray, step: Program, output: Program, weights: np.ndarray) -> None:
        super().__init__(plant, len(scale) - output.graph.inputs, scale)
        self._ny = len(output.graph.outputs)
        self._step, self._output = ((each.layout, each.slots(), each.given(weights)) for each in (step, output))

    def _run(
        self, z: np.ndarray, old: np.ndarray, laws: np.ndarray, strides: np.ndarray, limits: np.ndarray
    ) -> np.ndarray:
        y = np.empty((len(z), len(limits), self._ny))
        _run_compiled(*self._step, *self._output, old, laws, strides, limits, z, y)
        return y

    def linearise(self, z: np.ndarray) -> Slopes:
        (acting, after), shape, m = self._arguments(z), (len(z), z.shape[1] - 1), z.shape[2]
        rows, n, ny = shape[0] * shape[1], self.n, self._ny
        y, of_step, of_output = np.empty((rows, ny)), np.empty((rows, n, m)), np.empty((rows, ny, n))
        evaluate(*self._step, acting.reshape(rows, m), np.empty((0, 0)), of_step)
        evaluate(*self._output, after.reshape(rows, n), y, of_output)
        return Slopes(y.reshape(*shape, ny), of_step.reshape(*shape, n, m), of_output.reshape(*shape, ny, n))


@inner
def _apply_law(
    z: np.ndarray, row: int, t: int, old: np.ndarray, laws: np.ndarray, strides: np.ndarray, limits: np.ndarray
) -> None:
    """Apply the feedback law and the limits at step t of one trajectory, and write the input into z[row, t + 1]."""
    plan, nu, m = row // len(strides), limits.shape[2], z.shape[2]
    for i in range(nu):
        u, last = old[plan, t + 1, m - nu + i], z[row, t, m - nu + i]
        if len(laws):
            u += strides[row % len(strides)] * laws[plan, t, i, m]
            for j in range(m):
                u += laws[plan, t, i, j] * (z[row, t, j] - old[plan, t, j])
        u = min(max(last if np.isnan(u) else u, last - limits[t, 2, i]), last + limits[t, 2, i])
        z[row, t + 1, m - nu + i] = min(max(u, limits[t, 0, i]), limits[t, 1, i])


@kernel
def _apply_law_to_all(
    z: np.ndarray, t: int, old: np.ndarray, laws: np.ndarray, strides: np.ndarray, limits: np.ndarray
) -> None:
    for row in range(len(z)):
        _apply_law(z, row, t, old, laws, strides, limits)


@kernel
def _run_compiled(
    step_layout: np.ndarray,
    step: np.ndarray,
    step_given: np.ndarray,
    output_layout: np.ndarray,
    output: np.ndarray,
    output_given: np.ndarray,
    old: np.ndarray,
    laws: np.ndarray,
    strides: np.ndarray,
    limits: np.ndarray,
    z: np.ndarray,
    y: np.ndarray,
) -> None:
    """Simulate the trajectories z and their outputs y in place. `step` and `output` are the two programs' slots."""
    n, m = z.shape[2] - limits.shape[2], z.shape[2]
    prepare(step_layout, step, step_given, 0)
    prepare(output_layout, output, output_given, 0)
    for first in range(0, len(z), LANES):
        live = min(LANES, len(z) - first)
        for t in range(len(limits)):
            for lane in range(live):
                _apply_law(z, first + lane, t, old, laws, strides, limits)
                for i in range(m):
                    step[i, lane] = z[first + lane, t if i < n else t + 1, i]
            call(step_layout[FORWARD], step)
            for lane in range(live):
                for i in range(n):
                    z[first + lane, t + 1, i] = output[i, lane] = step[step_layout[OUTPUTS] + i, lane]
            call(output_layout[FORWARD], output)
            for lane in range(live):
                for i in range(y.shape[2]):
                    y[first + lane, t, i] = output[output_layout[OUTPUTS] + i, lane]
