"""A linear layer whose weight is a matrix product operator."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.errors import ShapeError
from tnlib.graph import Node, fills
from tnlib.graph.node import Device
from tnlib.linalg.trains import tensor_train
from tnlib.linalg.truncation import Truncation
from tnlib.models.chain import Chain, core_shapes, span
from tnlib.models.ladders import ordered, product
from tnlib.sizes import Sizes, per_site, positive

_MOST_CORES = 12
_MOST_FEATURES = 10**9


@cache
def _factors(size: int, count: int) -> tuple[int, ...]:
    """Return ``count`` factors of like size, with a product at or just above ``size``."""
    if count == 1:
        return (size,)
    root = size ** (1 / count)
    firsts = sorted(
        range(max(1, int(root / 1.5)), math.ceil(root * 1.5) + 1), key=lambda k: abs(k - root)
    )
    options = [(first, *_factors(-(-size // first), count - 1)) for first in firsts[:8]]
    return min(
        options, key=lambda factors: math.prod(factors) * (1 + 0.01 * max(factors) / min(factors))
    )


def _shape(name: str, given: Sequence[int] | None, size: int, count: int) -> list[int]:
    shape = per_site(name, _factors(size, count) if given is None else given, count)
    if math.prod(shape) < size:
        raise ShapeError(f"{name} must have a product of at least {size}, got {shape}")
    return shape


class MPOLinear(Chain):
    """A replacement for ``nn.Linear``, from ``(*batch, in_features)`` to ``(*batch, out_features)``.

    Args:
        in_features: The number of inputs. Any number works; it is padded with zeros if need be.
        out_features: The number of outputs.
        bias: Whether to add a learnt bias.
        device: Where to create the parameters.
        dtype: Their dtype.
        rank: The size of the bonds, as far as the factors allow.
        n_cores: The number of cores. By default, 2 up to about a million weights, then more.
        in_shape: The input size of each core. By default they are about equal.
        out_shape: The output size of each.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        rank: Sizes = 8,
        n_cores: int | None = None,
        in_shape: Sequence[int] | None = None,
        out_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__("mpo_linear", 1, None)
        self.in_features = positive("in_features", in_features, _MOST_FEATURES)
        self.out_features = positive("out_features", out_features, _MOST_FEATURES)
        if n_cores is None:
            n_cores = len(in_shape or out_shape or ()) or max(
                2, round(math.log(in_features * out_features, 270))
            )
        count = positive("n_cores", n_cores, _MOST_CORES)
        self.in_shape = _shape("in_shape", in_shape, in_features, count)
        self.out_shape = _shape("out_shape", out_shape, out_features, count)
        sizes = [a * b for a, b in zip(self.in_shape, self.out_shape, strict=True)]
        ranks = per_site("rank", rank, count - 1)
        ranks = [
            min(r, math.prod(sizes[: i + 1]), math.prod(sizes[i + 1 :]))
            for i, r in enumerate(ranks)
        ]
        # The weight gets the variance that nn.Linear's has. A closing bond of 1 leaves it open.
        std = (3 * in_features * math.prod(ranks)) ** (-0.5 / count)
        shapes = core_shapes(self.in_shape, [*ranks, 1], "pbc", self.out_shape)
        self._build(
            [fills.fill(shape, "randn", device, dtype, std=std) for shape in shapes], "pbc", True
        )
        data = Node((1, *self.in_shape), ("batch", *["input"] * count), "data", self, data=True)
        for site, node in enumerate(self._mats_env):
            node["input"] ^ data[1 + site]
        values = torch.empty(out_features, device=device, dtype=dtype)
        self.bias = (
            nn.Parameter(nn.init.uniform_(values, -(in_features**-0.5), in_features**-0.5))
            if bias
            else None
        )

    @classmethod
    def from_linear(cls, linear: nn.Linear, rank: int | None = None, **options: Any) -> "MPOLinear":
        """Return a layer that computes what ``linear`` does, exactly unless ``rank`` limits it."""
        weight, has_bias = linear.weight.detach(), linear.bias is not None
        if not weight.isfinite().all():
            raise ValueError("the layer has weights that are NaN or infinite")
        with torch.random.fork_rng(devices=[]):
            layer = cls(
                linear.in_features,
                linear.out_features,
                has_bias,
                dtype=weight.dtype,
                rank=1,
                **options,
            )
        inputs, outputs, count = layer.in_shape, layer.out_shape, layer.n_features
        margins = (
            0,
            math.prod(inputs) - linear.in_features,
            0,
            math.prod(outputs) - linear.out_features,
        )
        grid = nn.functional.pad(weight.cpu(), margins).view(*outputs, *inputs)
        paired = grid.permute([axis for site in range(count) for axis in (count + site, site)])
        sizes = [a * b for a, b in zip(inputs, outputs, strict=True)]
        cores = tensor_train(paired.reshape(sizes), 0, Truncation(rank=rank), balance=True)
        layer.set_flat_cores(cores)
        layer.requires_grad_(linear.weight.requires_grad)
        if has_bias:
            layer.bias = nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return layer.to(weight.device).train(linear.training)

    def _matrix(self) -> Node:
        cores = self.twins()
        return ordered(
            product(cores), [core[axis] for axis in ("output", "input") for core in cores]
        )

    @property
    def weight(self) -> Tensor:
        """The dense ``(out_features, in_features)`` weight, formed on each use."""
        matrix = self._replay("_matrix").reshape(math.prod(self.out_shape), -1)
        return matrix[: self.out_features, : self.in_features]

    def contract(self) -> Node:
        result = product([*self.data_nodes.values(), *self._mats_env])
        return ordered(result, [node["output"] for node in self._mats_env])

    def _example(self) -> list[Tensor]:
        return [self._like().new_zeros(1, *self.in_shape)]

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a torch.Tensor, got {type(x).__name__}")
        if x.shape[-1:] != (self.in_features,):
            raise ShapeError(
                f"expected input of shape (*batch, {self.in_features}), got {tuple(x.shape)}"
            )
        batch, margin = x.shape[:-1], math.prod(self.in_shape) - self.in_features
        x = nn.functional.pad(x, (0, margin)) if margin else x
        y = self._replay("contract", [x.reshape(math.prod(batch), *self.in_shape)])
        y = y.reshape(*batch, math.prod(self.out_shape))
        y = y if y.shape[-1] == self.out_features else y[..., : self.out_features]
        return (y if self.bias is None else y + self.bias).contiguous()

    def config(self) -> dict[str, Any]:
        """Return the constructor arguments of a layer that this one's state dict loads into."""
        names = ("in_features", "out_features", "in_shape", "out_shape")
        return {
            **{name: getattr(self, name) for name in names},
            "bias": self.bias is not None,
            "rank": self.bond_dim[:-1],
        }

    def extra_repr(self) -> str:
        return (
            f"{self.in_features} as {self.in_shape} -> {self.out_features} as {self.out_shape}, "
            f"rank={span(self.bond_dim[:-1])}, parameters={self.n_parameters():,}"
        )
