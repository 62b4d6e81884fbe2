"""The kernels that are a few calls of torch."""

import math
import operator
from functools import lru_cache

import torch
from torch import Tensor

from tnlib.compiler import ops
from tnlib.compiler.layouts import IndexTable
from tnlib.devices import for_norms
from tnlib.kernels import implements, onednn
from tnlib.kernels.modes import cacheable

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}

implements(ops.Conj)(lambda op, x: x.conj())
implements(ops.Permute)(lambda op, x: x.permute(op.order))
implements(ops.Reshape)(
    lambda op, x: x.reshape((*x.shape[: op.start], *op.sizes, *x.shape[op.stop :]))
)
implements(ops.Unbind)(lambda op, x: x.unbind(op.axis))
implements(ops.Tile)(lambda op, x: x.expand(op.count, *x.shape))
implements(ops.Concatenate)(lambda op, *tensors: torch.cat(tensors, op.axis))
implements(ops.Arithmetic)(lambda op, a, b: _OPERATORS[op.operator](a, b))
implements(ops.Entrywise)(lambda op, x: getattr(torch, op.function)(x))
implements(ops.Ones)(lambda op, x: x.new_ones(x.shape[0], 1))
implements(ops.AppendOnes)(lambda op, x: torch.cat([x, x.new_ones(1, x.shape[1])]))
implements(ops.Identity)(lambda op, x: torch.eye(op.size, dtype=x.dtype, device=x.device))


@implements(ops.Slice)
def _slice(op: ops.Slice, tensor: Tensor) -> Tensor:
    stretch = slice(op.start, op.start + op.stride * op.count, op.stride)
    return tensor[(*[slice(None)] * op.axis, stretch)]


@implements(ops.Unpack)
def unpack(op: ops.Unpack, flat: Tensor) -> list[Tensor]:
    """One split has one gradient, where slices would have many."""
    parts = flat.split([math.prod(shape) for shape in op.pieces]) if len(op.pieces) > 1 else [flat]
    return [part.view(shape) for part, shape in zip(parts, op.pieces, strict=True)]


@implements(ops.Stack)
def _stack(op: ops.Stack, *tensors: Tensor) -> Tensor:
    if not op.are_alike:
        full = [max(sizes) for sizes in zip(*[it.shape for it in tensors], strict=True)]
        tensors = tuple([_padded(tensor, full) for tensor in tensors])
    return torch.stack(tensors)


def _padded(tensor: Tensor, shape: list[int]) -> Tensor:
    gaps = [full - size for full, size in zip(shape, tensor.shape, strict=True)]
    margins = [n for gap in reversed(gaps) for n in (gap, 0)]
    return torch.nn.functional.pad(tensor, margins) if any(gaps) else tensor


@lru_cache(maxsize=1024)
def _copy_on(table: IndexTable, device: torch.device) -> Tensor:
    return cacheable(table.array, device)


def indices(table: IndexTable, device: torch.device) -> Tensor:
    """Return a table as a tensor on a device."""
    is_traced = torch.compiler.is_compiling()
    return torch.from_numpy(table.array).to(device) if is_traced else _copy_on(table, device)


@implements(ops.Gather)
def _gather(op: ops.Gather, flat: Tensor) -> Tensor:
    positions = indices(op.table, flat.device)
    return flat.index_select(0, positions.flatten()).view(positions.shape)


@implements(ops.Diagonal)
def _diagonal(op: ops.Diagonal, tensor: Tensor) -> Tensor:
    order: list[int] = []
    for axis in op.ties:
        if axis in order:
            tensor, axis = tensor.movedim(axis, -1).diag_embed(0, axis, -1), tensor.ndim
        order.append(axis)
    return tensor.permute(order)


@implements(ops.WithNumber)
def _with_number(op: ops.WithNumber, tensor: Tensor) -> Tensor:
    return _OPERATORS[op.operator](*((op.number, tensor) if op.reflected else (tensor, op.number)))


def norms(op: ops.Renormalize, moderate: Tensor, is_zero: Tensor) -> Tensor:
    """Return the norms to divide by. Where they are zero they count as 1, and have no gradient."""
    found = torch.linalg.vector_norm(
        for_norms(moderate.masked_fill(is_zero, 1)), op.p, op.axes, keepdim=True
    )
    return found.masked_fill(is_zero, 1)


@implements(ops.Renormalize)
def _renormalize(op: ops.Renormalize, tensor: Tensor) -> Tensor:
    size = tensor.detach().abs().amax(op.axes, keepdim=True)  # Powers of it could overflow.
    scaled = tensor / size.masked_fill(size == 0, 1)
    return scaled / norms(op, scaled, size == 0)


@implements(ops.Regroup)
def regroup(op: ops.Regroup, u: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """One product of ``x`` with shifted windows of the weights, then a sum weighted by ``u``."""
    cut, batch, device = op.pieces, x.shape[0], x.device
    margins = (cut.width - cut.stride,) * 2
    windows = torch.nn.functional.pad(weights, margins).unfold(1, cut.width, cut.stride)
    dots = onednn.mm(windows.transpose(0, 1).flatten(0, 1), x.T).view(
        cut.n_windows, len(weights), batch
    )
    factors = u.T.contiguous().index_select(0, indices(cut.rows, device))
    pieces = dots.index_select(0, indices(cut.windows, device)) * factors.unsqueeze(1)
    total = pieces.new_zeros(cut.copies * cut.n_stretches, *pieces.shape[1:])
    total = total.index_add(0, indices(cut.targets, device), pieces)
    return total.view(len(total), *op.ranks, batch)
