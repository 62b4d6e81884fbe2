"""The chain kernel: products of many cores, each contracted with one feature vector.

Beside the portable path, a back end is a module with four functions, for contiguous tensors:

- ``forward(reports, layout, x, weights, keep)`` returns ``ends`` of shape ``(batch, n_ends)``, an
  exponent for each segment, ``(batch, segment)``, and flat states, which are empty unless ``keep``.
  It appends what it finds about their range to ``reports``.
- ``backward(layout, x, weights, states, grad_ends, needs_x, needs_weights)`` returns the
  gradients of ``x`` and of each weight.
- ``joined`` and ``joined_backward`` do the same for a product with an epilogue.
"""

import math
from dataclasses import replace
from functools import partial, reduce
from typing import Literal

import torch
from torch import Tensor

from tnlib.compiler import cost, ops
from tnlib.compiler.layouts import ChainLayout, Passthrough, Segment, Site
from tnlib.errors import ShapeError
from tnlib.kernels import bridge, implements, scaling, trial
from tnlib.kernels.bridge import Tensors
from tnlib.kernels.chain import portable, realified
from tnlib.kernels.magnitudes import Report, are_ordinary, judge, measure
from tnlib.kernels.modes import can_wait

Backend = Literal["numba", "triton", "torch"]
_MODULES = {"numba": f"{__name__}.cpu", "triton": f"{__name__}.gpu"}
_TRIED_SITES = 16  # In each segment.


def backend_for(layout: ChainLayout, tensors: Tensors) -> Backend:
    """Return the fastest back end that can take these operands."""
    if bridge.suits(tensors, or_complex=not layout.has_maps):
        return "numba"
    if not (cost.fits_triton(layout) and trial.suits_triton(tensors)):
        return "torch"
    batch = max(1, tensors[0].numel() // layout.n_columns)
    n_vectors, bond, phys = batch * len(layout.segments), layout.padded_bond, layout.most_phys
    variant, own = cost.carrying_on_gpu(bond, phys, n_vectors), partial(_trial, layout, n_vectors)
    is_proven = trial.is_proven(f"chains of a bond up to {bond}", variant, tensors[0], own)
    return "triton" if is_proven else "torch"


def _trial(like: ChainLayout, n_vectors: int) -> trial.Trial:
    """A short chain that takes the same kernels. Positive numbers lose no digits in its products."""
    bond, phys, count = like.widest, like.most_phys, min(like.longest, _TRIED_SITES)
    size = bond * phys * bond
    sites = [
        Site(0, i * size, i * phys, bond if i % count else 1, phys, bond) for i in range(2 * count)
    ]
    segments = Segment(tuple(sites[:count]), False), Segment(tuple(sites[count:]), True)
    output = Passthrough(0, len(sites) * size, (bond, phys, bond))
    layout = ChainLayout(segments, (output.offset + size,), len(sites) * phys, (output,))
    features = (-(-n_vectors // 2), layout.n_columns), 0.5, 1.5
    call = partial(_WithEpilogue, ops.ChainProduct(layout, 1), "triton", [])
    return trial.Trial(call, [features, (layout.sizes, 0, 2 / (bond * phys))])


@implements(ops.ChainProduct)
def chain_product(
    op: ops.ChainProduct, x: Tensor, *weights: Tensor, reports: list[Report], max_elements: int = 0
) -> Tensors:
    """Multiply out every segment, and append what is found about their range to ``reports``."""
    layout, batch = op.layout, x.shape[: op.n_batches]
    for weight, size in zip(weights, layout.sizes, strict=True):  # functional_call passes anything.
        if weight.numel() != size:
            raise ShapeError(f"expected a weight of {size} elements, got {tuple(weight.shape)}")
        if weight.device != x.device:
            raise RuntimeError(f"the model is on {weight.device} but its input is on {x.device}")
    tensors = [tensor.contiguous() for tensor in (x, *weights)]
    if any([weight.dtype != x.dtype for weight in weights]):  # noqa: C419
        dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
        tensors = [tensor.to(dtype) for tensor in tensors]
    backend = backend_for(layout, tensors)
    if backend == "triton" and layout.has_maps:
        flat = tensors[0].view(-1, layout.n_columns)
        layout, tensors[0] = portable.without_maps(reports, layout, flat, *tensors[1:])
        op = replace(op, layout=layout)
    joins = backend == "numba" or (backend == "triton" and layout.passthroughs)
    if op.epilogue and joins and not tensors[0].is_complex():
        return bridge.run(_WithEpilogue(op, backend, reports), tensors)
    tensors[0] = tensors[0].reshape(math.prod(batch), layout.n_columns)
    if backend == "torch":
        found = portable.products(reports, layout, *tensors, max_elements=max_elements)
    else:
        found = _compiled_products(reports, layout, backend, *tensors)
    ends, exponents, *passed = found
    if op.epilogue:
        return [_joined(reports, layout, ends, exponents, *passed)]
    results = []
    all_ends = ends.split_with_sizes([it.rows * it.width for it in layout.segments], 1)
    for end, exponent in zip(all_ends, exponents.unbind(1), strict=True):
        if backend == "torch":  # Later steps take only whole exponents.
            end, exponent = (end * exponent.frac().exp2()[:, None]).to(end.dtype), exponent.trunc()
        results += [end, exponent]
    return [*[it if len(batch) == 1 else it.view(*batch, *it.shape[1:]) for it in results], *passed]


def _compiled_products(
    reports: list[Report], layout: ChainLayout, backend: Backend, x: Tensor, *weights: Tensor
) -> list[Tensor]:
    """Like ``portable.products``."""
    if x.is_complex():
        real, tensors, passed = realified.as_real(layout, x, weights)
        ends, exponents = _compiled_products(reports, real, backend, *tensors)
        return [realified.complex_ends(layout, ends), exponents, *passed]
    call = _Segments(layout, backend, reports)
    ends, *passed = bridge.run(call, [x, *weights])
    return [ends, call.exponents, *passed]


def _joined(
    reports: list[Report], layout: ChainLayout, ends: Tensor, exponents: Tensor, *cores: Tensor
) -> Tensor:
    """The epilogue in torch."""
    left, right = both = ends.split_with_sizes([it.width for it in layout.segments], 1)
    for core in cores:
        left, right = (left @ core.flatten(1)).unflatten(1, core.shape[1:]), right.unsqueeze(1)
    product, exponent = (left * right).sum(-1), exponents.sum(1)
    if can_wait(product):
        result = product * exponent.view(-1, *[1] * len(cores)).exp2().to(product.dtype)
        if are_ordinary([measure([product, result], [ends, *cores])]):
            return result
    factors = [measure([factor]) for factor in (*both, *cores)]
    reports.append(judge(product.dtype, measure([product]), *factors))
    return scaling.apply_exponents(ops.ApplyExponents(((0,),)), product, exponent)


class _Segments:
    """Returns the ends and the passthroughs, and keeps the exponents, which have no gradient."""

    def __init__(self, layout: ChainLayout, backend: Backend, reports: list[Report]) -> None:
        self.layout, self.backend, self.reports = (
            layout,
            bridge.imported(_MODULES[backend]),
            reports,
        )

    def forward(self, tensors: Tensors, keep: bool) -> tuple[Tensors, Tensors]:
        layout, (x, *weights) = self.layout, tensors
        ends, self.exponents, states = self.backend.forward(self.reports, layout, x, weights, keep)
        return [ends, *[it.clone() for it in portable.passthroughs(layout, weights)]], [states]

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, needs: tuple[bool, ...]
    ) -> Tensors:
        (x, *weights), wanted = tensors, (needs[0], any(needs[1:]))
        found = self.backend.backward(self.layout, x, weights, saved[0], grads[0], *wanted)
        if wanted[1] and len(grads) > 1:
            torch._foreach_add_(portable.passthroughs(self.layout, found[1:]), list(grads[1:]))
        return found

    def portable(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        ends, exponents, *passed = portable.products([], self.layout, *tensors)
        widths = [it.rows * it.width for it in self.layout.segments]
        shifts = (exponents - self.exponents).clamp(max=120).exp2().split(1, dim=1)
        rows = [row * shift for row, shift in zip(ends.split(widths, 1), shifts, strict=True)]
        return torch.cat(rows, 1), *passed


class _WithEpilogue:
    """Returns the true product of the two segments."""

    def __init__(self, op: ops.ChainProduct, backend: Backend, reports: list[Report]) -> None:
        self.op, self.backend, self.reports = op, bridge.imported(_MODULES[backend]), reports

    def forward(self, tensors: Tensors, keep: bool) -> tuple[Tensors, Tensors]:
        result, kept = self.backend.joined(self.reports, self.op, tensors[0], tensors[1:], keep)
        return [result], kept

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, needs: tuple[bool, ...]
    ) -> Tensors:
        (x, *weights), wanted = tensors, (needs[0], any(needs[1:]))
        return self.backend.joined_backward(self.op, x, weights, saved, grads[0], *wanted)

    def portable(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        layout, (x, *weights) = self.op.layout, tensors
        return (_joined([], layout, *portable.products([], layout, x.flatten(1), *weights)),)
