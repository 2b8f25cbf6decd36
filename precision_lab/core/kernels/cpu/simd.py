"""A SIMD vector type for Numba, with the primitives of the arithmetic.

Left to itself, LLVM does not vectorise a loop that branches on run-time settings, sums floats or covers a
block of 16, and Numba widens integers to 64 bits. Explicit vectors avoid all four. LLVM splits them to fit
any CPU.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
_INT32 = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of `LANES` numbers of one dtype."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), LANES))


_MASK = Vector(types.boolean)


def _splat(builder: Any, scalar: Any) -> Any:
    """Returns a vector with the scalar in every lane."""
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, _INT32(0))
    return builder.shuffle_vector(single, single, ir.Constant(ir.VectorType(_INT32, LANES), None))


def _lane_numbers() -> Any:
    return ir.Constant(ir.VectorType(_INT32, LANES), list(range(LANES)))


def _convert(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """Returns a scalar or a vector as lanes of the target type."""
    if not isinstance(source, Vector):
        return _splat(builder, context.cast(builder, value, source, target.dtype))
    if source == target:
        return value
    if source.is_float != target.is_float:
        return builder.sitofp(value, context.get_value_type(target))
    wider = target.dtype.bitwidth > source.dtype.bitwidth
    if source.is_float:
        resize = builder.fpext if wider else builder.fptrunc
    else:
        resize = builder.sext if wider else builder.trunc
    return resize(value, context.get_value_type(target))


def _lane_type(operands: Any) -> Any:
    """Returns the first `Vector` among these types, or None."""
    return next((operand for operand in operands if isinstance(operand, Vector)), None)


def _aligned(context: Any, builder: Any, operands: Any, values: Any) -> list[Any]:
    """Returns the values, all as lanes of the first vector's type."""
    target = _lane_type(operands)
    return [_convert(context, builder, v, t, target) for v, t in zip(values, operands, strict=True)]


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}"


def _define_operator(function: Any, emit: Callable[..., Any], result: Vector | None = None) -> None:
    """Teaches Numba an operator on two vectors, or on a vector and a number."""

    @type_callable(function)
    def infer(_: Any) -> Any:
        def result_type(a: Any, b: Any) -> Any:
            vector = _lane_type((a, b))
            if vector is None:
                return None
            return result or vector

        return result_type

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_float = _lane_type(signature.args).is_float
        return emit(builder, is_float, *_aligned(context, builder, signature.args, values))

    for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *operands)(lower)


def _instruction(name: str) -> Callable[..., Any]:
    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        return getattr(builder, f"f{name}" if is_float else name)(a, b)

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        float_compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return (float_compare if is_float else builder.icmp_signed)(symbol, a, b)

    return emit


for _name in "add", "sub", "mul", "and_", "or_", "xor":
    _define_operator(getattr(operator, _name), _instruction(_name))
_define_operator(operator.lshift, _instruction("shl"))
_define_operator(operator.rshift, _instruction("ashr"))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator(getattr(operator, _name), _comparison(_symbol), _MASK)
type_callable(operator.invert)(lambda _: lambda a: a if isinstance(a, Vector) else None)
lower_builtin(operator.invert, Vector)(lambda context, builder, signature, values: builder.not_(values[0]))


# An intrinsic is called with Numba's types. It returns its signature, written `result(arguments)`, and a
# function that emits its LLVM code.


def _converting(position: int) -> Callable[..., Any]:
    """Returns the code of an intrinsic that converts one of its arguments to the type of its result."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _convert(context, builder, values[position], signature.args[position], signature.return_type)

    return emit


def _casting(instruction: str) -> Callable[..., Any]:
    """Returns the code of an intrinsic that applies one of LLVM's casts to its first argument."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(values[0], context.get_value_type(signature.return_type))

    return emit


def _calling(name: str) -> Callable[..., Any]:
    """Returns the code of an intrinsic that applies one of LLVM's functions, such as "floor", to a vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = values[0].type
        return _call(builder, f"llvm.{name}.{_suffix(vector)}", vector, values[0])

    return emit


def _unary(name: str) -> Any:
    @intrinsic
    def primitive(_: Any, x: Any) -> Any:
        return x(x), _calling(name)

    return primitive


def _binary(operation: Callable[..., Any]) -> Any:
    @intrinsic
    def primitive(_: Any, a: Any, b: Any) -> Any:
        vector = _lane_type((a, b))

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return operation(builder, vector.is_float, *_aligned(context, builder, signature.args, values))

        return vector(a, b), emit

    return primitive


def _pick(symbol: str) -> Callable[..., Any]:
    compare = _comparison(symbol)
    return lambda builder, is_float, a, b: builder.select(compare(builder, is_float, a, b), a, b)


def _reinterpret(kinds: dict[Any, Any]) -> Any:
    @intrinsic
    def primitive(_: Any, x: Any) -> Any:
        return Vector(kinds[x.dtype])(x), _casting("bitcast")

    return primitive


absolute, floor, rint, trunc = _unary("fabs"), _unary("floor"), _unary("rint"), _unary("trunc")
unrolled = range
_larger = _pick(">")
minimum, maximum, divide = _binary(_pick("<")), _binary(_larger), _binary(_instruction("div"))
bits = _reinterpret({types.float32: types.int32, types.float64: types.int64})
from_bits = _reinterpret({types.int32: types.float32, types.int64: types.float64})


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        picked = builder.select(values[0], *_aligned(context, builder, signature.args[1:], values[1:]))
        if not signature.return_type.is_float:
            return picked
        # Without the fence LLVM joins this mask to the next, and on AVX2 it packs masks into bytes to do so.
        return _call(builder, f"llvm.arithmetic.fence.{_suffix(picked.type)}", picked.type, picked)

    return _lane_type((a, b))(mask, a, b), emit


@intrinsic
def like(_: Any, x: Any, value: Any) -> Any:
    return x(x, value), _converting(1)


@intrinsic
def widen(_: Any, x: Any) -> Any:
    return Vector(types.float64)(x), _converting(0)


@intrinsic
def no_index(_: Any, x: Any) -> Any:
    return Vector(types.int32)(x), lambda _, builder, *__: _splat(builder, _INT32(0))


# The rest is for the loops around the arithmetic.


@intrinsic
def lanes(_: Any, dtype: Any, value: Any) -> Any:
    """Returns a scalar or a vector as lanes of this NumPy type."""
    return Vector(dtype.dtype)(dtype, value), _converting(1)


@intrinsic
def whole(_: Any, x: Any) -> Any:
    """Returns `trunc(x)` in a type that adds exactly: int32 for float32, which must fit, or else float64."""
    if x.dtype == types.float32:
        return Vector(types.int32)(x), _casting("fptosi")
    return x(x), _calling("trunc")


@intrinsic
def lane_numbers(_: Any) -> Any:
    return Vector(types.int32)(), lambda *_: _lane_numbers()


def _reduction(pairwise: Callable[..., Any]) -> Any:
    """Returns an intrinsic that reduces a vector to one number, by joining its two halves again and again."""

    @intrinsic
    def reduce(_: Any, x: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            folded, width = values[0], LANES
            while width := width // 2:
                halves = (list(range(start, start + width)) for start in (0, width))
                masks = (ir.Constant(ir.VectorType(_INT32, width), half) for half in halves)
                folded = pairwise(
                    builder, x.is_float, *(builder.shuffle_vector(folded, folded, m) for m in masks)
                )
            return builder.extract_element(folded, _INT32(0))

        return x.dtype(x), emit

    return reduce


lane_sum = _reduction(_instruction("add"))


def _every_other(first: int) -> Callable[..., Any]:
    pick = ir.Constant(ir.VectorType(_INT32, LANES), list(range(first, 2 * LANES, 2)))
    return lambda builder, _, low, high: builder.shuffle_vector(low, high, pick)


def _pair_max(builder: Any, is_float: bool, low: Any, high: Any) -> Any:
    return _larger(
        builder, is_float, *(_every_other(first)(builder, is_float, low, high) for first in (0, 1))
    )


evens, odds = _binary(_every_other(0)), _binary(_every_other(1))  # of two vectors laid end to end
lane_max = _reduction(_larger)
pair_max = _binary(_pair_max)  # the larger of each two neighbours in two vectors laid end to end


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    """Returns whether some lane is set. Registers are allotted as if that were rare."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        packed = ir.IntType(LANES)
        found = builder.icmp_unsigned("!=", builder.bitcast(values[0], packed), packed(0))
        return _call(builder, "llvm.expect.i1", found.type, found, found.type(0))

    return types.boolean(mask), emit


@intrinsic
def never_inline(_: Any) -> Any:
    """Keeps the calling function apart. Inside a larger one, LLVM spills the registers of a hot loop."""
    return types.void(), lambda _, builder, *__: builder.function.attributes.add("noinline")


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    return types.CPointer(dtype.dtype)(address, dtype), _casting("inttoptr")


@intrinsic(prefer_literal=True)
def stack_integers(_: Any, count: Any) -> Any:
    """Returns a pointer to a constant number of int64 on the stack, which last for this call."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once(builder, ir.IntType(64), count.literal_value)

    return types.CPointer(types.int64)(count), emit


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    memory, base = signature.args[0], values[0]
    if isinstance(memory, types.Array):
        base = context.make_array(memory)(context, builder, base).data
    return builder.gep(base, [values[1]])


@intrinsic
def broadcast(_: Any, memory: Any, index: Any) -> Any:
    """Returns one number from a pointer or an array, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _splat(builder, builder.load(_address(context, builder, signature, values)))

    return Vector(memory.dtype)(memory, types.int64), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Asks for the cache line at this address, which need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        line = builder.inttoptr(values[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _INT32(0), _INT32(2), _INT32(1))

    return types.void(types.int64), emit


def _locate(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any, Any]:
    """Returns a vector's address, whether it is whole, and its lanes in use, from (memory, start, count)."""
    vector = context.get_value_type(Vector(signature.args[0].dtype))
    address = builder.bitcast(_address(context, builder, signature, values), vector.as_pointer())
    whole = builder.icmp_signed(">=", values[2], values[2].type(LANES))
    used = builder.icmp_signed("<", _lane_numbers(), _splat(builder, builder.trunc(values[2], _INT32)))
    return address, whole, used


@intrinsic
def load(_: Any, memory: Any, start: Any, count: Any) -> Any:
    """Returns lanes from a pointer or an array. Past `count` nothing is read, and lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, whole, used = _locate(context, builder, signature, values)
        vector = context.get_value_type(signature.return_type)
        result = cgutils.alloca_once(builder, vector)
        with builder.if_else(whole, likely=True) as (then, otherwise):
            with then:
                builder.store(builder.load(address, align=1, typ=vector), result)
            with otherwise:
                name = f"llvm.masked.load.{_suffix(vector)}.p0"
                builder.store(_call(builder, name, vector, address, _INT32(1), used, vector(None)), result)
        return builder.load(result)

    return Vector(memory.dtype)(memory, types.int64, types.int64), emit


@intrinsic
def store(_: Any, memory: Any, start: Any, count: Any, x: Any) -> Any:
    """Writes at most `count` lanes, converted to the memory's type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, whole, used = _locate(context, builder, signature, values)
        value = _convert(context, builder, values[3], x, Vector(memory.dtype))
        with builder.if_else(whole, likely=True) as (then, otherwise):
            with then:
                builder.store(value, address, align=1)
            with otherwise:
                name = f"llvm.masked.store.{_suffix(value.type)}.p0"
                _call(builder, name, ir.VoidType(), value, address, _INT32(1), used)

    return types.void(memory, types.int64, types.int64, x), emit
