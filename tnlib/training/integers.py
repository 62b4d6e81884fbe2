"""What integer inputs mean: category codes, pixels, or plain values."""

import inspect
import math
import warnings

import torch
from torch import Tensor, nn

from tnlib.embeddings import Basis
from tnlib.models import BornMachine
from tnlib.modules import unwrapped
from tnlib.provenance import provenance_of
from tnlib.training.hints import hints_of

_TAKE_CODES = (Basis, BornMachine, nn.Embedding, nn.EmbeddingBag)
_BRIGHT = 64  # Pictures have a pixel at least this bright. Masks and most counts stay below.
_FIXES = "pass x / 255 for pixels, or x.float() for counts or a mask"


def _layers(model: nn.Module) -> list[nn.Module]:
    """Return the modules that a model applies in turn, without those that only reshape."""
    model = unwrapped(model)
    if inspect.getattr_static(model, "forward") is nn.Sequential.forward:
        return [layer for child in model.children() for layer in _layers(child)]
    return [] if isinstance(model, nn.Flatten | nn.Unflatten | nn.Identity) else [model]


def first_layer(model: nn.Module) -> nn.Module:
    """Return the module that gets the model's input, with at most its shape changed."""
    return next(iter(_layers(model)), model)


def n_categories(model: nn.Module) -> float:
    """Return how many codes a model takes: 0 for none, and infinity if that does not show."""
    first = first_layer(model)
    for module in (first, hints_of(first).embedding):
        if isinstance(module, Basis):
            return module.dim
    if isinstance(first, nn.Embedding | nn.EmbeddingBag):
        return first.num_embeddings
    if isinstance(first, BornMachine):
        return first.n_categories
    for layer in _layers(model):
        if any(isinstance(module, _TAKE_CODES) for module in layer.modules()):
            return math.inf
        if next(layer.parameters(), None) is not None:
            break  # What follows it gets floats.
    return 0


class IntegerReader:
    """Converts the integers of a model's inputs. Their values can be refused, but pick no meaning.

    Attributes:
        readings: By the input's position, ``"pixels"`` or ``"values"`` if it had integers.
        doubtful: The positions of uint8 inputs that nothing has yet shown to be pixels.
    """

    def __init__(self, model: nn.Module) -> None:
        self.n_categories, layer = n_categories(model), first_layer(model)
        settled = provenance_of(model).integers or provenance_of(layer).integers or []
        self.settled = dict(enumerate(settled))
        # Counts could not be meant for an embedding that takes only [0, 1].
        self.takes_counts = getattr(hints_of(layer).embedding, "domain", None) is None
        self.readings: dict[int, str] = {}
        self.doubtful: set[int] = set()

    def __call__(self, x: Tensor, position: int, dtype: torch.dtype) -> Tensor:
        if self.n_categories:
            return self._codes(x.long())
        if x.dtype == torch.bool:
            return x.to(dtype)
        settled = self.readings.get(position) or self.settled.get(position)
        if x.dtype != torch.uint8 and settled == "pixels":
            raise ValueError(
                f"the model takes uint8 pixels, divided by 255, but x is {x.dtype}; {_FIXES}"
            )
        if x.dtype != torch.uint8 or settled == "values":
            self.readings[position] = "values"
            return x.to(dtype)
        if not settled:
            self.doubtful.add(position)
        if position in self.doubtful and x.numel() and int(x.max()) >= _BRIGHT:
            self.doubtful.remove(position)
            if self.takes_counts and x.ndim < 3:
                message = f"x is uint8, so it is taken for pixels and divided by 255; {_FIXES}"
                warnings.warn(message, stacklevel=1)
        self.readings[position] = "pixels"
        return x.to(dtype).div_(255)

    def _codes(self, x: Tensor) -> Tensor:
        if x.numel() and self.n_categories < math.inf:
            low, high = map(int, x.aminmax())
            if low < 0 or high >= self.n_categories:
                raise ValueError(
                    f"the model takes integers from 0 to {self.n_categories - 1} as categories, but "
                    f"x runs from {low} to {high}; scale or binarize pixels first, as in "
                    "x / 255 or x > 127"
                )
        return x

    def check(self) -> None:
        """Raise if an input has been read to its end, and did not look like pixels."""
        if self.doubtful:
            raise ValueError(
                f"x is uint8, which means pixels from 0 to 255, but it stays below {_BRIGHT}; {_FIXES}"
            )
