"""Matrices from the edges of a graph, which stay sparse."""

import math
import re
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.kernels.sparse import Sparse
from tnlib.rpn.interdependence.base import MOST_HOPS, Interdependence, after_hops
from tnlib.sizes import positive

Edges = Tensor | np.ndarray | Sequence[Sequence[int]]
Normalization = Literal["symmetric", "columns", "rows"]


class _OnGraph(Interdependence):
    edges: Tensor
    _built_from = ("directed", "self_loops", "normalize")

    def __init__(
        self, edges: Edges, directed: bool, self_loops: bool, normalize: Normalization | None
    ) -> None:
        super().__init__()
        if normalize is not None and normalize not in get_args(Normalization):
            raise ValueError(
                f"normalize must be None or one of {get_args(Normalization)}, got {normalize!r}"
            )
        given = torch.as_tensor(edges)
        if given.ndim != 2 or len(given) != 2 or given.is_sparse:
            raise ShapeError(f"expected edges of shape (2, n_edges), got {tuple(given.shape)}")
        self.register_buffer("edges", given.to(torch.int64, copy=True))
        if not given.is_meta and ((given != self.edges).any() or (self.edges < 0).any()):
            raise ValueError("edges must hold the numbers of rows, counted from 0")
        self.directed, self.self_loops, self.normalize = directed, self_loops, normalize
        self._cached: tuple[object, Sparse] | None = None

    def __getstate__(self) -> dict:
        return super().__getstate__() | {"_cached": None}

    def _load_from_state_dict(self, *arguments: object) -> None:  # type: ignore[override]
        self._cached = None
        super()._load_from_state_dict(*arguments)  # type: ignore[arg-type]

    def adjacency(self, values: Tensor) -> Sparse:
        """Return ``Aᵀ`` for as many nodes as there are rows, in their dtype and on their device."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_OnGraph._adjacency)(self, values)
        return self._adjacency(values)

    def _adjacency(self, values: Tensor) -> Sparse:
        key = values.shape[-2], values.dtype, values.device, id(self.edges)
        if (cached := self._cached) is None or cached[0] != key:
            self._cached = cached = key, Sparse(self._built(key[0]), values.dtype, values.device)
        return cached[1]

    def _built(self, size: int) -> Any:
        from scipy.sparse import csr_array, diags_array  # Slow to import.

        with torch._C._DisableFuncTorch():
            edges = np.zeros((2, 0), int) if self.edges.is_meta else self.edges.cpu().numpy()
        if edges.size and not 0 <= edges.min() <= edges.max() < size:
            raise ShapeError(
                f"the graph has a node {edges.max():,}, but the input has only {size:,} rows; pass all "
                "nodes in one batch, which fit does if it gets tensors and no batch_size"
            )
        loops = np.tile(np.arange(size * self.self_loops), (2, 1))
        sources, targets = np.hstack([edges, loops, *[edges[::-1]] * (not self.directed)])
        matrix = csr_array((np.ones(len(sources)), (targets, sources)), (size, size))
        matrix.data[:] = 1  # An edge that is given twice counts once.
        arriving, leaving = [np.maximum(matrix.sum(axis), 1) for axis in (1, 0)]
        powers = {"symmetric": (0.5, 0.5), "columns": (1, 0), "rows": (0, 1), None: (0, 0)}
        first, second = powers[self.normalize]
        return diags_array(arriving**-first) @ matrix @ diags_array(leaving**-second)

    def __repr__(self) -> str:
        return re.sub(
            r"edges=tensor\(.*?\)", f"{self.edges.shape[1]:,} edges", super().__repr__(), flags=re.S
        )


class GraphInterdependence(_OnGraph):
    """A power of the adjacency matrix. Each row of the input is a node, which takes in its neighbours.

    Args:
        edges: ``(2, n_edges)``: where each edge starts, and where it ends.
        hops: The power.
        accumulate: Whether to add the powers from 1 to ``hops``.
        directed: If not, each edge also leads back.
        self_loops: Whether each node is its own neighbour.
        normalize: ``"columns"`` makes what a node takes in a mean, ``"rows"`` divides what it sends
            among its neighbours, and ``"symmetric"`` takes the root of both. None leaves ones.
    """

    def __init__(
        self,
        edges: Edges,
        hops: int = 1,
        *,
        accumulate: bool = False,
        directed: bool = False,
        self_loops: bool = True,
        normalize: Normalization | None = "symmetric",
    ) -> None:
        super().__init__(edges, directed, self_loops, normalize)
        self.hops, self.accumulate = positive("hops", hops, MOST_HOPS), accumulate

    def forward(self, values: Tensor, points: Tensor) -> Tensor:
        return after_hops(self.adjacency(values).times, values, self.hops, self.accumulate)


class PageRankInterdependence(_OnGraph):
    """``c·(I - (1 - c)·A)⁻¹`` for a normalized adjacency ``A``, by iteration to six digits.

    ``c`` is the probability of starting anew. See ``GraphInterdependence`` for the other arguments.
    """

    def __init__(
        self,
        edges: Edges,
        c: float = 0.15,
        *,
        directed: bool = False,
        self_loops: bool = True,
        normalize: Normalization = "symmetric",
    ) -> None:
        if not 0.01 <= c < 1 or normalize is None:
            raise ValueError(f"PageRank needs a normalization, and c from 0.01 to below 1, got {c}")
        super().__init__(edges, directed, self_loops, normalize)
        self.c = c

    def forward(self, values: Tensor, points: Tensor) -> Tensor:
        adjacency, start, total = self.adjacency(values), values * self.c, values
        for _ in range(math.ceil(math.log(1e-6, 1 - self.c))):
            total = start.add(adjacency.times(total), alpha=1 - self.c)
        return total
