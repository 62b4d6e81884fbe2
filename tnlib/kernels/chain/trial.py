"""Lets a back end prove itself on a device that it may never have met."""

import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tnlib.compiler.ir import BATCH
from tnlib.compiler.layouts import ChainLayout
from tnlib.kernels.modes import on_host

# From the features and the weights to the ends and their exponents.
Products = Callable[..., list[Tensor]]
_TOLERANCE, _ROUNDS = 2e-3, 3


def _operands(layout: ChainLayout, device: torch.device) -> list[Tensor]:
    """Positive numbers, whose products lose no digits. The user's generator stays as it is."""
    generator, shapes = (
        torch.Generator().manual_seed(0),
        [(BATCH, layout.n_columns), *zip(layout.sizes)],
    )
    drawn = [
        torch.rand(it, generator=generator, device="cpu", dtype=torch.float32) for it in shapes
    ]
    return [it.square().to(device).requires_grad_() for it in drawn]


def _results(products: Products, layout: ChainLayout, operands: list[Tensor]) -> list[Tensor]:
    """Return the logarithms of all products, and the gradients of their sum."""
    ends, exponents, *_ = products(*operands)
    rows = ends.split([it.width for it in layout.segments], 1)
    logs = torch.cat(
        [it.log2() + own for it, own in zip(rows, exponents.split(1, 1), strict=True)], 1
    )
    return [logs.detach(), *torch.autograd.grad(logs.sum(), operands)]


def _seconds(run: Callable[[], list[Tensor]]) -> float:
    started = time.perf_counter()
    on_host(run()[-1].view(-1)[:1])
    return time.perf_counter() - started


def _objection(new: Products, known: Products, layout: ChainLayout, device: torch.device) -> str:
    operands = _operands(layout, device)
    runs = [partial(_results, it, layout, operands) for it in (new, known)]
    try:
        found = runs[0]()
    except Exception as error:  # A compiler or a driver may raise anything.
        return f"it cannot run ({type(error).__name__}: {' '.join(str(error).split()):.200})"
    logs, *grads = _results(known, layout, [it.double() for it in operands])  # Safe from TF32.
    errors = [(a - b).norm() / b.norm() for a, b in zip(found[1:], grads, strict=True)]
    if not torch.stack([(found[0] - logs).abs().max(), *errors]).max() < _TOLERANCE:
        return "its results differ"
    own, other = [min(_seconds(run) for _ in range(_ROUNDS)) for run in runs]
    return f"it takes {own / other:.1f} times as long" if own > other else ""


def passes(
    name: str, new: Products, known: Products, layout: ChainLayout, device: torch.device
) -> bool:
    """Return whether ``new`` runs, agrees with ``known`` and is faster. If not, say why."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),  # Not the caller's.
    ):
        objection = _objection(new, known, layout, device)
    if objection:
        warnings.warn(
            f"tnlib runs chains of bond {layout.widest} on {device} without its {name} kernel, since "
            f"{objection}. Results are unaffected.",
            stacklevel=2,
        )
    return not objection
