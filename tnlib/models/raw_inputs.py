"""What a model needs to know of its embedding: the sizes of its vectors, and the layout of its input."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tnlib.embeddings import Channels, Embedding, FittedEmbedding, PerInput
from tnlib.embeddings.functions import check_tensor
from tnlib.errors import ShapeError
from tnlib.models.starts import InputSummary, summarize

EmbeddingLike = Callable[[Tensor], Tensor] | Sequence[Embedding]
_GRID = 1025


def as_embedding(embedding: EmbeddingLike | None, dim: int | None = None) -> Callable | None:
    """Make one module of a list. With ``dim``, its vectors are filled out to that size."""
    return PerInput(embedding, dim) if isinstance(embedding, Sequence) else embedding


def _probe(embedding: Callable) -> Tensor:
    """Return an embedding's vectors for a grid of values in [0, 1], as ``(value, dim)``."""
    tensors = [*embedding.parameters()] if isinstance(embedding, nn.Module) else []
    like = tensors[0] if tensors else torch.empty(0, device="cpu")
    with torch.no_grad():
        vectors = embedding(torch.linspace(0, 1, _GRID, device=like.device, dtype=like.dtype)[None])
    if vectors.shape[:-1] != (1, _GRID):
        raise ShapeError(f"an embedding must map (batch, n) to (batch, n, d), got {vectors.shape}")
    return vectors[0]


def embedding_dim(embedding: EmbeddingLike | None) -> int | list[int] | None:
    """Return the size of an embedding's vectors, or of each input's."""
    if (found := as_embedding(embedding)) is None:
        return None
    if isinstance(found, PerInput):
        return list(found.dims)
    return found.dim if isinstance(found, Channels | FittedEmbedding) else _probe(found).shape[-1]


def summary_of(embedding: Callable | None, dim: int | None = None) -> InputSummary:
    """Describe an embedding's vectors, filled out to ``dim``."""
    if isinstance(embedding, PerInput):
        found = {it: summary_of(it, embedding.dim) for it in embedding.groups}
        return InputSummary.of_each([found[it] for it in embedding], embedding.dims)
    if embedding is None or isinstance(embedding, Channels | FittedEmbedding):
        return InputSummary()
    if (vectors := _probe(embedding)).is_meta:
        return InputSummary()
    return summarize(nn.functional.pad(vectors, (0, dim - vectors.shape[1] if dim else 0)))


def flattened(data: Tensor, embedding: object, n_batches: int, n_inputs: int) -> Tensor:
    """Return raw input as ``(*batch, n_inputs)``, or for ``Channels`` with one more axis."""
    shape = check_tensor(data).shape
    batch, sample = shape[:n_batches], shape[n_batches:]
    wanted = (embedding.channels, n_inputs) if isinstance(embedding, Channels) else (n_inputs,)
    has_channels = len(wanted) == 1 or len(sample) < 2 or sample[0] == wanted[0]
    if not (sample and has_channels and math.prod(sample) == math.prod(wanted)):
        layout = ", ".join(["batch"] * n_batches + list(map(str, wanted)))
        hint = "" if has_channels else "; put the channels first, as with x.movedim(-1, 1)"
        expected = f"input of shape ({layout}), which the model embeds itself"
        raise ShapeError(f"expected {expected}, got {tuple(shape)}{hint}")
    data = data if sample == wanted else data.reshape(*batch, *wanted)
    return data if len(wanted) == 1 else data.mT
