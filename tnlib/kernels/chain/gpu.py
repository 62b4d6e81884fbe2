"""The Triton back end of the chain kernel, for float32 segments from a closed end, without maps."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlib.compiler import cost
from tnlib.compiler.layouts import ChainLayout
from tnlib.compiler.ops import ChainProduct
from tnlib.kernels.chain import gpu_kernels
from tnlib.kernels.magnitudes import Magnitudes, Report, judge, normalized, remarkable
from tnlib.kernels.modes import cacheable, can_wait
from tnlib.kernels.trial import LAUNCH

_DOT_BLOCK = 16  # The fewest samples that tl.dot takes.


class _Tables(NamedTuple):
    """What ``gpu_kernels`` reads. ``cores`` are the passthroughs, written as sites."""

    sites: Tensor
    segments: Tensor
    cores: Tensor
    nothing_found: Tensor


@lru_cache(maxsize=64)
def _tables(layout: ChainLayout, device: torch.device) -> _Tables:
    starts, n_ends = list(accumulate(layout.sizes, initial=0)), 0
    sites, segments = list[tuple[int, ...]](), []
    for own, mirrored in layout.segments:
        segments.append((len(sites), len(sites) + len(own), mirrored, n_ends, own[-1].n_out, 0))
        n_ends += own[-1].n_out
        for weight, offset, column, n_in, phys, n_out, *_ in own:
            shape = (n_out, phys, n_in) if mirrored else (n_in, phys, n_out)
            sites.append((starts[weight] + offset, column, *shape, mirrored))
    cores = [(starts[it.weight] + it.offset, 0, *it.shape, 0) for it in layout.passthroughs[:1]]
    arrays = [np.array(rows, np.int32) for rows in (sites, segments, cores)]
    nothing = np.array([(np.inf, np.inf, 0)] * 5, np.float32)
    return _Tables(*[cacheable(it, device) for it in (*arrays, nothing)])


def _flat(weights: Sequence[Tensor]) -> Tensor:
    return weights[0] if len(weights) == 1 else torch.cat([it.view(-1) for it in weights])


def _carrying(layout: ChainLayout, batch: int) -> tuple[tuple[int, int], dict[str, int]]:
    """Return the grid and the options of a kernel that passes the sites in order."""
    bond, n_segments = layout.padded_bond, len(layout.segments)
    block, warps, stages, phys = cost.carrying_on_gpu(bond, layout.most_phys, batch * n_segments)
    options = {"BLOCK": block, "BOND": bond, "PHYS": phys, "STAGES": stages, "num_warps": warps}
    return (-(-batch // block), n_segments), options | LAUNCH


def _in_blocks(layout: ChainLayout) -> dict[str, int]:
    """Return the options of any other kernel."""
    bond = layout.padded_bond
    return {"BLOCK": _DOT_BLOCK, "BOND": bond, "num_warps": bond // 8, "num_stages": 1, **LAUNCH}


def _carried(
    layout: ChainLayout, x: Tensor, flat: Tensor, keep: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the ends, their exponents, each site's scale and then its state, and the magnitudes."""
    batch, (sites, segments, _, nothing) = len(x), _tables(layout, x.device)
    ends, exponents = x.new_empty(batch, layout.n_ends), x.new_empty(batch, len(layout.segments))
    saved, found = x.new_empty(_n_scales(sites, x) * (1 + layout.widest) * keep), nothing.clone()
    grid, options = _carrying(layout, batch)
    written = ends, exponents, saved[_n_scales(sites, x) :], saved, found
    sizes = batch, layout.n_columns, layout.n_ends, flat.numel(), layout.widest
    gpu_kernels.forward[grid](flat, x, *written, sites, segments, *sizes, KEEP=keep, **options)
    return ends, exponents, saved, found


def _n_scales(sites: Tensor, x: Tensor) -> int:
    """They are rounded up, so that the states after them are aligned."""
    return -(-sites.shape[0] * x.shape[0] // 4) * 4


def _judged(found: Tensor, is_joined: bool) -> list[Report]:
    rows = found.tolist() if can_wait(found) else found
    results, features, weights, products, outputs = [Magnitudes(*row) for row in rows]
    states = normalized(results)
    reports = [judge(found.dtype, results, states, features, weights)]
    if is_joined:
        reports.append(judge(found.dtype, products, states, weights, states))
        reports.append(Report(True, outputs.smallest, outputs.largest))
    return [it for report in reports for it in remarkable(report)]


class _Gradients:
    """Collects the gradients of the weights, in a copy for each part of the batch."""

    def __init__(self, layout: ChainLayout, x: Tensor, flat: Tensor, for_weights: bool) -> None:
        self.layout, self.flat, self.for_weights = layout, flat, for_weights
        n_sites = len(_tables(layout, x.device).sites)
        self.n_parts = cost.parts_on_gpu(n_sites * layout.most_phys, len(x))
        self.parts = x.new_zeros(self.n_parts, flat.numel() * for_weights)

    def add(
        self, sites: Tensor, phys: int, x: Tensor, states: Tensor, grads: Tensor, grad_x: Tensor
    ) -> None:
        """``states`` and ``grads`` have a row for each site and sample. ``grad_x`` may be empty."""
        batch, grid = len(x), (len(sites), phys, self.n_parts)
        tensors = self.flat, x, states, grads, self.parts, grad_x, sites
        sizes = batch, x.numel() // batch, self.flat.numel(), states.stride(0)
        options = {"FOR_WEIGHTS": self.for_weights, "FOR_X": grad_x.numel() > 0}
        gpu_kernels.gradients[grid](*tensors, *sizes, **options, **_in_blocks(self.layout))

    def add_segments(self, x: Tensor, saved: Tensor, grad_ends: Tensor, for_x: bool) -> Tensor:
        """Add all sites, and return the gradient of ``x``."""
        layout, batch = self.layout, len(x)
        sites, segments, *_ = _tables(layout, x.device)
        states = saved[_n_scales(sites, x) :].view(-1, layout.widest)
        grads, grad_x = torch.empty_like(states), x.new_zeros(x.shape if for_x else 0)
        grid, options = _carrying(layout, batch)
        tensors = self.flat, x, grad_ends, saved, grads, sites, segments
        sizes = batch, layout.n_columns, layout.n_ends, layout.widest
        gpu_kernels.backward[grid](*tensors, *sizes, **options)
        self.add(sites, layout.most_phys, x, states, grads, grad_x)
        return grad_x

    def of(self, weights: Sequence[Tensor]) -> list[Tensor]:
        total = self.parts.sum(0) if self.n_parts > 1 else self.parts[0]
        if not self.for_weights:
            return [total] * len(weights)
        pieces = total.split_with_sizes(self.layout.sizes)
        return [piece.view(it.shape) for piece, it in zip(pieces, weights, strict=True)]


def forward(
    reports: list[Report], layout: ChainLayout, x: Tensor, weights: Sequence[Tensor], keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ends, their exponents, and the states for ``backward`` if ``keep`` is set."""
    with torch.cuda.device_of(x):
        ends, exponents, saved, found = _carried(layout, x, _flat(weights), keep)
    reports += _judged(found, False)
    return ends, exponents, saved


def backward(
    layout: ChainLayout,
    x: Tensor,
    weights: Sequence[Tensor],
    saved: Tensor,
    grad_ends: Tensor,
    needs_x: bool,
    needs_weights: bool,
) -> list[Tensor]:
    """Return the gradients of ``x`` and of each weight. Those that are not needed are empty."""
    gradients = _Gradients(layout, x, _flat(weights), needs_weights)
    with torch.cuda.device_of(x):
        grad_x = gradients.add_segments(x, saved, grad_ends.contiguous(), needs_x)
    return [grad_x, *gradients.of(weights)]


def joined(
    reports: list[Report], op: ChainProduct, x: Tensor, weights: Sequence[Tensor], keep: bool
) -> tuple[Tensor, list[Tensor]]:
    """Return the result of a product with an epilogue, and what ``joined_backward`` needs."""
    layout, batch, flat = op.layout, len(x), _flat(weights)
    outputs = x.new_empty(batch, layout.passthroughs[0].shape[1])
    grid = -(-batch // _DOT_BLOCK), min(outputs.shape[1], 1024)
    with torch.cuda.device_of(x):
        ends, exponents, saved, found = _carried(layout, x, flat, keep)
        tensors = flat, ends, exponents, outputs, found, _tables(layout, x.device).cores
        gpu_kernels.join[grid](*tensors, batch, **_in_blocks(layout))
    reports += _judged(found, True)
    return outputs, [saved, ends, exponents]


def joined_backward(
    op: ChainProduct,
    x: Tensor,
    weights: Sequence[Tensor],
    kept: Sequence[Tensor],
    grad: Tensor,
    needs_x: bool,
    needs_weights: bool,
) -> list[Tensor]:
    """Like ``backward``. The output core is a site whose features are the products' gradients."""
    layout, batch, flat, (saved, ends, exponents) = op.layout, len(x), _flat(weights), kept
    cores, (n_left, n_outputs, _) = _tables(layout, x.device).cores, layout.passthroughs[0].shape
    grad_products, grad_ends = x.new_empty(grad.shape), torch.empty_like(ends)
    gradients, grid = _Gradients(layout, x, flat, needs_weights), (-(-batch // _DOT_BLOCK),)
    with torch.cuda.device_of(x):
        tensors = flat, ends, exponents, grad.contiguous(), grad_products, grad_ends, cores
        gpu_kernels.join_backward[grid](*tensors, batch, **_in_blocks(layout))
        grad_x = gradients.add_segments(x, saved, grad_ends, needs_x)
        if needs_weights:
            gradients.add(cores, n_outputs, grad_products, ends, ends[:, n_left:], x.new_empty(0))
    return [grad_x, *gradients.of(weights)]
