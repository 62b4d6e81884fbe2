"""Lets products read weights where they lie, and loads only those that something else needs."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from tnlib.kernels.tape.instructions import FILL, FIXED, LOAD, Cells, Matrices, Pass, Product


class Loading:
    """Notes which cells of the fixed inputs are read together with other cells."""

    def __init__(self, inputs: Sequence[Cells]) -> None:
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

    def note(self, instruction: Pass) -> None:
        if instruction.space == FIXED and instruction.code != FILL:
            self._need(instruction.starts[0], instruction.starts[0] + instruction.size)

    def loads(self) -> list[Pass]:
        """Return the instructions that must go before all that were seen."""
        return [
            Pass(LOAD, FIXED, (start, start - self.starts[i]), stop - start, self.numbers[i])
            for i, (start, stop) in self.needed.items()
        ]
