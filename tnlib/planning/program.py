"""Programs: flat lists of steps over numbered values, with the tensors left out."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Labels = tuple[int, ...]


class Free(int):
    """A size that only a run knows. The value is what the planner assumes."""


class Batch(Free):
    """The size of a batch axis."""


BATCH = Batch(64)


def numel(shape: Shape, batch: int = BATCH) -> int:
    """Return the number of elements, with all batch axes together holding ``batch`` samples."""
    fixed = [size for size in shape if not isinstance(size, Batch)]
    return math.prod(fixed) * (batch if len(fixed) < len(shape) else 1)


def with_batch(shape: Shape, batch: int) -> Shape:
    return tuple(batch if isinstance(size, Batch) else size for size in shape)


class Step(NamedTuple):
    """One call, ``kernel(*settings, *reads)``. Kernels go by name, so that plans can be pickled."""

    kernel: str
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    settings: tuple[Any, ...]


@dataclass(frozen=True)
class Program:
    """A computation. Value ``i`` has shape ``shapes[i]``.

    Attributes:
        inputs: The values that the caller provides.
        steps: The calls, each after those it reads from.
        output: The value to return.
        shapes: Shapes of all values.
        notes: The planner's choices, in words.
        kinds: The types of the inputs' sizes. ``Batch(64) == 64``, but their plans differ.
    """

    inputs: tuple[int, ...]
    steps: tuple[Step, ...]
    output: int
    shapes: tuple[Shape, ...]
    notes: tuple[str, ...]
    kinds: tuple[type, ...]

    def __repr__(self) -> str:
        return f"Program({len(self.inputs)} inputs, {len(self.steps)} steps)"
