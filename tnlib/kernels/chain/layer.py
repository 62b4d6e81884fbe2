"""A whole layer as one kernel: two arms that meet at an output core."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tnlib.kernels import fusing, scaling
from tnlib.kernels.chain import check_weights, sweep
from tnlib.kernels.chain.backends import backend_for
from tnlib.planning.layout import ChainLayout

Layouts = tuple[ChainLayout, ChainLayout]


def _in_steps(layouts: Layouts, x: Tensor, *weights: Tensor) -> Tensor:
    left, left_scale, right, right_scale, core = sweep(layouts[0], 1, x, *weights)
    rows = (left @ core.flatten(1).to(left.dtype)).unflatten(1, core.shape[1:])
    return scaling.rescale(
        ((0,), (0,)), (rows * right.unsqueeze(1)).sum(2), left_scale, right_scale
    )


def _meeting(layout: ChainLayout, ends: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return views of the ends as ``(batch, output, bond)`` and ``(batch, bond)``."""
    array, bond = ends.numpy(), layout.arms[1].width
    return array[:, :-bond].reshape(len(array), -1, bond), array[:, -bond:]


@np.errstate(all="ignore")
def _forward(layouts: Layouts, keep: bool, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    layout = layouts[1]
    ends, exponents, states = backend_for(layout, x).forward(
        layout, x, [w.contiguous() for w in weights], keep
    )
    first, second = exponents.numpy().T
    powers = (first + second).astype(np.int32)[:, None]
    outputs = np.ldexp(np.einsum("bor,br->bo", *_meeting(layout, ends)), powers)
    return torch.from_numpy(outputs), ends, torch.from_numpy(powers), states


@np.errstate(all="ignore")
def _backward(
    layouts: Layouts,
    tensors: Sequence[Tensor],
    saved: Sequence[Tensor],
    grad: Tensor,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    layout, (x, *weights), (ends, powers, states) = layouts[1], tensors, saved
    scaled, grad_ends = np.ldexp(grad.numpy(force=True), powers.numpy()), torch.empty_like(ends)
    (rows, right), (grad_rows, grad_right) = _meeting(layout, ends), _meeting(layout, grad_ends)
    np.einsum("bo,br->bor", scaled, right, out=grad_rows)
    np.einsum("bo,bor->br", scaled, rows, out=grad_right)
    flat = [weight.contiguous() for weight in weights]
    grads = backend_for(layout, x).backward(
        layout, x, flat, states, grad_ends, needs[0], any(needs[1:])
    )
    return [grad if need else None for grad, need in zip(grads, needs, strict=True)]


_KERNEL = fusing.Fusable(_in_steps, _forward, _backward)


def layer(layout: ChainLayout, through: ChainLayout, x: Tensor, *weights: Tensor) -> Tensor:
    """Return ``(batch, output)``.

    Args:
        layout: Two arms from closed ends, with the ``(left, output, right)`` core as its spare.
        through: The same, with that core as the first arm's last site, for the CPU back end.
        x: The features.
        weights: The tensors that hold the cores.
    """
    check_weights(layout, x, weights)
    return fusing.call(_KERNEL, (layout, through), x, *weights)
