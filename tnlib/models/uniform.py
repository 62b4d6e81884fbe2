"""Rings whose sites all share one core."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from tnlib.arguments import Reader, saved
from tnlib.errors import ShapeError
from tnlib.graph import Node
from tnlib.models.mpo import MPO
from tnlib.models.mps import MPS
from tnlib.models.mps_layer import MPSLayer
from tnlib.sizes import MOST_SITES, positive, single


def _repeated(tensor: Tensor, n_features: int, rank: int = 3) -> list[Tensor]:
    if tensor.ndim != rank or tensor.shape[0] != tensor.shape[2]:
        raise ShapeError(f"expected {rank} axes with equal bonds, got {tuple(tensor.shape)}")
    return [tensor] * positive("n_features", n_features, MOST_SITES)


def _first(name: str, model: MPS | MPO) -> int:
    return next(iter(getattr(model, name)), 1)


def _saved_once(base: type[MPS | MPO], *sizes: str) -> dict[str, Reader]:
    """Return a base's saved arguments for a ring that has one of each of these sizes."""
    once = {name: partial(_first, name) for name in sizes}
    return saved(base.saved_arguments, boundary=None, **once)


class UMPS(MPS):
    """A periodic ``MPS`` with the same core ``(bond, phys, bond)``, ``tensor``, at every site."""

    saved_arguments = _saved_once(MPS, "phys_dim", "bond_dim")
    _is_uniform = _centers_start = True

    def __init__(
        self,
        n_features: int,
        phys_dim: int | None = None,
        bond_dim: int | None = None,
        tensor: Tensor | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        single(phys_dim=phys_dim, bond_dim=bond_dim)
        cores = None if tensor is None else _repeated(tensor, n_features)
        super().__init__(n_features, phys_dim, bond_dim, "pbc", cores, *args, **options)

    @property
    def uniform_memory(self) -> Node:
        """A node with the shared core. Setting its tensor sets that of every site that has it."""
        return self._mats_env[self._shared_sites()[0]]


class UMPSLayer(MPSLayer):
    """A periodic ``MPSLayer`` whose inputs share one core. ``tensors`` is that and the output's."""

    saved_arguments = _saved_once(MPSLayer, "in_dim", "bond_dim")
    uniform_memory = UMPS.uniform_memory
    _is_uniform = _centers_start = True

    def __init__(
        self,
        n_features: int,
        in_dim: int | None = None,
        out_dim: int | None = None,
        bond_dim: int | None = None,
        out_position: int | None = None,
        tensors: Sequence[Tensor] | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        single(in_dim=in_dim, bond_dim=bond_dim)
        cores = None
        if tensors is not None:
            if len(tensors) != 2:
                raise ValueError(f"expected the shared and the output core, got {len(tensors)}")
            cores = _repeated(tensors[0], n_features)[1:]
            cores.insert(n_features // 2 if out_position is None else out_position, tensors[1])
        sizes = n_features, in_dim, out_dim, bond_dim
        super().__init__(*sizes, out_position, "pbc", cores, *args, **options)


class UMPO(MPO):
    """A periodic ``MPO`` with the same core ``(bond, in, bond, out)``, ``tensor``, at every site."""

    saved_arguments = _saved_once(MPO, "in_dim", "out_dim", "bond_dim")
    uniform_memory = UMPS.uniform_memory
    _is_uniform = True

    def __init__(
        self,
        n_features: int,
        in_dim: int | None = None,
        out_dim: int | None = None,
        bond_dim: int | None = None,
        tensor: Tensor | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        single(in_dim=in_dim, out_dim=out_dim, bond_dim=bond_dim)
        cores = None if tensor is None else _repeated(tensor, n_features, 4)
        super().__init__(n_features, in_dim, out_dim, bond_dim, "pbc", cores, *args, **options)
