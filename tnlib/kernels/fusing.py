"""Runs a kernel with a hand-written CPU backward as one autograd node, where that is possible."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlib.kernels.modes import is_plain, transforming

_DTYPES = (torch.float32, torch.float64)

imported = cache(import_module)  # For modules that import Numba, which takes a while.


class Fusable(NamedTuple):
    """Three forms of one function of ``(settings, *tensors)``.

    Attributes:
        portable: In torch. It serves other devices and dtypes, transforms and double backward.
        forward: On the CPU, from ``(settings, keep, *tensors)``. Returns the result, then tensors
            that ``backward`` needs if ``keep`` is set.
        backward: Takes ``(settings, tensors, those tensors, grad, needs)``.
    """

    portable: Callable[..., Tensor]
    forward: Callable[..., tuple[Tensor, ...]]
    backward: Callable[..., Sequence[Tensor | None]]


def needs_portable_backward(grad: Tensor) -> bool:
    """Return whether a backward pass is itself being differentiated or batched."""
    return torch.is_grad_enabled() or not is_plain(grad)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Fusable, settings: Any, *tensors: Tensor) -> Tensor:
        result, *state = kernel.forward(settings, True, *tensors)
        ctx.kernel, ctx.settings = kernel, settings
        ctx.save_for_backward(*tensors, *state)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        tensors, state = saved[: len(needs)], saved[len(needs) :]
        if needs_portable_backward(grad):
            grads = torch.func.vjp(partial(ctx.kernel.portable, ctx.settings), *tensors)[1](grad)
        else:
            grads = ctx.kernel.backward(ctx.settings, tensors, state, grad, needs)
        return None, None, *grads


def suits(tensors: Sequence[Tensor]) -> bool:
    """Return whether compiled CPU code can take these tensors."""
    dtype = tensors[0].dtype
    if torch.compiler.is_compiling() or transforming() or dtype not in _DTYPES:
        return False
    return all([t.is_cpu and t.dtype == dtype and is_plain(t) and t.numel() for t in tensors])  # noqa: C419


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any([t.requires_grad for t in tensors])  # noqa: C419


def run_fused(kernel: Fusable, settings: Any, tensors: Sequence[Tensor]) -> Tensor:
    """Run the CPU form, on tensors that suit it."""
    if needs_gradient(tensors):
        return _Fused.apply(kernel, settings, *tensors)
    return kernel.forward(settings, False, *tensors)[0]


def call(kernel: Fusable, settings: Any, *tensors: Tensor) -> Tensor:
    """Run the fastest form that suits these tensors."""
    if suits(tensors):
        return run_fused(kernel, settings, tensors)
    return kernel.portable(settings, *tensors)
