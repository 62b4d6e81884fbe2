"""Operations that stand for many others, so that large arrays are never formed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tnlib.compiler.ir import Labels, Op, Shape, Step, batch_axes, label_sizes, numel
from tnlib.compiler.layouts import ChainLayout, Regrouping

OuterProducts = tuple[tuple[int, ...], ...]  # For each block of features, its factors' positions.


@dataclass(frozen=True)
class ChainProduct(Op):
    """The products of many cores, each contracted with one feature vector.

    The operands are the features, then the tensors that hold the cores. The results are a mantissa
    ``(*batch, rows * width)`` and an exponent ``(*batch,)`` for each segment, then the passthroughs.

    Attributes:
        layout: The segments, and where their cores and features lie.
        n_batches: The number of batch axes of the features.
        epilogue: If given, the only result is the true product of two segments, ``(batch,)``, or
            with their one passthrough between them, ``(batch, output)``. It is the same layout,
            with that output core as the first segment's last site.
    """

    layout: ChainLayout
    n_batches: int
    epilogue: ChainLayout | None = None
    checks_range = True

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        batch, passed = shapes[0][: self.n_batches], [it.shape for it in self.layout.passthroughs]
        if self.epilogue:
            return [(*batch, *[core[1] for core in passed])]
        ends = [(*batch, it.rows * it.width) for it in self.layout.segments]
        return [shape for end in ends for shape in (end, batch)] + passed

    def flops(self, step: Step, batch: int) -> int:
        return 2 * batch * sum(it.multiply_adds for it in (self.epilogue or self.layout).segments)

    def scratch(self, step: Step) -> list[Shape]:
        return [(step.read_shapes[0][0], self.epilogue.n_ends)] if self.epilogue else []

    def describe(self) -> str:
        lengths = [sum(site.column >= 0 for site in it.sites) for it in self.layout.segments]
        return f"{' + '.join(map(str, lengths))} sites" + ", epilogue" * bool(self.epilogue)


@dataclass(frozen=True)
class Regroup(Op):
    """``kron(u, x).view(-1, length) @ weights.T`` for each sample; see ``Regrouping``.

    The operands are ``(batch, n_rows)``, ``(batch, width)`` and ``(rank, length)``, where the rank
    was flattened from ``ranks``.
    """

    pieces: Regrouping
    ranks: Shape
    n_factors, n_calls, is_multilinear = 3, 4, True

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [(self.pieces.copies * self.pieces.n_stretches, *self.ranks, shapes[1][0])]

    def flops(self, step: Step, batch: int) -> int:
        per_rank = self.pieces.n_windows * self.pieces.width + self.pieces.rows.array.size
        return 2 * numel((step.read_shapes[1][0], *self.ranks, per_rank), batch)

    def traffic(self, step: Step, batch: int) -> int:
        """Each thread writes a gradient of the weights."""
        return super().traffic(step, batch) + 4 * numel(step.read_shapes[2])

    def scratch(self, step: Step) -> list[Shape]:
        each_piece = (self.pieces.rows.array.size, *self.ranks, step.read_shapes[1][0])
        return [(self.pieces.n_windows, *self.ranks, self.pieces.width), *[each_piece] * 3]

    def fuses(self, step: Step) -> bool:
        return [*map(batch_axes, step.read_shapes)] == [(0,), (0,), ()]


@dataclass(frozen=True)
class AppendOnes(Op):
    """A batch with one more sample, which is all ones. ``LayerNorm`` takes it away again."""


@dataclass(frozen=True)
class LayerNorm(Op):
    """What a linear map ``f`` would give for the layer norm of features ``κ`` that are not formed.

    That is ``(f(κ) - mean * f(1)) / std``. Factors that are all ones give features that are all ones,
    and the sum over an outer product is the product of its factors' sums. The operands are ``f`` of
    the factors after ``AppendOnes``, and the factors, which have these sizes, side by side.
    """

    sizes: Shape
    blocks: OuterProducts

    @property
    def n_features(self) -> int:
        return sum([math.prod([self.sizes[i] for i in block]) for block in self.blocks])

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [(shapes[1][0], shapes[0][1])]

    def describe(self) -> str:
        return f"of {self.n_features:,} features"


class FactorBlock(NamedTuple):
    """A small network: positions among a step's operands, their labels, and the open ones."""

    operands: tuple[int, ...]
    inputs: tuple[Labels, ...]
    output: Labels


@dataclass(frozen=True)
class Densify(Op):
    """Blocks side by side, formed: ``(n_rows, width)``, or without ``n_rows`` ``(batch, width)``."""

    n_rows: int | None
    blocks: tuple[FactorBlock, ...]

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        total = 0
        for operands, inputs, output in self.blocks:
            sizes = label_sizes(inputs, [shapes[i] for i in operands])
            total += math.prod(sizes[label] for label in output)
        return [(self.n_rows or shapes[0][0], total // (self.n_rows or 1))]


@dataclass(frozen=True)
class FactorizedProduct(Op):
    """A weight of ``n_rows`` rows, made of blocks, times each sample's features."""

    n_rows: int
    weight: tuple[FactorBlock, ...]
    features: OuterProducts

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [(shapes[0][0], self.n_rows)]
