"""Lets a uniform chain take sequences of any length, also mixed in one batch."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from tnlib.devices import as_tensor
from tnlib.embeddings import Channels
from tnlib.embeddings.functions import check_range, check_tensor
from tnlib.errors import ShapeError
from tnlib.graph import Node, TensorNetwork
from tnlib.models.contractions import applied, blocks_of
from tnlib.models.input_weights import divided
from tnlib.models.raw_inputs import flattened
from tnlib.sizes import MOST_SITES, positive

if TYPE_CHECKING:
    from tnlib.models.mps import UMPS


def padded(sequences: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return sequences ``(length,)`` or ``(channels, length)`` as ``values`` and ``lengths``."""
    if len({check_tensor(it).shape[:-1] for it in sequences}) != 1 or not sequences[0].ndim:
        raise ShapeError("expected sequences (length,), or (channels, length) with equal channels")
    values = nn.utils.rnn.pad_sequence([it.movedim(-1, 0) for it in sequences], batch_first=True)
    lengths = torch.tensor([it.shape[-1] for it in sequences], device=values.device)
    return {"values": values.movedim(1, -1), "lengths": lengths}


def unpadded(batch: Any) -> list[Tensor]:
    """Invert ``padded``. A tensor's sequences are all whole."""
    if isinstance(batch, Tensor):
        return list(batch)
    return [it[..., :n] for it, n in zip(batch["values"], batch["lengths"].tolist(), strict=True)]


class _Ring(TensorNetwork):
    """A ring for one length. It holds no weights, and gets the cores with each call."""

    def __init__(self, length: int, dim: int, outputs: tuple[int, ...]) -> None:
        super().__init__("ring")
        self.outputs = outputs
        for position in range(length):
            Node((1, dim), ("batch", "feature"), f"data_{position}", self, data=True)

    def contract(self, shared: Tensor, own: Tensor, renormalize: bool) -> Node:
        vectors = [node.alias() for node in self.data_nodes.values()]
        kinds = [Node(axes_names=("left", "input", "right"), tensor=it) for it in (shared, own)]
        sites = range(len(vectors) + len(self.outputs))
        cores = [kinds[site in self.outputs].alias() for site in sites]
        outputs = [cores[site] for site in self.outputs]
        data = dict(zip([it for it in cores if it not in outputs], vectors, strict=True))
        for core, following in zip(cores, [*cores[1:], cores[0]], strict=True):
            core["right"] ^ following["left"]
        for core, vector in data.items():
            core["input"] ^ vector["feature"]
        edges = [core["input"] for core in outputs]
        return applied(None, blocks_of(cores, data, set(outputs), renormalize), edges)


_ring = lru_cache(maxsize=64)(_Ring)


class Sequences(NamedTuple):
    """Padded inputs ``(batch, length, ...)``, and which of them count, as ``(batch, length)``."""

    values: Tensor
    counts: Tensor


def _length(chain: "UMPS", data: Tensor) -> int | None:
    """Return the length of a batch of sequences, or None if it is nothing of that kind."""
    if not chain.takes_sequences or chain.n_batches != 1:
        return None
    if chain.embedding is None:
        return data.shape[1] if data.ndim == 3 and data.shape[2] == chain.input_dims[0] else None
    return data.shape[-1] if data.ndim == 2 + isinstance(chain.embedding, Channels) else None


def sequences_in(data: object, chain: "UMPS") -> Sequences | None:
    """Read a chain's input, unless it is of the usual kind, with one value for each site."""
    if chain.embedding is not None and isinstance(data, list | tuple):
        data = padded(data)
    if isinstance(data, Mapping):
        if data.keys() != {"values", "lengths"} or _length(chain, data["values"]) is None:
            raise ShapeError("expected a batch of padded sequences as 'values', and 'lengths'")
        x, lengths = data["values"], as_tensor(data["lengths"])
    elif isinstance(data, Tensor) and (length := _length(chain, data)) not in (
        None,
        chain.n_inputs,
    ):
        x, lengths = data, torch.tensor(length, device="cpu").expand(len(data))
    else:
        return None
    length = positive("the length of a sequence", _length(chain, x), MOST_SITES)
    if lengths.shape != x.shape[:1] or lengths.is_floating_point():
        raise ShapeError(f"lengths must be an integer for each of {len(x)} sequences")
    check_range(lengths, length, "lengths")
    values = x if chain.embedding is None else flattened(x, chain.embedding, 1, length)
    return Sequences(values, torch.arange(length, device=x.device) < lengths.to(x.device)[:, None])


def outputs_for(sequences: Sequences, chain: "UMPS") -> Tensor:
    """Return for each sequence the outputs of the ring that has grown or shrunk at its end to fit."""
    values, counts = sequences.values, sequences.counts.unsqueeze(2)
    vectors = values.masked_fill(~counts.view(*counts.shape[:2], *[1] * (values.ndim - 2)), 0)
    vectors = vectors if chain.embedding is None else chain.through_embedding(vectors)
    vectors = vectors if chain.input_weights is None else divided(vectors, chain.input_weights)
    # One more component stands for padding, and the core has the identity for it.
    vectors = torch.cat([vectors.masked_fill(~counts, 0), ~counts], 2)
    length = max(_rounded_up(counts.shape[1]), *chain.out_features, 0)
    blank = torch.eye(vectors.shape[2], dtype=vectors.dtype, device=vectors.device)[-1]
    vectors = torch.cat([vectors, blank.expand(len(vectors), length - counts.shape[1], -1)], 1)
    shared, *others = chain.read_tensors([chain.uniform_memory, *chain.out_env])
    own = others[0] if others else shared
    identity = torch.eye(len(shared), dtype=shared.dtype, device=shared.device)[:, None]
    ring = _ring(length, vectors.shape[2], tuple(chain.out_features))
    return ring(vectors, torch.cat([shared, identity], 1), own, chain.renormalize)


def _rounded_up(length: int) -> int:
    """Every length needs a plan, so there are only four between a power of two and the next."""
    step = 2 ** max(length.bit_length() - 3, 2)
    return -(-length // step) * step
