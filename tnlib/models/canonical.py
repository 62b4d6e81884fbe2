"""Gives a model cores that were computed in double precision, such as its canonical form."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from tnlib.graph import Node, TensorNetwork
from tnlib.linalg.scales import Cores, with_scale
from tnlib.linalg.splitting import Truncation, check_mode
from tnlib.modules import check_finite
from tnlib.sizes import span

CanonicalMode = Literal["svd", "svdr", "qr"]


@dataclass(frozen=True, repr=False)
class CanonicalReport:
    """What ``canonicalize`` changed."""

    bond_dim_before: list[int]
    bond_dim: list[int]
    parameters_before: int
    parameters: int
    _error: Callable[[], float] = field(compare=False)

    @cached_property
    def relative_error(self) -> float:
        """``‖after - before‖ / ‖before‖`` of the whole weight tensor, computed on first use."""
        return self._error()

    def __repr__(self) -> str:
        return (
            f"CanonicalReport(bonds {span(self.bond_dim_before)} -> {span(self.bond_dim)}, "
            f"parameters {self.parameters_before:,} -> {self.parameters:,})"
        )


def check_factorizable(model: TensorNetwork, nodes: Sequence[Node]) -> None:
    if any(node.shares_tensor() for node in nodes):
        raise ValueError("a uniform model has one shared core, so its bonds cannot change apart")
    check_finite(model)


def rule_for(
    mode: CanonicalMode, rank: int | None, cum_percentage: float | None, cutoff: float | None
) -> Truncation | None:
    """Check a mode, and return its rule as ``linalg`` takes it: None stands for QR."""
    rule = Truncation(rank=rank, cum_percentage=cum_percentage, cutoff=cutoff)
    check_mode(mode, rule, ("svd", "svdr", "qr"))
    return None if mode == "qr" else rule


def rescaled(cores: Cores, log_scale: float, site: int | None, like: Tensor) -> Cores:
    """Multiply a scale into one core, or spread it if that is None or ``like`` is too narrow."""
    fits = abs(log_scale) < math.log(torch.finfo(like.dtype).max) / 2
    return with_scale(cores, log_scale, site if fits else None)


def narrowed(core: Tensor, like: Tensor) -> Tensor:
    """Return a core with the dtype and device of ``like``. Raises if it leaves that range."""
    new, limits = core.to(like.dtype), torch.finfo(like.dtype)
    peak = core.detach().abs().max().item()
    vanishes = 0 < peak < limits.tiny and core.dtype != like.dtype
    if vanishes or not (peak <= limits.max or new.isfinite().all()):
        raise OverflowError(f"the new cores do not fit {like.dtype}; use a wider dtype")
    return new.to(like.device)


def replace_cores(model: TensorNetwork, cores: Mapping[Node, Tensor], like: Tensor) -> None:
    """Convert cores as ``narrowed`` does, and give the model all or none."""
    model.replace_tensors({node: narrowed(core, like) for node, core in cores.items()})
