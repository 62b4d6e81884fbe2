"""Runs a plan as fast as the range of its values allows.

The fast kernels report whether anything overflowed, or underflowed where it could matter. If so,
the plan runs again in double precision, and failing that with an exponent for every entry.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any

import torch
from torch import Tensor

from tnlib.kernels import magnitudes
from tnlib.kernels.modes import can_read, is_capturing, peak
from tnlib.planning.plan import Plan, unfused
from tnlib.runtime.steps import run_steps
from tnlib.runtime.wide import run_wide

_HALVES = (torch.float16, torch.complex32)  # Hardly a product fits their range.
_OUT_OF_RANGE = (
    "tnlib: an intermediate value left the range of its dtype, and a traced or exported graph "
    "cannot compute it again in a wider one; call the model itself, or convert it with .double()"
)


def run_checked(plan: Plan, operands: Sequence[Tensor], room: int) -> Tensor:
    """Return a result that is right, with its gradient, wherever its dtype can hold it."""
    dtypes = {operand.dtype for operand in operands if operand.ndim}
    if len(dtypes) > 1 or not dtypes.isdisjoint(_HALVES):
        dtype = reduce(torch.promote_types, dtypes)
        real = torch.float32 if dtype in _HALVES else dtype.to_real()
        if any(it.to_real() != real for it in dtypes):
            return _like(run_checked(plan, _promoted(operands, real), room // 2), dtype)
    result, in_range = _attempt(plan, operands, room)
    if in_range is True:
        return result
    if not can_read(result):
        return _guarded(result, in_range)
    if _holds(in_range):
        return result
    dtype, device = result.dtype, result.device
    del result
    operands = _promoted(
        [it.cpu() if device.type == "mps" else it for it in operands], torch.float64
    )
    if dtype.to_real() != torch.float64:
        result, in_range = _attempt(plan, operands, room)
        if _holds(in_range):
            return _like(result, dtype).to(device)
    return _like(run_wide(unfused(plan), operands), dtype).to(device)


def _attempt(plan: Plan, operands: Sequence[Tensor], room: int) -> tuple[Tensor, Any]:
    result, reports = run_steps(plan, operands, room)
    if not reports:
        return result, True
    verdicts = [report.in_range for report in reports]
    if result.requires_grad:
        verdicts.append(magnitudes.gradients_stay_in_range(reports, result))
    return result, reduce(and_, verdicts)


def _holds(in_range: Any) -> bool:
    return bool(peak(~in_range) == 0) if isinstance(in_range, Tensor) else bool(in_range)


def _guarded(result: Tensor, in_range: Any) -> Tensor:
    """Make a graph fail where it would be wrong. An assertion would take a GPU's context along."""
    if is_capturing(result):
        return result.masked_fill(~in_range, math.nan)
    torch._assert_async(in_range | result.isnan().any(), _OUT_OF_RANGE)
    return result


def _promoted(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [tensor.to(torch.promote_types(tensor.dtype, dtype)) for tensor in tensors]


def _like(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result.to(dtype if result.is_complex() else dtype.to_real())
