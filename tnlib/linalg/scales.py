"""Exact changes of gauge, by powers of two, that keep products of cores within range.

A core is ``(left, phys, right)``, in double precision on the CPU. Each direction of a bond stands
for one state of the sites to its left and one of those to its right. Their norms are held as
base-2 exponents, one for each direction, and -inf for a state that is zero. A single scale for the
bond would not do: the terms of a sum can drift apart by any factor, and meet again.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tnlib.kernels.modes import can_inspect

Cores = list[Tensor]

_HIDDEN_BITS = 24  # A direction is hidden if it looks this much smaller than its weight is.
_NEGLIGIBLE_BITS = 60
_CANCELLED_BITS = 20  # A norm that cancels further is rounding noise in its Gram matrix.
_SPARE_BITS = 200


def mirrored(cores: Sequence[Tensor]) -> Cores:
    """Return the same chain, read from right to left."""
    return [core.permute(2, 1, 0) for core in reversed(cores)]


def times_power(tensor: Tensor, exponent: Tensor) -> Tensor:
    """Return ``tensor * 2**exponent``, also where that power alone is out of range. NaN gives 0."""
    exponent = exponent.nan_to_num(-math.inf).clamp(-2200, 2046)
    half = (exponent / 2).floor()
    return tensor * half.exp2() * (exponent - half).exp2()


def peak_exponents(tensor: Tensor, dim: int | tuple[int, ...] = ()) -> Tensor:
    """Return the exponents that bound the entries along ``dim``, or all of them."""
    return tensor.detach().abs().amax(dim).log2().ceil()


def normalized(tensor: Tensor) -> tuple[Tensor, float]:
    """Return the tensor with norm 1, and the logarithm of its norm. Zeros stay as they are."""
    norm, log = torch.linalg.vector_norm(tensor.detach()).item(), 0.0
    if not 1e-100 < norm < 1e100 and tensor.any():  # The squares may have left the range.
        exponent = peak_exponents(tensor)
        tensor, log = times_power(tensor, -exponent), exponent.item() * math.log(2)
        norm = torch.linalg.vector_norm(tensor).item()
    return (tensor / norm, log + math.log(norm)) if norm else (tensor, 0.0)


def gauged(core: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return the core between states that were divided by ``2**left`` and ``2**right``.

    All three may have batch axes in front.
    """
    return times_power(core, left[..., :, None, None] - right[..., None, None, :])


def unit_gram(gram: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """Move the size of a Gram matrix's diagonal into the exponents of its states."""
    extra = (gram.diagonal(0, -2, -1).abs().log2() / 2).round().clamp(min=-_CANCELLED_BITS)
    return gram * (-extra[..., None] - extra[..., None, :]).exp2(), exponents + extra


def advanced(gram: Tensor, exponents: Tensor, core: Tensor) -> tuple[Tensor, Tensor]:
    """Carry the Gram matrix of the states left of a core, and their exponents, across it."""
    bounds = (exponents[..., None] + peak_exponents(core, -2)).amax(-2)
    core = gauged(core, exponents, bounds)
    half = (gram @ core.flatten(-2)).unflatten(-1, core.shape[-2:])
    return unit_gram(core.flatten(-3, -2).mH @ half.flatten(-3, -2), bounds)


def _left_exponents(cores: Sequence[Tensor], start: Tensor | None = None) -> list[Tensor]:
    """Return the exponents of the left states at each bond, both outer ones included."""
    gram = torch.eye(len(cores[0]), dtype=cores[0].dtype, device="cpu")
    found = [torch.zeros(len(gram), dtype=torch.float64, device="cpu") if start is None else start]
    for core in cores:
        gram, exponents = advanced(gram, found[-1], core.detach())
        found.append(exponents)
    return found


def _plain_exponents(cores: Sequence[np.ndarray]) -> list[Tensor]:
    """Like ``_left_exponents`` with one scale for each bond, which may leave the range.

    On matrices this small, NumPy's calls take a third of the time of torch's.
    """
    gram, diagonals = np.eye(len(cores[0])), [np.ones(len(cores[0]))]
    with np.errstate(all="ignore"):
        for core in cores:
            half = (gram @ core.reshape(len(core), -1)).reshape(-1, core.shape[2])
            gram = core.reshape(half.shape).T.conj() @ half
            diagonals.append(gram.diagonal())
            gram = gram / diagonals[-1][0]
    exponents = torch.from_numpy(np.concatenate(diagonals)).abs().log2() / 2
    return list(exponents.split([len(it) for it in diagonals]))


def in_plain_range(exponents: Tensor) -> bool:
    """Return whether products of states with these exponents cannot overflow or underflow."""
    return bool((exponents.abs() < _SPARE_BITS / 2).all())


def is_lopsided(sizes: Tensor, weights: Tensor) -> bool:
    """Return whether one scale for all directions of a bond could lose one that matters.

    Args:
        sizes: The exponents of the states on one side, ``(..., direction)``.
        weights: Those of each direction's share of the whole.
    """
    sizes, weights = sizes - sizes.amax(-1, True), weights - weights.amax(-1, True)
    is_hidden = (weights > -_NEGLIGIBLE_BITS) & (weights - sizes > _HIDDEN_BITS)
    return bool((is_hidden | (sizes.isfinite() & (sizes < -_SPARE_BITS))).any())


def _is_lopsided_chain(lefts: list[Tensor], rights: list[Tensor]) -> bool:
    left, right = pad_sequence(lefts, True, -math.inf), pad_sequence(rights, True, -math.inf)
    if len(lefts[0]) > 1:  # The two ends of a ring are one bond.
        left[0], right[-1] = left[-1], right[0]
    return is_lopsided(torch.stack([left, right]), left + right)


def _balanced(cores: Cores, lefts: list[Tensor], rights: list[Tensor]) -> tuple[Cores, float]:
    """Return cores whose left states all have a norm near 1, and the exponent that they lack."""
    # A state that is zero has no norm to go by, but the gradient passes through its direction.
    gauges = [a.where(a.isfinite(), (a + b).max() - b) for a, b in zip(lefts, rights, strict=True)]
    lacking = (lefts[-1] - lefts[0]).nan_to_num(-math.inf).max()
    gauges[-1] = gauges[0] + lacking
    balanced = []
    for core, left, right in zip(cores, gauges, gauges[1:], strict=False):
        # Only entries between states that are zero can be that large.
        shifts = (left[:, None] - right).minimum(_SPARE_BITS - peak_exponents(core, 1))
        balanced.append(times_power(core, shifts[:, None]))
    return balanced, lacking.item() if lefts[-1].isfinite().any() else 0.0


def _near_one(cores: Sequence[Tensor]) -> tuple[Cores, list[float]]:
    """Divide each core by a power of two, unless it is near 1. Also returns the logarithms of those."""
    peaks = [torch.linalg.vector_norm(core.detach(), math.inf).item() for core in cores]
    units = [1.0 if 0.1 < peak < 10 else math.ldexp(0.5, math.frexp(peak)[1]) for peak in peaks]
    cores = [core if unit == 1 else core / unit for core, unit in zip(cores, units, strict=True)]
    return cores, list(map(math.log, units))


def conditioned(cores: Sequence[Tensor]) -> tuple[Cores, list[float], bool]:
    """Return the same chain or ring, in a form that needs only one scale for each product.

    Returns:
        The cores, the logarithm of the scale that each lacks, and whether the gauge had to be
        balanced. If not, each core was only brought near 1.
    """
    if can_inspect(cores[0]):
        arrays = [core.numpy(force=True) for core in cores]
        lefts = _plain_exponents(arrays)
        rights = _plain_exponents([np.ascontiguousarray(it.T) for it in arrays[::-1]])[::-1]
        if in_plain_range(torch.cat(lefts + rights)) and not _is_lopsided_chain(lefts, rights):
            return *_near_one(cores), False
    backwards = mirrored(cores)
    lefts, rights = _left_exponents(cores), _left_exponents(backwards)[::-1]
    if not _is_lopsided_chain(lefts, rights):
        return *_near_one(cores), False
    if len(cores[0]) > 1:  # The first lap of a ring has found the gauge of its closing bond.
        lefts = _left_exponents(cores, lefts[-1])
        rights = _left_exponents(backwards, rights[0])[::-1]
    balanced, lacking = _balanced(list(cores), lefts, rights)
    return balanced, [0.0] * (len(cores) - 1) + [lacking * math.log(2)], True


def with_scale(cores: Sequence[Tensor], log_scale: float, site: int | None = None) -> Cores:
    """Multiply a scale into one site, or spread it evenly over all."""
    sites = range(len(cores)) if site is None else [site]
    log = log_scale / len(sites)
    if not abs(log) < -math.log(torch.finfo(torch.float64).tiny):
        raise OverflowError(f"{len(sites)} cores cannot hold a scale of exp({log_scale:.0f})")
    return [core * math.exp(log) if i in sites else core for i, core in enumerate(cores)]


def absorbs_safely(vector: Tensor, core: Tensor) -> bool:
    """Return whether multiplying a vector into a core's first axis stays in the dtype's range."""
    sizes = peak_exponents(vector[:, None], 1).float()[:, None]
    own = peak_exponents(core.movedim(2, 1).flatten(2), 2).float()
    own, products = own.where(sizes.isfinite(), -math.inf).amax(0), (sizes + own).amax(0)
    limits = torch.finfo(core.dtype)
    overflows = products > own.clamp(min=math.log2(limits.max / len(vector)))
    underflows = products < own.clamp(max=math.log2(limits.tiny)) - 2
    return not (overflows | underflows).any()
