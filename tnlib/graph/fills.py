"""The named ways to fill a new tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

_OPTIONS = {"zeros": (), "ones": (), "copy": (), "rand": ("low", "high"), "randn": ("mean", "std")}
METHODS = tuple(_OPTIONS)


def check_options(method: object, options: dict[str, float], allowed: Sequence[str]) -> None:
    for name in options.keys() - set(allowed):
        takes = " and ".join(allowed) or "no options"
        raise TypeError(f"unexpected keyword {name!r}: init_method={method!r} takes {takes}")


def fill(
    shape: Sequence[int],
    method: str,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **options: float,
) -> Tensor:
    """Return a new tensor. ``"rand"`` takes ``low`` and ``high``; ``"randn"``, ``mean`` and ``std``.

    ``"copy"`` is one where all indices are equal and zero elsewhere.
    """
    if method not in _OPTIONS:
        raise ValueError(f"init_method must be one of {METHODS}, got {method!r}")
    check_options(method, options, _OPTIONS[method])
    if method == "rand":
        low, high = options.get("low", 0.0), options.get("high", 1.0)
        if not low < high:
            raise ValueError(f"low must be below high, got {low} and {high}")
        return torch.rand(shape, device=device, dtype=dtype) * (high - low) + low
    if method == "randn":
        mean, std = options.get("mean", 0.0), options.get("std", 1.0)
        if not std >= 0:
            raise ValueError(f"std must be at least 0, got {std}")
        tensor = torch.randn(shape, device=device, dtype=dtype)
        tensor = tensor if std == 1 else tensor.mul_(std)
        return tensor.add_(mean) if mean else tensor
    tensor = (torch.ones if method == "ones" else torch.zeros)(shape, device=device, dtype=dtype)
    if method == "copy":
        length = min(shape) if len(shape) > 1 else 1
        tensor[(torch.arange(length, device=tensor.device),) * len(shape)] = 1
    return tensor
