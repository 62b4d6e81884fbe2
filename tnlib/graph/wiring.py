"""Wires many nodes at once, for the models that build long chains and layers of them."""

from collections.abc import Sequence
from itertools import pairwise

from tnlib.graph.node import Node


def join_chain(nodes: Sequence[Node], right: int, left: int) -> None:
    """Join axis ``right`` of each node to axis ``left`` of the next.

    Unlike ``^`` it checks nothing: the nodes must be new, of one network, and of matching sizes.
    """
    for a, b in pairwise(nodes):
        a._ports[right].join(b._ports[left])


def aliases(nodes: Sequence[Node], conjugate: bool = False) -> list[Node]:
    """Return an alias of each node, joined among themselves as the nodes are, and to nothing else."""
    copies = [(node.conj() if conjugate else node).alias() for node in nodes]
    ports = {
        old: new
        for node, copy in zip(nodes, copies, strict=True)
        for old, new in zip(node._ports, copy._ports, strict=True)
    }
    for old, new in ports.items():
        if old.is_first and old.partner in ports:
            new.join(ports[old.partner])
    return copies
