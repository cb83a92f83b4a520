"""A traced function as a graph of numbers, and that graph's derivative."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.tracing import Symbol, Symbols, Tape, trace

# Compiling takes about 0.1 ms for each operation, so beyond this many it no longer pays.
MOST_OPERATIONS = 60_000


class Graph(NamedTuple):
    """The scalar operations of a traced function, outputs = f(inputs, weights, constants), all flat vectors.

    Values are numbered: the inputs, the weights, the constants, and then the result of each operation. The
    constants' values are no part of the graph, so that other scales or gains need no new code.
    """

    inputs: int
    variables: int  # how many of the first inputs are differentiated, besides the weights
    weights: int
    constants: int
    operations: tuple[tuple[str, tuple[int, ...]], ...]
    outputs: tuple[int, ...]
    exact: bool = True  # if false, a product and a sum may be fused, and so rounded once instead of twice

    @property
    def leaves(self) -> int:
        """The number of values that are given and not computed: the inputs, the weights and the constants."""
        return self.inputs + self.weights + self.constants

    def interpret(self, given: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Evaluate the graph with NumPy on (rows, inputs) points. `given` holds the weights and then the constants."""
        values = [*rows.T, *given]
        with np.errstate(all="ignore"):
            for operation, arguments in self.operations:
                values.append(1.0 * getattr(np, operation)(*[values[i] for i in arguments]))
        return np.column_stack([np.broadcast_to(values[i], len(rows)) for i in self.outputs])


def traced_graph(
    function: Callable[..., Any], widths: Sequence[int], variables: int, exact: bool = True
) -> tuple[Graph, np.ndarray]:
    """Trace function(*inputs, weights), and return its graph and the values of its constants.

    Each argument is passed as a (1, width) array of symbols.

    The function returns one array, or a tuple whose arrays are joined. See `trace` for `exact`. Raises `Untraceable`.
    """

    def as_tuple(*arrays: Symbols) -> Sequence[Any]:
        return result if isinstance(result := function(*arrays), tuple) else (result,)

    inputs, operations, outputs, *_, exact = trace(as_tuple, widths, MOST_OPERATIONS, exact)
    results = [entry for output in outputs for entry in output.flat]
    entries = [*(entry for symbol in operations for entry in symbol.arguments), *results]
    constants = [float(entry) for entry in entries if type(entry) is not Symbol]
    given, slots = sum(widths), iter(range(sum(widths), sum(widths) + len(constants)))
    numbers = {id(symbol): i for i, symbol in enumerate(symbol for row in inputs for symbol in row)}
    numbers |= {id(symbol): i for i, symbol in enumerate(operations, given + len(constants))}

    def numbered(entries: Sequence[Any]) -> tuple[int, ...]:
        return tuple([numbers[id(entry)] if type(entry) is Symbol else next(slots) for entry in entries])

    listed = tuple((symbol.operation, numbered(symbol.arguments)) for symbol in operations)
    sizes = given - widths[-1], variables, widths[-1], len(constants)
    return Graph(*sizes, listed, numbered(results), exact), np.array(constants)


# For result r = operation(a, b, c) with adjoint g: what each argument's adjoint gains. None is nothing.
_ADJOINTS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda g, r, a, b: (g, g),
    "subtract": lambda g, r, a, b: (g, -g),
    "multiply": lambda g, r, a, b: (g * b, g * a),
    "divide": lambda g, r, a, b: (g * (1 / b), -(g * (1 / b)) * r),
    "negative": lambda g, r, a: (-g,),
    "square": lambda g, r, a: (g * (a + a),),
    "absolute": lambda g, r, a: (g * np.sign(a),),
    "copysign": lambda g, r, a, b: (g * np.copysign(1.0, a) * np.copysign(1.0, b), None),
    "fmod": lambda g, r, a, b: (g, g * (r - a) / b),
    "maximum": lambda g, r, a, b: (np.where(a >= b, g, 0.0), np.where(a >= b, 0.0, g)),
    "minimum": lambda g, r, a, b: (np.where(a <= b, g, 0.0), np.where(a <= b, 0.0, g)),
    "where": lambda g, r, a, b, c: (None, np.where(a, g, 0.0), np.where(a, 0.0, g)),
    "power": lambda g, r, a, b: (_times(g, b * a ** (b - 1)), _times(g, np.where(a > 0, r * np.log(a), 0.0))),
    "sqrt": lambda g, r, a: (_times(g, 0.5 / r),),
    "exp": lambda g, r, a: (_times(g, r),),
    "expm1": lambda g, r, a: (_times(g, r + 1),),
    "log": lambda g, r, a: (_times(g, 1 / a),),
    "log1p": lambda g, r, a: (_times(g, 1 / (1 + a)),),
    "sin": lambda g, r, a: (g * np.cos(a),),
    "cos": lambda g, r, a: (-g * np.sin(a),),
    "tan": lambda g, r, a: (g * (1 + r * r),),
    "sinh": lambda g, r, a: (g * np.cosh(a),),
    "cosh": lambda g, r, a: (g * np.sinh(a),),
    "tanh": lambda g, r, a: (g * (1 - r * r),),
    "arcsin": lambda g, r, a: (_times(g, 1 / np.sqrt(1 - a * a)),),
    "arccos": lambda g, r, a: (_times(g, -1 / np.sqrt(1 - a * a)),),
    "arctan": lambda g, r, a: (g / (1 + a * a),),
    "arctan2": lambda g, r, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
}


def _times(adjoint: Any, slope: Any) -> Any:
    """Return adjoint * slope, but 0 where the adjoint is 0 even if the slope is infinite, as at sqrt(max(x, 0))."""
    return np.where(adjoint == 0, 0.0, adjoint * slope)


class Adjoint(NamedTuple):
    """A graph with its reverse-mode derivative: gradient = seeds' d outputs / d (variables, weights)."""

    tape: Tape
    leaves: list[Symbol]
    outputs: list[Any]
    seeds: list[Symbol]
    gradient: list[Any]


def adjoint(graph: Graph) -> Adjoint:
    """Differentiate a graph in reverse mode. The seeds stay symbolic, so one sweep's code serves every output."""
    tape, seeds = Tape(), [Symbol() for _ in graph.outputs]
    values: list[Any] = [Symbol() for _ in range(graph.leaves)]
    wanted = [*range(graph.variables), *range(graph.inputs, graph.inputs + graph.weights)]
    varies = set(wanted)
    for operation, arguments in graph.operations:
        if operation in _ADJOINTS and not varies.isdisjoint(arguments):
            varies.add(len(values))
        values.append(tape.record(operation, *[values[i] for i in arguments]))
    adjoints: dict[int, Any] = {}

    def accumulate(i: int, term: Any) -> None:
        adjoints[i] = tape.record("add", adjoints[i], term) if i in adjoints else term

    for i, seed in zip(graph.outputs, seeds, strict=True):
        accumulate(i, seed)
    for i, (operation, arguments) in reversed(list(enumerate(graph.operations, graph.leaves))):
        if i in adjoints and i in varies:
            operands = (_Scalar(value, tape) for value in (adjoints[i], values[i], *[values[j] for j in arguments]))
            for j, term in zip(arguments, _ADJOINTS[operation](*operands), strict=True):
                if term is not None and j in varies:
                    accumulate(j, term.value)
    outputs = [values[i] for i in graph.outputs]
    return Adjoint(tape, values[: graph.leaves], outputs, seeds, [adjoints.get(i, 0.0) for i in wanted])


class _Scalar(np.lib.mixins.NDArrayOperatorsMixin):
    """A single symbol that supports NumPy's arithmetic, at a tenth of the cost of a one-element array."""

    def __init__(self, value: Any, tape: Tape) -> None:
        self.value, self.tape = value, tape

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any) -> "_Scalar":
        return _Scalar(self.tape.record(ufunc.__name__, *[getattr(a, "value", a) for a in inputs]), self.tape)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> "_Scalar":
        return self.__array_ufunc__(function, "", *arguments)
