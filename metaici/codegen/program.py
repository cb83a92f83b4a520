"""A function on arrays as machine code for its value and its Jacobian, and the loops that call that code."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from metaici.codegen.cache import machine_code
from metaici.codegen.graph import Graph, traced_graph
from metaici.codegen.jit import JIT_DISABLED, dense, inner, intrinsic, kernel
from metaici.codegen.llvm import LANES

# A program's `layout`: its entry points, the number of slots, and then where each group of slots starts.
PREPARE, FORWARD, REVERSE, REVERSE_WEIGHTS, SLOTS, WEIGHTS, OUTPUTS, SEEDS, GRADIENT, WEIGHT_GRADIENT = range(10)
_NO_WEIGHTS = np.zeros(0)
_ENTRY = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class Program:
    """A compiled function outputs = f(inputs, weights), which can be evaluated and differentiated on many rows."""

    def __init__(self, graph: Graph, constants: np.ndarray) -> None:
        self.graph, self.constants = graph, constants

    @classmethod
    def of(cls, function: Callable[..., Any], widths: Sequence[int], variables: int, exact: bool = True) -> "Program":
        """Trace a function into a program, with the arguments of `traced_graph`.

        It is compiled when it is first run.
        """
        return cls(*traced_graph(function, widths, variables, exact))

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.graph, self.constants)  # Addresses mean nothing in another process.

    @cached_property
    def layout(self) -> np.ndarray:
        """The code's entry points and slot offsets, as an array that PREPARE, FORWARD and the other constants index."""
        graph, size = self.graph, len(self.graph.outputs)
        starts = graph.leaves + np.cumsum([0, size, size, graph.variables])
        return np.array([*machine_code(graph), graph.inputs, *starts])

    @cached_property
    def has_weights(self) -> bool:
        """Whether the outputs depend on any weight."""
        used = {*self.graph.outputs, *(i for _, arguments in self.graph.operations for i in arguments)}
        return not used.isdisjoint(range(self.graph.inputs, self.graph.inputs + self.graph.weights))

    @cached_property
    def copies(self) -> int:
        """The number of outputs if they are simply the first inputs, and else 0."""
        size = len(self.graph.outputs)
        return size * (size <= self.graph.inputs and self.graph.outputs == tuple(range(size)))

    def given(self, weights: np.ndarray = _NO_WEIGHTS) -> np.ndarray:
        """Return the weights followed by the program's constants, as the (1, size) array that the kernels take."""
        if len(weights) != self.graph.weights:  # Compiled code checks no bounds.
            raise ValueError(f"Expected {self.graph.weights} weights; got {len(weights)}.")
        return np.concatenate([weights, self.constants])[None]

    def slots(self) -> np.ndarray:
        """Return new working memory for the compiled code."""
        return np.zeros((self.layout[SLOTS], LANES))

    def __call__(self, given: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        """Return the (..., outputs) values. `given` has one row, or one for each row of the inputs."""
        rows, shape = self._rows(inputs)
        return self.evaluate(given, rows).reshape(*shape, len(self.graph.outputs))

    def evaluate(self, given: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the (rows, outputs) values at a C-contiguous (rows, inputs) array, without reshaping or copying it."""
        if len(given) not in (1, len(rows)) or rows.shape[1] != self.graph.inputs:  # Compiled code checks no bounds.
            raise ValueError(f"Expected {self.graph.inputs} inputs, for {len(given)} systems; got shape {rows.shape}.")
        values = np.empty((len(rows), len(self.graph.outputs)))
        evaluate(self.layout, self.slots(), given, rows, values, _NO_JACOBIAN)
        return values

    def jacobian(self, given: np.ndarray, *inputs: np.ndarray, of_weights: bool = False) -> np.ndarray:
        """Return the (..., outputs, variables) Jacobian. With `of_weights`, a column for each weight follows."""
        (rows, shape), graph = self._rows(inputs), self.graph
        slopes = np.empty((len(rows), len(graph.outputs), graph.variables + of_weights * graph.weights))
        evaluate(self.layout, self.slots(), given, rows, _NO_VALUES, slopes)
        return slopes.reshape(*shape, *slopes.shape[1:])

    def scan(self, given: np.ndarray, x0: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Iterate (x+, ...) = f(x, input) from (N, n) states along (N, T, channels) inputs, and return
        (N, T, outputs).
        """
        if x0.shape[1] + inputs.shape[2] != self.graph.inputs or len(x0) != len(inputs):
            raise ValueError(f"Expected {self.graph.inputs} channels in all; got shapes {x0.shape}, {inputs.shape}.")
        values = np.empty((*inputs.shape[:2], len(self.graph.outputs)))
        iterate(self.layout, self.slots(), given, dense(x0), dense(inputs), values)
        return values

    def _rows(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, tuple[int, ...]]:
        joined = np.concatenate(inputs, axis=-1, dtype=float)
        if joined.shape[-1] != self.graph.inputs:  # Compiled code checks no bounds.
            raise ValueError(f"Expected {self.graph.inputs} channels in all; got shapes {[a.shape for a in inputs]}.")
        return dense(joined.reshape(-1, self.graph.inputs)), joined.shape[:-1]


class OneRow:
    """A program at fixed weights that maps a list of floats to a list, with the least overhead for one env step."""

    def __init__(self, program: Program, given: np.ndarray) -> None:
        self._source, layout, slots = (program, given), program.layout, program.slots()
        slots[layout[WEIGHTS] : layout[OUTPUTS]] = given.T
        self._inputs, self._outputs = slots[: layout[WEIGHTS], 0], slots[layout[OUTPUTS] : layout[SEEDS], 0]
        self._address = slots.ctypes.data
        _ENTRY(int(layout[PREPARE]))(self._address)
        self._forward = _ENTRY(int(layout[FORWARD]))

    def __reduce__(self) -> tuple[Any, ...]:
        return OneRow, self._source

    def __call__(self, inputs: list[float]) -> list[float]:
        self._inputs[:] = inputs
        self._forward(self._address)
        return self._outputs.tolist()


_NO_VALUES, _NO_JACOBIAN = np.empty((0, 0)), np.empty((0, 0, 0))


@intrinsic
def _call_from_kernel(_: Any, address: Any, slots: Any) -> Any:
    """Run the entry point at `address` on the (slots, LANES) array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(slots)(context, builder, values[1]).data
        builder.call(builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [data.type]).as_pointer()), [data])

    return types.none(address, slots), emit


def _call_from_python(address: int, slots: np.ndarray) -> None:
    """Run the entry point at `address` from plain Python, for use when NUMBA_DISABLE_JIT is set."""
    _ENTRY(int(address))(slots.ctypes.data)


call: Any = _call_from_python if JIT_DISABLED else _call_from_kernel


@inner
def prepare(layout: np.ndarray, slots: np.ndarray, given: np.ndarray, first: int) -> None:
    """Load the weights in the rows of `given` from `first` on into the lanes, and compute what depends only on them.

    The last row is repeated in any lanes that are left over.
    """
    for i in range(given.shape[1]):
        for lane in range(LANES):
            slots[layout[WEIGHTS] + i, lane] = given[min(first + lane, len(given) - 1), i]
    call(layout[PREPARE], slots)


@inner
def differentiate(layout: np.ndarray, slots: np.ndarray, output: int, of_weights: bool) -> None:
    """Fill the gradient's slots for one output, after the outputs have been computed."""
    for i in range(layout[GRADIENT] - layout[SEEDS]):
        for lane in range(LANES):
            slots[layout[SEEDS] + i, lane] = i == output
    call(layout[REVERSE], slots)
    if of_weights:
        call(layout[REVERSE_WEIGHTS], slots)


@inner
def linearise(
    layout: np.ndarray, slots: np.ndarray, columns: np.ndarray, value: np.ndarray, slopes: np.ndarray
) -> None:
    """Fill the outputs and their slopes at one point, which the caller has put in every lane and prepared.

    Column j of the slopes is entry columns[j] of the gradient in (variables, weights), or zero if that is negative.
    Each lane differentiates another output, so one reverse sweep gives several rows.
    """
    call(layout[FORWARD], slots)
    for i in range(len(value)):
        value[i] = slots[layout[OUTPUTS] + i, 0]
    of_weights = False
    for column in columns:
        of_weights |= layout[GRADIENT] + column >= layout[WEIGHT_GRADIENT]
    for first in range(0, len(value), LANES):
        for i in range(len(value)):
            for lane in range(LANES):
                slots[layout[SEEDS] + i, lane] = i == first + lane
        call(layout[REVERSE], slots)
        if of_weights:
            call(layout[REVERSE_WEIGHTS], slots)
        for lane in range(min(LANES, len(value) - first)):
            for j in range(len(columns)):
                slopes[first + lane, j] = slots[layout[GRADIENT] + columns[j], lane] if columns[j] >= 0 else 0.0


@inner
def fill(slots: np.ndarray, first: int, values: np.ndarray) -> None:
    """Put these values in every lane of the slots from `first` on."""
    for i in range(len(values)):
        for lane in range(LANES):
            slots[first + i, lane] = values[i]


@kernel
def evaluate(
    layout: np.ndarray, slots: np.ndarray, given: np.ndarray, rows: np.ndarray, values: np.ndarray, slopes: np.ndarray
) -> None:
    """Fill the (rows, outputs) values, and the (rows, outputs, columns) slopes, whichever is not empty."""
    outputs, gradient = slots[layout[OUTPUTS] :], slots[layout[GRADIENT] :]
    for first in range(0, len(rows), LANES):
        if not first or len(given) > 1:
            prepare(layout, slots, given, first)
        for lane in range(LANES):
            row = min(first + lane, len(rows) - 1)
            for i in range(rows.shape[1]):
                slots[i, lane] = rows[row, i]
        call(layout[FORWARD], slots)
        live = min(LANES, len(rows) - first)
        for lane in range(live):
            for i in range(values.shape[1]):
                values[first + lane, i] = outputs[i, lane]
        for i in range(slopes.shape[1]):
            differentiate(layout, slots, i, slopes.shape[2] > layout[WEIGHT_GRADIENT] - layout[GRADIENT])
            for lane in range(live):
                target = slopes[first + lane, i]
                for j in range(len(target)):
                    target[j] = gradient[j, lane]


@kernel
def iterate(
    layout: np.ndarray, slots: np.ndarray, given: np.ndarray, x0: np.ndarray, inputs: np.ndarray, values: np.ndarray
) -> None:
    """Iterate the program in time: values[w, t] = f(x, inputs[w, t]), for each run w.

    The state x is x0[w] at first, and then the leading entries of the previous values.
    """
    outputs, n = slots[layout[OUTPUTS] :], x0.shape[1]
    prepare(layout, slots, given, 0)
    for first in range(0, len(x0), LANES):
        live = min(LANES, len(x0) - first)
        for t in range(inputs.shape[1]):
            for lane in range(live):
                for i in range(n):
                    slots[i, lane] = values[first + lane, t - 1, i] if t else x0[first + lane, i]
                for i in range(inputs.shape[2]):
                    slots[n + i, lane] = inputs[first + lane, t, i]
            call(layout[FORWARD], slots)
            for lane in range(live):
                for i in range(values.shape[2]):
                    values[first + lane, t, i] = outputs[i, lane]
