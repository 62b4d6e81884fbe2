"""Axes, their names, and the ports that give them an identity.

A result borrows the ports of its operands. Two axes are joined if their ports are partners,
whichever nodes hold them now, so nodes need no pointers to each other.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, TypeGuard

from tnlib.compiler.ir import BatchDim, DynamicDim
from tnlib.errors import TraceError

if TYPE_CHECKING:
    from tnlib.graph.node import Node

DEFAULT = "axis"
STACK = "stack"


class AbstractNode:
    """The base of all nodes. By it, the layers below ``Node`` recognize one."""


def is_node(thing: object) -> "TypeGuard[Node]":
    return isinstance(thing, AbstractNode)


def check_nodes(*nodes: object) -> None:
    for node in nodes:
        if not isinstance(node, AbstractNode):
            raise TypeError(f"expected a Node, got {type(node).__name__}")


@dataclass(eq=False, slots=True)
class Port:
    """One end of an edge.

    Attributes:
        members: For an axis of a stack, the port and size of that axis on each member.
        partner: The other end of its bond, if it has one.
        is_first: Whether its node is the edge's ``node1``.
        owner_ref: The node that made it. Held weakly, so that copying a chain never recurses.
    """

    members: tuple[tuple["Port", int], ...] = ()
    partner: "Port | None" = None
    is_first: bool = True
    owner_ref: "weakref.ref[Node] | None" = None

    @property
    def owner(self) -> "Node | None":
        return self.owner_ref() if self.owner_ref else None

    def __getstate__(self) -> object:
        return None, {name: getattr(self, name) for name in self.__slots__} | {"owner_ref": None}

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


@dataclass(slots=True, unsafe_hash=True)
class Axis:
    """Position ``num`` on the tensor of ``node``."""

    node: "Node"
    num: int

    @property
    def name(self) -> str:
        """Its name. Assigning renames the axis, and decides whether it is a batch axis."""
        return numbered(self.node._base_names)[self.num]

    @name.setter
    def name(self, name: str) -> None:
        (name,) = checked_names([name], 1)
        if self.name == STACK:
            raise ValueError("the axis of a stack cannot be renamed")
        if is_batch(name) and not self.node[self.num].is_dangling():
            raise ValueError(f"{name!r} makes a batch axis, so disconnect {self.name!r} first")
        if not is_batch(name) and isinstance(self.node.size(self.num), BatchDim):
            raise TraceError(f"a traced batch has any size, so it cannot become the axis {name!r}")
        names = self.node._base_names
        self.node._base_names = (*names[: self.num], name, *names[self.num + 1 :])
        if not self.node.is_resultant():
            self.node.network._changed()

    def is_batch(self) -> bool:
        """Return whether operations align this axis by name, and its size is free."""
        return is_batch(self.name)

    def __repr__(self) -> str:
        return f"Axis({self.num}, {self.name!r})"


AxisLike = int | str | Axis
Axes = AxisLike | Sequence[AxisLike] | None


def sizes_differ(a: int, b: int) -> bool:
    """Return whether two sizes are known to differ."""
    return a != b and not isinstance(a, DynamicDim) and not isinstance(b, DynamicDim)


def is_batch(name: str) -> bool:
    """Return whether an axis is a batch axis: aligned by name, never joined, free in size."""
    return "batch" in name or name == STACK


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the name of {what} must be a str, got {name!r}")
    if name.split() != [name] or "." in name:
        raise ValueError(f"the name of {what} needs a character, and no space or dot: {name!r}")
    return name


def checked_names(names: Sequence[str] | None, rank: int) -> tuple[str, ...]:
    """Return the names that a user gave to the axes, or the defaults."""
    if names is None:
        return (DEFAULT,) * rank
    if isinstance(names, str) or len(names) != rank:
        raise ValueError(f"expected a sequence of {rank} axis names, got {names!r}")
    if STACK in names:
        raise ValueError(f"the axis name {STACK!r} is reserved for stacks")
    return tuple([check_name(name, "an axis") for name in names])


@lru_cache(maxsize=1024)
def numbered(bases: tuple[str, ...]) -> tuple[str, ...]:
    """Give repeated names the suffixes ``_0``, ``_1`` and so on, skipping those in use."""
    counts, following = Counter(bases), Counter[str]()
    names = []
    for base in bases:
        name = base
        while name in counts and (name != base or counts[base] > 1 or base == DEFAULT):
            name = f"{base}_{following[base]}"
            following[base] += 1
        names.append(name)
    return tuple(names)
