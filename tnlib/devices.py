"""Choosing devices."""

from contextlib import suppress

import torch

DeviceLike = torch.device | str | None


def best_device() -> torch.device:
    """Return cuda, else Apple's mps, else cpu. A device must pass a trial allocation."""
    for name, backend in (("cuda", torch.cuda), ("mps", torch.backends.mps)):
        with suppress(RuntimeError):
            if backend.is_available() and torch.ones(64, device=name).sum() == 64:
                return torch.device(name)
    return torch.device("cpu")


def usable(device: torch.device | str) -> torch.device:
    """Return the device, or raise if this machine lacks it."""
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise ValueError(f"device {str(device)!r} is not usable here: {reason}") from error
    return torch.device(device)
