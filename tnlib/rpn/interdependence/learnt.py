"""Matrices with parameters. Each holds its own as the weight of a head, so it can be pruned."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tnlib.arguments import saved
from tnlib.compiler import cost
from tnlib.kernels.modes import transforming
from tnlib.rpn.head import RPNHead
from tnlib.rpn.interdependence.base import Interdependence, through
from tnlib.rpn.interdependence.graphs import GraphInterdependence
from tnlib.rpn.reconciliations import LowRankReconciliation, Reconciliation
from tnlib.sizes import positive


class _Learnt(Interdependence):
    saved_arguments = saved("size", reconciliation=lambda it: it._recipe[0])
    _built_from: tuple[str, ...] = ("size",)

    def __init__(self, reconciliation: Reconciliation | None, size: int | None) -> None:
        super().__init__()
        self._recipe = (reconciliation,)  # It becomes a submodule of the head.
        self.size = size if size is None else positive("size", size)

    def _build(self, known: int | None, n: int | None) -> None:
        if (size := known or self.size) is None or self.size not in (None, size):
            raise ValueError(
                f"{type(self).__name__} needs size= where it fixes the number of rows, and only there"
            )
        self.head = RPNHead(size, n or size, reconciliation=self._recipe[0])
        self._recipe = (self.head.reconciliation,)


class ParameterizedInterdependence(_Learnt):
    """A learnt matrix, applied through its factors.

    Args:
        reconciliation: Makes ``Aᵀ``. By default every entry is a parameter.
        n_outputs: The number of columns of ``A``. By default it is square.
        size: The number of rows in every batch, if it mixes those.
    """

    saved_arguments = saved(_Learnt.saved_arguments, "n_outputs")

    def __init__(
        self,
        reconciliation: Reconciliation | None = None,
        n_outputs: int | None = None,
        *,
        size: int | None = None,
    ) -> None:
        super().__init__(reconciliation, size)
        self.n_outputs = n_outputs if n_outputs is None else positive("n_outputs", n_outputs)

    def bind(self, size: int | None, n_features: int | None) -> None:
        self._build(size, self.n_outputs)

    def output_size(self, size: int) -> int:
        return self.n_outputs or size

    def forward(self, values: Tensor, points: Tensor) -> Tensor:
        self.check_size(values, self.head.m)
        return self.head(values.mT).mT


class BilinearInterdependence(_Learnt):
    """``A = X @ W @ Xᵀ`` for the points ``X`` and a learnt ``W``. With ``softmax``, this is attention.

    Args:
        reconciliation: Makes ``W``. With a low rank, the points meet in that many dimensions.
        softmax: Whether each point's weights are the softmax of its column of ``A``.
        graph: If given, a point's softmax is over its neighbours alone.
        size: The number of rows in every batch, if it mixes columns.
    """

    saved_arguments = saved(_Learnt.saved_arguments, "softmax", "graph")
    reads_points = True

    def __init__(
        self,
        reconciliation: Reconciliation | None = None,
        *,
        softmax: bool = False,
        graph: GraphInterdependence | None = None,
        size: int | None = None,
    ) -> None:
        super().__init__(reconciliation, size)
        if graph is not None and not (
            softmax and isinstance(graph, GraphInterdependence) and graph.hops == 1
        ):
            raise ValueError(
                "graph must be a GraphInterdependence of one hop, and needs softmax=True"
            )
        self.softmax, self.graph = softmax, graph and graph.claimed()

    def bind(self, size: int | None, n_features: int | None) -> None:
        self._build(n_features, None)
        # A is a sum over both axes of W, where a head's output sums over one.
        with torch.no_grad():
            first = next(it for it in self.head.factor_nodes().values() if it.is_parameter())
            first.require_tensor().div_(math.sqrt(self.head.m))

    def _keys_and_queries(self, points: Tensor) -> tuple[Tensor, Tensor]:
        self.check_size(points.mT, self.head.m)
        if type(self.head.reconciliation) is not LowRankReconciliation:
            return points, self.head(points)
        first, second = self.head.read_tensors(list(self.head.factor_nodes().values()))
        keys, queries = (points @ torch.cat([first, second.T], 1)).chunk(2, -1)
        return keys, queries

    def forward(self, values: Tensor, points: Tensor) -> Tensor:
        keys, queries = self._keys_and_queries(points)
        if not self.softmax:
            return through(queries, keys, values)
        if self.graph is None:
            return _attention(queries, keys, values)
        graph = self.graph.adjacency(values)
        scores = (queries.index_select(-2, graph.rows) * keys.index_select(-2, graph.columns)).sum(
            -1, True
        )
        blank, places = (
            scores.new_zeros(*values.shape[:-1], 1),
            graph.rows[:, None].expand_as(scores),
        )
        tops = blank.scatter_reduce(-2, places, scores.detach(), "amax", include_self=False)
        weights = (scores - tops.index_select(-2, graph.rows)).exp()
        # The largest weight is 1, so only a node without neighbours has a smaller sum.
        totals = blank.to(weights.dtype).index_add(-2, graph.rows, weights)
        return graph.weighted(weights, values) / totals.clamp(min=0.5)


def _attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Torch's kernel forms no square matrix, if it gets four axes and one width.

    It has no second derivative, so a sequence that is too short to gain from it does without.
    """
    if transforming() or values.shape[-2] < cost.SHORTEST_FOR_FUSED_ATTENTION:
        return (queries @ keys.mT).softmax(-1) @ values
    width, rows = max(keys.shape[-1], values.shape[-1]), values.shape[-2]
    tensors = [
        it if it.shape[-1] == width else functional.pad(it, (0, width - it.shape[-1]))
        for it in (queries, keys, values)
    ]
    first, second, third = [it.reshape(-1, 1, rows, width).contiguous() for it in tensors]
    found = functional.scaled_dot_product_attention(first, second, third, scale=1.0)
    return found[..., : values.shape[-1]].reshape(values.shape)
