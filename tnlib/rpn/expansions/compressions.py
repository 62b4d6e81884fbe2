"""Expansions that give fewer features than they take. ``PoolingCompression`` is among the grids."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tnlib.rpn.expansions.base import Expansion, Structure
from tnlib.rpn.parts import Steps
from tnlib.sizes import check_total, positive

# Each reduces the last axis. The median of an even count is the lower of the middle two.
STATISTICS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda it: it.mean(-1),
    "sum": lambda it: it.sum(-1),
    "product": lambda it: it.prod(-1),
    "max": lambda it: it.amax(-1),
    "min": lambda it: it.amin(-1),
    "median": lambda it: it.median(-1).values,
    "l1": lambda it: it.abs().sum(-1),
    "l2": lambda it: torch.linalg.vector_norm(it, dim=-1),
}


class StatisticCompression(Expansion):
    """``(*batch, 1)``: a sample's mean, sum, product, max, min, median, or its l1 or l2 norm."""

    def __init__(self, statistic: str = "mean", **steps: Steps) -> None:
        super().__init__(**steps)
        if statistic not in STATISTICS:
            raise ValueError(f"statistic must be one of {list(STATISTICS)}, got {statistic!r}")
        self.statistic = statistic

    def structure(self, m: int) -> Structure:
        return Structure.dense(1)

    def expand(self, x: Tensor) -> Tensor:
        return STATISTICS[self.statistic](x).unsqueeze(1)


class RandomProjectionCompression(Expansion):
    """``(*batch, D)``: ``x`` times a Gaussian matrix that a head draws once, and that is saved."""

    _built_from = ("D", "postprocess")
    matrix: Tensor | None

    def __init__(self, D: int = 8, **steps: Steps) -> None:
        super().__init__(**steps)
        self.D = positive("D", D)
        self.register_buffer("matrix", None)

    def structure(self, m: int) -> Structure:
        return Structure.dense(self.D)

    def bind(self, m: int) -> None:
        super().bind(m)
        check_total(m * self.D)
        self.matrix = torch.randn(m, self.D) / math.sqrt(self.D)

    def expand(self, x: Tensor) -> Tensor:
        if self.matrix is None:
            raise ValueError(f"{self} gets its size from a head; to use it alone, call bind(m)")
        return x @ self.matrix
