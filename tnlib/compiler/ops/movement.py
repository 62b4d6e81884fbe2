"""Operations that only move elements. Their kernels also move addresses and exponents."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tnlib.compiler.ir import Axes, Op, Shape, Step, aligned, batch_axes
from tnlib.compiler.layouts import IndexTable


class Movement(Op):
    """Its results hold elements of its operands, or zeros."""

    def fuses(self, step: Step) -> bool:
        return len(set(map(batch_axes, step.read_shapes))) == 1


class View(Movement):
    """It costs no arithmetic, and allocates nothing larger than its operand."""

    def flops(self, step: Step, batch: int) -> int:
        return 0

    traffic = flops


@dataclass(frozen=True)
class Conj(View):
    """The complex conjugate."""

    def carries(self, operand: int, axes: Axes) -> Axes:
        return axes


@dataclass(frozen=True)
class Permute(View):
    """The axes in another order."""

    order: Axes

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [tuple(shapes[0][axis] for axis in self.order)]

    def carries(self, operand: int, axes: Axes) -> Axes:
        return tuple(map(self.order.index, axes))


@dataclass(frozen=True)
class Reshape(View):
    """The axes from ``start`` up to ``stop`` become axes of these sizes."""

    start: int
    stop: int
    sizes: Shape

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [(*shapes[0][: self.start], *self.sizes, *shapes[0][self.stop :])]

    def carries(self, operand: int, axes: Axes) -> Axes | None:
        if any(self.start <= axis < self.stop for axis in axes):
            return None
        shift = self.start + len(self.sizes) - self.stop
        return tuple(axis + shift * (axis >= self.stop) for axis in axes)


@dataclass(frozen=True)
class Slice(View):
    """``count`` entries of one axis, from ``start`` on, ``stride`` apart."""

    axis: int
    start: int
    count: int
    stride: int = 1

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [(*shapes[0][: self.axis], self.count, *shapes[0][self.axis + 1 :])]


@dataclass(frozen=True)
class Unbind(View):
    """A result for each entry of one axis."""

    axis: int

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shapes[0][: self.axis] + shapes[0][self.axis + 1 :]] * shapes[0][self.axis]


@dataclass(frozen=True)
class Unpack(View):
    """The consecutive pieces of a flat tensor, in these shapes."""

    pieces: tuple[Shape, ...]

    def shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        return self.pieces


@dataclass(frozen=True)
class Tile(View):
    """The operand ``count`` times, along a new first axis."""

    count: int

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [(self.count, *shapes[0])]


@dataclass(frozen=True)
class Stack(Movement):
    """The operands along a new first axis. Smaller ones are padded with zeros at the front.

    Attributes:
        are_alike: Whether they are known to have one shape, so that no run need look.
    """

    are_alike: bool = False

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        sizes = zip(*dict.fromkeys(shapes), strict=True)
        return [(len(shapes), *[reduce(aligned, own) for own in sizes])]


@dataclass(frozen=True)
class Concatenate(Movement):
    """The operands end to end along one axis."""

    axis: int

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        size = sum(shape[self.axis] for shape in shapes)
        return [(*shapes[0][: self.axis], size, *shapes[0][self.axis + 1 :])]


@dataclass(frozen=True)
class Gather(Movement):
    """The entries of a flat tensor at the positions in a table."""

    table: IndexTable

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [self.table.array.shape]


@dataclass(frozen=True)
class Diagonal(Movement):
    """Axis ``i`` runs along axis ``ties[i]`` of the operand. Where tied axes differ, it is zero."""

    ties: Axes

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [tuple(shapes[0][axis] for axis in self.ties)]

    def fuses(self, step: Step) -> bool:
        return False

    def carries(self, operand: int, axes: Axes) -> Axes:
        return tuple(map(self.ties.index, axes))
