"""Runs a kernel with a hand-written CPU backward as one autograd node, where that is possible."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlib.kernels.modes import can_inspect, is_plain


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
        if torch.is_grad_enabled() or not is_plain(grad):
            grads = torch.func.vjp(partial(ctx.kernel.portable, ctx.settings), *tensors)[1](grad)
        else:
            grads = ctx.kernel.backward(ctx.settings, tensors, state, grad, needs)
        return None, None, *grads


def call(kernel: Fusable, settings: Any, *tensors: Tensor) -> Tensor:
    """Run the fastest form that suits these tensors."""
    first = tensors[0]
    if not (can_inspect(first) and first.dtype in (torch.float32, torch.float64)) or not all(
        t.numel() and t.is_cpu and t.dtype == first.dtype and is_plain(t) for t in tensors
    ):
        return kernel.portable(settings, *tensors)
    if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        return _Fused.apply(kernel, settings, *tensors)
    return kernel.forward(settings, False, *tensors)[0]
