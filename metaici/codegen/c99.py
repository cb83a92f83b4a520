"""A graph as C99 statements, which need <math.h> alone."""

from collections.abc import Sequence

import numpy as np

from metaici.codegen.graph import Graph
from metaici.codegen.llvm import LIBM

# Any other operation is a function of C's library.
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "square": "{0} * {0}",
    "absolute": "fabs({0})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : fabs({0})",
    "maximum": "{0} > {1} || isnan({0}) ? {0} : {1}",  # Unlike fmax, this keeps NaN.
    "minimum": "{0} < {1} || isnan({0}) ? {0} : {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "logical_and": "{0} != 0 && {1} != 0",
    "logical_or": "{0} != 0 || {1} != 0",
    "logical_not": "{0} == 0",
    "isfinite": "isfinite({0}) != 0",
    "where": "{0} != 0 ? {1} : {2}",
}


def statements(graph: Graph, given: np.ndarray, inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """Return the C statements that compute `outputs` from `inputs`, both lists of C expressions such as "x[0]".

    `given` holds the values of the weights and the constants.

    Every input is read before any output is written, so the two may share an array.
    """
    used = {*graph.outputs, *(i for _, arguments in graph.operations for i in arguments)}
    lines = [f"const double v{i} = {source};" for i, source in enumerate(inputs) if i in used]
    values = [*(f"v{i}" for i in range(graph.inputs)), *map(_literal, given.tolist())]
    for operation, arguments in graph.operations:
        operands = [values[i] for i in arguments]
        call = f"{LIBM.get(operation, operation)}({', '.join(operands)})"
        values.append(f"v{len(lines) + graph.inputs}")
        lines.append(f"const double {values[-1]} = {_EXPRESSIONS.get(operation, call).format(*operands)};")
    return lines + [f"{target} = {values[i]};" for target, i in zip(outputs, graph.outputs, strict=True)]


def _literal(number: float) -> str:
    """Return a C literal that reproduces the number to the last bit."""
    text = repr(number).replace("inf", "HUGE_VAL").replace("nan", "NAN")
    return f"({text})" if text.startswith("-") else text
