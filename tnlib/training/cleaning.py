"""Converts data, as users pass it, into what a model takes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tnlib.embeddings import Basis
from tnlib.modules import device_of, dtype_of

Inputs = Any  # A tensor, or a list with one for each site.
Batch = tuple[Inputs, Tensor | None]


def each(x: Inputs, function: Any) -> Any:
    return [function(part) for part in x] if isinstance(x, list) else function(x)


def length(x: Inputs) -> int:
    return len(x[0] if isinstance(x, list) else x)


def select(batch: Batch, rows: Any) -> Batch:
    """Return some rows of a batch, by a slice or by an index tensor."""

    def pick(tensor: Tensor) -> Tensor:
        return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)

    return each(batch[0], pick), None if batch[1] is None else pick(batch[1])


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
        self.embedding = getattr(model, "embedding", None)
        # Integers below this are categories, and not pixels.
        self.n_categories = getattr(model, "n_categories", 0)
        if isinstance(self.embedding, Basis):
            self.n_categories = self.embedding.dim
        if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules()):
            self.n_categories = math.inf

    def __call__(self, pair: Any) -> Batch:
        x, y = _pair(pair)
        is_ragged = isinstance(x, list | tuple) and len({np.shape(part)[1:] for part in x}) > 1
        x = [self._inputs(part) for part in x] if is_ragged else self._inputs(x)
        if y is None:
            return x, None
        y = as_tensor(y, "y")
        if len(y) != length(x):
            raise ValueError(f"x has {length(x)} samples, but y has {len(y)}")
        y = self._floats(y) if y.is_floating_point() or y.is_complex() else y.long()
        _check_finite(y, "y")
        return x, y

    def _floats(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype.to_complex() if tensor.is_complex() else self.dtype)

    def _inputs(self, values: Any) -> Tensor:
        x = as_tensor(values, "x")
        if x.dtype == torch.uint8 and x.numel() and int(x.max()) >= max(2, self.n_categories):
            return self._floats(x).div_(255)
        if self.n_categories and not (x.is_floating_point() or x.is_complex()):
            return x.long()
        x = self._floats(x)
        low, high = _check_finite(x, "x")
        domain = getattr(self.embedding, "domain", None)
        if domain and (low < domain[0] - 1e-6 or high > domain[1] + 1e-6):
            raise ValueError(
                f"the embedding {self.embedding} takes values in {list(domain)}, but x runs from "
                f"{low:.4g} to {high:.4g}; scale it first"
            )
        return x


def _pair(data: Any) -> tuple[Any, Any]:
    if not isinstance(data, list | tuple):
        return data, None
    if len(data) not in (1, 2):
        raise TypeError(f"expected (x, y), or x alone as a tensor or array, got {len(data)} items")
    return data[0], data[1] if len(data) == 2 else None


def _check_finite(tensor: Tensor, name: str) -> tuple[float, float]:
    """Return the range of the values, or raise if it is not finite."""
    if not tensor.numel():
        return 0.0, 0.0
    low, high = map(float, (tensor.abs() if tensor.is_complex() else tensor).aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        row = int((~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()[0])
        raise ValueError(f"{name} has NaN or infinite values, first in sample {row}")
    return low, high
