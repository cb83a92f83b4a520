"""A traced function as straight-line Python, on plain floats or on whole columns of a batch.

A NumPy call costs as much as twenty operations on floats, and broadcasts slowly over a short last axis.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from closedloop_envs.tracing import Symbol, Untraceable, trace

# Beyond this many operations the function itself is faster.
MOST_OPERATIONS = 1000

# The expression for each operation, on floats and on columns alike.
_SHARED = {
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
    "logical_and": "{0} & {1}",
    **{name: name + "({0})" for name in ("sin", "cos", "tan", "tanh", "exp", "log", "sqrt", "isfinite")},
}
_ON_FLOATS = {
    **_SHARED,
    "power": "pow({0}, {1})",
    "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",  # Unlike `max`, this keeps NaN.
    "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
    "where": "{1} if {0} else {2}",
    "full_like": "{1}",
}
_ON_COLUMNS = {
    **_SHARED,
    **{name: name + "({0}, {1})" for name in ("power", "maximum", "minimum", "full_like")},
    "where": "where({0}, {1}, {2})",
}


def unroll(function: Callable[..., Any], widths: Sequence[int], *, floats: bool) -> Callable[..., Any]:
    """`function` as one that takes and returns channels: sequences of floats, or else of (batch,) columns.

    It must be pure, take (batch, width) arrays, and return a tuple of (batch, m) or (batch,) arrays; the latter
    become one bare channel. A product with a constant zero is dropped, and with it any NaN that it would carry.
    """
    inputs, operations, outputs = trace(function, widths, MOST_OPERATIONS)
    forms, first = _ON_FLOATS if floats else _ON_COLUMNS, next(symbol for row in inputs for symbol in row)
    if unknown := {symbol.operation for symbol in operations} - forms.keys():
        raise Untraceable(unknown.pop())
    scope: dict[str, Any] = dict(vars(math if floats else np))
    texts = {id(symbol): f"a{i}_{j}" for i, row in enumerate(inputs) for j, symbol in enumerate(row)}

    def text(entry: Any) -> str:
        if not isinstance(entry, Symbol):
            # NumPy takes an array faster than a float, which it converts at every call.
            scope[name := f"c{len(scope)}"] = entry if floats else np.array(entry)
            return name
        return texts[id(entry)]

    def result(entry: Any) -> str:
        """A constant must still fill its column."""
        return text(entry) if isinstance(entry, Symbol) else forms["full_like"].format(text(first), text(entry))

    uses = Counter({id(entry): 2 for output in outputs for entry in output.flat})
    for symbol in operations:
        for i, argument in enumerate(symbol.arguments):
            uses[id(argument)] += forms[symbol.operation].count(f"{{{i}}}")
    lines = [f"[{', '.join(map(text, row))}] = a{i}" for i, row in enumerate(inputs)]
    for symbol in operations:
        expression = forms[symbol.operation].format(*map(text, symbol.arguments))
        # A result that is used once is written in place, which frees its column early. The parser limits nesting.
        inline = uses[id(symbol)] == 1 and expression.count("(") < 50
        texts[id(symbol)] = f"({expression})" if inline else f"t{len(lines)}"
        lines += [] if inline else [f"t{len(lines)} = {expression}"]
    returned = (result(o[0]) if o.ndim == 1 else f"[{', '.join(map(result, o[0]))}]" for o in outputs)
    head = f"def unrolled({', '.join(f'a{i}' for i in range(len(inputs)))}):"
    exec("\n    ".join([head, *lines, f"return {', '.join(returned)},"]), scope)
    return scope["unrolled"]
