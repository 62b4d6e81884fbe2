"""A whole layer as one kernel: two arms that meet, at an output core or directly."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tnlib.kernels import fusing, scaling
from tnlib.kernels.chain import check_weights, sweep
from tnlib.kernels.magnitudes import Report, judge, measure
from tnlib.planning.layout import ChainLayout

Layouts = tuple[ChainLayout, ChainLayout, list[Report]]
_CPU, _MEETING = "tnlib.kernels.chain.cpu", "tnlib.kernels.chain.meeting"


def _in_steps(layouts: Layouts, x: Tensor, *weights: Tensor) -> Tensor:
    layout, _, reports = layouts
    left, left_scale, right, right_scale, *cores = sweep(reports, layout, 1, x, *weights)
    outputs = left
    for core in cores:
        outputs = (outputs @ core.flatten(1).to(right.dtype)).unflatten(1, core.shape[1:])
    outputs = (outputs * (right.unsqueeze(1) if cores else right)).sum(-1)
    factors = [measure([factor]) for factor in (left, right, *cores)]
    reports.append(judge(outputs.dtype, measure([outputs]), *factors))
    return scaling.rescale(((0,), (0,)), outputs, left_scale, right_scale)


def _forward(layouts: Layouts, keep: bool, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    flat = [weight.contiguous() for weight in weights]
    ends, exponents, states = fusing.imported(_CPU).forward(layouts[2], layouts[1], x, flat, keep)
    rows, sizes = ends.numpy(), [core.shape[1] for core in layouts[0].spares]
    outputs = np.empty((len(rows), *sizes), rows.dtype)
    fusing.imported(_MEETING).forward(rows, exponents.numpy(), outputs.reshape(len(rows), -1))
    return torch.from_numpy(outputs), ends, exponents, states


def _backward(
    layouts: Layouts,
    tensors: Sequence[Tensor],
    saved: Sequence[Tensor],
    grad: Tensor,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    (x, *weights), (ends, exponents, states) = tensors, saved
    rows, grad_rows = ends.numpy(), grad.contiguous().numpy(force=True)
    grad_ends = np.zeros(rows.shape, rows.dtype)
    fusing.imported(_MEETING).backward(
        rows, exponents.numpy(), grad_rows.reshape(len(rows), -1), grad_ends
    )
    flat = [weight.contiguous() for weight in weights]
    grads = fusing.imported(_CPU).backward(
        layouts[1], x, flat, states, torch.from_numpy(grad_ends), needs[0], any(needs[1:])
    )
    return [grad if need else None for grad, need in zip(grads, needs, strict=True)]


_KERNEL = fusing.Fusable(_in_steps, _forward, _backward)


def layer(
    reports: list[Report], layout: ChainLayout, through: ChainLayout, x: Tensor, *weights: Tensor
) -> Tensor:
    """Return ``(batch, output)``, or without an output core ``(batch,)``.

    Args:
        reports: Gets what the kernel finds about the range of its values.
        layout: Two arms from closed ends, with any ``(left, output, right)`` core as its spare.
        through: The same, with that core as the first arm's last site, for the CPU back end.
        x: The features.
        weights: The tensors that hold the cores.
    """
    check_weights(layout, x, weights)
    return fusing.call(_KERNEL, (layout, through, reports), x.contiguous(), *weights)
