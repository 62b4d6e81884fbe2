"""Familiar models, written as RPNs. Each maps ``(*batch, dims[0])`` to ``(*batch, dims[-1])``."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

from tnlib.rpn.expansions import basic
from tnlib.rpn.expansions.base import TaylorExpansion
from tnlib.rpn.head import RPNHead
from tnlib.rpn.layers import RPN
from tnlib.rpn.parts import Steps
from tnlib.rpn.reconciliations import DualLPHMReconciliation
from tnlib.rpn.remainders import LinearRemainder

Kernel = Literal["linear", "gaussian", "inverse_quadratic"]
_KERNELS = {
    "linear": basic.IdentityExpansion,
    "gaussian": basic.GaussianRBFExpansion,
    "inverse_quadratic": basic.InverseQuadraticRBFExpansion,
}


def _sizes(dims: Sequence[int]) -> list[tuple[int, int]]:
    if len(dims) < 2:
        raise ValueError(f"dims must hold at least the numbers of inputs and outputs, got {dims}")
    return list(pairwise(dims))


def mlp(dims: Sequence[int], activation: Steps = "relu") -> RPN:
    """Return a multilayer perceptron with these widths. The last layer has no activation."""
    *hidden, last = _sizes(dims)
    heads = [RPNHead(m, n, bias=True, postprocess=copy.deepcopy(activation)) for m, n in hidden]
    return RPN([*heads, RPNHead(*last, bias=True)])


def kan(dims: Sequence[int], grid_range: Sequence[float] = (-1, 1), t: int = 5, d: int = 3) -> RPN:
    """Return a Kolmogorov-Arnold network: B-splines of each input, plus a linear map of its SiLU."""
    splines, base = basic.BSplineExpansion(grid_range, t, d), LinearRemainder(preprocess="silu")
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
