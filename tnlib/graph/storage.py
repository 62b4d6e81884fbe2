"""Where the tensors of leaf nodes live: in attributes of their network, alone or packed.

Nodes hold a ``Storage`` and look their tensor up on every use. So ``.to()``, ``functional_call``
and ``load_state_dict`` work as they do on any module.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.compiler import ops
from tnlib.kernels.dense import unpack

# Optimizers work tensor by tensor. At this size their temporaries stay in cache and off mmap,
# which makes Adam four times as fast on large models as one flat tensor would.
SHARD_SIZE = 1 << 19
SHARD_PREFIX = "weights_"


@dataclass(eq=False, slots=True)
class Storage:
    """The place of a tensor. Nodes that share a tensor share this object.

    Attributes:
        key: Name of the network's parameter or buffer.
        piece: If that is a packed parameter, the offset and shape of this tensor in it.
        n_nodes: How many nodes use it.
    """

    key: str
    piece: tuple[int, tuple[int, ...]] | None = None
    n_nodes: int = 1


class _Replaced(nn.Parameter):
    """A parameter that its model no longer uses. Optimizers read ``grad``, and so are stopped."""

    @property
    def grad(self) -> Any:  # type: ignore[override]
        raise RuntimeError(
            "this parameter has been replaced in its model (by canonicalize, by loading other "
            "sizes, or by setting a node's tensor), so training it would change nothing; "
            "build a new optimizer from model.parameters()"
        )


def as_parameter(tensor: Tensor, requires_grad: bool = True) -> nn.Parameter:
    """Return a parameter with the values of ``tensor``. One that is given is adopted as it is."""
    if isinstance(tensor, _Replaced):
        tensor.__class__ = nn.Parameter  # type: ignore[assignment]
        return tensor
    if isinstance(tensor, nn.Parameter):
        tensor.__dict__["is_shared"] = True  # Someone else may go on training it.
        return tensor
    with torch.inference_mode(False):
        values = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
        return nn.Parameter(values, requires_grad)


def retire(tensor: Tensor | None) -> None:
    """Mark a parameter as replaced."""
    if type(tensor) is nn.Parameter and not tensor.__dict__.get("is_shared"):
        tensor.__class__ = _Replaced


def shard_groups(sizes: Sequence[int]) -> list[range]:
    """Return which of the tensors with these sizes go into each shard."""
    groups, start, total = [], 0, 0
    for i, size in enumerate(sizes):
        if total and total + size > SHARD_SIZE:
            groups.append(range(start, i))
            start, total = i, 0
        total += size
    return [*groups, range(start, len(sizes))] if sizes else []


class TensorStore(nn.Module):
    """The tensors of a network."""

    def __init__(self) -> None:
        super().__init__()
        self._shards: dict[str, list[Storage]]
        self.__dict__["_shards"] = {}

    def _whole(self, key: str) -> Tensor:
        """Like ``getattr``, which is slow on modules."""
        tensor = self._parameters.get(key)
        tensor = self._buffers.get(key) if tensor is None else tensor  # type: ignore[assignment]
        return getattr(self, key) if tensor is None else tensor

    def _read(self, storage: Storage) -> Tensor:
        return piece_of(self._whole(storage.key), storage)

    def _read_all(self, storages: Iterable[Storage]) -> list[Tensor]:
        """Read many tensors, with one split for each shard so that gradients stay cheap."""
        pieces: dict[Storage, Tensor] = {}
        tensors = []
        for storage in storages:
            if storage.piece and storage not in pieces:
                views = self._pieces(
                    storage.key, partial(unpack, flat=getattr(self, storage.key)), torch.unbind
                )
                pieces.update(zip(self._shards[storage.key], views, strict=True))
            tensors.append(pieces[storage] if storage.piece else self._read(storage))
        return tensors

    def _shape_of(self, storage: Storage) -> tuple[int, ...]:
        return storage.piece[1] if storage.piece else tuple(self._whole(storage.key).shape)

    def _pieces(self, key: str, cut: Callable[..., Any], unbind: Callable[..., Any]) -> list[Any]:
        """Cut a shard into runs of pieces with one shape, and unbind those."""
        runs = [
            (len(list(run)), shape)
            for shape, run in groupby(map(self._shape_of, self._shards[key]))
        ]
        parts = cut(ops.Unpack(tuple(shape if n == 1 else (n, *shape) for n, shape in runs)))
        return [
            piece
            for part, (count, _) in zip(parts, runs, strict=True)
            for piece in ([part] if count == 1 else unbind(part, 0))
        ]

    def _put(self, name: str, tensor: Tensor, is_parameter: bool) -> str:
        """Register a tensor under a free key, and return the key."""
        key = key_for(name, is_parameter)
        while key in self._parameters or key in self._buffers:
            key += "_"
        (self._parameters if is_parameter else self._buffers)[key] = tensor  # type: ignore[assignment]
        return key

    def _take(self, storage: Storage) -> Tensor:
        """Unregister a tensor, and return it."""
        if storage.piece:
            self._unpack()
        table = self._parameters if storage.key in self._parameters else self._buffers
        return table.pop(storage.key)  # type: ignore[return-value]

    def _replace(self, tensors: Mapping[Storage, Tensor]) -> None:
        """Swap in new tensors, of any shapes. The parameters that held the old ones retire."""
        packed = {storage: tensor for storage, tensor in tensors.items() if storage.piece}
        if len(packed) == 1 and self._patch(*next(iter(packed.items()))):
            packed = {}
        if packed:
            members = self._packed()
            self._pack(dict(zip(members, self._read_all(members), strict=True)) | packed)
        for storage, tensor in tensors.items():
            if storage.key in self._buffers:
                self._buffers[storage.key] = tensor
            elif not storage.piece:
                self._swap(storage.key, tensor)

    def _swap(self, key: str, tensor: Tensor) -> None:
        old = getattr(self, key)
        if tensor is not old:
            self._parameters[key] = as_parameter(tensor, old.requires_grad)
            retire(old)

    def _patch(self, storage: Storage, tensor: Tensor) -> bool:
        """Replace one piece without packing everything again, if its shape stays."""
        if tensor.shape != self._shape_of(storage):
            return False
        flat = getattr(self, storage.key).detach().clone()
        piece_of(flat, storage).copy_(tensor.detach())
        self._swap(storage.key, flat)
        return True

    def _packed(self) -> list[Storage]:
        return [storage for members in self._shards.values() for storage in members]

    def _pack(self, tensors: Mapping[Storage, Tensor]) -> None:
        """Store these tensors, which include all packed so far, end to end in a few parameters."""
        storages, values = list(tensors), list(tensors.values())
        old_keys = dict.fromkeys(storage.key for storage in storages)
        old = [self._parameters[key] for key in old_keys if key in self._parameters]
        trainable = not old or any(p is not None and p.requires_grad for p in old)
        groups = shard_groups([tensor.numel() for tensor in values])
        with torch.inference_mode(False), torch.no_grad():
            flats = [torch.cat([values[i].reshape(-1) for i in group]) for group in groups]
        for key in old_keys:
            retire(self._parameters.pop(key, None))
        self._shards.clear()
        for number, (group, flat) in enumerate(zip(groups, flats, strict=True)):
            key, offset = f"{SHARD_PREFIX}{number}", 0
            self._parameters[key] = nn.Parameter(flat, trainable)
            self._shards[key] = [storages[i] for i in group]
            for i in group:
                storages[i].key, storages[i].piece = key, (offset, tuple(values[i].shape))
                offset += values[i].numel()

    def _unpack(self) -> None:
        raise NotImplementedError


def key_for(name: str, is_parameter: bool) -> str:
    return f"param_{name}" if is_parameter else f"node_{name}"


def piece_of(whole: Tensor, storage: Storage) -> Tensor:
    """Return the part of a parameter, or of its gradient, that ``storage`` stands for."""
    if storage.piece is None:
        return whole
    offset, shape = storage.piece
    return whole[offset : offset + math.prod(shape)].view(shape)
