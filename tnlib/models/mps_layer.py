"""Matrix product states as layers, with one output site."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnlib.arguments import saved
from tnlib.graph import Node
from tnlib.graph.node import Device
from tnlib.models.chain import Boundary, repeated, saved_once
from tnlib.models.mps import MPS, UMPS
from tnlib.models.raw_inputs import EmbeddingLike, embedding_dim
from tnlib.sizes import MOST_SITES, Sizes, per_site, positive, single


def _output_site(layer: MPS) -> int:
    if len(layer.out_features) != 1 or layer.in_features != sorted(layer.in_features):
        raise ValueError("the layer's sites were reassigned")
    return layer.out_features[0]


def _check_count(n_embeddings: int, n_features: int) -> None:
    if n_embeddings != n_features - 1:
        raise ValueError(
            f"n_features counts the output site, so {n_embeddings} embeddings need "
            f"n_features={n_embeddings + 1}, got {n_features}"
        )


class MPSLayer(MPS):
    """A layer from ``n_features - 1`` embedded inputs to ``out_dim`` outputs.

    Args:
        n_features: The number of sites, **including** the output site.
        in_dim: The size of each input's vector. By default, that of the embedding.
        out_dim: The number of outputs.
        bond_dim: See ``MPS``.
        out_position: The output site. By default, ``n_features // 2``.
        boundary: See ``MPS``, also for the remaining arguments and keywords.

    Example:
        >>> from tnlib.embeddings import Poly
        >>> layer = MPSLayer(n_features=785, out_dim=10, bond_dim=10, embedding=Poly(degree=2))
        >>> layer(torch.rand(64, 784)).shape
        torch.Size([64, 10])
        >>> layer.n_parameters()
        236220
    """

    saved_arguments = saved(
        saved(MPS.saved_arguments, "in_dim", phys_dim=None, in_features=None),
        out_position=_output_site,
        out_dim=lambda layer: layer.phys_dim[_output_site(layer)],
    )

    def __init__(
        self,
        n_features: int | None = None,
        in_dim: Sizes | None = None,
        out_dim: int | None = None,
        bond_dim: Sizes | None = None,
        out_position: int | None = None,
        boundary: Boundary = "obc",
        tensors: Sequence[Tensor] | None = None,
        n_batches: int = 1,
        init_method: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        embedding: EmbeddingLike | None = None,
        **options: Any,
    ) -> None:
        count = positive("n_features", n_features if tensors is None else len(tensors), MOST_SITES)
        position = count // 2 if out_position is None else out_position
        if not 0 <= position < count:
            raise ValueError(f"out_position must be from 0 to {count - 1}, got {out_position}")
        vars(self)["_own_site"] = position  # Before the module exists, as its start depends on it.
        phys_dim = None
        if tensors is None:
            if in_dim is None and isinstance(in_dim := embedding_dim(embedding), list):
                _check_count(len(in_dim), count)
            phys_dim = per_site("in_dim", in_dim, count - 1)
            phys_dim.insert(position, positive("out_dim", out_dim))
        sizes = (count, phys_dim, bond_dim, boundary, tensors, None, [position], n_batches)
        super().__init__(*sizes, init_method, device, dtype, embedding=embedding, **options)
        self.out_position = position  # It stays when sites are reassigned.

    @property
    def out_node(self) -> Node:
        """The node of the output site, ``(left, out_dim, right)``."""
        return self._nodes_at([self.out_position])[0]

    @property
    def in_dim(self) -> list[int]:
        """The size of each input's vector."""
        return self.input_dims

    @property
    def out_dim(self) -> int:
        """The number of outputs."""
        return self.out_node.size(1)


class UMPSLayer(MPSLayer):
    """A periodic ``MPSLayer`` whose inputs share one core. ``tensors`` is that and the output's.

    It takes sequences of any length, as a ``UMPS`` does.
    """

    saved_arguments = saved_once(MPSLayer.saved_arguments, "in_dim", "bond_dim")
    uniform_memory = UMPS.uniform_memory
    forward, _values = UMPS.forward, UMPS._values
    _is_uniform = _centers_start = takes_sequences = True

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
            cores = repeated(tensors[0], n_features)[1:]
            cores.insert(n_features // 2 if out_position is None else out_position, tensors[1])
        sizes = n_features, in_dim, out_dim, bond_dim
        super().__init__(*sizes, out_position, "pbc", cores, *args, **options)
