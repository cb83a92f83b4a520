"""Compiling the step of any controller to machine code."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from closedloop_envs.arrays import Array
from closedloop_envs.controllers import BuiltinController, has_feedback
from closedloop_envs.controllers.purity import require_pure
from closedloop_envs.tracing import Untraceable
from metaici.codegen.checking import agrees
from metaici.codegen.program import Program

# Compiled steps are cached by the id of a built-in controller, which is immutable. A user's own controller may change,
# so it is traced each time.
_programs_by_id: dict[int, dict[tuple[int, ...], Program | None]] = {}


def controller_program(controller: Any, nc: int, ny: int, nu: int, from_u: bool = False) -> Program | None:
    """Compile (xc, y, setpoint, r) -> (xc+, u), differentiated in xc and y. Return None if it cannot be traced.

    from_u: the last input is the u to apply, and the r = u - C(setpoint, y) that does so is a third output.

    Raises ValueError if the controller's step is not pure.
    """
    key = nc, ny, nu, from_u
    if not _is_built_in(controller):
        require_pure(controller, ny, nu)
        return _trace(controller, *key, exact=True)
    if id(controller) not in _programs_by_id:
        weakref.finalize(controller, _programs_by_id.pop, id(controller), None)
    programs = _programs_by_id.setdefault(id(controller), {})
    if key not in programs:
        programs[key] = _trace(controller, *key, exact=False)
    return programs[key]


def follows_source(program: Program, controller: Any, *signals: np.ndarray, from_u: bool = False) -> bool:
    """Return whether a `controller_program` gives what its controller does along the signals (xc, y, setpoint, r).

    The built-in controllers are compared with their code by the tests, and are not checked again here.
    """
    if _is_built_in(controller):
        return True
    step = _step(controller, from_u)
    return agrees(program, program.given(), lambda *rows: np.concatenate(step(*rows), axis=-1), signals)


def _is_built_in(controller: Any) -> bool:
    return isinstance(controller, BuiltinController) and type(controller).__module__.startswith("closedloop_envs.")


def _step(controller: Any, from_u: bool) -> Callable[..., tuple[Array, ...]]:
    def step(xc: Array, y: Array, setpoint: Array, r: Array, _weights: Array = None) -> tuple[Array, ...]:
        if from_u:
            r = r - controller.feedback(xc, y, setpoint)
        return *controller.step(xc, y, setpoint, r), *[r] * from_u

    return step


def _trace(controller: Any, nc: int, ny: int, nu: int, from_u: bool, exact: bool) -> Program | None:
    if from_u and not has_feedback(controller):
        return None
    try:
        program = Program.of(_step(controller, from_u), [nc, ny, ny, nu, 0], nc + ny, exact)
    except Untraceable:
        return None
    return program if len(program.graph.outputs) == nc + nu * (1 + from_u) else None
