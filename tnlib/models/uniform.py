"""Rings whose sites all share one core."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.graph import Node
from tnlib.models.mps import MPS
from tnlib.models.mps_layer import MPSLayer
from tnlib.sizes import MOST_SITES, positive, single


def repeated(tensor: Tensor | None, n_features: int, rank: int = 3) -> list[Tensor] | None:
    """Return a core once for each site."""
    if tensor is not None and (tensor.ndim != rank or tensor.shape[0] != tensor.shape[2]):
        raise ShapeError(
            f"expected a core of {rank} axes with equal bonds, got {tuple(tensor.shape)}"
        )
    return None if tensor is None else [tensor] * positive("n_features", n_features, MOST_SITES)


class UMPS(MPS):
    """A periodic ``MPS`` with the same core, ``tensor``, at every site."""

    _centers_start = True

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
        super().__init__(
            n_features, phys_dim, bond_dim, "pbc", repeated(tensor, n_features), *args, **options
        )

    def _sources(self, count: int) -> list[int]:
        return [0] * count

    @property
    def uniform_memory(self) -> Node:
        """A node with the shared core. Setting its tensor sets that of every site."""
        return self._mats_env[0]

    def config(self) -> dict[str, Any]:
        sizes = {"phys_dim": self.phys_dim[0], "bond_dim": self.bond_dim[0]}
        return {
            "n_features": self.n_features,
            **sizes,
            "in_features": self.in_features,
            **self._options(),
        }


class UMPSLayer(MPSLayer):
    """A periodic ``MPSLayer`` whose inputs share one core. ``tensors`` is that and the output's."""

    _centers_start = True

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
                raise ValueError(
                    f"expected the shared core and the output core, got {len(tensors)} tensors"
                )
            cores = (repeated(tensors[0], n_features) or [])[1:]
            cores.insert(n_features // 2 if out_position is None else out_position, tensors[1])
        super().__init__(
            n_features, in_dim, out_dim, bond_dim, out_position, "pbc", cores, *args, **options
        )

    def _sources(self, count: int) -> list[int]:
        first = int(self.out_position == 0)
        return [site if site == self.out_position else first for site in range(count)]

    @property
    def uniform_memory(self) -> Node:
        """A node with the shared core. Setting its tensor sets that of every input site."""
        return self._mats_env[self.out_position == 0]

    def config(self) -> dict[str, Any]:
        sizes = {"in_dim": max(self.in_dim, default=1), "bond_dim": self.bond_dim[0]}
        return {
            name: value for name, value in super().config().items() if name != "boundary"
        } | sizes
