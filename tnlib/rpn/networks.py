"""Layers of several heads, networks of several layers, and familiar models written as such."""

import copy
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from operator import add, mul
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor, nn

from tnlib.errors import ShapeError
from tnlib.graph.network import Explanation
from tnlib.rpn.expansions import basic, local
from tnlib.rpn.expansions.base import TaylorExpansion
from tnlib.rpn.head import RPNHead
from tnlib.rpn.parts import Steps
from tnlib.rpn.reconciliations import DualLPHMReconciliation
from tnlib.rpn.remainders import LinearRemainder

Fusion = Literal["mean", "sum", "product", "concat", "learned"]
Kernel = Literal["linear", "gaussian", "inverse_quadratic"]
_KERNELS = {
    "linear": basic.IdentityExpansion,
    "gaussian": local.GaussianRBFExpansion,
    "inverse_quadratic": local.InverseQuadraticRBFExpansion,
}


def _check_list(name: str, given: object, *kinds: type) -> None:
    items = given if isinstance(given, list | tuple | nn.ModuleList) else ()
    if not items or not all(isinstance(item, kinds) for item in items):
        raise TypeError(f"{name} must be a list of one or more {kinds[0].__name__}, got {given!r}")


class RPNLayer(nn.Module):
    """Heads that take the same input, from ``(*batch, m)`` to ``(*batch, n)``.

    Args:
        heads: The heads. Their weights stay as they are.
        fusion: How their outputs are joined: ``"mean"``, ``"sum"``, ``"product"``, ``"concat"``, or
            ``"learned"`` for a weighted sum that starts as the mean.
    """

    def __init__(self, heads: Sequence[RPNHead], fusion: Fusion = "mean") -> None:
        super().__init__()
        if fusion not in get_args(Fusion):
            raise ValueError(f"fusion must be one of {get_args(Fusion)}, got {fusion!r}")
        _check_list("heads", heads, RPNHead)
        self.heads, self.fusion = cast(Sequence[RPNHead], nn.ModuleList(heads)), fusion
        if len(set(heads)) < len(heads):
            raise ValueError("the same head occurs twice; build a new one for each place")
        sizes = [(head.m, head.n) for head in heads]
        if len({size[0] if fusion == "concat" else size for size in sizes}) > 1:
            raise ShapeError(f"heads of the sizes {sizes} cannot be joined by {fusion!r}")
        if fusion == "learned":
            ones = torch.ones(len(heads), dtype=heads[0].dtype, device=heads[0].device)
            self.head_weights = nn.Parameter(ones / len(heads))

    @property
    def m(self) -> int:
        """The number of inputs."""
        return self.heads[0].m

    @property
    def n(self) -> int:
        """The number of outputs."""
        return sum(head.n for head in self.heads) if self.fusion == "concat" else self.heads[0].n

    def forward(self, x: Tensor) -> Tensor:
        outputs = [head(x) for head in self.heads]
        if self.fusion == "learned":
            return (torch.stack(outputs, -1) * self.head_weights).sum(-1)
        if len(outputs) == 1:
            return outputs[0]
        if self.fusion == "concat":
            return torch.cat(outputs, -1)
        total = reduce(mul if self.fusion == "product" else add, outputs)
        return total / len(outputs) if self.fusion == "mean" else total

    def extra_repr(self) -> str:
        return f"fusion={self.fusion!r}" if len(self.heads) > 1 else ""


class RPN(nn.Module):
    """Layers in turn, from ``(*batch, m)`` to ``(*batch, n)``. A head may stand for a layer."""

    def __init__(self, layers: Sequence[RPNLayer | RPNHead]) -> None:
        super().__init__()
        _check_list("layers", layers, RPNLayer, RPNHead)
        given = [RPNLayer([it]) if isinstance(it, RPNHead) else it for it in layers]
        for i, (a, b) in enumerate(pairwise(given)):
            if a.n != b.m:
                raise ShapeError(f"layer {i} has {a.n} outputs, but the next takes {b.m} inputs")
        self.layers = nn.ModuleList(given)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x

    def explain(self, batch_size: int = 64) -> str:
        """Describe the plan of each head."""
        heads = [(name, m) for name, m in self.named_modules() if isinstance(m, RPNHead)]
        plans = [f"{name}\n{head.explain(batch_size=batch_size)}" for name, head in heads]
        return Explanation("\n\n".join(plans))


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
    """Return a Kolmogorov-Arnold network: B-splines of each input, plus a linear map of its SiLU."""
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
