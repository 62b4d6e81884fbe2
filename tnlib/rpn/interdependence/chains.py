"""Matrices along a sequence. ``S`` moves each position's values on to the next position."""

import torch
from torch import Tensor
from torch.nn import functional

from tnlib.rpn.interdependence.base import MOST_HOPS, Interdependence, after_hops
from tnlib.sizes import positive

_TERMS = {torch.float64: 20}  # Of the exponential series, for all digits. Other dtypes need 12.


def _shifted(values: Tensor, by: int) -> Tensor:
    return functional.pad(values, (0, 0, by, -by))


class _AlongChain(Interdependence):
    def __init__(self, normalize: bool = False) -> None:
        super().__init__()
        self.normalize = normalize

    def _summed(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, values: Tensor, points: Tensor) -> Tensor:
        if not self.normalize:
            return self._summed(values)
        totals = self._summed(values.new_ones(values.shape[-2], 1))
        return self._summed(values) / totals.masked_fill(totals == 0, 1)


class ChainInterdependence(_AlongChain):
    """``(S + self_weight·I)**hops``: each position takes in those just before it, by shifts.

    Args:
        hops: How far back it reaches.
        accumulate: Whether to add the powers from 1 to ``hops``.
        bidirectional: Whether it also reaches forwards.
        self_weight: What a position's own values count for.
        normalize: Whether each position's weights sum to 1.
    """

    def __init__(
        self,
        hops: int = 1,
        *,
        accumulate: bool = False,
        bidirectional: bool = False,
        self_weight: float = 1.0,
        normalize: bool = False,
    ) -> None:
        super().__init__(normalize)
        self.hops, self.accumulate = positive("hops", hops, MOST_HOPS), accumulate
        self.bidirectional, self.self_weight = bidirectional, self_weight

    def _hop(self, values: Tensor) -> Tensor:
        moved = (
            _shifted(values, 1) + _shifted(values, -1)
            if self.bidirectional
            else _shifted(values, 1)
        )
        return moved.add(values, alpha=self.self_weight) if self.self_weight else moved

    def _summed(self, values: Tensor) -> Tensor:
        return after_hops(self._hop, values, self.hops, self.accumulate)


class InverseChainInterdependence(_AlongChain):
    """``(I - S)⁻¹``: each position gets the sum of all up to it, or with ``normalize`` their mean."""

    def _summed(self, values: Tensor) -> Tensor:
        return values.cumsum(-2)


class ExponentialChainInterdependence(_AlongChain):
    """``exp(S)``: the position ``k`` steps back counts ``1 / k!``. ``normalize`` makes that a mean."""

    def _summed(self, values: Tensor) -> Tensor:
        total = values
        for k in range(_TERMS.get(values.dtype, 12), 0, -1):
            total = values.add(_shifted(total, 1), alpha=1 / k)
        return total
