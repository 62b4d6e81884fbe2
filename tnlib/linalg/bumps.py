"""The bump that a state puts on a real value: Student's t with 8 degrees of freedom.

It is nearly Gaussian, but its tails fall off as a power, so no value is too far to be ranked.
"""

import math

import numpy as np
import torch
from torch import Tensor

FREEDOM = 8
VARIANCE = FREEDOM / (FREEDOM - 2)
LOG_PEAK = (
    math.lgamma((FREEDOM + 1) / 2) - math.lgamma(FREEDOM / 2) - math.log(FREEDOM * math.pi) / 2
)
_BISECTIONS = 40


def log_falloff(z: Tensor) -> Tensor:
    """Return the logarithm of the density at ``z`` widths from the centre, less that at the centre."""
    return torch.hypot(z * FREEDOM**-0.5, z.new_ones(())).log() * -(FREEDOM + 1)


def pull(z: Tensor) -> Tensor:
    """Return the weight of such a value in an estimate of the centre and the width."""
    return (FREEDOM + 1) / (FREEDOM + z * z)


def draw(shape: tuple[int, ...], random: np.random.RandomState) -> Tensor:
    return torch.from_numpy(random.standard_t(FREEDOM, shape))


def _share_below(z: Tensor) -> Tensor:
    rest = FREEDOM / (FREEDOM + z * z)
    series = 1 + rest * (1 / 2 + rest * (3 / 8 + rest * (5 / 16)))
    return 0.5 + z * (rest / (4 * FREEDOM)).sqrt() * series


def quantile(level: float, weights: Tensor, centres: Tensor, widths: Tensor) -> Tensor:
    """Return ``(n,)``: a quantile of each mixture, whose bumps lie along the last axis."""
    from scipy.special import stdtrit  # Slow to import.

    own = (centres + widths * stdtrit(FREEDOM, level)).asinh()  # Any magnitude gets its digits.
    low, high = own.min().expand(len(weights)), own.max().expand(len(weights))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        shares = _share_below((middle.sinh()[:, None] - centres) / widths)
        is_low = torch.linalg.vecdot(weights, shares) < level
        low, high = middle.where(is_low, low), high.where(is_low, middle)
    return ((low + high) / 2).sinh()
