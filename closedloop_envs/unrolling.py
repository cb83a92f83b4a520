"""A traced function as straight-line Python, on plain floats or on whole columns of a batch.

A NumPy call costs as much as twenty operations on floats, and broadcasts slowly over a short last axis.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from closedloop_envs.tracing import OPERATIONS, PREDICATES, Symbol, Trace, Untraceable, trace

MOST_OPERATIONS = 20_000
# A long function whose NumPy calls each do many operations, as large matrix products do, is faster as it is.
SHORT_FUNCTION, MOST_OPERATIONS_PER_CALL = 1000, 20

# The expression for each operation, on floats and on columns alike.
_SHARED = {
    **{name: name + "({0})" for name in OPERATIONS},
    **{name: name + "({0}, {1})" for name in ("power", "arctan2", "fmod", "copysign", "maximum", "minimum")},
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
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
}
_ON_FLOATS = {
    **_SHARED,
    **{"arc" + name: f"a{name}({{0}})" for name in ("sin", "cos", "tan")},
    "arctan2": "atan2({0}, {1})",
    "power": "pow({0}, {1})",
    "sign": "1.0 if {0} > 0.0 else -1.0 if {0} < 0.0 else abs({0})",
    "floor": "copysign(floor({0}), {0})",  # `math.floor` gives an integer.
    "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",  # Unlike `max`, this keeps NaN.
    "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
    "logical_not": "not {0}",
    "where": "{1} if {0} else {2}",
    "number": "(1.0 if {0} else 0.0)",
    "full": "{1}",
}
_ON_COLUMNS = {
    **_SHARED,
    "where": "where({0}, {1}, {2})",
    "number": "({0} * 1.0)",
    "full": "full(shape({0}), {1})",
}


def unroll(function: Callable[..., Any], widths: Sequence[int], *, floats: bool) -> Callable[..., Any]:
    """Return `function` as one that takes and returns channels: sequences of floats, or else of (batch,) columns.

    It must be pure, take (batch, width) arrays, and return a tuple of (batch, m) or (batch,) arrays; the latter
    become one bare channel. The results are NumPy's, infinity and NaN included, except that integers come as floats.
    Raises `Untraceable` if the function cannot be traced, or would only become slower.
    """
    traced = trace(function, widths, MOST_OPERATIONS)
    if len(traced.operations) > max(SHORT_FUNCTION, MOST_OPERATIONS_PER_CALL * traced.calls):
        raise Untraceable("a function that is faster on arrays")
    if not floats:
        return _generate(traced, floats=False)
    on_columns = cache(lambda: _generate(traced, floats=False))

    def through_numpy(*signals: Sequence[float]) -> tuple[Any, ...]:
        """Repeat a call on NumPy's floats, which give infinity or NaN where Python's floats raise."""
        with np.errstate(all="ignore"):
            results = on_columns()(*(np.array(signal, dtype=float) for signal in signals))
        return tuple(np.array(result).tolist() for result in results)

    return _generate(traced, floats=True, on_error=through_numpy)


def _generate(traced: Trace, *, floats: bool, on_error: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Write the graph as Python and return that function. It calls `on_error` if its arithmetic raises."""
    inputs, operations, outputs, boolean, *_ = traced
    forms, first = _ON_FLOATS if floats else _ON_COLUMNS, next(symbol for row in inputs for symbol in row)
    scope: dict[str, Any] = {**vars(math if floats else np), "on_error": on_error}
    texts = {id(symbol): f"a{i}_{j}" for i, row in enumerate(inputs) for j, symbol in enumerate(row)}

    def text(entry: Any, truth: bool = False) -> str:
        """Return the Python expression for an entry as a float, or as a boolean if `truth`."""
        if not isinstance(entry, Symbol):
            value = bool(entry) if truth else float(entry)
            # NumPy takes an array faster than a float, which it converts at every call.
            scope[name := f"c{len(scope)}"] = value if floats else np.array(value)
            return name
        if truth == (entry.operation in PREDICATES):
            return texts[id(entry)]
        return f"({texts[id(entry)]} != 0.0)" if truth else forms["number"].format(texts[id(entry)])

    def result(entry: Any, truth: bool) -> str:
        """Return the expression for one output, in which a constant is broadcast to fill its column."""
        written = text(entry, truth)
        return written if isinstance(entry, Symbol) else forms["full"].format(text(first), written)

    uses = Counter({id(entry): 2 for output in outputs for entry in output.flat})
    for symbol in operations:
        for i, argument in enumerate(symbol.arguments):
            uses[id(argument)] += forms[symbol.operation].count(f"{{{i}}}")
    lines = [f"[{', '.join(map(text, row))}] = a{i}" for i, row in enumerate(inputs)]
    for symbol in operations:
        logical, choice = symbol.operation.startswith("logical"), symbol.operation == "where"
        operands = [text(a, truth=logical or (choice and i == 0)) for i, a in enumerate(symbol.arguments)]
        expression = forms[symbol.operation].format(*operands)
        # A result that is used once is written in place, which frees its column early. The parser limits nesting.
        inline = uses[id(symbol)] == 1 and expression.count("(") < 50
        texts[id(symbol)] = f"({expression})" if inline else f"t{len(lines)}"
        lines += [] if inline else [f"t{len(lines)} = {expression}"]
    returned = [
        result(output[0], truth) if output.ndim == 1 else f"[{', '.join(result(e, truth) for e in output[0])}]"
        for output, truth in zip(outputs, boolean, strict=True)
    ]
    lines.append(f"return {', '.join(returned)},")
    arguments = ", ".join(f"a{i}" for i in range(len(inputs)))
    if on_error:
        lines = ["try:", *(f"    {line}" for line in lines), "except (ArithmeticError, ValueError):"]
        lines.append(f"    return on_error({arguments})")
    exec("\n    ".join([f"def unrolled({arguments}):", *lines]), scope)
    return scope["unrolled"]
