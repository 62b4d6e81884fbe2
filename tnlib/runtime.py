"""Runs plans on tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tnlib.kernels import chain, dense, regroup, scaling, tape
from tnlib.kernels.chain.layer import layer
from tnlib.linalg import splitting
from tnlib.planning.plan import Call, Plan

KERNELS: dict[str, Callable[..., Any]] = {
    "arithmetic": dense.arithmetic,
    "concatenate": dense.concatenate,
    "conj": dense.conj,
    "crop": dense.crop,
    "cut": dense.cut,
    "einsum": dense.einsum,
    "entrywise": dense.entrywise,
    "gather": dense.gather,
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


def run(plan: Plan, operands: Sequence[Tensor], room: int = 0) -> Tensor:
    """Run a plan in the precision of its operands.

    Args:
        plan: The steps.
        operands: Its inputs.
        room: The most elements for an array of the tape kernel. Without any, steps run one by one.
    """
    live = dict(zip(plan.program.inputs, operands, strict=True))
    _call(plan.calls, live)
    if plan.tail and room:
        inputs = [live[value] for value in plan.tail.inputs]
        result = tape.play(plan.tail, partial(_run_tail, plan), room, inputs)
        if result is not None:
            return result
        del inputs
    _call(plan.tail_calls, live)
    return live[plan.program.output]


def _run_tail(plan: Plan, *inputs: Tensor) -> Tensor:
    live = dict(zip(plan.tail.inputs, inputs, strict=True))  # type: ignore[union-attr]
    _call(plan.tail_calls, live)
    return live[plan.program.output]


def _call(calls: Sequence[Call], live: dict[int, Tensor]) -> None:
    """Make calls, with autocast off: rounding errors add up over hundreds of factors."""
    if not calls:
        return
    first = live[calls[0].reads[0]]
    device = "cpu" if first.is_cpu else first.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return _call(calls, live)
    for kernel, reads, writes, settings, frees in calls:
        result = KERNELS[kernel](*settings, *[live[value] for value in reads])
        if isinstance(result, Tensor):
            live[writes[0]] = result
        else:
            live.update(zip(writes, result, strict=True))
        for value in frees:
            del live[value]
