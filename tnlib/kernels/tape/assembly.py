"""Derives a tape's backward pass, and encodes either pass as integers for the compiled loop."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tnlib.kernels.tape.instructions import (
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
    Cells,
    Matrices,
    Pass,
    Product,
    Tape,
)

_ROW = 20  # The code and four sizes, then five numbers for each operand.
_CYCLES_PER_TILE = 20
_CYCLES_PER_PACKING = 100


class Code(NamedTuple):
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


def forward_code(tape: Tape, length: int) -> Code:
    """Return the forward pass, for vectors of ``length`` floats."""
    fixed, lanes = _by_space(tape.instructions)
    return _Encoder(length).encode(fixed, lanes, [])


def backward_code(tape: Tape, length: int, needs: Sequence[bool]) -> Code:
    """Return the pass from the output's gradient to those of the inputs that need one.

    It stores the gradients of batches, and leaves the others in their cells.
    """
    wanted = sum(1 << number for number, need in enumerate(needs) if need)

    def copy(code: int, cells: Cells, number: int) -> Pass:
        return Pass(code, cells.space + GRADIENT, (cells.start,), cells.at.size, number)

    instructions: list[Product | Pass] = [
        Pass(FILL, LANES + GRADIENT, (0,), tape.sizes[LANES]),
        copy(LOAD, tape.output, len(needs)),
    ]
    for a, b, c in reversed(tape.slopes):
        if a.sources & wanted:
            instructions.append(Product(c.gradient(), b.transposed(), a.gradient()))
        if b.sources & wanted:
            instructions.append(Product(a.transposed(), c.gradient(), b.gradient()))
    for number, cells in enumerate(tape.inputs):
        if needs[number] and cells.space == LANES:
            instructions.append(copy(STORE, cells, number))
    fixed, lanes = _by_space(instructions)
    return _Encoder(length).encode(_clearing(tape, needs), lanes, fixed)


def _clearing(tape: Tape, needs: Sequence[bool]) -> list[Product | Pass]:
    """Set the fixed gradients to zero, but for those of inputs that nobody will read."""
    fixed = [
        (cells, need)
        for cells, need in zip(tape.inputs, needs, strict=True)
        if cells.space == FIXED
    ]
    spans = [(cells.start, cells.at.size) for cells, need in fixed if need]
    spans.append((tape.n_given, tape.sizes[FIXED] - tape.n_given))
    return [Pass(FILL, FIXED + GRADIENT, (start,), count) for start, count in spans]


def _in_lanes(item: Pass | Matrices) -> bool:
    return item.space % GRADIENT == LANES


def _by_space(instructions: Iterable[Product | Pass]) -> list[list[Product | Pass]]:
    groups: list[list[Product | Pass]] = [[], []]
    for it in instructions:
        groups[_in_lanes(it) if isinstance(it, Pass) else any(map(_in_lanes, it))].append(it)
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
        return len(c.stack) * (_CYCLES_PER_TILE + m * k * (8 + 2 * n))
    if kind == LANES_PRODUCT:
        n_tiles = -(-m // LANES_ROWS) * -(-n // LANES_COLUMNS)
        return len(c.stack) * (m * n * (k + 2) + n_tiles * (2 * k + _CYCLES_PER_TILE))
    depth, packing, adding = k, 0, 2
    if kind == PACKED_PRODUCT:
        depth = k * length if _in_lanes(b) else k
        per_row = 8 if _in_lanes(b) else 2 if _is_run(b.columns, length) else 4 + 2 * min(n, length)
        packing = _CYCLES_PER_PACKING + per_row * depth
        adding = 2 if _is_run(c.columns, length) else 8 + 2 * min(n, length)
        n = -(-n // length)
    tiles = max(m, 4) * depth + -(-m // MIXED_ROWS) * _CYCLES_PER_TILE
    return len(c.stack) * n * (packing + tiles + m * adding)


class _Encoder:
    def __init__(self, length: int) -> None:
        self.length = length
        self.rows: list[list[int]] = []
        self.numbers: list[float] = []
        self.tables: dict[bytes, int] = {}
        self.n_offsets = 0
        self._table(np.arange(DEPTH) * length)

    def encode(self, *phases: list[Product | Pass]) -> Code:
        ends, cycles = [], []
        for phase in phases:
            cycles.append(sum(self._add(instruction) for instruction in phase))
            ends.append(len(self.rows))
        rows = np.array([row + [0] * (_ROW - len(row)) for row in self.rows], dtype=np.int64)
        offsets = np.frombuffer(b"".join(self.tables), np.int64).copy()
        numbers = np.array(self.numbers, dtype=np.float64)
        return Code(rows, offsets, numbers, (ends[0], ends[1]), (cycles[0] + cycles[2], cycles[1]))

    def _table(self, offsets: np.ndarray) -> int:
        key = offsets.astype(np.int64, copy=False).tobytes()
        if key not in self.tables:
            self.tables[key] = self.n_offsets
            self.n_offsets += len(offsets)
        return self.tables[key]

    def _add(self, instruction: Product | Pass) -> float:
        """Encode an instruction, and return its cycles."""
        if isinstance(instruction, Product):
            both = (instruction, instruction.transposed())
            ways = [(_cycles(kind, p, self.length), kind, p) for p in both for kind in _kinds(p)]
            cycles, kind, product = min(ways, key=lambda way: way[0])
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
