"""Unrolling a function of small arrays into straight-line Python, so that its equation is written once.

A NumPy call costs as much as twenty operations on floats, and broadcasts slowly over a short last axis. So the
function runs once on symbols, and what it did is replayed on plain floats, or on whole columns of a batch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

# Beyond this many operations the function itself is faster.
MOST_OPERATIONS = 1000

# The expression for each ufunc, on floats and on columns alike.
_OPERATORS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "square": "{0} * {0}",
    "absolute": "abs({0})",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "bitwise_and": "{0} & {1}",
    "logical_and": "{0} & {1}",
}
_FUNCTIONS = ("sin", "cos", "tan", "tanh", "exp", "log", "sqrt", "isfinite")
_ON_FLOATS = {
    **_OPERATORS,
    **{name: name + "({0})" for name in _FUNCTIONS},
    "power": "pow({0}, {1})",
    "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",  # Unlike `max`, this keeps NaN.
    "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
    "where": "{1} if {0} else {2}",
    "full_like": "{1}",
}
_ON_COLUMNS = {
    **_OPERATORS,
    **{name: name + "({0})" for name in _FUNCTIONS},
    **{name: name + "({0}, {1})" for name in ("power", "maximum", "minimum", "full_like")},
    "where": "where({0}, {1}, {2})",
}
# x op neutral = x.
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "maximum": -np.inf, "minimum": np.inf}


class Untraceable(Exception):
    """The function does something that has no straight-line form here."""


class _Symbol:
    """An argument, or the result of an operation. Any use of it but through `_Symbols` raises."""

    def __init__(self, name: str, operation: str = "", arguments: Sequence[Any] = ()) -> None:
        self.name, self.operation, self.arguments = name, operation, arguments

    def __bool__(self) -> bool:
        raise Untraceable("a branch on a value")

    def __eq__(self, other: object) -> bool:
        raise Untraceable("a comparison of values")


class _Tape:
    """The operations so far, in order, each recorded once."""

    def __init__(self) -> None:
        self.symbols: dict[tuple[str, ...], _Symbol] = {}
        self.constants: dict[str, tuple[str, Any]] = {}

    def record(self, operation: str, *arguments: Any) -> Any:
        """The result: a constant, an earlier symbol, or a new one."""
        if not any(isinstance(a, _Symbol) for a in arguments):
            return getattr(np, operation)(*arguments).item()
        if (simpler := self._simplified(operation, *arguments)) is not None:
            return simpler
        if operation not in _ON_FLOATS or len(self.symbols) > MOST_OPERATIONS:
            raise Untraceable(operation)
        key = (operation, *map(self.name, arguments))
        return self.symbols.setdefault(key, _Symbol(f"t{len(self.symbols)}", operation, arguments))

    def name(self, entry: Any) -> str:
        """What a symbol or a constant is called in the code."""
        if isinstance(entry, _Symbol):
            return entry.name
        value = bool(entry) if isinstance(entry, bool | np.bool_) else float(entry)
        return self.constants.setdefault(repr(value), (f"c{len(self.constants)}", value))[0]

    def _simplified(self, operation: str, a: Any, b: Any = None, c: Any = None) -> Any:
        """The same result to rounding in fewer operations, or None."""
        if not isinstance(a, _Symbol):
            if operation == "where":
                return b if a else c
            return self.record(operation, b, a) if operation in ("add", "multiply") else None
        scaled = a.operation == "multiply" and not isinstance(a.arguments[1], _Symbol)
        if operation == "sqrt" and scaled and a.arguments[1] > 0:
            return self.record("multiply", self.record("sqrt", a.arguments[0]), a.arguments[1] ** 0.5)
        if b is None or isinstance(b, _Symbol):
            return None
        if b == _NEUTRAL.get(operation):
            return a
        if operation == "divide" and b:
            return self.record("multiply", a, 1 / b)
        if operation == "multiply" and (scaled or not b):
            return self.record("multiply", a.arguments[0], a.arguments[1] * b) if b else 0.0
        if operation == "power" and b in (2, 0.5):
            return self.record("square" if b == 2 else "sqrt", a)
        return None


class _Symbols(np.ndarray):
    """An array of symbols and constants. NumPy does its indexing and broadcasting, and the tape its arithmetic."""

    tape: Any

    @classmethod
    def of(cls, entries: Any, tape: _Tape) -> "_Symbols":
        array = np.asarray(entries, dtype=object).view(cls)
        array.tape = tape
        return array

    def __array_finalize__(self, source: Any) -> None:
        self.tape = getattr(source, "tape", None)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and not options and np.ndim(inputs[1]) <= 2:
            a, b = inputs
            return (a * b).sum(-1, initial=0.0) if b.ndim == 1 else (a[..., None] * b).sum(-2, initial=0.0)
        if ufunc.__name__ == "clip" and not options:
            return np.minimum(np.maximum(inputs[0], inputs[1]), inputs[2])
        if "out" in options or method not in ("__call__", "reduce"):
            raise Untraceable(f"{ufunc.__name__}.{method}")
        options.pop("dtype", None)
        return self._each(ufunc.__name__, ufunc.nin, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.where:
            return self._each("where", 3, "__call__", arguments, options)
        result = super().__array_function__(function, types, arguments, options)
        return self.of(result, self.tape) if isinstance(result, np.ndarray) and result.dtype == object else result

    def _each(self, operation: str, arity: int, method: str, inputs: Any, options: Any) -> "_Symbols":
        each = getattr(np.frompyfunc(partial(self.tape.record, operation), arity, 1), method)
        return self.of(each(*(np.asarray(a, dtype=object) for a in inputs), **options), self.tape)


def unroll(function: Callable[..., Any], widths: Sequence[int], *, floats: bool) -> Callable[..., Any]:
    """`function` as one that takes and returns channels: sequences of floats, or else of (batch,) columns.

    It must be pure, take (batch, width) arrays, and return a tuple of (batch, m) or (batch,) arrays; the latter
    become one bare channel. A product with a constant zero is dropped, and with it any NaN that it would carry.
    """
    tape = _Tape()
    inputs = [[_Symbol(f"a{i}_{j}") for j in range(width)] for i, width in enumerate(widths)]
    try:
        results = function(*(_Symbols.of([row], tape) for row in inputs))
        outputs = [np.asarray(result, dtype=object) for result in results]
    except Exception as error:  # Whatever the function raises on symbols, it still runs on arrays.
        raise Untraceable(str(error)) from error
    first = next(symbol for row in inputs for symbol in row)
    for output in outputs:  # A constant result must still fill its column.
        output.flat[:] = [e if isinstance(e, _Symbol) else tape.record("full_like", first, e) for e in output.flat]
    source = _source(tape, inputs, outputs, _ON_FLOATS if floats else _ON_COLUMNS)
    # NumPy takes an array faster than a float, which it converts at every call.
    constants = {name: value if floats else np.array(value) for name, value in tape.constants.values()}
    scope: dict[str, Any] = vars(math if floats else np) | constants
    exec(source, scope)
    return scope["unrolled"]


def _source(tape: _Tape, inputs: list[list[_Symbol]], outputs: list[np.ndarray], forms: dict[str, str]) -> str:
    """A result that is used once is written in place, which frees its column early. Unused ones are left out."""
    uses = dict.fromkeys((entry.name for output in outputs for entry in output.flat), 2)
    for symbol in reversed(tape.symbols.values()):
        for i, argument in enumerate(symbol.arguments if uses.get(symbol.name) else ()):
            uses[tape.name(argument)] = uses.get(tape.name(argument), 0) + forms[symbol.operation].count(f"{{{i}}}")
    lines = [f"[{', '.join(map(tape.name, row))}] = a{i}" for i, row in enumerate(inputs)]
    inline: dict[str, str] = {}
    for symbol in tape.symbols.values():
        expression = forms[symbol.operation].format(*(inline.get(t, t) for t in map(tape.name, symbol.arguments)))
        if uses.get(symbol.name) == 1 and expression.count("(") < 50:  # Python's parser limits nesting.
            inline[symbol.name] = f"({expression})"
        elif uses.get(symbol.name):
            lines.append(f"{symbol.name} = {expression}")
    returned = (tape.name(o[0]) if o.ndim == 1 else f"[{', '.join(map(tape.name, o[0]))}]" for o in outputs)
    head = f"def unrolled({', '.join(f'a{i}' for i in range(len(inputs)))}):"
    return "\n    ".join([head, *lines, f"return {', '.join(returned)},"])
