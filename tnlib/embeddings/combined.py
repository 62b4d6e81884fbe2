"""Embeddings that are made of others: one for each input, or one for each channel of an input."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from tnlib.arguments import arguments_of, saved
from tnlib.compiler.layouts import IndexTable
from tnlib.embeddings.fitted import Categories, FittedEmbedding, QuantileSpline
from tnlib.embeddings.fixed import AddOnes, Basis, Embedding, Fourier, Legendre, Poly, Unit
from tnlib.embeddings.functions import MOST_COMPONENTS, check_tensor, refuse_in_graph
from tnlib.errors import ShapeError
from tnlib.kernels.dense import indices
from tnlib.kernels.modes import can_read
from tnlib.sizes import MOST_SITES, positive

Function = Callable[[Tensor], Tensor]
_VALUES_TO_FIT = 10**7
_BUILT_IN = (AddOnes, Basis, Categories, Fourier, Legendre, Poly, QuantileSpline, Unit)


class Channels(nn.Module):
    """For inputs that are vectors, such as RGB pixels, or the channels of a series at one time.

    It maps ``(..., channels)`` to 1, followed by the other components of each channel's embedding.
    A model with it takes ``(batch, channels, *positions)``, as torch's convolutions do, or that
    flattened.

    Args:
        channels: The size of an input.
        embedding: That of each channel. By default ``AddOnes()``.

    Example:
        >>> Channels(2, Poly(2))(torch.tensor([2.0, 3.0]))
        tensor([1., 2., 4., 3., 9.])
    """

    def __init__(self, channels: int, embedding: Embedding | None = None) -> None:
        super().__init__()
        if not isinstance(embedding, Embedding | None):
            raise TypeError(
                f"expected an Embedding for the channels, got {type(embedding).__name__}"
            )
        self.channels, self.embedding = positive("channels", channels), embedding or AddOnes()
        self._n_constants = int(
            isinstance(self.embedding, Poly | Fourier | Legendre | FittedEmbedding)
        )
        size = 1 + channels * (self.embedding.dim - self._n_constants)
        self.dim = positive("the number of components", size, MOST_COMPONENTS)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., channels)`` to ``(..., dim)``."""
        if check_tensor(x).shape[-1:] != (self.channels,):
            raise ShapeError(f"expected input (..., {self.channels}), got {tuple(x.shape)}")
        features = self.embedding(x)[..., self._n_constants :].flatten(-2)
        return nn.functional.pad(features, (1, 0), value=1.0)

    def extra_repr(self) -> str:
        return f"channels={self.channels}"


class PerInput(nn.Module):
    """An embedding for each input. A model makes one of a list that it gets as ``embedding=``.

    Inputs with equal embeddings are embedded together, by the first of those. Here ``Basis`` takes
    whole numbers of any dtype, as the columns of a table share one.

    Args:
        embeddings: An ``Embedding`` for each input.
        dim: Fills every vector out with zeros to this size, for a tree or a grid.
    """

    saved_arguments = saved("dim", embeddings=list)

    def __init__(self, embeddings: Sequence[Embedding], dim: int | None = None) -> None:
        super().__init__()
        positive("the number of embeddings", len(embeddings), MOST_SITES)
        found: dict[object, list[int]] = {}
        for position, it in enumerate(embeddings):
            if not isinstance(it, Embedding):
                raise TypeError(
                    f"embedding {position} must be an Embedding, got {type(it).__name__}"
                )
            found.setdefault(_key(it), []).append(position)
        self.positions, self.dim = list(found.values()), dim
        self.groups = nn.ModuleList(embeddings[own[0]] for own in self.positions)
        self.dims = [it.dim if dim is None else dim for it in embeddings]
        if dim is not None and (widest := max(it.dim for it in embeddings)) > dim:
            raise ShapeError(f"an embedding has {widest} components, but inputs have {dim}")
        order = np.concatenate(self.positions)
        self._order, self._places = IndexTable(order), IndexTable(order.argsort())

    def __len__(self) -> int:
        return len(self.dims)

    def __iter__(self) -> Iterator[nn.Module]:
        pairs = zip(self.groups, self.positions, strict=True)
        grouped = [embedding for embedding, own in pairs for _ in own]
        return (grouped[place] for place in self._places.array)

    def _by_group(self, x: Tensor) -> Iterator[tuple[nn.Module, Tensor]]:
        if check_tensor(x).shape[-1:] != (len(self),):
            raise ShapeError(f"expected input (..., {len(self)}), got {tuple(x.shape)}")
        x = x if len(self.groups) == 1 else x.index_select(-1, indices(self._order, x.device))
        parts = x.split(list(map(len, self.positions)), -1)
        for embedding, values in zip(self.groups, parts, strict=True):
            yield embedding, _codes(values) if isinstance(embedding, Basis) else values

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        """Map ``(*batch, n_inputs)`` to ``(*batch, n_inputs, dim)``, or to a list if sizes differ."""
        found = [embedding(values) for embedding, values in self._by_group(x)]
        if x.is_floating_point():
            found = [it if it.is_floating_point() else it.to(x.dtype) for it in found]
        if self.dim is not None:
            found = [nn.functional.pad(it, (0, self.dim - it.shape[-1])) for it in found]
        if len(found) == 1:
            return found[0]
        if len(set(self.dims)) == 1:
            return torch.cat(found, -2).index_select(-2, indices(self._places, x.device))
        vectors = [vector for group in found for vector in group.unbind(-2)]
        return [vectors[place] for place in self._places.array.tolist()]


def _key(embedding: Embedding) -> object:
    """Return what equal embeddings have in common. One that may hold anything equals only itself."""
    if type(embedding) not in _BUILT_IN or (
        isinstance(embedding, FittedEmbedding) and embedding.n_inputs
    ):
        return embedding
    return type(embedding), *arguments_of(embedding).values()


def _codes(values: Tensor) -> Tensor:
    message = "among several embeddings, Basis takes whole numbers, and no NaN"
    if not can_read(values):
        refuse_in_graph(values % 1 != 0, message)
    elif (values % 1 != 0).any():
        raise ValueError(message)
    return values.long()


def leaves(embedding: object, values: Tensor) -> Iterator[tuple[object, Tensor]]:
    """Yield the embeddings that one is made of, each with the values that it gets."""
    if isinstance(embedding, PerInput):
        yield from embedding._by_group(values)
    elif isinstance(embedding, Channels):
        yield embedding.embedding, values.flatten(0, -2)
    else:
        yield embedding, values


def fit_new(embedding: object, values: Tensor, weights: ArrayLike | None = None) -> None:
    """Fit the parts of an embedding that are still new, to ``(sample, input)`` or with channels."""
    for leaf, own in leaves(embedding, values):
        if isinstance(leaf, FittedEmbedding) and not leaf.n_inputs:
            leaf.fit(own, weights)


def n_samples_to_fit(n_inputs: int) -> int:
    """Return how many samples to fit an embedding to, at most."""
    return max(256, _VALUES_TO_FIT // n_inputs)


def unfitted(module: object) -> list[FittedEmbedding]:
    """Return the embeddings in a module that are still to be fitted."""
    modules = module.modules() if isinstance(module, nn.Module) else ()
    return [it for it in modules if isinstance(it, FittedEmbedding) and not it.n_inputs]
