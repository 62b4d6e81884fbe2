"""Tree tensor networks."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tnlib.arguments import saved
from tnlib.errors import ShapeError
from tnlib.graph import Axis, Edge, Node, ParamNode
from tnlib.graph.node import Device
from tnlib.graph.wiring import join_chain
from tnlib.linalg import chains, trees
from tnlib.models import canonical
from tnlib.models.canonical import CanonicalMode, CanonicalReport
from tnlib.models.contractions import ordered, product
from tnlib.models.pruned_inputs import PrunableInputs
from tnlib.models.raw_inputs import EmbeddingLike, as_embedding
from tnlib.models.starts import InputSummary
from tnlib.sizes import MOST_SITES, check_total, per_site, positive, span

_LINEAR_GAIN = 0.7
_ROOT_GAIN = 0.01
_SPREAD = 0.3
_UNIFORM_NOISE = 0.05
_PAIR_NOISE = 0.1


def _linear_cores(count: int, shape: Sequence[int], is_root: bool, like: Tensor) -> Tensor:
    """Return ``(count, *shape)``: cores that start as random linear maps of their inputs.

    Component 0 of every bond carries the constant 1, which turns the product of the inputs into a
    sum. So outputs have a useful size at any depth. At the root they are all near 1: if they were
    wrong at random, training would first shrink every core, until no gradient was left.
    """
    inputs, cores = shape[:-1], like.new_zeros(count, *shape)
    if cores.is_meta:
        return cores
    std = (_ROOT_GAIN if is_root else _LINEAR_GAIN) / math.sqrt(max(1, sum(inputs) - len(inputs)))
    flat = cores.view(count, -1, shape[-1])
    for axis, size in enumerate(inputs):
        step = math.prod(inputs[axis + 1 :])  # These rows have component 0 of all other inputs.
        linear = flat[:, step : size * step : step, 0 if is_root else 1 :].normal_()
        # With sizes that vary at random, few inputs would get through thin bonds.
        linear *= std / linear.abs().square().mean((1, 2), keepdim=True).sqrt()
    flat[:, 0, : None if is_root else 1] = 1
    return cores


def _pooling_core(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return a core for all layers: about the mean of its inputs, beside the constant 1.

    One random map, applied at every layer, would cancel the sum over the inputs or blow it up.
    Products of neighbours get some weight, because their gradient starts too small to grow.
    """
    core, count, size = like.new_zeros(shape), len(shape) - 1, shape[-1] - 1
    core[(0,) * len(shape)] = 1
    for axis in range(count):
        index: list[int | slice] = [*[0] * count, slice(1, None)]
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


def _on_inputs(cores: Tensor, bases: Sequence[Tensor]) -> Tensor:
    """Let ``(count, *inputs, output)`` take inputs as they come, given each one's affine basis."""
    for axis, basis in enumerate(bases, 1):
        cores = (cores.movedim(axis, -1) @ basis.to(cores)).movedim(-1, axis)
    return cores


class Tree(PrunableInputs):
    """A tree, from ``(*batch, n_inputs, in_dim)`` to ``(*batch, out_dim)``.

    Args:
        sites_per_layer: The number of nodes in each layer, from the inputs to the single root.
        bond_dim: For each layer, the shape of its cores: their inputs, then their output.
        n_batches: See ``MPS``, also for the remaining arguments.

    Example:
        >>> tree = Tree([4, 2, 1], [[2, 2, 3], [3, 3, 4], [4, 4, 10]])
        >>> tree(torch.rand(5, 8, 2)).shape
        torch.Size([5, 10])
    """

    saved_arguments = saved("sites_per_layer", "bond_dim", "n_batches", "embedding", "packed")
    _centers_start = True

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
        counts, shapes = _checked(sites_per_layer, bond_dim)
        super().__init__("tree", n_batches, as_embedding(embedding, max(shapes[0][:-1])))
        self._check_embedding(shapes[0][:-1] * counts[0])
        self.sites_per_layer, self.n_inputs = counts, counts[0] * (len(shapes[0]) - 1)
        self._shapes = shapes
        self._add_nodes(dict(enumerate(self.input_dims)), [shape[-1] for shape in shapes])
        self._init_default(torch.empty(0, device=device, dtype=dtype), packed)

    def _add_nodes(self, ranks: Mapping[int, int], bonds: Sequence[int]) -> None:
        """Add the nodes above these inputs. One that has lost all its children but one is left out."""
        self.layers: list[list[Node]] = []
        below: Mapping[int, Node | int] = ranks  # A node, or the size of an input.
        for depth, (shape, bond) in enumerate(zip(self._shapes, bonds, strict=True)):
            families: dict[int, list[Node | int]] = {}
            for place, child in below.items():
                families.setdefault(place // (len(shape) - 1), []).append(child)
            self.layers.append([])
            below, is_inner = {}, 0 < depth < len(bonds) - 1 and len(shape) > 2
            for j, children in families.items():
                if is_inner and len(children) == 1:
                    below[j] = children[0]
                    continue
                sizes = [it if isinstance(it, int) else it.size(-1) for it in children]
                axes, name = [*["input"] * len(sizes), "output"], f"tree_node_({depth},{j})"
                below[j] = node = ParamNode([*sizes, bond], axes, name, self)
                self.layers[-1].append(node)
                for axis, child in enumerate(children):
                    if isinstance(child, Node):
                        join_chain([child, node], right=-1, left=axis)

    def _wire(self, ranks: Mapping[int, int]) -> None:
        self._add_nodes(ranks, [*[1] * (len(self._shapes) - 1), self._shapes[-1][-1]])

    @property
    def input_dims(self) -> list[int]:
        """The size of each input's vector."""
        return self._shapes[0][:-1] * self.sites_per_layer[0]

    def prunable_inputs(self) -> list[Axis]:
        # A subclass may have added nodes.
        n_own = sum(map(len, self.layers)) + len(self.input_maps)
        return super().prunable_inputs() if len(self.leaf_nodes) == n_own else []

    def _default_cores(self, inputs: InputSummary, like: Tensor) -> dict[Node, Tensor]:
        first, cores = self.layers[0][0], dict[Node, Tensor]()
        arity, dims = first.rank - 1, self.input_dims if inputs.each else first.shape[:-1]
        bases = [_affine_basis(inputs.at(position), dim) for position, dim in enumerate(dims)]
        if self._is_uniform and len(self.layers) > 1:
            # The core's output must look like an input, since the same core takes it.
            core = _on_inputs(_pooling_core(first.shape, like)[None], bases)[0]
            return {first: core @ bases[0].inverse().T.to(core)}
        for layer in self.layers:
            stack = _linear_cores(len(layer), layer[0].shape, layer is self.layers[-1], like)
            if layer[0] is first:  # All cores at once, unless each input has its own basis.
                parts = enumerate(stack.chunk(len(bases) // arity))
                stack = torch.cat([_on_inputs(it, bases[i * arity :][:arity]) for i, it in parts])
            cores.update(zip(layer, stack.unbind(), strict=True))
        return cores

    @property
    def bond_dim(self) -> list[list[int]]:
        """The shape of each layer's cores. After pruning, the largest sizes."""
        shapes: list[list[int]] = []
        for layer, built in zip(self.layers, self._shapes, strict=True):
            inputs = shapes[-1][-1:] * (len(built) - 1) if shapes else built[:-1]
            shapes.append([*inputs, max((node.size(-1) for node in layer), default=inputs[0])])
        return shapes

    @property
    def suggested_lr(self) -> float:
        """The peak rate for ``fit``. Changes to all cores add up, so it falls with their number."""
        return min(1e-2, (0.8 if self._is_uniform else 0.4) / sum(map(len, self.layers)))

    def _input_edges(self) -> list[Edge]:
        return [edge for node in self.layers[0] for edge in node[:-1]]

    def contract(self, inline: bool = False) -> Node:
        """Return ``(*batch, out_dim)``. ``inline`` is ignored; the planner chooses the order."""
        arriving = dict(zip(self._input_edges(), self._inputs(), strict=True))
        for node in (node for layer in self.layers for node in layer):
            *inputs, output = node.edges
            arriving[output] = product([node, *map(arriving.pop, inputs)])
        return ordered(arriving[output], [output])

    def prunable_bonds(self) -> list[Edge]:
        """Return the bonds from the inputs to the root."""
        inputs = set(self._input_edges())
        return [edge for edge in self.bonds() if edge not in inputs]

    def canonicalize(
        self,
        mode: CanonicalMode = "svd",
        rank: int | None = None,
        cum_percentage: float | None = None,
        cutoff: float | None = None,
    ) -> CanonicalReport:
        """Make every core but the root an isometry, and truncate; see ``MPS.canonicalize``."""
        self.require_all_inputs("canonicalize")
        rule = canonical.rule_for(mode, rank, cum_percentage, cutoff)
        nodes, like = [node for layer in self.layers for node in layer], self._like()
        canonical.check_factorizable(self, nodes)
        before, counts = list(map(chains.exact, self.read_tensors(nodes))), self.sites_per_layer
        cores, log_scale = trees.canonical_form(before, counts, rule, random_signs=mode == "svdr")
        cores = canonical.rescaled(cores, log_scale, len(cores) - 1, like)
        size = self.n_parameters()
        canonical.replace_cores(self, dict(zip(nodes, cores, strict=True)), like)
        old, new = [[core.shape[-1] for core in it[:-1]] for it in (before, cores)]
        error = partial(trees.relative_error, before, cores, counts)
        return CanonicalReport(old, new, size, self.n_parameters(), error)

    def extra_repr(self) -> str:
        bonds = span([node.size(-1) for layer in self.layers[:-1] for node in layer])
        return (
            f"inputs={self.n_inputs}, layers={self.sites_per_layer}, bond_dim={bonds}, "
            f"outputs={self.layers[-1][0].size(-1)}, {super().extra_repr()}"
        )


class UTree(Tree):
    """A ``Tree`` with the same core, of shape ``bond_dim``, at every node."""

    saved_arguments = saved(Tree.saved_arguments, bond_dim=lambda tree: tree.bond_dim[0])
    _is_uniform = True

    def __init__(
        self, sites_per_layer: Sequence[int], bond_dim: Sequence[int], *args: Any, **options: Any
    ) -> None:
        super().__init__(sites_per_layer, [bond_dim] * len(sites_per_layer), *args, **options)


def _checked(
    sites_per_layer: Sequence[int], bond_dim: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    counts = [positive("sites_per_layer", count, MOST_SITES) for count in sites_per_layer]
    if counts[-1:] != [1] or len(bond_dim) != len(counts):
        raise ValueError(f"expected one root and a shape per layer, got {counts} and {bond_dim}")
    if not all(isinstance(shape, Sequence) and len(shape) >= 2 for shape in bond_dim):
        raise ValueError(f"each shape needs inputs and an output, got {bond_dim}")
    shapes = [per_site("bond_dim", shape, len(shape)) for shape in bond_dim]
    for (n_below, below), (count, shape) in pairwise(zip(counts, shapes, strict=True)):
        if count * (len(shape) - 1) != n_below or set(shape[:-1]) != {below[-1]}:
            raise ShapeError(f"{count} cores {shape} cannot take {n_below} cores {below}")
    check_total(sum(count * math.prod(shape) for count, shape in zip(counts, shapes, strict=True)))
    positive("the number of nodes", sum(counts), MOST_SITES)
    return counts, shapes
