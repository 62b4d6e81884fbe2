"""Canonical forms of chains, as pure functions from cores to cores.

A core is ``(left, phys, right)``, in double precision on the CPU. An open chain has outer bonds of
size 1. The closing bond of a ring is never touched. Scales are carried as logarithms.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tnlib.linalg.splitting import thin_svd
from tnlib.linalg.truncation import Truncation

Cores = list[Tensor]
_MOST_LOG = 700.0  # exp() of more than this overflows a double.


def exact(tensor: Tensor) -> Tensor:
    """Return a detached tensor in double precision on the CPU. It may share memory."""
    tensor = tensor.detach().cpu()  # First, because Apple's device has no float64.
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def normalized(tensor: Tensor) -> tuple[Tensor, float]:
    """Return the tensor with norm 1, and the logarithm of its norm. Zeros stay as they are."""
    norm = torch.linalg.vector_norm(tensor).item()
    return (tensor / norm, math.log(norm)) if norm else (tensor, 0.0)


def mirrored(cores: Sequence[Tensor]) -> Cores:
    """Return the same chain, read from right to left."""
    return [core.permute(2, 1, 0) for core in reversed(cores)]


def absorb(matrix: Tensor, core: Tensor) -> Tensor:
    """Multiply a matrix into a core's left bond."""
    return (matrix @ core.flatten(1)).view(len(matrix), *core.shape[1:])


def orthogonalized(cores: Sequence[Tensor], stop: int) -> tuple[Cores, float]:
    """Make the cores before ``stop`` isometries. Returns the cores, and the log scale removed."""
    cores, log_scale = list(cores), 0.0
    for i in range(stop):
        q, r = torch.linalg.qr(cores[i].flatten(0, 1))
        cores[i] = q.reshape(*cores[i].shape[:2], -1)
        cores[i + 1], log = normalized(absorb(r, cores[i + 1]))
        log_scale += log
    return cores, log_scale


def truncated(
    cores: Sequence[Tensor],
    stop: int,
    rule: Truncation,
    *,
    log_scale: float | None,
    rest_is_isometric: bool = False,
) -> tuple[Cores, float]:
    """Like ``orthogonalized``, but truncate by the SVD of each pair of neighbours.

    Args:
        cores: The chain.
        stop: The site at which to end.
        rule: What to keep.
        log_scale: The scale that ``cores`` lack, which ``rule.cutoff`` takes into account.
            None applies the cutoff to the carried core as it is, with norm 1.
        rest_is_isometric: Whether all later cores are right isometries, which saves a QR.
    """
    cores, removed = list(cores), 0.0
    for i in range(stop):
        matrix = pair = cores[i].flatten(0, 1)
        if not rest_is_isometric:
            # The next core's triangular factor gives the pair's singular values at less cost.
            pair = matrix @ torch.linalg.qr(cores[i + 1].flatten(1).mH, mode="r").R.mH
        u, spectrum, _ = thin_svd(pair)
        scale = 1.0 if log_scale is None else math.exp(min(log_scale + removed, _MOST_LOG))
        u = u[:, : rule.n_kept(spectrum, scale)]
        cores[i] = u.reshape(*cores[i].shape[:2], -1)
        cores[i + 1], log = normalized(absorb(u.mH @ matrix, cores[i + 1]))
        removed += log
    return cores, removed


def canonical_form(
    cores: Sequence[Tensor],
    center: int,
    rule: Truncation | None,
    *,
    rescale: bool,
    orthogonalize: bool,
) -> tuple[Cores, float]:
    """Return cores that are isometries towards ``center``, and the log scale that they lack.

    Args:
        cores: The chain.
        center: The site that is no isometry.
        rule: What to keep; None uses QR and keeps everything.
        rescale: Whether a cutoff applies to rescaled singular values.
        orthogonalize: Whether to truncate Schmidt values, which do not depend on the gauge.
    """
    last, total = len(cores) - 1, 0.0

    def sweep(chain: Sequence[Tensor], stop: int, rule: Truncation | None, lacking: float) -> Cores:
        nonlocal total
        if rule is None:
            chain, log = orthogonalized(chain, stop)
        else:
            known = None if rescale else lacking
            chain, log = truncated(
                chain, stop, rule, log_scale=known, rest_is_isometric=orthogonalize
            )
        total += log
        return mirrored(chain)

    if orthogonalize and rule is not None:
        cores = sweep(mirrored(cores), last, None, 0.0)
        cores = sweep(sweep(cores, last, rule, total), last - center, None, 0.0)
        return cores, total
    cores = sweep(cores, center, rule, 0.0)
    if center == last:
        return mirrored(cores), total
    # Only the last pair of the second sweep includes the first one's scale.
    cores = mirrored(sweep(cores, last - center - 1, rule, 0.0))
    pair = sweep(cores[last - center - 1 : last - center + 1], 1, rule, total)
    cores[last - center - 1 : last - center + 1] = mirrored(pair)
    return mirrored(cores), total


def with_scale(cores: Sequence[Tensor], log_scale: float, site: int | None = None) -> Cores:
    """Multiply a scale into one site, or spread it evenly over all."""
    if site is None:
        return [core * math.exp(log_scale / len(cores)) for core in cores]
    return [core * math.exp(log_scale) if i == site else core for i, core in enumerate(cores)]


def log_overlap(bra: Sequence[Tensor], ket: Sequence[Tensor]) -> tuple[complex, float]:
    """Return the inner product of two chains as a phase and the logarithm of a size."""
    left_bra, left_ket = len(bra[0]), len(ket[0])
    start = torch.eye(left_bra * left_ket, dtype=ket[0].dtype)
    environment, log_size = start.view(-1, left_bra, left_ket), 0.0
    for a, b in zip(bra, ket, strict=True):
        half = (environment @ b.flatten(1)).view(len(start), -1, b.shape[2])
        environment, log = normalized(a.flatten(0, 1).mH @ half)
        log_size += log
    return phase_and_log(environment.flatten(1).trace().item(), log_size)


def phase_and_log(value: complex, log_size: float) -> tuple[complex, float]:
    return (value / abs(value), log_size + math.log(abs(value))) if value else (0.0, -math.inf)


def relative_error(
    original: Any, other: Any, overlap: Callable[..., tuple[complex, float]] = log_overlap
) -> float:
    """Return ``‖other - original‖ / ‖original‖``. Rounding hides errors below about 1e-6."""
    _, reference = overlap(original, original)
    _, own = overlap(other, other)
    if reference == -math.inf:
        return 0.0 if own == -math.inf else math.inf
    phase, mixed = overlap(original, other)
    ratios = [math.exp(min(log - reference, _MOST_LOG)) for log in (own, mixed)]
    return math.sqrt(max(0.0, 1 + ratios[0] - 2 * phase.real * ratios[1]))


def univocal_form(cores: Sequence[Tensor], noise: float) -> Cores:
    """Return left isometries of minimal rank, each rotated into one fixed triangular form.

    Schmidt values below ``noise`` count as zero.
    """
    cores, log_scale = canonical_form(
        cores, len(cores) - 1, Truncation(cutoff=noise), rescale=True, orthogonalize=True
    )
    for i in range(len(cores) - 1):
        rest, basis = cores[i].flatten(0, 1), []
        for _ in range(cores[i].shape[2]):
            # The rows' lengths do not depend on the rotation that is still free.
            lengths = rest.norm(dim=1)
            pivot = int((lengths > 0.618 * lengths.max()).nonzero()[0])
            basis.append(rest[pivot] / lengths[pivot])
            rest = rest - (rest @ basis[-1].conj()).outer(basis[-1])
        rotation = torch.stack(basis)
        cores[i], cores[i + 1] = cores[i] @ rotation.mH, absorb(rotation, cores[i + 1])
    return with_scale(cores, log_scale)


def direct_sum(first: Sequence[Tensor], second: Sequence[Tensor], is_open: bool) -> Cores:
    """Return the cores of the sum of two chains. Their bonds add up."""
    cores = []
    for a, b in zip(first, second, strict=True):
        top = torch.nn.functional.pad(a, (0, b.shape[2], 0, 0, 0, len(b)))
        cores.append(top + torch.nn.functional.pad(b, (a.shape[2], 0, 0, 0, len(a), 0)))
    if is_open:
        cores[0] = cores[0].sum(0, keepdim=True)
        cores[-1] = cores[-1].sum(2, keepdim=True)
    return cores
