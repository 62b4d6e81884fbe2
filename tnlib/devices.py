"""Choosing devices."""

import torch

DeviceLike = torch.device | str | None


def _works(device: str) -> bool:
    try:
        return bool(torch.ones(64, device=device).sum() == 64)
    except RuntimeError:
        return False


def best_device() -> torch.device:
    """Return cuda, else Apple's mps, else cpu. A device must pass a trial allocation."""
    if torch.cuda.is_available() and _works("cuda"):
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() and _works("mps") else "cpu")


def usable(device: torch.device | str) -> torch.device:
    """Return the device, or raise if this machine lacks it."""
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise ValueError(f"device {str(device)!r} is not usable here: {reason}") from error
    return torch.device(device)
