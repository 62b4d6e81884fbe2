"""Translates the steps of a plan into a tape.

Steps that only move elements cost nothing: their own kernels are run here, once, on addresses.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tnlib.kernels import dense
from tnlib.kernels.tape.algebra import Algebra, flattened, product_of
from tnlib.kernels.tape.instructions import (
    FIXED,
    LANES,
    LOG,
    MEASURE,
    POWERS,
    SPLIT,
    STORE,
    Cells,
    Tape,
)
from tnlib.planning.program import Labels, Step, with_batch
from tnlib.planning.shapes import COPIES, VIEWS
from tnlib.planning.tables import Regrouping
from tnlib.planning.tails import Tail, batch_axes


def write_tape(tail: Tail, is_single: bool) -> Tape:
    """Return the forward pass of a tail. A single sample goes into fixed cells, and wastes no lanes."""
    shapes = [tail.program.shapes[value] for value in tail.inputs]
    spaces = [LANES if batch_axes(shape) and not is_single else FIXED for shape in shapes]
    writer = _Writer([(with_batch(it, 1), space) for it, space in zip(shapes, spaces, strict=True)])
    values, n_given = dict(zip(tail.inputs, writer.inputs, strict=True)), writer.sizes[FIXED]
    last_reader = {value: step for step in tail.steps for value in step.reads}
    for step in tail.steps:
        results = writer.write(
            step, [values[v] for v in step.reads], step.writes[0] in tail.watched
        )
        values.update(zip(step.writes, results, strict=True))
        for value in {value for value in step.reads if last_reader[value] is step}:
            del values[value]
    output = writer.consecutive(values[tail.program.output])
    writer.run(STORE, output, argument=len(shapes))
    instructions = [*writer.loading.loads(), *writer.instructions]
    # Consecutive cells are known by their start and shape, so their addresses need not be kept.
    *inputs, output = [
        cells._replace(at=np.broadcast_to(cells.start, cells.at.shape))
        for cells in (*writer.inputs, output)
    ]
    return Tape(instructions, writer.slopes, writer.sizes, n_given, inputs, output)


class _Writer(Algebra):
    """Has a method for each kernel that computes, with that kernel's arguments."""

    def write(self, step: Step, reads: list[Cells], is_watched: bool) -> Sequence[Cells]:
        if step.kernel not in VIEWS | COPIES:
            self.is_watched = is_watched
            results = getattr(self, step.kernel)(*step.settings, *reads)
            results = [results] if isinstance(results, Cells) else results
            if is_watched:
                self.run(MEASURE, self.consecutive(results[0]))
            return results
        moved = getattr(dense, step.kernel)(
            *step.settings, *[torch.from_numpy(c.at) for c in reads]
        )
        sources = reduce(int.__or__, [cells.sources for cells in reads])
        results = [moved] if isinstance(moved, torch.Tensor) else moved
        return [Cells(at.numpy(), reads[0].space, sources) for at in results]

    def einsum(self, inputs: tuple[Labels, ...], output: Labels, *operands: Cells) -> Cells:
        if len(operands) == 2:
            return self.contract((operands[0], inputs[0]), (operands[1], inputs[1]), output)
        summed = [label for label in dict.fromkeys(inputs[0]) if label not in output]
        diagonal = np.einsum(operands[0].at, inputs[0], [*summed, *output])
        ones = Cells(np.broadcast_to(self.constant(1).at, diagonal.shape[: len(summed)]), FIXED)
        terms = (ones, summed), (operands[0]._replace(at=diagonal), [*summed, *output])
        return self.contract(*terms, output)

    def arithmetic(self, symbol: str, a: Cells, b: Cells) -> Cells:
        if symbol == "*":
            labels = range(a.at.ndim)
            return self.contract((a, labels), (b, labels), labels)
        shape = np.broadcast_shapes(a.at.shape, b.at.shape)
        return self.weighted_sum(shape, (1, a), (1 if symbol == "+" else -1, b))

    def with_number(self, symbol: str, number: float, reflected: bool, cells: Cells) -> Cells:
        if symbol in "*/":
            return self.scaled(self.constant(number if symbol == "*" else 1 / number), cells)
        pair = (cells, self.constant(number))
        return self.arithmetic(symbol, *(pair[::-1] if reflected else pair))

    def ones(self, like: Cells) -> Cells:
        return Cells(self.constant(1, like.space).at.reshape(1, 1), like.space)

    def _two_results(self, code: int, cells: Cells, shape: Sequence[int]) -> list[Cells]:
        results = [self.allocate(shape, cells.space) for _ in range(2)]
        self.run(code, self.consecutive(cells), *results)
        return results

    def normalize(self, axes: Labels, cells: Cells) -> list[Cells]:
        """The other axes are the batch and, for several values at once, a first that stacks them."""
        kept = [axis for axis in range(cells.at.ndim) if axis not in axes]
        shape = [cells.at.shape[axis] for axis in kept]
        members = cells.at.reshape(math.prod(shape), -1)
        pairs = [self._two_results(SPLIT, cells._replace(at=at), ()) for at in members]
        exponents, scales = [
            Cells(np.reshape([it.start for it in own], shape), cells.space)
            for own in zip(*pairs, strict=True)
        ]
        labels = range(cells.at.ndim)
        return [self.contract((scales, kept), (cells, labels), labels), exponents]

    def rescale(self, _: Any, mantissa: Cells, *exponents: Cells) -> Cells:
        total = self.weighted_sum([1], *[(1, exponent) for exponent in exponents])
        first, second = self._two_results(POWERS, total, ())
        if self.is_watched:
            self.run(MEASURE, first)
        return self.scaled(second, self.scaled(first, mantissa))

    def log_abs(self, _: Any, mantissa: Cells, *exponents: Cells) -> Cells:
        log, slope = self._two_results(LOG, mantissa, mantissa.at.shape)
        log = log._replace(sources=mantissa.sources)
        self.slopes.append(product_of(*[(flattened(c), (0,)) for c in (slope, mantissa, log)]))
        shifts = [(math.log(2), Cells(e.at.reshape(()), e.space)) for e in exponents]
        return self.weighted_sum(log.at.shape, (1, log), *shifts)

    def regroup(self, plan: Regrouping, ranks: Labels, u: Cells, x: Cells, weights: Cells) -> Cells:
        rank, window, column, piece = range(4)
        margin = plan.width - plan.stride
        padded = self.consecutive(
            weights._replace(at=np.pad(weights.at, [(0, 0), (margin, margin)]))
        )
        windows = sliding_window_view(padded.at, plan.width, 1)[:, :: plan.stride]
        dots = self.zeros((plan.n_windows, len(windows)), x, weights)
        self.add_product(
            (padded._replace(at=windows), (rank, window, column)),
            (flattened(x), (column,)),
            (dots, (window, rank)),
        )
        segments = self.zeros((plan.copies * plan.n_segments, len(windows)), u, dots)
        self.add_product(
            (dots._replace(at=dots.at[plan.windows.array]), (piece, rank)),
            (u._replace(at=u.at[0, plan.rows.array]), (piece,)),
            (segments._replace(at=segments.at[plan.targets.array]), (piece, rank)),
        )
        return segments._replace(at=segments.at.reshape(-1, *ranks, 1))
