"""Tries a faster way to run a model beside the ordinary one, and leaves no trace."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tnlib.modules import device_of
from tnlib.training import rng


def agree(found: Tensor, expected: Tensor) -> bool:
    """Allow for sums whose order differs from run to run."""
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(found, expected)
    size = float(expected.abs().nan_to_num(posinf=0.0).max())
    margin = torch.finfo(expected.dtype).eps ** 0.5 * size
    return torch.allclose(found, expected, rtol=0, atol=margin, equal_nan=True)


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Afterwards, put back the generators that dropout draws from, and buffers such as statistics."""
    device, buffers = device_of(model), [(it, it.clone()) for it in model.buffers()]
    generators = rng.snapshot(device, ())
    try:
        yield
    finally:
        rng.restore(generators, device, ())
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)
