"""Lowers the rank of a hyperedge, which cannot be rotated as a bond can.

What its ends send through it are the factors of a CP tensor, a sum of components of rank 1. The
components that explain most of that tensor are kept, and alternating least squares then fits them
to all of it. Each new column of a factor mixes that factor's old columns, so Gram matrices suffice.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

_TINY = 1e-150
_MOST_ITERATIONS, _MOST_FLOPS, _FLOPS_PER_SOLVE = 300, 3 * 10**9, 10**6  # Of one fit.
_LEAST_GAIN = 1e-4  # An iteration that removes less of the error than this share is the last.
_RIDGE = 1e-2  # Times the squared relative error. It stops huge components that cancel.


def _unit_grams(factors: Sequence[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """Return the cosines between the components in each factor, and their norms."""
    norms = np.stack([it.norm(dim=1).numpy() for it in factors]).clip(_TINY)
    grams = np.stack([(it.conj() @ it.T).numpy() for it in factors])
    return grams / norms[:, :, None] / norms[:, None], norms


def scaled(factors: Sequence[Tensor], energy: float | None = None) -> list[Tensor]:
    """Scale the tensor to norm 1, or so that its components' squared norms add up to ``energy``."""
    grams, norms = _unit_grams(factors)
    logs = np.log(norms).sum(0)
    weights = np.exp(logs - logs.max())
    found = abs(weights @ grams.prod(0) @ weights) if energy is None else weights @ weights
    log_scale = np.log(max(1 if energy is None else energy, _TINY) / max(found, _TINY)) / 2
    return [it * np.exp((log_scale - logs.max()) / len(factors)) for it in factors]


class Components:
    """The components of one hyperedge, from a factor of shape ``(size, any)`` for each end.

    Attributes:
        spectrum: The root of the squared error that each further component saves, in descending
            order. It is measured at some ranks, and interpolated between them.
    """

    def __init__(self, factors: Sequence[Tensor]) -> None:
        self._grams, self._norms = _unit_grams(factors)
        self._weights, gram = np.exp(np.log(self._norms).sum(0)), self._grams.prod(0)
        self._total = max(abs(self._weights @ gram @ self._weights), _TINY)
        self._order, self._fitted = _best_first(gram, self._weights), cache(self._fit)
        size = len(gram)
        ranks = sorted({min(round(2 ** (n / 2)), size) for n in range(2 * size.bit_length() + 1)})
        errors = np.minimum.accumulate([self._total, *map(self.discarded, ranks)])
        savings = -np.diff(np.interp(range(size + 1), [0, *ranks], errors))
        self.spectrum = np.sqrt(np.sort(savings.clip(1e-20 * self._total))[::-1])

    def discarded(self, rank: int) -> float:
        """Return the squared error at a rank."""
        return self._fitted(rank)[2] if rank < len(self._order) else 0.0

    def matrices(self, rank: int) -> list[Tensor]:
        """Return what to multiply into each end, ``(size, rank)``. All share the change of scale."""
        (mixes, weights, _), kept = self._fitted(rank), self._order[:rank]
        growth = np.where(weights > 0, weights / self._weights[kept].clip(_TINY), 1)
        norms = self._norms[:, None, kept] * growth ** (1 / len(mixes))
        return list(torch.from_numpy(mixes * norms / self._norms[:, :, None]))

    def _fit(self, rank: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Return each end's mix of unit columns, the new components' norms, and the squared error."""
        grams, (n_ends, size, _) = self._grams, self._grams.shape
        mixes = np.stack([np.eye(size, dtype=grams.dtype)[:, self._order[:rank]]] * n_ends)
        # For each end, the inner products of the old columns, and then of the new, with the new.
        products = np.concatenate([grams @ mixes, mixes.transpose(0, 2, 1) @ grams @ mixes], 1)
        flops, error = n_ends * (4 * size**2 * rank + _FLOPS_PER_SOLVE), self._total
        for _ in range(np.clip(_MOST_FLOPS // flops, 3, _MOST_ITERATIONS)):
            ridge = (_RIDGE * error / self._total + 1e-13) * np.eye(rank)
            earlier, later = np.ones_like(products[0]), np.cumprod(products[:0:-1], 0)[::-1]
            for end, gram in enumerate(grams):
                others = earlier * later[end] if end < len(later) else earlier
                wanted = self._weights * others[:size].T.conj()
                mix = np.linalg.solve(others[size:] + ridge, wanted).T
                weights = np.sqrt(abs((mix.conj() * (gram @ mix)).sum(0)))
                mixes[end] = np.where(weights > 0, mix / weights.clip(_TINY), mixes[end])
                products[end, :size] = gram @ mixes[end]
                products[end, size:] = mixes[end].T.conj() @ products[end, :size]
                earlier = earlier * products[end]
            overlaps = weights @ earlier[size:] - 2 * self._weights @ earlier[:size]
            previous, error = error, max(self._total + (overlaps @ weights).real, 0)
            if error >= (1 - _LEAST_GAIN) * previous:
                break
        return mixes, weights, float(error)


def _best_first(gram: np.ndarray, weights: np.ndarray) -> list[int]:
    """Order components greedily, each by what it explains of the sum beyond those before it."""
    left, order = gram.copy(), list[int]()
    for _ in weights:
        pivots = left.diagonal().real.clip(1e-12)
        gains = abs(left @ weights) ** 2 / pivots
        gains[order] = -1
        order.append(best := int(gains.argmax()))
        left -= np.outer(left[:, best], left[best]) / pivots[best]
    return order
