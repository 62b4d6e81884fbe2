"""All the smaller versions of one model, from the largest to the smallest."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np
from torch import Tensor, nn

from tnlib.checkpoint.attachments import copy_of
from tnlib.graph import Node, TensorNetwork
from tnlib.linalg.chains import exact
from tnlib.models import LowRankLinear
from tnlib.models.pruned_inputs import PrunableInputs
from tnlib.modules import n_parameters
from tnlib.pruning.allocation import Dimension, Ledger, Step
from tnlib.pruning.balancing import Directions
from tnlib.pruning.bonds import Bond, find_bonds, no_bonds_error
from tnlib.pruning.components import Components
from tnlib.pruning.importance import from_data, from_weights
from tnlib.pruning.inputs import Input, find_inputs
from tnlib.pruning.probing import Watcher
from tnlib.pruning.units import find_units
from tnlib.training.data import Source

_NEGLIGIBLE = 1e-28  # A direction with this share of a bond's squared error always goes.


@dataclass(eq=False)
class _Rank(Dimension):
    """The bond of a layer that has its gauge fixed while that pays."""

    layer: LowRankLinear

    def overhead(self, size: int) -> int:
        return -self.layer.saved_by_gauge(size)

    def choices(self, size: int) -> Iterable[tuple[int, float]]:
        if self.overhead(size) and not self.overhead(size - 1):  # The next few ranks are larger.
            return [(it, self.errors[it] - self.errors[size]) for it in range(1, size)]
        return super().choices(size)


def _with_fixed_gauge(bonds: list[Bond]) -> list[LowRankLinear]:
    layers = (bond[0].node.network for bond in bonds)
    return [it for it in layers if isinstance(it, LowRankLinear) and it.fixed_gauge]


class Candidates:
    """Measures a model once, and builds the pruned model at any *level*: a number of steps.

    Attributes:
        first: The level at which no bond exceeds ``rank``.
        last: The level of the smallest model, or of the first with at most ``goal`` parameters.
        spectra: For each bond, the importance of its directions.
    """

    def __init__(
        self,
        model: nn.Module,
        sample: Source | None,
        classifies: bool | None,
        *,
        rank: int | None = None,
        bonds_only: bool = False,
        goal: int = 0,
    ) -> None:
        x = sample.sample(8)[0] if sample else None
        self._fixed = _with_fixed_gauge(bonds := find_bonds(model, x))
        if self._fixed:  # Only a free bond can be rotated.
            self._fixed = _with_fixed_gauge(find_bonds(model := copy_of(model), x))
            for layer in self._fixed:
                layer.set_factors(*layer.factors(), fixed_gauge=False)
            bonds = find_bonds(model, x)
        self.model = model
        is_all = sample is not None and not bonds_only
        self._inputs, units = (find_inputs(model), find_units(model)) if is_all else ([], [])
        if not bonds and not units:
            raise no_bonds_error(model, has_units=bool(find_units(model)))
        watchers: list[Watcher] = [*self._inputs, *units]
        factors = (
            from_data(model, bonds, sample, classifies, watchers) if sample else from_weights(bonds)
        )
        self._bonds: dict[Dimension, tuple[Bond, Directions | Components]] = {}
        for bond, own in zip(bonds, factors, strict=True):
            directions = Components(own) if len(own) > 2 else Directions(*own)
            errors = np.append(np.cumsum(directions.spectrum[::-1] ** 2)[::-1], 0).tolist()
            ends = [(end.node, end.node.numel()) for end in bond]
            owner = bond[0].node.network
            rank_of = (
                _Rank(errors, ends, owner) if owner in self._fixed else Dimension(errors, ends)
            )
            self._bonds[rank_of] = bond, directions
        self.spectra = [directions.spectrum for _, directions in self._bonds.values()]
        inputs = [it for group in self._inputs for it in group.dimensions()]
        self._units = {it: group for group in units for it in group.dimensions()}
        dimensions = [*self._bonds, *inputs, *self._units]
        self._size = n_parameters(model) + sum(it.overhead(it.size) for it in self._bonds)
        ledger = Ledger(dimensions, self._size, set(self._bonds))
        for bond_size, spectrum in zip(self._bonds, self.spectra, strict=True):
            n_useful = int((spectrum**2 > _NEGLIGIBLE * spectrum[0] ** 2).sum())
            if (size := max(1, min(n_useful, rank or n_useful))) < bond_size.size:
                ledger.lower(bond_size, size)
        self.first = len(ledger.steps)
        ledger.lower_all(goal)
        self._steps, self.last = ledger.steps, len(ledger.steps)

    def n_parameters(self, level: int) -> int:
        """Return the size at a level. The model that is built may be a little smaller."""
        return self._steps[level - 1].n_parameters if level else self._size

    def level_within(self, max_params: int) -> int:
        """Return the first level with at most so many parameters, or raise if there is none."""
        levels = range(self.first, self.last + 1)
        place = bisect_left(levels, -max_params, key=lambda level: -self.n_parameters(level))
        if place == len(levels):
            raise ValueError(
                f"the model has {self.n_parameters(self.last):,} parameters even with every bond at 1 "
                f"and all else pruned that can be, so it cannot be pruned to {max_params:,}"
            )
        return levels[place]

    def _gone(self, level: int) -> set[Dimension]:
        """Return the bonds that have gone with their sites."""
        return {bond for step in self._steps[:level] for _, bond in step.absorbed}

    def _sizes(self, level: int) -> dict[Dimension, int]:
        """Return the sizes that change. A bond that goes with a site is not truncated first."""
        steps, gone = self._steps[:level], self._gone(level)
        return {step.dimension: step.size for step in steps if step.dimension not in gone}

    def ranks(self, level: int) -> list[int]:
        """Return the size of each bond that is left."""
        sizes, gone = self._sizes(level), self._gone(level)
        return [sizes.get(it, it.size) for it in self._bonds if it not in gone]

    def discarded(self, level: int) -> float:
        """Return the root of the summed squared errors of the bonds."""
        sizes = self._sizes(level)
        pairs = [(it, sizes[bond]) for bond, (_, it) in self._bonds.items() if bond in sizes]
        return math.sqrt(sum(directions.discarded(rank) for directions, rank in pairs))

    def pruned(self, level: int) -> nn.Module:
        """Return a pruned copy of the model."""
        model, sizes = copy_of(self.model), self._sizes(level)
        copies = dict(zip(self.model.modules(), model.modules(), strict=True))
        for network, tensors in self._truncated(sizes).items():
            layer = cast(TensorNetwork, copies[network])
            layer.replace_tensors({layer[node.name]: it for node, it in tensors.items()})
        for group in self._inputs:
            steps = [it for it in self._steps[:level] if getattr(it.dimension, "group", 0) is group]
            if steps:
                ranks = {cast(Input, it.dimension).number: it.size for it in steps}
                group.cut(cast(PrunableInputs, copies[group.layer]), ranks, self._absorbed(steps))
        for dimension, units in self._units.items():
            if dimension in sizes:
                units.cut(copies, sizes[dimension])
        for freed in (cast(LowRankLinear, copies[it]) for it in self._fixed):
            freed.set_factors(*freed.factors())
        return model

    def _absorbed(self, steps: list[Step]) -> list[tuple[Node, Bond]]:
        pairs = (pair for step in steps for pair in step.absorbed)
        return [(cast(Node, node), self._bonds[bond][0]) for node, bond in pairs]

    def _truncated(self, sizes: dict[Dimension, int]) -> dict[TensorNetwork, dict[Node, Tensor]]:
        changed: dict[Node, Tensor] = {}
        for dimension, (bond, directions) in self._bonds.items():
            if dimension in sizes:
                for (node, axis), matrix in zip(
                    bond, directions.matrices(sizes[dimension]), strict=True
                ):
                    tensor = changed[node] if node in changed else exact(node.require_tensor())
                    changed[node] = (tensor.movedim(axis, -1) @ matrix).movedim(-1, axis)
        by_network: dict[TensorNetwork, dict[Node, Tensor]] = defaultdict(dict)
        for node, tensor in changed.items():
            by_network[node.network][node] = tensor.to(node.dtype).to(node.device)
        return by_network
