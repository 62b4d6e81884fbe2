"""Derives the backward pass from bytecode, and encodes either pass as integers for the compiled loop."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tnlib.compiler import cost
from tnlib.kernels.bytecode.instructions import (
    DEPTH,
    FILL,
    FIXED,
    GRADIENT,
    LANES,
    LANES_COLUMNS,
    LANES_PRODUCT,
    LANES_ROWS,
    LOAD,
    MEASURE,
    MIXED_PRODUCT,
    MIXED_ROWS,
    N_SPACES,
    PACKED_PRODUCT,
    SCALAR_PRODUCT,
    STORE,
    Buffer,
    Bytecode,
    Elementwise,
    Matrices,
    Product,
)

# A product's row is its kind and four sizes, then for each operand its space, its start and three
# tables. Any other row is its code, space, argument and size, then its starts.
_ROW = 20


class Encoded(NamedTuple):
    """An encoded pass. Addresses count floats.

    Attributes:
        rows: One for each instruction. Those that only touch fixed cells come first or last.
        offsets: The tables of all matrices. The first steps through ``DEPTH`` vectors.
        numbers: The arguments of the fills.
        loop: The first row, and the one after the last, of those that repeat for each vector of
            samples.
        cycles: About how long the other rows take, and how long those take.
    """

    rows: np.ndarray
    offsets: np.ndarray
    numbers: np.ndarray
    loop: tuple[int, int]
    cycles: tuple[float, float]


def forward_code(bytecode: Bytecode, length: int) -> Encoded:
    """Return the forward pass, for vectors of ``length`` floats."""
    fixed, lanes = _by_space(bytecode.instructions)
    return _Encoder(length).encode(fixed, lanes, [])


def backward_code(bytecode: Bytecode, length: int, needs: Sequence[bool]) -> Encoded:
    """Return the pass from the output's gradient to those of the inputs that need one.

    It stores the gradients of batches, and leaves the others in their cells.
    """
    wanted = sum(1 << number for number, need in enumerate(needs) if need)

    def copy(code: int, cells: Buffer, number: int) -> Elementwise:
        return Elementwise(code, cells.space + GRADIENT, (cells.start,), cells.at.size, number)

    instructions: list[Product | Elementwise] = [
        Elementwise(FILL, LANES + GRADIENT, (0,), bytecode.sizes[LANES]),
        copy(LOAD, bytecode.output, len(needs)),
    ]
    for a, b, c in reversed(bytecode.adjoints):
        if a.sources & wanted:
            instructions.append(Product(c.gradient(), b.transposed(), a.gradient()))
        if b.sources & wanted:
            instructions.append(Product(a.transposed(), c.gradient(), b.gradient()))
    for number, cells in enumerate(bytecode.inputs):
        if needs[number] and cells.space == LANES:
            instructions.append(copy(STORE, cells, number))
    fixed, lanes = _by_space(instructions)
    return _Encoder(length).encode(_clearing(bytecode, needs), lanes, fixed)


def _clearing(bytecode: Bytecode, needs: Sequence[bool]) -> list[Product | Elementwise]:
    """Set the fixed gradients to zero, but for those of inputs that nobody will read."""
    fixed = [
        (cells, need)
        for cells, need in zip(bytecode.inputs, needs, strict=True)
        if cells.space == FIXED
    ]
    spans = [(cells.start, cells.at.size) for cells, need in fixed if need]
    spans.append((bytecode.n_given, bytecode.sizes[FIXED] - bytecode.n_given))
    return [Elementwise(FILL, FIXED + GRADIENT, (start,), count) for start, count in spans]


def _in_lanes(item: Elementwise | Matrices) -> bool:
    return item.space % GRADIENT == LANES


def _by_space(instructions: Iterable[Product | Elementwise]) -> list[list[Product | Elementwise]]:
    groups: list[list[Product | Elementwise]] = [[], []]
    for it in instructions:
        groups[_in_lanes(it) if isinstance(it, Elementwise) else any(map(_in_lanes, it))].append(it)
    return groups


def _kinds(product: Product) -> list[int]:
    """Return the loops that can compute a product."""
    return {
        (True, True, True): [LANES_PRODUCT],
        (False, True, True): [MIXED_PRODUCT],
        (True, True, False): [PACKED_PRODUCT],
        (False, False, False): [PACKED_PRODUCT, SCALAR_PRODUCT],
    }.get((_in_lanes(product.a), _in_lanes(product.b), _in_lanes(product.c)), [])


def _is_run(offsets: np.ndarray, length: int) -> bool:
    return len(offsets) >= length and offsets[length - 1] - offsets[0] == length - 1


def _cycles(kind: int, product: Product, length: int) -> float:
    """Return about how long a product takes, where a vector's multiply-add is one cycle."""
    a, b, c = product
    m, n, k = len(a.rows), len(b.columns), len(b.rows)
    if kind == SCALAR_PRODUCT:
        return len(c.stack) * cost.scalar_cycles(m, n, k)
    if kind == LANES_PRODUCT:
        n_tiles = -(-m // LANES_ROWS) * -(-n // LANES_COLUMNS)
        return len(c.stack) * cost.lanes_cycles(m, n, k, n_tiles)
    if kind == MIXED_PRODUCT:
        return len(c.stack) * n * cost.column_cycles(m, k, -(-m // MIXED_ROWS))
    # Packing from the lanes transposes, which takes as long as gathering two columns.
    k, width = (k * length, 2) if _in_lanes(b) else (k, min(n, length))
    is_read_whole = not _in_lanes(b) and _is_run(b.columns, length)
    packing = cost.packing_cycles(k, width, is_read_whole)
    packing += 0 if _is_run(c.columns, length) else cost.unpacking_cycles(m, min(n, length))
    return (
        len(c.stack) * -(-n // length) * (packing + cost.column_cycles(m, k, -(-m // MIXED_ROWS)))
    )


class _Encoder:
    def __init__(self, length: int) -> None:
        self.length = length
        self.rows: list[list[int]] = []
        self.numbers: list[float] = []
        self.tables: dict[bytes, int] = {}
        self.n_offsets = 0
        self._table(np.arange(DEPTH) * length)

    def encode(self, *phases: list[Product | Elementwise]) -> Encoded:
        ends, cycles = [], []
        for phase in phases:
            cycles.append(sum(self._add(instruction) for instruction in phase))
            ends.append(len(self.rows))
        rows = np.array([row + [0] * (_ROW - len(row)) for row in self.rows], dtype=np.int64)
        offsets = np.frombuffer(b"".join(self.tables), np.int64).copy()
        numbers = np.array(self.numbers, dtype=np.float64)
        return Encoded(
            rows, offsets, numbers, (ends[0], ends[1]), (cycles[0] + cycles[2], cycles[1])
        )

    def _table(self, offsets: np.ndarray) -> int:
        key = offsets.astype(np.int64, copy=False).tobytes()
        if key not in self.tables:
            self.tables[key] = self.n_offsets
            self.n_offsets += len(offsets)
        return self.tables[key]

    def _add(self, instruction: Product | Elementwise) -> float:
        """Encode an instruction, and return its cycles."""
        if isinstance(instruction, Product):
            both = (instruction, instruction.transposed())
            options = [(_cycles(kind, p, self.length), kind, p) for p in both for kind in _kinds(p)]
            cycles, kind, product = min(options, key=lambda option: option[0])
            self.rows += self._blocks(kind, product)
            return cycles
        code, space, starts, count, argument = instruction
        if code == FILL:
            self.numbers.append(argument)
            argument = len(self.numbers) - 1
        unit = self.length if _in_lanes(instruction) else 1
        self.rows.append([code, space, int(argument), count * unit, *[at * unit for at in starts]])
        return count * (2 if code in (FILL, MEASURE) else 8) * unit / self.length

    def _in_floats(self, matrices: Matrices) -> Matrices:
        space, start, stack, rows, columns, sources, tensor = matrices
        if tensor is not None:
            return matrices._replace(space=N_SPACES + tensor[0], start=start - tensor[1])
        if not _in_lanes(matrices):
            return matrices
        unit = self.length
        return Matrices(space, start * unit, stack * unit, rows * unit, columns * unit, sources)

    def _blocks(self, kind: int, product: Product) -> Iterator[list[int]]:
        """Yield a row for each block of the summed axis."""
        a, b, c = map(self._in_floats, product)
        sums_lanes = kind == PACKED_PRODUCT and _in_lanes(product.a)
        size = DEPTH // (self.length if sums_lanes else 4 if kind == LANES_PRODUCT else 1)
        for first in range(0, len(b.rows), size):
            columns, rows = a.columns[first : first + size], b.rows[first : first + size]
            if sums_lanes:  # Lane by lane, so that a vector with fewer samples stops early.
                columns = np.add.outer(np.arange(self.length), columns).reshape(-1)
            row = [kind, len(c.stack), len(c.rows), len(c.columns), len(rows)]
            for it in (a._replace(columns=columns), b._replace(rows=rows), c):
                row += [it.space, it.start, *map(self._table, (it.stack, it.rows, it.columns))]
            yield row
