"""Polynomial families: degrees 1 to ``d`` of the first input, then of the second, and so on."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

from numpy.polynomial import Polynomial
from torch import Tensor

from tnlib.kernels import basis
from tnlib.kernels.basis import Basis, Family
from tnlib.rpn.expansions.base import MOST_TERMS, Expansion, by_feature, check_in_range
from tnlib.rpn.parts import Steps
from tnlib.sizes import positive


class Recurrence(NamedTuple):
    """``P[k] = (a*x + b) * P[k-1] + (c + e*x²) * P[k-2]``."""

    a: float
    b: float
    c: float
    e: float = 0.0


_Rule = tuple[tuple[float, ...], tuple[Recurrence, ...]]  # The start, and the later degrees.


def _line(x: Any, slope: float, offset: float) -> Any:
    if not slope:
        return offset
    scaled = x if slope == 1 else slope * x
    return scaled + offset if offset else scaled


def _terms(rule: _Rule, x: Any) -> list[Any]:
    """Return the degrees from 1 on, for a tensor or for NumPy's polynomial ``x``."""
    (constant, slope, offset), recurrences = rule
    terms = [constant, _line(x, slope, offset) if slope else x * 0 + offset]
    for a, b, c, e in recurrences:
        older = c * terms[-2] if not e else _line(x * x, e, c) * terms[-2]
        terms.append(_line(x, a, b) * terms[-1] + older)
    return terms[1:]


@lru_cache(maxsize=64)
def _basis(rule: _Rule) -> Basis | None:
    if len(rule[1]) >= basis.MOST_DEGREE:
        return None
    return Basis(Family.POLYNOMIAL, basis.coefficients(_terms(rule, Polynomial([0, 1])))[None])


class PolynomialExpansion(Expansion):
    """``(*batch, md)``: degrees 1 to ``d`` of a family with a three-term recurrence, input by input.

    Attributes:
        start: ``P[0]``, and the slope and offset of ``P[1]``. None leaves ``P[1]`` to the recurrence.
    """

    start: tuple[float, float, float] | None = (1, 1, 0)

    def __init__(self, d: int = 2, **steps: Steps) -> None:
        super().__init__(**steps)
        self.d = positive("d", d, MOST_TERMS)

    def recurrence(self, k: int) -> Recurrence:
        """Return the coefficients for degree ``k``."""
        raise NotImplementedError

    def _rule(self) -> _Rule:
        start = self.start or (1, *self.recurrence(1)[:2])
        return tuple(start), tuple([self.recurrence(k) for k in range(2, self.d + 1)])

    def expand(self, x: Tensor) -> Tensor:
        rule = self._rule()
        features = basis.expand(x, partial(_basis, rule), lambda x: by_feature(_terms(rule, x)))
        check_in_range(self, x, features)
        return features


class ChebyshevExpansion(PolynomialExpansion):
    """``(*batch, md)``: the Chebyshev polynomials of the first kind, of degrees 1 to ``d``."""

    def recurrence(self, k: int) -> Recurrence:
        return Recurrence(2, 0, -1)


class HermiteExpansion(PolynomialExpansion):
    """``(*batch, md)``: the probabilists' Hermite polynomials of degrees 1 to ``d``."""

    def recurrence(self, k: int) -> Recurrence:
        return Recurrence(1, 0, 1 - k)


class LegendreExpansion(PolynomialExpansion):
    """``(*batch, md)``: the Legendre polynomials of degrees 1 to ``d``."""

    def recurrence(self, k: int) -> Recurrence:
        return Recurrence((2 * k - 1) / k, 0, (1 - k) / k)


class _Generalized(PolynomialExpansion):
    start = None

    def __init__(self, d: int = 2, alpha: float = 1.0, **steps: Steps) -> None:
        super().__init__(d, **steps)
        self.alpha = alpha


class LaguerreExpansion(_Generalized):
    """``(*batch, md)``: the generalized Laguerre polynomials of degrees 1 to ``d``."""

    def recurrence(self, k: int) -> Recurrence:
        return Recurrence(-1 / k, (2 * k - 1 + self.alpha) / k, (1 - k - self.alpha) / k)


class GegenbauerExpansion(_Generalized):
    """``(*batch, md)``: the Gegenbauer polynomials of degrees 1 to ``d``."""

    def recurrence(self, k: int) -> Recurrence:
        return Recurrence(2 * (k - 1 + self.alpha) / k, 0, (2 - k - 2 * self.alpha) / k)


class JacobiExpansion(_Generalized):
    """``(*batch, md)``: the Jacobi polynomials of degrees 1 to ``d``."""

    def __init__(self, d: int = 2, alpha: float = 1.0, beta: float = 1.0, **steps: Steps) -> None:
        super().__init__(d, alpha, **steps)
        if not min(alpha, beta) > -1:
            raise ValueError(f"alpha and beta must be above -1, got {alpha} and {beta}")
        self.beta = beta

    def recurrence(self, k: int) -> Recurrence:
        alpha, beta, n = self.alpha, self.beta, 2 * k + self.alpha + self.beta
        if k == 1:  # The general form can be 0 / 0 here.
            return Recurrence(n / 2, (alpha - beta) / 2, 0)
        a, b = (n - 1) * n * (n - 2), (n - 1) * (alpha**2 - beta**2)
        c, scale = -2 * (k + alpha - 1) * (k + beta - 1) * n, 2 * k * (n - k) * (n - 2)
        return Recurrence(a / scale, b / scale, c / scale)


class BesselExpansion(PolynomialExpansion):
    """``(*batch, md)``: the Bessel polynomials of degrees 1 to ``d``."""

    start = (1, 1, 1)

    def recurrence(self, k: int) -> Recurrence:
        return Recurrence(2 * k - 1, 0, 1)


class ReverseBesselExpansion(PolynomialExpansion):
    """``(*batch, md)``: the reverse Bessel polynomials of degrees 1 to ``d``."""

    start = (1, 1, 1)

    def recurrence(self, k: int) -> Recurrence:
        return Recurrence(0, 2 * k - 1, 0, 1)


class FibonacciExpansion(PolynomialExpansion):
    """``(*batch, md)``: the first ``d`` Fibonacci polynomials, ``1, x, x² + 1, …``."""

    start = (0, 0, 1)

    def recurrence(self, k: int) -> Recurrence:
        return Recurrence(1, 0, 1)


class LucasExpansion(FibonacciExpansion):
    """``(*batch, md)``: the first ``d`` Lucas polynomials, ``x, x² + 2, …``."""

    start = (2, 1, 0)
