"""Layers of several heads, and networks of several layers."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add, mul
from typing import Literal, cast

import torch
from torch import Tensor, nn

from tnlib.arguments import saved, unless_none
from tnlib.errors import ShapeError, check_choice
from tnlib.graph.network import Explanation
from tnlib.rpn.expansions.base import Expansion
from tnlib.rpn.expansions.compressions import STATISTICS
from tnlib.rpn.head import RPNHead

Fusion = Literal["mean", "sum", "product", "concat", "learned", "max", "min", "median", "l1", "l2"]
Readout = Literal["mean", "last"]


def _check_list(name: str, given: object, *kinds: type) -> None:
    items = given if isinstance(given, list | tuple | nn.ModuleList) else ()
    if not items or not all(isinstance(item, kinds) for item in items):
        raise TypeError(f"{name} must be a list of one or more {kinds[0].__name__}, got {given!r}")


class RPNLayer(nn.Module):
    """Heads that take the same input, from ``(*batch, m)`` to ``(*batch, n)``.

    Args:
        heads: The heads. Their weights stay as they are.
        fusion: How their outputs are joined: ``"mean"``, ``"sum"``, ``"product"``, ``"max"``,
            ``"min"``, ``"median"``, the ``"l1"`` or ``"l2"`` norm, ``"concat"``, ``"learned"`` for a
            weighted sum that starts as the mean, or a list of fixed weights for such a sum.
    """

    def __init__(self, heads: Sequence[RPNHead], fusion: Fusion | Sequence[float] = "mean") -> None:
        super().__init__()
        _check_list("heads", heads, RPNHead)
        if not isinstance(fusion, list | tuple):
            check_choice("fusion", fusion, Fusion)
        elif len(fusion := [*map(float, fusion)]) != len(heads):
            raise ValueError(f"expected a weight for each of {len(heads)} heads, got {fusion}")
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
        if not isinstance(self.fusion, str):
            return reduce(add, map(mul, outputs, self.fusion))
        if self.fusion not in ("mean", "sum", "product", "concat"):
            return STATISTICS[self.fusion](torch.stack(outputs, -1))
        if len(outputs) == 1:
            return outputs[0]
        if self.fusion == "concat":
            return torch.cat(outputs, -1)
        total = reduce(mul if self.fusion == "product" else add, outputs)
        return total / len(outputs) if self.fusion == "mean" else total

    def extra_repr(self) -> str:
        return f"fusion={self.fusion!r}" if len(self.heads) > 1 else ""


class RPN(nn.Module):
    """Layers in turn, from ``(*batch, m)`` to ``(*batch, n)``.

    Args:
        layers: A head may stand for a layer. After the first, so may a compression or an expansion,
            which has no weight.
        input_shape: The shape of a sample, such as an image, that may be given in place of ``m``.
        readout: For sequences ``(*batch, position, m)``, whether to return only the ``"mean"`` over
            the positions, or the ``"last"`` one.
    """

    saved_arguments = saved("layers", unless_none("input_shape", "readout"))

    def __init__(
        self,
        layers: Sequence[RPNLayer | RPNHead | Expansion],
        *,
        input_shape: Sequence[int] | None = None,
        readout: Readout | None = None,
    ) -> None:
        super().__init__()
        _check_list("layers", layers, RPNLayer, RPNHead, Expansion)
        given = [RPNLayer([it]) if isinstance(it, RPNHead) else it for it in layers]
        if not isinstance(first := given[0], RPNLayer):
            raise TypeError(
                f"the first layer must have heads; give {first} to one as its expansion"
            )
        self.layers, size = nn.ModuleList(), first.m
        for i, layer in enumerate(given):
            if isinstance(layer, Expansion):
                (layer := layer.claimed()).bind(size)
                layer.to(first.heads[0].device, first.heads[0].dtype)
            elif layer.m != size:
                raise ShapeError(
                    f"layer {i - 1} has {size} outputs, but the next takes {layer.m} inputs"
                )
            size = layer.output_dim(size) if isinstance(layer, Expansion) else layer.n
            self.layers.append(layer)
        self.input_shape = None if input_shape is None else tuple(map(int, input_shape))
        if self.input_shape and math.prod(self.input_shape) != first.m:
            raise ShapeError(f"input_shape must hold {first.m} values, got {input_shape}")
        self.readout = readout and check_choice("readout", readout, Readout)

    def forward(self, x: Tensor) -> Tensor:
        if (
            (shape := self.input_shape)
            and isinstance(x, Tensor)
            and x.shape[-len(shape) :] == shape
        ):
            x = x.flatten(-len(shape))
        if self.readout and isinstance(x, Tensor) and (x.ndim < 3 or not x.shape[-2]):
            raise ShapeError(f"expected sequences (batch, position, feature), got {tuple(x.shape)}")
        for layer in self.layers:
            x = layer(x)
        return x if not self.readout else x.mean(-2) if self.readout == "mean" else x[..., -1, :]

    def explain(self, batch_size: int = 64) -> str:
        """Describe the plan of each head."""
        heads = [
            (f"layers.{i}.heads.{j}", head)
            for i, layer in enumerate(self.layers)
            for j, head in enumerate(getattr(layer, "heads", ()))
        ]
        plans = [f"{name}\n{head.explain(batch_size=batch_size)}" for name, head in heads]
        return Explanation("\n\n".join(plans))
