"""Operations that rewrite the network. Their results are detached leaves, and not parameters.

Each computes its result before it changes anything, so a failure leaves the network as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tnlib.graph import contraction, operations, splits
from tnlib.graph.axes import AxisLike, Port, check_nodes
from tnlib.graph.recorder import refuse_while_recording
from tnlib.graph.splits import Pair

if TYPE_CHECKING:
    from tnlib.graph.edge import Edge
    from tnlib.graph.node import Node


def _check(*nodes: Node) -> None:
    refuse_while_recording("an in-place operation")
    check_nodes(*nodes)
    for node in nodes:
        if node.network._nodes.get(node.name) is not node:
            raise ValueError(f"in-place operations need nodes of a network, and {node} is none")


def _substitute(old: Sequence[Node], new: Sequence[Node], name: str) -> None:
    network = old[0].network
    for node in dict.fromkeys(old):
        network._remove(node)
        node._own([Port() for _ in node._ports])
    taken: set[Port] = set()
    for node in new:
        # Batch axes go to both halves of a split, and a port can have only one owner.
        node._ports = tuple([Port() if port in taken else port for port in node._ports])
        taken.update(node._ports)
        node._become_leaf(name, network)


def _update(node: Node, result: Node) -> None:
    """Give a leaf the values of ``result``. It stays the same object."""
    tensor = result.require_tensor().detach().contiguous().clone()
    node.unset_tensor()
    if node.is_parameter():
        node.parameterize(False)
    node._shape = tuple(tensor.shape)
    node._assign(tensor)


def permute_(node: Node, axes: Sequence[AxisLike]) -> Node:
    """Reorder a node's axes, and return it."""
    _check(node)
    result = operations.permute(node, axes)
    _update(node, result)
    node._base_names, node._ports = result._base_names, result._ports
    return node


def contract_between_(node1: Node, node2: Node) -> Node:
    """Replace two nodes by their contraction."""
    _check(node1, node2)
    result = contraction.contract_between(node1, node2)
    _substitute([node1, node2], [result], "contract_edges_ip")
    return result


def contract_(edge: Edge) -> Node:
    """Replace the two nodes of a bond by their contraction over it."""
    nodes = contraction.ends_of(edge)
    _check(*nodes)
    result = contraction.contract(edge)
    _substitute(nodes, [result], "contract_edges_ip")
    return result


def split_(node: Node, *args: Any, **options: Any) -> Pair:
    """Replace a node by its two factors. It takes the arguments of ``split``."""
    _check(node)
    results = splits.split(node, *args, **options)
    _substitute([node], results, "split_ip")
    return results


def _refactor_(split: Callable[..., Pair], edge: Edge, *args: object, **options: object) -> Pair:
    nodes = contraction.ends_of(edge)
    _check(*nodes)
    for node, result in zip(nodes, split(edge, *args, **options), strict=True):
        _update(node, result)
    return nodes


def svd_(edge: Edge, *args: object, **options: object) -> Pair:
    """Apply ``svd`` to the two nodes of a bond, and return them."""
    return _refactor_(splits.svd, edge, *args, **options)


def svdr_(edge: Edge, *args: object, **options: object) -> Pair:
    """Apply ``svdr`` to the two nodes of a bond, and return them."""
    return _refactor_(splits.svdr, edge, *args, **options)


def qr_(edge: Edge) -> Pair:
    """Apply ``qr`` to the two nodes of a bond, and return them."""
    return _refactor_(splits.qr, edge)


def rq_(edge: Edge) -> Pair:
    """Apply ``rq`` to the two nodes of a bond, and return them."""
    return _refactor_(splits.rq, edge)
