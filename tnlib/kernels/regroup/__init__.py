"""Multiplies segments of an outer product by weights, without forming the product."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tnlib.kernels import fusing
from tnlib.kernels.modes import cacheable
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
    settings: tuple[Regrouping, tuple[int, ...]], u: Tensor, x: Tensor, weights: Tensor
) -> Tensor:
    plan, ranks = settings
    margin, batch, device = plan.width - plan.stride, x.shape[0], x.device
    windows = functional.pad(weights, (margin, margin)).unfold(1, plan.width, plan.stride)
    dots = (windows.transpose(0, 1).flatten(0, 1) @ x.T).view(plan.n_windows, len(weights), batch)
    factors = u.T.contiguous().index_select(0, indices(plan.rows, device))
    pieces = dots.index_select(0, indices(plan.windows, device)) * factors.unsqueeze(1)
    total = pieces.new_zeros(plan.copies * plan.n_segments, *pieces.shape[1:])
    return total.index_add(0, indices(plan.targets, device), pieces).view(len(total), *ranks, batch)


def _cpu(name: str) -> Any:
    """Return a function of the CPU back end, which imports Numba only when it is called."""
    return lambda *args: getattr(import_module("tnlib.kernels.regroup.cpu"), name)(*args)


_KERNEL = fusing.Fusable(_portable, _cpu("forward"), _cpu("backward"))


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
    return fusing.call(_KERNEL, (plan, ranks), u, x, weights)
