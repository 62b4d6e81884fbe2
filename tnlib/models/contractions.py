"""Orders in which models contract, and transfer networks: a chain against a conjugate chain."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from itertools import groupby
from typing import Literal

from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.graph import Edge, Node
from tnlib.graph.wiring import aliases

Form = Literal["value", "unit", "log"]  # As it is, scaled to norm 1, or the logarithm of its size.


def product(nodes: Sequence[Node]) -> Node:
    """Contract nodes in this order, over every bond among them."""
    result = reduce(lambda a, b: a @ b if a.is_connected_to(b) else a % b, nodes)
    return result @ result if result.is_connected_to(result) else result


def halved(nodes: Sequence[Node]) -> Node:
    """Contract each half of a row, then the two. With many open edges, that stays small longest."""
    middle = len(nodes) // 2
    return product([halved(nodes[:middle]), halved(nodes[middle:])] if middle else nodes)


def zipped(*rails: Sequence[Node]) -> Node:
    """Contract chains of equal length that are joined site by site, from left to right."""
    return product([node for rung in zip(*rails, strict=True) for node in rung])


def ordered(node: Node, edges: Sequence[Edge]) -> Node:
    """Return a node with its batch axes first, and then these edges."""
    batch = [axis for axis in node.axes if axis.is_batch()]
    return node.permute(batch + [node.in_which_axis(edge) for edge in edges])


def transfer(ket: list[Node], bra: list[Node], traced: list[int] | None, form: Form) -> Node:
    """Sum two chains over the ``traced`` sites, or all. The ket's other inputs stay, then the bra's."""
    for site in range(len(ket)) if traced is None else traced:
        bra[site]["input"] ^ ket[site]["input"]
    edges = [edge for node in ket + bra if (edge := node["input"]).is_dangling()]
    result = ordered(zipped(ket, bra), edges) if edges else zipped(ket, bra)
    if form == "log":
        return result.log_abs()
    return result.renormalize() if form == "unit" else result


def blocks_of(
    nodes: Sequence[Node], data: Mapping[Node, Node], outputs: Collection[Node], renormalize: bool
) -> list[Node]:
    """Return a chain as its output cores, and the products of all that lies between them.

    ``data`` has the data node of each input. ``renormalize`` scales products of those to length 1.
    """
    blocks: list[Node] = []
    for is_output, group in groupby(nodes, outputs.__contains__):
        members = list(group)
        if is_output:
            blocks += members
            continue
        if members[-1].rank == 1 < members[0].rank:  # Starting at a vector costs least.
            members.reverse()
        block = members[0] @ data[members[0]] if members[0] in data else members[0]
        for node in members[1:]:
            block = block @ node @ data[node] if node in data else block @ node
        bonds = [axis for axis in block.axes if not axis.is_batch()]
        has_inputs = len(members) > 1 or members[0] in data
        blocks.append(block.renormalize(axis=bonds) if renormalize and has_inputs else block)
    return blocks


def applied(operator: list[Node] | None, blocks: Sequence[Node], outputs: Sequence[Edge]) -> Node:
    """Contract a chain, with any operator applied to its ``outputs``."""
    if operator is None:
        return ordered(product(blocks), outputs)
    _check_sites(operator, outputs)
    wanted, between, order = set(outputs), iter(operator), []
    for block, alias in zip(blocks, aliases(blocks), strict=True):
        order.append(alias)
        for axis in (axis for axis, edge in enumerate(block.edges) if edge in wanted):
            order.append(next(between))
            alias[axis] ^ order[-1]["input"]
    return ordered(product(order), [core["output"] for core in operator])


def _check_sites(operator: Sequence[Node], outputs: Sequence[Edge]) -> None:
    if len(operator) != len(outputs):
        raise ShapeError(f"expected an operator on {len(outputs)} sites, got {len(operator)}")


def marginal(
    blocks: Sequence[Node],
    outputs: Sequence[Edge],
    matrices: Tensor | Sequence[Tensor] | None,
    operator: Sequence[Node] | None,
) -> Node:
    """Return ``<chain|M|chain>`` over the ``outputs``, for each pair of samples.

    The conjugate comes first, among the batch axes and on ``M``, which is the identity, or a matrix
    at each site, or an operator with its inputs as rows.
    """
    if matrices is not None and operator is not None:
        raise ValueError("give embedding_matrices or mpo, not both")
    if matrices is not None:
        each = [matrices] * len(outputs) if isinstance(matrices, Tensor) else matrices
        operator = [Node(axes_names=("input", "output"), tensor=matrix).alias() for matrix in each]
    if operator is not None:
        _check_sites(operator, outputs)
    bra, ket = aliases(blocks, conjugate=True), aliases(blocks)
    wanted, between, order = set(outputs), iter(operator or ()), []
    for block, top, bottom in zip(blocks, bra, ket, strict=True):
        order.append(top)
        for axis, edge in zip(bottom.axes, block.edges, strict=True):
            if axis.is_batch():
                axis.name = "ket_batch"
            elif edge in wanted and operator:
                order.append(next(between))
                top[axis.num] ^ order[-1]["input"]
                order[-1]["output"] ^ bottom[axis.num]
            elif edge in wanted:
                top[axis.num] ^ bottom[axis.num]
        order.append(bottom)
    result = product(order)
    return result.permute(sorted(result.axes, key=lambda it: (it.name.startswith("ket"), it.name)))
