"""Lets a Triton kernel prove itself on a GPU that it may never have met."""

import os
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlib.kernels import bridge
from tnlib.kernels.modes import can_wait, on_host

_TOLERANCE, _ROUNDS = 1e-3, 3
_MARGIN = 1.5  # So that noise in the timing changes no verdict.
# For every launch. Triton warns unless it is told whether to fuse multiplications and additions.
LAUNCH = {"enable_fp_fusion": True}
_verdicts: dict[tuple[str, Hashable, torch.device], bool] = {}


class Trial(NamedTuple):
    """A call with one result, and for each operand its shape and the bounds of its random entries."""

    call: Callable[[], bridge.Compiled]
    operands: Sequence[tuple[tuple[int, ...], float, float]]


def suits_triton(tensors: bridge.Tensors) -> bool:
    """Return whether these tensors are float32 on CUDA, and the user has not switched Triton off."""
    is_suited = tensors[0].dtype == torch.float32 and bridge.suits(tensors, on_cuda=True)
    return is_suited and os.environ.get("TNLIB_TRITON") != "0"


def is_proven(what: str, variant: Hashable, like: Tensor, trial: Callable[[], Trial]) -> bool:
    """Return whether a kernel runs on this device, agrees with the portable path, and is faster.

    Each variant that is compiled on its own is tried once. If it fails, a warning says why.
    """
    key = what, variant, like.device
    if key not in _verdicts and can_wait(like):
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(like.device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(
                Tensor.detach, Tensor.detach
            ),  # Not the caller's.
        ):
            objection = _objection(trial(), like.device)
        _verdicts[key] = not objection
        if objection:
            warnings.warn(
                f"tnlib runs {what} on {like.device} without its Triton kernel, since {objection}. "
                "Results are unaffected.",
                stacklevel=2,
            )
    return _verdicts.get(key, False)


def _operands(trial: Trial, device: torch.device) -> list[Tensor]:
    random = np.random.default_rng(0)  # The user's generators stay as they are.
    drawn = [random.uniform(low, high, shape) for shape, low, high in trial.operands]
    return [torch.from_numpy(it).to(device, torch.float32).requires_grad_() for it in drawn]


def _results(trial: Trial, operands: list[Tensor], is_portable: bool) -> list[Tensor]:
    call = trial.call()
    (result,) = call.portable(*operands) if is_portable else bridge.run(call, operands)
    wanted = [it for it in operands if it.requires_grad]
    return [result.detach(), *torch.autograd.grad(result, wanted, result.detach())]


def _seconds(run: Callable[[], list[Tensor]]) -> float:
    started = time.perf_counter()
    on_host(run()[-1].flatten()[:1])
    return time.perf_counter() - started


def _objection(trial: Trial, device: torch.device) -> str:
    operands = _operands(trial, device)
    runs = [partial(_results, trial, operands, is_portable) for is_portable in (False, True)]
    try:
        found = runs[0]()
        # Prediction, and training without the gradient of one operand, are compiled on their own.
        bridge.run(trial.call(), [it.detach() for it in operands])
        for left_out in operands if len(operands) > 1 else ():
            _results(trial, [it.detach() if it is left_out else it for it in operands], False)
    except Exception as error:  # A compiler or a driver may raise anything.
        return f"it cannot run ({type(error).__name__}: {' '.join(str(error).split()):.200})"
    expected = _results(trial, [it.double() for it in operands], True)  # Safe from TF32.
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    if not torch.stack(errors).max() < _TOLERANCE:
        return "its results differ"
    own, other = [min(_seconds(run) for _ in range(_ROUNDS)) for run in runs]
    return f"it takes {own / other:.1f} times as long" if own > _MARGIN * other else ""
