"""Allocates buffers, and writes instructions for their sums and products."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tnlib.kernels.bytecode.instructions import (
    FILL,
    FIXED,
    LANES,
    LOAD,
    Buffer,
    Elementwise,
    Matrices,
    Product,
)

Term = tuple[Buffer, Sequence[int]]  # Buffer, and a label for each of their axes.

_ALIGNMENT = 16  # Fixed values start on a vector, and may be written as whole vectors.


def flattened(cells: Buffer) -> Buffer:
    return cells._replace(at=cells.at.reshape(-1))


def _offsets(at: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Return the addresses along some axes, flattened, relative to the first."""
    others = [axis for axis in range(at.ndim) if axis not in axes]
    return at.transpose(*others, *axes)[(0,) * len(others)].reshape(-1) - at.item(0)


def product_of(a: Term, b: Term, c: Term) -> Product:
    """Return ``c += a * b``, summed over the labels that ``c`` lacks."""
    strides: dict[int, int] = {}
    for cells, labels in sorted((c, a, b), key=lambda term: term[0].space):
        for label, stride in zip(labels, cells.at.strides, strict=True):
            strides.setdefault(label, stride)
    order = sorted(strides, key=strides.__getitem__, reverse=True)  # Keeps fixed cells in runs.
    stack = [k for k in order if k in a[1] and k in b[1] and k in c[1]]
    rows, depth, columns = [[k for k in order if k not in lacking[1]] for lacking in (b, c, a)]

    def matrices(term: Term, *groups: list[int]) -> Matrices:
        cells, labels = term
        first, second, third = [_offsets(cells.at, [*map(labels.index, g)]) for g in groups]
        return Matrices(cells.space, cells.start, first, second, third, cells.sources)

    return Product(
        matrices(a, stack, rows, depth),
        matrices(b, stack, depth, columns),
        matrices(c, stack, rows, columns),
    )


class Loading:
    """Lets products read weights where they lie, and loads only those that something else needs."""

    def __init__(self, inputs: Sequence[Buffer]) -> None:
        self.numbers = [number for number, cells in enumerate(inputs) if cells.space == FIXED]
        self.starts = [inputs[number].start for number in self.numbers]
        self.stops = [inputs[number].start + inputs[number].at.size for number in self.numbers]
        self.needed: dict[int, tuple[int, int]] = {}

    def _need(self, start: int, stop: int) -> None:
        for i in range(bisect_right(self.stops, start), bisect_left(self.starts, stop)):
            low, high = self.needed.get(i, (start, stop))
            self.needed[i] = (
                max(self.starts[i], min(low, start)),
                min(self.stops[i], max(high, stop)),
            )

    def _operand(self, matrices: Matrices) -> Matrices:
        if matrices.space != FIXED:
            return matrices
        tables = (matrices.stack, matrices.rows, matrices.columns)
        start = matrices.start + sum(int(table.min()) for table in tables)
        stop = matrices.start + sum(int(table.max()) for table in tables) + 1
        i = bisect_right(self.stops, start)
        if i < len(self.stops) and self.starts[i] <= start and stop <= self.stops[i]:
            return matrices._replace(tensor=(self.numbers[i], self.starts[i]))
        self._need(start, stop)
        return matrices

    def product(self, product: Product) -> Product:
        """Return a product whose operands name the input that holds them, if one does."""
        return Product(self._operand(product.a), self._operand(product.b), product.c)

    def note(self, instruction: Elementwise) -> None:
        if instruction.space == FIXED and instruction.code != FILL:
            self._need(instruction.starts[0], instruction.starts[0] + instruction.size)

    def loads(self) -> list[Elementwise]:
        """Return the instructions that must go before all that were seen."""
        return [
            Elementwise(LOAD, FIXED, (start, start - self.starts[i]), stop - start, self.numbers[i])
            for i, (start, stop) in self.needed.items()
        ]


class Emitter:
    """Allocates cells, and collects instructions. Cell 0 of each space is zero.

    Args:
        inputs: The shape and space of each of the bytecode's inputs.
    """

    def __init__(self, inputs: Sequence[tuple[Sequence[int], int]]) -> None:
        self.instructions: list[Product | Elementwise] = []
        self.adjoints: list[Product] = []
        self.sizes = [0, 0]
        self._constants: dict[tuple[float, int], Buffer] = {}
        zeros = [self.allocate((), space) for space in (FIXED, LANES)]
        self.inputs = [self.allocate(*given, 1 << number) for number, given in enumerate(inputs)]
        self.loading = Loading(self.inputs)
        for cells in zeros:
            self.run(FILL, cells)
        for number, cells in enumerate(self.inputs):
            if cells.space == LANES:
                self.run(LOAD, cells, argument=number)

    def allocate(self, shape: Sequence[int], space: int, sources: int = 0) -> Buffer:
        start, count = self.sizes[space], math.prod(shape)
        self.sizes[space] += count if space == LANES else -(-count // _ALIGNMENT) * _ALIGNMENT
        return Buffer(np.arange(start, start + count).reshape(shape), space, sources)

    def run(self, code: int, *cells: Buffer, argument: float = 0) -> None:
        starts = tuple([it.start for it in cells])
        instruction = Elementwise(code, cells[0].space, starts, cells[0].at.size, argument)
        self.loading.note(instruction)
        self.instructions.append(instruction)

    def zeros(self, shape: Sequence[int], *operands: Buffer) -> Buffer:
        """Return cells in which to sum up a function of ``operands``."""
        sources = reduce(int.__or__, [operand.sources for operand in operands])
        cells = self.allocate(shape, max(operand.space for operand in operands), sources)
        self.run(FILL, cells)
        return cells

    def constant(self, number: float, space: int = FIXED) -> Buffer:
        if (number, space) not in self._constants:
            self._constants[number, space] = self.allocate((), space)
            self.run(FILL, self._constants[number, space], argument=number)
        return self._constants[number, space]

    def add_product(self, a: Term, b: Term, c: Term) -> None:
        """Write ``c += a * b``. An address must be a sum of one offset for each axis."""
        self.adjoints.append(self.loading.product(product_of(a, b, c)))
        self.instructions.append(self.adjoints[-1])

    def add_scaled(self, factor: Buffer, cells: Buffer, total: Buffer) -> None:
        """Write ``total += factor * cells``, for a factor of one cell and any addresses."""
        scalar = factor._replace(at=factor.at.reshape(()))
        self.add_product((scalar, ()), (flattened(cells), (0,)), (flattened(total), (0,)))

    def scaled(self, factor: Buffer, cells: Buffer) -> Buffer:
        total = self.zeros(cells.at.shape, factor, cells)
        self.add_scaled(factor, cells, total)
        return total

    def weighted_sum(self, shape: Sequence[int], *terms: tuple[float, Buffer]) -> Buffer:
        total = self.zeros(shape, *[cells for _, cells in terms])
        for number, cells in terms:
            factor = self.constant(number, FIXED if cells.space == total.space else LANES)
            self.add_scaled(factor, cells._replace(at=np.broadcast_to(cells.at, shape)), total)
        return total

    def consecutive(self, cells: Buffer) -> Buffer:
        """Return the same values in consecutive cells, copying them if need be."""
        in_order = (np.diff(cells.at.reshape(-1)) == 1).all()
        return cells if in_order else self.scaled(self.constant(1), cells)

    def contract(self, a: Term, b: Term, output: Sequence[int]) -> Buffer:
        sizes = dict(zip([*a[1], *b[1]], a[0].at.shape + b[0].at.shape, strict=True))
        a, b = [(self._separable(cells), labels) for cells, labels in (a, b)]
        result = self.zeros([sizes[label] for label in output], a[0], b[0])
        self.add_product(a, b, (result, output))
        return result

    def _separable(self, cells: Buffer) -> Buffer:
        at = cells.at
        sums = reduce(np.add.outer, [_offsets(at, [axis]) for axis in range(at.ndim)], at.item(0))
        return cells if np.array_equal(sums, at) else self.scaled(self.constant(1), cells)
