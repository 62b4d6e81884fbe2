"""Ports give axes an identity, so that nodes need no pointers to each other.

A result borrows the ports of its operands. Two axes are joined if their ports are partners,
whichever nodes hold them now.
"""

import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tnlib.graph.node import Node


class Port:
    """One end of an edge.

    Attributes:
        partner: The other end of its bond, if it has one.
        is_first: Whether its node is the edge's ``node1``.
        members: For an axis of a stack, the port and size of that axis on each member.
    """

    __slots__ = ("_owner", "is_first", "members", "partner")

    def __init__(self, members: tuple[tuple["Port", int], ...] = ()) -> None:
        self.partner: Port | None = None
        self.is_first = True
        self.members = members
        self._owner: weakref.ref[Node] | None = None

    @property
    def owner(self) -> "Node | None":
        """The node that made this port. Held weakly, so that copying a chain never recurses."""
        return self._owner() if self._owner else None

    @owner.setter
    def owner(self, node: "Node") -> None:
        self._owner = weakref.ref(node)

    def __getstate__(self) -> Any:
        state = {"partner": self.partner, "is_first": self.is_first, "members": self.members}
        return None, {**state, "_owner": None}

    def join(self, other: "Port") -> None:
        self.partner, other.partner = other, self
        self.is_first, other.is_first = True, False

    def release(self) -> None:
        """Leave both ends dangling."""
        for port in (self.partner, self):
            if port is not None:
                port.partner, port.is_first = None, True

    def members_meet(self, other: "Port") -> bool:
        """Return whether both are axes of stacks, whose members are joined pair by pair."""
        pairs = zip(self.members, other.members, strict=True)
        return 0 < len(self.members) == len(other.members) and all(
            mine.partner is theirs for (mine, _), (theirs, _) in pairs
        )
