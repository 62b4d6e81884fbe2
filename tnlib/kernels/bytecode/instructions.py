"""What bytecode is made of.

It works on cells in two spaces. A fixed cell holds one number, such as a weight. A cell in the
lanes holds a vector, with one sample in each lane. Each space has a second one for gradients.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FILL, LOAD, STORE, SPLIT, POWERS, LOG, MEASURE = range(7)
# Products of vectors, of numbers and vectors, of operands packed into vectors, and of numbers.
LANES_PRODUCT, MIXED_PRODUCT, PACKED_PRODUCT, SCALAR_PRODUCT = range(7, 11)
FIXED, LANES, GRADIENT = 0, 1, 2  # A space is FIXED or LANES, plus GRADIENT for the second.
N_SPACES = 4  # In encoded instructions, higher numbers stand for the tensors.

MIXED_ROWS = 6  # The tiles of a product that fit into registers.
LANES_ROWS, LANES_COLUMNS = 3, 2
DEPTH = 256  # The most vectors of the right operand that a tile reads; they stay in cache.


class Buffer(NamedTuple):
    """Where a value lies.

    Attributes:
        at: The address of each element. A batch axis has size 1.
        space: Their space.
        sources: A bit for each input of the bytecode that needs the value's gradient.
    """

    at: np.ndarray
    space: int
    sources: int = 0

    @property
    def start(self) -> int:
        return self.at.item(0)


class Matrices(NamedTuple):
    """A stack of matrices: entry ``[g, i, j]`` lies at ``start + stack[g] + rows[i] + columns[j]``.

    If they are read straight from an input, ``tensor`` is its number and its first cell.
    """

    space: int
    start: int
    stack: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    sources: int
    tensor: tuple[int, int] | None = None

    def transposed(self) -> "Matrices":
        return self._replace(rows=self.columns, columns=self.rows)

    def gradient(self) -> "Matrices":
        return self._replace(space=self.space + GRADIENT, tensor=None)


class Product(NamedTuple):
    """``c += a @ b``. Entries may share a cell, which then gets their sum."""

    a: Matrices
    b: Matrices
    c: Matrices

    def transposed(self) -> "Product":
        return Product(self.b.transposed(), self.a.transposed(), self.c.transposed())


class Elementwise(NamedTuple):
    """One loop over consecutive cells. It has no gradient.

    Attributes:
        code: ``FILL`` sets the cells to ``argument``. ``LOAD`` and ``STORE`` copy them from and to
            the tensor of that number. ``MEASURE`` notes their magnitudes. The others write two
            results: ``SPLIT`` the exponent ``e`` of the largest and ``2**-e``, ``POWERS`` two
            factors of 2 to the power of each, and ``LOG`` each ``log(abs(x))`` and ``1 / x``.
        space: The space of the cells, and of the results.
        starts: The first cell, then the first of each result, or the tensor's first element.
        size: The number of cells.
        argument: See ``code``.
    """

    code: int
    space: int
    starts: tuple[int, ...]
    size: int
    argument: float = 0


@dataclass(frozen=True, eq=False)
class Bytecode:
    """A forward pass.

    Attributes:
        instructions: What to do, in order. The tensors are numbered: the inputs, then the output.
        adjoints: The products to differentiate: those, and one for each ``LOG``.
        sizes: The number of cells in each space.
        n_given: How many of the fixed ones, at their start, belong to inputs.
        inputs: The start and shape of each input, whose cells are consecutive.
        output: Those of the output, likewise.
    """

    instructions: Sequence[Product | Elementwise]
    adjoints: Sequence[Product]
    sizes: Sequence[int]
    n_given: int
    inputs: Sequence[Buffer]
    output: Buffer
