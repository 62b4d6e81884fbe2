"""Matrices as products of two thin factors."""

from typing import NamedTuple

import torch
from torch import Tensor

from tnlib.linalg.splitting import thin_svd


class Metric(NamedTuple):
    """The norm ``tr(Eᴴ left E right)`` of a matrix ``E``. Both sides are positive definite."""

    left: Tensor
    right: Tensor

    def squared(self, matrix: Tensor) -> Tensor:
        return ((self.left @ matrix).conj() * (matrix @ self.right)).sum().real

    def _gram(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Return a factor of the right side, and the Gram matrix of the whitened columns."""
        factor = torch.linalg.cholesky(self.right)
        whitened = matrix @ factor
        return factor, whitened.mH @ (self.left @ whitened)

    def spectrum(self, matrix: Tensor) -> Tensor:
        """Return the squared singular values in this norm, in descending order."""
        if len(matrix) < matrix.shape[1]:
            return Metric(self.right, self.left).spectrum(matrix.mH)
        return torch.linalg.eigvalsh(self._gram(matrix)[1]).flip(0).clamp(min=0)

    def nearest(self, matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """Return the factors of the nearest matrix of a rank. Only the shorter side is factorized."""
        if len(matrix) < matrix.shape[1]:
            first, second = Metric(self.right, self.left).nearest(matrix.mH, rank)
            return second.mH, first.mH
        factor, gram = self._gram(matrix)
        basis = torch.linalg.eigh(gram).eigenvectors[:, -rank:]
        second = torch.linalg.solve_triangular(factor, basis.mH, upper=False, left=False)
        return matrix @ (factor @ basis), second


def balanced(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return factors with the same product that share its singular values, as suits training."""
    (q_first, r_first), (q_second, r_second) = torch.linalg.qr(first), torch.linalg.qr(second.mH)
    u, values, vh = thin_svd(r_first @ r_second.mH)
    return q_first @ (u * values.sqrt()), (values.sqrt()[:, None] * vh) @ q_second.mH


def with_identity_block(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``order, rest, second`` with ``(first @ second)[order] == cat([I, rest]) @ second``.

    Pivoting chooses the rows of the identity, so that ``rest`` has small entries.
    """
    (q, r), rank = torch.linalg.qr(first), first.shape[1]
    order = list(range(len(first)))
    for row, pivot in enumerate(torch.linalg.lu_factor(q).pivots.tolist()):
        order[row], order[pivot - 1] = order[pivot - 1], order[row]
    block, rest = q[order[:rank]], q[order[rank:]]
    return (
        torch.tensor(order, device="cpu"),
        torch.linalg.solve(block, rest, left=False),
        block @ r @ second,
    )
