"""Stacks: many like nodes, contracted as one."""

from collections.abc import Sequence
from itertools import count

from tnlib.compiler import ops
from tnlib.compiler.ir import DynamicDim
from tnlib.graph.axes import STACK, is_batch
from tnlib.graph.contraction import check_nodes, einsum
from tnlib.graph.node import Node
from tnlib.graph.operations import permute
from tnlib.graph.ports import Port
from tnlib.graph.recorder import apply


class StackNode(Node):
    """A result with a batch axis named ``"stack"``. ``stack`` makes one."""

    def __init__(self, nodes: Sequence[Node], name: str | None = None) -> None:
        nodes = list(nodes)
        check_nodes(*nodes)
        if not nodes:
            raise ValueError("cannot stack an empty list of nodes")
        first = nodes[0]
        for node in nodes:
            if node._stems != first._stems or STACK in node._stems:
                raise ValueError(f"a stack needs plain nodes with the same axes: {first}, {node}")
        operands = [node._operand() for node in nodes]
        ports = zip(*[node._ports for node in nodes], strict=True)
        sizes = zip(*[operand.shape for operand in operands], strict=True)
        members = [tuple(zip(*axis, strict=True)) for axis in zip(ports, sizes, strict=True)]
        (value,) = apply(ops.Stack(), operands)
        result = Node._result(name or STACK, first, value, (STACK, *first._stems), ())
        self.__dict__.update(result.__dict__)
        self._own([Port(), *map(Port, members)])

    def reconnect(self, other: "StackNode") -> None:
        """Join the edges of two stacks whose members are joined; the same as ``self ^ other``."""
        for mine in self.edges:
            for theirs in other.edges:
                if mine._port.members_meet(theirs._port):
                    mine.connect(theirs)

    __xor__ = reconnect

    def unbind(self) -> list[Node]:
        return unbind(self)


def stack(nodes: Sequence[Node]) -> StackNode:
    """Stack nodes with the same axis names. Smaller ones are padded with zeros at the front.

    The stack's edges dangle until ``^`` joins them to those of another stack.
    """
    return StackNode(nodes)


def unbind(node: Node) -> list[Node]:
    """Return the members of a stack, with their own edges and without padding."""
    if not isinstance(node, StackNode):
        raise TypeError(f"expected a stack, got {node!r}")
    if node._stems[0] != STACK:
        node = permute(node, sorted(node.axes_names, key=lambda name: name != STACK))
    stems, ports, results = node._stems[1:], node._ports[1:], []
    for i, value in enumerate(apply(ops.Unbind(0), [node._operand()])):
        own = [port.members[i] if port.members else (port, None) for port in ports]
        for axis, ((_, size), full, stem) in enumerate(zip(own, value.shape, stems, strict=True)):
            if not (size in (None, full) or is_batch(stem) or isinstance(size, DynamicDim)):
                (value,) = apply(ops.Slice(axis, full - size, size), [value])  # type: ignore[operator,arg-type]
        results.append(Node._result("unbind", node, value, stems, [port for port, _ in own]))
    return results


def stacked_einsum(string: str, *nodes_lists: Sequence[Node]) -> list[Node]:
    """Apply one ``einsum`` to the first node of each list, to the second, and so on, at once."""
    given, arrow, output = string.replace(" ", "").partition("->")
    letter = next(chr(code) for code in count(ord("a")) if chr(code) not in string)
    terms = ",".join(letter + term for term in given.split(","))
    return unbind(einsum(f"{terms}{arrow}{letter}{output}", *map(stack, nodes_lists)))
