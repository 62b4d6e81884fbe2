"""The one bridge between compiled kernels and autograd."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, Protocol

import torch
from torch import Tensor

from tnlib.kernels.modes import is_plain, transforming

Tensors = Sequence[Tensor]
_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)

imported = cache(import_module)  # For modules that import Numba or Triton, which takes a while.


class Compiled(Protocol):
    """One call of a kernel whose backward pass is written by hand."""

    def forward(self, tensors: Tensors, keep: bool) -> tuple[Tensors, Tensors]:
        """Return the results, and what ``backward`` needs if ``keep`` is set."""

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, needs: tuple[bool, ...]
    ) -> Sequence[Tensor | None]:
        """Return a gradient for each tensor. Those that are not needed may be anything."""

    def portable(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return the same results through torch, for a backward pass that is itself transformed."""


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Compiled, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, saved = call.forward(tensors, True)
        ctx.call = call
        ctx.save_for_backward(*tensors, *saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        held, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        tensors, saved = held[: len(needs)], held[len(needs) :]
        if torch.is_grad_enabled() or not is_plain(*grads):
            found = torch.func.vjp(ctx.call.portable, *tensors)[1](grads)
        else:
            found = ctx.call.backward(tensors, saved, grads, needs)
        return None, *[grad if need else None for grad, need in zip(found, needs, strict=True)]


def suits(tensors: Tensors, *, on_cuda: bool = False, or_complex: bool = False) -> bool:
    """Return whether compiled code for the CPU, or for CUDA, can take these tensors."""
    dtype = tensors[0].dtype
    if (
        torch.compiler.is_compiling()
        or transforming()
        or dtype not in _DTYPES[: 4 if or_complex else 2]
    ):
        return False
    for it in tensors:
        if not ((it.is_cuda if on_cuda else it.is_cpu) and it.dtype == dtype and it.numel()):
            return False
    return is_plain(*tensors)


def needs_gradient(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any([it.requires_grad for it in tensors])  # noqa: C419


def run(call: Compiled, tensors: Tensors) -> Tensors:
    """Run a kernel on tensors that suit it, as one autograd node."""
    return (
        _Bridge.apply(call, *tensors)
        if needs_gradient(tensors)
        else call.forward(tensors, False)[0]
    )
