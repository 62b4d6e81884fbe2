"""Expansions whose functions each belong to one place: splines, and radial basis functions."""

from collections.abc import Sequence
from functools import lru_cache, partial
from operator import add
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from tnlib.kernels import basis
from tnlib.kernels.basis import Basis, Family
from tnlib.rpn.expansions.base import MOST_ORDER, MOST_TERMS, Expansion
from tnlib.rpn.parts import Steps, check_positive
from tnlib.sizes import positive


def _checked_range(name: str, interval: Sequence[float]) -> tuple[float, float]:
    if len(interval) != 2 or not interval[0] < interval[1]:
        raise ValueError(f"{name} must be (low, high) with low below high, got {interval}")
    return interval[0], interval[1]


def _splines_in_a_cell(offset: Any, d: int) -> list[Any]:
    """Return the ``d + 1`` splines that are not zero, by de Boor's rule, for a tensor or a polynomial."""
    values = [offset * 0 + 1]
    for k in range(1, d + 1):
        rising = [(offset + (k - 1 - j)) * value / k for j, value in enumerate(values)]
        falling = [value - part for value, part in zip(values, rising, strict=True)]
        values = [falling[0], *map(add, rising, falling[1:]), rising[-1]]
    return values


@lru_cache(maxsize=64)
def _spline_basis(low: float, high: float, t: int, d: int) -> Basis | None:
    if not 0 < d <= basis.MOST_DEGREE or t + d > basis.MOST_FUNCTIONS:
        return None
    pieces = basis.coefficients(_splines_in_a_cell(Polynomial([0, 1]), d))
    table, scale = np.zeros((t + 2 * d + 2, d + 1, t + 3 * d)), t / (high - low)
    for cell in range(t + 2 * d):  # One more on each side is empty.
        table[cell + 1, :, cell : cell + d + 1] = pieces
    return Basis(Family.PIECEWISE, table[:, :, d:-d], scale, d + 1, low)


class BSplineExpansion(Expansion):
    """``(*batch, m(t + d))``: the B-splines of degree ``d`` on ``t`` equal cells, input by input.

    The knots go on for ``d`` cells beyond ``grid_range``. Outside them, all features are zero.
    """

    def __init__(
        self, grid_range: Sequence[float] = (-1, 1), t: int = 5, d: int = 3, **steps: Steps
    ) -> None:
        super().__init__(**steps)
        self.grid_range = _checked_range("grid_range", grid_range)
        self.t, self.d = positive("t", t, MOST_TERMS), d if d == 0 else positive("d", d, MOST_ORDER)

    def expand(self, x: Tensor) -> Tensor:
        own = partial(_spline_basis, *self.grid_range, self.t, self.d)
        return basis.expand(x, own, self._in_torch)

    def _in_torch(self, x: Tensor) -> Tensor:
        (low, high), d, count = self.grid_range, self.d, self.t + self.d
        position = ((x - low) * (self.t / (high - low)) + d).clamp(-1, count + d)
        cell = position.detach().floor()
        if d == 0:  # These jump at the knots, so rounding must not decide what is on the grid.
            on_grid = (x >= low) & (x <= high)
            cell = cell.clamp(0, count - 1).masked_fill(~on_grid, -1)
        values = _splines_in_a_cell(position - cell, d)
        last = cell.nan_to_num(float(d)).long().unsqueeze(2)
        splines = last + torch.arange(-d, 1, device=x.device)
        inside = torch.stack(values, 2) * ((splines >= 0) & (splines < count))
        blank = x.new_zeros(*x.shape, count)
        return blank.scatter_add(2, splines.clamp(0, count - 1), inside).flatten(1)


class _RadialExpansion(Expansion):
    _family: Family

    def __init__(
        self,
        base_range: Sequence[float] = (-1, 1),
        num_interval: int = 10,
        epsilon: float = 1.0,
        **steps: Steps,
    ) -> None:
        super().__init__(**steps)
        check_positive(epsilon=epsilon)
        self.base_range, self.epsilon = _checked_range("base_range", base_range), epsilon
        self.num_interval = positive("num_interval", num_interval, MOST_TERMS)

    def expand(self, x: Tensor) -> Tensor:
        return basis.expand(x, self._basis, self._in_torch)

    def _basis(self) -> Basis:
        centres = np.linspace(*self.base_range, self.num_interval) * self.epsilon
        return Basis(self._family, centres[None, None], self.epsilon)

    def _in_torch(self, x: Tensor) -> Tensor:
        low, high = [end * self.epsilon for end in self.base_range]
        centres = torch.linspace(low, high, self.num_interval, dtype=x.dtype, device=x.device)
        distances = (x * self.epsilon).unsqueeze(2) - centres
        squares = (distances * distances).flatten(1)
        return (
            squares.neg_().exp_()
            if self._family == Family.GAUSSIAN
            else squares.add_(1).reciprocal_()
        )


class GaussianRBFExpansion(_RadialExpansion):
    """``(*batch, m·num_interval)``: ``exp(-ε²(x - c)²)`` for centres ``c`` across ``base_range``."""

    _family = Family.GAUSSIAN


class InverseQuadraticRBFExpansion(_RadialExpansion):
    """``(*batch, m·num_interval)``: ``1 / (1 + ε²(x - c)²)`` for centres across ``base_range``."""

    _family = Family.INVERSE_QUADRATIC
