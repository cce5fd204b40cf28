"""A vector of floats as a Numba type. LLVM keeps such vectors in registers, which it does not do for arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

# Two registers make a vector. A product keeps this many vectors of sums in registers.
LANES, SUMS = (32, 8) if "+avx512f" in (config.CPU_FEATURES or get_host_cpu_features()) else (16, 6)


class Vector(types.Type):
    pass


_vector, _floats = Vector("hf_nested.Vector"), types.CPointer(types.float32)
_INT = ir.IntType(32)
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _operation(result: Any, emit: Callable[..., Any], *operands: Any) -> Any:
    """`emit(builder, *operands)` gives the instructions. A number that is passed for a vector stands in every lane."""

    def convert(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
        if wanted != _vector or given == _vector:
            return context.cast(builder, value, given, wanted)
        number = context.cast(builder, value, given, types.float32)
        first = builder.insert_element(_FLOATS(None), number, _INT(0))
        return builder.shuffle_vector(first, first, _INTEGERS(None))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(convert(context, builder, *each) for each in zip(values, signature.args, operands)))

    typers: list[Any] = [  # Numba reads their parameters
        lambda _: (result(), lower),
        lambda _, a: (result(a), lower),
        lambda _, a, b: (result(a, b), lower),
        lambda _, a, b, c: (result(a, b, c), lower),
        lambda _, a, b, c, d: (result(a, b, c, d), lower),
    ]
    return intrinsic(typers[len(operands)])


def _lane_wise(emit: Callable[..., Any], operands: int) -> Any:
    return _operation(_vector, emit, *[_vector] * operands)


def _define(name: str, instruction: str) -> None:
    """An operator and its augmented form. "contract" lets a product and a sum become one instruction."""
    operation = _lane_wise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]), 2)
    for function in (getattr(operator, name), getattr(operator, "i" + name)):
        overload(function)(lambda a, b: (lambda a, b: operation(a, b)) if _vector in (a, b) else None)


for _names in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(*_names)


def _interleaving(first: int) -> Any:
    order = _INTEGERS([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)])
    return _lane_wise(lambda builder, a, b: builder.shuffle_vector(a, b, order), 2)


def _as_exponent(builder: Any, vector: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(vector, _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS)


def _sum_of_lanes(builder: Any, vector: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        parts = (ir.VectorType(_INT, half)(list(range(first, first + half))) for first in (0, half))
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, part) for part in parts))
    return builder.extract_element(vector, _INT(0))


sum_of_lanes = _operation(types.float32, _sum_of_lanes, _vector)
full = _lane_wise(lambda builder, number: number, 1)
lane_numbers = _lane_wise(lambda builder: _FLOATS(list(map(float, range(LANES)))), 0)
where_less = _lane_wise(lambda builder, a, b, c, d: builder.select(builder.fcmp_ordered("<", a, b), c, d), 4)
as_exponent = _lane_wise(_as_exponent, 1)  # the floats whose exponents are the lowest bits of these
interleave_low, interleave_high = _interleaving(0), _interleaving(LANES // 2)


def _place(builder: Any, floats: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(floats, [index]), _FLOATS.as_pointer())


def _store(builder: Any, floats: Any, index: Any, vector: Any) -> None:
    builder.store(vector, _place(builder, floats, index), align=4)


def _prefetch(builder: Any, floats: Any, index: Any) -> None:
    """For reading, into the second cache. Any address will do."""
    address = builder.bitcast(builder.gep(floats, [index]), cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
    builder.call(
        builder.module.declare_intrinsic("llvm.prefetch", [address.type], signature), [address, *map(_INT, (0, 2, 1))]
    )


def _pointer_to(kind: Any, element: Any) -> Any:
    return _operation(types.CPointer(kind), lambda builder, at: builder.inttoptr(at, element.as_pointer()), types.intp)


load = _operation(_vector, lambda builder, *at: builder.load(_place(builder, *at), align=4), _floats, types.intp)
store = _operation(types.void, _store, _floats, types.intp, _vector)
prefetch = _operation(types.void, _prefetch, _floats, types.intp)
floats_at, offsets_at = _pointer_to(types.float32, ir.FloatType()), _pointer_to(types.int64, ir.IntType(64))
floats_of = _operation(
    _floats, lambda builder, vectors: builder.bitcast(vectors, ir.FloatType().as_pointer()), types.CPointer(_vector)
)


def local_vectors(count: int) -> Any:
    """A function that returns room for `count` vectors on the stack, until its caller returns."""

    def emit(builder: Any) -> Any:
        with builder.goto_entry_block():
            array = builder.alloca(ir.ArrayType(_FLOATS, count))
        return builder.bitcast(array, _FLOATS.as_pointer())

    return _operation(types.CPointer(_vector), emit)
