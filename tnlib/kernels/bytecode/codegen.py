"""Translates the steps of a region into bytecode.

Steps that only move elements cost nothing: their own kernels are run here, once, on addresses.
"""

import math
from collections.abc import Sequence
from functools import reduce, singledispatchmethod

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tnlib.compiler import ops
from tnlib.compiler.ir import Op, batch_axes, last_uses, with_batch
from tnlib.compiler.partition import Region
from tnlib.kernels import KERNELS
from tnlib.kernels.bytecode.emitter import Emitter, flattened, product_of
from tnlib.kernels.bytecode.instructions import (
    FIXED,
    LANES,
    LOG,
    MEASURE,
    POWERS,
    SPLIT,
    STORE,
    Buffer,
    Bytecode,
)


def generate(region: Region, watched: frozenset[int], is_single: bool) -> Bytecode:
    """Return the forward pass. A single sample goes into fixed cells, and wastes no lanes."""
    shapes = list(region.inputs.values())
    spaces = [LANES if batch_axes(shape) and not is_single else FIXED for shape in shapes]
    writer = _Writer([(with_batch(it, 1), space) for it, space in zip(shapes, spaces, strict=True)])
    values, n_given = dict(zip(region.inputs, writer.inputs, strict=True)), writer.sizes[FIXED]
    for step, frees in zip(region.steps, last_uses(region.steps, region.output), strict=True):
        writer.is_watched = step.writes[0] in watched
        results = writer.write(step.op, *[values[value] for value in step.reads])
        values.update(
            zip(step.writes, [results] if isinstance(results, Buffer) else results, strict=True)
        )
        if writer.is_watched:
            writer.run(MEASURE, writer.consecutive(values[step.writes[0]]))
        for value in frees:
            del values[value]
    output = writer.consecutive(values[region.output])
    writer.run(STORE, output, argument=len(shapes))
    instructions = [*writer.loading.loads(), *writer.instructions]
    # Consecutive cells are known by their start and shape, so their addresses need not be kept.
    *inputs, output = [
        buffer._replace(at=np.broadcast_to(buffer.start, buffer.at.shape))
        for buffer in (*writer.inputs, output)
    ]
    return Bytecode(instructions, writer.adjoints, writer.sizes, n_given, inputs, output)


class _Writer(Emitter):
    """Has a method for each operation that computes and fuses."""

    is_watched = False

    @singledispatchmethod
    def write(self, op: Op, *operands: Buffer) -> Buffer | list[Buffer]:
        moved = KERNELS[type(op)](op, *[torch.from_numpy(it.at) for it in operands])
        sources = reduce(int.__or__, [it.sources for it in operands])
        results = [moved] if isinstance(moved, torch.Tensor) else moved
        return [Buffer(at.numpy(), operands[0].space, sources) for at in results]

    @write.register
    def _einsum(self, op: ops.Einsum, *operands: Buffer) -> Buffer:
        inputs, output = op.inputs, op.output
        if len(operands) == 2:
            return self.contract((operands[0], inputs[0]), (operands[1], inputs[1]), output)
        summed = [label for label in dict.fromkeys(inputs[0]) if label not in output]
        diagonal = np.einsum(operands[0].at, inputs[0], [*summed, *output])
        ones = Buffer(np.broadcast_to(self.constant(1).at, diagonal.shape[: len(summed)]), FIXED)
        terms = (ones, summed), (operands[0]._replace(at=diagonal), [*summed, *output])
        return self.contract(*terms, output)

    @write.register
    def _arithmetic(self, op: ops.Arithmetic, a: Buffer, b: Buffer) -> Buffer:
        if op.operator == "*":
            labels = range(a.at.ndim)
            return self.contract((a, labels), (b, labels), labels)
        shape = np.broadcast_shapes(a.at.shape, b.at.shape)
        return self.weighted_sum(shape, (1, a), (1 if op.operator == "+" else -1, b))

    @write.register
    def _with_number(self, op: ops.WithNumber, buffer: Buffer) -> Buffer | list[Buffer]:
        number = op.number.real
        if op.operator in "*/":
            return self.scaled(self.constant(number if op.operator == "*" else 1 / number), buffer)
        pair = (buffer, self.constant(number))
        return self._arithmetic(
            ops.Arithmetic(op.operator), *(pair[::-1] if op.reflected else pair)
        )

    @write.register
    def _ones(self, op: ops.Ones, like: Buffer) -> Buffer:
        return Buffer(self.constant(1, like.space).at.reshape(1, 1), like.space)

    def _two_results(self, code: int, buffer: Buffer, shape: Sequence[int]) -> list[Buffer]:
        results = [self.allocate(shape, buffer.space) for _ in range(2)]
        self.run(code, self.consecutive(buffer), *results)
        return results

    @write.register
    def _split_exponent(self, op: ops.SplitExponent, buffer: Buffer) -> list[Buffer]:
        """The other axes are the batch and, for several values at once, a first that stacks them."""
        kept = [axis for axis in range(buffer.at.ndim) if axis not in op.axes]
        shape = [buffer.at.shape[axis] for axis in kept]
        members = buffer.at.reshape(math.prod(shape), -1)
        pairs = [self._two_results(SPLIT, buffer._replace(at=at), ()) for at in members]
        exponents, scales = [
            Buffer(np.reshape([it.start for it in own], shape), buffer.space)
            for own in zip(*pairs, strict=True)
        ]
        labels = range(buffer.at.ndim)
        return [self.contract((scales, kept), (buffer, labels), labels), exponents]

    @write.register
    def _apply_exponents(
        self, op: ops.ApplyExponents, mantissa: Buffer, *exponents: Buffer
    ) -> Buffer:
        total = self.weighted_sum([1], *[(1, exponent) for exponent in exponents])
        first, second = self._two_results(POWERS, total, ())
        if self.is_watched:
            self.run(MEASURE, first)
        return self.scaled(second, self.scaled(first, mantissa))

    @write.register
    def _log_abs(self, op: ops.LogAbs, mantissa: Buffer, *exponents: Buffer) -> Buffer:
        log, derivative = self._two_results(LOG, mantissa, mantissa.at.shape)
        log = log._replace(sources=mantissa.sources)
        self.adjoints.append(
            product_of(*[(flattened(c), (0,)) for c in (derivative, mantissa, log)])
        )
        shifts = [(math.log(2), Buffer(e.at.reshape(()), e.space)) for e in exponents]
        return self.weighted_sum(log.at.shape, (1, log), *shifts)

    @write.register
    def _regroup(self, op: ops.Regroup, u: Buffer, x: Buffer, weights: Buffer) -> Buffer:
        rank, window, column, piece = range(4)
        cut, margin = op.pieces, op.pieces.width - op.pieces.stride
        padded = self.consecutive(
            weights._replace(at=np.pad(weights.at, [(0, 0), (margin, margin)]))
        )
        windows = sliding_window_view(padded.at, cut.width, 1)[:, :: cut.stride]
        dots = self.zeros((cut.n_windows, len(windows)), x, weights)
        self.add_product(
            (padded._replace(at=windows), (rank, window, column)),
            (flattened(x), (column,)),
            (dots, (window, rank)),
        )
        stretches = self.zeros((cut.copies * cut.n_stretches, len(windows)), u, dots)
        self.add_product(
            (dots._replace(at=dots.at[cut.windows.array]), (piece, rank)),
            (u._replace(at=u.at[0, cut.rows.array]), (piece,)),
            (stretches._replace(at=stretches.at[cut.targets.array]), (piece, rank)),
        )
        return stretches._replace(at=stretches.at.reshape(-1, *op.ranks, 1))
