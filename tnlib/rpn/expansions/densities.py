"""Logarithms of fixed probability densities: the first of all inputs, then the second, and so on.

Densities on the positive numbers are taken of ``u = 0.99 * sigmoid(x) + 0.001``. With
``naive=True``, an expansion keeps only its first density, and gives ``(*batch, m)``.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tnlib.rpn.expansions.base import Expansion, Structure
from tnlib.rpn.expansions.basic import CombinatorialExpansion
from tnlib.rpn.parts import Steps


def _log_normal(x: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    return (x - mean).square() * (-0.5 / std**2) - math.log(std * math.sqrt(2 * math.pi))


def _log_cauchy(x: Tensor, location: float, scale: float) -> Tensor:
    return math.log(scale / math.pi) - ((x - location).square() + scale**2).log()


def _log_laplace(x: Tensor, location: float, scale: float) -> Tensor:
    return (x - location).abs() * (-1 / scale) - math.log(2 * scale)


def _log_gamma(u: Tensor, shape: float, rate: float) -> Tensor:
    linear = u * -rate + (shape * math.log(rate) - math.lgamma(shape))
    return linear if shape == 1 else linear.add(u.log(), alpha=shape - 1)


def _squashed(x: Tensor) -> Tensor:
    return 0.99 * x.sigmoid() + 0.001


class _Densities(Expansion):
    _density: Callable[..., Tensor]
    _settings: tuple[tuple[float, float], ...]

    def __init__(self, naive: bool = False, **steps: Steps) -> None:
        super().__init__(**steps)
        self.naive = naive

    def _argument(self, x: Tensor) -> Tensor:
        return _squashed(x) if type(self)._density is _log_gamma else x

    def expand(self, x: Tensor) -> Tensor:
        argument, settings = self._argument(x), self._settings[: 1 if self.naive else None]
        return torch.cat([type(self)._density(argument, *setting) for setting in settings], 1)


class NormalExpansion(_Densities):
    """``(*batch, 6m)``: normal log-densities with means 0, 1 and -1, at deviation 1 and then 0.1."""

    _density = _log_normal
    _settings = ((0, 1), (1, 1), (-1, 1), (0, 0.1), (1, 0.1), (-1, 0.1))


class CauchyExpansion(_Densities):
    """``(*batch, 6m)``: Cauchy log-densities at 0, 1 and -1, each with the scales 1 and 0.5."""

    _density = _log_cauchy
    _settings = ((0, 1), (0, 0.5), (1, 1), (1, 0.5), (-1, 1), (-1, 0.5))


class LaplaceExpansion(_Densities):
    """``(*batch, 6m)``: Laplace log-densities at 0, 1 and -1, each with the scales 1 and 2."""

    _density = _log_laplace
    _settings = ((0, 1), (0, 2), (1, 1), (1, 2), (-1, 1), (-1, 2))


class GammaExpansion(_Densities):
    """``(*batch, 6m)``: gamma log-densities with shapes 0.5, 1 and 2, each with the rates 1 and 2."""

    _density = _log_gamma
    _settings = ((0.5, 1), (0.5, 2), (1, 1), (1, 2), (2, 1), (2, 2))


class ExponentialExpansion(_Densities):
    """``(*batch, 6m)``: exponential log-densities with the rates 0.5, 0.75, 1, 2, 3 and 5."""

    _density = _log_gamma
    _settings = ((1, 0.5), (1, 0.75), (1, 1), (1, 2), (1, 3), (1, 5))


class Chi2Expansion(_Densities):
    """``(*batch, 2m)``: χ² log-densities of ``sigmoid(x) + 0.001``, with 1 and 2 degrees of freedom."""

    _density = _log_gamma
    _settings = ((0.5, 0.5), (1, 0.5))

    def _argument(self, x: Tensor) -> Tensor:
        return x.sigmoid() + 0.001


class HybridProbabilisticExpansion(Expansion):
    """``(*batch, 6m)``: standard normal, Cauchy, χ², gamma(½), Laplace and exponential log-densities."""

    def expand(self, x: Tensor) -> Tensor:
        u = _squashed(x)
        gammas = [_log_gamma(u, 0.5, 0.5), _log_gamma(u, 0.5, 1)]
        others = [_log_laplace(x, 0, 1), _log_gamma(u, 1, 1)]
        return torch.cat([_log_normal(x), _log_cauchy(x, 0, 1), *gammas, *others], 1)


class CombinatorialNormalExpansion(CombinatorialExpansion):
    """``(*batch, Σ C(m, k))``: the standard normal log-density of every subset of 1 to ``d`` inputs."""

    def __init__(self, d: int = 1, with_replacement: bool = False, **steps: Steps) -> None:
        super().__init__(d, with_replacement, **steps)

    def structure(self, m: int) -> Structure:
        return Structure.dense(sum(self._counts(m).values()))

    def expand(self, x: Tensor) -> Tensor:
        if self.d == 1:
            return _log_normal(x)
        return torch.cat([members.sum(1) for members in self._members(_log_normal(x))]).T
