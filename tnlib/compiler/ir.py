"""Programs: flat lists of operations on numbered values, with the tensors left out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

Shape = tuple[int, ...]
Axes = tuple[int, ...]
Labels = tuple[int, ...]


class DynamicDim(int):
    """A size that only a run knows. It counts as the size that is assumed, but equals no int."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and int.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


class BatchDim(DynamicDim):
    """The size of a batch axis."""


BATCH = BatchDim(64)


def batch_axes(shape: Shape) -> Axes:
    return tuple([axis for axis, size in enumerate(shape) if isinstance(size, BatchDim)])


def numel(shape: Shape, batch: int = BATCH) -> int:
    """Return the number of elements, with all batch axes together holding ``batch`` samples."""
    fixed = [size for size in shape if not isinstance(size, BatchDim)]
    return math.prod(fixed) * (batch if len(fixed) < len(shape) else 1)


def with_batch(shape: Shape, batch: int) -> Shape:
    return tuple(batch if isinstance(size, BatchDim) else size for size in shape)


def aligned(a: int, b: int) -> int:
    """Return the size that two aligned axes share. It is dynamic if either is."""
    return max(a, b, key=lambda size: (isinstance(size, DynamicDim), int(size)))


def label_sizes(inputs: Sequence[Labels], shapes: Sequence[Shape]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            known = sizes.setdefault(label, size)
            if known is not size:
                sizes[label] = aligned(known, size)
    return sizes


class Op:
    """An operation. A subclass is a frozen dataclass of its settings, with the rules that differ
    from these defaults. They suit a function of each entry.

    Attributes:
        n_factors: If it multiplies or adds values, and so can leave the range: how many at once.
        n_calls: How many calls of torch it takes.
        is_multilinear: Whether it is linear in each operand.
        is_random: Whether two runs may differ.
        is_real: Whether its result is real even for complex operands.
        checks_range: Whether its kernel takes ``reports`` and ``max_elements``, and checks its own range.
    """

    n_factors: ClassVar[int] = 0
    n_calls: ClassVar[int] = 1
    is_multilinear: ClassVar[bool] = False
    checks_range: ClassVar[bool] = False
    is_random = False
    is_real = False

    def shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        """Return the shapes of the results, given those of the operands."""
        return shapes[:1]

    def flops(self, step: "Step", batch: int) -> int:
        """Return about how many floating-point operations it takes, forward."""
        return sum(numel(shape, batch) for shape in step.write_shapes)

    def traffic(self, step: "Step", batch: int) -> int:
        """Return about how many elements torch writes for it."""
        return sum(numel(shape, batch) for shape in step.write_shapes)

    def scratch(self, step: "Step") -> Sequence[Shape]:
        """Return the shapes of the larger tensors that it allocates beside its results."""
        return ()

    def fuses(self, step: "Step") -> bool:
        """Return whether the bytecode interpreter can run it."""
        return False

    def mixes_samples(self, step: "Step") -> bool:
        """Return whether a sample's result depends on the other samples."""
        return False

    def carries(self, operand: int, axes: Axes) -> Axes | None:
        """Return along which axes a scale of an operand scales the result, if it just does that."""
        return None

    def describe(self) -> str:
        """Return its settings for ``explain()``."""
        return ""


class Step(NamedTuple):
    """One use of an operation: the values that it reads and writes, and their shapes."""

    op: Op
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    read_shapes: tuple[Shape, ...]
    write_shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class Program:
    """A computation. Value ``i`` has shape ``shapes[i]``.

    Attributes:
        inputs: The values that the caller provides.
        steps: The steps, each after those it reads from.
        output: The value to return.
        shapes: Shapes of all values.
        notes: The compiler's choices, in words.
    """

    inputs: tuple[int, ...]
    steps: tuple[Step, ...]
    output: int
    shapes: tuple[Shape, ...]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"Program({len(self.inputs)} inputs, {len(self.steps)} steps)"


class Term(NamedTuple):
    """A value and the label of each of its axes."""

    value: int
    labels: Labels


def last_uses(steps: Sequence[Step], kept: int) -> list[tuple[int, ...]]:
    """Return for each step the values that nothing needs after it, apart from ``kept``."""
    needed, frees = {kept}, []
    for step in reversed(steps):
        frees.append(tuple({*step.reads, *step.writes} - needed))
        needed.update(step.reads)
    return frees[::-1]
