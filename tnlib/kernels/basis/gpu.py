"""Piecewise polynomials in Triton. The other families take only a few calls of torch."""

# mypy: disable-error-code="no-untyped-def"

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tnlib.kernels.basis import Basis
from tnlib.kernels.bridge import Tensors
from tnlib.kernels.modes import cacheable
from tnlib.kernels.trial import LAUNCH

_TILE = 1024


@triton.jit(do_not_specialize=["n_numbers"])
def piecewise(
    x, table, features, grad_x, n_numbers, n_cells, scale, shift, origin,
    N_ROWS: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    """Fill the features, or from their gradient that of ``x``."""
    numbers = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lanes, live = tl.arange(0, LANES)[None, :], numbers < n_numbers
    u = (tl.load(x + numbers, mask=live, other=0.0) - origin) * scale + shift
    inside = tl.minimum(tl.maximum(tl.where(u == u, u, 0.0), 0.0), n_cells - 1.0)
    cell = inside.to(tl.int32)
    fraction = tl.where(u == u, inside - cell, u)
    value, slope = tl.zeros([BLOCK, LANES], tl.float32), tl.zeros([BLOCK, LANES], tl.float32)
    for passed in tl.static_range(N_ROWS):
        row = table + (cell * N_ROWS + (N_ROWS - 1 - passed)) * COUNT
        slope = slope * fraction + value
        value = value * fraction + tl.load(row + lanes, mask=lanes < COUNT, other=0.0)
    at, is_own = features + numbers * COUNT + lanes, live & (lanes < COUNT)
    if BACKWARD:
        total = tl.sum(slope * tl.load(at, mask=is_own, other=0.0), 1)[:, None]
        tl.store(grad_x + numbers, total * scale, mask=live)
    else:
        tl.store(at, value, mask=is_own)


@lru_cache(maxsize=64)
def _table(numbers: bytes, device: torch.device) -> Tensor:
    return cacheable(np.frombuffer(numbers).astype(np.float32), device)


class BasisCall(NamedTuple):
    """One call for the bridge."""

    basis: Basis
    in_torch: Callable[[Tensor], Tensor]

    def _launch(self, x: Tensor, features: Tensor, grad_x: Tensor, is_backward: bool) -> None:
        _, table, *line = self.basis
        n_cells, n_rows, count = table.shape
        lanes = triton.next_power_of_2(count)
        tensors = x.contiguous(), _table(table.tobytes(), x.device), features.contiguous(), grad_x
        sizes = x.numel(), n_cells, *map(float, line), n_rows, count, _TILE // lanes, lanes
        with torch.cuda.device_of(x):
            piecewise[(-(-x.numel() * lanes // _TILE),)](*tensors, *sizes, is_backward, **LAUNCH)

    def forward(self, tensors: Tensors, keep: bool) -> tuple[Tensors, Tensors]:
        x = tensors[0]
        features = x.new_empty(len(x), x.shape[1] * self.basis.table.shape[2])
        self._launch(x, features, features, False)
        return [features], []

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, needs: tuple[bool, ...]
    ) -> Tensors:
        grad_x = tensors[0].new_empty(tensors[0].shape)
        self._launch(tensors[0], grads[0], grad_x, True)
        return [grad_x]

    def portable(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (self.in_torch(*tensors),)
