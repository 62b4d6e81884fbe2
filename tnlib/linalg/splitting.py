"""Differentiable splits into an isometry ``Q`` and the rest, ``Qᴴ A``, and a train of those.

Only ``Q`` comes from LAPACK. The rest is an ordinary product, so rotations among the kept vectors
cancel in any loss that does not depend on the gauge. Their ill-conditioned terms can then be
dropped where singular values repeat or vanish, and gradients stay finite and, where the split is
differentiable at all, exact.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any, get_args

import torch
from torch import Tensor

from tnlib.compiler.ops import Side, SplitMode
from tnlib.devices import for_norms
from tnlib.kernels.modes import can_inspect, transforming

MODES: tuple[SplitMode, ...] = get_args(SplitMode)


@dataclass(frozen=True, slots=True, kw_only=True)
class Truncation:
    """How many singular values to keep. The tightest limit wins, and one always survives.

    Attributes:
        rank: The most to keep.
        cum_percentage: Keep the fewest whose sum reaches this share of the total. Values are
            summed, not squared, and their scale does not matter.
        cutoff: Keep those that are at least this large.

    Example:
        >>> Truncation(cum_percentage=0.75).n_kept(torch.tensor([4.0, 2.0, 1.0, 1.0]))
        2
    """

    rank: int | None = None
    cum_percentage: float | None = None
    cutoff: float | None = None

    def __post_init__(self) -> None:
        if self.rank is not None and (not isinstance(self.rank, Integral) or self.rank < 1):
            raise ValueError(f"rank must be an integer of at least 1, got {self.rank!r}")
        if self.cum_percentage is not None and not 0 < self.cum_percentage <= 1:
            raise ValueError(f"cum_percentage must be in (0, 1], got {self.cum_percentage}")
        if self.cutoff is not None and not self.cutoff >= 0:
            raise ValueError(f"cutoff must be at least 0, got {self.cutoff}")

    @property
    def reads_values(self) -> bool:
        """Whether the rank depends on the singular values, and not on shapes alone."""
        return self.cum_percentage is not None or self.cutoff is not None

    def n_kept(self, spectrum: Tensor, scale: float = 1.0) -> int:
        """Return the rank for ``scale * spectrum``, which descends along its last axis.

        With batch axes, each rule keeps what its most demanding sample needs.
        """
        limits = [spectrum.shape[-1], self.rank or spectrum.shape[-1]]
        if self.reads_values and spectrum.numel():
            values = spectrum.detach().cpu().double().numpy()
            if self.cum_percentage is not None:
                running = values.cumsum(-1)
                short = running < self.cum_percentage * running[..., -1:]
                limits.append(short.sum(-1).max() + 1)
            if self.cutoff is not None:
                limits.append(max(1, (values * scale >= self.cutoff).sum(-1).max()))
        return int(min(limits))


def check_mode(mode: str, rule: Truncation, allowed: tuple[str, ...] = MODES) -> None:
    """Raise unless ``mode`` is allowed and can honour ``rule``."""
    if mode not in allowed:
        raise ValueError(f"mode must be one of {allowed}, got {mode!r}")
    if mode in ("qr", "rq") and (rule.rank is not None or rule.reads_values):
        raise ValueError(f"mode {mode!r} cannot truncate; use mode 'svd' with {rule}")


def _factorize(function: Callable[[Tensor], Sequence[Tensor]], matrix: Tensor) -> list[Tensor]:
    """Factorize on the CPU for Apple's device, and retry there in float64 after a failure."""
    first = matrix.cpu() if matrix.device.type == "mps" else matrix
    if (dtype := torch.promote_types(matrix.dtype, torch.float32)) != matrix.dtype:
        first = first.to(dtype)
    try:
        factors = function(first)
        if first is matrix:
            return list(factors)
    except torch.linalg.LinAlgError:
        factors = function(matrix.cpu().to(torch.promote_types(matrix.dtype, torch.float64)))
    real = matrix.dtype.to_real()
    return [f.to(matrix.dtype if f.is_complex() else real).to(matrix.device) for f in factors]


def thin_svd(matrix: Tensor) -> list[Tensor]:
    """Return ``U``, ``S`` and ``Vᴴ``, on any device."""
    return _factorize(lambda a: torch.linalg.svd(a, full_matrices=False), matrix)


def _tolerance(matrix: Tensor) -> float:
    return torch.finfo(matrix.dtype).eps ** (2 / 3)


class _Isometry(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(inputs[0], output[0])
        ctx.save_for_forward(inputs[0], output[0])
        ctx.mark_non_differentiable(output[1])


class _SingularVectors(_Isometry):
    """Returns the left singular vectors, and the singular values without a gradient."""

    @staticmethod
    def forward(matrix: Tensor) -> tuple[Tensor, Tensor]:
        matrix = matrix.nan_to_num(0.0, 0.0, 0.0)  # NaN comes back through Qᴴ A.
        rows, columns = matrix.shape[-2:]
        if rows <= columns and matrix.is_cpu and matrix.dtype in (torch.float32, torch.complex64):
            # Squaring in double precision loses nothing that single precision had, and is faster.
            wide = matrix.to(torch.promote_types(matrix.dtype, torch.float64))
            with suppress(torch.linalg.LinAlgError):
                squares, u = torch.linalg.eigh(wide @ wide.mH)
                return u.flip(-1).to(matrix.dtype), squares.flip(-1).clamp(min=0).sqrt().float()
        u, s, _ = thin_svd(matrix)
        return u, s

    @staticmethod
    def _terms(matrix: Tensor, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return ``S Vᴴ`` times a scale, and ``1 / (s_j² - s_i²)`` and ``1 / s²`` over it."""
        size = matrix.detach().abs().amax((-2, -1), keepdim=True)
        size = torch.where(size > 0, size, 1)
        rest = u.mH @ matrix / size
        squares = (rest * rest.conj()).real.sum(-1).unsqueeze(-2)
        s = squares.detach().sqrt()
        least = _tolerance(matrix) * s[..., :1]
        apart, large = (s - s.mT).abs() > least, s > least
        gaps = apart / (squares - squares.mT).where(apart, 1)
        return rest / size, gaps, large / squares.where(large, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Tensor:
        matrix, u = ctx.saved_tensors
        rest, gaps, inverses = _SingularVectors._terms(matrix, u)
        inside = u.mH @ grad
        return (u @ (gaps * (inside - inside.mH)) + (grad - u @ inside) * inverses) @ rest

    @staticmethod
    def jvp(ctx: Any, change: Tensor) -> tuple[Tensor, None]:
        matrix, u = ctx.saved_tensors
        rest, gaps, inverses = _SingularVectors._terms(matrix, u)
        moved = change @ rest.mH
        inside = u.mH @ moved
        return u @ (gaps * (inside + inside.mH)) + (moved - u @ inside) * inverses, None


class _Orthonormal(_Isometry):
    """Returns the ``Q`` of a QR factorization, and ``R`` without a gradient."""

    @staticmethod
    def forward(matrix: Tensor) -> tuple[Tensor, Tensor]:
        q, r = _factorize(torch.linalg.qr, matrix)
        return q, r

    @staticmethod
    def _inverse(matrix: Tensor, q: Tensor) -> Tensor:
        square = q.mH @ matrix[..., : q.shape[-1]]
        square = square.masked_fill(~square.isfinite(), 0)
        return _factorize(lambda r: [torch.linalg.pinv(r, rtol=_tolerance(matrix))], square)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Tensor:
        matrix, q = ctx.saved_tensors
        inside = q.mH @ grad
        turn = inside - inside.mH
        lower = (turn.tril() + turn.tril(-1)) / 2
        result = (grad + q @ (lower - inside)) @ _Orthonormal._inverse(matrix, q).mH
        return torch.nn.functional.pad(result, (0, matrix.shape[-1] - q.shape[-1]))

    @staticmethod
    def jvp(ctx: Any, change: Tensor) -> tuple[Tensor, None]:
        matrix, q = ctx.saved_tensors
        moved = change[..., : q.shape[-1]] @ _Orthonormal._inverse(matrix, q)
        inside = q.mH @ moved
        lower = (inside.tril() + inside.tril(-1)) / 2
        return moved + q @ (lower - lower.mH - inside), None


def split_matrix(
    matrix: Tensor, mode: SplitMode, side: Side, rule: Truncation
) -> tuple[Tensor, Tensor]:
    """Return two factors whose product is ``matrix``, or its best truncation under ``rule``.

    Args:
        matrix: ``(*batch, rows, columns)``.
        mode: One of ``MODES``. ``"svdr"`` gives each pair of singular vectors a random sign.
        side: The factor that takes the singular values, ``"left"`` or ``"right"``.
        rule: What to keep.
    """
    if mode == "rq" or (mode != "qr" and side == "left"):
        q, rest = split_matrix(matrix.mH, "qr" if mode == "rq" else mode, "right", rule)
        return rest.mH.resolve_conj(), q.mH.resolve_conj()
    matrix = matrix.resolve_conj()
    needs_node = transforming() or (matrix.requires_grad and torch.is_grad_enabled())
    if mode == "qr" and not needs_node:
        return _Orthonormal.forward(matrix)
    if mode == "qr":
        q, triangle = _Orthonormal.apply(matrix)
        rest = q.mH @ matrix
        return q, triangle + (rest - rest.detach())
    q, spectrum = (_SingularVectors.apply if needs_node else _SingularVectors.forward)(matrix)
    if (rank := rule.n_kept(spectrum)) < q.shape[-1]:
        q = q[..., :rank]
    if mode == "svdr":
        q = q * (torch.randint(2, q.shape[-1:], device=q.device) * 2 - 1)
    return q, q.mH @ matrix


def split_tensor(
    n_batch: int, n_left: int, mode: SplitMode, side: Side, rule: Truncation, tensor: Tensor
) -> tuple[Tensor, Tensor]:
    """Split ``(*batch, *left, *right)`` into ``(*batch, *left, k)`` and ``(*batch, k, *right)``."""
    batch, left = tensor.shape[:n_batch], tensor.shape[n_batch : n_batch + n_left]
    right = tensor.shape[n_batch + n_left :]
    a, b = split_matrix(tensor.reshape(*batch, math.prod(left), math.prod(right)), mode, side, rule)
    return a.reshape(*batch, *left, a.shape[-1]), b.reshape(*batch, b.shape[-2], *right)


def _norms(core: Tensor, dim: tuple[int, ...]) -> Tensor:
    """Return norms along ``dim``, also where the squares are out of range."""
    peaks = core.detach().abs().amax(dim, keepdim=True).clamp(min=torch.finfo(core.dtype).tiny)
    return torch.linalg.vector_norm(for_norms(core.detach()) / peaks, dim=dim, keepdim=True) * peaks


def tensor_train(
    tensor: Tensor, n_batches: int, rule: Truncation, *, spread: bool = False, balance: bool = False
) -> list[Tensor]:
    """Split a tensor from left to right into cores ``(*batch, left, phys, right)``.

    Args:
        tensor: ``(*batch, *phys)``.
        n_batches: The number of batch axes.
        rule: What to keep at each bond.
        spread: Whether to spread the norm evenly, instead of leaving it in the last core. It is
            spread in any case where half precision could not hold it there.
        balance: Whether to give both sides of each bond the roots of its singular values, which
            suits training better than isometries do.
    """
    batch, dims = tensor.shape[:n_batches], tensor.shape[n_batches:]
    rest, left, cores = tensor.to(torch.promote_types(tensor.dtype, torch.float32)), 1, []
    for site, size in enumerate(dims[:-1]):
        matrix = rest.reshape(*batch, left * size, math.prod(dims[site + 1 :]))
        core, rest = split_matrix(matrix, "svd", "right", rule)
        cores.append(core.unflatten(-2, (left, size)))
        left = core.shape[-1]
    cores.append(rest.reshape(*batch, left, dims[-1], 1))
    if balance:
        for site in reversed(range(1, len(cores))):
            lengths = _norms(cores[site], (-2, -1))
            roots = lengths.clamp(min=1e-6 * float(lengths.max()) or 1.0).sqrt()
            cores[site - 1] = cores[site - 1] * roots.movedim(-3, -1)
            cores[site] = cores[site] / roots
    if spread or (rest.dtype != tensor.dtype and cores[-1].to(tensor.dtype).isinf().any()):
        norms = _norms(cores[-1], (-3, -2, -1))
        norms = norms.masked_fill(norms == 0, 1)
        cores = [core * norms ** (1 / len(cores)) for core in [*cores[:-1], cores[-1] / norms]]
    cores = [core.to(tensor.dtype) for core in cores]
    if can_inspect(tensor) and not cores[-1].isfinite().all() and tensor.isfinite().all():
        raise OverflowError(f"the tensor's norm does not fit {tensor.dtype}; use a wider dtype")
    return cores
