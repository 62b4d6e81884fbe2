"""A linear layer whose weight is a matrix product operator."""

import math
from collections.abc import Sequence
from functools import cache
from operator import mul
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.arguments import arguments_of, saved
from tnlib.devices import cpu_by_default
from tnlib.embeddings.functions import check_tensor
from tnlib.errors import ShapeError
from tnlib.graph import Edge, Node, TensorNetwork
from tnlib.graph.node import Device
from tnlib.graph.wiring import aliases
from tnlib.linalg import chains
from tnlib.linalg.splitting import Truncation, tensor_train
from tnlib.models.canonical import check_factorizable, replace_cores
from tnlib.models.chain import Chain, chain_of
from tnlib.models.contractions import ordered, product
from tnlib.models.starts import noise
from tnlib.modules import n_parameters
from tnlib.sizes import Sizes, check_total, per_site, positive, span

_MOST_CORES = 12
_MOST_FEATURES = 10**9


@cache
def _factors(size: int, count: int) -> tuple[int, ...]:
    """Return ``count`` factors of like size, with a product at or just above ``size``."""
    if count == 1:
        return (size,)
    root = size ** (1 / count)
    near = range(max(1, int(root / 1.5)), math.ceil(root * 1.5) + 1)
    firsts = sorted(near, key=lambda k: abs(k - root))[:8]
    options = [(first, *_factors(-(-size // first), count - 1)) for first in firsts]
    return min(options, key=lambda it: math.prod(it) * (1 + 0.01 * max(it) / min(it)))


def _shape(name: str, given: Sequence[int] | None, size: int, count: int) -> list[int]:
    shape = per_site(name, _factors(size, count) if given is None else given, count)
    if math.prod(shape) < size:
        raise ShapeError(f"{name} must have a product of at least {size}, got {shape}")
    return shape


class MPOLinear(TensorNetwork):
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

    Example:
        >>> import torch, tnlib as tn
        >>> tn.models.MPOLinear(256, 100, rank=4)(torch.rand(8, 256)).shape
        torch.Size([8, 100])
    """

    saved_arguments = saved(
        "in_features", "out_features", "in_shape", "out_shape", "bias", rank=lambda it: it.bond_dim
    )
    config = arguments_of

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
        super().__init__("mpo_linear")
        self.in_features = positive("in_features", in_features, _MOST_FEATURES)
        self.out_features = positive("out_features", out_features, _MOST_FEATURES)
        default = max(2, round(math.log(in_features * out_features, 270)))
        count = len(in_shape or out_shape or ()) or default
        count = positive("n_cores", count if n_cores is None else n_cores, _MOST_CORES)
        self.in_shape = _shape("in_shape", in_shape, in_features, count)
        self.out_shape = _shape("out_shape", out_shape, out_features, count)
        sizes = list(map(mul, self.in_shape, self.out_shape))
        most = [min(math.prod(sizes[:i]), math.prod(sizes[i:])) for i in range(1, count)]
        ranks = list(map(min, per_site("rank", rank, count - 1), most))
        # The weight gets the variance that nn.Linear's has.
        std = (3 * in_features * math.prod(ranks)) ** (-0.5 / count)
        shapes = list(zip([1, *ranks], self.in_shape, [*ranks, 1], self.out_shape, strict=True))
        check_total(sum(map(math.prod, shapes)))
        self.cores = chain_of(self, shapes)
        values = torch.empty(out_features, device=device, dtype=dtype)
        self.init_tensors({node: noise(node.shape, std, values) for node in self.cores}, True)
        data = Node((1, *self.in_shape), ("batch", *["input"] * count), "data", self, data=True)
        for site, node in enumerate(self.cores):
            node["input"] ^ data[1 + site]
        bound = in_features**-0.5
        self.bias = nn.Parameter(values.uniform_(-bound, bound)) if bias else None

    @classmethod
    def from_linear(cls, linear: nn.Linear, rank: int | None = None, **options: Any) -> "MPOLinear":
        """Return a layer that computes what ``linear`` does, exactly unless ``rank`` limits it."""
        weight, has_bias = linear.weight.detach(), linear.bias is not None
        if not weight.isfinite().all():
            raise ValueError("the layer has weights that are NaN or infinite")
        n_outputs, n_inputs = weight.shape
        with torch.random.fork_rng(devices=[]), cpu_by_default():
            layer = cls(n_inputs, n_outputs, has_bias, dtype=weight.dtype, rank=1, **options)
        inputs, outputs, count = layer.in_shape, layer.out_shape, len(layer.cores)
        margins = (0, math.prod(inputs) - n_inputs, 0, math.prod(outputs) - n_outputs)
        grid = nn.functional.pad(weight.cpu(), margins).view(*outputs, *inputs)
        paired = grid.permute([axis for site in range(count) for axis in (count + site, site)])
        paired = paired.reshape(list(map(mul, inputs, outputs)))
        layer.set_flat_cores(tensor_train(paired, 0, Truncation(rank=rank), balance=True))
        layer.requires_grad_(linear.weight.requires_grad)
        if has_bias:
            layer.bias = nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return layer.to(weight.device).train(linear.training)

    @property
    def tensors(self) -> list[Tensor]:
        """The cores, ``(left, input, right, output)``. The outer bonds have size 1."""
        return self.read_tensors(self.cores)

    @property
    def bond_dim(self) -> list[int]:
        """The size of each bond between two cores."""
        return [node.size("right") for node in self.cores[:-1]]

    def prunable_bonds(self) -> list[Edge]:
        """Return the bonds from left to right."""
        return self.bonds()

    def flat_cores(self) -> list[Tensor]:
        """Return double copies on the CPU, as ``(left, input * output, right)``."""
        check_factorizable(self, self.cores)
        return [chains.flattened(chains.exact(core)) for core in self.tensors]

    def set_flat_cores(self, cores: Sequence[Tensor]) -> None:
        """Take cores in the form of ``flat_cores``, with any bond sizes. All or nothing."""
        pairs = zip(self.cores, cores, strict=True)
        new = {node: chains.unflattened(core, node.shape) for node, core in pairs}
        replace_cores(self, new, self._like())

    def n_parameters(self) -> int:
        """Return the number of weights, with the bias."""
        return n_parameters(self)

    canonicalize = Chain.canonicalize  # It needs only the members above.

    def _matrix(self) -> Node:
        cores = aliases(self.cores)
        edges = [core[axis] for axis in ("output", "input") for core in cores]
        return ordered(product(cores), [cores[0]["left"], *edges, cores[-1]["right"]])

    @property
    def weight(self) -> Tensor:
        """The dense ``(out_features, in_features)`` weight, formed on each use."""
        matrix = self._replay("_matrix").reshape(math.prod(self.out_shape), -1)
        return matrix[: self.out_features, : self.in_features]

    def contract(self) -> Node:
        """Return the output without the bias, ``(batch, 1, *out_shape, 1)``."""
        cores = self.cores
        edges = [cores[0]["left"], *[core["output"] for core in cores], cores[-1]["right"]]
        return ordered(product([*self.data_nodes.values(), *cores]), edges)

    def _example(self) -> list[Tensor]:
        return [self._like().new_zeros(1, *self.in_shape)]

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Map ``(*batch, in_features)`` to ``(*batch, out_features)``."""
        if check_tensor(x).shape[-1:] != (self.in_features,):
            raise ShapeError(f"expected input (*batch, {self.in_features}), got {tuple(x.shape)}")
        batch, margin = x.shape[:-1], math.prod(self.in_shape) - self.in_features
        x = nn.functional.pad(x, (0, margin)) if margin else x
        y = self._replay("contract", [x.reshape(math.prod(batch), *self.in_shape)])
        y = y.reshape(*batch, math.prod(self.out_shape))
        y = y if y.shape[-1] == self.out_features else y[..., : self.out_features]
        return (y if self.bias is None else y + self.bias).contiguous()

    def extra_repr(self) -> str:
        return (
            f"{self.in_features} as {self.in_shape} -> {self.out_features} as {self.out_shape}, "
            f"rank={span(self.bond_dim)}, parameters={self.n_parameters():,}"
        )
