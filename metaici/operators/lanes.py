"""Eight floats as one SIMD value, for kernels whose loops are too short for the compiler to vectorise.

Inside compiled code `Lanes` values take + - * /, with each other or with a number, which adopts their precision.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from metaici.codegen.jit import inner, intrinsic, jit
from metaici.codegen.tanh import TANH_REACH, rational_tanh

WIDTH = 8


class Lanes(types.Type):
    """The numba type of `WIDTH` floats of one precision."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), WIDTH))


def _pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, array = signature.args[0], context.make_array(signature.args[0])(context, builder, values[0])
    index = [*cgutils.unpack_tuple(builder, values[1]), context.get_constant(types.intp, 0)][: kind.ndim]
    first = cgutils.get_item_pointer(context, builder, kind, array, index)
    return builder.bitcast(first, context.get_value_type(Lanes(kind.dtype)).as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load `WIDTH` consecutive entries of a C-ordered array, from the tuple `index` on. A missing last index is 0."""
    signature = Lanes(array.dtype)(array, types.UniTuple(types.intp, len(index)))
    return signature, lambda context, builder, *call: builder.load(_pointer(context, builder, *call), align=4)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store a SIMD value in `WIDTH` consecutive entries of a C-ordered array, from the tuple `index` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _pointer(context, builder, signature, values), align=4)

    return types.none(array, types.UniTuple(types.intp, len(index)), Lanes(array.dtype)), emit


@intrinsic
def zeros(_: Any, like: Any) -> Any:
    """Return a SIMD value of zeros, in the precision of the array `like`."""
    return Lanes(like.dtype)(like), lambda context, *_: context.get_value_type(Lanes(like.dtype))(None)


@intrinsic
def total(_: Any, value: Any) -> Any:
    """Return the sum of the lanes of a SIMD value."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        part, size, index = values[0], WIDTH, ir.IntType(32)
        while size := size // 2:
            halves = (ir.VectorType(index, size)(list(range(first, first + size))) for first in (0, size))
            part = builder.fadd(*[builder.shuffle_vector(part, part, half) for half in halves])
        return builder.extract_element(part, index(0))

    return value.dtype(value), emit


def _lanewise(instruction: Callable[..., Any]) -> Any:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        result = a if isinstance(a, Lanes) else b

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def spread(value: Any, kind: Any) -> Any:
                if kind == result:
                    return value
                empty, number = context.get_value_type(result)(None), context.cast(builder, value, kind, result.dtype)
                first = builder.insert_element(empty, number, ir.IntType(32)(0))
                return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), WIDTH)(None))

            return instruction(builder, *map(spread, values, signature.args))

        return result(a, b), emit

    return apply


def _overload(symbol: Callable[..., Any], name: str) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",)))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if Lanes in (type(a), type(b)) else None)


_overload(operator.add, "fadd")
_overload(operator.sub, "fsub")
_overload(operator.mul, "fmul")
_overload(operator.truediv, "fdiv")
# A comparison with NaN is false, so both keep a NaN in `a`.
_at_most = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))
_at_least = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


inner(rational_tanh)


@inner
def tanh(a: Any) -> Any:
    """Return the tanh of each lane, with NaN kept. It has a short latency, as each neuron waits for the one before."""
    return rational_tanh(_at_least(_at_most(a, TANH_REACH), -TANH_REACH))


@jit
def tanh_rows(values: np.ndarray, out: np.ndarray) -> None:
    """Write the tanh of the (rows, WIDTH) array `values` into `out`."""
    for i in range(len(values)):
        store(out, (i,), tanh(load(values, (i,))))
