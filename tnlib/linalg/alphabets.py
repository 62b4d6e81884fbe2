"""What one site of a Born machine can hold: one of some symbols, or a real value in [0, 1]."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial import chebyshev, legendre
from torch import Tensor

_BISECTIONS = 52


@dataclass(frozen=True)
class Symbols:
    """The whole numbers below ``dim``."""

    dim: int

    def vectors(self, values: Tensor) -> Tensor:
        """Map ``(n,)`` to ``(n, dim)``."""
        return (values[:, None] == torch.arange(self.dim, device="cpu")).double()

    def draw(self, options: Tensor, weighted: Tensor, uniform: Tensor) -> Tensor:
        """Return values whose probabilities are proportional to ``v @ weighted @ options.mT @ v``."""
        running = (weighted * options).real.sum(2).clamp(min=0).cumsum(1)
        return (running[:, :-1] <= uniform * running[:, -1:]).sum(1).double()

    def bins(self, values: Tensor) -> Tensor:
        """Return each value's place among a few, for counting."""
        return values

    def amplitudes(self) -> Tensor:
        """Return ``(bin, dim)``: for each, the state whose samples fall into it."""
        return torch.eye(self.dim, dtype=torch.float64, device="cpu")


class Interval:
    """Real values, through smooth functions that are orthonormal on [0, 1]. See ``Symbols``."""

    def __init__(self, functions: Callable[[Tensor], Tensor], dim: int) -> None:
        self.vectors, self.dim, self.n_bins = functions, dim, 2 * dim
        # At so many points, a polynomial matches any product of two functions to rounding.
        points = chebyshev.chebpts1(4 * dim + 24)
        values = functions(torch.from_numpy(points + 1) / 2).numpy()
        products = (values[:, :, None] * values[:, None]).reshape(len(points), -1)
        series = chebyshev.chebfit(points, products, len(points) - 1)
        self.integrals = torch.from_numpy(chebyshev.chebint(series, lbnd=-1, scl=0.5))

    def is_orthonormal(self) -> bool:
        gram = self.integrals.sum(0).view(self.dim, -1)
        return torch.allclose(gram, torch.eye(self.dim, device="cpu").to(gram), atol=1e-6)

    def draw(self, options: Tensor, weighted: Tensor, uniform: Tensor) -> Tensor:
        """Invert the distribution function, which is a sum of cosines of an angle."""
        series = (weighted @ options.mT).real.flatten(1) @ self.integrals.T
        wanted, orders = (
            uniform * series.sum(1, keepdim=True),
            torch.arange(series.shape[1], device="cpu"),
        )
        angle, step = torch.full_like(uniform, math.pi / 2), math.pi / 4
        for _ in range(_BISECTIONS):
            below = ((angle * orders).cos() * series).sum(1, keepdim=True)
            angle, step = angle + (below - wanted).sign() * step, step / 2
        return (angle[:, 0].cos() + 1) / 2

    def bins(self, values: Tensor) -> Tensor:
        return (values * self.n_bins).floor().clamp(max=self.n_bins - 1)

    def amplitudes(self) -> Tensor:
        points, weights = legendre.leggauss(8)
        grid = (np.arange(self.n_bins)[:, None] + (points + 1) / 2) / self.n_bins
        values = self.vectors(torch.from_numpy(grid).flatten()).unflatten(0, grid.shape)
        return torch.from_numpy(weights / 2) @ values / math.sqrt(self.n_bins)


Alphabet = Symbols | Interval
