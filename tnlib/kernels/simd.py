"""Short vectors for Numba, as plain LLVM vector types.

A vector holds ``VECTOR_BYTES`` of floats. LLVM maps it to one AVX-512 register, two of AVX2 or
four of NEON, so the kernels name no instruction set. ``NUMBA_BOUNDSCHECK=1`` checks every access.
"""

import math
import platform
from collections.abc import Callable, Sequence

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.core.base import BaseContext
from numba.extending import intrinsic, models, register_model

VECTOR_BYTES = 64
TILE_BYTES = 32

# What an intrinsic returns: its signature, and a function that writes its code from Numba's context,
# LLVM's builder, that signature and the arguments.
Intrinsic = tuple[types.Type, Callable[..., ir.Value | None]]
Values = Sequence[ir.Value]

_FEATURES = (
    config.CPU_FEATURES
    if config.CPU_FEATURES is not None
    else binding.get_host_cpu_features().flatten()
)
HAS_WIDE_REGISTERS = "+avx512f" in _FEATURES  # Then 32 vectors fit them, and elsewhere 8.
_INT = ir.IntType(32)
_ON_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLUSH_BITS = 0x8040  # The flush-to-zero and denormals-are-zero bits of x86's MXCSR.


class Vector(types.Type):
    """The Numba type of one vector."""

    def __init__(self, dtype: types.Float, n_bytes: int = VECTOR_BYTES) -> None:
        self.dtype, self.n_bytes = dtype, n_bytes
        super().__init__(f"Vector({dtype}, {n_bytes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, vector: Vector) -> None:
        super().__init__(manager, vector, llvm_vector(vector.dtype, vector.n_bytes))


def llvm_vector(dtype: types.Float, n_bytes: int = VECTOR_BYTES) -> ir.VectorType:
    element = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
    return ir.VectorType(element, n_bytes * 8 // dtype.bitwidth)


class Code:
    """Writes the LLVM code of one intrinsic."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def pointer(
        self, kind: types.Array, array: ir.Value, at: ir.Value, target: ir.Type
    ) -> ir.Value:
        """Point at ``array[at]`` as a ``target``, which is a scalar or a vector type."""
        context, builder = self.context, self.builder
        fields = context.make_array(kind)(context, builder, array)
        if config.BOUNDSCHECK:
            for index in (at, builder.add(at, at.type(getattr(target, "count", 1) - 1))):
                cgutils.do_boundscheck(context, builder, index, fields.nitems)
        return builder.bitcast(builder.gep(fields.data, [at], inbounds=True), target.as_pointer())

    def load(self, kind: types.Array, array: ir.Value, at: ir.Value, target: ir.Type) -> ir.Value:
        return self.builder.load(self.pointer(kind, array, at, target), align=4)

    def store(self, kind: types.Array, array: ir.Value, at: ir.Value, value: ir.Value) -> None:
        self.builder.store(value, self.pointer(kind, array, at, value.type), align=4)

    def shuffle(self, a: ir.Value, b: ir.Value, picks: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_INT, len(picks))(picks))

    def repeat(self, scalar: ir.Value, vector: ir.VectorType) -> ir.Value:
        first = self.builder.insert_element(vector(None), scalar, _INT(0))
        return self.shuffle(first, first, [0] * vector.count)

    def call(self, name: str, *arguments: ir.Value) -> ir.Value:
        """Call one of LLVM's functions of vectors."""
        vector = arguments[0].type
        name = f"llvm.{name}.v{vector.count}f{32 if vector.element == ir.FloatType() else 64}"
        signature = ir.FunctionType(vector, [vector] * len(arguments))
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), arguments
        )

    def bits(self, value: ir.Value) -> ir.Value:
        count = value.type.count
        return self.builder.bitcast(
            value, ir.VectorType(ir.IntType(VECTOR_BYTES * 8 // count), count)
        )

    def either(self, a: ir.Value, comparison: str, b: ir.Value) -> ir.Value:
        """Return ``a`` where the comparison holds, and elsewhere ``b``. NaN never passes."""
        return self.builder.select(self.builder.fcmp_ordered(comparison, a, b), a, b)

    def control_register(self, name: str, slot: ir.Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, f"llvm.x86.sse.{name}"
        )
        self.builder.call(function, [self.builder.bitcast(slot, cgutils.voidptr_t)])


def typed(signature: types.Type, write: Callable[..., ir.Value | None]) -> Intrinsic:
    """Return an intrinsic whose code is ``write(code, *arguments)``."""
    return signature, lambda context, builder, _, values: write(Code(context, builder), *values)


def _count_per_dtype(n_bytes: int) -> Callable[..., int]:
    def typer(_: object, array: types.Array) -> Intrinsic:
        count = n_bytes * 8 // array.dtype.bitwidth
        return typed(
            types.intp(array), lambda code, _: code.context.get_constant(types.intp, count)
        )

    return intrinsic(typer)


vector_length, tile_length = _count_per_dtype(VECTOR_BYTES), _count_per_dtype(TILE_BYTES)


@intrinsic
def array_at(
    _: object, like: types.Array, address: types.Integer, length: types.Integer
) -> Intrinsic:
    """Return the memory at ``address`` as a flat array of the type of ``like``."""

    def write(code: Code, _: ir.Value, address: ir.Value, length: ir.Value) -> ir.Value:
        array = code.context.make_array(like)(code.context, code.builder)
        data, size = (
            code.builder.inttoptr(address, array.data.type),
            length.type(like.dtype.bitwidth // 8),
        )
        code.context.populate_array(
            array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return typed(like(like, types.intp, types.intp), write)


@intrinsic
def load(_: object, array: types.Array, at: types.Integer) -> Intrinsic:
    """Return the vector that starts at ``array[at]``."""
    signature, vector = Vector(array.dtype)(array, types.intp), llvm_vector(array.dtype)
    return typed(signature, lambda code, *place: code.load(array, *place, vector))


@intrinsic
def prefetch(_: object, array: types.Array, at: types.Integer) -> Intrinsic:
    """Start to load ``array[at]`` into the cache. It may lie outside the array."""

    def write(code: Code, values: ir.Value, at: ir.Value) -> None:
        builder, kind = (
            code.builder,
            ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[_INT] * 3]),
        )
        start = code.context.make_array(array)(code.context, builder, values).data
        pointer = builder.bitcast(builder.gep(start, [at]), cgutils.voidptr_t)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, _INT(0), _INT(2), _INT(1)])

    return typed(types.void(array, types.intp), write)


@intrinsic
def zero_pair(_: object, array: types.Array) -> Intrinsic:
    """Return zeros in a vector of twice the usual length, for the functions that end in ``_like``."""
    kind = Vector(array.dtype, 2 * VECTOR_BYTES)
    return typed(kind(array), lambda code, _: llvm_vector(kind.dtype, kind.n_bytes)(None))


@intrinsic
def load_like(_: object, like: Vector, array: types.Array, at: types.Integer) -> Intrinsic:
    """Like ``load``, for a vector of any length."""
    signature = like(like, array, types.intp)
    return typed(signature, lambda code, own, *place: code.load(array, *place, own.type))


@intrinsic
def broadcast_like(_: object, like: Vector, array: types.Array, at: types.Integer) -> Intrinsic:
    """Like ``broadcast``, for a vector of any length."""
    return typed(
        like(like, array, types.intp),
        lambda code, own, *place: code.repeat(code.load(array, *place, own.type.element), own.type),
    )


@intrinsic
def store(_: object, array: types.Array, at: types.Integer, vector: Vector) -> Intrinsic:
    """Write a vector, starting at ``array[at]``."""
    return typed(
        types.void(array, types.intp, vector), lambda code, *rest: code.store(array, *rest)
    )


@intrinsic
def broadcast(_: object, array: types.Array, at: types.Integer) -> Intrinsic:
    """Return ``array[at]`` in every lane."""
    signature, vector = Vector(array.dtype)(array, types.intp), llvm_vector(array.dtype)
    return typed(
        signature,
        lambda code, *place: code.repeat(code.load(array, *place, vector.element), vector),
    )


@intrinsic
def constant(_: object, array: types.Array, number: types.Number) -> Intrinsic:
    """Return ``number`` in every lane of a vector with the dtype of ``array``."""

    def write(code: Code, _: ir.Value, value: ir.Value) -> ir.Value:
        scalar = code.context.cast(code.builder, value, number, array.dtype)
        return code.repeat(scalar, llvm_vector(array.dtype))

    return typed(Vector(array.dtype)(array, number), write)


def _lanewise(write: Callable[[Code, ir.Value, ir.Value], ir.Value]) -> Callable[..., Vector]:
    return intrinsic(lambda _, a, b: typed(a(a, b), write))


add = _lanewise(lambda code, a, b: code.builder.fadd(a, b))
multiply = _lanewise(lambda code, a, b: code.builder.fmul(a, b))
divide = _lanewise(lambda code, a, b: code.builder.fdiv(a, b))
max_abs = _lanewise(
    lambda code, largest, value: code.either(code.call("fabs", value), ">", largest)
)
min_abs = _lanewise(lambda code, least, value: code.either(code.call("fabs", value), "<", least))


@_lanewise
def min_nonzero(code: Code, smallest: ir.Value, value: ir.Value) -> ir.Value:
    """The bits before those of zero are a NaN, which loses every comparison."""
    bits = code.bits(code.call("fabs", value))
    before = code.builder.sub(bits, bits.type([1] * bits.type.count))
    return code.either(code.builder.bitcast(before, value.type), "<", smallest)


@_lanewise
def max_abs_or_nan(code: Code, largest: ir.Value, value: ir.Value) -> ir.Value:
    size = code.call("fabs", value)
    is_larger = code.builder.icmp_signed(">", code.bits(size), code.bits(largest))
    return code.builder.select(is_larger, size, largest)


@intrinsic
def any_below(_: object, a: Vector, b: Vector) -> Intrinsic:
    """Return whether ``a < b`` in any lane."""

    def write(code: Code, *pair: ir.Value) -> ir.Value:
        builder, mask = code.builder, ir.IntType(pair[0].type.count)
        return builder.icmp_unsigned(
            "!=", builder.bitcast(builder.fcmp_ordered("<", *pair), mask), mask(0)
        )

    return typed(types.boolean(a, b), write)


@intrinsic
def lane_of(_: object, vector: Vector, lane: types.Integer) -> Intrinsic:
    """Return one entry of a vector."""
    return typed(
        vector.dtype(vector, types.intp), lambda code, *it: code.builder.extract_element(*it)
    )


@intrinsic
def multiply_add(_: object, a: Vector, b: Vector, c: Vector) -> Intrinsic:
    """Return ``a * b + c``, fused where the processor can."""
    return typed(a(a, b, c), lambda code, *values: code.call("fmuladd", *values))


@intrinsic
def sum_of_lanes(_: object, vector: Vector) -> Intrinsic:
    """Return the sum of a vector's entries."""

    def write(code: Code, rest: ir.Value) -> ir.Value:
        while (half := rest.type.count // 2) > 0:
            rest = code.builder.fadd(
                *[code.shuffle(rest, rest, [*range(i, i + half)]) for i in (0, half)]
            )
        return code.builder.extract_element(rest, _INT(0))

    return typed(vector.dtype(vector), write)


@intrinsic
def binary_exponent(_: object, size: Vector) -> Intrinsic:
    """Return ``e = floor(log2(size))`` and ``2**-e``. For zero, ``e`` is 0."""
    pair, (n_digits, bias) = (
        types.UniTuple(size, 2),
        (23, 127) if size.dtype.bitwidth == 32 else (52, 1023),
    )

    def write(code: Code, value: ir.Value) -> ir.Value:
        builder, bits = code.builder, code.bits(value)

        def each(number: int) -> ir.Value:
            return bits.type([number] * bits.type.count)

        field, top = builder.lshr(bits, each(n_digits)), each(2 * bias - 1)  # Keeps 2**-e normal.
        field = builder.select(builder.icmp_signed("==", field, each(0)), each(bias), field)
        field = builder.select(builder.icmp_signed(">", field, top), top, field)
        exponent = builder.sitofp(builder.sub(field, each(bias)), value.type)
        inverse = builder.shl(builder.sub(each(2 * bias), field), each(n_digits))
        return code.context.make_tuple(
            builder, pair, [exponent, builder.bitcast(inverse, value.type)]
        )

    return typed(pair(size), write)


@intrinsic
def two_to(_: object, power: Vector) -> Intrinsic:
    """Return ``2**power``, for powers up to 0. LLVM's own would call libm for each lane."""
    n_digits, bias, degree = (23, 127, 7) if power.dtype.bitwidth == 32 else (52, 1023, 13)

    def write(code: Code, value: ir.Value) -> ir.Value:
        builder, kind = code.builder, value.type

        def each(number: float) -> ir.Value:
            return kind([float(number)] * kind.count)

        value, magic = code.either(each(-bias), ">", value), each(1.5 * 2**n_digits + bias)
        whole = builder.fadd(
            value, magic
        )  # Rounds it, and leaves it with the bias in the last bits.
        rest, total = builder.fsub(value, builder.fsub(whole, magic)), each(0)
        for k in range(degree, -1, -1):
            total = code.call("fmuladd", total, rest, each(math.log(2) ** k / math.factorial(k)))
        bits = code.bits(whole)
        scale = builder.shl(bits, bits.type([n_digits] * kind.count))
        return builder.fmul(total, builder.bitcast(scale, kind))

    return typed(power(power), write)


@intrinsic
def transpose_tile(_: object, source: types.Tuple, target: types.Tuple) -> Intrinsic:
    """Transpose a square of side ``tile_length``, from one matrix's start to another's."""
    kind, row = source[0], llvm_vector(source[0].dtype, TILE_BYTES)
    side = row.count

    def write(code: Code, *matrices: ir.Value) -> None:
        def rows_of(matrix: ir.Value) -> list[Values]:
            array, at, step = cgutils.unpack_tuple(code.builder, matrix)
            return [
                (array, code.builder.add(at, code.builder.mul(step, step.type(i))))
                for i in range(side)
            ]

        rows = [code.load(kind, array, at, row) for array, at in rows_of(matrices[0])]
        # Each round exchanges one bit of the row number with that bit of the column number.
        for bit in (1 << power for power in range(side.bit_length() - 1)):
            low = [side + j - bit if j & bit else j for j in range(side)]
            high = [side + j if j & bit else j + bit for j in range(side)]
            rows = [
                code.shuffle(rows[i & ~bit], rows[i | bit], high if i & bit else low)
                for i in range(side)
            ]
        for value, (array, at) in zip(rows, rows_of(matrices[1]), strict=True):
            code.store(target[0], array, at, value)

    return typed(types.void(source, target), write)


@intrinsic
def flush_denormals(_: object) -> Intrinsic:
    """Make this thread treat denormals as zero, and return the mode for ``restore_mode``.

    Only x86 is slow on denormals, so elsewhere this does nothing.
    """

    def write(code: Code) -> ir.Value:
        builder, slot = code.builder, cgutils.alloca_once(code.builder, _INT)
        code.control_register("stmxcsr", slot)
        mode = builder.load(slot)
        builder.store(builder.or_(mode, _INT(_FLUSH_BITS)), slot)
        code.control_register("ldmxcsr", slot)
        return mode

    return typed(types.int32(), write if _ON_X86 else lambda code: _INT(0))


@intrinsic
def restore_mode(_: object, mode: types.Integer) -> Intrinsic:
    """Undo ``flush_denormals``."""

    def write(code: Code, mode: ir.Value) -> None:
        if _ON_X86:
            code.control_register("ldmxcsr", cgutils.alloca_once_value(code.builder, mode))

    return typed(types.void(types.int32), write)
