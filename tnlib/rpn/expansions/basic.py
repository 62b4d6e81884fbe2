"""Linear, periodic and combinatorial expansions."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, combinations, combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from tnlib.compiler.layouts import IndexTable
from tnlib.embeddings.functions import harmonics
from tnlib.errors import ShapeError
from tnlib.kernels.dense import indices
from tnlib.rpn.expansions.base import MOST_ORDER, MOST_TERMS, Expansion, Structure, check_in_range
from tnlib.rpn.parts import Steps, check_positive
from tnlib.sizes import positive

Matrix = Tensor | Sequence[Sequence[float]]
_MOST_ENTRIES = 10**8  # Of all subsets together.


class IdentityExpansion(Expansion):
    """``(*batch, m)``: ``x`` itself."""

    def expand(self, x: Tensor) -> Tensor:
        return x


class ReciprocalExpansion(Expansion):
    """``(*batch, m)``: ``1 / x``, with ``|x|`` raised to at least 1e-6. Zero counts as positive."""

    def expand(self, x: Tensor) -> Tensor:
        return x.abs().clamp(min=1e-6).reciprocal().copysign(x.detach() + 0.0)  # -0.0 + 0.0 is 0.0.


class LinearExpansion(Expansion):
    """``(*batch, D)``: ``c * x``, or ``c * x @ matrix`` for a fixed ``(m, D)`` matrix, which is saved."""

    matrix: Tensor | None

    def __init__(self, c: float = 1.0, matrix: Matrix | None = None, **steps: Steps) -> None:
        super().__init__(**steps)
        self.c = c
        own = None if matrix is None else torch.as_tensor(matrix).detach() * 1.0
        if own is not None and own.ndim != 2:
            raise ShapeError(f"expected a matrix of shape (m, D), got {tuple(own.shape)}")
        self.register_buffer("matrix", own)

    def structure(self, m: int) -> Structure:
        if self.matrix is not None and len(self.matrix) != m:
            raise ShapeError(f"expected a matrix with {m} rows, got {tuple(self.matrix.shape)}")
        return Structure.dense(m if self.matrix is None else self.matrix.shape[1])

    def expand(self, x: Tensor) -> Tensor:
        return self.c * (x if self.matrix is None else x @ self.matrix.to(x.dtype))


class FourierExpansion(Expansion):
    """``(*batch, 2mN)``: ``cos(2πkx/P)`` of all inputs, then ``sin``, for ``k`` from 1 to ``N``."""

    def __init__(self, P: float = 10, N: int = 5, **steps: Steps) -> None:
        super().__init__(**steps)
        check_positive(P=P)
        self.P, self.N = P, positive("N", N, MOST_TERMS)

    def expand(self, x: Tensor) -> Tensor:
        return torch.cat(harmonics(x, self.N, self.P), 1)


class TrigonometricExpansion(Expansion):
    """``(*batch, 3m)``: ``sin`` of all inputs, then ``cos``, then ``tan``."""

    def expand(self, x: Tensor) -> Tensor:
        return torch.cat([x.sin(), x.cos(), x.tan()], 1)


class HyperbolicExpansion(Expansion):
    """``(*batch, 3m)``: ``sinh`` of all inputs, then ``cosh``, then ``tanh``."""

    def expand(self, x: Tensor) -> Tensor:
        cosh = x.cosh()
        check_in_range(self, x, cosh)
        return torch.cat([x.sinh(), cosh, x.tanh()], 1)


class ArcTrigonometricExpansion(Expansion):
    """``(*batch, 3m)``: ``asin(0.99u)``, ``acos(0.99u)`` and ``atan(u)`` of ``u = sigmoid(x)``."""

    def expand(self, x: Tensor) -> Tensor:
        u = x.sigmoid()
        arcsine = (0.99 * u).asin()
        return torch.cat([arcsine, math.pi / 2 - arcsine, u.atan()], 1)


class ArcHyperbolicExpansion(Expansion):
    """``(*batch, 3m)``: ``asinh(u)``, ``acosh(u + 1.01)``, ``atanh(0.99u)`` of ``u = sigmoid(x)``."""

    def expand(self, x: Tensor) -> Tensor:
        u = x.sigmoid()
        return torch.cat([u.asinh(), (u + 1.01).acosh(), (0.99 * u).atanh()], 1)


@lru_cache(maxsize=16)
def _subsets(m: int, k: int, with_replacement: bool) -> IndexTable:
    choose = combinations_with_replacement if with_replacement else combinations
    members = np.fromiter(chain.from_iterable(choose(range(m), k)), np.int64)
    return IndexTable(members.reshape(-1, k))


class CombinatorialExpansion(Expansion):
    """``(*batch, Σ k·C(m, k))``: the entries of all subsets of 1 to ``d`` inputs, smallest first."""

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
