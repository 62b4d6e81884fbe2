"""Contractions of nodes. They leave their operands alone."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tnlib.errors import ShapeError
from tnlib.graph.axes import is_batch, numbered
from tnlib.graph.edge import Edge, sizes_differ
from tnlib.graph.node import Node
from tnlib.graph.recorder import apply


def check_nodes(*nodes: Any) -> None:
    for node in nodes:
        if not isinstance(node, Node):
            raise TypeError(f"expected a Node, got {type(node).__name__}")


def _contracted(
    name: str, nodes: Sequence[Node], inputs: Sequence[Sequence[int]], output: Sequence[int]
) -> Node:
    """Contract by labels. Each axis of the result is the first that has its label."""
    operands = [node._operand() for node in nodes]
    first: dict[int, tuple[Node, int, int]] = {}
    for node, operand, labels in zip(nodes, operands, inputs, strict=True):
        for axis, (label, size) in enumerate(zip(labels, operand.shape, strict=True)):
            other, other_axis, other_size = first.setdefault(label, (node, axis, size))
            if size != other_size and sizes_differ(size, other_size):
                raise ShapeError(
                    f"{other.name}[{other.axes_names[other_axis]}] has size {other_size}, "
                    f"but {node.name}[{node.axes_names[axis]}] has size {size}"
                )
    number = {label: i for i, label in enumerate(first)}
    renumbered = tuple([tuple([number[label] for label in labels]) for labels in inputs])
    (value,) = apply("einsum", operands, renumbered, tuple([number[label] for label in output]))
    origins = [first[label] for label in output]
    stems = [node._stems[axis] for node, axis, _ in origins]
    return Node._result(name, nodes[0], value, stems, [n._ports[axis] for n, axis, _ in origins])


def _joined_axes(node1: Node, node2: Node) -> list[tuple[int, int]]:
    ports = node2._ports
    pairs = [(i, ports.index(p.partner)) for i, p in enumerate(node1._ports) if p.partner in ports]
    return [(i, j) for i, j in pairs if node1 is not node2 or i < j]


def _over(node1: Node, node2: Node, pairs: Sequence[tuple[int, int]], name: str) -> Node:
    """Sum over pairs of axes, and align the batch axes that have the same name."""
    labels = list(range(node1.rank))
    others = list(range(node1.rank, node1.rank + node2.rank))
    for i, j in pairs:
        others[j] = i
    names, batch = numbered(node2._stems), []
    for i, axis_name in enumerate(numbered(node1._stems)):
        if is_batch(axis_name) and axis_name in names:
            others[names.index(axis_name)] = i
            batch.append(i)
    rest = [label for label in labels if label not in others]
    output = batch + rest + [label for label in others if label >= node1.rank]
    return _contracted(name, [node1, node2], [labels, others], output)


def _over_bonds(node1: Node, node2: Node, pairs: Sequence[tuple[int, int]]) -> Node:
    if node1 is not node2:
        return _over(node1, node2, pairs, "contract_edges")
    labels = list(range(node1.rank))
    for i, j in pairs:
        labels[j] = i
    output = [label for label in labels if labels.count(label) == 1]
    return _contracted("contract_edges", [node1], [labels], output)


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
        string: Such as ``"lir,bi->blr"``. A letter that the output lacks must name both ends of
            one bond. A repeated letter that it keeps must name batch axes.
        nodes: One for each term.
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
            places[letter].append((node._ports[axis], node._stems[axis]))
    for letter, axes in places.items():
        if letter in output:
            if len(axes) > 1 and not all(is_batch(name) for _, name in axes):
                raise ValueError(f"{letter!r} is repeated and kept, so it must name batch axes")
        elif len(axes) != 2 or not (
            axes[0][0].partner is axes[1][0] or axes[0][0].members_meet(axes[1][0])
        ):
            raise ValueError(f"{letter!r} is summed, so it must name the two ends of one bond")
    return _contracted("einsum", nodes, [list(map(ord, t)) for t in terms], list(map(ord, output)))
