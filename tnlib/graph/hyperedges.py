"""Hyperedges: one index on any number of axes, which dangle or meet in copy nodes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from tnlib.compiler.hyperedges import summed_together
from tnlib.compiler.ir import Program
from tnlib.errors import ShapeError
from tnlib.graph.axes import STACK, Axis, Port, is_batch, sizes_differ

if TYPE_CHECKING:
    from tnlib.graph.node import Node


def _is_on_copy(port: Port) -> bool:
    return port.owner is not None and port.owner.is_copy()


def joined(port: Port) -> list[Port]:
    """Return the ports that have this one's index: across its bond, and on through copy nodes."""
    found, seen = [port], {port}
    for it in found:
        others = it.owner._ports if it.owner and it.owner.is_copy() else ()
        new = dict.fromkeys(other for other in (it.partner, *others) if other and other not in seen)
        found += new
        seen.update(new)
    return found


def _is_one_index(ports: Collection[Port], is_summed: bool = True) -> bool:
    """Return whether ports all dangle, or are summed and all the ends of one bond or hyperedge."""
    if not any(port.partner for port in ports):
        return True
    found = set(joined(next(iter(ports))))
    is_whole = all(port.partner and _is_on_copy(port) for port in found.difference(ports))
    return is_summed and is_whole and found.issuperset(ports)


def check_letter(letter: str, axes: Sequence[tuple[Node, int]], is_summed: bool) -> None:
    """Raise unless an einsum may give these axes one letter, which is repeated or summed."""
    ports = [node._ports[axis] for node, axis in axes]
    first, last = ports[0], ports[-1]
    if is_summed and len(ports) == 2 and (first.partner is last or first.members_meet(last)):
        return
    names = [node._base_names[axis] for node, axis in axes]
    if all(map(is_batch, names)):
        return
    places = ", ".join(f"{node.name}[{node.axes_names[axis]}]" for node, axis in axes[:8])
    if any(is_batch(name) and name != STACK for name in names):
        raise ValueError(f"{letter!r} names both batch axes and others: {places}")
    members = [port.members for port in ports if port.members]
    sizes = [[size for _, size in port.members] for port in ports]
    is_padded = any(sizes_differ(own[0], size) for own in sizes for size in own)
    if is_padded and sizes.count(sizes[0]) < len(sizes):
        raise ShapeError(f"{letter!r} names stacks whose members differ in their sizes: {places}")
    if len(members) == len(ports) and len(set(map(len, members))) == 1:
        groups = [[port for port, _ in own] for own in zip(*members, strict=True)]
    else:
        groups = [[port] for own in members for port, _ in own]
    if not all(_is_one_index(group, is_summed) for group in (ports, *groups)):
        raise ValueError(
            f"{letter!r} names {places}, and one of those is bonded. Such a letter must be summed, "
            "and name the two ends of one bond, or all the axes that meet in a copy node"
        )


def find(program: Program, leaves: dict[int, Node]) -> list[list[Axis]]:
    """Return the hyperedges of parameters in a program, which reads these leaves as these values."""
    found, position = [], {node: i for i, node in enumerate(leaves.values())}
    weights = {it for it, node in leaves.items() if node.is_parameter() or node.is_copy()}
    for places in summed_together(program, weights):
        axes = [Axis(leaves[value], num) for value, num in places]
        ends = [axis for axis in axes if axis.node.is_parameter()]
        ports = [axis.node._ports[axis.num] for axis in ends]
        if len(ends) < 2 or any(axis.is_batch() or axis.node.shares_tensor() for axis in axes):
            continue
        # Copy nodes follow the axes that they are bonded to, and plain bonds are no hyperedges.
        copies = {axis.node for axis in axes if axis.node.is_copy()}
        wired = {port.owner for it in ports for port in joined(it) if _is_on_copy(port)}
        is_bond = any(port.partner in ports for port in ports)
        if copies <= wired and not is_bond and _is_one_index(ports):
            found.append(sorted(ends, key=lambda axis: (position[axis.node], axis.num)))
    return sorted(found, key=lambda axes: (position[axes[0].node], axes[0].num))
