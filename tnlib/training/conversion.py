"""Converts data, as users pass it, into what a model takes.

Integers are category codes, pixels or plain values. That follows from the model and their dtype:
their values can get them refused, but never pick the meaning.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tnlib.embeddings import Basis, FittedEmbedding, PerInput
from tnlib.embeddings.combined import leaves
from tnlib.models import BornMachine
from tnlib.models.sequences import padded
from tnlib.modules import device_of, dtype_of, layers_of, unwrapped
from tnlib.provenance import Reading, provenance_of
from tnlib.training.batches import Batch, Keywords, length, like, parts
from tnlib.training.hints import hints_of
from tnlib.training.pretrained import Conventions, names_codes

_TAKE_CODES = (Basis, BornMachine, nn.Embedding, nn.EmbeddingBag)
_BRIGHT = 64  # Pictures have a pixel at least this bright. Masks and most counts stay below.
_FIXES = "pass x / 255 for pixels, or x.float() for counts or a mask"


class Converter:
    """Converts inputs and targets for one model, and refuses what it cannot use.

    Attributes:
        readings: How the integers of each input were read, by its position.
        doubtful: The positions of uint8 inputs that nothing has yet shown to be pixels.
    """

    def __init__(self, model: nn.Module, makes_labels: bool = True) -> None:
        self.conventions = Conventions(model, makes_labels)
        layers = layers_of(model) or [model]
        self.dtype, self.device = dtype_of(model), device_of(model)
        is_embedding = isinstance(layers[0], FittedEmbedding | PerInput)
        self.embedding = layers[0] if is_embedding else hints_of(layers[0]).embedding
        self.takes_sequences = getattr(layers[0], "takes_sequences", False)
        self.domain = getattr(self.embedding, "domain", None)
        self.n_categories = 0 if isinstance(self.embedding, PerInput) else _n_categories(layers)
        self.machine = layers[0] if isinstance(layers[0], BornMachine) else None
        self.n_arguments = _n_arguments(unwrapped(model))
        remembered = provenance_of(model).integers or provenance_of(layers[0]).integers or []
        self.remembered = dict(enumerate(remembered))
        self.readings: dict[int, Reading] = {}
        self.doubtful: set[int] = set()

    def __call__(self, data: object, is_collated: bool = False) -> Batch:
        """Convert ``(x, y)`` or ``x``. In a collated batch, a list is most likely several inputs."""
        x, y = self.conventions.by_name(data) or self._pair(data)
        y = None if y is None else self._targets(_as_tensor(y, "y"))
        if self.takes_sequences and self.embedding and _are_ragged(x, is_collated):
            x = padded([_as_tensor(it, "x") for it in x])
        if isinstance(x, Mapping):
            named = {name: _as_tensor(part, f"x[{name!r}]") for name, part in x.items()}
            x = Keywords(named) if isinstance(x, Keywords) else named
        elif self.n_arguments > 1 and isinstance(x, list | tuple):
            x = tuple(_as_tensor(part, "x") for part in x)
        elif _are_several(x, y, is_collated):
            x = [_as_tensor(part, "x") for part in x]
        else:
            x = _as_tensor(x, "x")
        are_codes = map(self._holds_codes(x), x) if isinstance(x, dict) else repeat(False)
        given = enumerate(zip(parts(x), are_codes, strict=False))
        x = like(x, [self._inputs(part, position, is_code) for position, (part, is_code) in given])
        if len(lengths := {len(part) for part in parts(x)}) != 1:
            raise ValueError(f"the inputs must have one number of samples, got {sorted(lengths)}")
        if y is not None and len(y) != length(x):
            raise ValueError(f"x has {length(x)} samples, but y has {len(y)}")
        return x, self.conventions.targets(x, y)

    def _holds_codes(self, x: dict) -> Callable[[str], bool]:
        return (
            names_codes
            if isinstance(x, Keywords)
            else lambda key: self.takes_sequences and key == "lengths"
        )

    def _pair(self, data: object) -> tuple[Any, Any]:
        if not isinstance(data, list | tuple):
            return data, None
        if self.n_arguments > 1 and len(data) == self.n_arguments + 1:
            return data[:-1], data[-1]
        if len(data) not in (1, 2):
            raise TypeError(f"expected (x, y), ([x1, x2], y) or an array, got {len(data)} items")
        return data[0], data[1] if len(data) == 2 else None

    def _targets(self, y: Tensor) -> Tensor:
        if not (y.is_floating_point() or y.is_complex()):
            return y if y.dtype == torch.bool else y.long()
        dtype = torch.promote_types(self.dtype, torch.float32)  # Half precision rounds labels.
        y = y.to(dtype.to_complex() if y.is_complex() else dtype)
        _check_finite(y, "y")
        return y

    def _inputs(self, x: Tensor, position: int, is_code: bool) -> Tensor:
        if self.machine is not None:  # It alone knows which of its sites hold whole numbers.
            self.machine.checked(x)
            return x.to(self.dtype) if x.is_floating_point() else x.long()
        if x.is_floating_point() or x.is_complex():
            x = x.to(self.dtype.to_complex() if x.is_complex() else self.dtype)
        elif is_code:
            return x.long()
        elif self.n_categories:
            return self._codes(x)
        else:
            x = x.to(self.dtype) if x.dtype == torch.bool else self._pixels_or_values(x, position)
        _check_values(x, self.embedding)
        return x

    def _codes(self, x: Tensor) -> Tensor:
        x = x.long()
        if x.numel() and self.n_categories < math.inf:
            low, high = map(int, x.aminmax())
            if low < 0 or high >= self.n_categories:
                raise ValueError(
                    f"the model takes integers from 0 to {self.n_categories - 1} as categories, but "
                    f"x runs from {low} to {high}; scale or binarize pixels first, as in "
                    "x / 255 or x > 127"
                )
        return x

    def _pixels_or_values(self, x: Tensor, position: int) -> Tensor:
        known = self.readings.get(position) or self.remembered.get(position)
        if x.dtype != torch.uint8 and known == "pixels":
            raise ValueError(
                f"the model takes uint8 pixels, divided by 255, but x is {x.dtype}; {_FIXES}"
            )
        if x.dtype != torch.uint8 or known == "values":
            self.readings[position] = "values"
            return x.to(self.dtype)
        if not known:
            self.doubtful.add(position)
        if position in self.doubtful and x.numel() and int(x.max()) >= _BRIGHT:
            self.doubtful.remove(position)
            if not self.domain and x.ndim < 3:  # Otherwise it could not be meant as counts.
                message = f"x is uint8, so it is taken for pixels and divided by 255; {_FIXES}"
                warnings.warn(message, stacklevel=1)
        self.readings[position] = "pixels"
        return x.to(self.dtype).div_(255)

    def check_pixels(self) -> None:
        """Raise if an input has been read to its end, and did not look like pixels."""
        if self.doubtful:
            raise ValueError(
                f"x is uint8, which means pixels from 0 to 255, but it stays below {_BRIGHT}; {_FIXES}"
            )


def _check_values(x: Tensor, embedding: object) -> None:
    """Raise unless every value suits the embedding that gets it."""
    rows = x.reshape(len(x), math.prod(x.shape[1:]))
    fits = not isinstance(embedding, PerInput) or rows.shape[1] == len(embedding)
    for leaf, values in leaves(embedding if fits else None, rows):
        if not values.is_floating_point() and not values.is_complex():
            continue
        if isinstance(leaf, FittedEmbedding):
            values = values.masked_fill(values.isnan(), 0)
        (low, high), domain = _check_finite(values, "x"), getattr(leaf, "domain", None)
        if domain and (low < domain[0] - 1e-6 or high > domain[1] + 1e-6):
            raise ValueError(
                f"the embedding {leaf} takes values in {list(domain)}, but x runs "
                f"from {low:.4g} to {high:.4g}; scale it first"
            )


def _are_ragged(x: Any, is_collated: bool) -> bool:
    """Return whether ``x`` lists sequences that are not to be stacked."""
    if not isinstance(x, list | tuple) or not all(np.ndim(it) for it in x):
        return False
    return is_collated or len({np.shape(it) for it in x}) > 1


def _n_categories(layers: list[nn.Module]) -> float:
    """Return how many codes the layers take: 0 for none, and infinity if that does not show."""
    first = layers[0]
    for module in (first, hints_of(first).embedding):
        if isinstance(module, Basis):
            return module.dim
    if isinstance(first, nn.Embedding | nn.EmbeddingBag):
        return first.num_embeddings
    for layer in layers:
        if any(isinstance(module, _TAKE_CODES) for module in layer.modules()):
            return math.inf
        if next(layer.parameters(), None) is not None:
            break  # What follows it gets floats.
    return 0


def _as_tensor(values: object, name: str) -> Tensor:
    if isinstance(values, Tensor):
        tensor = values.detach().to_dense()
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


def as_weights(sample_weight: object, n_samples: int) -> Tensor:
    """Return the weights of some samples, in double precision on the CPU."""
    weights = _as_tensor(sample_weight, "sample_weight").cpu().double()
    if weights.shape != (n_samples,):
        raise ValueError(
            f"sample_weight must have the shape ({n_samples},), got {tuple(weights.shape)}"
        )
    low, high = _check_finite(weights, "sample_weight")
    if low < 0 or not high:
        raise ValueError("sample_weight must not be negative, and not all weights may be zero")
    return weights


def _n_arguments(model: nn.Module) -> int:
    """Return how many positional arguments a model requires."""
    if not inspect.ismethod(model.forward):  # As in TorchScript, which shows no signature.
        return 1
    arguments = inspect.signature(model.forward).parameters.values()
    return sum(it.default is it.empty and it.kind <= it.POSITIONAL_OR_KEYWORD for it in arguments)


def _are_several(x: object, y: Tensor | None, is_collated: bool) -> bool:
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
