"""Familiar models, written as heads."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

from torch import nn

from tnlib.rpn.expansions import basic, local
from tnlib.rpn.expansions.base import TaylorExpansion
from tnlib.rpn.grids import GridInterdependence, PoolingCompression
from tnlib.rpn.head import RPNHead
from tnlib.rpn.interdependence.base import Interdependence
from tnlib.rpn.interdependence.chains import ChainInterdependence, InverseChainInterdependence
from tnlib.rpn.interdependence.graphs import Edges, GraphInterdependence
from tnlib.rpn.interdependence.learnt import BilinearInterdependence
from tnlib.rpn.networks import RPN, Readout, RPNLayer
from tnlib.rpn.parts import Steps
from tnlib.rpn.reconciliations import DualLPHMReconciliation, LowRankReconciliation
from tnlib.rpn.remainders import IdentityRemainder, LinearRemainder
from tnlib.sizes import positive

Kernel = Literal["linear", "gaussian", "inverse_quadratic"]
_KERNELS = {
    "linear": basic.IdentityExpansion,
    "gaussian": local.GaussianRBFExpansion,
    "inverse_quadratic": local.InverseQuadraticRBFExpansion,
}


def _sizes(dims: Sequence[int]) -> list[tuple[int, int]]:
    if len(dims) < 2:
        raise ValueError(f"dims must hold at least the numbers of inputs and outputs, got {dims}")
    return list(pairwise(dims))


def mlp(dims: Sequence[int], activation: Steps = "relu") -> RPN:
    """Return a multilayer perceptron from ``(*batch, dims[0])`` to ``(*batch, dims[-1])``.

    ``dims`` are its widths, as in the other presets. The last layer has no activation.
    """
    *hidden, last = _sizes(dims)
    heads = [RPNHead(m, n, bias=True, postprocess=copy.deepcopy(activation)) for m, n in hidden]
    return RPN([*heads, RPNHead(*last, bias=True)])


def kan(dims: Sequence[int], grid_range: Sequence[float] = (-1, 1), t: int = 5, d: int = 3) -> RPN:
    """Return a Kolmogorov-Arnold network: B-splines of each input, plus a linear map of its SiLU.

    Example:
        >>> import torch, tnlib as tn
        >>> tn.rpn.kan([4, 8, 1])(torch.rand(16, 4)).shape
        torch.Size([16, 1])
    """
    splines, base = local.BSplineExpansion(grid_range, t, d), LinearRemainder(preprocess="silu")
    return RPN([RPNHead(m, n, splines, remainder=base) for m, n in _sizes(dims)])


def kernel_machine(m: int, n: int, kernel: Kernel = "gaussian", **options: Any) -> RPN:
    """Return a linear model on the features of a kernel, from ``(*batch, m)`` to ``(*batch, n)``.

    Args:
        m: The number of inputs.
        n: The number of outputs.
        kernel: ``"linear"``, ``"gaussian"`` or ``"inverse_quadratic"``.
        options: Passed to that expansion.
    """
    if kernel not in _KERNELS:
        raise ValueError(f"kernel must be one of {list(_KERNELS)}, got {kernel!r}")
    return RPN([RPNHead(m, n, _KERNELS[kernel](**options), bias=True)])


def taylor_network(dims: Sequence[int] = (784, 64, 64, 10), r: int = 5) -> RPN:
    """Return layers of normalized order-2 Taylor features, with dual LPHM weights of rank ``r``.

    Example:
        >>> sum(parameter.numel() for parameter in taylor_network().parameters())
        9330
    """
    expansion = TaylorExpansion(d=2, postprocess="layer_norm")
    heads = [RPNHead(m, n, expansion, DualLPHMReconciliation(q=m, r=r)) for m, n in _sizes(dims)]
    return RPN(heads)


def _graph_network(dims: Sequence[int], mixing: Interdependence, dropout: float) -> RPN:
    heads: list[RPNHead] = []
    for m, n in _sizes(dims):
        steps: Steps = ["relu", nn.Dropout(dropout)] if heads else None
        heads.append(RPNHead(m, n, instance_interdependence=mixing, bias=True, preprocess=steps))
    return RPN(heads)


def gcn(dims: Sequence[int], edges: Edges, dropout: float = 0.5) -> RPN:
    """Return a graph convolutional network, from ``(node, dims[0])`` to ``(node, dims[-1])``.

    ``edges`` is ``(2, n_edges)``, with each edge in one direction or in both. For ``fit``, give the
    nodes that have no label the label -100.

    Example:
        >>> import torch
        >>> gcn([5, 8, 2], edges=[[0, 1], [1, 2]])(torch.rand(3, 5)).shape
        torch.Size([3, 2])
    """
    return _graph_network(dims, GraphInterdependence(edges), dropout)


def gat(dims: Sequence[int], edges: Edges, r: int = 4, dropout: float = 0.5) -> RPN:
    """Like ``gcn``, but a node weighs its neighbours by attention in ``r`` dimensions."""
    graph = GraphInterdependence(edges, normalize=None)
    attention = BilinearInterdependence(LowRankReconciliation(r), softmax=True, graph=graph)
    return _graph_network(dims, attention, dropout)


def cnn(
    shape: Sequence[int],
    channels: Sequence[int] = (32, 64),
    dims: Sequence[int] = (128, 10),
    dropout: float = 0.25,
) -> RPN:
    """Return a convolutional network from ``(batch, *shape)``, or flat images, to ``(batch, dims[-1])``.

    Args:
        shape: The channels of an image, and then its 1 to 3 sizes.
        channels: Those after each convolution of width 3, which max pooling and a ReLU follow.
        dims: The outputs of the dense layers at the end.
        dropout: Its probability before each of those.

    Example:
        >>> import torch, tnlib as tn
        >>> tn.rpn.cnn((3, 32, 32), channels=[8, 16])(torch.rand(4, 3, 32, 32)).shape
        torch.Size([4, 10])
    """
    layers: list[Any] = []
    size = tuple(map(int, shape))
    for count in channels:
        patches, pooling = (
            GridInterdependence(size),
            PoolingCompression((count, *size[1:]), postprocess="relu"),
        )
        m, n = patches.grid.size, pooling.grid.size
        layers += [RPNHead(m, n, attribute_interdependence=patches, bias=True), pooling]
        size = (count, *pooling.grid.counts)
    for i, (m, n) in enumerate(_sizes([math.prod(size), *dims]), 1):
        last = "relu" if i < len(dims) else None
        layers.append(RPNHead(m, n, bias=True, preprocess=nn.Dropout(dropout), postprocess=last))
    return RPN(layers, input_shape=shape)


def rnn(dims: Sequence[int], readout: Readout | None = "last") -> RPN:
    """Return a network for sequences ``(batch, position, dims[0])`` of any length.

    A layer sees each position and the one before it, and adds the mean of all up to there. As in
    tinyBIG, no nonlinearity feeds back, so all positions run at once. See ``RPN`` for ``readout``.
    """
    *hidden, last = _sizes(dims)
    layers: list[Any] = []
    for m, n in hidden:
        past = InverseChainInterdependence(normalize=True)
        memory = RPNHead(
            n, n, None, None, LinearRemainder(), instance_interdependence=past, preprocess="relu"
        )
        layers += [_with_predecessor(m, n), memory]
    return RPN(
        [*layers, RPNHead(*last, bias=True, preprocess="relu" if hidden else None)], readout=readout
    )


def _with_predecessor(m: int, n: int) -> RPNHead:
    shift = ChainInterdependence(self_weight=0)
    return RPNHead(m, n, None, None, LinearRemainder(), instance_interdependence=shift, bias=True)


def transformer(dims: Sequence[int], n_heads: int = 4, readout: Readout | None = "mean") -> RPN:
    """Return a transformer for sequences ``(batch, position, dims[0])`` of any length.

    Each hidden width gets a block: heads of attention beside a linear map, then a layer norm and a
    residual GELU layer. The first layer adds each position's predecessor, which tells the order.

    Example:
        >>> import torch, tnlib as tn
        >>> tn.rpn.transformer([3, 16, 2])(torch.rand(4, 50, 3)).shape
        torch.Size([4, 2])
    """
    if len(dims) < 3 or any(width % positive("n_heads", n_heads) for width in dims[1:-1]):
        raise ValueError(f"dims needs hidden widths that {n_heads} heads divide, got {dims}")
    layers: list[Any] = [_with_predecessor(dims[0], dims[1])]
    for m, n in pairwise([dims[1], *dims[1:-1]]):
        attention = BilinearInterdependence(LowRankReconciliation(r := n // n_heads), softmax=True)
        heads = [
            RPNHead(m, r, None, None, LinearRemainder(), instance_interdependence=attention)
            for _ in range(n_heads)
        ]
        gelu = basic.IdentityExpansion(preprocess="gelu")
        layers += [
            RPNLayer(heads, "concat"),
            RPNHead(n, n, gelu, None, IdentityRemainder(), bias=True, preprocess="layer_norm"),
        ]
    return RPN([*layers, RPNHead(dims[-2], dims[-1], bias=True)], readout=readout)
