"""A batch of inputs and targets, where the inputs may be several tensors."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Among:
    """Some rows of an input whose rows the model mixes. It runs on all, and these outputs count."""

    all: Tensor
    rows: Tensor


# A tuple has one tensor for each argument of the model. The others are one argument.
Inputs = Tensor | list[Tensor] | dict[str, Tensor] | tuple[Tensor, ...] | Among
Batch = tuple[Inputs, Tensor | None]


class Keywords(dict[str, Tensor]):
    """Inputs that the model takes as keyword arguments."""


def called(model: Callable[..., object], x: Inputs) -> object:
    if isinstance(x, Among):
        return output_of(model(x.all)).index_select(0, x.rows)
    return (
        model(*x) if isinstance(x, tuple) else model(**x) if isinstance(x, Keywords) else model(x)
    )


def output_of(result: object) -> Tensor:
    """Return the tensor that a model has returned, or that its result holds as Hugging Face's do."""
    if isinstance(result, Tensor):
        return result
    for name in ("logits", "last_hidden_state"):
        if isinstance(found := getattr(result, name, None), Tensor):
            return found
    raise TypeError(
        f"the model must return a tensor, or one as .logits, got {type(result).__name__}"
    )


def call(model: Callable[..., object], x: Inputs) -> Tensor:
    return output_of(called(model, x))


def augmented(x: Inputs, augment: Callable[..., Any]) -> Inputs:
    return Among(augment(x.all), x.rows) if isinstance(x, Among) else augment(x)


def parts(x: Inputs) -> list[Tensor]:
    if isinstance(x, Among):
        return [x.all.index_select(0, x.rows)]
    return [x] if isinstance(x, Tensor) else list(x.values() if isinstance(x, dict) else x)


def like(x: Inputs, tensors: list[Tensor]) -> Inputs:
    """Invert ``parts``: return the tensors, held as ``x`` holds its own."""
    if isinstance(x, Tensor):
        return tensors[0]
    if isinstance(x, Among):
        return Among(x.all.index_copy(0, x.rows, tensors[0]), x.rows)
    return type(x)(zip(x, tensors, strict=True)) if isinstance(x, dict) else type(x)(tensors)


def length(x: Inputs) -> int:
    return len(x.rows if isinstance(x, Among) else parts(x)[0])


def tensors_of(batch: Batch) -> list[Tensor]:
    x = batch[0]
    return ([x.all, x.rows] if isinstance(x, Among) else parts(x)) + (
        [] if batch[1] is None else [batch[1]]
    )


def _mapped(batch: Batch, function: Callable[[Tensor], Tensor]) -> Batch:
    x, y = batch
    if isinstance(x, Among):  # The function either selects rows or moves them.
        x = Among(x.all.to((rows := function(x.rows)).device), rows)
    else:
        x = function(x) if isinstance(x, Tensor) else like(x, list(map(function, parts(x))))
    return x, None if y is None else function(y)


def select(batch: Batch, rows: slice | Tensor) -> Batch:
    if isinstance(rows, slice):
        return _mapped(batch, lambda tensor: tensor[rows])
    return _mapped(batch, lambda tensor: tensor.index_select(0, rows))


def moved(batch: Batch, device: torch.device | str) -> Batch:
    return _mapped(batch, lambda tensor: tensor.to(device))


def joined(batches: Sequence[Batch]) -> Batch:
    columns = zip(*map(tensors_of, batches), strict=True)
    return _mapped(batches[0], lambda _: torch.cat(next(columns)))


def row_shapes(batch: Batch) -> tuple[torch.Size, ...]:
    """Return what batches must have in common to be joined."""
    return tuple(tensor.shape[1:] for tensor in tensors_of(batch))


def checksum(tensors: Iterable[Tensor], start: int = 0) -> int:
    for tensor in tensors:
        values = tensor.resolve_conj().cpu().flatten().contiguous()
        start = zlib.crc32(values.view(torch.uint8).numpy().data, start)
    return start
