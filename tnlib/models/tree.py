"""Tree tensor networks."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.graph import Edge, Node, ParamNode
from tnlib.graph.node import Device
from tnlib.linalg import chains, trees
from tnlib.linalg.splitting import check_mode
from tnlib.linalg.truncation import Truncation
from tnlib.models.chain import CanonicalReport, span
from tnlib.models.embedded import EmbeddedNetwork, EmbeddingLike
from tnlib.models.input_summary import InputSummary
from tnlib.models.ladders import ordered, product
from tnlib.sizes import MOST_SITES, check_total, per_site, positive

_LINEAR_GAIN = 0.7
_ROOT_GAIN = 0.01
_SPREAD = 0.3
_UNIFORM_NOISE = 0.05
_PAIR_NOISE = 0.1


def _linear_core(shape: Sequence[int], is_root: bool, like: Tensor) -> Tensor:
    """Return a core that starts as a random linear map of its inputs.

    Component 0 of every bond carries the constant 1, which turns the product of the inputs into a
    sum. So outputs have a useful size at any depth. At the root they are all near 1: if they were
    wrong at random, training would first shrink every core, until no gradient was left.
    """
    inputs, core = shape[:-1], like.new_zeros(shape)
    if core.is_meta:
        return core
    origin: list[Any] = [0] * len(inputs)
    std = (_ROOT_GAIN if is_root else _LINEAR_GAIN) / math.sqrt(max(1, sum(inputs) - len(inputs)))
    for axis in range(len(inputs)):
        linear = core[(*origin[:axis], slice(1, None), *origin[axis + 1 :])]
        linear = linear[:, 0 if is_root else 1 :].normal_()
        # With sizes that vary at random, few inputs would get through thin bonds.
        linear *= std / linear.abs().square().mean().sqrt()
    core[(*origin, slice(None if is_root else 1))] = 1
    return core


def _pooling_core(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return a core for all layers: about the mean of its inputs, beside the constant 1.

    One random map, applied at every layer, would cancel the sum over the inputs or blow it up.
    Products of neighbours get some weight, because their gradient starts too small to grow.
    """
    core, count, size = like.new_zeros(shape), len(shape) - 1, shape[-1] - 1
    core[(0,) * len(shape)] = 1
    for axis in range(count):
        index: list[Any] = [0] * count + [slice(1, None)]
        index[axis] = slice(1, None)
        linear = core[tuple(index)].normal_(0, _UNIFORM_NOISE * math.sqrt(2 / max(size, 2)))
        linear.diagonal().add_(1)
        linear *= count**-0.75  # Between keeping the mean and keeping the variance.
        if axis:
            index[axis - 1] = slice(1, None)
            core[tuple(index)].normal_(0, _PAIR_NOISE * 2 / max(size, 2))
    return core


def _affine_basis(inputs: InputSummary, dim: int) -> Tensor:
    """Return the matrix from an input to the constant 1, and its other components standardized."""
    neutral = inputs.neutral_of(dim)
    pivot, rows = int(neutral.abs().argmax()), torch.eye(dim, device="cpu").to(neutral)
    rows = rows if inputs.mean is None else rows - inputs.mean[:, None] * neutral
    rows = rows * (_SPREAD / inputs.spread)
    return torch.cat([neutral[None], rows[:pivot], rows[pivot + 1 :]])


def _on_inputs(core: Tensor, bases: Mapping[int, Tensor]) -> Tensor:
    """Let a core take inputs as they come, given the ``_affine_basis`` for each size."""
    for axis, size in enumerate(core.shape[:-1]):
        core = (core.movedim(axis, -1) @ bases[size].to(core)).movedim(-1, axis)
    return core


class Tree(EmbeddedNetwork):
    """A tree, from ``(*batch, n_inputs, in_dim)`` to ``(*batch, out_dim)``.

    Args:
        sites_per_layer: The number of nodes in each layer, from the inputs to the single root.
        bond_dim: For each layer, the shape of its cores: their inputs, then their output.
        n_batches: The number of batch axes of the input.
        device: Where to create the parameters.
        dtype: Their dtype.
        embedding: See ``MPS``.
        packed: See ``MPS``.

    Example:
        >>> tree = Tree([4, 2, 1], [[2, 2, 3], [3, 3, 4], [4, 4, 10]])
        >>> tree(torch.rand(5, 8, 2)).shape
        torch.Size([5, 10])
    """

    _centers_start = True
    _total_lr = 0.4

    def __init__(
        self,
        sites_per_layer: Sequence[int],
        bond_dim: Sequence[Sequence[int]],
        n_batches: int = 1,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        embedding: EmbeddingLike | None = None,
        packed: bool = True,
    ) -> None:
        super().__init__("tree", n_batches, embedding)
        counts, shapes = _checked(sites_per_layer, bond_dim)
        self._check_embedding(shapes[0][:-1])
        self.layers: list[list[Node]] = []
        for depth, (count, shape) in enumerate(zip(counts, shapes, strict=True)):
            names = [*["input"] * (len(shape) - 1), "output"]
            below = iter(self.layers[-1] if depth else ())
            self.layers.append(
                [ParamNode(shape, names, f"tree_node_({depth},{j})", self) for j in range(count)]
            )
            for node in self.layers[-1] if depth else ():
                for edge in node[:-1]:
                    next(below)["output"] ^ edge
        self._start(torch.empty(0, device=device, dtype=dtype), packed)

    def _default_cores(self, inputs: InputSummary, like: Tensor) -> dict[Node, Tensor]:
        cores = {
            node: _linear_core(node.shape, layer is self.layers[-1], like)
            for layer in self.layers
            for node in layer
        }
        bases = {size: _affine_basis(inputs, size) for size in self.layers[0][0].shape[:-1]}
        return cores | {node: _on_inputs(cores[node], bases) for node in self.layers[0]}

    @property
    def sites_per_layer(self) -> list[int]:
        return [len(layer) for layer in self.layers]

    @property
    def bond_dim(self) -> list[list[int]]:
        """The shape of each layer's cores. After pruning, the largest sizes."""
        outputs = [max(node.size(-1) for node in layer) for layer in self.layers]
        inputs = [
            [size] * (layer[0].rank - 1)
            for size, layer in zip(outputs, self.layers[1:], strict=False)
        ]
        return [
            [*given, size]
            for given, size in zip([self.layers[0][0].shape[:-1], *inputs], outputs, strict=True)
        ]

    @property
    def n_inputs(self) -> int:
        return len(self.layers[0]) * (self.layers[0][0].rank - 1)

    @property
    def suggested_lr(self) -> float:
        """The peak rate for ``fit``. Changes to all cores add up, so it falls with their number."""
        return min(1e-2, self._total_lr / sum(self.sites_per_layer))

    def set_data_nodes(self) -> None:  # type: ignore[override]
        super().set_data_nodes(
            [edge for node in self.layers[0] for edge in node[:-1]], self.n_batches
        )

    def contract(self, inline: bool = False) -> Node:
        """Return the output. ``inline`` is accepted and ignored; the planner chooses the order."""
        results = list(self.data_nodes.values())
        if not results:
            raise ValueError("a tree needs data")
        for layer in self.layers:
            below = iter(results)
            results = [
                product([node, *[next(below) for _ in range(node.rank - 1)]]) for node in layer
            ]
        return ordered(results[0], [self.layers[-1][0]["output"]])

    def prunable_bonds(self) -> list[Edge]:
        return self.bonds()

    def canonicalize(
        self,
        mode: str = "svd",
        rank: int | None = None,
        cum_percentage: float | None = None,
        cutoff: float | None = None,
    ) -> CanonicalReport:
        """Make every core but the root an isometry, and truncate; see ``MPS.canonicalize``."""
        rule = Truncation(rank=rank, cum_percentage=cum_percentage, cutoff=cutoff)
        check_mode(mode, rule, ("svd", "svdr", "qr"))
        nodes = [node for layer in self.layers for node in layer]
        self._check_factorizable(nodes)
        bonds, count = [edge.size() for edge in self.bonds()], self.n_parameters()
        before = [
            [chains.exact(node.require_tensor()).clone() for node in layer] for layer in self.layers
        ]
        cores, log_scale = trees.canonical_form(
            before, None if mode == "qr" else rule, random_signs=mode == "svdr"
        )
        new = dict(zip(nodes, self._with_scale(cores, log_scale, len(cores) - 1), strict=True))
        self._replace_cores(new)
        after = [[new[node] for node in layer] for layer in self.layers]
        error = partial(trees.relative_error, before, after)
        return CanonicalReport(
            bonds, [edge.size() for edge in self.bonds()], count, self.n_parameters(), error
        )

    def config(self) -> dict[str, Any]:
        """Return the constructor arguments of a model that this one's state dict loads into."""
        names = ("sites_per_layer", "bond_dim", "n_batches", "embedding", "packed")
        return {name: getattr(self, name) for name in names}

    def extra_repr(self) -> str:
        bonds = span([node.size(-1) for layer in self.layers[:-1] for node in layer])
        return (
            f"inputs={self.n_inputs}, layers={self.sites_per_layer}, bond_dim={bonds}, "
            f"outputs={self.layers[-1][0].size(-1)}, parameters={self.n_parameters():,}"
            f"{self._weights_repr()}"
        )


class UTree(Tree):
    """A ``Tree`` with the same core, of shape ``bond_dim``, at every node."""

    _total_lr = 0.8

    def __init__(
        self, sites_per_layer: Sequence[int], bond_dim: Sequence[int], *args: Any, **options: Any
    ) -> None:
        super().__init__(sites_per_layer, [bond_dim] * len(sites_per_layer), *args, **options)

    def _default_cores(self, inputs: InputSummary, like: Tensor) -> dict[Node, Tensor]:
        first = self.layers[0][0]
        if len(self.layers) == 1:
            return super()._default_cores(inputs, like)
        # The core's output must look like an input, since the same core takes it.
        basis = _affine_basis(inputs, first.size(0))
        core = _on_inputs(_pooling_core(first.shape, like), {len(basis): basis})
        return {first: core @ basis.inverse().T.to(core)}

    def config(self) -> dict[str, Any]:
        return super().config() | {"bond_dim": self.bond_dim[0]}


def _checked(
    sites_per_layer: Sequence[int], bond_dim: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    counts = [positive("sites_per_layer", count, MOST_SITES) for count in sites_per_layer]
    if counts[-1:] != [1] or len(bond_dim) != len(counts):
        raise ValueError(
            f"expected layers that end in one node, and a shape for each, got {counts} and "
            f"{bond_dim}"
        )
    if not all(isinstance(shape, Sequence) and len(shape) >= 2 for shape in bond_dim):
        raise ValueError(f"each shape needs inputs and an output, got {bond_dim}")
    shapes = [per_site("bond_dim", shape, len(shape)) for shape in bond_dim]
    for (n_below, below), (count, shape) in pairwise(zip(counts, shapes, strict=True)):
        if count * (len(shape) - 1) != n_below or set(shape[:-1]) != {below[-1]}:
            raise ShapeError(
                f"{count} cores of shape {shape} cannot take {n_below} cores of shape {below}"
            )
    check_total(sum(count * math.prod(shape) for count, shape in zip(counts, shapes, strict=True)))
    positive("the number of nodes", sum(counts), MOST_SITES)
    return counts, shapes
