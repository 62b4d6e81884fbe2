"""The chain kernel: products of many cores, each contracted with one feature vector."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.kernels.chain import portable
from tnlib.kernels.chain.autograd import FusedSweep, spare_of
from tnlib.kernels.chain.backends import backend_for
from tnlib.kernels.fusing import needs_gradient
from tnlib.kernels.magnitudes import Report, judge, measure
from tnlib.kernels.modes import is_plain, transforming
from tnlib.planning.layout import ChainLayout


def check_weights(layout: ChainLayout, x: Tensor, weights: Sequence[Tensor]) -> None:
    """Compiled code trusts the layout, and ``functional_call`` can pass anything."""
    for weight, size in zip(weights, layout.sizes, strict=True):
        if weight.numel() != size:
            raise ShapeError(f"expected a weight of {size} elements, got {tuple(weight.shape)}")
        if weight.device != x.device:
            raise RuntimeError(f"the model is on {weight.device} but its input is on {x.device}")


def sweep(
    reports: list[Report], layout: ChainLayout, n_batches: int, x: Tensor, *weights: Tensor
) -> list[Tensor]:
    """Multiply out every arm of a layout.

    Args:
        reports: Gets what the kernel finds about the range of its values.
        layout: The arms, and where their cores and features lie.
        n_batches: Number of leading batch axes of ``x``.
        x: Features; ``layout.n_columns`` of them for each sample.
        weights: The tensors that hold the cores.

    Returns:
        For each arm, a mantissa ``(*batch, rows * width)`` and a base-2 exponent ``(*batch,)``,
        then the layout's spares.
    """
    check_weights(layout, x, weights)
    batch, dtype = x.shape[:n_batches], x.dtype
    for weight in weights:
        dtype = torch.promote_types(dtype, weight.dtype)
    x = x.reshape(math.prod(batch), layout.n_columns).to(dtype).contiguous()
    ends, exponents, *spares = _products(
        reports, layout, x, [w.to(dtype).contiguous() for w in weights]
    )

    results = []
    all_ends = ends.split_with_sizes([arm.rows * arm.width for arm in layout.arms], 1)
    all_exponents = exponents.split_with_sizes([arm.rows for arm in layout.arms], 1)
    for arm, end, exponent in zip(layout.arms, all_ends, all_exponents, strict=True):
        if arm.rows > 1:
            end, exponent = _share_exponent(
                reports, end.unflatten(1, (arm.rows, arm.width)), exponent
            )
        results += [end if n_batches == 1 else end.unflatten(0, batch), exponent.reshape(batch)]
    return results + spares


def _products(
    reports: list[Report], layout: ChainLayout, x: Tensor, weights: list[Tensor]
) -> Sequence[Tensor]:
    is_traced = transforming() or torch.compiler.is_compiling()
    backend = portable if is_traced else backend_for(layout, x)
    if backend is portable or not (x.shape[0] and all(map(is_plain, [x, *weights]))):
        results = portable.products(reports, layout, x, weights)
    elif needs_gradient([x, *weights]):
        return FusedSweep.apply(reports, layout, x, *weights)
    else:
        results = backend.forward(reports, layout, x, weights, False)[:2]
    return [*results, *[spare_of(weights, spare) for spare in layout.spares]]


def _share_exponent(
    reports: list[Report], rows: Tensor, exponents: Tensor
) -> tuple[Tensor, Tensor]:
    """Give all the rows of each sample's matrix the exponent of its largest."""
    alive = rows.detach().abs().amax(2) != 0
    largest = torch.where(alive, exponents, exponents.amin(1, keepdim=True)).amax(1, keepdim=True)
    # A factor that would underflow stays just above zero, where the report notices it.
    least = math.log2(torch.finfo(rows.dtype).tiny)
    factors = (exponents - largest).clamp(least, 120).exp2().unsqueeze(2)
    shared = (rows * factors).to(rows.dtype)
    scales = measure([factors.masked_fill(~alive.unsqueeze(2), 1) / 2])
    reports.append(judge(rows.dtype, measure([shared]), measure([rows]), scales))
    return shared.flatten(1), largest
