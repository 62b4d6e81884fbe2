"""Operations that keep a node's edges. They leave their operands alone."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Number
from typing import TYPE_CHECKING, get_args

from torch import Tensor

from tnlib.compiler import ops
from tnlib.compiler.ir import Op
from tnlib.errors import ShapeError
from tnlib.graph.axes import Axes, AxisLike, Port, check_nodes, is_node, numbered, sizes_differ
from tnlib.graph.recorder import Value, apply, recorder

if TYPE_CHECKING:
    from tnlib.graph.node import Node

    Operand = Node | Tensor | complex

_FUNCTIONS = get_args(ops.Function)


def _entrywise(name: str, node: Node, op: Op, *operands: Value) -> Node:
    (value,) = apply(op, operands or [node._operand()])
    return node._result(name, value, node._base_names, node._ports)


def arithmetic(symbol: ops.Operator, node: Node, other: Operand, reflected: bool = False) -> Node:
    """Combine a node entry by entry with something that broadcasts to its shape."""
    check_nodes(node)
    name, own = {"+": "add", "-": "sub", "*": "mul", "/": "div"}[symbol], node._operand()
    value = other._operand() if is_node(other) else other
    if not isinstance(value, Value):
        if not isinstance(other, Number):
            raise TypeError(f"expected a Node, a tensor or a number, got {type(other).__name__}")
        return _entrywise(name, node, ops.WithNumber(symbol, other, reflected), own)  # type: ignore[arg-type]
    if (shape := value.shape) != own.shape:
        sizes = zip(own.shape[::-1], shape[::-1], strict=False)
        if len(shape) > node.rank or any(b != 1 and sizes_differ(a, b) for a, b in sizes):
            raise ShapeError(f"shape {tuple(shape)} does not broadcast to {node}")
    operands = [value, own] if reflected else [own, value]
    return _entrywise(name, node, ops.Arithmetic(symbol), *operands)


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
    (value,) = apply(ops.Conj(), [node._operand(False)])
    return node._result("conj", value, node._base_names, node._ports, node._slot.ties)


def renormalize(node: Node, p: float = 2, axis: Axes = None) -> Node:
    """Divide by the ``p``-norm over ``axis`` (default: all axes). A zero norm counts as 1."""
    check_nodes(node)
    return _entrywise("renormalize", node, ops.Renormalize(p, node._positions(axis)))


def log_abs(node: Node) -> Node:
    """Return the logarithm of the absolute value.

    In a traced contraction it is right even where the value itself would overflow.
    """
    check_nodes(node)
    return _entrywise("log_abs", node, ops.LogAbs())


def permute(node: Node, axes: Sequence[AxisLike]) -> Node:
    """Return the node with its axes in another order."""
    check_nodes(node)
    order, labels = node._positions(axes), tuple(range(node.rank))
    if tuple(sorted(order)) != labels:
        raise ValueError(f"expected each of the axes {node.axes_names} once, got {axes}")
    op = ops.Einsum((labels,), order) if recorder() else ops.Permute(order)
    ties = node._slot.ties and tuple([node._slot.ties[i] for i in order])
    (value,) = [node._operand(False)] if ties else apply(op, [node._operand(False)])
    names, ports = [node._base_names[i] for i in order], [node._ports[i] for i in order]
    result = node._result("permute", value, names, ports, ties)
    before = numbered(node._base_names)
    if (moved := tuple([before[i] for i in order])) != numbered(result._base_names):
        result._base_names = moved  # Numbers follow their axes.
    return result


def entrywise(node: Node, function: ops.Function) -> Node:
    """Apply ``"sigmoid"``, ``"tanh"``, ``"relu"``, ``"exp"``, ``"log"``, ``"sqrt"`` or ``"abs"``."""
    check_nodes(node)
    if function not in _FUNCTIONS:
        raise ValueError(f"function must be one of {_FUNCTIONS}, got {function!r}")
    return _entrywise(function, node, ops.Entrywise(function))


def narrow(node: Node, axis: AxisLike, start: int, length: int) -> Node:
    """Return a stretch of one axis. That axis gets a new, dangling edge."""
    check_nodes(node)
    num = node.get_axis_num(axis)
    if not 0 <= start < start + length <= node.size(num):
        raise ShapeError(f"{length} entries from {start} on do not fit axis {axis!r} of {node}")
    (value,) = apply(ops.Slice(num, start, length), [node._operand()])
    ports = [Port() if i == num else port for i, port in enumerate(node._ports)]
    return node._result("narrow", value, node._base_names, ports)
