"""Reconciliations make a large weight from few parameters."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tnlib.graph import Block, Factorized, Node
from tnlib.rpn.expansions.base import Structure
from tnlib.rpn.parts import Part
from tnlib.sizes import positive

Fill = Callable[[tuple[int, ...]], Tensor]


class Factor(NamedTuple):
    """One tensor of a weight.

    Attributes:
        axes: The size of each axis, by name. An axis that two factors name is a bond.
        fill: Makes the values from the shape. By default they are random, at the scale that
            gives the whole weight a variance of ``gain**2 / D``.
        trainable: Whether it is a parameter. If not, it is fixed, and saved with the model.
    """

    axes: dict[str, int]
    fill: Fill | None = None
    trainable: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.axes.values())


class Reconciliation(Part):
    """A recipe for an ``(n, D)`` weight. It holds no tensors; a head creates them as its nodes.

    A subclass writes ``factors``, and sets ``order`` if the open axes are not ``n`` and ``D``.

    Attributes:
        order: The open axes, in the row-major order in which they make up the weight.
        suggested_lr: The peak learning rate for ``fit``.
        gain: The size of the initial outputs, relative to that of the features.
        is_prunable: Whether bonds between parameters may be pruned. Set it to False if ``weight``
            does anything along such a bond but sum over it.
    """

    order: tuple[str, ...] = ("n", "D")
    suggested_lr = 3e-3
    gain = 1.0
    is_prunable = True
    _built_from = ("c", "p", "q", "r", "l", "hidden_dim", "static", "layout", "order")

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        """Return the tensors of the weight, by name."""
        raise NotImplementedError(f"{type(self).__name__} must define factors()")

    def factors_for(self, n: int, features: Structure) -> dict[str, Factor]:
        """Like ``factors``, for a weight that follows the structure of the features."""
        return self.factors(n, features.size)

    def weight(self, nodes: Mapping[str, Node], n: int, features: Structure) -> Factorized:
        """Declare the weight. Override this to apply node operations to the factors first."""
        edges = {name: node[name] for node in nodes.values() for name in node.axes_names}
        return Factorized([Block(list(nodes.values()), [edges[name] for name in self.order])], n)

    def n_parameters(self, n: int, D: int) -> int:
        """Return the number of parameters of an ``(n, D)`` weight."""
        factors = self.factors_for(positive("n", n), Structure.dense(positive("D", D)))
        return sum(math.prod(factor.shape) for factor in factors.values() if factor.trainable)


def initial_values(factors: Mapping[str, Factor], D: int, gain: float) -> dict[str, Tensor]:
    """Return values for the factors. Those without a fill all get the same scale."""
    counts = Counter(name for factor in factors.values() for name in factor.axes)
    sizes = {name: size for factor in factors.values() for name, size in factor.axes.items()}
    n_terms = math.prod(sizes[name] for name, count in counts.items() if count > 1)
    n_random = sum(factor.fill is None for factor in factors.values())
    bound = math.sqrt(3) * (D * n_terms / gain**2) ** (-0.5 / max(n_random, 1))
    return {
        name: factor.fill(factor.shape)
        if factor.fill
        else torch.empty(factor.shape).uniform_(-bound, bound)
        for name, factor in factors.items()
    }


def normal(std: float) -> Fill:
    return lambda shape: torch.empty(shape).normal_(0, std)


def constant(value: float) -> Fill:
    return lambda shape: torch.full(shape, float(value))
