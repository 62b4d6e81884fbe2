"""Stacks: many like nodes, contracted as one."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING, cast

from tnlib.compiler import ops
from tnlib.compiler.ir import DynamicDim
from tnlib.graph.axes import STACK, Port, check_nodes, is_batch, is_node
from tnlib.graph.contraction import einsum
from tnlib.graph.operations import permute
from tnlib.graph.recorder import apply

if TYPE_CHECKING:
    from tnlib.graph.node import Node, StackNode


def stack(nodes: Sequence[Node]) -> StackNode:
    """Stack nodes with the same axis names. Smaller ones are padded with zeros at the front.

    The result has the axes ``(stack, *axes)``. They dangle until ``^`` joins them to another stack.
    """
    nodes = list(nodes)
    check_nodes(*nodes)
    if not nodes:
        raise ValueError("cannot stack an empty list of nodes")
    first, names = nodes[0], nodes[0]._base_names
    for node in nodes:
        if node._base_names != names or STACK in names:
            raise ValueError(f"a stack needs plain nodes with the same axes: {first}, {node}")
    operands = [node._operand() for node in nodes]
    axes = [
        zip(node._ports, it.shape, strict=True) for node, it in zip(nodes, operands, strict=True)
    ]
    ports = [Port(), *map(Port, zip(*axes, strict=True))]
    (value,) = apply(ops.Stack(), operands)
    return cast("StackNode", first._result(STACK, value, (STACK, *names), ports))


def unbind(node: Node) -> list[Node]:
    """Return the members of a stack, with their own edges and without padding."""
    if not is_node(node) or STACK not in node._base_names:
        raise TypeError(f"expected a stack, got {node!r}")
    if node._base_names[0] != STACK:
        node = permute(node, sorted(node.axes_names, key=lambda name: name != STACK))
    names, ports, results = node._base_names[1:], node._ports[1:], []
    for i, value in enumerate(apply(ops.Unbind(0), [node._operand()])):
        own = [port.members[i] if port.members else (port, None) for port in ports]
        for axis, ((_, size), full, name) in enumerate(zip(own, value.shape, names, strict=True)):
            if not (size in (None, full) or is_batch(name) or isinstance(size, DynamicDim)):
                (value,) = apply(ops.Slice(axis, full - size, size), [value])  # type: ignore[operator,arg-type]
        results.append(node._result("unbind", value, names, [port for port, _ in own]))
    return results


def stacked_einsum(string: str, *nodes_lists: Sequence[Node]) -> list[Node]:
    """Apply one ``einsum`` to the first node of each list, to the second, and so on, at once."""
    given, arrow, output = string.replace(" ", "").partition("->")
    letter = next(chr(code) for code in count(ord("a")) if chr(code) not in string)
    terms = ",".join(letter + term for term in given.split(","))
    return unbind(einsum(f"{terms}{arrow}{letter}{output}", *map(stack, nodes_lists)))
