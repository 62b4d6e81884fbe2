"""Values held as ``mantissa * 2**exponent``, so that long products stay in range."""

import math

import torch
from torch import Tensor

from tnlib.compiler import ops
from tnlib.compiler.ir import Axes
from tnlib.kernels import implements


def _exponent_limit(dtype: torch.dtype) -> int:
    return 1022 if dtype == torch.float64 else 126


def split_exponent(axes: Axes, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Split off a power of two, so that the largest entry over ``axes`` lies in about [1, 2).

    The exponent lacks ``axes``. It cancels in the product, so it needs no gradient.
    """
    size = tensor.detach().abs()
    size = size.amax(axes, keepdim=True) if axes else size
    size = size.to(torch.promote_types(size.dtype, torch.float32))
    limit = _exponent_limit(size.dtype)
    # Apple's back end has no frexp. log2(0) is -inf, and zeros keep the exponent 0.
    exponent = size.log2().floor().nan_to_num(0.0, 0.0, 0.0).clamp(-limit, limit)
    return (tensor * (-exponent).exp2()).to(tensor.dtype), exponent.squeeze(
        axes
    ) if axes else exponent


implements(ops.SplitExponent)(lambda op, tensor: split_exponent(op.axes, tensor))


def _total(placements: tuple[Axes, ...], exponents: tuple[Tensor, ...], rank: int) -> Tensor:
    """Sum exponents whose axes belong at ``placements``, ready to broadcast."""
    sums: dict[Axes, Tensor] = {}
    for axes, exponent in zip(placements, exponents, strict=True):
        sums[axes] = sums[axes] + exponent if axes in sums else exponent
    parts = []
    for axes, exponent in sums.items():
        widened = exponent.reshape((*exponent.shape, *[1] * (rank - len(axes))))
        leading = tuple(range(len(axes)))
        parts.append(widened if axes == leading else widened.movedim(leading, axes))
    return sum(parts[1:], parts[0])


def half_power(op: ops.TakesExponents, mantissa: Tensor, *exponents: Tensor) -> Tensor:
    """Return the root of ``2**sum(exponents)``, which can be out of range while a result is not."""
    exponent = _total(op.placements, exponents, mantissa.ndim)
    limit = _exponent_limit(exponent.dtype)
    return (exponent * 0.5).clamp(-limit, limit).exp2()


@implements(ops.ApplyExponents)
def apply_exponents(op: ops.TakesExponents, mantissa: Tensor, *exponents: Tensor) -> Tensor:
    half = half_power(op, mantissa, *exponents)
    return (mantissa * half * half).to(mantissa.dtype)


@implements(ops.LogAbs)
def _log_abs(op: ops.TakesExponents, mantissa: Tensor, *exponents: Tensor) -> Tensor:
    log = mantissa.abs().log()
    if not exponents:
        return log
    return (log + _total(op.placements, exponents, log.ndim) * math.log(2)).to(log.dtype)
