"""A batch of inputs and targets, where the inputs may be several tensors."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

Inputs = Any  # A tensor, a list or dict of them, or a tuple with one for each argument.
Batch = tuple[Inputs, Tensor | None]


def call(model: Callable[..., Any], x: Inputs) -> Any:
    return model(*x) if isinstance(x, tuple) else model(x)


def parts(x: Inputs) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else list(x.values() if isinstance(x, dict) else x)


def like(x: Inputs, tensors: list[Tensor]) -> Inputs:
    """Invert ``parts``: return the tensors, held as ``x`` holds its own."""
    if isinstance(x, Tensor):
        return tensors[0]
    return dict(zip(x, tensors, strict=True)) if isinstance(x, dict) else type(x)(tensors)


def each(x: Inputs, function: Callable[[Tensor], Tensor]) -> Inputs:
    return function(x) if isinstance(x, Tensor) else like(x, [function(it) for it in parts(x)])


def length(x: Inputs) -> int:
    return len(parts(x)[0])


def select(batch: Batch, rows: Any) -> Batch:
    """Return some rows of a batch, by a slice or by an index tensor."""

    def pick(tensor: Tensor) -> Tensor:
        return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)

    return each(batch[0], pick), None if batch[1] is None else pick(batch[1])


def moved(batch: Batch, device: torch.device | str) -> Batch:
    x, y = batch
    return each(x, lambda part: part.to(device)), None if y is None else y.to(device)


def joined(batches: Sequence[Batch]) -> Batch:
    xs, ys = zip(*batches, strict=True)
    x = like(xs[0], [torch.cat(same) for same in zip(*map(parts, xs), strict=True)])
    return x, None if ys[0] is None else torch.cat(ys)


def row_shapes(batch: Batch) -> tuple[torch.Size, ...]:
    """Return what batches must have in common to be joined."""
    return tuple(part.shape[1:] for part in (*parts(batch[0]), batch[1]) if part is not None)


def checksum(tensors: Iterable[Tensor | None], start: int = 0) -> int:
    for tensor in tensors:
        if tensor is not None:
            values = tensor.resolve_conj().cpu().flatten().contiguous()
            start = zlib.crc32(values.view(torch.uint8).numpy().data, start)
    return start
