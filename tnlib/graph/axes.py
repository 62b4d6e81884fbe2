"""Axes and their names."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from tnlib.compiler.ir import BatchDim
from tnlib.errors import TraceError

if TYPE_CHECKING:
    from tnlib.graph.node import Node

DEFAULT = "axis"
STACK = "stack"


class Axis:
    """A position on a node's tensor. Assign to ``name`` to rename it."""

    __slots__ = ("node", "num")

    def __init__(self, node: "Node", num: int) -> None:
        self.node, self.num = node, num

    @property
    def name(self) -> str:
        return numbered(self.node._stems)[self.num]

    @name.setter
    def name(self, name: str) -> None:
        (name,) = checked_stems([name], 1)
        if self.name == STACK:
            raise ValueError("the axis of a stack cannot be renamed")
        if is_batch(name) and not self.node[self.num].is_dangling():
            raise ValueError(f"{name!r} makes a batch axis, so disconnect {self.name!r} first")
        if not is_batch(name) and isinstance(self.node.size(self.num), BatchDim):
            raise TraceError(f"a traced batch has any size, so it cannot become the axis {name!r}")
        stems = self.node._stems
        self.node._stems = (*stems[: self.num], name, *stems[self.num + 1 :])
        if not self.node.is_resultant():
            self.node.network._changed()

    def is_batch(self) -> bool:
        return is_batch(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Axis) and (other.node, other.num) == (self.node, self.num)

    def __hash__(self) -> int:
        return hash((self.node, self.num))

    def __repr__(self) -> str:
        return f"Axis({self.num}, {self.name!r})"


AxisLike = int | str | Axis


def is_batch(name: str) -> bool:
    """Return whether an axis is a batch axis: aligned by name, never joined, free in size."""
    return "batch" in name or name == STACK


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the name of {what} must be a str, got {name!r}")
    if name.split() != [name] or "." in name:
        raise ValueError(f"the name of {what} needs a character, and no space or dot: {name!r}")
    return name


def checked_stems(names: Sequence[str] | None, rank: int) -> tuple[str, ...]:
    """Return the names that a user gave to the axes, or the defaults."""
    if names is None:
        return (DEFAULT,) * rank
    if isinstance(names, str) or len(names) != rank:
        raise ValueError(f"expected a sequence of {rank} axis names, got {names!r}")
    if STACK in names:
        raise ValueError(f"the axis name {STACK!r} is reserved for stacks")
    return tuple([check_name(name, "an axis") for name in names])


@lru_cache(maxsize=1024)
def numbered(stems: tuple[str, ...]) -> tuple[str, ...]:
    """Give repeated names the suffixes ``_0``, ``_1`` and so on, skipping those in use."""
    counts, following = Counter(stems), Counter[str]()
    names = []
    for stem in stems:
        name = stem
        while name in counts and (name != stem or counts[stem] > 1 or stem == DEFAULT):
            name = f"{stem}_{following[stem]}"
            following[stem] += 1
        names.append(name)
    return tuple(names)
