"""Canonical forms of chains, as pure functions from cores to cores.

A core is ``(left, phys, right)``, in double precision on the CPU, and of any scale. An open chain
has outer bonds of size 1. Scales are carried as logarithms.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tnlib.kernels.modes import transforming
from tnlib.linalg.scales import Cores, absorbs_safely, conditioned, mirrored, normalized, with_scale
from tnlib.linalg.splitting import Truncation, split_matrix, thin_svd

_MOST_LOG = 709.0  # exp() of more than this overflows a double.


def widened(tensor: Tensor) -> Tensor:
    """Return a tensor in double precision on the CPU. It may share memory."""
    tensor = tensor.cpu()  # First, because Apple's device has no float64.
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def exact(tensor: Tensor) -> Tensor:
    """Return a copy of ``widened(tensor)`` without its gradient."""
    wide = widened(tensor.detach())
    return wide.clone() if wide.dtype == tensor.dtype else wide


def flattened(core: Tensor) -> Tensor:
    """Join the ``input`` and any ``output`` of ``(left, input, right, *output)`` into ``phys``."""
    return core if core.ndim == 3 else core.movedim(2, -1).flatten(1, -2)


def unflattened(core: Tensor, shape: Sequence[int]) -> Tensor:
    """Invert ``flattened``, given a shape whose bonds may differ."""
    return core if len(shape) == 3 else core.unflatten(1, (shape[1], *shape[3:])).movedim(-1, 2)


def absorb(matrix: Tensor, core: Tensor) -> Tensor:
    """Multiply a matrix into a core's left bond."""
    return (matrix @ core.flatten(1)).view(-1, *core.shape[1:])


def split_off(
    core: Tensor, following: Tensor | None, rule: Truncation | None, log_scale: float
) -> tuple[Tensor, Tensor]:
    """Return an isometry and the rest of a core, truncated by the SVD of ``core @ following``.

    Args:
        core: ``(..., bond)``. The isometry has the same leading axes.
        following: ``(bond, columns)``, or None for an isometry.
        rule: What to keep; None uses QR and keeps everything.
        log_scale: The scale that the product lacks, which ``rule.cutoff`` takes into account.
    """
    q, rest = torch.linalg.qr(core.flatten(0, -2))  # Unlike an SVD, it keeps a tiny column.
    q = q.reshape(*core.shape[:-1], -1)
    if rule is None:
        return q, rest
    # The triangular factor gives the same singular values at less cost.
    pair = rest if following is None else rest @ torch.linalg.qr(following.mH, mode="r").R.mH
    u, spectrum, _ = thin_svd(pair)
    u = u[:, : rule.n_kept(spectrum, math.exp(min(log_scale, _MOST_LOG)))]
    return q @ u, u.mH @ rest


def canonical_form(
    cores: Sequence[Tensor],
    center: int,
    rule: Truncation | None = None,
    *,
    rescale: bool = True,
    orthogonalize: bool = False,
) -> tuple[Cores, float]:
    """Return cores that are isometries towards ``center``, and the log scale that they lack.

    Args:
        cores: The chain or ring.
        center: The site that is no isometry.
        rule: What to keep; None uses QR and keeps everything.
        rescale: Whether a cutoff applies to rescaled singular values.
        orthogonalize: Whether to truncate Schmidt values, which do not depend on the gauge. That
            is done in any case if the gauge hides a direction that matters.
    """
    cores, logs, was_lopsided = conditioned(cores)
    last, removed = len(cores) - 1, 0.0
    # Each pass makes the cores before a site isometries, and then turns the chain round.
    passes = [(center, rule), (last - center, rule)]
    if is_centered := rule is not None and (orthogonalize or was_lopsided):
        passes = [(0, None), (last, None), (last, rule), (last - center, None)]
    for stop, own in passes:
        for i in range(stop):
            following = None if is_centered else cores[i + 1].flatten(1)
            lacking = logs[i] + logs[i + 1]
            cores[i], rest = split_off(cores[i], following, own, lacking)
            cores[i + 1], log = normalized(absorb(rest, cores[i + 1]))
            logs[i : i + 2] = 0.0, 0.0 if rescale else lacking + log
            removed += lacking + log if rescale else 0.0
        cores, logs = mirrored(cores), logs[::-1]
    cores[center], log = normalized(cores[center])
    log_scale = removed + sum(logs) + log if cores[center].any() else 0.0
    if rule is None or rule == Truncation() or len(cores[0]) == 1:
        return cores, log_scale
    cut, log_cut = _with_closing_bond_cut(cores, rule, 0.0 if rescale else log_scale)
    if len(cut[0]) == len(cores[0]):
        return cores, log_scale
    cores, log = canonical_form(cut, center)
    return cores, log_scale + log_cut + log


def _with_closing_bond_cut(cores: Cores, rule: Truncation, log_scale: float) -> tuple[Cores, float]:
    """Truncate the bond that closes a ring, as the middle one of a ring that starts opposite."""
    if len(cores) == 1:
        return [cores[0].diagonal(0, 0, 2).sum(1).view(1, -1, 1)], 0.0
    half, last = len(cores) // 2, (len(cores) - 1) // 2
    turned, log = canonical_form([*cores[half:], *cores[:half]], last)
    turned[last], rest = split_off(turned[last], None, rule, log_scale + log)
    turned[last + 1] = absorb(rest, turned[last + 1])
    return [*turned[last + 1 :], *turned[: last + 1]], log


def with_random_signs(cores: Sequence[Tensor]) -> Cores:
    """Return the same chain, with a random sign on each direction of its inner bonds."""
    cores = list(cores)
    for i in range(len(cores) - 1):
        signs = torch.randint(2, cores[i].shape[2:], device=cores[i].device) * 2 - 1
        cores[i], cores[i + 1] = cores[i] * signs, cores[i + 1] * signs[:, None, None]
    return cores


def shared_triangle(first: Tensor, second: Tensor) -> list[Tensor]:
    """Return the columns of two matrices in one orthonormal basis of them all."""
    triangle = torch.linalg.qr(torch.cat([first, second], -1), mode="r").R
    return list(triangle.tensor_split([first.shape[-1]], -1))


def relative_distance(a: Tensor, b: Tensor, log_scale: float = 0.0) -> float:
    """Return ``‖b - a‖ / ‖a‖``, where ``b`` lacks this scale."""
    (a, log_a), (b, log_b) = normalized(a), normalized(b)
    if not a.any():
        return math.inf if b.any() else 0.0
    difference, log = normalized(b * math.exp(min(log_scale + log_b - log_a, _MOST_LOG)) - a)
    return math.exp(log) if difference.any() else 0.0


def relative_error(original: Sequence[Tensor], other: Sequence[Tensor]) -> float:
    """Return ``‖other - original‖ / ‖original‖``.

    Both are written in one orthonormal basis and then subtracted. Inner products would give the
    square of the error, and so lose half the digits.
    """
    (first, first_logs, _), (second, second_logs, _) = conditioned(original), conditioned(other)
    both, scales = (first, second), (first_logs, second_logs)
    # The left states of each, as (basis, the direction in which a ring started, bond).
    states = [torch.eye(len(cores[0]), dtype=cores[0].dtype, device="cpu")[None] for cores in both]
    for pair in zip(*both, strict=True):
        longer = []
        for state, core, logs in zip(states, pair, scales, strict=True):
            product, log = normalized(torch.einsum("ksl,lpr->kpsr", state, core))
            longer.append(product.flatten(0, 1))
            logs.append(log)
        parts = shared_triangle(*[state.flatten(1) for state in longer])
        states = [a.unflatten(1, b.shape[1:]) for a, b in zip(parts, longer, strict=True)]
    a, b = [state.diagonal(0, 1, 2).sum(1) for state in states]
    return relative_distance(a, b, math.fsum([*second_logs, *[-log for log in first_logs]]))


def entropy(cores: Sequence[Tensor], stop: int) -> tuple[Tensor, Tensor]:
    """Return the entropy of an open chain's cut before ``stop``, and its log norm. With gradients."""
    return _entropy(stop, cores) if transforming() else _Entropy.apply(stop, *cores)


class _Entropy(torch.autograd.Function):
    """Builds the graph only when a gradient is wanted, as that takes longer than the result."""

    @staticmethod
    def forward(ctx: Any, stop: int, *cores: Tensor) -> tuple[Tensor, Tensor]:
        ctx.stop = stop
        ctx.save_for_backward(*cores)
        return _entropy(stop, cores)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            cores = [core.view_as(core).requires_grad_() for core in ctx.saved_tensors]
            results = _entropy(ctx.stop, cores)
        again = torch.is_grad_enabled()
        return None, *torch.autograd.grad(results, cores, grads, create_graph=again)


def _entropy(stop: int, cores: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    cores, logs, _ = conditioned(cores)
    sides = []
    for side in (cores[:stop], mirrored(cores[stop:])):
        rest = cores[0].new_ones(1, 1)
        for core in side:
            product = (rest @ core.flatten(1)).view(-1, core.shape[2])
            if product.requires_grad or transforming():
                _, rest = split_matrix(product, "qr", "right", Truncation())
            else:
                rest = torch.linalg.qr(product, mode="r").R
            rest, log = normalized(rest)
            logs.append(log)
        sides.append(rest)
    center, log = normalized(sides[0] @ sides[1].T)
    squares = torch.linalg.svdvals(center).square()
    shares = squares / squares.sum().clamp(min=0.5)  # The sum is 1, or 0 for a state that is.
    # s² log s² has the slope 0 at s = 0, which the chain rule would make 0 * inf.
    terms = shares * shares.where(shares > 0, 1.0).log()
    return -terms.sum(), math.fsum([*logs, log]) + squares.sum().log() / 2


def univocal_form(cores: Sequence[Tensor], noise: float) -> Cores:
    """Return left isometries of minimal rank, each rotated into one fixed triangular form.

    Schmidt values below ``noise`` count as zero.
    """
    last, rule = len(cores) - 1, Truncation(cutoff=noise)
    cores, log_scale = canonical_form(cores, last, rule, orthogonalize=True)
    for i in range(last):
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


def closed_ends(left: Tensor, cores: Sequence[Tensor], right: Tensor) -> tuple[Cores, float]:
    """Absorb boundary vectors into cores ``(left, phys, right, ...)`` of any dtype.

    Returns:
        The cores, and the log scale that they lack. That is 0, and the gauge stays, unless the
        products would leave the dtype's range; the cores are then in double precision on the CPU.
    """
    cores, log_scale = list(cores), 0.0
    last = cores[-1].transpose(0, 2)
    if len(cores) == 1:  # One core takes both vectors.
        last = torch.tensordot(left, cores[0], 1).unsqueeze(0).transpose(0, 2)
    can_read = not (left.is_meta or transforming() or torch.compiler.is_compiling())
    if can_read and not (absorbs_safely(left, cores[0]) and absorbs_safely(right, last)):
        whole = [left.view(1, 1, -1), *map(flattened, cores), right.view(-1, 1, 1)]
        (left, *flat, right), logs, _ = conditioned([widened(core) for core in whole])
        left, right, log_scale = left.flatten(), right.flatten(), math.fsum(logs)
        cores = list(map(unflattened, flat, [core.shape for core in cores]))
    cores[0] = torch.tensordot(left, cores[0], 1).unsqueeze(0)
    cores[-1] = torch.tensordot(cores[-1], right, ([2], [0])).unsqueeze(2)
    return cores, log_scale


def direct_sum(first: Sequence[Tensor], second: Sequence[Tensor], is_open: bool) -> Cores:
    """Return the cores of the sum of two chains. Their bonds add up."""
    cores = [
        pad(a, (0, b.shape[2], 0, 0, 0, len(b))) + pad(b, (a.shape[2], 0, 0, 0, len(a), 0))
        for a, b in zip(first, second, strict=True)
    ]
    if is_open:
        cores[0] = cores[0].sum(0, keepdim=True)
        cores[-1] = cores[-1].sum(2, keepdim=True)
    return cores
