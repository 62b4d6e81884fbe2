"""Linear layers and convolutions whose weight is the product of two thin factors."""

from typing import Any

import torch
from torch import Tensor, nn

from tnlib.arguments import arguments_of, saved
from tnlib.compiler import cost
from tnlib.embeddings.functions import check_tensor
from tnlib.errors import ShapeError
from tnlib.graph import Edge, Node, ParamNode, TensorNetwork, inputs
from tnlib.graph.node import Device
from tnlib.linalg.chains import exact
from tnlib.linalg.low_rank import balanced, with_identity_block
from tnlib.models.canonical import narrowed
from tnlib.models.contractions import ordered
from tnlib.models.starts import noise
from tnlib.modules import n_parameters
from tnlib.sizes import Sizes, check_total, pair, positive

_FIRST, _SECOND, _ORDER = "param_first", "param_second", "order"  # Keys in a state dict.


class LowRank(TensorNetwork):
    """The base of both layers: the nodes ``first`` and ``second``, joined by one bond, and a bias."""

    config = arguments_of

    def _add_factors(self, first: Tensor, second: Tensor) -> None:
        axes = ("input", *["window"] * (first.ndim - 2), "rank")
        self.first = ParamNode(None, axes, "first", self, tensor=first)
        self.second = ParamNode(None, ("rank", "output"), "second", self, tensor=second)
        self.first["rank"] ^ self.second["rank"]

    def _start(self, shape: tuple[int, ...], n_outputs: int, bias: bool, like: Tensor) -> None:
        """Start with the variance of torch's layers. ``shape`` is that of the first factor."""
        check_total(torch.Size(shape).numel() + shape[-1] * n_outputs)
        std, bound = (
            (3 * torch.Size(shape).numel()) ** -0.25,
            torch.Size(shape[:-1]).numel() ** -0.5,
        )
        self._add_factors(noise(shape, std, like), noise((shape[-1], n_outputs), std, like))
        self.bias = (
            nn.Parameter(like.new_empty(n_outputs).uniform_(-bound, bound)) if bias else None
        )

    @property
    def rank(self) -> int:
        """The size of the bond."""
        return self.second.size("rank")

    @property
    def bond_dim(self) -> list[int]:
        """The same as a list, as ``MPOLinear`` has it."""
        return [self.rank]

    def prunable_bonds(self) -> list[Edge]:
        """Return the one bond."""
        return self.bonds()

    def n_parameters(self) -> int:
        """Return the number of weights, with the bias."""
        return n_parameters(self)

    def factors(self) -> tuple[Tensor, Tensor]:
        """Return matrices ``(input, rank)`` and ``(rank, output)``, whose product is the weight."""
        return self.first.require_tensor().flatten(0, -2), self.second.require_tensor()

    def set_factors(self, first: Tensor, second: Tensor) -> None:
        """Take matrices like those of ``factors``, of any rank. This replaces the parameters."""
        first, second = [narrowed(it, self._like()) for it in balanced(exact(first), exact(second))]
        self.replace_tensors(
            {self.first: first.view(*self.first.shape[:-1], -1), self.second: second}
        )


class LowRankLinear(LowRank):
    """A replacement for ``nn.Linear``, from ``(*batch, in_features)`` to ``(*batch, out_features)``.

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
        bias: Whether to add a learnt bias.
        device: Where to create the parameters.
        dtype: Their dtype.
        rank: The size of the bond.
        fixed_gauge: Whether ``rank`` of the inputs go straight to the bond. The first factor then
            lacks their rows, which saves ``rank**2`` parameters and loses nothing.

    Example:
        >>> LowRankLinear(768, 768, rank=200, fixed_gauge=True).n_parameters()
        267968
    """

    saved_arguments = saved("in_features", "out_features", "bias", "rank", "fixed_gauge")
    order: Tensor | None  # With a fixed gauge: the inputs that go straight, and then the others.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        rank: int = 8,
        fixed_gauge: bool = False,
    ) -> None:
        super().__init__("low_rank_linear")
        self.in_features = positive("in_features", in_features)
        self.out_features = positive("out_features", out_features)
        positive("rank", rank, in_features - 1 if fixed_gauge else max(in_features, rank))
        self.register_buffer(
            _ORDER, torch.arange(in_features, device=device) if fixed_gauge else None
        )
        like = torch.empty(0, device=device, dtype=dtype)
        self._start((in_features - rank * fixed_gauge, rank), out_features, bias, like)

    @property
    def fixed_gauge(self) -> bool:
        """See the constructor."""
        return self.order is not None

    def saved_by_gauge(self, rank: int) -> int:
        """Return the parameters that fixing the gauge saves at a rank, or 0 if it would be slower."""
        return rank**2 if rank < self.in_features and cost.gauge_pays(self.in_features, rank) else 0

    def factors(self) -> tuple[Tensor, Tensor]:
        first, second = super().factors()
        if self.order is None:
            return first, second
        eye = torch.eye(self.rank, dtype=first.dtype, device=first.device)
        return torch.cat([eye, first])[self.order.argsort()], second

    def set_factors(self, first: Tensor, second: Tensor, fixed_gauge: bool | None = None) -> None:
        """Take matrices like those of ``factors``, of any rank. This replaces the parameters.

        By default, the gauge is fixed if that makes the layer no slower.
        """
        order, (first, second) = None, balanced(exact(first), exact(second))
        if self.saved_by_gauge(len(second)) if fixed_gauge is None else fixed_gauge:
            order, first, second = with_identity_block(first, second)
        self._rewire(narrowed(first, self._like()), narrowed(second, self._like()), order)

    def _rewire(self, first: Tensor, second: Tensor, order: Tensor | None) -> None:
        are_trained = [it.parameter_slice()[0].requires_grad for it in (self.first, self.second)]
        with self.rewiring(), torch.inference_mode(False):
            self._add_factors(first, second)
            self.order = None if order is None else order.to(first.device, copy=True)
        for node, is_trained in zip((self.first, self.second), are_trained, strict=True):
            node.parameter_slice()[0].requires_grad_(is_trained)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        first, second, order = [state.get(prefix + key) for key in (_FIRST, _SECOND, _ORDER)]
        if order is not None and sorted(order.tolist()) != list(range(self.in_features)):
            return rest[-1].append(f"{prefix}{_ORDER} is no order of {self.in_features} inputs")
        if first is not None and second is not None and first.shape != self.first.shape:
            rank, like = len(second), self._like()
            shapes = (
                (self.in_features - rank * (order is not None), rank),
                (rank, self.out_features),
            )
            if (first.shape, second.shape) != shapes:
                return rest[-1].append(f"{prefix}{_FIRST} and {_SECOND} do not fit {self}")
            self._rewire(like.new_zeros(shapes[0]), like.new_zeros(shapes[1]), order)
        return super()._load_from_state_dict(state, prefix, *rest)

    @property
    def weight(self) -> Tensor:
        """The dense ``(out_features, in_features)`` weight, formed on each use."""
        return torch.matmul(*self.factors()).T

    def set_data_nodes(self) -> None:  # type: ignore[override]
        """Connect a data node to the first factor, and add one for inputs that go straight."""
        super().set_data_nodes([self.first["input"]])
        if self.fixed_gauge:
            Node((1, self.rank), ("batch", "feature"), "straight", self, data=True)

    def contract(self) -> Node:
        """Return the output without the bias, ``(batch, out_features)``."""
        x, *straight = self.data_nodes.values()
        return ordered(sum(straight, x @ self.first) @ self.second, [self.second["output"]])

    def _example(self) -> list[Tensor]:
        sizes = [self.first.size("input"), *[self.rank] * self.fixed_gauge]
        return [self._like().new_zeros(1, size) for size in sizes]

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Map ``(*batch, in_features)`` to ``(*batch, out_features)``."""
        if check_tensor(x).shape[-1:] != (self.in_features,):
            raise ShapeError(f"expected input (*batch, {self.in_features}), got {tuple(x.shape)}")
        data = [x.reshape(-1, self.in_features)]
        if (order := self.order) is not None:
            columns, rank = data[0].gather(1, order.expand_as(data[0])), self.rank
            data = [columns[:, rank:], columns[:, :rank]]
        y = self._replay("contract", data).contiguous()
        y = y if self.bias is None else y + self.bias
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"{self.in_features} -> {self.out_features}, rank={self.rank}"
        return (
            f"{sizes}{', fixed_gauge=True' * self.fixed_gauge}, parameters={self.n_parameters():,}"
        )


class LowRankConv2d(LowRank):
    """A replacement for ``nn.Conv2d``: a convolution to ``rank`` channels, and then one of 1 x 1.

    The other arguments are those of ``nn.Conv2d``. Padding is with zeros.
    """

    saved_arguments = saved(
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "bias",
        "rank",
    )

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        rank: int = 8,
    ) -> None:
        super().__init__("low_rank_conv")
        self.in_channels = positive("in_channels", in_channels)
        self.out_channels = positive("out_channels", out_channels)
        self.kernel_size, self.stride = pair("kernel_size", kernel_size), pair("stride", stride)
        self.padding = padding if isinstance(padding, str) else pair("padding", padding, 0)
        self.dilation, like = pair("dilation", dilation), torch.empty(0, device=device, dtype=dtype)
        self._start(
            (in_channels, *self.kernel_size, positive("rank", rank)), out_channels, bias, like
        )

    def contract(self) -> Node:
        """Return the dense weight, ``(out_channels, in_channels, *kernel_size)``."""
        return ordered(self.first @ self.second, [self.second["output"], *self.first[:-1]])

    @property
    def weight(self) -> Tensor:
        """That as a tensor, formed on each use."""
        return self._replay("contract")

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Map ``(batch, in_channels, height, width)`` as ``nn.Conv2d`` does."""
        if check_tensor(x).ndim not in (3, 4) or x.shape[-3] != self.in_channels:
            wanted = f"(batch, {self.in_channels}, height, width)"
            raise ShapeError(f"expected images of shape {wanted}, got {tuple(x.shape)}")
        first, second = self.first.require_tensor(), self.second.require_tensor()
        x, kernels = inputs.cast(x, first.dtype), first.movedim(-1, 0).contiguous()
        thin = nn.functional.conv2d(x, kernels, None, self.stride, self.padding, self.dilation)
        return nn.functional.conv2d(thin, second.T.contiguous()[:, :, None, None], self.bias)

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels} -> {self.out_channels}, kernel_size={self.kernel_size}"
        return f"{sizes}, rank={self.rank}, parameters={self.n_parameters():,}"
