"""Operations as operators and methods of nodes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tnlib import graph
from tnlib.compiler.ops import Operator
from tnlib.graph.axes import AxisLike

if TYPE_CHECKING:
    from tnlib.graph.node import Node

Axes = AxisLike | Sequence[AxisLike] | None


def _arithmetic(symbol: Operator, reflected: bool = False) -> Any:
    def method(self: "Node", other: "Node | Tensor | complex") -> "Node":
        return graph.operations.arithmetic(symbol, self, other, reflected)

    return method


class Operators:
    """Each method calls the function of the same name in ``tnlib``."""

    __array_ufunc__ = None  # NumPy scalars on the left defer to the node.

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", True)
    __truediv__, __rtruediv__ = _arithmetic("/"), _arithmetic("/", True)

    def __neg__(self: Any) -> "Node":
        return self * -1

    def contract_between(self: Any, other: "Node") -> "Node":
        return graph.contract_between(self, other)

    __matmul__ = contract_between

    def contract_between_(self: Any, other: "Node") -> "Node":
        return graph.contract_between_(self, other)

    def __mod__(self: Any, other: "Node") -> "Node":
        return graph.tprod(self, other)

    def permute(self: Any, axes: Sequence[AxisLike]) -> "Node":
        return graph.permute(self, axes)

    def permute_(self: Any, axes: Sequence[AxisLike]) -> "Node":
        return graph.permute_(self, axes)

    def conj(self: Any) -> "Node":
        return graph.conj(self)

    def renormalize(self: Any, p: float = 2, axis: Axes = None) -> "Node":
        return graph.renormalize(self, p, axis)

    def log_abs(self: Any) -> "Node":
        return graph.log_abs(self)

    def split(self: Any, *args: Any, **options: Any) -> tuple["Node", "Node"]:
        return graph.split(self, *args, **options)

    def split_(self: Any, *args: Any, **options: Any) -> tuple["Node", "Node"]:
        return graph.split_(self, *args, **options)

    def sum(self: Any, axis: Axes = None) -> Tensor:
        """Return the sum over ``axis`` (default: all), as a plain tensor."""
        return self.require_tensor().sum(self._positions(axis))

    def mean(self: Any, axis: Axes = None) -> Tensor:
        """Return the mean over ``axis`` (default: all), as a plain tensor."""
        return self.require_tensor().mean(self._positions(axis))

    def std(self: Any, axis: Axes = None) -> Tensor:
        """Return the standard deviation over ``axis`` (default: all), as a plain tensor."""
        return self.require_tensor().std(self._positions(axis))

    def norm(self: Any, p: float = 2, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """Return the ``p``-norm of the entries over ``axis`` (default: all), as a plain tensor."""
        return torch.linalg.vector_norm(self.require_tensor(), p, self._positions(axis), keepdim)
