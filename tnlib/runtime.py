"""Runs plans on tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tnlib.kernels import chain, dense, regroup, scaling
from tnlib.kernels.chain.layer import layer
from tnlib.linalg import splitting
from tnlib.planning.plan import Plan

KERNELS: dict[str, Callable[..., Any]] = {
    "arithmetic": dense.arithmetic,
    "concatenate": dense.concatenate,
    "conj": torch.conj,
    "crop": dense.crop,
    "cut": dense.cut,
    "einsum": dense.einsum,
    "entrywise": dense.entrywise,
    "gather": regroup.gather,
    "identity": dense.identity,
    "layer": layer,
    "log_abs": scaling.log_abs,
    "narrow": dense.narrow,
    "ones": dense.ones,
    "regroup": regroup.regroup,
    "unflatten": dense.unflatten,
    "normalize": scaling.normalize,
    "pair": dense.pair,
    "permute": dense.permute,
    "renormalize": dense.renormalize,
    "rescale": scaling.rescale,
    "reshape": dense.reshape,
    "split": splitting.split_tensor,
    "stack": dense.stack,
    "sweep": chain.sweep,
    "take": dense.take,
    "tile": dense.tile,
    "unbind": dense.unbind,
    "weigh": dense.weigh,
    "with_number": dense.with_number,
}


def run(plan: Plan, operands: Sequence[Tensor]) -> Tensor:
    """Run a plan in the precision of its operands.

    Autocast is off meanwhile: rounding errors add up over hundreds of factors.
    """
    device = operands[0].device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return _run(plan, operands)
    return _run(plan, operands)


def _run(plan: Plan, operands: Sequence[Tensor]) -> Tensor:
    live = dict(zip(plan.program.inputs, operands, strict=True))
    for kernel, reads, writes, settings, frees in plan.calls:
        result = KERNELS[kernel](*settings, *[live[value] for value in reads])
        if isinstance(result, Tensor):
            live[writes[0]] = result
        else:
            live.update(zip(writes, result, strict=True))
        for value in frees:
            del live[value]
    return live[plan.program.output]
