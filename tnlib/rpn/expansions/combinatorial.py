"""Expansions over the subsets of the inputs, by size and then in lexicographic order."""

import math
from functools import lru_cache
from itertools import chain, combinations, combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from tnlib.compiler.layouts import IndexTable
from tnlib.kernels.dense import indices
from tnlib.rpn.expansions.base import MOST_ORDER, Expansion, Structure
from tnlib.rpn.expansions.densities import log_normal
from tnlib.rpn.parts import Steps
from tnlib.sizes import positive

_MOST_ENTRIES = 10**8


@lru_cache(maxsize=16)
def _subsets(m: int, k: int, with_replacement: bool) -> IndexTable:
    choose = combinations_with_replacement if with_replacement else combinations
    members = np.fromiter(chain.from_iterable(choose(range(m), k)), np.int64)
    return IndexTable(members.reshape(-1, k))


class CombinatorialExpansion(Expansion):
    """``(*batch, Σ k·C(m, k))``: the entries of every subset of 1 to ``d`` inputs, side by side."""

    def __init__(self, d: int = 2, with_replacement: bool = False, **steps: Steps) -> None:
        super().__init__(**steps)
        self.d, self.with_replacement = positive("d", d, MOST_ORDER), with_replacement

    def _counts(self, m: int) -> dict[int, int]:
        repeats = self.with_replacement
        counts = {k: math.comb(m + (k - 1) * repeats, k) for k in range(1, self.d + 1)}
        if (entries := sum(k * count for k, count in counts.items())) > _MOST_ENTRIES:
            raise ValueError(
                f"subsets of {m} inputs have {entries:,} entries, and the limit is "
                f"{_MOST_ENTRIES:,}; lower d"
            )
        return counts

    def structure(self, m: int) -> Structure:
        return Structure.dense(sum(k * count for k, count in self._counts(m).items()))

    def _members(self, x: Tensor) -> list[Tensor]:
        """Return ``(subset, member, batch)`` for each size. Whole rows are the fastest to gather."""
        rows, m = x.T.contiguous(), x.shape[1]
        subsets = torch.compiler.disable(_subsets) if torch.compiler.is_compiling() else _subsets
        tables = [indices(subsets(m, k, self.with_replacement), x.device) for k in self._counts(m)]
        return [rows.index_select(0, table.flatten()).unflatten(0, table.shape) for table in tables]

    def expand(self, x: Tensor) -> Tensor:
        return torch.cat([members.flatten(0, 1) for members in self._members(x)]).T


class CombinatorialNormalExpansion(CombinatorialExpansion):
    """``(*batch, Σ C(m, k))``: the standard normal log-density of every subset of 1 to ``d`` inputs."""

    def __init__(self, d: int = 1, with_replacement: bool = False, **steps: Steps) -> None:
        super().__init__(d, with_replacement, **steps)

    def structure(self, m: int) -> Structure:
        return Structure.dense(sum(self._counts(m).values()))

    def expand(self, x: Tensor) -> Tensor:
        if self.d == 1:
            return log_normal(x)
        return torch.cat([members.sum(1) for members in self._members(log_normal(x))]).T
