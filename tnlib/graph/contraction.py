"""Contractions of nodes. They leave their operands alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from tnlib.compiler import ops
from tnlib.errors import ShapeError
from tnlib.graph import copies, hyperedges
from tnlib.graph.axes import check_nodes, is_batch, numbered, sizes_differ
from tnlib.graph.recorder import Value, apply

if TYPE_CHECKING:
    from tnlib.graph.edge import Edge
    from tnlib.graph.node import Node

_NO_TIES: tuple[int, ...] = ()


class _Pattern(NamedTuple):
    """A contraction by labels. A place is the number of a node and of one of its axes."""

    op: ops.Einsum
    matches: tuple[tuple[int, int, int, int], ...]  # Two places that must agree in size.
    origins: tuple[tuple[int, int], ...]  # For each axis of the result, the first with its label.


@lru_cache(maxsize=1024)
def _pattern(output: Sequence[Hashable], *inputs: Sequence[Hashable]) -> _Pattern:
    first: dict[Hashable, tuple[int, int]] = {}
    places = [(k, (i, axis)) for i, labels in enumerate(inputs) for axis, k in enumerate(labels)]
    matches = [(*first[k], *place) for k, place in places if first.setdefault(k, place) != place]
    number = {label: i for i, label in enumerate(first)}
    *renumbered, result = [tuple(number[label] for label in labels) for labels in (*inputs, output)]
    return _Pattern(
        ops.Einsum(tuple(renumbered), result), tuple(matches), tuple(first[k] for k in output)
    )


def _contracted(name: str, nodes: Sequence[Node], pattern: _Pattern) -> Node:
    op, ties, operands = pattern.op, _NO_TIES, [node._operand(False) for node in nodes]
    sized: Sequence[Value | Node] = operands
    for node in nodes:
        if node._slot.ties:
            op, ties = copies.united(op, tuple([it._slot.ties for it in nodes]))
            sized = [it if it._slot.ties else own for it, own in zip(nodes, operands, strict=True)]
            break
    for i, axis, j, other in pattern.matches:
        size, other_size = sized[i].shape[axis], sized[j].shape[other]
        if size != other_size and sizes_differ(size, other_size):
            raise ShapeError(
                f"{nodes[i].name}[{nodes[i].axes_names[axis]}] has size {size}, "
                f"but {nodes[j].name}[{nodes[j].axes_names[other]}] has size {other_size}"
            )
    (value,) = apply(op, operands)
    names, ports = [], []
    for i, axis in pattern.origins:
        names.append(nodes[i]._base_names[axis])
        ports.append(nodes[i]._ports[axis])
    return nodes[0]._result(name, value, names, ports, ties)


def _joined_axes(node1: Node, node2: Node) -> list[tuple[int, int]]:
    pairs = []
    for i, port in enumerate(node1._ports):
        if port.partner is not None and port.partner in node2._ports:
            pairs.append((i, node2._ports.index(port.partner)))
    return [(i, j) for i, j in pairs if i < j] if node1 is node2 else pairs


@lru_cache(maxsize=1024)
def _between(
    first: tuple[str, ...], second: tuple[str, ...], pairs: tuple[tuple[int, int], ...]
) -> _Pattern:
    """Sum over pairs of axes, and align the batch axes that have the same name."""
    labels, others = range(len(first)), list(range(len(first), len(first) + len(second)))
    for i, j in pairs:
        others[j] = i
    names, batch = numbered(second), []
    for i, name in enumerate(numbered(first)):
        if is_batch(name) and name in names:
            others[names.index(name)] = i
            batch.append(i)
    rest = [label for label in labels if label not in others]
    return _pattern((*batch, *rest, *[k for k in others if k >= len(first)]), labels, tuple(others))


def _over(node1: Node, node2: Node, pairs: Sequence[tuple[int, int]], name: str) -> Node:
    pattern = _between(node1._base_names, node2._base_names, tuple(pairs))
    return _contracted(name, (node1, node2), pattern)


def _over_bonds(node1: Node, node2: Node, pairs: Sequence[tuple[int, int]]) -> Node:
    if node1 is not node2:
        return _over(node1, node2, pairs, "contract_edges")
    labels = list(range(node1.rank))
    for i, j in pairs:
        labels[j] = i
    output = [label for label in labels if labels.count(label) == 1]
    return _contracted("contract_edges", [node1], _pattern(tuple(output), tuple(labels)))


def get_shared_edges(node1: Node, node2: Node) -> list[Edge]:
    """Return the bonds between two nodes."""
    return [node1[i] for i, _ in _joined_axes(node1, node2)]


def contract_between(node1: Node, node2: Node) -> Node:
    """Sum over all bonds between two nodes; the same as ``node1 @ node2``.

    The result has their shared batch axes, then the rest of ``node1``, then the rest of ``node2``.
    ``node @ node`` traces the node's bonds with itself.
    """
    check_nodes(node1, node2)
    pairs = _joined_axes(node1, node2)
    if not pairs:
        raise ValueError(f"{node1} and {node2} share no bond; connect them, or use % for a product")
    return _over_bonds(node1, node2, pairs)


def contract_edges(edges: Sequence[Edge], node1: Node, node2: Node) -> Node:
    """Sum over only some of the bonds between two nodes."""
    check_nodes(node1, node2)
    shared = {node1[i]: (i, j) for i, j in _joined_axes(node1, node2)}
    for edge in edges:
        if edge not in shared:
            raise ValueError(f"{edge} is not a bond between {node1} and {node2}")
    return _over_bonds(node1, node2, [shared[edge] for edge in edges])


def ends_of(edge: Edge) -> tuple[Node, Node]:
    if edge.node2 is None:
        raise ValueError(f"expected a bond between two nodes, got {edge}")
    return edge.node1, edge.node2


def contract(edge: Edge) -> Node:
    """Contract the two nodes of a bond, over that bond alone."""
    return contract_edges([edge], *ends_of(edge))


def tprod(node1: Node, node2: Node) -> Node:
    """Return the outer product of unconnected nodes; the same as ``node1 % node2``.

    Batch axes of the same name are aligned, as in every other operation.
    """
    check_nodes(node1, node2)
    if _joined_axes(node1, node2):
        raise ValueError(f"% needs unconnected nodes, but {node1} and {node2} share a bond")
    return _over(node1, node2, [], "tprod")


def einsum(string: str, *nodes: Node) -> Node:
    """Contract several nodes in the cheapest order.

    Args:
        string: Such as ``"lir,bi->blr"`` or ``"ir,jr,kr->ijk"``. A letter may name any number of
            batch axes, or of axes that dangle. A summed one may instead name both ends of one
            bond, or all the axes that meet in a copy node.
        nodes: One for each term.

    Example:
        >>> import torch, tnlib as tn
        >>> a, b = [tn.randn((2, 3), axes_names=("row", "column")) for _ in range(2)]
        >>> tn.einsum("ik,jk->ij", a, b).shape
        torch.Size([2, 2])
    """
    check_nodes(*nodes)
    given, arrow, output = string.replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow or [len(term) for term in terms] != [node.rank for node in nodes]:
        ranks = [node.rank for node in nodes]
        raise ValueError(f"expected '->' and terms of lengths {ranks}, got {string!r}")
    if len(set(output)) < len(output) or not set(output) <= set("".join(terms)):
        raise ValueError(f"the output of {string!r} must be distinct letters from its terms")
    places = defaultdict(list)
    for node, term in zip(nodes, terms, strict=True):
        for axis, letter in enumerate(term):
            places[letter].append((node, axis))
    for letter, axes in places.items():
        if len(axes) > 1 or letter not in output:
            hyperedges.check_letter(letter, axes, letter not in output)
    return _contracted("einsum", nodes, _pattern(output, *terms))
