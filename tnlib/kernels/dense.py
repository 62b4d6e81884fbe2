"""The small steps of a plan, each a few torch calls. Settings come first, tensors last."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from tnlib.kernels.modes import cacheable
from tnlib.planning.pairs import Recipe, recipe_if_plain
from tnlib.planning.tables import Table

Axes = tuple[int, ...]
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def _promoted(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(tensors) == 1 or tensors[0].dtype == tensors[1].dtype:
        return tensors
    dtype = torch.promote_types(tensors[0].dtype, tensors[1].dtype)
    return [tensor.to(dtype) for tensor in tensors]


def einsum(inputs: tuple[Axes, ...], output: Axes, *tensors: Tensor) -> Tensor:
    """Contract one or two tensors, whose labels are below 52."""
    if len(tensors) == 1 and len(output) == len(inputs[0]):
        return tensors[0].permute(tuple(map(inputs[0].index, output)))
    if len(tensors) == 2 and (recipe := recipe_if_plain(inputs, output)):
        a, b = tensors
        if recipe.n_batch or recipe.out_order or a.dtype != b.dtype or a.is_conj() or b.is_conj():
            return pair(recipe, a, b)
        return torch._VF.tensordot(a, b, *recipe.summed)  # type: ignore[attr-defined]
    pairs = zip(_promoted(tensors), inputs, strict=True)
    return torch.einsum(*[item for pair in pairs for item in pair], output)


def _arranged(tensor: Tensor, order: Axes | None, shape: Sequence[int]) -> Tensor:
    tensor = tensor if order is None else tensor.permute(order)
    return tensor if list(tensor.shape) == list(shape) else tensor.reshape(shape)


def pair(recipe: Recipe, a: Tensor, b: Tensor) -> Tensor:
    """Contract two tensors as ``einsum`` would, with only the views that are needed.

    Every view is a node in the backward pass, and on small tensors those nodes are the cost.
    """
    a, b = _promoted([a.resolve_conj(), b.resolve_conj()])
    n_batch, n_left, n_summed = recipe.n_batch, recipe.n_left, len(recipe.summed[0])
    a_shape = list(a.shape) if recipe.a_order is None else [a.shape[i] for i in recipe.a_order]
    b_shape = list(b.shape) if recipe.b_order is None else [b.shape[i] for i in recipe.b_order]
    batch, left = a_shape[:n_batch], a_shape[n_batch : n_batch + n_left]
    summed, right = b_shape[n_batch : n_batch + n_summed], b_shape[n_batch + n_summed :]
    if n_summed or (left and right and not batch):
        lead, depth = [math.prod(batch)] if batch else [], math.prod(summed)
        a = _arranged(a, recipe.a_order, [*lead, math.prod(left), depth])
        b = _arranged(b, recipe.b_order, [*lead, depth, math.prod(right)])
        result = _arranged(a.bmm(b) if batch else a.mm(b), None, batch + left + right)
    else:
        a = _arranged(a, recipe.a_order, batch + left + [1] * len(right))
        result = a * _arranged(b, recipe.b_order, batch + [1] * len(left) + right)
    return result if recipe.out_order is None else result.permute(recipe.out_order)


def weigh(
    order: Axes, lacking: Axes, summed: Axes, out_order: Axes, large: Tensor, small: Tensor
) -> Tensor:
    """Contract by broadcasting. ``large`` keeps its layout, so a batch that lies last vectorizes."""
    shape = [1 if axis in lacking else size for axis, size in enumerate(large.shape)]
    return (large * small.permute(order).contiguous().view(shape)).sum(summed).permute(out_order)


def arithmetic(symbol: str, a: Tensor, b: Tensor) -> Tensor:
    return _OPERATORS[symbol](a, b)


def with_number(symbol: str, number: complex, reflected: bool, tensor: Tensor) -> Tensor:
    return _OPERATORS[symbol](*((number, tensor) if reflected else (tensor, number)))


def renormalize(p: float, axes: Axes, tensor: Tensor) -> Tensor:
    """Divide by the norm over ``axes``. A zero norm counts as 1."""
    size = tensor.detach().abs().amax(axes, keepdim=True)  # Powers of it could overflow.
    is_zero = size == 0
    scaled = tensor / size.masked_fill(is_zero, 1)
    norm = torch.linalg.vector_norm(scaled.masked_fill(is_zero, 1), p, axes, keepdim=True)
    return scaled / norm.masked_fill(is_zero, 1)


def stack(*tensors: Tensor) -> Tensor:
    """Stack along a new first axis. Smaller tensors are padded with zeros at the front."""
    shapes = [tensor.shape for tensor in tensors]
    if any([shape != shapes[0] for shape in shapes]):  # noqa: C419
        full = [max(sizes) for sizes in zip(*shapes, strict=True)]
        tensors = tuple([_padded(tensor, full) for tensor in tensors])
    return torch.stack(tensors)


def _padded(tensor: Tensor, shape: list[int]) -> Tensor:
    gaps = [full - size for full, size in zip(shape, tensor.shape, strict=True)]
    return torch.nn.functional.pad(tensor, [n for gap in reversed(gaps) for n in (gap, 0)])


def crop(sizes: tuple[int | None, ...], tensor: Tensor) -> Tensor:
    """Undo the padding of ``stack``. An axis whose size is None stays whole."""
    return tensor[tuple([slice(None if size is None else -size, None) for size in sizes])]


def take(axis: int, start: int, step: int, count: int, tensor: Tensor) -> Tensor:
    """Return evenly spaced slices along ``axis`` as a stack."""
    stacked = tensor.movedim(axis, 0) if axis else tensor
    return stacked if count == stacked.shape[0] else stacked[start : start + step * count : step]


def tile(count: int, tensor: Tensor) -> Tensor:
    return tensor.expand(count, *tensor.shape)


def cut(shapes: tuple[Axes, ...], flat: Tensor) -> list[Tensor]:
    """Cut a flat tensor into consecutive pieces. One split has one gradient; slices have many."""
    pieces = flat.split([math.prod(shape) for shape in shapes]) if len(shapes) > 1 else [flat]
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def reshape(n_kept: int, tail: Axes, tensor: Tensor) -> Tensor:
    """Reshape all but the first ``n_kept`` axes."""
    return tensor.reshape((*tensor.shape[:n_kept], *tail))


def concatenate(axis: int, *tensors: Tensor) -> Tensor:
    return torch.cat(tensors, axis)


def unbind(axis: int, tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.unbind(axis)


def permute(order: Axes, tensor: Tensor) -> Tensor:
    return tensor.permute(order)


def unflatten(axis: int, sizes: Axes, tensor: Tensor) -> Tensor:
    return tensor.unflatten(axis, sizes) if sizes else tensor.squeeze(axis)


def narrow(axis: int, start: int, length: int, tensor: Tensor) -> Tensor:
    return tensor.narrow(axis, start, length)


def conj(tensor: Tensor) -> Tensor:
    return tensor.conj()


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


def ones(features: Tensor) -> Tensor:
    """Return a column of ones, with a row for each sample."""
    return features.new_ones(features.shape[0], 1)


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def entrywise(name: str, tensor: Tensor) -> Tensor:
    return getattr(torch, name)(tensor)
