"""A graph and its adjoint as LLVM assembly.

The code works on one array of slots, each of which holds a value for `LANES` independent points:

    inputs | weights | constants | outputs | seeds | gradient | intermediate results

It has four entry points, each of which needs the ones before it:

    0  what depends on the weights and constants alone       2  the gradient in the variables
    1  the outputs                                           3  the gradient in the weights
"""

import struct
from collections.abc import Iterator
from itertools import count
from typing import Any

from closedloop_envs.tracing import Symbol, needed, trace
from metaici.codegen.graph import Graph, adjoint
from metaici.codegen.tanh import TANH_REACH, rational_tanh

LANES = 4
STAGES = 4
# LLVM's time grows faster than a function's length, so a stage is cut into functions of this many operations.
PIECE = 160

_V, _TRUTH = f"<{LANES} x double>", f"<{LANES} x i1>"
_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = dict(greater="ogt", greater_equal="oge", less="olt", less_equal="ole", equal="oeq", not_equal="une")  # noqa: C408
_INTRINSICS = {"absolute": "fabs", "sqrt": "sqrt", "floor": "floor"}
# The names in C's library of the functions that are called for one lane at a time.
LIBM = {name: name for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh")}
LIBM |= {"power": "pow", "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2", "fmod": "fmod"}


def assembly(graph: Graph, name: str) -> tuple[str, int]:
    """Return a graph's LLVM module and the number of slots it needs. Its entry points are `name` + "0" to "3"."""
    tape, leaves, outputs, seeds, gradient = adjoint(graph)
    fixed = set(map(id, leaves[graph.inputs :]))
    operations = needed(tape, [*outputs, *gradient])
    for symbol in operations:
        if all(type(a) is not Symbol or id(a) in fixed for a in symbol.arguments):
            fixed.add(id(symbol))
    groups = fixed, *(set(map(id, needed(tape, results))) for results in (outputs, gradient[: graph.variables]))
    stages: list[list[Symbol]] = [[] for _ in range(STAGES)]
    for symbol in operations:
        stages[next((i for i, group in enumerate(groups) if id(symbol) in group), 3)].append(symbol)

    first_output, first_seed = graph.leaves, graph.leaves + len(outputs)
    slots = {id(symbol): i for i, symbol in (*enumerate(leaves), *enumerate(seeds, first_seed))}
    results = [*enumerate(outputs, first_output), *enumerate(gradient, first_seed + len(seeds))]
    result_stages = [1] * len(outputs) + [2] * graph.variables + [3] * graph.weights
    pieces = [(i, stage[k : k + PIECE]) for i, stage in enumerate(stages) for k in range(0, len(stage) + 1, PIECE)]
    home = {id(symbol): p for p, (_, piece) in enumerate(pieces) for symbol in piece}
    last = {stage: p for p, (stage, _) in enumerate(pieces)}
    stores: list[list[tuple[int, Any]]] = [[] for _ in pieces]
    for (slot, value), stage in zip(results, result_stages, strict=True):
        made_here = id(value) in home and pieces[home[id(value)]][0] == stage
        stores[home[id(value)] if made_here else last[stage]].append((slot, value))
    free = count(first_seed + len(seeds) + len(gradient))
    for p, (_, piece) in enumerate(pieces):
        for value in [*(a for symbol in piece for a in symbol.arguments), *(value for _, value in stores[p])]:
            if home.get(id(value), p) != p and id(value) not in slots:
                slots[id(value)] = next(free)
                stores[home[id(value)]].append((slots[id(value)], value))

    text = [*_library()]
    for p, (stage, piece) in enumerate(pieces):
        body = _Body(slots, fused=stage > 1 or not graph.exact)
        body.compute(piece, stores[p])
        text += [f"define internal void @piece{p}(ptr noalias %slots) noinline nounwind {{", *body.lines, "ret void }"]
    for stage in range(STAGES):
        calls = [f"call void @piece{p}(ptr %slots)" for p, (own, _) in enumerate(pieces) if own == stage]
        text += [f"define void @{name}{stage}(ptr %slots) nounwind {{", *calls, "ret void }"]
    return "\n".join(text), next(free)


def _library() -> Iterator[str]:
    yield from (f"declare {_V} @llvm.{name}.v{LANES}f64({_V})" for name in _INTRINSICS.values())
    yield from (f"declare double @{c}(double{', double' * (c in ('pow', 'atan2', 'fmod'))})" for c in LIBM.values())
    yield f"declare {_V} @llvm.copysign.v{LANES}f64({_V}, {_V})"
    tanh = trace(lambda a: (rational_tanh(a.clip(-TANH_REACH, TANH_REACH)),), [1], 99)
    ((argument,),), operations, (result,), *_ = tanh
    body = _Body({}, fused=True)
    body.values[id(argument)] = "%a"
    body.compute(operations, [])
    yield from (f"define internal fastcc {_V} @tanh4({_V} %a) noinline nounwind readnone {{", *body.lines)
    yield f"ret {_V} {body.value(result.item())} }}"


class _Body:
    """The LLVM instructions of one function. `fused` allows a product and a sum to become one instruction."""

    def __init__(self, slots: dict[int, int], fused: bool) -> None:
        self.slots, self.flags = slots, "contract" if fused else ""
        self.lines: list[str] = []
        self.values: dict[int, str] = {}

    def compute(self, operations: list[Symbol], stores: list[tuple[int, Any]]) -> None:
        """Emit the operations, and store each wanted result as soon as it is computed, which frees its register."""
        targets: dict[int, list[int]] = {}
        for slot, value in stores:
            targets.setdefault(id(value), []).append(slot)
        for symbol in operations:
            self.values[id(symbol)] = self._operate(symbol.operation, *map(self.value, symbol.arguments))
            for slot in targets.pop(id(symbol), ()):
                self._store(slot, symbol)
        for slot, value in stores:
            if id(value) in targets:
                self._store(slot, value)

    def value(self, entry: Any) -> str:
        if type(entry) is not Symbol:
            return "<" + ", ".join([f"double 0x{struct.pack('>d', entry).hex()}"] * LANES) + ">"
        if id(entry) not in self.values:
            self.values[id(entry)] = self._emit(f"load {_V}, ptr {self._address(self.slots[id(entry)])}, align 8")
        return self.values[id(entry)]

    def _store(self, slot: int, entry: Any) -> None:
        self.lines.append(f"store {_V} {self.value(entry)}, ptr {self._address(slot)}, align 8")

    def _address(self, slot: int) -> str:
        return self._emit(f"getelementptr {_V}, ptr %slots, i64 {slot}")

    def _emit(self, instruction: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def _select(self, test: str, a: str, b: str, yes: str, no: str) -> str:
        return self._emit(f"select {_TRUTH} {self._emit(f'fcmp {test} {_V} {a}, {b}')}, {_V} {yes}, {_V} {no}")

    def _operate(self, operation: str, a: str, *rest: str) -> str:
        if operation in _ARITHMETIC:
            return self._emit(f"{_ARITHMETIC[operation]} {self.flags} {_V} {a}, {rest[0]}")
        if operation in _INTRINSICS:
            return self._emit(f"call {_V} @llvm.{_INTRINSICS[operation]}.v{LANES}f64({_V} {a})")
        if operation in LIBM:
            result = "poison"
            for lane in range(LANES):
                own = ", ".join(f"double {self._emit(f'extractelement {_V} {v}, i32 {lane}')}" for v in (a, *rest))
                value = self._emit(f"call double @{LIBM[operation]}({own})")
                result = self._emit(f"insertelement {_V} {result}, double {value}, i32 {lane}")
            return result
        zero, one = self.value(0.0), self.value(1.0)
        match operation:
            case "tanh":
                return self._emit(f"call fastcc {_V} @tanh4({_V} {a})")
            case "negative":
                return self._emit(f"fneg {_V} {a}")
            case "copysign":
                return self._emit(f"call {_V} @llvm.copysign.v{LANES}f64({_V} {a}, {_V} {rest[0]})")
            case "square":
                return self._operate("multiply", a, a)
            case "maximum" | "minimum":  # Both keep a NaN in either argument, as NumPy's do.
                larger = self._select("olt" if operation == "maximum" else "ogt", a, rest[0], rest[0], a)
                return self._select("uno", rest[0], rest[0], rest[0], larger)
            case "where":
                return self._select("une", a, zero, *rest)
            case "sign":
                other = self._select("olt", a, zero, self.value(-1.0), self._operate("absolute", a))
                return self._select("ogt", a, zero, one, other)
            case "isfinite":
                return self._select("olt", self._operate("absolute", a), self.value(float("inf")), one, zero)
            case "logical_not":
                return self._select("oeq", a, zero, one, zero)
            case "logical_and":
                return self._select("une", a, zero, self._select("une", rest[0], zero, one, zero), zero)
            case "logical_or":
                return self._select("une", a, zero, one, self._select("une", rest[0], zero, one, zero))
        return self._select(_COMPARISONS[operation], a, rest[0], one, zero)
