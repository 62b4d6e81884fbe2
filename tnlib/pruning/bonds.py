"""The bonds that a model offers for pruning."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn

from tnlib.checkpoint.attachments import own_parameters
from tnlib.graph import Edge, Node, TensorNetwork
from tnlib.graph.contraction import ends_of
from tnlib.modules import n_parameters


@runtime_checkable
class Prunable(Protocol):
    """A ``TensorNetwork`` joins pruning by naming its bonds. ``self.bonds()`` gives all of them."""

    def prunable_bonds(self) -> Sequence[Edge]:
        """Return bonds between parameter nodes, which the network only ever sums over."""


class End(NamedTuple):
    node: Node
    axis: int

    def as_matrix(self, tensor: Tensor, n_lead: int = 0) -> Tensor:
        """View a tensor like the node's, after ``n_lead`` axes, as ``(*lead, rest, bond)``."""
        moved = tensor.movedim(n_lead + self.axis, -1)
        return moved.reshape(*tensor.shape[:n_lead], -1, moved.shape[-1])


Bond = tuple[End, End]


def find_bonds(model: nn.Module) -> list[Bond]:
    """Return the prunable bonds of all layers. Copies of a model have them in the same order.

    Cores that are tied, masked or parametrized keep their sizes, as new ones would undo that.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module as the model, got {type(model).__name__}")
    layers = [
        m for m in model.modules() if isinstance(m, TensorNetwork) and hasattr(m, "prunable_bonds")
    ]
    bonds, own = [], own_parameters(model)
    for layer in layers:
        leaves = layer.leaf_nodes.values()
        held = {n for n in leaves if n.dtype is None or id(n.parameter_slice()[0]) not in own}
        if layer.packed and any(node.is_parameter() for node in held):
            continue  # All its cores are packed anew together.
        for edge in layer.prunable_bonds():  # type: ignore[operator]
            first, second = ends_of(edge)
            if held.isdisjoint((first, second)):
                bonds.append((End(first, edge.axis1.num), End(second, edge.axis2.num)))
    if not bonds:
        raise ValueError(
            f"{type(model).__name__} has no bonds to prune. Pruning needs a tensor-network layer "
            "whose cores are separate parameters, and are not tied, masked or parametrized; "
            "tnlib.tensorize makes some from linear layers"
        )
    return bonds


def nodes_of(bonds: Sequence[Bond]) -> list[Node]:
    return list(dict.fromkeys(end.node for bond in bonds for end in bond))


def sizes_of(bonds: Sequence[Bond]) -> list[int]:
    return [first.node.size(first.axis) for first, _ in bonds]


class ParameterCount:
    """The size that a model would have at other ranks."""

    def __init__(self, model: nn.Module, bonds: Sequence[Bond]) -> None:
        touching: dict[Node, list[int]] = {node: [] for node in nodes_of(bonds)}
        for number, bond in enumerate(bonds):
            for end in bond:
                touching[end.node].append(number)
        degree = max(map(len, touching.values()))
        self.index = np.array([[*row, *[-1] * (degree - len(row))] for row in touching.values()])
        numels = np.array([node.numel() for node in touching])
        self.fixed = n_parameters(model) - int(numels.sum())
        self.factors = numels // self._products(np.array(sizes_of(bonds)))

    def _products(self, ranks: np.ndarray) -> np.ndarray:
        return np.append(ranks, 1)[self.index].prod(1)

    def __call__(self, ranks: np.ndarray) -> int:
        return self.fixed + int(self.factors @ self._products(ranks))
