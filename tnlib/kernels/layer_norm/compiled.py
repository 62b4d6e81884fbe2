"""The layer norm in Numba. It sums in double precision, like the portable form."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlib.compiler import ops
from tnlib.kernels.bridge import Tensors
from tnlib.kernels.cache import cached_jit
from tnlib.kernels.layer_norm import EPS, portable, tables
from tnlib.kernels.matrices import Array, inlined

_Tables = tuple[Array, Array, float]


@inlined
def _moment(powers: Array, sums: Array, derived: int) -> float:
    """Return the sum over the blocks from the factors' ``sums``, or its derivative by one of them."""
    total = 0.0
    for block in range(len(powers)):
        term = 1.0
        for factor in range(len(sums)):
            power = powers[block, factor]
            if factor == derived:
                term, power = term * power, power - 1
            for _ in range(power):
                term *= sums[factor]
        total += term
    return total


@cached_jit(_nrt=False, fastmath={"reassoc", "contract"})
def _forward(given: _Tables, outputs: Array, x: Array, result: Array, stats: Array) -> None:
    """Fill ``result``, and ``stats`` with each sample's sums, sums of squares, mean and scale."""
    powers, bounds, size = given
    none = np.int64(-1)
    for sample in range(len(x)):
        own = stats[sample]
        for factor in range(len(bounds) - 1):
            values, total, squares = x[sample, bounds[factor] : bounds[factor + 1]], 0.0, 0.0
            for i in range(len(values)):
                value = np.float64(values[i])
                total, squares = total + value, squares + value * value
            own[0, factor], own[1, factor] = total, squares
        mean = _moment(powers, own[0], none) / size
        variance = _moment(powers, own[1], none) / size - mean * mean
        scale = 1 / math.sqrt((0.0 if variance < 0 else variance) + EPS)
        own[2, 0], own[3, 0] = mean, scale
        for j in range(result.shape[1]):
            result[sample, j] = (outputs[sample, j] - mean * outputs[-1, j]) * scale


@cached_jit(_nrt=False, fastmath={"reassoc", "contract"})
def _backward(
    given: _Tables,
    outputs: Array,
    x: Array,
    stats: Array,
    grad: Array,
    grad_outputs: Array,
    grad_x: Array,
) -> None:
    """Add to ``grad_outputs``, and fill ``grad_x`` unless it is empty."""
    powers, bounds, size = given
    for sample in range(len(x)):
        own = stats[sample]
        mean, scale, by_mean, by_variance = own[2, 0], own[3, 0], 0.0, 0.0
        for j in range(grad.shape[1]):
            scaled = grad[sample, j] * scale
            grad_outputs[sample, j] += scaled
            grad_outputs[-1, j] -= scaled * mean
            by_mean -= scaled * outputs[-1, j]
            by_variance -= scaled * (outputs[sample, j] - mean * outputs[-1, j]) * scale * scale / 2
        by_mean -= 2 * mean * by_variance
        for factor in range(len(bounds) - 1 if len(grad_x) else 0):
            shift = by_mean * _moment(powers, own[0], factor) / size
            slope = 2 * by_variance * _moment(powers, own[1], factor) / size
            for i in range(bounds[factor], bounds[factor + 1]):
                grad_x[sample, i] = shift + slope * x[sample, i]


class LayerNormCall(NamedTuple):
    """One call for the bridge."""

    op: ops.LayerNorm

    def forward(self, tensors: Tensors, keep: bool) -> tuple[Tensors, Tensors]:
        raw, x = [tensor.contiguous().numpy(force=True) for tensor in tensors]
        result, stats = (
            np.empty((len(x), raw.shape[1]), raw.dtype),
            np.empty((len(x), 4, len(self.op.sizes))),
        )
        _forward(tables(self.op), raw, x, result, stats)
        return [torch.from_numpy(result)], [torch.from_numpy(stats)]

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, needs: tuple[bool, ...]
    ) -> Tensors:
        raw, x, stats, grad = [
            it.contiguous().numpy(force=True) for it in (*tensors, *saved, *grads)
        ]
        found = np.zeros(raw.shape, raw.dtype), np.empty((len(x) * needs[1], x.shape[1]), x.dtype)
        _backward(tables(self.op), raw, x, stats, grad, *found)
        return [*map(torch.from_numpy, found)]

    def portable(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (portable(self.op, *tensors),)
