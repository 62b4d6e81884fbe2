"""Where the tensors of leaf nodes live: in attributes of their network, alone or packed.

Nodes hold a ``Slot`` and look their tensor up on every use. So ``.to()``, ``functional_call``
and ``load_state_dict`` work as they do on any module.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, NoReturn, TypeGuard

import torch
from torch import Tensor, nn

from tnlib.compiler import ops
from tnlib.errors import ShapeError
from tnlib.graph.axes import is_batch
from tnlib.graph.hyperedges import joined
from tnlib.kernels.dense import unpack

if TYPE_CHECKING:
    from tnlib.graph.network import TensorNetwork
    from tnlib.graph.node import Node

# Optimizers work tensor by tensor. At this size their temporaries stay in cache and off mmap,
# which makes Adam four times as fast on large models as one flat tensor would.
SHARD_SIZE = 1 << 19
_SHARD, SHAPES = "weights_", "weight_shapes"  # Keys in a state dict.

Place = tuple[int, tuple[int, ...]]  # An offset in a shard, and a shape.


@dataclass(eq=False, slots=True)
class Slot:
    """Where a tensor is kept. Nodes that share a tensor share this object.

    Attributes:
        key: Name of the network's parameter or buffer. Empty while there is no tensor.
        piece: If that parameter is a shard of a packed network, the tensor's place in it.
        n_nodes: How many nodes use it.
        ties: If it holds only a diagonal, the axis of that for each of the node's; see ``copies``.
        copy_rank: The number of axes, if it began as a copy node's. It can then take a diagonal.
    """

    key: str = ""
    piece: Place | None = None
    n_nodes: int = 1
    ties: tuple[int, ...] = ()
    copy_rank: int = 0


class _Replaced(nn.Parameter):
    """A parameter that its model no longer uses. Optimizers read ``grad``, and so are stopped."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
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


def attribute(module: nn.Module, name: str) -> Tensor:
    """Like ``getattr``, which is slow for parameters."""
    parameter = module._parameters.get(name)
    return getattr(module, name) if parameter is None else parameter


def piece_of(whole: Tensor, place: Place | None) -> Tensor:
    """Return a node's part of a parameter, or of its gradient."""
    if place is None:
        return whole
    offset, shape = place
    return whole[offset : offset + math.prod(shape)].view(shape)


def key_for(node: "Node") -> str:
    return f"param_{node._name}" if node.is_parameter() else f"node_{node._name}"


def is_network(thing: object) -> "TypeGuard[TensorNetwork]":
    return isinstance(thing, nn.Module) and isinstance(thing.__dict__.get("_storage"), Storage)


class Storage:
    """Keeps the tensors of a network's leaves in its parameters and buffers.

    Attributes:
        shards: The key of each flat parameter, and the slots that lie end to end in it.
    """

    def __init__(self, network: "TensorNetwork") -> None:
        self.network = network
        self.shards: dict[str, list[Slot]] = {}

    def whole(self, slot: Slot) -> Tensor:
        return attribute(self.network, slot.key)

    def read(self, slot: Slot) -> Tensor:
        whole = attribute(self.network, slot.key)
        return piece_of(whole, slot.piece) if slot.piece else whole

    def read_all(self, slots: Sequence[Slot]) -> list[Tensor]:
        """Read many tensors, with one split for each shard so that gradients stay cheap."""
        pieces: dict[Slot, Tensor] = {}
        for slot in slots:
            if slot.piece and slot not in pieces:
                pieces |= self.cut(slot, partial(unpack, flat=self.whole(slot)), torch.unbind)
        return [pieces[slot] if slot.piece else self.whole(slot) for slot in slots]

    def cut[T](
        self, member: Slot, split: Callable[..., Iterable[T]], unbind: Callable[[T], Iterable[T]]
    ) -> dict[Slot, T]:
        """Split the shard of a slot into runs of pieces with one shape, and unbind those."""
        slots = self.shards[member.key]
        runs = [(len(list(run)), shape) for shape, run in groupby(map(self.shape_of, slots))]
        parts = split(ops.Unpack(tuple(shape if n == 1 else (n, *shape) for n, shape in runs)))
        pieces: list[T] = []
        for part, (n, _) in zip(parts, runs, strict=True):
            pieces += [part] if n == 1 else unbind(part)
        return dict(zip(slots, pieces, strict=True))

    def shape_of(self, slot: Slot) -> tuple[int, ...]:
        if slot.piece:
            return slot.piece[1]
        return tuple(self.whole(slot).shape) * (len(slot.ties) or 1)

    def owners(self) -> dict[Slot, "Node"]:
        """Return the first node that uses each tensor."""
        owners: dict[Slot, Node] = {}
        for node in self.network._nodes.values():
            if node._slot.key:
                owners.setdefault(node._slot, node)
        return owners

    def packed_slots(self) -> list[Slot]:
        return [slot for slots in self.shards.values() for slot in slots]

    def put(self, node: "Node", tensor: Tensor) -> None:
        """Register a tensor, as it is, under a free key for the slot of a node."""
        key, parameters, buffers = key_for(node), self.network._parameters, self.network._buffers
        while key in parameters or key in buffers:
            key += "_"
        (parameters if node.is_parameter() else buffers)[key] = tensor  # type: ignore[assignment]
        slot, is_diagonal = node._slot, tensor.ndim == 1 < len(node._ports)
        slot.key, slot.piece, slot.copy_rank = key, None, len(node._ports) if is_diagonal else 0
        slot.ties = (0,) * slot.copy_rank

    def take(self, slot: Slot) -> Tensor:
        """Unregister a tensor, and return it."""
        if slot.piece:
            self.unpack()
        tensor, parameters = self.whole(slot), self.network._parameters
        del (parameters if slot.key in parameters else self.network._buffers)[slot.key]
        slot.key = ""
        return tensor

    def release(self, node: "Node") -> None:
        """Give a node an empty slot of its own."""
        slot = node._slot
        if slot.key:
            node._shape = self.shape_of(slot)
            if slot.n_nodes == 1:
                retire(self.take(slot))
        node._slot, slot.n_nodes = Slot(), slot.n_nodes - 1
        self.network._changed()

    def assign(self, node: "Node", tensor: Tensor) -> None:
        """Give a leaf, and those that share its slot, a new tensor."""
        slot, is_alike = node._slot, (tensor.dtype, tensor.device) == (node.dtype, node.device)
        if not slot.key:
            self.put(node, as_parameter(tensor) if node.is_parameter() else tensor)
        elif slot.piece and (isinstance(tensor, nn.Parameter) or not is_alike):
            self.unpack()
            self._swap(slot, tensor)
        else:
            self.replace({slot: tensor})
        if not is_alike:  # contract() may have asked the node for these.
            self.network._changed()

    def replace(self, tensors: Mapping[Slot, Tensor]) -> None:
        """Swap in new tensors, of any shapes. The parameters that held the old ones retire."""
        packed = [slot for slot in tensors if slot.piece]
        if len(packed) == 1 and tensors[packed[0]].shape == self.shape_of(packed[0]):
            flat = self.whole(packed[0]).detach().clone()  # The other shards can stay.
            piece_of(flat, packed[0].piece).copy_(tensors[packed[0]].detach())
            self._swap(packed[0], flat)
        elif packed:
            slots = self.packed_slots()
            pairs = zip(slots, self.read_all(slots), strict=True)
            self.pack({slot: tensors.get(slot, old) for slot, old in pairs})
        for slot, tensor in tensors.items():
            if not slot.piece:
                self._swap(slot, tensor)

    def _swap(self, slot: Slot, tensor: Tensor) -> None:
        old = self.whole(slot)
        if slot.key in self.network._buffers:
            self.network._buffers[slot.key] = tensor
            if (tensor.ndim == 1) != (old.ndim == 1):
                slot.ties = (0,) * slot.copy_rank if tensor.ndim == 1 else ()
                self.network._changed()
        elif tensor is not old:
            self.network._parameters[slot.key] = as_parameter(tensor, old.requires_grad)
            retire(old)

    def pack(self, tensors: Mapping[Slot, Tensor]) -> None:
        """Store these tensors, which include all packed so far, end to end in a few parameters."""
        parameters, keys = self.network._parameters, {slot.key for slot in tensors}
        old = [it for key, it in parameters.items() if key in keys and it is not None]
        trainable = not old or any(parameter.requires_grad for parameter in old)
        shards: list[dict[Slot, Place]] = []
        offset = 0
        for slot, tensor in tensors.items():
            if not shards or offset + tensor.numel() > SHARD_SIZE:
                shards, offset = [*shards, {}], 0
            shards[-1][slot] = offset, tuple(tensor.shape)
            offset += tensor.numel()
        with torch.inference_mode(False), torch.no_grad():
            flats = [torch.cat([tensors[slot].reshape(-1) for slot in shard]) for shard in shards]
        for key in keys:
            retire(parameters.pop(key, None))
        self.shards = {f"{_SHARD}{number}": list(shard) for number, shard in enumerate(shards)}
        for key, shard, flat in zip(self.shards, shards, flats, strict=True):
            parameters[key] = nn.Parameter(flat, trainable)
            for slot, place in shard.items():
                slot.key, slot.piece = key, place

    def unpack(self) -> None:
        slots, owners = self.packed_slots(), self.owners()
        for slot, tensor in zip(slots, self.read_all(slots), strict=True):
            self.put(owners[slot], as_parameter(tensor, self.whole(slot).requires_grad))
        for key in self.shards:
            retire(self.network._parameters.pop(key))
        self.shards = {}
        self.network._changed()

    def parameter_slots(self) -> list[Slot]:
        return [slot for slot, node in self.owners().items() if node.is_parameter()]

    def loose_parameters(self) -> list[Tensor]:
        """Return the tensor of each parameter node of a network that is not packed."""
        return [self.whole(slot) for slot in self.parameter_slots()]

    @contextmanager
    def packed_meanwhile(self) -> Iterator[None]:
        """Pack, and afterwards put the same parameters back, with the values that they have then."""
        parameters, slots = self.network._parameters, self.parameter_slots()
        before, keys = dict(parameters), [slot.key for slot in slots]
        loose = self.loose_parameters()
        self.pack(dict(zip(slots, loose, strict=True)))
        held = [it.data for it in loose]
        for parameter, piece in zip(loose, self.read_all(slots), strict=True):
            # They are not retired, and code that reads or writes them reaches the packed values.
            parameter.__class__, parameter.data = nn.Parameter, piece.detach()
        self.network._changed()
        try:
            yield
        finally:
            for parameter, values in zip(loose, held, strict=True):
                parameter.data = values.copy_(parameter.data)
            for slot, key in zip(slots, keys, strict=True):
                slot.key, slot.piece = key, None
            parameters.clear()
            parameters.update(before)
            self.shards = {}
            self.network._changed()

    def resized_copies(self, shapes: Mapping[Slot, Sequence[int]]) -> dict[Slot, Tensor]:
        """Return new diagonals for the copy nodes whose neighbours take other sizes."""
        diagonals = {}
        for node in self.network._nodes.values():
            for port in joined(node._ports[0]) if node._slot.ties else ():
                if (other := port.owner) and len(shapes.get(other._slot, ())) == other.rank:
                    size = shapes[other._slot][other._ports.index(port)]
                    if size != node.size(0):
                        diagonals[node._slot] = self.whole(node._slot).new_ones(size)
        return diagonals

    def check_shapes(self, shapes: Mapping[Slot, Sequence[int]]) -> None:
        """Raise unless these shapes change nothing but whole bonds, hyperedges and batch axes."""
        shapes = {
            slot: (*shape,) * slot.copy_rank if slot.copy_rank and len(shape) == 1 else shape
            for slot, shape in shapes.items()
        }
        new = {node: shapes.get(node._slot, node._sizes()) for node in self.network._nodes.values()}
        changed = [node for node, shape in new.items() if shape != node._sizes()]
        for node in changed:
            if len(new[node]) != node.rank:
                raise ShapeError(f"node {node.name!r} has {node.rank} axes, got {tuple(new[node])}")
        hyperedges = cache(self.network.hyperedges)
        for node in changed:
            axes = zip(node._ports, node.axes_names, node._sizes(), new[node], strict=True)
            for port, name, need, size in axes:
                if port.partner and (other := port.partner.owner):
                    need = new.get(other, other._sizes())[other._ports.index(port.partner)]
                elif size != need and not is_batch(name):
                    for ends in (it for it in hyperedges() if node.get_axis(name) in it):
                        sizes = {new[end.node][end.num] for end in ends}
                        need = min(sizes - {size}, default=size)
                if size != need and not is_batch(name):
                    raise ShapeError(
                        f"axis {name!r} of {node.name!r} needs size {need}, got {size}"
                    )

    def _shape_table(self) -> list[list[int]]:
        """Return the shape of each packed tensor as a row, filled out with -1."""
        shapes = [self.shape_of(slot) for slot in self.packed_slots()]
        rank = max(map(len, shapes))
        return [[*shape, *[-1] * (rank - len(shape))] for shape in shapes]

    def save(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add to a state dict what it takes to cut the shards into nodes."""
        if self.shards:
            state[prefix + SHAPES] = torch.tensor(self._shape_table(), device="cpu")

    def adapt(self, state: dict[str, Tensor], prefix: str) -> None:
        """Resize the network for a state dict, and rewrite that in the network's own packing.

        Raises:
            ValueError: If the state does not fit. The network is then unchanged.
        """
        table, owners, packed = (
            state.pop(prefix + SHAPES, None),
            self.owners(),
            self.packed_slots(),
        )
        if self.shards.keys() - self.network._parameters.keys():
            if table is not None and table.tolist() != self._shape_table():
                raise ValueError("masked or parametrized weights cannot take nodes of other shapes")
            return  # They cannot be cut into nodes, and load as they are.
        keys = {it: prefix + (key_for(node) if it.piece else it.key) for it, node in owners.items()}
        incoming = {slot: state.pop(key) for slot, key in keys.items() if key in state}
        if table is not None:
            slots = packed or self.parameter_slots()
            incoming.update(zip(slots, _unpacked(state, prefix, table, len(slots)), strict=True))
        absent = [owners[slot].name for slot in packed if slot not in incoming]
        if 0 < len(absent) < len(packed):
            raise ValueError(f"a packed network loads all its nodes or none; missing: {absent[:5]}")

        incoming |= {it: _diagonal_if_copy(new) for it, new in incoming.items() if it.copy_rank}
        held = {it: self.shape_of(it) if it.piece else self.whole(it).shape for it in incoming}
        resized = {it: new.shape for it, new in incoming.items() if new.shape != held[it]}
        if resized:
            self.check_shapes(resized)
            self.replace({it: self.whole(it).new_empty(shape) for it, shape in resized.items()})
            self.network._changed()
        for key, slots in self.shards.items() if not absent else ():
            state[prefix + key] = torch.cat([incoming[slot].reshape(-1) for slot in slots])
        state.update({keys[slot]: tensor for slot, tensor in incoming.items() if not slot.piece})


def _diagonal_if_copy(tensor: Tensor) -> Tensor:
    """Return only the diagonal of a copy node that was saved with all its entries."""
    if tensor.ndim < 2 or len(set(tensor.shape)) > 1:
        return tensor
    diagonal = tensor[(torch.arange(len(tensor), device=tensor.device),) * tensor.ndim]
    return diagonal if (diagonal == 1).all() and (tensor != 0).sum() == len(tensor) else tensor


def _unpacked(state: dict[str, Tensor], prefix: str, table: Tensor, count: int) -> list[Tensor]:
    """Take the shards out of a state dict, and cut them by its table of shapes."""
    if table.ndim != 2 or len(table) != count:
        raise ValueError(f"expected the shapes of {count} nodes, got {tuple(table.shape)[:1]}")
    shapes = [[size for size in row if size >= 0] for row in table.round().long().tolist()]
    flats: list[Tensor] = []
    while (key := f"{prefix}{_SHARD}{len(flats)}") in state:
        flats.append(state.pop(key).reshape(-1))
    sizes, stored = [math.prod(shape) for shape in shapes], sum(map(len, flats))
    if sum(sizes) != stored or 0 in sizes:
        raise ValueError(f"{SHAPES} describes {sum(sizes)} weights, but {stored} are stored")
    pieces = torch.cat(flats).split(sizes)
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
