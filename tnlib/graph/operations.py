"""Operations that keep a node's edges. They leave their operands alone."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.graph.axes import AxisLike, numbered
from tnlib.graph.contraction import check_nodes
from tnlib.graph.edge import sizes_differ
from tnlib.graph.node import Node
from tnlib.graph.ports import Port
from tnlib.graph.recorder import apply

Operand = Node | Tensor | complex
_FUNCTIONS = ("sigmoid", "tanh", "relu", "exp", "log", "sqrt", "abs")


def _entrywise(name: str, node: Node, kernel: str, operands: Sequence[Any], *settings: Any) -> Node:
    return Node._result(name, node, apply(kernel, operands, *settings)[0], node._stems, node._ports)


def arithmetic(symbol: str, node: Node, other: Operand, reflected: bool = False) -> Node:
    """Combine a node entry by entry with something that broadcasts to its shape."""
    check_nodes(node)
    name, own = {"+": "add", "-": "sub", "*": "mul", "/": "div"}[symbol], node._operand()
    if isinstance(other, Number):
        return _entrywise(name, node, "with_number", [own], symbol, other, reflected)
    if not isinstance(other, Node | Tensor):
        raise TypeError(f"expected a Node, a tensor or a number, got {type(other).__name__}")
    value = other._operand() if isinstance(other, Node) else other
    sizes = zip(own.shape[::-1], value.shape[::-1], strict=False)
    if len(value.shape) > node.rank or any(b != 1 and sizes_differ(a, b) for a, b in sizes):
        raise ShapeError(f"shape {tuple(value.shape)} does not broadcast to {node}")
    return _entrywise(name, node, "arithmetic", [value, own] if reflected else [own, value], symbol)


def add(node1: Node, node2: Operand) -> Node:
    """Return ``node1 + node2``, with the edges of ``node1``."""
    return arithmetic("+", node1, node2)


def sub(node1: Node, node2: Operand) -> Node:
    """Return ``node1 - node2``, with the edges of ``node1``."""
    return arithmetic("-", node1, node2)


def mul(node1: Node, node2: Operand) -> Node:
    """Return ``node1 * node2``, with the edges of ``node1``."""
    return arithmetic("*", node1, node2)


def div(node1: Node, node2: Operand) -> Node:
    """Return ``node1 / node2``, with the edges of ``node1``."""
    return arithmetic("/", node1, node2)


def conj(node: Node) -> Node:
    """Return the complex conjugate."""
    check_nodes(node)
    return _entrywise("conj", node, "conj", [node._operand()])


def renormalize(
    node: Node, p: float = 2, axis: AxisLike | Sequence[AxisLike] | None = None
) -> Node:
    """Divide by the ``p``-norm over ``axis`` (default: all axes). A zero norm counts as 1."""
    check_nodes(node)
    return _entrywise(
        "renormalize", node, "renormalize", [node._operand()], p, node._positions(axis)
    )


def log_abs(node: Node) -> Node:
    """Return the logarithm of the absolute value.

    In a traced contraction it is right even where the value itself would overflow.
    """
    check_nodes(node)
    return _entrywise("log_abs", node, "log_abs", [node._operand()], ())


def permute(node: Node, axes: Sequence[AxisLike]) -> Node:
    """Return the node with its axes in another order."""
    check_nodes(node)
    order, labels = node._positions(axes), tuple(range(node.rank))
    if tuple(sorted(order)) != labels:
        raise ValueError(f"expected each of the axes {node.axes_names} once, got {axes}")
    (value,) = apply("einsum", [node._operand()], (labels,), order)
    stems, ports = [node._stems[i] for i in order], [node._ports[i] for i in order]
    result = Node._result("permute", node, value, stems, ports)
    names = numbered(node._stems)
    if (moved := tuple([names[i] for i in order])) != numbered(result._stems):
        result._stems = moved  # Numbers follow their axes.
    return result


def entrywise(node: Node, function: str) -> Node:
    """Apply ``"sigmoid"``, ``"tanh"``, ``"relu"``, ``"exp"``, ``"log"``, ``"sqrt"`` or ``"abs"``."""
    check_nodes(node)
    if function not in _FUNCTIONS:
        raise ValueError(f"function must be one of {_FUNCTIONS}, got {function!r}")
    return _entrywise(function, node, "entrywise", [node._operand()], function)


def narrow(node: Node, axis: AxisLike, start: int, length: int) -> Node:
    """Return a stretch of one axis. That axis gets a new, dangling edge."""
    check_nodes(node)
    num = node.get_axis_num(axis)
    if not 0 <= start < start + length <= node.size(num):
        raise ShapeError(f"{length} entries from {start} on do not fit axis {axis!r} of {node}")
    (value,) = apply("narrow", [node._operand()], num, start, length)
    ports = [Port() if i == num else port for i, port in enumerate(node._ports)]
    return Node._result("narrow", node, value, node._stems, ports)
