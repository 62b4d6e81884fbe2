"""Contractions of one or two tensors in torch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tnlib.compiler import ops
from tnlib.compiler.ir import Axes, Labels
from tnlib.kernels import implements, onednn


class _Recipe(NamedTuple):
    """``(batch, left, summed) @ (batch, summed, right)``. An order of None changes nothing.

    ``summed`` holds the summed axes of each operand, before it is reordered.
    """

    a_order: Axes | None
    b_order: Axes | None
    out_order: Axes | None
    n_batch: int
    n_left: int
    summed: tuple[Axes, Axes]


def _order(given: Sequence[int], wanted: Sequence[int]) -> Axes | None:
    return None if list(given) == list(wanted) else tuple(map(given.index, wanted))


@lru_cache(maxsize=4096)
def _recipe(inputs: tuple[Labels, ...], output: Labels) -> _Recipe | None:
    """Return None if an operand needs a trace or a sum of its own first."""
    a, b = inputs
    if len(set(a)) + len(set(b)) < len(a + b) or not set(a) ^ set(b) <= set(output):
        return None
    batch = [label for label in a if label in b and label in output]
    summed = [label for label in a if label in b and label not in output]
    left, right = [label for label in a if label not in b], [label for label in b if label not in a]
    orders = _order(a, batch + left + summed), _order(b, batch + summed + right)
    axes = tuple(map(a.index, summed)), tuple(map(b.index, summed))
    return _Recipe(*orders, _order(batch + left + right, output), len(batch), len(left), axes)


def _promoted(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if tensors[0].dtype == tensors[-1].dtype:
        return tensors
    return [it.to(torch.promote_types(tensors[0].dtype, tensors[1].dtype)) for it in tensors]


def _stays_an_einsum(op: ops.Einsum) -> bool:
    """ONNX's optimizer drops the reshapes around a matrix product if the shapes happen to fit."""
    return torch.compiler.is_exporting() and max(map(len, op.inputs)) > 2


@implements(ops.Einsum)
def _einsum(op: ops.Einsum, *tensors: Tensor) -> Tensor:
    """Labels are below 52."""
    if len(tensors) == 2 and not _stays_an_einsum(op) and (recipe := _recipe(op.inputs, op.output)):
        a, b = tensors
        if recipe.n_batch or recipe.out_order or a.dtype != b.dtype or a.is_conj() or b.is_conj():
            return _matmul(op, a, b)
        return torch._VF.tensordot(a, b, *recipe.summed)  # type: ignore[attr-defined]
    pairs = zip(_promoted(tensors), op.inputs, strict=True)
    return torch.einsum(*[item for pair in pairs for item in pair], op.output)


def _arranged(tensor: Tensor, order: Axes | None, shape: Sequence[int]) -> Tensor:
    tensor = tensor if order is None else tensor.permute(order)
    return tensor if list(tensor.shape) == list(shape) else tensor.reshape(shape)


@implements(ops.MatMul)
def _matmul(op: ops.Einsum, a: Tensor, b: Tensor) -> Tensor:
    """Every view is a node in the backward pass. On small tensors those are the cost, so use few."""
    if _stays_an_einsum(op):
        return _einsum(op, a, b)
    recipe = _recipe(op.inputs, op.output)
    assert recipe is not None
    a, b = _promoted([a.resolve_conj(), b.resolve_conj()])
    a_order, b_order, out_order, n_batch, n_left, (axes, _) = recipe
    a_shape = list(a.shape) if a_order is None else [a.shape[i] for i in a_order]
    b_shape = list(b.shape) if b_order is None else [b.shape[i] for i in b_order]
    batch, left = a_shape[:n_batch], a_shape[n_batch : n_batch + n_left]
    summed, right = b_shape[n_batch : n_batch + len(axes)], b_shape[n_batch + len(axes) :]
    if axes or (left and right and not batch):
        lead, depth = [math.prod(batch)] if batch else [], math.prod(summed)
        a = _arranged(a, a_order, [*lead, math.prod(left), depth])
        b = _arranged(b, b_order, [*lead, depth, math.prod(right)])
        result = _arranged(a.bmm(b) if batch else onednn.mm(a, b), None, batch + left + right)
    else:
        a = _arranged(a, a_order, batch + left + [1] * len(right))
        result = a * _arranged(b, b_order, batch + [1] * len(left) + right)
    return result if out_order is None else result.permute(out_order)


@implements(ops.BroadcastSum)
def _broadcast_sum(op: ops.Einsum, large: Tensor, small: Tensor) -> Tensor:
    """``large`` keeps its layout, so a batch that lies last vectorizes."""
    labels, own = op.inputs
    shape = [size if label in own else 1 for label, size in zip(labels, large.shape, strict=True)]
    small = small.permute([own.index(label) for label in labels if label in own]).contiguous()
    summed = [axis for axis, label in enumerate(labels) if label not in op.output]
    kept = [label for label in labels if label in op.output]
    return (large * small.view(shape)).sum(summed).permute([kept.index(it) for it in op.output])
