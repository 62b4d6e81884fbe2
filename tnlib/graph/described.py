"""What a node says about itself: its shape, axes, edges and neighbours."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from tnlib.graph.axes import Axis, AxisLike, numbered
from tnlib.graph.edge import Edge
from tnlib.graph.ports import Port

if TYPE_CHECKING:
    from tnlib.graph.node import Node


class Described:
    """Looks up axes and edges by name or position."""

    _name: str
    _stems: tuple[str, ...]  # The axes' names, before repeated ones are numbered.
    _ports: tuple[Port, ...]

    @property
    def shape(self: Any) -> torch.Size:
        return torch.Size(self._sizes())

    @property
    def rank(self) -> int:
        return len(self._ports)

    def size(self: Any, axis: AxisLike | None = None) -> Any:
        """Return the shape, or the size of one axis."""
        return self.shape if axis is None else self._sizes()[self.get_axis_num(axis)]

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def axes_names(self) -> list[str]:
        return list(numbered(self._stems))

    @property
    def axes(self: Any) -> list[Axis]:
        return [Axis(self, num) for num in range(self.rank)]

    @property
    def edges(self: Any) -> list[Edge]:
        return [Edge(self, port) for port in self._ports]

    def get_axis_num(self, axis: AxisLike) -> int:
        """Return the position of an axis that is given by name, position or ``Axis``."""
        if isinstance(axis, str):
            names = numbered(self._stems)
            if axis not in names:
                problem = "several axes" if axis in self._stems else "no axis"
                raise IndexError(
                    f"node {self._name!r} has {problem} {axis!r}; its axes are {names}"
                )
            return names.index(axis)
        num, rank = axis.num if isinstance(axis, Axis) else axis, len(self._ports)
        if not -rank <= num < rank:
            raise IndexError(f"node {self._name!r} has {rank} axes, got position {num}")
        return num % rank

    def _positions(self, axes: AxisLike | Sequence[AxisLike] | None) -> tuple[int, ...]:
        if axes is None:
            return tuple(range(self.rank))
        several = [axes] if isinstance(axes, int | str | Axis) else axes
        return tuple([self.get_axis_num(axis) for axis in several])

    def get_axis(self: Any, axis: AxisLike) -> Axis:
        return Axis(self, self.get_axis_num(axis))

    def get_edge(self: Any, axis: AxisLike) -> Edge:
        return Edge(self, self._ports[self.get_axis_num(axis)])

    def __getitem__(self, axis: AxisLike | slice) -> Any:
        return self.edges[axis] if isinstance(axis, slice) else self.get_edge(axis)

    def in_which_axis(self, edge: Edge) -> Axis:
        """Return the axis at which ``edge`` is attached."""
        for port in (edge._port, edge._port.partner):
            if port in self._ports:
                return self.get_axis(self._ports.index(port))
        raise ValueError(f"{edge} is not attached to node {self._name!r}")

    def is_node1(self, axis: AxisLike | None = None) -> bool | list[bool]:
        """Return whether this node is the first end of an edge, or of each."""
        flags = [port.is_first for port in self._ports]
        return flags if axis is None else flags[self.get_axis_num(axis)]

    def neighbours(self, axis: AxisLike | None = None) -> Any:
        """Return the list of connected nodes, or the one at ``axis`` (None if it dangles)."""
        across = [port.partner.owner if port.partner else None for port in self._ports]
        if axis is not None:
            return across[self.get_axis_num(axis)]
        return [node for node in dict.fromkeys(across) if node is not None]

    def is_connected_to(self, other: "Node") -> list[tuple[Axis, Axis]]:
        """Return the pairs of axes by which the two nodes are joined."""
        return [
            (self.get_axis(num), other.get_axis(other._ports.index(port.partner)))
            for num, port in enumerate(self._ports)
            if port.partner in other._ports
        ]

    def disconnect(self, axis: AxisLike | None = None) -> None:
        """Cut the bond at ``axis``, or all bonds."""
        for edge in map(self.get_edge, self._positions(axis)):
            if not edge.is_dangling():
                edge.disconnect()

    def __repr__(self) -> str:
        axes = ", ".join(map("{}={}".format, self.axes_names, self.shape))
        return f"{type(self).__name__}({self._name!r}, {axes})"
