"""The innermost loop of the interpreter's products, generated for each size of tile."""

from collections.abc import Callable
from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tnlib.kernels.bytecode.instructions import LANES_COLUMNS, LANES_ROWS, MIXED_ROWS
from tnlib.kernels.simd import Code, Intrinsic, Values, llvm_vector, typed


def _tile(code: Code, kinds: Values, m: int, n: int, a_is_scalar: bool, values: Values) -> None:
    """Write ``c += a @ b``. A matrix is ``(array, start, its rows' table, its columns' table)``."""
    builder, (integers, floats), (depth, offsets, *matrices) = code.builder, kinds, values
    (a, b, c), vector = (
        [cgutils.unpack_tuple(builder, it) for it in matrices],
        llvm_vector(floats.dtype),
    )

    def offset(table: ir.Value, index: ir.Value | int) -> ir.Value:
        at = builder.add(table, table.type(index) if isinstance(index, int) else index)
        return code.load(integers, offsets, at, at.type)

    def entry(matrix: Values, row: ir.Value, column: ir.Value) -> tuple[ir.Value, ir.Value]:
        return matrix[0], builder.add(builder.add(matrix[1], row), column)

    rows, columns = [offset(a[2], i) for i in range(m)], [offset(b[3], j) for j in range(n)]
    zero = vector([0.0] * vector.count)
    sums = {at: cgutils.alloca_once_value(builder, zero) for at in product(range(m), range(n))}
    with cgutils.for_range(builder, depth) as loop:
        in_a, in_b = offset(a[3], loop.index), offset(b[2], loop.index)
        rights = [code.load(floats, *entry(b, column, in_b), vector) for column in columns]
        for i, row in enumerate(rows):
            left = code.load(
                floats, *entry(a, row, in_a), vector.element if a_is_scalar else vector
            )
            left = code.repeat(left, vector) if a_is_scalar else left
            for j, right in enumerate(rights):
                builder.store(
                    code.call("fmuladd", left, right, builder.load(sums[i, j])), sums[i, j]
                )
    for (i, j), total in sums.items():  # One after another, since entries may overlap.
        place = entry(c, offset(c[2], i), offset(c[3], j))
        code.store(
            floats, *place, builder.fadd(code.load(floats, *place, vector), builder.load(total))
        )


def _tiles(most_rows: int, most_columns: int, a_is_scalar: bool) -> Callable[..., None]:
    """Return an intrinsic of the rows, columns and depth, the offsets, and the three matrices."""

    @intrinsic
    def tiles(
        _: object,
        m: object,
        n: object,
        k: object,
        offsets: types.Array,
        a: types.Tuple,
        b: object,
        c: object,
    ) -> Intrinsic:
        def write(code: Code, rows: ir.Value, columns: ir.Value, *rest: ir.Value) -> None:
            builder, done = code.builder, code.builder.append_basic_block()
            switch = builder.switch(
                builder.add(builder.mul(rows, rows.type(most_columns)), columns), done
            )
            for m, n in product(range(1, most_rows + 1), range(1, most_columns + 1)):
                block = builder.append_basic_block()
                switch.add_case(m * most_columns + n, block)
                builder.position_at_end(block)
                _tile(code, (offsets, a[0]), m, n, a_is_scalar, rest)
                builder.branch(done)
            builder.position_at_end(done)

        matrix = types.Tuple([a[0], *[types.intp] * 3])
        return typed(types.void(*[types.intp] * 3, offsets, *[matrix] * 3), write)

    return tiles


mixed_tile = _tiles(MIXED_ROWS, 1, a_is_scalar=True)
lanes_tile = _tiles(LANES_ROWS, LANES_COLUMNS, a_is_scalar=False)
