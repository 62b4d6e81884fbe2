"""Converts data, as users pass it, into what a model takes."""

import inspect
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tnlib.models import BornMachine
from tnlib.modules import device_of, dtype_of, unwrapped
from tnlib.training.hints import hints_of
from tnlib.training.integers import IntegerReader, first_layer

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


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        tensor = values.detach()
    else:
        array = np.asarray(values)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{name} must be numbers, got an array of {array.dtype}")
        wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
        native = np.int64 if wide_unsigned else array.dtype.newbyteorder("=")
        tensor = torch.from_numpy(np.require(array, native, ["C", "W"]))
    if tensor.ndim == 0:
        raise ValueError(f"{name} must have a row for each sample, got a single number")
    return tensor


class Cleaner:
    """Converts inputs and targets for one model, and refuses what it cannot use."""

    def __init__(self, model: nn.Module) -> None:
        self.dtype, self.device = dtype_of(model), device_of(model)
        self.embedding = hints_of(first_layer(model)).embedding
        self.integers = IntegerReader(model)
        self.takes_only_codes = isinstance(first_layer(model), BornMachine)
        self.n_arguments = _n_arguments(unwrapped(model))

    def __call__(self, data: Any, is_collated: bool = False) -> Batch:
        """Convert ``(x, y)`` or ``x``. In a collated batch, a list is most likely several inputs."""
        x, y = self._pair(data)
        y = None if y is None else self._targets(as_tensor(y, "y"))
        if isinstance(x, Mapping):
            x = {name: as_tensor(part, f"x[{name!r}]") for name, part in x.items()}
        elif self.n_arguments > 1 and isinstance(x, list | tuple):
            x = tuple(as_tensor(part, "x") for part in x)
        elif _are_several(x, y, is_collated):
            x = [as_tensor(part, "x") for part in x]
        else:
            x = as_tensor(x, "x")
        x = like(x, [self._inputs(part, position) for position, part in enumerate(parts(x))])
        if len(lengths := {len(part) for part in parts(x)}) != 1:
            raise ValueError(f"the inputs must have one number of samples, got {sorted(lengths)}")
        if y is not None and len(y) != length(x):
            raise ValueError(f"x has {length(x)} samples, but y has {len(y)}")
        return x, y

    def _pair(self, data: Any) -> tuple[Any, Any]:
        if not isinstance(data, list | tuple):
            return data, None
        if self.n_arguments > 1 and len(data) == self.n_arguments + 1:
            return data[:-1], data[-1]
        if len(data) not in (1, 2):
            raise TypeError(
                f"expected (x, y), ([x1, x2], y), or x alone as a tensor or array, got {len(data)} "
                "items"
            )
        return data[0], data[1] if len(data) == 2 else None

    def _targets(self, y: Tensor) -> Tensor:
        if not (y.is_floating_point() or y.is_complex()):
            return y if y.dtype == torch.bool else y.long()
        dtype = torch.promote_types(self.dtype, torch.float32)  # Half precision rounds labels.
        y = y.to(dtype.to_complex() if y.is_complex() else dtype)
        _check_finite(y, "y")
        return y

    def _inputs(self, x: Tensor, position: int) -> Tensor:
        if x.is_floating_point() or x.is_complex():
            x = x.to(self.dtype.to_complex() if x.is_complex() else self.dtype)
        else:
            x = self.integers(x, position, self.dtype)
            if not x.is_floating_point():
                return x
        low, high = _check_finite(x, "x")
        if self.takes_only_codes:
            if x.is_complex() or x.frac().any():
                raise ValueError(
                    "expected integers as x; binarize grey images first, as in x > 0.5"
                )
            return self.integers(x.long(), position, self.dtype)
        domain = getattr(self.embedding, "domain", None)
        if domain and (low < domain[0] - 1e-6 or high > domain[1] + 1e-6):
            raise ValueError(
                f"the embedding {self.embedding} takes values in {list(domain)}, but x runs from "
                f"{low:.4g} to {high:.4g}; scale it first"
            )
        return x


def _n_arguments(model: nn.Module) -> int:
    """Return how many positional arguments a model requires."""
    if not inspect.ismethod(model.forward):  # As in TorchScript, which shows no signature.
        return 1
    arguments = inspect.signature(model.forward).parameters.values()
    return sum(it.default is it.empty and it.kind <= it.POSITIONAL_OR_KEYWORD for it in arguments)


def _are_several(x: Any, y: Tensor | None, is_collated: bool) -> bool:
    """Return whether ``x`` lists a model's inputs, as opposed to the samples of one input."""
    if not isinstance(x, list | tuple) or not all(getattr(part, "ndim", 0) for part in x) or not x:
        return False
    if len({part.shape[1:] for part in x}) > 1:
        return True
    if y is None or len(x) != len(y):
        return is_collated if y is None else all(len(part) == len(y) for part in x)
    if any(len(part) != len(y) for part in x):
        return False
    if not is_collated:
        raise ValueError(
            f"x lists {len(x)} arrays of {len(x)} rows, which may be samples or inputs; stack "
            "samples into one tensor, or give several inputs through a Dataset"
        )
    return True


def _check_finite(tensor: Tensor, name: str) -> tuple[float, float]:
    """Return the range of the values, or raise if it is not finite."""
    if not tensor.numel():
        return 0.0, 0.0
    low, high = map(float, (tensor.abs() if tensor.is_complex() else tensor).aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        row = int((~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()[0])
        raise ValueError(f"{name} has NaN or infinite values, first in sample {row}")
    return low, high
