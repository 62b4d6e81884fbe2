"""Edges: handles on the axes of nodes."""

from typing import TYPE_CHECKING, Any

import torch

from tnlib import graph
from tnlib.compiler.ir import DynamicDim
from tnlib.errors import ShapeError
from tnlib.graph.axes import Axis, is_batch
from tnlib.graph.ports import Port
from tnlib.graph.recorder import recorder, refuse_while_recording

if TYPE_CHECKING:
    from tnlib.graph.node import Node


class Edge:
    """An axis of a node, or the bond between two axes. ``node[axis]`` returns one.

    The edges of a result are those of its operands, so ``node1`` and ``node2`` are the nodes that
    the result was made from. Both ends of a bond compare equal.
    """

    __slots__ = ("_holder", "_port")

    def __init__(self, holder: "Node", port: Port) -> None:
        self._holder, self._port = holder, port

    def _ends(self) -> list[Port]:
        port, partner = self._port, self._port.partner
        return [port] if partner is None else [port, partner] if port.is_first else [partner, port]

    def _node_at(self, port: Port) -> "Node":
        return port.owner or self._holder

    def _axis_at(self, port: Port) -> Axis:
        node = self._node_at(port)
        return Axis(node, node._ports.index(port))

    @property
    def node1(self) -> "Node":
        return self._node_at(self._ends()[0])

    @property
    def node2(self) -> "Node | None":
        return None if self.is_dangling() else self._ends()[1].owner

    @property
    def nodes(self) -> "list[Node | None]":
        return [self.node1, self.node2]

    @property
    def axis1(self) -> Axis:
        return self._axis_at(self._ends()[0])

    @property
    def axis2(self) -> Axis | None:
        return None if self.node2 is None else self._axis_at(self._ends()[1])

    @property
    def axes(self) -> list[Axis | None]:
        return [self.axis1, self.axis2]

    @property
    def name(self) -> str:
        known = [port for port in self._ends() if port.owner or port is self._port]
        ends = [f"{self._node_at(port).name}[{self._axis_at(port).name}]" for port in known]
        return " <-> ".join([*ends, "None"][:2])

    def size(self) -> int:
        node = self._node_at(self._port)
        return node._sizes()[node._ports.index(self._port)]

    def is_dangling(self) -> bool:
        return self._port.partner is None

    def is_batch(self) -> bool:
        node = self._node_at(self._port)
        return is_batch(node._stems[node._ports.index(self._port)])

    def is_attached_to(self, node: "Node") -> bool:
        return any(port in node._ports for port in self._ends())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Edge) and other._port in self._ends()

    def __hash__(self) -> int:
        return id(self._ends()[0])

    def __repr__(self) -> str:
        return f"Edge({self.name}, size {self.size()})"

    def copy(self) -> "Edge":
        """Return another handle on the same axes. It compares equal to this one."""
        return Edge(self._holder, self._port)

    def connect(self, other: "Edge") -> "Edge":
        """Join two dangling edges; the same as ``self ^ other``."""
        return connect(self, other)

    __xor__ = connect

    def disconnect(self) -> tuple["Edge", "Edge"]:
        """Cut a bond; the same as ``self | self``."""
        return disconnect(self)

    def __or__(self, other: "Edge") -> tuple["Edge", "Edge"]:
        if other != self:
            raise ValueError(f"| needs both ends of one bond, got {self} and {other}")
        return disconnect(self)

    def change_size(self, size: int) -> None:
        """Resize the tensors at both ends: keep the leading entries, or append zeros."""
        refuse_while_recording("changing a size")
        if size < 1:
            raise ValueError(f"size must be at least 1, got {size}")
        resized: dict[Node, torch.Tensor] = {}
        for port in self._ends():
            node, axis = self._node_at(port), self._axis_at(port).num
            old = resized.get(node, node.tensor)
            if old is not None:
                widths = [0, 0] * (node.rank - 1 - axis) + [0, size - old.shape[axis]]
                resized[node] = torch.nn.functional.pad(old.detach(), widths)
        for port in self._ends():
            node, axis = self._node_at(port), self._axis_at(port).num
            node._shape = (*node._shape[:axis], size, *node._shape[axis + 1 :])
            node.network._changed()
        for node, tensor in resized.items():
            node._assign(tensor)

    def contract(self) -> "Node":
        """Contract the two nodes over this bond alone."""
        return graph.contract(self)

    def contract_(self) -> "Node":
        """Like ``contract``, but the result takes the place of the two nodes."""
        return graph.contract_(self)

    def svd(self, *args: Any, **options: Any) -> tuple["Node", "Node"]:
        """See ``tnlib.svd``."""
        return graph.svd(self, *args, **options)

    def svd_(self, *args: Any, **options: Any) -> tuple["Node", "Node"]:
        """See ``tnlib.svd_``."""
        return graph.svd_(self, *args, **options)

    def svdr(self, *args: Any, **options: Any) -> tuple["Node", "Node"]:
        """See ``tnlib.svdr``."""
        return graph.svdr(self, *args, **options)

    def svdr_(self, *args: Any, **options: Any) -> tuple["Node", "Node"]:
        """See ``tnlib.svdr_``."""
        return graph.svdr_(self, *args, **options)

    def qr(self) -> tuple["Node", "Node"]:
        return graph.qr(self)

    def qr_(self) -> tuple["Node", "Node"]:
        return graph.qr_(self)

    def rq(self) -> tuple["Node", "Node"]:
        return graph.rq(self)

    def rq_(self) -> tuple["Node", "Node"]:
        return graph.rq_(self)


def sizes_differ(a: int, b: int) -> bool:
    """Return whether two sizes are known to differ."""
    return a != b and not isinstance(a, DynamicDim) and not isinstance(b, DynamicDim)


def connect(edge1: Edge, edge2: Edge) -> Edge:
    """Join two dangling edges of equal size into a bond.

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
    """Cut a bond, and return its two dangling ends."""
    if edge.is_dangling():
        raise ValueError(f"cannot disconnect a dangling edge: {edge}")
    first, second = edge._ends()
    if active := recorder():
        active.remember(first, second)
    else:
        edge._holder.network._changed()
    first.release()
    return Edge(edge._node_at(first), first), Edge(edge._node_at(second), second)
