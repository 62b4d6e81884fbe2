"""The innermost loop of a tape's products, generated for each size of tile."""

from itertools import product
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tnlib.kernels import simd
from tnlib.kernels.tape.instructions import LANES_COLUMNS, LANES_ROWS, MIXED_ROWS


class _Emitter:
    """Emits ``c += a @ b``. A matrix is ``(array, start, its rows' table, its columns' table)``."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        self.integers, self.floats = signature.args[3], signature.args[4][0]
        self.depth, self.offsets = values[2:4]
        self.a, self.b, self.c = [cgutils.unpack_tuple(builder, value) for value in values[4:]]
        self.vector = simd.llvm_vector(self.floats.dtype, simd.VECTOR_BYTES)

    def _offset(self, table: Any, index: Any) -> Any:
        at = self.builder.add(table, table.type(index) if isinstance(index, int) else index)
        pointer = simd.pointer_to(
            self.context, self.builder, self.integers, self.offsets, at, at.type
        )
        return self.builder.load(pointer)

    def _entry(self, matrix: Any, row: Any, column: Any, kind: Any) -> Any:
        at = self.builder.add(self.builder.add(matrix[1], row), column)
        return simd.pointer_to(self.context, self.builder, self.floats, matrix[0], at, kind)

    def _load(self, matrix: Any, row: Any, column: Any, is_scalar: bool = False) -> Any:
        kind = self.vector.element if is_scalar else self.vector
        value = self.builder.load(self._entry(matrix, row, column, kind), align=4)
        return simd.repeat(self.builder, value, self.vector) if is_scalar else value

    def tile(self, m: int, n: int, a_is_scalar: bool) -> None:
        builder, a, b, c = self.builder, self.a, self.b, self.c
        rows = [self._offset(a[2], i) for i in range(m)]
        columns = [self._offset(b[3], j) for j in range(n)]
        zero = self.vector([0.0] * self.vector.count)
        sums = {at: cgutils.alloca_once_value(builder, zero) for at in product(range(m), range(n))}
        with cgutils.for_range(builder, self.depth) as loop:
            in_a, in_b = self._offset(a[3], loop.index), self._offset(b[2], loop.index)
            rights = [self._load(b, column, in_b) for column in columns]
            for i, row in enumerate(rows):
                left = self._load(a, row, in_a, a_is_scalar)
                for j, right in enumerate(rights):
                    total = simd.call_llvm(
                        builder, "fmuladd", left, right, builder.load(sums[i, j])
                    )
                    builder.store(total, sums[i, j])
        for (i, j), total in sums.items():  # One after another, since entries may overlap.
            entry = self._entry(c, self._offset(c[2], i), self._offset(c[3], j), self.vector)
            builder.store(
                builder.fadd(builder.load(entry, align=4), builder.load(total)), entry, align=4
            )


def _tiles(most_rows: int, most_columns: int, a_is_scalar: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emitter, (rows, columns) = _Emitter(context, builder, signature, values), values[:2]
        done = builder.append_basic_block()
        switch = builder.switch(
            builder.add(builder.mul(rows, rows.type(most_columns)), columns), done
        )
        for m, n in product(range(1, most_rows + 1), range(1, most_columns + 1)):
            block = builder.append_basic_block()
            switch.add_case(m * most_columns + n, block)
            builder.position_at_end(block)
            emitter.tile(m, n, a_is_scalar)
            builder.branch(done)
        builder.position_at_end(done)

    def typer(_: Any, m: Any, n: Any, depth: Any, offsets: Any, a: Any, b: Any, c: Any) -> Any:
        matrix = types.Tuple([a[0], *[types.intp] * 3])
        return types.void(*[types.intp] * 3, offsets, *[matrix] * 3), generate

    return intrinsic(typer)


mixed_tile = _tiles(MIXED_ROWS, 1, a_is_scalar=True)
lanes_tile = _tiles(LANES_ROWS, LANES_COLUMNS, a_is_scalar=False)
