"""Edges: handles on the axes of nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from tnlib.errors import ShapeError
from tnlib.graph import contraction, in_place, splits
from tnlib.graph.axes import Axis, Port, is_batch, sizes_differ
from tnlib.graph.recorder import recorder, refuse_while_recording

if TYPE_CHECKING:
    from tnlib.graph.node import Node


def connect(edge1: Edge, edge2: Edge) -> Edge:
    """Join two dangling edges of equal size into a bond; the same as ``edge1 ^ edge2``.

    All nodes connected to the second edge move into the network of the first.
    """
    if not isinstance(edge1, Edge) or not isinstance(edge2, Edge):
        raise TypeError(f"only edges can be connected, got {edge1!r} and {edge2!r}")
    first, second = edge1._port, edge2._port
    if first.partner is second:
        return edge1
    for edge in (edge1, edge2):
        if edge.is_batch() or not edge.is_dangling() or first is second:
            raise ValueError(f"only two dangling edges that are not batch edges connect: {edge}")
    if sizes_differ(edge1.size(), edge2.size()):
        raise ShapeError(f"cannot connect edges of different sizes: {edge1} and {edge2}")
    if (first.members or second.members) and not first.members_meet(second):
        raise ValueError(f"edges of stacks connect only if their members do: {edge1} and {edge2}")
    node1, node2 = edge1._node_at(first), edge2._node_at(second)
    if active := recorder():
        active.remember(first, second)
    elif not (node1.is_resultant() or node2.is_resultant()):
        node2.move_to_network(node1._network)
        node1._network._changed()
    first.join(second)
    return edge1


def disconnect(edge: Edge) -> tuple[Edge, Edge]:
    """Cut a bond, and return its two dangling ends; the same as ``edge | edge``."""
    if edge.is_dangling():
        raise ValueError(f"cannot disconnect a dangling edge: {edge}")
    first, second = edge._ends()
    if active := recorder():
        active.remember(first, second)
    else:
        edge._node.network._changed()
    first.release()
    return Edge(edge._node_at(first), first), Edge(edge._node_at(second), second)


class Edge:
    """An axis of a node, or the bond between two axes. ``node[axis]`` returns one.

    The edges of a result are those of its operands, so ``node1`` and ``node2`` are the nodes that
    the result was made from. Both ends of a bond compare equal. Methods such as ``connect``,
    ``contract`` and ``svd_`` are the functions of those names.
    """

    __slots__ = ("_node", "_port")

    def __init__(self, node: Node, port: Port) -> None:
        self._node, self._port = node, port

    def _ends(self) -> list[Port]:
        port, partner = self._port, self._port.partner
        return [port] if partner is None else [port, partner] if port.is_first else [partner, port]

    def _node_at(self, port: Port) -> Node:
        return port.owner or self._node

    def _axis_at(self, port: Port) -> Axis:
        node = self._node_at(port)
        return Axis(node, node._ports.index(port))

    @property
    def node1(self) -> Node:
        """The node at its first end."""
        return self._node_at(self._ends()[0])

    @property
    def node2(self) -> Node | None:
        """The node at its second end, or None if it dangles."""
        return None if self.is_dangling() else self._ends()[1].owner

    @property
    def nodes(self) -> list[Node | None]:
        """``[node1, node2]``."""
        return [self.node1, self.node2]

    @property
    def axis1(self) -> Axis:
        """Its axis on ``node1``."""
        return self._axis_at(self._ends()[0])

    @property
    def axis2(self) -> Axis | None:
        """Its axis on ``node2``, or None if it dangles."""
        return None if self.node2 is None else self._axis_at(self._ends()[1])

    @property
    def axes(self) -> list[Axis | None]:
        """``[axis1, axis2]``."""
        return [self.axis1, self.axis2]

    @property
    def name(self) -> str:
        """Both ends, as in ``a[right] <-> b[left]``."""
        known = [port for port in self._ends() if port.owner or port is self._port]
        ends = [f"{self._node_at(port).name}[{self._axis_at(port).name}]" for port in known]
        return " <-> ".join([*ends, "None"][:2])

    def size(self) -> int:
        """Return the size of its axis."""
        node = self._node_at(self._port)
        return node._sizes()[node._ports.index(self._port)]

    def is_dangling(self) -> bool:
        """Return whether it is joined to nothing."""
        return self._port.partner is None

    def is_batch(self) -> bool:
        """Return whether its axis is a batch axis."""
        node = self._node_at(self._port)
        return is_batch(node._base_names[node._ports.index(self._port)])

    def is_attached_to(self, node: Node) -> bool:
        """Return whether ``node`` has one of its ends."""
        return any(port in node._ports for port in self._ends())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Edge) and other._port in self._ends()

    def __hash__(self) -> int:
        return id(self._ends()[0])

    def __repr__(self) -> str:
        return f"Edge({self.name}, size {self.size()})"

    def copy(self) -> Edge:
        """Return another handle on the same axes. It compares equal to this one."""
        return Edge(self._node, self._port)

    def __or__(self, other: Edge) -> tuple[Edge, Edge]:
        if other != self:
            raise ValueError(f"| needs both ends of one bond, got {self} and {other}")
        return disconnect(self)

    def change_size(self, size: int) -> None:
        """Resize the tensors at both ends: keep the leading entries, or append zeros."""
        refuse_while_recording("changing a size")
        if size < 1:
            raise ValueError(f"size must be at least 1, got {size}")
        resized: dict[Node, torch.Tensor] = {}
        for end in map(self._axis_at, self._ends()):
            node, axis = end.node, end.num
            old = resized.get(node, node.tensor)
            if old is not None:
                widths = [0, 0] * (node.rank - 1 - axis) + [0, size - old.shape[axis]]
                resized[node] = torch.nn.functional.pad(old.detach(), widths)
            node._shape = (*node.shape[:axis], size, *node.shape[axis + 1 :])
            node.network._changed()
        for node, tensor in resized.items():
            node._assign(tensor)

    __xor__, disconnect = connect, disconnect

    def connect(self, other: Edge) -> Edge:
        """Join two dangling edges; the same as ``self ^ other``."""
        return self ^ other

    contract, contract_ = contraction.contract, in_place.contract_
    svd, svdr, qr, rq = splits.svd, splits.svdr, splits.qr, splits.rq
    svd_, svdr_, qr_, rq_ = in_place.svd_, in_place.svdr_, in_place.qr_, in_place.rq_
