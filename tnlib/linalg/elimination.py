"""Backward elimination: which groups of a linear model's features the others can best stand in for.

This is the optimal brain surgeon of Hassibi and Stork, for groups. With ``H`` the inverse of the
features' second moments, removing a group ``j`` and refitting the rest adds the squared error
``tr(W_j H_jj⁻¹ W_jᵀ)``.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_SHARE = 16  # One group in this many goes between updates of the whole inverse.


class Fit(NamedTuple):
    """A linear model whose features lie group by group, ``size`` to each.

    Attributes:
        inverse: ``H``, as ``(feature, feature)``.
        weights: ``Wᵀ``, as ``(feature, output)``, in outputs whose errors count alike.
    """

    inverse: Tensor
    weights: Tensor
    size: int

    def errors(self) -> Tensor:
        """Return the error of removing each group alone."""
        count = len(self.inverse) // self.size
        blocks = self.inverse.view(count, self.size, count, self.size).diagonal(0, 0, 2)
        weights = self.weights.view(count, self.size, -1)
        return (weights * torch.linalg.solve(blocks.permute(2, 0, 1), weights)).sum((1, 2))

    def _rows(self, groups: Tensor) -> Tensor:
        return (groups[:, None] * self.size + torch.arange(self.size, device="cpu")).flatten()

    def among(self, groups: Tensor) -> "Fit":
        """Return what decides the errors of these groups, while only they are removed."""
        rows = self._rows(groups)
        return Fit(self.inverse[rows][:, rows], self.weights[rows], self.size)

    def without(self, gone: Tensor, left: Tensor) -> "Fit":
        """Return the refitted model of the groups that are left."""
        rows, rest = self.inverse[self._rows(gone)], self.among(left)
        across = rows[:, self._rows(left)]
        shifts = torch.linalg.solve(rows[:, self._rows(gone)], across).T
        weights = rest.weights - shifts @ self.weights[self._rows(gone)]
        return Fit(rest.inverse - shifts @ across, weights, self.size)


def eliminate(fits: Sequence[Fit], count: int) -> tuple[list[int], list[float]]:
    """Return the first groups to remove from all these models at once, and the error that each adds."""
    left = torch.arange(len(fits[0].inverse) // fits[0].size, device="cpu")
    order, added = list[int](), list[float]()
    while len(order) < count:
        errors = torch.stack([fit.errors() for fit in fits]).sum(0)
        n_next = min(count - len(order), len(left) // _SHARE)
        gone, own = errors.argmin()[None], [float(errors.min())]
        if n_next > 1:  # Of two groups that repeat each other, each alone is free.
            cheapest = errors.argsort()[: 2 * n_next]
            chosen, own = eliminate([fit.among(cheapest) for fit in fits], n_next)
            gone = cheapest[chosen]
        rest = torch.ones_like(left).index_fill(0, gone, 0).nonzero()[:, 0]
        order, added = order + left[gone].tolist(), added + own
        fits, left = [fit.without(gone, rest) for fit in fits], left[rest]
    return order, added
