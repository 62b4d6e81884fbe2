"""Diagrams of networks."""

from __future__ import annotations

import re
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from tnlib.graph import Node, TensorNetwork
from tnlib.plots.charts import axes_or_new, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from networkx import Graph

_Vertex = Node | tuple[int, str]  # The latter is the place and the text of a gap in a long run.
_MOST_NODES = 600
_MOST_LABELLED = 30
_LONGEST_RUN = 5
_COLOURS = {"parameter": "#7fb3e6", "fixed": "#d5d5d5", "data": "#f6c177"}
_INK = "#444444"


def _stubs(node: Node) -> list[tuple[int, bool]]:
    """Return the size of each open edge, and whether data is attached to it."""
    ends = [(edge, node.neighbours(i)) for i, edge in enumerate(node.edges) if not edge.is_batch()]
    return [(edge.size(), to is not None) for edge, to in ends if to is None or to.is_data()]


def _graph(network: TensorNetwork) -> Graph:
    graph = require("networkx").empty_graph(network.leaf_nodes.values())
    for node in list(graph):
        for axis, edge in enumerate(node.edges):
            other = node.neighbours(axis)
            if other in graph and node.is_node1(axis):
                known = graph.get_edge_data(node, other, {}).get("label")
                label = f"{known}, {edge.size()}" if known else str(edge.size())
                graph.add_edge(node, other, label=label)
    return graph


def _in_a_row(graph: Graph) -> list[_Vertex] | None:
    """Return a chain's nodes in order. The middle of each long run of like nodes becomes a text."""
    nx = require("networkx")
    degrees = {node: len(set(graph[node]) - {node}) for node in graph}
    if max(degrees.values()) > 2 or not nx.is_connected(graph):
        return None
    order = list(nx.dfs_preorder_nodes(graph, min(degrees, key=degrees.__getitem__)))
    row: list[_Vertex] = []
    for _, members in groupby(order, lambda node: (node.rank, _stubs(node))):
        run = list(members)
        if len(run) > _LONGEST_RUN:
            gap = (len(row), f"{len(run) - 3} more")
            graph.add_edge(run[1], gap, **graph[run[1]][run[2]])
            graph.add_edge(gap, run[-1], **graph[run[-2]][run[-1]])
            graph.remove_nodes_from(run[2:-1])
            run[2:-1] = [gap]
        row += run
    return row


def _positions(graph: Graph) -> dict[_Vertex, np.ndarray]:
    """Lay out the connected parts side by side, with neighbours about 1 apart."""
    nx, positions, start = require("networkx"), {}, 0.0
    for members in list(nx.connected_components(graph)):
        part = nx.Graph(graph.subgraph(members).edges(data=True))
        part = nx.compose(nx.empty_graph([node for node in graph if node in members]), part)
        row = _in_a_row(part)
        if len(part) > _MOST_NODES:
            raise ValueError(f"cannot draw {len(part):,} nodes legibly; the limit is {_MOST_NODES}")
        if row is None:
            own = nx.kamada_kawai_layout(part)
            unit = np.median([np.linalg.norm(own[a] - own[b]) for a, b in part.edges if a is not b])
            own = {node: point / unit for node, point in own.items()}
        else:
            own = {node: np.array([i, 0.0]) for i, node in enumerate(row)}
        graph.remove_nodes_from(members)
        graph.update(part)
        shift = start - min(point[0] for point in own.values())
        positions.update({node: point + np.array([shift, 0]) for node, point in own.items()})
        start = max(point[0] for point in positions.values()) + 1.3
    return positions


def _free_directions(point: np.ndarray, others: list[np.ndarray], count: int) -> list[np.ndarray]:
    """Return directions away from a node's bonds, preferring straight down."""
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    options = np.stack([np.sin(angles), -np.cos(angles)], 1)
    taken = [(it - point) / np.linalg.norm(it - point) for it in others if (it != point).any()]
    for _ in range(count):
        crowding = np.max([np.full(24, 0.01), *(options @ direction for direction in taken)], 0)
        taken.append(options[crowding.round(3).argmin()])
    return taken[len(taken) - count :]


def _draw_bond(ax: Axes, a: np.ndarray, b: np.ndarray, is_straight: bool) -> np.ndarray:
    """Draw a bond, and return its middle. One that closes a ring goes over the top."""
    path = [a, b] if is_straight else [a, a + np.array([-0.4, 0.6]), b + np.array([0.4, 0.6]), b]
    ax.plot(*np.array(path).T, color=_INK, linewidth=1.2, zorder=1)
    return np.mean(path[len(path) // 2 - 1 : len(path) // 2 + 1], 0)


def draw(network: TensorNetwork | Node, ax: Axes | None = None) -> Axes:
    """Draw a network, or that of a node. Long runs of like nodes are abbreviated.

    Parameters are blue, fixed tensors grey, and inputs orange. Edges show their sizes.
    """
    network = network.network if isinstance(network, Node) else network
    if not isinstance(network, TensorNetwork) or not network.leaf_nodes:
        raise ValueError(f"expected a TensorNetwork with nodes, got {type(network).__name__}")
    if type(network).set_data_nodes is not TensorNetwork.set_data_nodes:
        network.ensure_data_nodes()
    graph = _graph(network)
    at = _positions(graph)
    low, high = np.min(list(at.values()), 0) - 0.8, np.max(list(at.values()), 0) + 0.8
    inches = min(1.0, 12 / max(high - low))
    ax, labelled = axes_or_new(ax, tuple((high - low) * inches)), len(graph) <= _MOST_LABELLED

    def write(point: np.ndarray, text: str, is_backed: bool = False, always: bool = False) -> None:
        if labelled or always:
            box = {"facecolor": "white", "edgecolor": "none", "pad": 1.5} if is_backed else None
            label = ax.text(point[0], point[1], text, ha="center", va="center", bbox=box)
            label.set(fontsize=8, zorder=4, parse_math=False)

    def mark(point: np.ndarray, area: float, kind: str, marker: str) -> None:
        area, colour = area * inches**2, _COLOURS[kind]
        ax.scatter(point[0], point[1], area, colour, marker=marker, edgecolors=_INK, zorder=3)

    is_row = all(point[1] == 0 for point in at.values())
    for a, b, label in graph.edges(data="label"):
        left, right = sorted([at[a], at[b]], key=lambda point: point[0])
        is_straight = a is not b and (not is_row or right[0] - left[0] < 1.01)
        write(_draw_bond(ax, left, right, is_straight), label, is_backed=True)
    for node, point in at.items():
        if not isinstance(node, Node):
            write(point, f"⋯\n{node[1]}", is_backed=True, always=True)
            continue
        stubs = _stubs(node)
        directions = _free_directions(point, [at[other] for other in graph[node]], len(stubs))
        for (size, has_data), direction in zip(stubs, directions, strict=True):
            _draw_bond(ax, point, point + 0.5 * direction, True)
            write(point + 0.34 * direction + 0.16 * direction[::-1] * [-1, 1], str(size))
            if has_data:
                mark(point + 0.55 * direction, 130, "data", "s")
        mark(point, 750, "parameter" if node.is_parameter() else "fixed", "o")
        write(point, _short(node.name))
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    ax.set_axis_off()
    return ax


def _short(name: str) -> str:
    """Return the site number of a built-in model's node, or else its name."""
    match = re.fullmatch(r".*_node_\((.*)\)", name)
    return match[1] if match else name.removesuffix("_node").removesuffix("_(0)").replace("_", "\n")
