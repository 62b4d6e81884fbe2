"""The named ways to fill a new tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _copy(shape: Sequence[int], **factory: Any) -> Tensor:
    tensor = torch.zeros(shape, **factory)
    length = min(shape) if len(shape) > 1 else 1
    tensor[(torch.arange(length, device=tensor.device),) * len(shape)] = 1
    return tensor


def _rand(shape: Sequence[int], *, low: float = 0.0, high: float = 1.0, **factory: Any) -> Tensor:
    if not low < high:
        raise ValueError(f"low must be below high, got {low} and {high}")
    return torch.rand(shape, **factory) * (high - low) + low


def _randn(shape: Sequence[int], *, mean: float = 0.0, std: float = 1.0, **factory: Any) -> Tensor:
    if not std >= 0:
        raise ValueError(f"std must be at least 0, got {std}")
    tensor = torch.randn(shape, **factory).mul_(std)
    return tensor.add_(mean) if mean else tensor


_FILLS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "zeros": (torch.zeros, ()),
    "ones": (torch.ones, ()),
    "copy": (_copy, ()),
    "rand": (_rand, ("low", "high")),
    "randn": (_randn, ("mean", "std")),
}
METHODS = tuple(_FILLS)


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
    if method not in _FILLS:
        raise ValueError(f"init_method must be one of {METHODS}, got {method!r}")
    function, allowed = _FILLS[method]
    check_options(method, options, allowed)
    return function(tuple(shape), device=device, dtype=dtype, **options)
