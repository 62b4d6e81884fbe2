"""Operations that compute."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Real
from typing import Literal

from opt_einsum import get_symbol

from tnlib.compiler import ir
from tnlib.compiler.ir import Axes, BatchDim, DynamicDim, Labels, Op, Shape, Step, numel

Operator = Literal["+", "-", "*", "/"]
Function = Literal["sigmoid", "tanh", "relu", "exp", "log", "sqrt", "abs"]
SplitMode = Literal["svd", "svdr", "qr", "rq"]
Side = Literal["left", "right"]


class Fusing(Op):
    """The interpreter can always run it."""

    def fuses(self, step: Step) -> bool:
        return True


@dataclass(frozen=True)
class Einsum(Op):
    """A sum of products. A label may lie on any number of operands.

    Attributes:
        inputs: The labels of each operand.
        output: Those of the result. All others are summed.
        merges: The order in which it was written: each pair joins the groups of two operands.
    """

    inputs: tuple[Labels, ...]
    output: Labels
    merges: tuple[tuple[int, int], ...] = ()
    n_factors, is_multilinear = 2, True

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        sizes = ir.label_sizes(self.inputs, shapes)
        return [tuple([sizes[label] for label in self.output])]

    def flops(self, step: Step, batch: int) -> int:
        return 2 * numel(tuple(ir.label_sizes(self.inputs, step.read_shapes).values()), batch)

    def traffic(self, step: Step, batch: int) -> int:
        """Large operands are often copied, and their gradients written."""
        return super().traffic(step, batch) + sum(numel(it, batch) for it in step.read_shapes) // 2

    def _labels(self, step: Step, of_batches: bool) -> set[int]:
        axes = zip(sum(self.inputs, ()), sum(step.read_shapes, ()), strict=True)
        return {label for label, size in axes if isinstance(size, BatchDim) == of_batches}

    def fuses(self, step: Step) -> bool:
        batches = self._labels(step, True)
        return len(batches) <= 1 and batches.isdisjoint(self._labels(step, False))

    def mixes_samples(self, step: Step) -> bool:
        return not self._labels(step, True) <= set(self.output)

    def carries(self, operand: int, axes: Axes) -> Axes | None:
        labels = {self.inputs[operand][axis]: axis for axis in axes}
        is_kept = len(labels) == len(axes) and all(label in self.output for label in labels)
        return tuple(map(self.output.index, labels)) if is_kept else None

    def describe(self) -> str:
        *given, wanted = ["".join(map(get_symbol, it)) for it in (*self.inputs, self.output)]
        return f"{','.join(given)}->{wanted}"


class MatMul(Einsum):
    """An einsum of two operands, as one matrix product."""


class BroadcastSum(Einsum):
    """An einsum in which the first operand has all the labels of the second, by broadcasting."""


@dataclass(frozen=True)
class Arithmetic(Op):
    """Two operands, entry by entry. They broadcast."""

    operator: Operator
    n_factors = 2

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        pairs = zip_longest(*map(reversed, shapes), fillvalue=1)
        return [tuple(ir.aligned(*sizes) for sizes in pairs)[::-1]]

    def fuses(self, step: Step) -> bool:
        return self.operator != "/" and len(set(step.read_shapes)) == 1

    def describe(self) -> str:
        return self.operator


@dataclass(frozen=True)
class WithNumber(Op):
    """Each entry with a number, which stands on the left if ``reflected`` is set."""

    operator: Operator
    number: complex
    reflected: bool = False
    n_factors = 2

    def fuses(self, step: Step) -> bool:
        is_linear = self.operator != "/" or (self.number != 0 and not self.reflected)
        return is_linear and isinstance(self.number, Real)


@dataclass(frozen=True)
class Entrywise(Op):
    """A function of each entry."""

    function: Function

    @property
    def is_real(self) -> bool:  # type: ignore[override]
        return self.function == "abs"


@dataclass(frozen=True)
class Renormalize(Op):
    """The operand over its ``p``-norm along some axes. A zero norm counts as 1."""

    p: float
    axes: Axes
    n_factors = 2

    def mixes_samples(self, step: Step) -> bool:
        return not set(self.axes).isdisjoint(ir.batch_axes(step.read_shapes[0]))


@dataclass(frozen=True)
class Split(Op):
    """``(*batch, *left, *right)`` as ``(*batch, *left, k)`` times ``(*batch, k, *right)``.

    The other fields are the arguments of ``tnlib.split``.
    """

    n_batch: int
    n_left: int
    mode: SplitMode
    side: Side
    rank: int | None
    cum_percentage: float | None
    cutoff: float | None

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.mode == "svdr"

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        batch, rest = shapes[0][: self.n_batch], shapes[0][self.n_batch :]
        left, right = rest[: self.n_left], rest[self.n_left :]
        rank = min(math.prod(left), math.prod(right), self.rank or math.prod(left))
        reads_values = (self.cum_percentage, self.cutoff) != (None, None)
        if reads_values or any(isinstance(size, DynamicDim) for size in rest):
            rank = DynamicDim(rank)
        return [(*batch, *left, rank), (*batch, rank, *right)]

    def flops(self, step: Step, batch: int) -> int:
        return 10 * numel(step.read_shapes[0], batch) * step.write_shapes[0][-1]

    def mixes_samples(self, step: Step) -> bool:
        return True


@dataclass(frozen=True)
class SplitExponent(Fusing):
    """A mantissa whose largest entry over some axes lies in [1, 2), and its exponent."""

    axes: Axes
    n_factors = 2

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shapes[0], tuple(n for axis, n in enumerate(shapes[0]) if axis not in self.axes)]

    def carries(self, operand: int, axes: Axes) -> Axes:
        return axes


@dataclass(frozen=True)
class TakesExponents(Fusing):
    """Its operands are a mantissa and exponents, whose axes belong at ``placements``."""

    placements: tuple[Axes, ...] = ()


class ApplyExponents(TakesExponents):
    """The true value, ``mantissa * 2**sum(exponents)``."""

    n_factors = 3


class LogAbs(TakesExponents):
    """The logarithm of the true value's size."""

    is_real = True


@dataclass(frozen=True)
class Ones(Fusing):
    """A column of ones, with a row for each of the operand's."""

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [(shapes[0][0], 1)]


@dataclass(frozen=True)
class Identity(Op):
    """An identity matrix, with the dtype and device of the operand."""

    size: int

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [(self.size, self.size)]
