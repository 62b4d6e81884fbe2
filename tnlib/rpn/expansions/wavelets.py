"""Wavelet expansions."""

import math
from typing import Any

import torch
from torch import Tensor

from tnlib.rpn.expansions.base import MOST_TERMS, Powers, by_feature
from tnlib.rpn.parts import Steps, check_positive
from tnlib.sizes import positive


class WaveletExpansion(Powers):
    """``a**(-i/2) * wavelet(x / a**i - j*b)``, ordered by input, scale ``i`` and shift ``j``.

    Args:
        d: The highest order of outer products to append to these ``(*batch, mst)`` features.
        s: The number of scales.
        t: The number of shifts.
        a: The ratio of one scale to the one before.
        b: The distance between shifts.
    """

    def __init__(
        self, d: int = 1, s: int = 1, t: int = 1, a: float = 2.0, b: float = 1.0, **steps: Steps
    ) -> None:
        super().__init__(d, **steps)
        check_positive(a=a, b=b)
        self.s, self.t, self.a, self.b = positive("s", s, 64), positive("t", t, MOST_TERMS), a, b

    def wavelet(self, x: Tensor) -> Tensor:
        """Apply the mother wavelet to each entry of a tensor of any shape."""
        raise NotImplementedError

    def base(self, x: Tensor) -> Tensor:
        if self.s == self.t == 1:
            return self.wavelet(x)
        shifts = torch.arange(self.t, dtype=x.dtype, device=x.device) * self.b
        scales = [self.a**i for i in range(self.s)]
        return by_feature([self.wavelet((x / a).unsqueeze(2) - shifts) * a**-0.5 for a in scales])


class HaarWaveletExpansion(WaveletExpansion):
    """``(*batch, mst)``: the wavelet that is 1 on [0, ½), -1 on [½, 1), and 0 elsewhere."""

    def wavelet(self, x: Tensor) -> Tensor:
        half = (2 * x.detach()).floor().clamp(-1, 2)
        # A cubic through (-1, 0), (0, 1), (1, -1), (2, 0). Unlike a comparison, it keeps NaN.
        return (half + 1) * (half - 2) * (half - 0.5) + 0 * x


class BetaWaveletExpansion(WaveletExpansion):
    """``(*batch, mst)``: the density of the beta distribution, which is 0 outside (0, 1)."""

    def __init__(self, *, alpha: float = 2.0, beta: float = 2.0, **options: Any) -> None:
        super().__init__(**options)
        check_positive(alpha=alpha, beta=beta)
        self.alpha, self.beta = alpha, beta

    def wavelet(self, x: Tensor) -> Tensor:
        alpha, beta, outside = self.alpha, self.beta, (x <= 0) | (x >= 1)
        scale = math.exp(math.lgamma(alpha + beta) - math.lgamma(alpha) - math.lgamma(beta))
        inner = x.masked_fill(outside, 0.5)
        return (inner ** (alpha - 1) * (1 - inner) ** (beta - 1) * scale).masked_fill(outside, 0)


def _sinc(x: Tensor) -> Tensor:
    """``torch.sinc`` is slow, and its derivatives are wrong near zero."""
    angle = x * math.pi
    small = angle.detach().abs() < torch.finfo(x.dtype).eps ** 0.25
    safe = angle.masked_fill(small, 1)
    return torch.where(small, 1 - angle * angle / 6, safe.sin() / safe)


class ShannonWaveletExpansion(WaveletExpansion):
    """``(*batch, mst)``: the wavelet ``(sin(2πx) - sin(πx)) / (πx)``."""

    def wavelet(self, x: Tensor) -> Tensor:
        return _sinc(x / 2) * (1.5 * math.pi * x).cos()


class MeyerWaveletExpansion(WaveletExpansion):
    """``(*batch, mst)``: ``(sin(2πx/3) + (4x/3) cos(4πx/3)) / (πx - 16πx³/9)``, finite everywhere."""

    def wavelet(self, x: Tensor) -> Tensor:
        # Partial fractions turn the three removable poles into three sinc functions.
        scaled = x * (2 / 3)
        above, below = scaled / 2 + 0.25, scaled / 2 - 0.25
        turn, eighth = math.pi * x, math.pi / 4
        sides = _sinc(above) * (turn + eighth).cos() + _sinc(below) * (turn - eighth).cos()
        return (2 * _sinc(scaled) + sides) / 3


class RickerWaveletExpansion(WaveletExpansion):
    """``(*batch, mst)``: the Mexican hat of width ``sigma``."""

    def __init__(self, *, sigma: float = 1.0, **options: Any) -> None:
        super().__init__(**options)
        check_positive(sigma=sigma)
        self.sigma = sigma

    def wavelet(self, x: Tensor) -> Tensor:
        scale = 2 / (math.sqrt(3 * self.sigma) * math.pi**0.25)
        exponent = x * x * (-0.5 / self.sigma**2)
        return (exponent * (2 * scale) + scale) * exponent.exp()


class DoGWaveletExpansion(WaveletExpansion):
    """``(*batch, mst)``: the normal density of deviation ``sigma_1``, minus that of ``sigma_2``."""

    def __init__(self, *, sigma_1: float = 1.0, sigma_2: float = 2.0, **options: Any) -> None:
        super().__init__(**options)
        check_positive(sigma_1=sigma_1, sigma_2=sigma_2)
        self.sigma_1, self.sigma_2 = sigma_1, sigma_2

    def wavelet(self, x: Tensor) -> Tensor:
        squares, root, sigmas = x * x, math.sqrt(2 * math.pi), (self.sigma_1, self.sigma_2)
        first, second = [(squares * (-0.5 / s**2)).exp() / (s * root) for s in sigmas]
        return first - second
