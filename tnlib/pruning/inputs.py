"""Prunes the inputs of a chain or a tree: some directions of their vectors, or whole sites.

An input's edge is a bond whose far side is the data, and is balanced like any other. A dropped input
is replaced by its mean vector, which leaves a core without input that a neighbour absorbs.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.checkpoint.attachments import own_parameters
from tnlib.graph import Node
from tnlib.linalg.chains import exact
from tnlib.models.canonical import narrowed
from tnlib.models.pruned_inputs import TABLE, PrunableInputs, map_name
from tnlib.pruning.allocation import Dimension
from tnlib.pruning.balancing import Directions
from tnlib.pruning.bonds import Bond, End
from tnlib.pruning.importance import root
from tnlib.pruning.probing import Rows, Tap

# Makes the mean the first direction, so that errors do not add up along a chain.
_MEAN_WEIGHT = 1e4
_CHUNK = 2**18  # Elements at a time.
# The errors of neighbouring inputs add up to more than their sum, and those of neighbouring bonds to
# less. These weights, of a dropped input and of a dropped direction, make up for that.
_OF_SITES, _OF_DIRECTIONS = 2, 20


def find_inputs(model: nn.Module) -> list["Inputs"]:
    """Return the layers whose inputs can be pruned. All their cores must be free to change."""
    own = own_parameters(model)
    return [
        Inputs(name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, PrunableInputs)
        and layer.prunable_inputs()
        and all(id(node.parameter_slice()[0]) in own for node in layer.leaf_nodes.values())
    ]


@dataclass(eq=False)
class Input(Dimension):
    """The number of directions that one input keeps. At 0 it is dropped.

    Attributes:
        group: All inputs of its layer.
        number: Its place among those.
        dim: The size of its vector, before any map.
    """

    group: "Inputs"
    number: int
    dim: int

    def choices(self, size: int) -> Iterable[tuple[int, float]]:
        least = 0 if self.group.n_left > 1 else 1
        return [(it, max(0, self.errors[it] - self.errors[size])) for it in range(least, size)]

    def overhead(self, size: int) -> int:
        return self.dim * size if size < self.dim else 0

    def drop(self) -> None:
        self.group.n_left -= 1


class Inputs:
    """The inputs that one layer reads, from measuring them to cutting them."""

    def __init__(self, name: str, layer: PrunableInputs) -> None:
        self.name, self.layer, self.rows = name, layer, Rows()
        self.ends = [End(axis.node, axis.num) for axis in layer.prunable_inputs()]
        self.n_left, self.is_needed_whole = len(self.ends), False
        maps, dims = layer.input_maps, layer.input_dims
        self.maps = [
            exact(maps[it].require_tensor()) if it in maps else _identity(dims[it])
            for it in layer.kept_inputs
        ]

    @contextmanager
    def watching(self, tap: Tap) -> Iterator[None]:
        """Collect the vectors and their gradients, and notice if the model asks for a norm, say."""
        embed, width = self.layer.embed, max(map(len, self.maps))

        def watched(data: object) -> Any:
            vectors = embed(data)
            if not isinstance(vectors, Tensor):
                padded = [nn.functional.pad(it, (0, width - it.shape[-1])) for it in vectors]
                pairs = zip(tapped(torch.stack(padded, -2)).unbind(-2), self.maps, strict=True)
                return [vector[..., : len(matrix)] for vector, matrix in pairs]
            return tapped(vectors)

        def tapped(vectors: Tensor) -> Tensor:
            vectors = vectors if vectors.is_floating_point() else vectors.to(self.layer.dtype)
            shape = (-1, len(self.ends), width)
            return tap(vectors, lambda it: self.rows.add(vectors.reshape(shape), it.reshape(shape)))

        note = partial(setattr, self, "is_needed_whole")
        vars(self.layer).update(embed=watched, require_all_inputs=note)
        try:
            yield
        finally:
            del self.layer.embed, self.layer.require_all_inputs

    def dimensions(self) -> list[Input]:
        """Work out what was watched, and return a dimension for each input that may shrink."""
        if self.is_needed_whole or not self.rows:
            return []
        vectors, gradients, weight = self.rows.joined()
        n_rows, _, width = vectors.shape
        step, found = max(1, _CHUNK // (n_rows * width)), []
        for start in range(0, len(self.ends), step):
            own = slice(start, start + step)
            v, g = [exact(it[:, own]).permute(1, 2, 0).contiguous() for it in (vectors, gradients)]
            if self.layer.input_maps:  # What counts is what the cores get.
                pads = [(0, width - it.shape[1], 0, width - len(it)) for it in self.maps[own]]
                maps = torch.stack(list(map(nn.functional.pad, self.maps[own], pads)))
                v, g = maps.mT @ v, torch.linalg.pinv(maps) @ g
            found.append(_moments(v, g * math.sqrt(weight)))
        self._means, alone, first, second = map(torch.cat, zip(*found, strict=True))
        self._directions, dimensions = [], []
        for number, (end, matrix) in enumerate(zip(self.ends, self.maps, strict=True)):
            dim, rank = matrix.shape
            self._directions.append(it := Directions(first[number, :rank], second[number, :rank]))
            lost = [_OF_DIRECTIONS * it.discarded(size) for size in range(1, rank + 1)]
            errors = [_OF_SITES * float(alone[number]), *lost]
            dimensions.append(Input(errors, [(end.node, end.node.numel())], self, number, dim))
        return dimensions

    def cut(
        self, layer: PrunableInputs, ranks: Mapping[int, int], absorbed: Sequence[tuple[Node, Bond]]
    ) -> None:
        """Give a copy of the layer these ranks, by the inputs' numbers.

        ``absorbed`` names each core that goes, with the bond across which it does.
        """
        old, maps = self.layer, set(self.layer.input_maps.values())
        nodes = [it for it in old.leaf_nodes.values() if it not in maps]
        tensors = layer.read_tensors([layer[node.name] for node in nodes])
        cores = _Cores(dict(zip(nodes, map(exact, tensors), strict=True)))
        for number in (number for number, rank in ranks.items() if not rank):
            mean = self._means[number, : self.maps[number].shape[1]]
            cores.multiply(self.ends[number], mean)
        log_scale = sum(cores.absorb(*pair) for pair in absorbed)
        state, table = {}, []
        for number, position in enumerate(old.kept_inputs):
            end, matrix = self.ends[number], self.maps[number]
            if not (rank := ranks.get(number, matrix.shape[1])):
                continue
            dim, per_direction = len(matrix), cores.numel(end.node) // cores.size(end)
            if rank * (dim + per_direction) >= dim * per_direction:  # A map would save nothing.
                cores.multiply(end, matrix.T)
            else:
                if rank < matrix.shape[1]:
                    onto, back = self._directions[number].matrices(rank)
                    matrix = matrix @ onto
                    cores.multiply(end, back)
                state[map_name(position)] = matrix
            table.append((position, cores.size(end)))
        factor = math.exp(log_scale / len(cores.tensors))
        state |= {node.name: factor * it for node, it in cores.tensors.items()}
        like = tensors[0]
        state = {f"param_{name}": narrowed(it, like) for name, it in state.items()}
        layer.load_state_dict({**state, TABLE: torch.tensor(table, device="cpu").T}, strict=False)


def _identity(size: int) -> Tensor:
    return torch.eye(size, dtype=torch.float64, device="cpu")


def _moments(vectors: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Take ``(input, dim, sample)``. Return the means, the squared error of replacing the vectors
    by them, and factors of the moments on either side of each input's edge.
    """
    means = vectors.mean(2, keepdim=True)
    centred = vectors - means
    effects = (centred * gradients).sum(1)
    # Each side's samples count by the size of the other's, as they do at a bond.
    weights = [it.square().sum(1, keepdim=True) + 1e-100 for it in (gradients, centred)]
    spread = (centred * (weights[0] / weights[0].sum(2, keepdim=True))) @ centred.mT
    pull = (gradients * (weights[1] / weights[1].mean(2, keepdim=True))) @ gradients.mT
    # The two are not independent, so their product is scaled to the error that was measured.
    measured, estimated = effects.square().sum(1), (spread * pull).sum((1, 2))
    pull *= torch.where(measured * estimated > 0, measured / estimated, 1)[:, None, None]
    # A mean that is small beside the spread, as of standardized features, needs no such care.
    is_offset = means.square().sum((1, 2)) > 0.01 * weights[1].mean((1, 2))
    first = torch.cat(
        [root(spread), means * torch.where(is_offset, _MEAN_WEIGHT, 1)[:, None, None]], 2
    )
    return means.squeeze(2), measured, first, root(pull)


class _Cores:
    """Tensors whose axes are known by the ends that they began as."""

    def __init__(self, tensors: dict[Node, Tensor]) -> None:
        self.tensors = tensors
        self._axes = {node: [End(node, axis) for axis in range(node.rank)] for node in tensors}
        self._holders = {end: node for node, ends in self._axes.items() for end in ends}

    def _place(self, end: End) -> tuple[Node, int]:
        return self._holders[end], self._axes[self._holders[end]].index(end)

    def numel(self, node: Node) -> int:
        return self.tensors[node].numel()

    def size(self, end: End) -> int:
        node, axis = self._place(end)
        return self.tensors[node].shape[axis]

    def multiply(self, end: End, factor: Tensor) -> None:
        """Multiply an axis by a matrix from the right, or remove it with a vector."""
        node, axis = self._place(end)
        product = self.tensors[node].movedim(axis, -1) @ factor
        self.tensors[node] = product.movedim(-1, axis) if factor.ndim == 2 else product
        if factor.ndim == 1:
            self._axes[node].remove(end)

    def absorb(self, node: Node, bond: Bond) -> float:
        """Multiply a matrix or vector into the core across a bond, but for a scale, whose logarithm
        is returned. Hundreds of them in a row might leave any range.
        """
        near, far = bond if self._holders[bond[0]] is node else bond[::-1]
        factor, (receiver, axis) = self.tensors.pop(node), self._place(far)
        before = float(self.tensors[receiver].abs().max())
        self.multiply(far, factor.movedim(self._axes[node].index(near), 0))
        for other in (it for it in self._axes[node] if it != near):
            self._axes[receiver][axis], self._holders[other] = other, receiver
        if not (after := float(self.tensors[receiver].abs().max())):
            return 0.0
        self.tensors[receiver] = self.tensors[receiver] * (before / after)
        return math.log(after) - math.log(before)
