"""Multiplies each sample's matrices in pairs, so that a chain takes few launches on an accelerator.

Cores are ``(site, segment, in, phys, out)`` and features ``(site, segment, phys, batch)``, with the
sites in the order of ``site_order``. Exponents are ``(segment, batch)``.
"""

import math

import numpy as np
import torch
from torch import Tensor

from tnlib.compiler.layouts import ChainLayout
from tnlib.devices import for_norms
from tnlib.kernels.magnitudes import Report, judge, measure, merged, normalized, remarkable
from tnlib.kernels.modes import on_host
from tnlib.kernels.scaling import split_exponent

_LEVELS_PER_SCALING = 4


def _reversed_bits(count: int) -> np.ndarray:
    return np.arange(count).reshape([2] * (count.bit_length() - 1)).T.ravel()


def _n_pairs(count: int) -> int:
    """Return how many products leave a power of two."""
    return count - (1 << (count - 1).bit_length()) // 2


def site_order(n_sites: int, group: int) -> np.ndarray:
    """Return the sites in such an order that every level multiplies one stretch by the next.

    ``group`` neighbours are merged first, so there may be more than ``n_sites``.
    """
    count = -(-n_sites // group)
    n_pairs = _n_pairs(count) * (count > 1)
    places = _reversed_bits(count - n_pairs).tolist()
    in_chain = [it for place in places for it in [place] * (place < n_pairs) + [n_pairs + place]]
    return (_reversed_bits(group)[:, None] + group * np.argsort(in_chain)).ravel()


def _level(matrices: Tensor) -> Tensor:
    n_pairs = _n_pairs(len(matrices))
    left, right, *rest = matrices.split(
        [it for it in (n_pairs, n_pairs, len(matrices) - 2 * n_pairs) if it]
    )
    return torch.cat([left @ right, *rest]) if rest else left @ right


def _matrices(cores: Tensor, features: Tensor) -> Tensor:
    return torch.einsum("saib,salir->sablr", features, cores)


def ends_of(layout: ChainLayout, products: Tensor) -> Tensor:
    """Return padded products ``(segment, batch, in, out)`` as ``(batch, n_ends)``."""
    shapes = [(it.rows, it.width) for it in layout.segments]
    if len(set(shapes)) == 1:
        return products[:, :, : shapes[0][0], : shapes[0][1]].transpose(0, 1).flatten(1)
    return torch.cat([products[a, :, :m, :n].flatten(1) for a, (m, n) in enumerate(shapes)], 1)


def careful(
    reports: list[Report], layout: ChainLayout, cores: Tensor, features: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the ends and their exponents. Every level is measured, and scaled exactly."""
    matrices = _matrices(cores, features)
    is_padding = (cores.detach() == 0).all(3).unsqueeze(2)
    first = measure([matrices], ignored=is_padding)
    reports.append(judge(cores.dtype, first, measure([cores]), measure([features])))
    matrices, exponents = split_exponent((3, 4), matrices)
    total, found = exponents.sum(0), []
    while len(matrices) > 1:
        found.append(measure([matrices := _level(matrices)]))
        matrices, exponents = split_exponent((3, 4), matrices)
        total = total + exponents.sum(0)
    factors = merged([normalized(level) for level in (first, *found)])
    reports.append(judge(cores.dtype, merged(found), factors, factors))
    return ends_of(layout, matrices[0]), total


def _norms(tensor: Tensor, order: float, axes: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(for_norms(tensor.detach()), order, axes)


def quick(
    reports: list[Report], layout: ChainLayout, cores: Tensor, features: Tensor, group: int
) -> tuple[Tensor, Tensor] | None:
    """Like ``careful`` with a fifth of its launches, or None if the result is not surely right.

    ``group`` neighbouring cores are merged before they meet the samples. Matrices are divided by
    their largest row sum, so multiplying by one never enlarges an error. Only those divisions do,
    which bounds what all underflows together can have changed.
    """
    largest, (bond, phys) = [_norms(it, math.inf) for it in (cores, features)], cores.shape[2:4]
    for _ in range(group.bit_length() - 1):
        (left, right), (first, second) = cores.chunk(2), features.chunk(2)
        cores = (left.flatten(2, 3) @ right.flatten(3)).view(*left.shape[:3], -1, bond)
        features = (first.unsqueeze(3) * second.unsqueeze(2)).flatten(2, 3)
    matrices, scales = _matrices(cores, features), list[Tensor]()
    while not scales or len(matrices) > 1:
        for _ in range(_LEVELS_PER_SCALING if scales else 0):
            matrices = _level(matrices) if len(matrices) > 1 else matrices
        scales.append(_norms(matrices, 1, 4).amax(3))
        matrices = matrices / scales[-1][..., None, None]
    logs, ends = torch.cat(scales).log2(), ends_of(layout, matrices.squeeze(0))
    found = on_host(logs.amin((1, 2)), *largest, _norms(ends, -math.inf))
    *lowest, of_cores, of_features, least_end = found
    by_scaling = np.split(np.minimum(lowest, 0), np.cumsum(list(map(len, scales[:-1]))))
    shrinking = float(sum(it.min() for it in by_scaling))
    growth = max(1.0, of_cores) * max(1.0, of_features)
    log_error = group * math.log2(bond * phys * growth) + math.log2(len(logs) * bond) - shrinking
    if not (least_end > 0 and math.log2(least_end / torch.finfo(logs.dtype).tiny) > 24 + log_error):
        return None
    reports += remarkable(Report(True, least_end * 2**shrinking, growth**group))
    return ends, logs.sum(0)
