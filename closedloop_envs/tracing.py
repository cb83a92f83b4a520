"""Running a function of small arrays once on symbols, to get the graph of its scalar operations.

The function may be written for NumPy or for torch. Indexing, broadcasting and reshaping are done by NumPy on
arrays of symbols, so the graph holds arithmetic alone. An equation is thus written once: `unrolling` replays its
graph as plain Python, and metaici compiles it.

The graph computes what NumPy does, or else `Untraceable` is raised. Every value in it is a float. Each array of
symbols knows whether NumPy would hold booleans, integers or floats there, and records the operations that give
NumPy's result for that type. Only the order of the terms in a sum, a matrix product or a linear solve may differ.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

# fmt: off
# The operations whose result is a truth value, 0 or 1.
PREDICATES = frozenset({
    "greater", "greater_equal", "less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "logical_not",
    "isfinite",
})
# The ufuncs that a graph may hold, by their NumPy names, and `where`.
OPERATIONS = PREDICATES | {
    "add", "subtract", "multiply", "divide", "negative", "square", "absolute", "sign", "copysign", "floor", "fmod",
    "maximum", "minimum", "where", "power", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh",
    "tanh", "arcsin", "arccos", "arctan", "arctan2",
}
# The operations that have no jump and no pole. Through them, a rounding error stays one, and NaN needs an overflow.
_CONTINUOUS = frozenset({
    "add", "subtract", "multiply", "negative", "square", "absolute", "maximum", "minimum", "exp", "expm1", "sin", "cos",
    "sinh", "cosh", "tanh", "arctan",
})
_TORCH_NAMES = {
    "cat": "concatenate", "clamp": "clip", "unsqueeze": "expand_dims", "mul": "multiply", "sub": "subtract",
    "div": "divide", "neg": "negative", "gt": "greater", "ge": "greater_equal", "lt": "less",
    "le": "less_equal", "mm": "matmul", "mv": "matmul",
}
# What these ufuncs mean when all their arguments are booleans.
_ON_BOOLEANS = {
    "add": "logical_or", "multiply": "logical_and", "bitwise_and": "logical_and", "bitwise_or": "logical_or",
    "bitwise_xor": "not_equal", "invert": "logical_not",
}
# NumPy's functions that only move entries about, and those that do all their arithmetic through ufuncs. Any other
# function may treat an array of objects in its own way, and so is not traced.
_REARRANGING = frozenset({
    "concatenate", "stack", "hstack", "vstack", "column_stack", "append", "unstack", "split", "hsplit", "array_split",
    "reshape", "ravel", "squeeze", "expand_dims", "atleast_1d", "atleast_2d", "transpose", "matrix_transpose",
    "swapaxes", "moveaxis", "broadcast_to", "flip", "roll", "tile", "repeat", "take", "delete", "diag", "diagonal",
    "tril", "triu", "copy", "shape", "ndim", "size", "fliplr", "flipud", "dstack", "take_along_axis", "resize",
    "rollaxis", "real", "pad", "insert",
})
_THROUGH_UFUNCS = frozenset({
    "clip", "sum", "prod", "mean", "max", "min", "amax", "amin", "any", "all", "diff", "trace", "polyval", "kron",
})
# fmt: on
_BOOL, _INT, _FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(float)
# x op neutral = x.
_NEUTRAL = {"multiply": 1.0, "divide": 1.0, "power": 1.0, "maximum": -np.inf, "minimum": np.inf}
# A float holds every integer up to this one.
_LARGEST_INTEGER = 2.0**53


class Untraceable(Exception):
    """Raised when a function cannot be recorded as a fixed sequence of scalar operations, as when it branches."""


class Symbol:
    """One scalar in a trace: an argument, or the result of an operation. Branching on it raises `Untraceable`.

    bound: the largest size that the value can have if it is a boolean or an integer, and otherwise None.
    """

    __slots__ = ("arguments", "bound", "operation")
    __hash__ = object.__hash__

    def __init__(self, operation: str = "", arguments: Sequence[Any] = ()) -> None:
        self.operation, self.arguments = operation, arguments
        self.bound: float | None = 1.0 if operation in PREDICATES else None

    def __bool__(self) -> bool:
        raise Untraceable("a branch on a value")

    def __eq__(self, other: object) -> bool:
        raise Untraceable("a comparison of values")


class Tape:
    """The record of a trace: up to `limit` scalar operations in order, each once. `calls` counts the
    calls on arrays.

    exact: if false, operations are also simplified in ways that hold only for finite values, and to rounding.
    """

    def __init__(self, limit: float = np.inf, exact: bool = True) -> None:
        self.limit, self.exact, self.calls = limit, exact, 0
        self.symbols: dict[tuple[Any, ...], Symbol] = {}

    def record(self, operation: str, *arguments: Any) -> Any:
        """Return the result of an operation on symbols and constants: a constant, an earlier symbol, or a new one."""
        kinds = [type(a) is Symbol for a in arguments]
        if not all(kinds):
            arguments = tuple([a if kind else float(a) for a, kind in zip(arguments, kinds, strict=True)])
            if not any(kinds):
                return float(getattr(np, operation)(*arguments))
            if (simpler := self._simplify(operation, *arguments)) is not None:
                return simpler
        key = (operation, *[id(a) if kind else a.hex() for a, kind in zip(arguments, kinds, strict=True)])
        if (symbol := self.symbols.get(key)) is None:
            if operation not in OPERATIONS or len(self.symbols) >= self.limit:
                raise Untraceable(f"{operation} is unknown, or there are too many operations")
            symbol = self.symbols[key] = Symbol(operation, arguments)
        return symbol

    def _simplify(self, operation: str, a: Any, b: Any, c: Any = None) -> Any:
        """Return the same result in fewer or cheaper operations, or None.

        Neither x * 0 nor x + 0 is simplified: the first keeps NaN, and the second turns -0 into 0.
        """
        if type(a) is not Symbol:
            if operation == "where":
                return b if a else c
            return self.record(operation, b, a) if operation in ("add", "multiply") else None
        if type(b) is Symbol or operation == "where":
            return None
        if b == _NEUTRAL.get(operation) or (operation == "subtract" and b.hex() == (0.0).hex()):
            return a
        if operation == "power" and b in (2, 0.5):
            return self.record("square" if b == 2 else "sqrt", a)
        if operation == "power" and b in (3, 4):  # A general power is no more accurate, and far slower.
            return self.record("multiply", self.record("power", a, b - 1), a)
        return None if self.exact else self._simplify_to_rounding(operation, a, b)

    def _simplify_to_rounding(self, operation: str, a: Symbol, b: float) -> Any:
        """Drop zeros, and merge constant factors and divisors into one factor. Return None if there are none."""
        if operation in ("add", "multiply") and not b:
            return a if operation == "add" else 0.0
        if operation == "divide" and b:
            return self.record("multiply", a, 1 / b)
        if operation == a.operation == "multiply" and type(a.arguments[1]) is not Symbol:
            return self.record("multiply", a.arguments[0], a.arguments[1] * b)
        return None

    def record_integer(self, operation: str, *arguments: Any) -> Any:
        """Record an operation on integers, and refuse a result that may be too large for a float to hold exactly."""
        sizes = [_bound(a) for a in arguments]
        bound = sizes[0] * sizes[-1] if operation in ("multiply", "square") else sum(sizes)
        if operation == "power" or bound > _LARGEST_INTEGER:
            raise Untraceable("an integer that may be too large for a float")
        if operation in ("remainder", "floor_divide", "fmod") or operation not in OPERATIONS:
            raise Untraceable(f"{operation} of integers")
        result = self.record(operation, *arguments)
        if operation in ("multiply", "negative"):  # Integers have no -0.
            result = self.record("add", result, 0.0)
        if type(result) is Symbol and result.bound is None:
            result.bound = bound
        return result

    def record_choice(self, condition: Any, yes: Any, no: Any) -> Any:
        """Record `where` between booleans or integers."""
        result = self.record("where", condition, yes, no)
        if type(result) is Symbol and result.bound is None:
            result.bound = max(_bound(yes), _bound(no))
        return result


def _bound(entry: Any) -> float:
    """Return the largest magnitude that a symbol or a constant can have."""
    if type(entry) is not Symbol:
        return abs(entry)
    return np.inf if entry.bound is None else entry.bound


def _dtype(operand: Any) -> np.dtype:
    """Return the dtype that NumPy would give this operand if its symbols were numbers."""
    if isinstance(operand, Symbols):
        return operand.dtype
    array = np.asarray(operand)
    if array.dtype != object:
        return array.dtype
    # `np.array` has dropped the type. One float among the entries makes them all floats.
    if array.size and not any(type(entry) is Symbol and entry.bound is None for entry in array.flat):
        raise Untraceable("booleans or integers that were passed through np.array")
    return _FLOAT


def _promoted(operand: Any) -> Any:
    """Return an operand's type for `resolve_dtypes`. A Python number takes the precision of the other operands."""
    return type(operand) if type(operand) in (int, float) else _dtype(operand)


@cache
def _loop_types(ufunc: np.ufunc, *operands: Any) -> tuple[np.dtype, np.dtype]:
    """Return the dtype in which NumPy computes this ufunc of these operands, and the dtype of its result."""
    types = ufunc.resolve_dtypes((*operands, None))
    return types[0], types[-1]


class Symbols(np.ndarray):
    """An array of symbols and constants, which passes for a NumPy array and for a torch tensor."""

    __array_priority__ = 2000  # Above a tensor's, or x - tensor would be left to torch's reflected operator.
    tape: Any
    _dtype: np.dtype

    @classmethod
    def of(cls, entries: Any, tape: Tape, dtype: np.dtype | None = None) -> "Symbols":
        """Return `entries` as an array whose arithmetic is recorded on `tape`. By default it keeps their type."""
        array = np.asarray(entries, dtype=object).view(cls)
        array.tape, array._dtype = tape, _dtype(entries) if dtype is None else dtype
        return array

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        """The type of the numbers that the symbols stand for."""
        return self._dtype

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        """Return a copy of another type. Floats cannot become integers."""
        dtype = np.dtype(dtype)
        if dtype == _BOOL and self.dtype != _BOOL:
            return self != 0
        if not (dtype == self.dtype or dtype == _FLOAT or (dtype == _INT and self.dtype == _BOOL)):
            raise Untraceable(f"a conversion from {self.dtype} to {dtype}")
        return self.of(np.array(self, dtype=object), self.tape, dtype)

    def __array_finalize__(self, source: Any) -> None:
        self.tape, self._dtype = getattr(source, "tape", None), getattr(source, "_dtype", _FLOAT)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return found if isinstance(found, np.ndarray) else self.of(found, self.tape, self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        value = self.of(value, self.tape).astype(self.dtype)
        super().__setitem__(index, value if value.ndim else value.item())

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        (target,) = options.pop("out", (None,))
        if method == "reduce":
            result = self._reduce(ufunc, self.of(inputs[0], self.tape), **options)
        elif method == "__call__" and options.keys() <= {"casting", "subok"}:
            result = self._call(ufunc, inputs)
        else:
            raise Untraceable(f"{ufunc.__name__}.{method} with the options {list(options)}")
        if target is None:
            return result
        target[...] = result
        return target

    def _call(self, ufunc: Any, inputs: Sequence[Any]) -> Any:
        name = ufunc.__name__
        inner, outer = _loop_types(ufunc, *map(_promoted, inputs))
        if name in _COMPOSED or ufunc is np.matmul:
            operands = [self.of(a, self.tape).astype(inner) for a in inputs]
            return _product(*operands) if ufunc is np.matmul else _COMPOSED[name](*operands)
        return self.of(self._each(name, ufunc.nin, inner, outer)(*map(_entries, inputs)), self.tape, outer)

    def _reduce(self, ufunc: Any, array: "Symbols", dtype: Any = None, **options: Any) -> "Symbols":
        if dtype is None:  # NumPy decides: a sum of booleans counts them, for example.
            dtype = ufunc.reduce(np.ones(1, array.dtype)).dtype
        array = array.astype(dtype)
        if options.pop("where", True) is not True or _loop_types(ufunc, array.dtype, array.dtype)[1] != array.dtype:
            raise Untraceable(f"this form of {ufunc.__name__}.reduce")
        if "initial" in options:
            options["initial"] = array.dtype.type(options["initial"]).item()
        elif not array.size:
            options["initial"] = ufunc.identity
        each = self._each(ufunc.__name__, 2, array.dtype, array.dtype)
        return self.of(each.reduce(_entries(array), **options), self.tape, array.dtype)

    def _each(self, name: str, arity: int, inner: np.dtype, outer: np.dtype) -> Any:
        """Return a ufunc that records this operation, computed in the type `inner`, for each entry."""
        if inner not in (_FLOAT, _INT, _BOOL):
            raise Untraceable(f"{name} in {inner}")
        self.tape.calls += 1
        name = _ON_BOOLEANS.get(name, name) if inner == _BOOL else name
        if name not in OPERATIONS:
            raise Untraceable(f"{name} of {inner}")
        record = self.tape.record if outer == _FLOAT or name in PREDICATES else self.tape.record_integer
        return np.frompyfunc(partial(record, name), arity, 1, identity=None)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = function.__name__
        if function is np.where:
            return self._where(*arguments)
        if function in (np.linalg.solve, np.linalg.inv):
            return self._solve(*arguments)
        if function is np.broadcast_arrays:
            shape = np.broadcast_shapes(*map(np.shape, arguments))
            return tuple(np.broadcast_to(a, shape) for a in arguments)
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*arguments, **options)
        if name in _THROUGH_UFUNCS:
            return super().__array_function__(function, types, arguments, options)
        if name not in _REARRANGING or options.keys() & {"dtype", "out"}:
            raise Untraceable(f"NumPy's {name}")
        first = arguments[0]
        parts = arguments[:2] if function is np.append else first if isinstance(first, list | tuple) else [first]
        dtype = np.result_type(*map(_dtype, parts))
        if name in ("pad", "insert") and dtype != _FLOAT:  # NumPy would convert the new entries.
            raise Untraceable(f"{name} of {dtype}")

        def plain(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(plain, value))
            return _entries(value) if isinstance(value, Symbols) else value

        result = function(*plain(arguments), **{key: plain(value) for key, value in options.items()})
        if name in ("shape", "ndim", "size"):
            return result
        if isinstance(result, list | tuple):
            if len(arguments) > 1 and name.startswith("atleast"):
                return tuple(map(function, arguments))
            return type(result)(self.of(part, self.tape, dtype) for part in result)
        return self.of(result, self.tape, dtype)

    def _where(self, condition: Any, yes: Any, no: Any) -> "Symbols":
        dtype = np.result_type(*(a if type(a) in (int, float) else _dtype(a) for a in (yes, no)))
        if dtype not in (_FLOAT, _INT, _BOOL):
            raise Untraceable(f"where in {dtype}")
        self.tape.calls += 1
        record = partial(self.tape.record, "where") if dtype == _FLOAT else self.tape.record_choice
        return self.of(np.frompyfunc(record, 3, 1)(*map(_entries, (condition, yes, no))), self.tape, dtype)

    def _solve(self, a: Any, b: Any = None) -> Any:
        """Record a^-1 b, or a^-1, by Gauss-Jordan elimination. Partial pivoting is done with `where`."""
        a, b = (self.of(part, self.tape, _FLOAT) for part in (a, np.eye(a.shape[-1]) if b is None else b))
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
        """Provide the methods of a torch tensor, such as x.sin()."""
        if name.startswith("_") or not (name in _torch_forms() or hasattr(np, _TORCH_NAMES.get(name, name))):
            raise AttributeError(name)
        return partial(_torch_call, name, self)

    def sum(self, *arguments: Any, **options: Any) -> Any:
        """Sum over axes, with NumPy's keywords or with torch's `dim` and `keepdim`."""
        return super().sum(*arguments, **_numpy_keywords(options))

    def transpose(self, *axes: Any) -> Any:
        """Swap two axes, as torch does. Any other number of axes is a permutation, as in NumPy."""
        return self.swapaxes(*axes) if len(axes) == 2 else super().transpose(*axes)


def _entries(operand: Any) -> np.ndarray:
    """Return the operand as a plain NumPy array of objects."""
    return np.asarray(operand, dtype=object)


def _product(a: Symbols, b: Symbols) -> Any:
    """Record the matrix product a @ b as sums of products."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise Untraceable(f"a matrix product of the shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return np.add.reduce(a * b, axis=-1, dtype=a.dtype)
    return np.add.reduce(a[..., None] * (b if a.ndim == 1 else b[..., None, :, :]), axis=-2, dtype=a.dtype)


def _truncated_division(a: Symbols, b: Symbols) -> tuple[Any, Any]:
    """Return fmod(a, b), which has the sign of a, and whether that sign differs from the sign of b."""
    rest = np.fmod(a, b)
    return rest, np.where(b < 0, rest > 0, rest < 0)


def _remainder(a: Symbols, b: Symbols) -> Any:
    """Record a % b exactly, which a - b floor(a / b) would not be."""
    rest, crossed = _truncated_division(a, b)
    return np.copysign(np.where(crossed, rest + b, rest), b)


def _floor_divide(a: Symbols, b: Symbols) -> Any:
    """Record a // b as NumPy computes it. That is not floor(a / b): 1 // 0.1 is 9."""
    rest, crossed = _truncated_division(a, b)
    nearly = (a - rest) / b - crossed
    whole = np.floor(nearly)
    return np.where(b == 0, a / b, np.copysign(whole + (nearly - whole > 0.5), a / b))


def _nan_to_num(x: Symbols, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    """Record `np.nan_to_num`, which by itself would leave an array of objects unchanged."""
    if not copy:
        raise Untraceable("nan_to_num in place")
    if x.dtype.kind != "f":
        return x.copy()
    largest = np.finfo(x.dtype).max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return np.where(np.isfinite(x), x, np.where(x > 0, high, np.where(x < 0, low, nan)))


def _full_like(x: Symbols, fill_value: Any, dtype: Any = None, shape: Any = None) -> Symbols:
    """Return an array of symbols with the shape and type of x, filled with one value, as `np.full_like` does."""
    filled = Symbols.of(np.zeros(x.shape if shape is None else shape), x.tape, np.dtype(dtype or x.dtype))
    filled[...] = fill_value
    return filled


# The ufuncs and the other functions of NumPy that are written in terms of `OPERATIONS`.
_COMPOSED: dict[str, Callable[..., Any]] = {
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "ceil": lambda x: -np.floor(-x) if x.dtype.kind == "f" else x,
    "fabs": np.absolute,
    "positive": lambda x: x,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == np.inf,
    "logical_xor": lambda a, b: a.astype(bool) != b.astype(bool),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "nan_to_num": _nan_to_num,
    "full_like": _full_like,
    "zeros_like": lambda x, *arguments, **options: _full_like(x, False, *arguments, **options),
    "empty_like": lambda x, *arguments, **options: _full_like(x, False, *arguments, **options),
    "ones_like": lambda x, *arguments, **options: _full_like(x, True, *arguments, **options),
}


@cache
def _torch_forms() -> dict[str, Callable[..., Any]]:
    """Return, by name, the implementations of the torch functions that NumPy lacks or defines differently."""
    return {
        "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
        "silu": lambda x, inplace=False: x * x.sigmoid(),
        "relu": lambda x, inplace=False: np.maximum(x, 0.0),
        "softplus": lambda x: np.maximum(x, 0.0) + np.log1p(np.exp(-abs(x))),
        "linear": lambda x, weight, bias=0.0: x @ weight.T + (0.0 if bias is None else bias),
        "clamp": lambda x, min=None, max=None: x.clip(min, max),
        "truediv": np.divide,
        "unbind": lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)),
        "new_tensor": lambda x, values: x.of(values, x.tape).astype(x.dtype),
        "new_zeros": lambda x, *shape: x.of(np.zeros(np.hstack(shape)), x.tape, x.dtype),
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
        function = getattr(np, name := _TORCH_NAMES.get(name, name), None)
        if not (name in _SHARED or isinstance(function, np.ufunc)):
            raise Untraceable(f"torch's {name}")
    return function(*plain(arguments), **_numpy_keywords(options))  # type: ignore[misc]


def _numpy_keywords(options: dict[str, Any]) -> dict[str, Any]:
    return {{"dim": "axis", "keepdim": "keepdims"}.get(name, name): value for name, value in options.items()}


class Trace(NamedTuple):
    """The result of tracing a function: its arguments' symbols, the operations that it needs, and its results."""

    inputs: list[list[Symbol]]
    operations: list[Symbol]
    outputs: list[np.ndarray]  # of symbols and constants
    boolean: list[bool]  # for each output, whether NumPy would give booleans
    calls: int  # how many calls on arrays made the operations
    exact: bool  # see `trace`


def trace(function: Callable[..., Sequence[Any]], widths: Sequence[int], limit: float, exact: bool = True) -> Trace:
    """Run a pure function on (batch, width) arrays of symbols, and return its `Trace`. It must return a tuple.

    Raises `Untraceable` if it branches on a value, calls something unknown, or takes over `limit` operations.

    exact: if false, the graph of a continuous function may be a shorter one, which agrees with NumPy to rounding
        as long as all values are finite. A function with a jump or a pole is traced exactly in any case, since
        floor(x / 0.1) and floor(x * 10) can differ by 1.
    """
    tape, inputs = Tape(limit, exact), [[Symbol() for _ in range(width)] for width in widths]
    try:
        with np.errstate(all="ignore"):
            results = function(*(Symbols.of([row], tape, _FLOAT) for row in inputs))
        outputs, boolean = [_entries(r) for r in results], [_dtype(r) == _BOOL for r in results]
        for entry in (entry for output in outputs for entry in output.flat if type(entry) is not Symbol):
            float(entry)
    except Exception as error:  # Whatever the function raises on symbols, it still runs on arrays.
        raise Untraceable(str(error)) from error
    if not exact and any(symbol.operation not in _CONTINUOUS for symbol in tape.symbols.values()):
        return trace(function, widths, limit)
    operations = needed(tape, [entry for output in outputs for entry in output.flat])
    return Trace(inputs, operations, outputs, boolean, tape.calls, exact)


def needed(tape: Tape, results: Sequence[Any]) -> list[Symbol]:
    """Return the recorded operations on which these results depend, in order."""
    wanted = set(map(id, results))
    for symbol in reversed(tape.symbols.values()):
        if id(symbol) in wanted:
            wanted.update(map(id, symbol.arguments))
    return [symbol for symbol in tape.symbols.values() if id(symbol) in wanted]
