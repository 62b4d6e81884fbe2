"""Factorizations of nodes. They leave their operands alone, and are differentiable."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tnlib.compiler import ops
from tnlib.graph.axes import AxisLike, Port, check_nodes, is_batch
from tnlib.graph.contraction import contract, ends_of
from tnlib.graph.operations import permute
from tnlib.graph.recorder import apply
from tnlib.linalg.splitting import Truncation, check_mode

if TYPE_CHECKING:
    from tnlib.graph.edge import Edge
    from tnlib.graph.node import Node

Pair = tuple["Node", "Node"]


def split(
    node: Node,
    node1_axes: Sequence[AxisLike],
    node2_axes: Sequence[AxisLike],
    mode: ops.SplitMode = "svd",
    side: ops.Side = "left",
    rank: int | None = None,
    cum_percentage: float | None = None,
    cutoff: float | None = None,
) -> Pair:
    """Split a node in two, joined by a new bond named ``"split"``.

    Args:
        node: The node to split.
        node1_axes: The axes of the first result.
        node2_axes: Those of the second. Axes in neither list must be batch axes, and go to both.
        mode: ``"svd"``, ``"svdr"`` (with random signs), ``"qr"`` or ``"rq"``.
        side: Which result takes the singular values, ``"left"`` or ``"right"``.
        rank: The most singular values to keep.
        cum_percentage: The share of their sum to keep.
        cutoff: The smallest one to keep.

    Returns:
        Nodes with the axes ``(*batch, *node1_axes, split)`` and ``(*batch, split, *node2_axes)``.
    """
    check_nodes(node)
    rule = Truncation(rank=rank, cum_percentage=cum_percentage, cutoff=cutoff)
    check_mode(mode, rule)
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', got {side!r}")
    left, right = node._positions(node1_axes), node._positions(node2_axes)
    batch = [axis for axis in range(node.rank) if axis not in left + right]
    if not all(is_batch(node._base_names[axis]) for axis in batch):
        raise ValueError(f"list every axis of {node} but batch axes: {node1_axes}, {node2_axes}")
    order = [*batch, *left, *right]
    op = ops.Split(len(batch), len(left), mode, side, rank, cum_percentage, cutoff)
    ordered = node if order == list(range(node.rank)) else permute(node, order)
    a, b = apply(op, [ordered._operand()])
    axes = [(node._base_names[axis], node._ports[axis]) for axis in order]
    shared, cut, ends = axes[: len(batch)], len(batch) + len(left), (Port(), Port())
    ends[0].join(ends[1])
    first = zip(*axes[:cut], ("split", ends[0]), strict=True)
    second = zip(*shared, ("split", ends[1]), *axes[cut:], strict=True)
    return node._result("split", a, *first), node._result("split", b, *second)


def _refactor(edge: Edge, mode: ops.SplitMode, *options: Any) -> Pair:
    """Contract a bond and split it again, restoring each node's axes."""
    nodes, merged = ends_of(edge), contract(edge)
    if nodes[0] is nodes[1]:
        raise ValueError(f"cannot factorize a bond from a node to itself: {edge}")
    shared = set(filter(is_batch, nodes[0].axes_names)) & set(nodes[1].axes_names)
    rest = range(len(shared), merged.rank)
    own = [[axis for axis in rest if merged._ports[axis] in node._ports] for node in nodes]
    results = []
    halves = split(merged, own[0], own[1], mode, *options)
    for node, half, new in zip(nodes, halves, (halves[0].rank - 1, len(shared)), strict=True):
        order = [
            new if port in edge._ends() else half._ports.index(port) if name not in shared else name
            for port, name in zip(node._ports, node.axes_names, strict=True)
        ]
        result = permute(half, order)
        result._name, result._base_names = mode, node._base_names
        half._ports[new].owner_ref = weakref.ref(result)
        results.append(result)
    return results[0], results[1]


def svd(
    edge: Edge,
    side: ops.Side = "left",
    rank: int | None = None,
    cum_percentage: float | None = None,
    cutoff: float | None = None,
) -> Pair:
    """Contract a bond and split it again by SVD; see ``split``. The results keep their axes."""
    return _refactor(edge, "svd", side, rank, cum_percentage, cutoff)


def svdr(
    edge: Edge,
    side: ops.Side = "left",
    rank: int | None = None,
    cum_percentage: float | None = None,
    cutoff: float | None = None,
) -> Pair:
    """Like ``svd``, with a random sign on each pair of singular vectors."""
    return _refactor(edge, "svdr", side, rank, cum_percentage, cutoff)


def qr(edge: Edge) -> Pair:
    """Contract a bond and split it again, so that its first node is an isometry."""
    return _refactor(edge, "qr")


def rq(edge: Edge) -> Pair:
    """Contract a bond and split it again, so that its second node is an isometry."""
    return _refactor(edge, "rq")
