"""The bonds that a model offers for pruning."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn

from tnlib.checkpoint.attachments import own_parameters
from tnlib.graph import Edge, Node, TensorNetwork
from tnlib.graph.contraction import ends_of
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.modules import check_module
from tnlib.pruning.gauge_test import summed_bonds
from tnlib.training.batches import Inputs


@runtime_checkable
class Prunable(Protocol):
    """A ``TensorNetwork`` that names the bonds to prune. Of any other, ``prune`` finds them by trial.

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


def find_bonds(model: nn.Module, x: Inputs | None = None) -> list[Bond]:
    """Return the prunable bonds of all layers. ``x`` is some input for the model, if there is any.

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
        if isinstance(layer, Prunable):
            edges = layer.prunable_bonds()
        else:
            free = [edge for edge in layer.bonds() if held.isdisjoint(edge.nodes)]
            edges = (
                [] if isinstance(layer, EmbeddedNetwork) else summed_bonds(model, layer, free, x)
            )
        for edge in edges:
            ends_of(edge)  # Raises if it dangles.
            groups.append([axis for axis in edge.axes if axis])
        found = [tuple(End(axis.node, axis.num) for axis in axes) for axes in groups]
        bonds += [bond for bond in found if held.isdisjoint(end.node for end in bond)]
    return bonds


def no_bonds_error(model: nn.Module, has_units: bool = False) -> ValueError:
    problem = f"{type(model).__name__} has no bonds to prune"
    if has_units:
        return ValueError(
            f"{problem}. To prune its units and inputs, give data and a size or a floor"
        )
    return ValueError(
        f"{problem}. Pruning needs a tensor-network layer whose cores are separate parameters, are "
        "not tied, masked or parametrized, and are only summed over their bonds; tnlib.tensorize "
        "makes some from linear layers, and an RPN head has some with LowRankReconciliation"
    )


def nodes_of(bonds: Sequence[Bond]) -> list[Node]:
    return list(dict.fromkeys(end.node for bond in bonds for end in bond))


def sizes_of(bonds: Sequence[Bond]) -> list[int]:
    return [bond[0].node.size(bond[0].axis) for bond in bonds]
