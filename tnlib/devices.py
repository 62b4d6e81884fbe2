"""Choosing devices, and working round what some of them lack."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor

DeviceLike = torch.device | str | None


def working_devices() -> Iterator[torch.device]:
    """Yield cuda and Apple's mps, if they pass a trial allocation, and then cpu."""
    for name, backend in (("cuda", torch.cuda), ("mps", torch.backends.mps)):
        with suppress(RuntimeError):
            if backend.is_available() and torch.ones(64, device=name).sum() == 64:
                yield torch.device(name)
    yield torch.device("cpu")


def best_device() -> torch.device:
    """Return cuda, else Apple's mps, else cpu. A device must pass a trial allocation."""
    return next(working_devices())


def usable(device: torch.device | str) -> torch.device:
    """Return the device, or raise if this machine lacks it."""
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise ValueError(f"device {str(device)!r} is not usable here: {reason}") from error
    return torch.device(device)


def cpu_by_default() -> AbstractContextManager[object]:
    """Meanwhile, create tensors on the CPU, whatever ``torch.set_default_device`` says."""
    # Any device context, even the CPU's, slows each call of torch.
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def as_tensor(values: object) -> Tensor:
    """Like ``torch.as_tensor``, but a default device moves nothing."""
    return values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")


def for_norms(tensor: Tensor) -> Tensor:
    """Return a real tensor with the same norms. Apple's device has no norm of complex numbers."""
    return tensor.abs() if tensor.is_complex() else tensor
