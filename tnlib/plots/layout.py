"""Places a network's nodes: a chain in a row, a tree in layers, and a grid in rows and columns."""

from __future__ import annotations

from itertools import count, groupby
from typing import TYPE_CHECKING

import numpy as np

from tnlib.graph import Node
from tnlib.plots.charts import require

if TYPE_CHECKING:
    from networkx import Graph

Vertex = Node | tuple[int, str]  # The latter is the place and the text of a gap in a long run.
Places = dict[Vertex, tuple[float, float]]
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, 1), "down": (0, -1)}
_MOST_NODES = 600
_LONGEST_RUN = 5


def stubs_of(node: Node) -> list[tuple[str, int, bool]]:
    """Return the name and size of each open axis, and whether data is attached to it."""
    return [
        (axis.name, edge.size(), other is not None)
        for axis, edge in zip(node.axes, node.edges, strict=True)
        if not edge.is_batch() and ((other := node.neighbours(axis)) is None or other.is_data())
    ]


def _towards(node: Node, name: str) -> Node | None:
    return node.neighbours(name) if name in node.axes_names else None


def _in_a_row(graph: Graph) -> Places | None:
    """Follow a chain from left to right. The middle of each long run of like nodes becomes a text."""
    degrees = {node: len(set(graph[node]) - {node}) for node in graph}
    if max(degrees.values()) > 2:
        return None
    order = list(
        require("networkx").dfs_preorder_nodes(graph, min(degrees, key=degrees.__getitem__))
    )
    if len(order) > 1 and order[1] is _towards(order[0], "left") is not _towards(order[0], "right"):
        order = order[::-1] if degrees[order[0]] < 2 else [order[0], *order[:0:-1]]
    row: list[Vertex] = []
    for _, members in groupby(order, lambda node: (node.rank, stubs_of(node))):
        run = list(members)
        if len(run) > _LONGEST_RUN:
            gap = (len(row), f"{len(run) - 3} more")
            graph.add_edge(run[1], gap, **graph[run[1]][run[2]])
            graph.add_edge(gap, run[-1], **graph[run[-2]][run[-1]])
            graph.remove_nodes_from(run[2:-1])
            run[2:-1] = [gap]
        row += run
    return {node: (i, 0) for i, node in enumerate(row)}


def _on_a_grid(graph: Graph) -> Places | None:
    """Follow the axes that are named after directions. Bonds that close a torus come last."""
    first = next(iter(graph))
    places: Places = {first: (0, 0)}
    for names in (("right", "down"), tuple(DIRECTIONS)):
        for node in (reached := list(places)):
            for name in names:
                other = _towards(node, name)  # type: ignore[arg-type]
                if other is not None and other in graph and other not in places:
                    places[other] = tuple(np.add(places[node], DIRECTIONS[name]))
                    reached.append(other)
    if len(set(places.values())) < len(graph):
        return None
    return {node: (1.4 * x, 1.4 * y) for node, (x, y) in places.items()}


def _in_layers(graph: Graph) -> Places | None:
    """Hang a tree from its one open output, or else from its centre."""
    nx, places, columns = require("networkx"), Places(), count()
    if not nx.is_tree(graph):
        return None
    ends = [it for it in graph if any(not has_data for *_, has_data in stubs_of(it))]
    ends = (
        ends
        if len(ends) == 1
        else [it for it in ends if "output" in it.axes_names and not _towards(it, "output")]
    )
    root = ends[0] if len(ends) == 1 else nx.center(graph)[0]
    tree, depths = nx.dfs_tree(graph, root), nx.shortest_path_length(graph, root)
    for node in nx.dfs_postorder_nodes(tree, root):
        below = [places[child][0] for child in tree[node]]
        places[node] = (
            float(np.mean(below)) if below else 1.5 * next(columns),
            -1.2 * depths[node],
        )
    return places


def _by_distance(graph: Graph) -> Places:
    own = require("networkx").kamada_kawai_layout(graph)
    unit = np.median([np.linalg.norm(own[a] - own[b]) for a, b in graph.edges if a is not b])
    return {node: tuple(point / unit) for node, point in own.items()}


def positions(graph: Graph) -> dict[Vertex, np.ndarray]:
    """Lay out the connected parts side by side, with neighbours about 1 apart."""
    nx, found, start = require("networkx"), {}, 0.0
    for members in list(nx.connected_components(graph)):
        part = nx.empty_graph([node for node in graph if node in members])
        part.add_edges_from(graph.edges(list(part), data=True))
        grid = _on_a_grid(part)
        own = grid if grid and any("down" in it.axes_names for it in part) else _in_a_row(part)
        if len(part) > _MOST_NODES:
            raise ValueError(f"cannot draw {len(part):,} nodes legibly; the limit is {_MOST_NODES}")
        own = own or grid or _in_layers(part) or _by_distance(part)
        graph.remove_nodes_from(members)
        graph.update(part)
        shift = start - min(x for x, _ in own.values())
        found.update({node: np.array([x + shift, y], float) for node, (x, y) in own.items()})
        start = max(point[0] for point in found.values()) + 1.8
    return found
