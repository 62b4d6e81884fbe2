"""Loads state dicts whose bonds have other sizes, or that are packed differently."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.graph.axes import is_batch
from tnlib.graph.storage import SHARD_PREFIX, Storage, key_for

if TYPE_CHECKING:
    from tnlib.graph.node import Node
    from tnlib.graph.registry import NodeRegistry

SHAPES = "weight_shapes"


def shape_table(network: "NodeRegistry") -> Tensor:
    """Return the shape of each packed tensor as a row, filled out with -1."""
    shapes = [network._shape_of(storage) for storage in network._packed()]
    rank = max(map(len, shapes))
    return torch.tensor([[*shape, *[-1] * (rank - len(shape))] for shape in shapes], device="cpu")


def check_shapes(network: "NodeRegistry", shapes: Mapping[Storage, Sequence[int]]) -> None:
    """Raise unless these shapes change nothing but whole bonds and batch axes."""

    def shape_of(node: "Node") -> Sequence[int]:
        return shapes.get(node._storage, node._sizes()) if node._storage else node._sizes()

    changed = [node for node in network._nodes.values() if shape_of(node) != node._sizes()]
    for node in changed:
        if len(shape_of(node)) != node.rank:
            raise ShapeError(
                f"node {node.name!r} has {node.rank} axes, got {tuple(shape_of(node))}"
            )
    for node in changed:
        for axis, port in enumerate(node._ports):
            other = port.partner.owner if port.partner else None
            wanted = node._sizes()[axis]
            if other is not None and port.partner is not None:
                wanted = shape_of(other)[other._ports.index(port.partner)]
            name, size = node.axes_names[axis], shape_of(node)[axis]
            if size != wanted and not is_batch(name):
                raise ShapeError(f"axis {name!r} of {node.name!r} needs size {wanted}, got {size}")


def adapt(network: "NodeRegistry", state: dict[str, Any], prefix: str) -> None:
    """Resize the network for ``state``, and rewrite ``state`` in the network's own packing.

    Raises:
        ValueError: If the state does not fit. The network is then unchanged.
    """
    table = state.pop(prefix + SHAPES, None)
    if network._shards.keys() - network._parameters.keys():
        if table is not None and table.tolist() != shape_table(network).tolist():
            raise ValueError("masked or parametrized weights cannot take nodes of other shapes")
        return  # They cannot be cut into nodes, and load as they are.
    owners = network._owners()
    keys = {
        storage: prefix + (key_for(node.name, True) if storage.piece else storage.key)
        for storage, node in owners.items()
    }
    incoming = {storage: state.pop(key) for storage, key in keys.items() if key in state}
    if table is not None:
        members = network._packed() or [s for s, node in owners.items() if node.is_parameter()]
        incoming.update(zip(members, _unpacked(state, prefix, table, len(members)), strict=True))
    absent = [owners[storage].name for storage in network._packed() if storage not in incoming]
    if 0 < len(absent) < len(network._packed()):
        raise ValueError(f"a packed network loads all its nodes or none; missing: {absent[:5]}")

    resized = {s: t.shape for s, t in incoming.items() if t.shape != network._shape_of(s)}
    if resized:
        check_shapes(network, resized)
        blank = {s: getattr(network, s.key).new_empty(shape) for s, shape in resized.items()}
        network._replace(blank)
        network._changed()
    for key, members in network._shards.items() if not absent else ():
        state[prefix + key] = torch.cat([incoming[storage].reshape(-1) for storage in members])
    state.update({keys[storage]: t for storage, t in incoming.items() if not storage.piece})


def _unpacked(state: dict[str, Any], prefix: str, table: Tensor, count: int) -> list[Tensor]:
    if table.ndim != 2 or len(table) != count:
        raise ValueError(f"expected the shapes of {count} nodes, got {tuple(table.shape)[:1]}")
    shapes = [[size for size in row if size >= 0] for row in table.round().long().tolist()]
    flats: list[Tensor] = []
    while (key := f"{prefix}{SHARD_PREFIX}{len(flats)}") in state:
        flats.append(state.pop(key).reshape(-1))
    sizes, stored = [math.prod(shape) for shape in shapes], sum(map(len, flats))
    if sum(sizes) != stored or 0 in sizes:
        raise ValueError(f"{SHAPES} describes {sum(sizes)} weights, but {stored} are stored")
    pieces = torch.cat(flats).split(sizes)
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
