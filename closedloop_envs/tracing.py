"""Running a function of small arrays once on symbols, to get the graph of its scalar operations.

The function may be written for NumPy or for torch. Indexing, broadcasting and reshaping are done by NumPy on
arrays of symbols, so the graph holds arithmetic alone. An equation is thus written once: `unrolling` replays its
graph as plain Python, and metaici compiles it.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

# The ufuncs that a graph may hold, by their NumPy names, and `where`. A truth value is a number, 0 or 1.
# fmt: off
OPERATIONS = frozenset({
    "add", "subtract", "multiply", "divide", "negative", "square", "absolute", "sign", "floor", "maximum", "minimum",
    "greater", "greater_equal", "less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "logical_not",
    "isfinite", "where", "power", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh",
    "arcsin", "arccos", "arctan", "arctan2",
})
_SYNONYMS = {
    "bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not", "fabs": "absolute",
    # torch's names
    "cat": "concatenate", "clamp": "clip", "unsqueeze": "expand_dims", "mul": "multiply", "sub": "subtract",
    "div": "divide", "neg": "negative", "gt": "greater", "ge": "greater_equal", "lt": "less",
    "le": "less_equal", "mm": "matmul", "mv": "matmul",
}
# fmt: on
# x op neutral = x.
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "maximum": -np.inf, "minimum": np.inf}


class Untraceable(Exception):
    """The function does something that has no straight-line form here."""


class Symbol:
    """An argument, or the result of an operation. Any use of it but through `Symbols` raises."""

    __slots__ = ("arguments", "operation")
    __hash__ = object.__hash__

    def __init__(self, operation: str = "", arguments: Sequence[Any] = ()) -> None:
        self.operation, self.arguments = operation, arguments

    def __bool__(self) -> bool:
        raise Untraceable("a branch on a value")

    def __eq__(self, other: object) -> bool:
        raise Untraceable("a comparison of values")


class Tape:
    """At most `limit` operations, in order, each recorded once."""

    def __init__(self, limit: float = np.inf) -> None:
        self.limit = limit
        self.symbols: dict[tuple[Any, ...], Symbol] = {}

    def record(self, operation: str, *arguments: Any) -> Any:
        """The result: a constant, an earlier symbol, or a new one."""
        kinds = [type(a) is Symbol for a in arguments]
        if operation == "sqrt" and kinds[0] and _is_scaled(root := arguments[0]) and root.arguments[1] > 0:
            return self.record("multiply", self.record("sqrt", root.arguments[0]), root.arguments[1] ** 0.5)
        if not all(kinds):
            if not any(kinds):
                return getattr(np, operation)(*arguments).item()
            if (simpler := self._simplify(operation, *arguments)) is not None:
                return simpler
        key = (operation, *[id(a) if kind else float(a).hex() for a, kind in zip(arguments, kinds, strict=True)])
        if (symbol := self.symbols.get(key)) is None:
            if operation not in OPERATIONS or len(self.symbols) >= self.limit:
                raise Untraceable(f"{operation} is unknown, or there are too many operations")
            symbol = self.symbols[key] = Symbol(operation, arguments)
        return symbol

    def _simplify(self, operation: str, a: Any, b: Any, c: Any = None) -> Any:
        """The same result to rounding in fewer operations, or None. A product with 0 drops any NaN too."""
        if type(a) is not Symbol:
            if operation == "where":
                return b if a else c
            if operation == "divide" and not a:
                return 0.0
            return self.record(operation, b, a) if operation in ("add", "multiply") else None
        if type(b) is Symbol or operation == "where":
            return b if operation == "where" and Symbol not in (type(b), type(c)) and b == c else None
        if b == _NEUTRAL.get(operation):
            return a
        if operation == "divide" and b:
            return self.record("multiply", a, 1 / b)
        if operation == "multiply" and (_is_scaled(a) or not b):
            return self.record("multiply", a.arguments[0], a.arguments[1] * b) if b else 0.0
        if operation == "power" and b in (2, 0.5):
            return self.record("square" if b == 2 else "sqrt", a)
        if operation == "power" and b in (3, 4):
            return self.record("multiply", self.record("power", a, b - 1), a)
        return None


def _is_scaled(symbol: Symbol) -> bool:
    return symbol.operation == "multiply" and type(symbol.arguments[1]) is not Symbol


class Symbols(np.ndarray):
    """An array of symbols and constants, which passes for a NumPy array and for a torch tensor."""

    __array_priority__ = 2000  # Above a tensor's, or x - tensor would be left to torch's reflected operator.
    tape: Any

    @classmethod
    def of(cls, entries: Any, tape: Tape) -> "Symbols":
        """`entries` as an array whose arithmetic is recorded on `tape`."""
        array = np.asarray(entries, dtype=object).view(cls)
        array.tape = tape
        return array

    def __array_finalize__(self, source: Any) -> None:
        self.tape = getattr(source, "tape", None)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return found if isinstance(found, np.ndarray) else self.of(found, self.tape)

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value.item() if isinstance(value, Symbols) and not value.ndim else value)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and not options:
            a, b = (self.of(part, self.tape) for part in inputs)
            if b.ndim == 1:
                return (a * b).sum(-1, initial=0.0)
            return (a[..., None] * (b if a.ndim == 1 else b[..., None, :, :])).sum(-2, initial=0.0)
        if ufunc.__name__ == "clip" and not options:
            return np.minimum(np.maximum(inputs[0], inputs[1]), inputs[2])
        if ufunc is np.remainder and not options:
            return inputs[0] - inputs[1] * np.floor(inputs[0] / inputs[1])
        if method not in ("__call__", "reduce"):
            raise Untraceable(f"{ufunc.__name__}.{method}")
        options.pop("dtype", None)
        (target,) = options.pop("out", (None,))
        result = self._map(_SYNONYMS.get(ufunc.__name__, ufunc.__name__), ufunc.nin, method, inputs, options)
        if target is None:
            return result
        target[...] = result
        return target

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.where:
            return self._map("where", 3, "__call__", arguments, options)
        if function in (np.linalg.solve, np.linalg.inv):
            return self._solve(*arguments)
        result = super().__array_function__(function, types, arguments, options)
        return self.of(result, self.tape) if isinstance(result, np.ndarray) and result.dtype == object else result

    def _map(self, operation: str, arity: int, method: str, inputs: Any, options: Any) -> "Symbols":
        each = getattr(np.frompyfunc(partial(self.tape.record, operation), arity, 1), method)
        return self.of(each(*(np.asarray(a, dtype=object) for a in inputs), **options), self.tape)

    def _solve(self, a: Any, b: Any = None) -> Any:
        """a^-1 b, or a^-1, by Gauss-Jordan elimination. Rows are swapped by `where`, so that each pivot is largest."""
        a, b = self.of(a, self.tape), self.of(np.eye(a.shape[-1]) if b is None else b, self.tape)
        if b.ndim == 1 or b.shape == a.shape[:-1]:
            return self._solve(a, b[..., None])[..., 0]
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        joined = np.concatenate([np.broadcast_to(part, batch + part.shape[-2:]) for part in (a, b)], axis=-1)
        rows = list(np.moveaxis(joined, -2, 0))
        for k in range(len(rows)):
            for i in range(k + 1, len(rows)):
                if any(type(entry) is Symbol or entry for entry in rows[i][..., 0].flat):
                    swap = abs(rows[i][..., :1]) > abs(rows[k][..., :1])
                    rows[k], rows[i] = np.where(swap, rows[i], rows[k]), np.where(swap, rows[k], rows[i])
            pivot = rows[k][..., 1:] / rows[k][..., :1]
            rows = [pivot if i == k else row[..., 1:] - row[..., :1] * pivot for i, row in enumerate(rows)]
        return np.stack(rows, axis=-2)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        return _torch_call(function.__name__.strip("_"), *arguments, **options or {})

    def __getattr__(self, name: str) -> Any:
        """A tensor's method, such as x.sin()."""
        if name.startswith("_") or not (name in _torch_forms() or hasattr(np, _SYNONYMS.get(name, name))):
            raise AttributeError(name)
        return partial(_torch_call, name, self)

    def sum(self, *arguments: Any, **options: Any) -> Any:
        """With torch's keywords too."""
        return super().sum(*arguments, **_numpy_keywords(options))

    def transpose(self, *axes: Any) -> Any:
        """As in torch, two axes are swapped. NumPy would take them for a permutation."""
        return self.swapaxes(*axes) if len(axes) == 2 else super().transpose(*axes)


@cache
def _torch_forms() -> dict[str, Callable[..., Any]]:
    """The functions of torch that NumPy lacks, or means otherwise. Others go by their name."""
    return {
        "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
        "silu": lambda x, inplace=False: x * x.sigmoid(),
        "relu": lambda x, inplace=False: np.maximum(x, 0.0),
        "softplus": lambda x: np.maximum(x, 0.0) + np.log1p(np.exp(-abs(x))),
        "linear": lambda x, weight, bias=0.0: x @ weight.T + (0.0 if bias is None else bias),
        "clamp": lambda x, min=None, max=None: x.clip(min, max),
        "truediv": np.divide,
        "unbind": lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)),
        "new_tensor": lambda x, values: x.of(values, x.tape),
        "new_zeros": lambda x, *shape: x.of(np.zeros(np.hstack(shape)), x.tape),
        "expand_as": lambda x, other: np.broadcast_to(x, other.shape),
        "clone": lambda x: x.copy(),
        "transpose": np.swapaxes,
        "linalg_solve": np.linalg.solve,
        "linalg_inv": np.linalg.inv,
    }


# Besides ufuncs, these mean the same in both libraries.
_SHARED = {"concatenate", "concat", "stack", "expand_dims", "where", "clip", "sum", "zeros_like", "ones_like"}


def _torch_call(name: str, *arguments: Any, **options: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(plain, value))
        return value.numpy() if type(value).__module__ == "torch" and hasattr(value, "numpy") else value

    function = _torch_forms().get(name)
    if function is None:
        function = getattr(np, name := _SYNONYMS.get(name, name), None)
        if not (name in _SHARED or isinstance(function, np.ufunc)):
            raise Untraceable(f"torch's {name}")
    return function(*plain(arguments), **_numpy_keywords(options))  # type: ignore[misc]


def _numpy_keywords(options: dict[str, Any]) -> dict[str, Any]:
    return {{"dim": "axis", "keepdim": "keepdims"}.get(name, name): value for name, value in options.items()}


class Trace(NamedTuple):
    """What a function did: its arguments' symbols, the operations that its results need, and those results."""

    inputs: list[list[Symbol]]
    operations: list[Symbol]
    outputs: list[np.ndarray]  # of symbols and constants


def trace(function: Callable[..., Sequence[Any]], widths: Sequence[int], limit: float) -> Trace:
    """The graph of a pure function that takes (batch, width) arrays and returns a tuple of arrays.

    Raises `Untraceable` if it branches on a value, calls something unknown, or takes over `limit` operations.
    """
    tape, inputs = Tape(limit), [[Symbol() for _ in range(width)] for width in widths]
    try:
        with np.errstate(all="ignore"):
            outputs = [np.asarray(r, dtype=object) for r in function(*(Symbols.of([row], tape) for row in inputs))]
        for entry in (entry for output in outputs for entry in output.flat if type(entry) is not Symbol):
            float(entry)
    except Exception as error:  # Whatever the function raises on symbols, it still runs on arrays.
        raise Untraceable(str(error)) from error
    return Trace(inputs, needed(tape, [entry for output in outputs for entry in output.flat]), outputs)


def needed(tape: Tape, results: Sequence[Any]) -> list[Symbol]:
    """The operations on which these symbols depend, in order."""
    wanted = set(map(id, results))
    for symbol in reversed(tape.symbols.values()):
        if id(symbol) in wanted:
            wanted.update(map(id, symbol.arguments))
    return [symbol for symbol in tape.symbols.values() if id(symbol) in wanted]
