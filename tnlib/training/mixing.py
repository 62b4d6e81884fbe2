"""Data for a model that mixes the rows of its input, as one on a graph does."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from tnlib.modules import in_mode
from tnlib.training.batches import Among, Batch, Inputs, call
from tnlib.training.hints import hints_of, runnable
from tnlib.training.pretrained import IGNORED


class _Mixed(Exception):
    """Ends a trial call, which a graph would refuse for having too few rows."""


def mixes_samples(model: nn.Module, sample: Callable[[int], Inputs]) -> bool:
    """Return whether some module mixes the rows of the batch, and not just positions in each sample."""
    if not any(hints_of(it).mixes_rows for it in model.modules()):
        return False

    def stop(_: nn.Module, given: tuple[Tensor, ...]) -> None:
        if not given or given[0].ndim < 3:
            raise _Mixed

    model = runnable(model, sample)
    with ExitStack() as stack, torch.no_grad(), in_mode(model, False):
        for module in (it for it in model.modules() if hints_of(it).mixes_rows):
            stack.enter_context(module.register_forward_pre_hook(stop))
        try:
            call(model, sample(2))
        except _Mixed:
            return True
    return False


def among_all(batch: Batch) -> Batch:
    """Return the rows that have a label, each in the company of all the others."""
    x, y = batch
    if not isinstance(x, Tensor):
        raise TypeError(
            "a model that mixes rows takes one tensor; to train it in parts, give batch_size"
        )
    rows = torch.arange(len(x), device=x.device)
    if y is None:
        return Among(x, rows), None
    rows = rows[(y.reshape(len(y), -1) != IGNORED).any(1)] if y.dtype.is_signed else rows
    return Among(x, rows), y[rows]
