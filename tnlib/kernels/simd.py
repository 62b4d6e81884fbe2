"""Short vectors for Numba, as plain LLVM vector types.

A vector holds ``VECTOR_BYTES`` of floats. LLVM maps it to one AVX-512 register, two of AVX2 or
four of NEON, so the kernels name no instruction set. ``NUMBA_BOUNDSCHECK=1`` checks every access.
"""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic, models, register_model

VECTOR_BYTES = 64
TILE_BYTES = 32
_INT = ir.IntType(32)
_ON_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLUSH_BITS = 0x8040  # The flush-to-zero and denormals-are-zero bits of x86's MXCSR.


class Vector(types.Type):
    """The Numba type of one vector."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, llvm_vector(vector.dtype, VECTOR_BYTES))


def llvm_vector(dtype: Any, n_bytes: int) -> Any:
    element = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
    return ir.VectorType(element, n_bytes * 8 // dtype.bitwidth)


def pointer_to(context: Any, builder: Any, kind: Any, array: Any, at: Any, target: Any) -> Any:
    """Point at ``array[at]`` as a ``target``, which is a scalar or a vector type."""
    fields = context.make_array(kind)(context, builder, array)
    if config.BOUNDSCHECK:
        last = builder.add(at, at.type(getattr(target, "count", 1) - 1))
        for index in (at, last):
            cgutils.do_boundscheck(context, builder, index, fields.nitems)
    return builder.bitcast(builder.gep(fields.data, [at], inbounds=True), target.as_pointer())


def _shuffle(builder: Any, a: Any, b: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, len(picks)), picks))


def repeat(builder: Any, scalar: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(None), scalar, _INT(0))
    return _shuffle(builder, first, first, [0] * vector.count)


def call_llvm(builder: Any, name: str, *arguments: Any) -> Any:
    vector = arguments[0].type
    suffix = f"v{vector.count}f{VECTOR_BYTES * 8 // vector.count}"
    signature = ir.FunctionType(vector, [vector] * len(arguments))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, arguments)


def _constant_per_dtype(n_bytes: int) -> Any:
    def typer(_: Any, array: Any) -> Any:
        count = n_bytes * 8 // array.dtype.bitwidth
        return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)

    return intrinsic(typer)


vector_length = _constant_per_dtype(VECTOR_BYTES)
tile_length = _constant_per_dtype(TILE_BYTES)


@intrinsic
def array_at(_: Any, like: Any, address: Any, length: Any) -> Any:
    """Return the memory at ``address`` as a flat array of the type of ``like``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(like)(context, builder)
        data = builder.inttoptr(values[1], array.data.type)
        size = values[2].type(like.dtype.bitwidth // 8)
        context.populate_array(
            array, data=data, shape=[values[2]], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return like(like, types.intp, types.intp), generate


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """Return the vector that starts at ``array[at]``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = llvm_vector(array.dtype, VECTOR_BYTES)
        return builder.load(
            pointer_to(context, builder, array, values[0], values[1], vector), align=4
        )

    return Vector(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    """Write a vector, starting at ``array[at]``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = pointer_to(context, builder, array, values[0], values[1], values[2].type)
        builder.store(values[2], target, align=4)

    return types.void(array, types.intp, vector), generate


@intrinsic
def broadcast(_: Any, array: Any, at: Any) -> Any:
    """Return ``array[at]`` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = llvm_vector(array.dtype, VECTOR_BYTES)
        scalar = builder.load(
            pointer_to(context, builder, array, values[0], values[1], vector.element)
        )
        return repeat(builder, scalar, vector)

    return Vector(array.dtype)(array, types.intp), generate


@intrinsic
def constant(_: Any, array: Any, number: Any) -> Any:
    """Return ``number`` in every lane of a vector with the dtype of ``array``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scalar = context.cast(builder, values[1], number, array.dtype)
        return repeat(builder, scalar, llvm_vector(array.dtype, VECTOR_BYTES))

    return Vector(array.dtype)(array, number), generate


def _lanewise(build: Callable[[Any, Any, Any], Any]) -> Any:
    def typer(_: Any, a: Any, b: Any) -> Any:
        return a(a, b), lambda context, builder, signature, values: build(builder, *values)

    return intrinsic(typer)


def _max_abs(builder: Any, largest: Any, value: Any) -> Any:
    size = call_llvm(builder, "fabs", value)
    return builder.select(builder.fcmp_ordered(">", size, largest), size, largest)


def _min_abs(builder: Any, least: Any, value: Any) -> Any:
    size = call_llvm(builder, "fabs", value)
    return builder.select(builder.fcmp_ordered("<", size, least), size, least)


def _bits(builder: Any, value: Any) -> Any:
    count = value.type.count
    return builder.bitcast(value, ir.VectorType(ir.IntType(VECTOR_BYTES * 8 // count), count))


def _min_nonzero(builder: Any, smallest: Any, value: Any) -> Any:
    """The bits before those of zero are a NaN, which loses every comparison."""
    bits = _bits(builder, call_llvm(builder, "fabs", value))
    before = builder.bitcast(builder.sub(bits, bits.type([1] * bits.type.count)), value.type)
    return builder.select(builder.fcmp_ordered("<", before, smallest), before, smallest)


def _max_abs_or_nan(builder: Any, largest: Any, value: Any) -> Any:
    size = call_llvm(builder, "fabs", value)
    is_larger = builder.icmp_signed(">", _bits(builder, size), _bits(builder, largest))
    return builder.select(is_larger, size, largest)


add = _lanewise(lambda builder, a, b: builder.fadd(a, b))
multiply = _lanewise(lambda builder, a, b: builder.fmul(a, b))
max_abs = _lanewise(_max_abs)
max_abs_or_nan = _lanewise(_max_abs_or_nan)
min_abs = _lanewise(_min_abs)
min_nonzero = _lanewise(_min_nonzero)


@intrinsic
def any_below(_: Any, a: Any, b: Any) -> Any:
    """Return whether ``a < b`` in any lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        mask = ir.IntType(values[0].type.count)
        flags = builder.bitcast(builder.fcmp_ordered("<", *values), mask)
        return builder.icmp_unsigned("!=", flags, mask(0))

    return types.boolean(a, b), generate


@intrinsic
def lane_of(_: Any, vector: Any, lane: Any) -> Any:
    """Return one entry of a vector."""
    signature = vector.dtype(vector, types.intp)
    return signature, lambda context, builder, _, values: builder.extract_element(*values)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``, fused where the processor can."""
    return a(a, b, c), lambda context, builder, _, values: call_llvm(builder, "fmuladd", *values)


@intrinsic
def sum_of_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of a vector's entries."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (rest,) = values
        while (half := rest.type.count // 2) > 0:
            low, high = [_shuffle(builder, rest, rest, [*range(i, i + half)]) for i in (0, half)]
            rest = builder.fadd(low, high)
        return builder.extract_element(rest, _INT(0))

    return vector.dtype(vector), generate


@intrinsic
def binary_exponent(_: Any, size: Any) -> Any:
    """Return ``e = floor(log2(size))`` and ``2**-e``. For zero, ``e`` is 0."""
    width = size.dtype.bitwidth
    n_digits, bias = (23, 127) if width == 32 else (52, 1023)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        floats = values[0].type
        integers = ir.VectorType(ir.IntType(width), floats.count)

        def each(number: int) -> Any:
            return ir.Constant(integers, [number] * floats.count)

        field = builder.lshr(builder.bitcast(values[0], integers), each(n_digits))
        field = builder.select(builder.icmp_signed("==", field, each(0)), each(bias), field)
        top = each(2 * bias - 1)  # Keeps 2**-e a normal number.
        field = builder.select(builder.icmp_signed(">", field, top), top, field)
        exponent = builder.sitofp(builder.sub(field, each(bias)), floats)
        inverse = builder.shl(builder.sub(each(2 * bias), field), each(n_digits))
        results = [exponent, builder.bitcast(inverse, floats)]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(size, 2)(size), generate


@intrinsic
def transpose_tile(
    _: Any, source: Any, at: Any, step: Any, target: Any, target_at: Any, target_step: Any
) -> Any:
    """Transpose a square of side ``tile_length``, whose rows lie ``step`` apart."""
    row = llvm_vector(source.dtype, TILE_BYTES)
    side = row.count

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def rows_of(kind: Any, array: Any, first: Any, stride: Any) -> list[Any]:
            starts = [builder.add(first, builder.mul(stride, stride.type(i))) for i in range(side)]
            return [pointer_to(context, builder, kind, array, start, row) for start in starts]

        rows = [builder.load(pointer, align=4) for pointer in rows_of(source, *values[:3])]
        # Each round exchanges one bit of the row number with that bit of the column number.
        for bit in (1 << power for power in range(side.bit_length() - 1)):
            low = [side + j - bit if j & bit else j for j in range(side)]
            high = [side + j if j & bit else j + bit for j in range(side)]
            rows = [
                _shuffle(builder, rows[i & ~bit], rows[i | bit], high if i & bit else low)
                for i in range(side)
            ]
        for value, pointer in zip(rows, rows_of(target, *values[3:]), strict=True):
            builder.store(value, pointer, align=4)

    index = types.intp
    return types.void(source, index, index, target, index, index), generate


def _control_register(builder: Any, name: str, slot: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.sse.{name}")
    builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])


@intrinsic
def flush_denormals(_: Any) -> Any:
    """Make this thread treat denormals as zero, and return the mode for ``restore_mode``.

    Only x86 is slow on denormals, so elsewhere this does nothing.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not _ON_X86:
            return _INT(0)
        slot = cgutils.alloca_once(builder, _INT)
        _control_register(builder, "stmxcsr", slot)
        mode = builder.load(slot)
        builder.store(builder.or_(mode, _INT(_FLUSH_BITS)), slot)
        _control_register(builder, "ldmxcsr", slot)
        return mode

    return types.int32(), generate


@intrinsic
def restore_mode(_: Any, mode: Any) -> Any:
    """Undo ``flush_denormals``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if _ON_X86:
            _control_register(builder, "ldmxcsr", cgutils.alloca_once_value(builder, values[0]))

    return types.void(types.int32), generate
