"""Compiling any `System` and its Jacobians to machine code.

A system that cannot be traced runs as Python, and torch or finite differences give its Jacobians.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from closedloop_envs.arrays import Array
from closedloop_envs.system import System
from closedloop_envs.tracing import Untraceable
from metaici._util.differences import jacobian, variation
from metaici.codegen.checking import agrees
from metaici.codegen.on_torch import NumPyOnly
from metaici.codegen.program import Program

# The source is far slower than its code. So the two are compared at these first uses, and then at every so many.
FIRST_CHECKS, CHECK_EVERY = (1, 16), 512
# A relative difference above this is a reason to trace the source again.
ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Equations:
    """A parametrised system `build(theta)`, whose `init`, `output` and `step` are compiled once for all weights theta.

    `build` takes a NumPy array, a torch tensor or symbols, and its system then runs on the same kind.
    of_input: whether `step` is differentiated in its input too.
    """

    build: Callable[[Array], System]
    of_input: bool = True
    programs: dict[tuple[Any, ...], Program | None] = field(default_factory=dict)
    uses: dict[str, int] = field(default_factory=dict)

    def variables(self, method: str) -> int:
        """Return how many of the method's leading arguments it is differentiated by."""
        return {"init": 0, "output": 1, "step": 1 + self.of_input}[method]

    def program(self, method: str, theta: np.ndarray, arguments: Sequence[np.ndarray]) -> Program | None:
        """Return the method's code for arguments as wide as these, or None if the method cannot be compiled."""
        try:
            return self.programs[key := _key(method, arguments)]
        except KeyError:
            program = self.programs[key] = self._trace(method, theta, arguments)
            return program

    def is_due(self, use: str) -> bool:
        """Count one use of the code, and return whether that use is to be compared with the source."""
        count = self.uses[use] = self.uses.get(use, 0) + 1
        return count in FIRST_CHECKS or count % CHECK_EVERY == 0

    def check_next_uses(self) -> None:
        """Have the code compared with the source at once, as a global that the source reads may have changed."""
        self.uses.clear()

    def confirm(self, method: str, theta: np.ndarray, arguments: Sequence[np.ndarray]) -> bool:
        """Compare the method's code with its source at these arguments, and return whether that code may stay.

        Code that differs is traced again. If the new code differs too, the method runs as it is written from then on.
        """
        old, source = self.program(method, theta, arguments), self._source(method, theta)
        if old is None or agrees(old, old.given(theta), source, arguments, ROUNDING):
            return True
        new = self._trace(method, theta, arguments)
        if new and not agrees(new, new.given(theta), source, arguments):
            new = None
        if new and new.graph == old.graph and np.array_equal(new.constants, old.constants, equal_nan=True):
            return True
        self.programs.clear()  # The other methods may be out of date as well.
        self.programs[_key(method, arguments)] = new
        return False

    def _source(self, method: str, theta: np.ndarray) -> Callable[..., np.ndarray]:
        return getattr(self.build(theta), method)

    def _trace(self, method: str, theta: np.ndarray, arguments: Sequence[np.ndarray]) -> Program | None:
        def call(*arrays: Array) -> Array:
            return self._source(method, arrays[-1][0])(*arrays[:-1])

        widths = [argument.shape[-1] for argument in arguments]
        try:
            program = Program.of(call, [*widths, len(theta)], sum(widths[: self.variables(method)]), exact=False)
        except Untraceable:
            return None
        # The first weights are often zero or symmetric, which would hide a difference. So they are disturbed.
        rng = np.random.default_rng(0)
        near = [np.resize(np.nan_to_num(a), (2, a.shape[-1])) for a in (*arguments, theta)]
        *rows, (theta, _) = (a * rng.normal(1, 0.01, a.shape) + rng.normal(0, 0.001, a.shape) for a in near)
        with np.errstate(all="ignore"):
            return program if agrees(program, program.given(theta), self._source(method, theta), rows) else None


def _key(method: str, arguments: Sequence[np.ndarray]) -> tuple[Any, ...]:
    return method, *[argument.shape[-1] for argument in arguments]


@dataclass(frozen=True, eq=False)
class Compiled:
    """A `System` on NumPy arrays that runs the compiled code of `equations` at the weights theta."""

    equations: Equations
    theta: np.ndarray

    @cached_property
    def source(self) -> System:
        """The same system as uncompiled Python."""
        return self.equations.build(self.theta)

    def program(self, method: str, *arguments: np.ndarray) -> Program | None:
        """Return the compiled code of a method for arguments of these widths, or None if it cannot be compiled."""
        return self.equations.program(method, self.theta, arguments)

    def confirm(self, method: str, *arguments: np.ndarray) -> bool:
        """Compare a method's compiled code with its Python source at these arguments, and return whether they agree."""
        return self.equations.confirm(method, self.theta, arguments)

    def checked_program(self, method: str, *arguments: np.ndarray) -> Program | None:
        """Return a method's compiled code, after comparing it with the Python source if a periodic check is due."""
        if self.equations.is_due(method):
            self.confirm(method, *arguments)
        return self.program(method, *arguments)

    def init(self, y0: np.ndarray) -> np.ndarray:
        return self._call("init", y0)

    def output(self, x: np.ndarray) -> np.ndarray:
        program = self.program("output", x)
        return x[..., : program.copies] if program and program.copies else self._call("output", x)

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self._call("step", x, v)

    def _call(self, method: str, *arguments: np.ndarray) -> np.ndarray:
        program = self.checked_program(method, *arguments)
        return program(program.given(self.theta), *arguments) if program else getattr(self.source, method)(*arguments)

    def jacobian(self, method: str, *arguments: np.ndarray, of_weights: bool = False) -> np.ndarray:
        """Return a method's Jacobian by (state, input, theta) at (..., width) arguments, as (..., outputs, columns).

        `init` has no columns for its argument, and neither has `step` for its input unless `of_input`. Those of
        theta need `of_weights`, and are left out where the method is known not to depend on theta.
        """
        if program := self.checked_program(method, *arguments):
            return program.jacobian(
                program.given(self.theta), *arguments, of_weights=of_weights and program.has_weights
            )
        import torch

        def call(*values: torch.Tensor) -> torch.Tensor:
            return getattr(self.equations.build(values[-1]), method)(*values[:-1])

        rows = [torch.tensor(a.reshape(-1, a.shape[-1])) for a in arguments]
        wanted = torch.func.jacrev(call, (*range(self.equations.variables(method)), *[len(rows)] * of_weights))
        mapped = torch.func.vmap(wanted, in_dims=(*[0] * len(rows), None), chunk_size=512)
        try:
            slopes = torch.cat(mapped(*rows, torch.tensor(self.theta)), dim=-1).numpy()
        except NumPyOnly:
            return self._differences(method, arguments, of_weights)
        return np.ascontiguousarray(slopes.reshape(*arguments[0].shape[:-1], *slopes.shape[1:]))

    def _differences(self, method: str, arguments: Sequence[np.ndarray], of_weights: bool) -> np.ndarray:
        """Return `jacobian` by central differences, for a source that runs on NumPy alone."""
        moved, held = arguments[: self.equations.variables(method)], arguments[self.equations.variables(method) :]
        point = np.concatenate([arguments[0][..., :0], *moved], axis=-1)
        ends = np.cumsum([argument.shape[-1] for argument in moved])

        def at_points(points: np.ndarray) -> np.ndarray:
            others = (np.broadcast_to(argument, (len(points), *argument.shape)) for argument in held)
            return getattr(self.source, method)(*np.split(points, ends, axis=-1)[:-1], *others)

        def at_weights(thetas: np.ndarray) -> np.ndarray:
            return np.array([getattr(self.equations.build(theta), method)(*arguments) for theta in thetas])

        parts = [jacobian(at_points, point, variation(point.reshape(-1, point.shape[-1])))] if moved else []
        parts += [jacobian(at_weights, self.theta, np.ones(len(self.theta)))] if of_weights else []
        return np.ascontiguousarray(np.concatenate(parts, axis=-1))
