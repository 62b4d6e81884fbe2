"""A whole plan as one opaque operator for ``torch.compile``.

The compiled graph then does not grow with the network, and the plan keeps its own kernels and its
checks of range. The backward pass runs the plan again.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from tnlib.kernels.modes import as_in_eager_code
from tnlib.runtime.checked import run_checked
from tnlib.runtime.executable import BY_KEY, Executable


def run_opaque(executable: Executable, operands: Sequence[Tensor], max_elements: int) -> Tensor:
    """Run a program whose ``result_sizes`` are known."""
    sizes, complex_inputs = executable.result_sizes or (), executable.complex_inputs
    shape = [size if isinstance(size, int) else operands[size[0]].shape[size[1]] for size in sizes]
    dtype = reduce(torch.promote_types, [operand.dtype for operand in operands])
    if dtype.is_complex and not any([operands[i].is_complex() for i in complex_inputs]):  # noqa: C419
        dtype = torch.float64 if dtype == torch.complex128 else torch.float32
    return _forward(executable.key, max_elements, list(operands), shape, dtype)


@torch.library.custom_op("tnlib::plan", mutates_args=())
def _forward(
    key: int, max_elements: int, operands: list[Tensor], shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    with as_in_eager_code(), torch.no_grad():
        return (
            operands[0]
            .new_empty(shape, dtype=dtype)
            .copy_(run_checked(BY_KEY[key], operands, max_elements))
        )


@_forward.register_fake
def _(
    key: int, max_elements: int, operands: list[Tensor], shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return operands[0].new_empty(shape, dtype=dtype)


@torch.library.custom_op("tnlib::plan_backward", mutates_args=())
def _backward(
    key: int, max_elements: int, operands: list[Tensor], needs: Sequence[bool], grad: Tensor
) -> list[Tensor]:
    with as_in_eager_code(), torch.enable_grad():
        leaves = [
            it.detach().requires_grad_(need) for it, need in zip(operands, needs, strict=True)
        ]
        wanted, result = (
            [it for it in leaves if it.requires_grad],
            run_checked(BY_KEY[key], leaves, max_elements),
        )
        grads = torch.autograd.grad(result, wanted, grad.to(result.dtype), materialize_grads=True)
        return [grad.clone(memory_format=torch.contiguous_format) for grad in grads]


@_backward.register_fake
def _(
    key: int, max_elements: int, operands: list[Tensor], needs: Sequence[bool], grad: Tensor
) -> list[Tensor]:
    return [it.new_empty(it.shape) for it, need in zip(operands, needs, strict=True) if need]


def _save(
    ctx: Any, inputs: tuple[int, int, list[Tensor], Sequence[int], torch.dtype], output: Tensor
) -> None:
    ctx.key, ctx.max_elements, operands, shape, _ = inputs
    ctx.for_shape = None if shape else []  # torch takes an empty list for one of tensors.
    ctx.needs = [operand.requires_grad for operand in operands]
    ctx.save_for_backward(*operands)


def _pull_back(ctx: Any, grad: Tensor) -> tuple[object, ...]:
    grads = iter(_backward(ctx.key, ctx.max_elements, list(ctx.saved_tensors), ctx.needs, grad))
    return None, None, [next(grads) if need else None for need in ctx.needs], ctx.for_shape, None


_forward.register_autograd(_pull_back, setup_context=_save)
