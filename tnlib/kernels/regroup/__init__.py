"""Multiplies segments of an outer product by weights, without forming the product."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tnlib.kernels.modes import cacheable, can_inspect, is_plain
from tnlib.planning.tables import Regrouping, Table


def indices(table: Table, device: torch.device) -> Tensor:
    """Return a table as a tensor on a device."""
    if torch.compiler.is_compiling():
        return torch.from_numpy(table.array).to(device)
    if device not in table.copies:
        table.copies[device] = cacheable(table.array, device)
    return table.copies[device]


def gather(table: Table, flat: Tensor) -> Tensor:
    positions = indices(table, flat.device)
    return flat.index_select(0, positions.flatten()).view(positions.shape)


def _portable(
    plan: Regrouping, ranks: tuple[int, ...], u: Tensor, x: Tensor, weights: Tensor
) -> Tensor:
    margin, batch, device = plan.width - plan.stride, x.shape[0], x.device
    windows = functional.pad(weights, (margin, margin)).unfold(1, plan.width, plan.stride)
    dots = (windows.transpose(0, 1).flatten(0, 1) @ x.T).view(plan.n_windows, len(weights), batch)
    factors = u.T.contiguous().index_select(0, indices(plan.rows, device))
    pieces = dots.index_select(0, indices(plan.windows, device)) * factors.unsqueeze(1)
    total = pieces.new_zeros(plan.copies * plan.n_segments, *pieces.shape[1:])
    return total.index_add(0, indices(plan.targets, device), pieces).view(len(total), *ranks, batch)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Regrouping, ranks: tuple[int, ...], *tensors: Tensor) -> Tensor:
        from tnlib.kernels.regroup import cpu  # Importing Numba takes a while.

        segments, dots = cpu.forward(plan, ranks, *tensors)
        ctx.settings, ctx.pull_back = (plan, ranks), cpu.backward
        ctx.save_for_backward(*tensors, dots)
        return segments

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (*tensors, dots), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or not is_plain(grad):
            return None, None, *torch.func.vjp(partial(_portable, *ctx.settings), *tensors)[1](grad)
        return None, None, *ctx.pull_back(ctx.settings[0], *tensors, dots, grad, needs)


def regroup(
    plan: Regrouping, ranks: tuple[int, ...], u: Tensor, x: Tensor, weights: Tensor
) -> Tensor:
    """Compute ``kron(u, x).view(-1, length) @ weights.T`` for each sample; see ``Regrouping``.

    Args:
        plan: The pieces.
        ranks: The shape that the first axis of ``weights`` was flattened from.
        u: ``(batch, n_rows)``.
        x: ``(batch, width)``.
        weights: ``(rank, length)``.

    Returns:
        A tensor of shape ``(copies * n_segments, *ranks, batch)``.
    """
    tensors = (u, x, weights)
    is_compiled = can_inspect(x) and len(x) and x.dtype in (torch.float32, torch.float64)
    if is_compiled and all(is_plain(t) and t.is_cpu and t.dtype == x.dtype for t in tensors):
        return _Fused.apply(plan, ranks, *tensors)
    return _portable(plan, ranks, *tensors)
