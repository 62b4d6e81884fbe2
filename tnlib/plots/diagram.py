"""Diagrams of networks."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

import numpy as np

from tnlib.graph import Node, TensorNetwork
from tnlib.plots.charts import axes_or_new, require
from tnlib.plots.layout import DIRECTIONS, positions, stubs_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from networkx import Graph

_MOST_LABELLED = 30
_COLOURS = {"parameter": "#7fb3e6", "fixed": "#d5d5d5", "data": "#f6c177"}
_INK = "#444444"
_SLANTED = "between the bonds of a grid"
_WISHES = {**DIRECTIONS, "output": DIRECTIONS["up"], _SLANTED: (-0.7, -0.7)}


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


def _directions(point: np.ndarray, others: list[np.ndarray], names: list[str]) -> list[np.ndarray]:
    """Return one for each open axis: the one that its name suggests, or else away from the bonds."""
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    options = np.stack([np.sin(angles), -np.cos(angles)], 1)  # The first points down.
    taken = [(it - point) / np.linalg.norm(it - point) for it in others if (it != point).any()]
    inputs = [i for i, name in enumerate(names) if name.startswith("input")]
    fan = np.linspace(-1, 1, len(inputs)) * 0.6 * (len(inputs) > 1)
    wishes = {i: (np.sin(it), -np.cos(it)) for i, it in zip(inputs, fan, strict=True)}
    wishes |= {i: _WISHES[name] for i, name in enumerate(names) if name in _WISHES}
    found = {}
    for i in sorted(range(len(names)), key=lambda i: i not in wishes):
        crowding = np.max([np.full(24, 0.01), *(options @ direction for direction in taken)], 0)
        is_free = i in wishes and all(it @ wishes[i] < 0.95 for it in taken)
        found[i] = np.array(wishes[i], float) if is_free else options[crowding.round(3).argmin()]
        taken.append(found[i])
    return [found[i] for i in range(len(names))]


def _draw_bond(ax: Axes, a: np.ndarray, b: np.ndarray, is_straight: bool) -> np.ndarray:
    """Draw a bond, and return its middle. One that closes a ring goes round the other nodes."""
    along = (b - a) / np.linalg.norm(b - a) if (a != b).any() else np.array([1.0, 0.0])
    aside = 0.45 * along[::-1] * [-1, 1]
    path = [a, b] if is_straight else [a, a + aside - 0.4 * along, b + aside + 0.4 * along, b]
    ax.plot(*np.array(path).T, color=_INK, linewidth=1.2, zorder=1)
    return np.mean(path[len(path) // 2 - 1 : len(path) // 2 + 1], 0)


def _lies_between(point: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
    first, second = math.dist(a, point), math.dist(point, b)
    return min(first, second) > 0 and math.isclose(first + second, math.dist(a, b))


def draw(network: TensorNetwork | Node, ax: Axes | None = None) -> Axes:
    """Draw a network, or that of a node. Long runs of like nodes are abbreviated.

    A chain lies in a row, a tree hangs from its output, and a grid follows its axes' names.

    Parameters are blue, fixed tensors grey, and inputs orange. Edges show their sizes, and open
    ones their axes' names too.
    """
    network = network.network if isinstance(network, Node) else network
    if not isinstance(network, TensorNetwork) or not network.leaf_nodes:
        raise ValueError(f"expected a TensorNetwork with nodes, got {type(network).__name__}")
    if type(network).set_data_nodes is not TensorNetwork.set_data_nodes:
        network.ensure_data_nodes()
    graph = _graph(network)
    at = positions(graph)
    low, high = np.min(list(at.values()), 0) - 1.1, np.max(list(at.values()), 0) + 1.1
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

    for a, b, label in graph.edges(data="label"):
        left, right = sorted([at[a], at[b]], key=lambda point: point[0])
        between = [it for it in at.values() if _lies_between(it, left, right)]
        write(_draw_bond(ax, left, right, a is not b and not between), label, is_backed=True)
    for node, point in at.items():
        if not isinstance(node, Node):
            write(point, f"⋯\n{node[1]}", is_backed=True, always=True)
            continue
        stubs = stubs_of(node)
        if network.data_nodes:  # A chain's output site has the same axes as the others.
            stubs = [("output", *it[1:]) if it[0] == "input" and not it[2] else it for it in stubs]
        is_in_grid = not {"up", "down"}.isdisjoint(node.axes_names)
        names = [_SLANTED if is_in_grid and name == "input" else name for name, *_ in stubs]
        directions = _directions(point, [at[it] for it in graph[node]], names)
        for (name, size, has_data), direction in zip(stubs, directions, strict=True):
            _draw_bond(ax, point, point + 0.45 * direction, True)
            write(point + (0.78 if has_data else 0.68) * direction, f"{name}\n{size}")
            if has_data:
                mark(point + 0.48 * direction, 110, "data", "s")
        mark(point, 750, "parameter" if node.is_parameter() else "fixed", "o")
        write(point, _short(node.name))
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    ax.set_axis_off()
    return ax


def _short(name: str) -> str:
    """Return the site number of a built-in model's node, or else its name."""
    match = re.fullmatch(r".*_node_\((.*)\)", name)
    return match[1] if match else name.removesuffix("_node").removesuffix("_(0)").replace("_", "\n")
