"""Balanced truncation: ranks the directions of a bond, and projects the weakest away."""

import torch
from torch import Tensor

from tnlib.linalg.splitting import thin_svd


class Directions:
    """The directions of one bond, with their importance in descending order as ``spectrum``."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        u, spectrum, vh = thin_svd(a.T @ b)
        self.spectrum, self._sides = spectrum.numpy(), torch.stack([b @ vh.mH, a.conj() @ u])

    def discarded(self, rank: int) -> float:
        """Return the summed squares of the importances that a rank drops."""
        return (self.spectrum[rank:] ** 2).sum()

    def matrices(self, rank: int) -> list[Tensor]:
        """Return what to multiply into each end, ``(size, rank)``, to keep the first directions.

        The oblique projector is split evenly, in the basis that is nearest to the old one. Cores
        then keep their scale, so the same learning rate retrains them.
        """
        q_left, q_right = torch.linalg.qr(self._sides[..., :rank]).Q
        u, cosines, vh = thin_svd(q_right.mH @ q_left)
        scales = cosines.clamp(min=1e-12).rsqrt()
        first, second = q_left @ vh.mH * scales, q_right @ u * scales
        u, _, vh = thin_svd((first + second)[:rank].mH)
        return [first @ u @ vh, (second @ u @ vh).conj()]
