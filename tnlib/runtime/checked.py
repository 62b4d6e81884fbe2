"""Runs a plan as fast as the range of its values allows.

The fast kernels report whether anything overflowed, or underflowed where it could matter. If so,
the plan runs again in double precision, and failing that with an exponent for every entry.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import and_

import torch
from torch import Tensor

from tnlib.kernels.magnitudes import Report, gradients_stay_in_range
from tnlib.kernels.modes import can_read, is_capturing, peak, transforming
from tnlib.runtime.executable import Executable
from tnlib.runtime.wide import run_wide

_HALVES = (torch.float16, torch.complex32)  # Hardly a product fits their range.
_OUT_OF_RANGE = (
    "tnlib: an intermediate value left the range of its dtype, and a traced or exported graph "
    "cannot compute it again in a wider one; call the model itself, or convert it with .double()"
)


def in_working_precision(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the operands in one precision. That of a number without axes does not count."""
    dtypes = {operand.dtype for operand in operands if operand.ndim}
    if len(dtypes) < 2 and dtypes.isdisjoint(_HALVES):
        return operands
    dtype = reduce(torch.promote_types, dtypes)
    return _promoted(operands, torch.float32 if dtype in _HALVES else dtype.to_real())


def run_checked(executable: Executable, given: Sequence[Tensor], max_elements: int) -> Tensor:
    """Return a result that is right, with its gradient, wherever its dtype can hold it."""
    operands = in_working_precision(given)
    result, reports = executable.run(operands, max_elements)
    if reports and (in_range := _verdict(result, reports)) is not True:
        if isinstance(in_range, Tensor) and not can_read(result):
            result = _guarded(result, in_range)
        elif not _holds(in_range):
            result = _wider(executable, operands, max_elements, result.detach())
    if operands is given:
        return result
    return _like(result, reduce(torch.promote_types, {it.dtype for it in given if it.ndim}))


def _wider(
    executable: Executable, operands: Sequence[Tensor], max_elements: int, like: Tensor
) -> Tensor:
    is_on_apple = like.device.type == "mps"  # It has no doubles.
    operands = _promoted([it.cpu() if is_on_apple else it for it in operands], torch.float64)
    if like.dtype.to_real() != torch.float64:
        result, reports = executable.run(operands, max_elements)
        if not reports or _holds(_verdict(result, reports)):
            return _like(result, like.dtype).to(like.device)
    return _like(run_wide(executable.recorded, operands), like.dtype).to(like.device)


def _verdict(result: Tensor, reports: list[Report]) -> Tensor | bool:
    verdicts = [report.in_range for report in reports]
    if result.requires_grad:
        verdicts.append(gradients_stay_in_range(reports, result))
    return reduce(and_, verdicts)


def _holds(in_range: Tensor | bool) -> bool:
    return bool(peak(~in_range) == 0) if isinstance(in_range, Tensor) else bool(in_range)


def _guarded(result: Tensor, in_range: Tensor) -> Tensor:
    """Make a graph fail where it would be wrong."""
    # An assertion would take a GPU's context along, and vmap has no rule for one.
    if not (is_capturing(result) or transforming()):
        torch._assert_async(in_range | result.isnan().any(), _OUT_OF_RANGE)
        if not torch.compiler.is_exporting():  # ONNX drops assertions.
            return result
    return result.masked_fill(~in_range, math.nan)


def _promoted(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [tensor.to(torch.promote_types(tensor.dtype, dtype)) for tensor in tensors]


def _like(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result.to(dtype if result.is_complex() else dtype.to_real())
