"""Connects the chain kernel's back ends to autograd, eagerly and under ``torch.compile``."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnlib.kernels.chain import portable
from tnlib.kernels.chain.backends import backend_for
from tnlib.kernels.fusing import needs_portable_backward
from tnlib.planning.layout import ChainLayout, Spare, parse_layout


def spare_of(tensors: Sequence[Tensor], spare: Spare) -> Tensor:
    """Return the view of ``tensors`` that ``spare`` stands for."""
    flat = tensors[spare.weight].view(-1)
    return flat[spare.offset : spare.offset + math.prod(spare.shape)].view(spare.shape)


class FusedSweep(torch.autograd.Function):
    """One autograd node for a whole chain. Returns the ends, the exponents and the spares."""

    @staticmethod
    def forward(ctx: Any, layout: ChainLayout, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.layout, ctx.backend = layout, backend_for(layout, x)
        ends, exponents, states = ctx.backend.forward(layout, x, weights, True)
        ctx.save_for_backward(states, exponents, x, *weights)
        ctx.mark_non_differentiable(exponents)
        return ends, exponents, *[spare_of(weights, spare).clone() for spare in layout.spares]

    @staticmethod
    def backward(ctx: Any, grad_ends: Tensor, _: Tensor, *grad_spares: Tensor) -> Any:
        states, exponents, x, *weights = ctx.saved_tensors
        layout, needs = ctx.layout, ctx.needs_input_grad[1:]
        if needs_portable_backward(grad_ends):
            grads = _differentiable(layout, exponents, (x, *weights), (grad_ends, *grad_spares))
        else:
            wanted = (needs[0], any(needs[1:]))
            grads = ctx.backend.backward(layout, x, weights, states, grad_ends, *wanted)
            for spare, grad in zip(layout.spares if wanted[1] else (), grad_spares, strict=False):
                spare_of(grads[1:], spare).add_(grad)
        return None, *[grad if need else None for grad, need in zip(grads, needs, strict=True)]


def _differentiable(
    layout: ChainLayout, exponents: Tensor, inputs: tuple[Tensor, ...], grads: tuple[Tensor, ...]
) -> Sequence[Tensor]:
    """Return the gradients through the portable path, for double backward and batched grads."""

    def outputs(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ends, own = portable.products(layout, x, weights)
        widths = [arm.width for arm in layout.arms for _ in range(arm.rows)]
        shifts = (own - exponents).clamp(max=120).exp2().split(1, dim=1)
        rows = [row * shift for row, shift in zip(ends.split(widths, 1), shifts, strict=True)]
        return torch.cat(rows, 1), *[spare_of(weights, spare) for spare in layout.spares]

    return torch.func.vjp(outputs, *inputs)[1](grads)


@torch.library.custom_op("tnlib::chain", mutates_args=())
def chain_operator(
    layout: str, x: Tensor, weights: list[Tensor], keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The forward pass as one opaque operator, so that compiled graphs do not grow with a chain."""
    parsed = parse_layout(layout)
    return backend_for(parsed, x).forward(parsed, x, weights, keep)


@chain_operator.register_fake
def _(layout: str, x: Tensor, weights: list[Tensor], keep: bool) -> tuple[Tensor, Tensor, Tensor]:
    parsed, batch = parse_layout(layout), x.shape[0]
    n_saved = backend_for(parsed, x).n_saved(parsed, batch, x.element_size()) if keep else 0
    real = torch.promote_types(x.dtype.to_real(), torch.float32)
    exponents = x.new_empty(batch, parsed.n_rows, dtype=real)
    return x.new_empty(batch, parsed.n_ends), exponents, x.new_empty(n_saved)


@torch.library.custom_op("tnlib::chain_backward", mutates_args=())
def _backward_operator(
    layout: str, x: Tensor, weights: list[Tensor], states: Tensor, grad: Tensor, needs: list[bool]
) -> list[Tensor]:
    parsed = parse_layout(layout)
    return backend_for(parsed, x).backward(parsed, x, weights, states, grad, *needs)


@_backward_operator.register_fake
def _(
    layout: str, x: Tensor, weights: list[Tensor], states: Tensor, grad: Tensor, needs: list[bool]
) -> list[Tensor]:
    wanted = [(x, needs[0])] + [(weight, needs[1]) for weight in weights]
    return [torch.empty_like(tensor) if need else x.new_empty(0) for tensor, need in wanted]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.layout, x, weights, _ = inputs
    ctx.needs = [x.requires_grad, any(weight.requires_grad for weight in weights)]
    ctx.save_for_backward(output[2], x, *weights)


def _pull_back(ctx: Any, grad_ends: Tensor, *_: Tensor) -> Any:
    states, x, *weights = ctx.saved_tensors
    grad_x, *grads = _backward_operator(ctx.layout, x, weights, states, grad_ends, ctx.needs)
    return (
        None,
        grad_x if ctx.needs[0] else None,
        [g if ctx.needs[1] else None for g in grads],
        None,
    )


chain_operator.register_autograd(_pull_back, setup_context=_save)
