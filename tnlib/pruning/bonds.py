"""The bonds that a model offers for pruning."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn

from tnlib.checkpoint.attachments import own_parameters
from tnlib.graph import Edge, Node, TensorNetwork
from tnlib.graph.contraction import ends_of
from tnlib.modules import check_module, n_parameters


@runtime_checkable
class Prunable(Protocol):
    """A ``TensorNetwork`` joins pruning by naming its bonds. ``self.bonds()`` gives all of them.

    Its ``hyperedges()`` are pruned in any case.
    """

    def prunable_bonds(self) -> Sequence[Edge]:
        """Return bonds between parameter nodes, which the network only ever sums over."""


class End(NamedTuple):
    """Where a bond meets a node."""

    node: Node
    axis: int

    def as_matrix(self, tensor: Tensor, n_lead: int = 0) -> Tensor:
        """View a tensor like the node's, after ``n_lead`` axes, as ``(*lead, rest, bond)``."""
        moved = tensor.movedim(n_lead + self.axis, -1)
        return moved.reshape(*tensor.shape[:n_lead], -1, moved.shape[-1])


Bond = tuple[End, ...]  # A hyperedge has more than two ends.


def find_bonds(model: nn.Module) -> list[Bond]:
    """Return the prunable bonds of all layers. Copies of a model have them in the same order.

    Cores that are tied, masked or parametrized keep their sizes, as new ones would undo that.
    """
    check_module(model)
    bonds, own = list[Bond](), own_parameters(model)
    for layer in model.modules():
        if not isinstance(layer, TensorNetwork):
            continue
        leaves = layer.leaf_nodes.values()
        held = {n for n in leaves if n.dtype is None or id(n.parameter_slice()[0]) not in own}
        if layer.packed and any(node.is_parameter() for node in held):
            continue  # All its cores are packed anew together.
        groups = [list(axes) for axes in layer.hyperedges()]
        for edge in layer.prunable_bonds() if isinstance(layer, Prunable) else ():
            ends_of(edge)  # Raises if it dangles.
            groups.append([axis for axis in edge.axes if axis])
        found = [tuple(End(axis.node, axis.num) for axis in axes) for axes in groups]
        bonds += [bond for bond in found if held.isdisjoint(end.node for end in bond)]
    if not bonds:
        raise ValueError(
            f"{type(model).__name__} has no bonds to prune. Pruning needs a tensor-network layer "
            "whose cores are separate parameters, and are not tied, masked or parametrized; "
            "tnlib.tensorize makes some from linear layers. A network of your own offers its "
            "prunable_bonds() and its hyperedges()"
        )
    return bonds


def nodes_of(bonds: Sequence[Bond]) -> list[Node]:
    return list(dict.fromkeys(end.node for bond in bonds for end in bond))


def sizes_of(bonds: Sequence[Bond]) -> list[int]:
    return [bond[0].node.size(bond[0].axis) for bond in bonds]


def parameter_counter(model: nn.Module, bonds: Sequence[Bond]) -> Callable[[Iterable[int]], int]:
    """Return a function from the ranks of the bonds to the size that the model would have."""
    shapes = {node: list(node.shape) for node in nodes_of(bonds)}
    fixed = n_parameters(model) - sum(map(math.prod, shapes.values()))

    def count(ranks: Iterable[int]) -> int:
        for bond, rank in zip(bonds, ranks, strict=True):
            for node, axis in bond:
                shapes[node][axis] = rank
        return fixed + sum(map(math.prod, shapes.values()))

    return count
