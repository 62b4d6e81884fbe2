"""The Triton back end of the chain kernel, for float32 segments from a closed end, without maps."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from triton import JITFunction

from tnlib.compiler.layouts import ChainLayout
from tnlib.kernels.chain import gpu_kernels
from tnlib.kernels.magnitudes import Magnitudes, Report, judge, measure, normalized
from tnlib.kernels.modes import cacheable

BLOCK = 16  # The smallest that tl.dot takes: a chain is sequential, so more programs are better.


@lru_cache(maxsize=64)
def _tables(layout: ChainLayout, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """Return the sites, the segments, and how many numbers a sample saves for the backward pass."""
    starts, row, n_ends = list(accumulate(layout.sizes, initial=0)), 0, 0
    sites, segments = list[tuple[int, ...]](), []
    for segment in layout.segments:
        segments.append((len(sites), len(sites) + len(segment.sites), segment.mirrored, n_ends))
        n_ends += segment.width
        for weight, offset, column, n_in, phys, n_out, *_ in segment.sites:
            sites.append((starts[weight] + offset, column, n_in, phys, n_out, row))
            row += n_in + 1
    first, second = [cacheable(np.array(rows, np.int64), device) for rows in (sites, segments)]
    return first, second, row


def _launch(
    kernel: JITFunction, layout: ChainLayout, given: Sequence[Tensor], *rest: Tensor, **options: int
) -> None:
    """Run a program on the features and weights that are ``given``, and on its other tensors."""
    x, *weights = [tensor.detach() for tensor in given]
    flat = weights[0] if len(weights) == 1 else torch.cat([it.view(-1) for it in weights])
    grid = (-(-len(x) // BLOCK), len(layout.segments))
    options.update(batch=len(x), n_columns=layout.n_columns, n_ends=layout.n_ends, BLOCK=BLOCK)
    bond = layout.padded_bond
    options.update(num_warps=8 if bond > 32 else 4, num_stages=1)  # Or the registers spill.
    with torch.cuda.device_of(x):
        kernel[grid](flat, x, *rest, *_tables(layout, x.device)[:2], **options, BOND=bond)


def forward(
    reports: list[Report], layout: ChainLayout, x: Tensor, weights: Sequence[Tensor], keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ends, their exponents, and the states for ``backward`` if ``keep`` is set."""
    batch, n_segments = len(x), len(layout.segments)
    ends, exponents = x.new_empty(batch, layout.n_ends), x.new_empty(batch, n_segments)
    saved = x.new_empty(_tables(layout, x.device)[2] * batch * keep)
    outputs = (ends, exponents, saved, found := x.new_empty(3, batch, n_segments))
    _launch(gpu_kernels.forward, layout, [x, *weights], *outputs, n_segments=n_segments, KEEP=keep)
    results = Magnitudes(found[0].amin(), found[1].amin(), found[2].amax())
    reports.append(judge(x.dtype, results, normalized(results), measure([x]), measure(weights)))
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
    grad_x = x.new_zeros(x.shape if needs_x else 0)
    flat = x.new_zeros(sum(layout.sizes) * needs_weights)
    tensors = (grad_ends.contiguous(), saved, flat, grad_x)
    _launch(
        gpu_kernels.backward,
        layout,
        [x, *weights],
        *tensors,
        FOR_WEIGHTS=needs_weights,
        FOR_X=needs_x,
    )
    if not needs_weights:
        return [grad_x, *[x.new_empty(0) for _ in weights]]
    pieces = flat.split_with_sizes(layout.sizes)
    return [grad_x, *[piece.view(w.shape) for piece, w in zip(pieces, weights, strict=True)]]
