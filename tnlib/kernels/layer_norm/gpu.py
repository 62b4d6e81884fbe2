"""The layer norm in Triton, with a program for each sample. It sums in double precision."""

# mypy: disable-error-code="no-untyped-def"

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tnlib.compiler import ops
from tnlib.kernels.bridge import Tensors
from tnlib.kernels.layer_norm import EPS, portable, tables
from tnlib.kernels.modes import cacheable
from tnlib.kernels.trial import LAUNCH

_STEP, _EPS = tl.constexpr(256), tl.constexpr(EPS)


@triton.jit
def _moment(powers, n_blocks, stats, derived, N_FACTORS: tl.constexpr):
    """Return the sum over the blocks from the factors' sums, or its derivative by one of them."""
    total = tl.zeros([], tl.float64)
    for block in range(n_blocks):
        term = tl.full([], 1, tl.float64)
        for factor in range(N_FACTORS):
            power, value = tl.load(powers + block * N_FACTORS + factor), tl.load(stats + factor)
            term *= tl.where(factor == derived, power, 1).to(tl.float64)
            for _ in range(power - tl.where(factor == derived, 1, 0)):
                term *= value
        total += term
    return total


@triton.jit(do_not_specialize=["n_blocks", "width", "n_outputs"])
def forward(
    outputs, x, result, stats, powers, bounds, size, n_blocks, width, n_outputs,
    N_FACTORS: tl.constexpr,
):  # fmt: skip
    """A row of ``stats`` gets the factors' sums, their sums of squares, the mean and the scale."""
    sample, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, _STEP)
    own = stats + sample * (2 * N_FACTORS + 2)
    for factor in range(N_FACTORS):
        stop = tl.load(bounds + factor + 1)
        sums, squares = tl.zeros([_STEP], tl.float64), tl.zeros([_STEP], tl.float64)
        for start in range(tl.load(bounds + factor), stop, _STEP):
            at = start + lanes
            values = tl.load(x + sample * width + at, mask=at < stop, other=0.0).to(tl.float64)
            sums, squares = sums + values, squares + values * values
        tl.store(own + factor, tl.sum(sums))
        tl.store(own + N_FACTORS + factor, tl.sum(squares))
    tl.debug_barrier()  # One thread stored what all now read.
    mean = _moment(powers, n_blocks, own, -1, N_FACTORS) / tl.load(size)
    variance = (
        _moment(powers, n_blocks, own + N_FACTORS, -1, N_FACTORS) / tl.load(size) - mean * mean
    )
    scale = 1 / tl.sqrt(tl.where(variance < 0, 0, variance) + _EPS)
    tl.store(own + 2 * N_FACTORS, mean)
    tl.store(own + 2 * N_FACTORS + 1, scale)
    of_ones = outputs + tl.num_programs(0).to(tl.int64) * n_outputs
    for first in range(0, n_outputs, _STEP):
        live, row = first + lanes < n_outputs, sample * n_outputs + first + lanes
        centred = tl.load(outputs + row, mask=live) - mean * tl.load(
            of_ones + first + lanes, mask=live
        )
        tl.store(result + row, centred * scale, mask=live)


@triton.jit(do_not_specialize=["n_blocks", "width", "n_outputs"])
def backward(
    outputs, x, stats, grad, grad_outputs, shares, grad_x, powers, bounds, size, n_blocks, width,
    n_outputs, N_FACTORS: tl.constexpr, FOR_X: tl.constexpr,
):  # fmt: skip
    """``shares`` gets each sample's share of the gradient of the last row of ``outputs``."""
    sample, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, _STEP)
    own = stats + sample * (2 * N_FACTORS + 2)
    mean, scale = tl.load(own + 2 * N_FACTORS), tl.load(own + 2 * N_FACTORS + 1)
    of_ones = outputs + tl.num_programs(0).to(tl.int64) * n_outputs
    for_mean, for_variance = tl.zeros([_STEP], tl.float64), tl.zeros([_STEP], tl.float64)
    for first in range(0, n_outputs, _STEP):
        live, row = first + lanes < n_outputs, sample * n_outputs + first + lanes
        scaled = tl.load(grad + row, mask=live, other=0.0) * scale
        tl.store(grad_outputs + row, scaled, mask=live)
        tl.store(shares + row, -scaled * mean, mask=live)
        ones = tl.load(of_ones + first + lanes, mask=live, other=0.0)
        for_mean -= scaled * ones
        for_variance -= scaled * (tl.load(outputs + row, mask=live, other=0.0) - mean * ones)
    if FOR_X:
        by_variance = tl.sum(for_variance) * scale * scale / 2 / tl.load(size)
        by_mean = tl.sum(for_mean) / tl.load(size) - 2 * mean * by_variance
        for factor in range(N_FACTORS):
            shift = by_mean * _moment(powers, n_blocks, own, factor, N_FACTORS)
            slope = 2 * by_variance * _moment(powers, n_blocks, own + N_FACTORS, factor, N_FACTORS)
            stop = tl.load(bounds + factor + 1)
            for start in range(tl.load(bounds + factor), stop, _STEP):
                inside, at = start + lanes < stop, sample * width + start + lanes
                tl.store(grad_x + at, shift + slope * tl.load(x + at, mask=inside), mask=inside)


@lru_cache(maxsize=256)
def _tables(op: ops.LayerNorm, device: torch.device) -> tuple[Tensor | int, ...]:
    """The number of features is a tensor, since it may fit neither float32 nor int64."""
    powers, bounds, size = tables(op)
    arrays = powers.astype(np.int32), bounds.astype(np.int32), np.array([size])
    return *[cacheable(it, device) for it in arrays], len(powers), sum(op.sizes)


class LayerNormCall(NamedTuple):
    """One call for the bridge."""

    op: ops.LayerNorm

    def forward(self, tensors: Tensors, keep: bool) -> tuple[Tensors, Tensors]:
        (raw, x), n_factors = [it.contiguous() for it in tensors], len(self.op.sizes)
        batch, n_outputs = x.shape[0], raw.shape[1]
        result = x.new_empty(batch, n_outputs)
        stats = x.new_empty(batch, 2 * n_factors + 2, dtype=torch.float64)
        with torch.cuda.device_of(x):
            own = _tables(self.op, x.device)
            forward[(batch,)](raw, x, result, stats, *own, n_outputs, n_factors, **LAUNCH)
        return [result], [stats]

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, needs: tuple[bool, ...]
    ) -> Tensors:
        raw, x, stats, grad = [it.contiguous() for it in (*tensors, *saved, *grads)]
        grad_raw, shares, grad_x = [torch.empty_like(it) for it in (raw, grad, x)]
        with torch.cuda.device_of(x):
            sizes = *_tables(self.op, x.device), raw.shape[1], len(self.op.sizes)
            backward[(len(x),)](
                raw, x, stats, grad, grad_raw, shares, grad_x, *sizes, needs[1], **LAUNCH
            )
        torch.sum(shares, 0, out=grad_raw[-1])
        return [grad_raw, grad_x]

    def portable(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (portable(self.op, *tensors),)
