"""The RPN head."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.arguments import arguments_of, saved
from tnlib.errors import ShapeError
from tnlib.graph import Block, Edge, Factorized, Node, ParamNode, TensorNetwork, inputs
from tnlib.graph.node import Device
from tnlib.modules import n_parameters
from tnlib.rpn.expansions.base import Expansion, Structure
from tnlib.rpn.expansions.basic import IdentityExpansion
from tnlib.rpn.parts import AnyPart, Processing, Steps
from tnlib.rpn.reconciliations import Factor, IdentityReconciliation, Reconciliation, initial_values
from tnlib.rpn.remainders import Remainder, ZeroRemainder
from tnlib.sizes import positive, readable_bytes

_MOST_CHANNELS = 1024
_BUILT_FROM = ("m", "n", "channels", "expansion", "reconciliation")
_OPTIONS = ("remainder", "bias", "preprocess", "postprocess", "memory_budget")


class RPNHead(TensorNetwork):
    """``<expansion(x), reconciliation(w)> + remainder(x)``, from ``(*batch, m)`` to ``(*batch, n)``.

    The expansion and the weight declare their factors as nodes, and the planner contracts those.
    ``explain()`` shows how.

    Args:
        m: The number of inputs.
        n: The number of outputs.
        expansion: By default, ``x`` itself.
        reconciliation: By default, a full weight.
        remainder: By default, zero.
        channels: The number of weights. Their outputs are averaged.
        bias: Whether to add a learnt bias.
        preprocess: Steps before everything else: a module, a list, or one of ``"layer_norm"``,
            ``"batch_norm"``, ``"dropout"``, ``"relu"``, ``"gelu"``, ``"silu"``, ``"tanh"``,
            ``"sigmoid"``, ``"softmax"`` and other activations.
        postprocess: Steps after everything else.
        memory_budget: The most bytes for one tensor. A larger batch runs in parts, and what
            cannot be divided raises ``MemoryError`` before it allocates.
        device: Where to put the parameters.
        dtype: Their dtype.

    Example:
        >>> from tnlib.rpn import DualLPHMReconciliation, TaylorExpansion
        >>> head = RPNHead(784, 64, TaylorExpansion(d=2), DualLPHMReconciliation(p=8, q=784, r=5))
        >>> head(torch.rand(32, 784)).shape
        torch.Size([32, 64])
    """

    saved_arguments = saved(*_BUILT_FROM, *_OPTIONS)
    suggested_batch_size = 64
    suggested_weight_decay = 0.2
    config = arguments_of

    def __init__(
        self,
        m: int,
        n: int,
        expansion: Expansion | None = None,
        reconciliation: Reconciliation | None = None,
        remainder: Remainder | None = None,
        channels: int = 1,
        *,
        bias: bool = False,
        preprocess: Steps = None,
        postprocess: Steps = None,
        memory_budget: int = 10**9,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.m, self.n = positive("m", m), positive("n", n)
        self.channels = positive("channels", channels, _MOST_CHANNELS)
        self.memory_budget = positive("memory_budget", memory_budget)
        self.preprocess, self.postprocess = Processing(preprocess), Processing(postprocess)
        self.expansion = _claimed(expansion, Expansion, IdentityExpansion)
        self.reconciliation = _claimed(reconciliation, Reconciliation, IdentityReconciliation)
        self.remainder = _claimed(remainder, Remainder, ZeroRemainder)

        self._features, self._normalizes = _features_of(self.expansion, m)
        factors = self.reconciliation.factors_for(n, self._features)
        largest = max(*self._features.sizes, *[math.prod(it.shape) for it in factors.values()])
        self.check_budget(largest * (dtype or torch.get_default_dtype()).itemsize)
        self.expansion.bind(m)
        self.remainder.bind(m, n)
        self.preprocess.bind(m)
        self.postprocess.bind(n)
        self._channels = [self._add_weight(factors, channel) for channel in range(channels)]
        for i, size in enumerate(self._features.sizes):
            Node((1, size), ("batch", "feature"), f"factor_{i}", self, data=True)
        self.pack()
        self.bias = nn.Parameter(torch.zeros(n)) if bias else None
        self.to(device=device, dtype=dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _BUILT_FROM and getattr(self, name, value) != value:
            features = name == "expansion" and _features_of(value, self.m)
            if features != (self._features, self._normalizes):
                raise AttributeError(
                    f"this head's weights are built for {name}={getattr(self, name)}, and do not "
                    f"fit {value}; build a new RPNHead"
                )
            value = value.claimed()
            value.bind(self.m)
        super().__setattr__(name, value)

    def _over_budget(self, needed: str) -> str:
        return (
            f"{self.expansion} with {self.reconciliation}, from {self.m} inputs to "
            f"{self._features.size:,} features, needs a tensor of {needed}, but memory_budget is "
            f"{readable_bytes(self.memory_budget)}. Use TensorTrainReconciliation, lower the "
            "order, postprocess the expansion with 'layer_norm' alone, or raise memory_budget"
        )

    def _add_weight(self, factors: dict[str, Factor], channel: int) -> dict[str, Node]:
        nodes: dict[str, Node] = {}
        dangling: dict[str, Node] = {}
        size, gain = self._features.size, self.reconciliation.gain
        for name, values in initial_values(factors, size, gain).items():
            kind, axes = ParamNode if factors[name].trainable else Node, list(factors[name].axes)
            nodes[name] = node = kind(None, axes, f"{name}_({channel})", self, tensor=values)
            for axis in axes:
                if dangling.setdefault(axis, node) is not node:
                    dangling[axis][axis] ^ node[axis]
        return nodes

    @property
    def suggested_lr(self) -> float:
        """The peak rate for ``fit``. A pruned weight is trained already, and gets a gentler one."""
        planned = self.reconciliation.factors_for(self.n, self._features)
        is_pruned = any(it.shape != planned[name].shape for name, it in self._channels[0].items())
        return self.reconciliation.suggested_lr * (0.15 if is_pruned else 1)

    def factor_nodes(self, channel: int = 0) -> dict[str, Node]:
        """Return the nodes of one channel's weight, under the reconciliation's names for them."""
        return dict(self._channels[channel])

    def weight(self, channel: int = 0) -> Factorized:
        """Return one channel's ``(n, D)`` weight, without forming it."""
        return self.reconciliation.weight(self._channels[channel], self.n, self._features)

    def to_dense(self, channel: int = 0) -> Tensor:
        """Form one channel's ``(n, D)`` weight."""
        self.check_budget(self.n * self._features.size * self._like().element_size())
        return self.weight(channel).to_dense().require_tensor()

    def prunable_bonds(self) -> list[Edge]:
        """Return the ranks of the weight."""
        return self.bonds() if self.reconciliation.is_prunable else []

    def contract(self) -> Node:
        """Return the mean over the channels of the weight times the features, ``(batch, n)``."""
        data = list(self.data_nodes.values())
        features = Factorized([Block([data[i] for i in block]) for block in self._features.blocks])
        if self._normalizes:
            return features.through_layer_norm(self._times)
        return self._times(features)

    def _times(self, features: Factorized) -> Node:
        first, *others = [self.weight(channel) @ features for channel in range(self.channels)]
        return sum(others, first) / self.channels if others else first

    def _example(self) -> list[Tensor]:
        return [self._like().new_zeros(1, size) for size in self._features.sizes]

    def _product(self, x: Tensor) -> Tensor:
        expansion = self.expansion
        if not self._normalizes:
            return self._replay("contract", expansion.finished_factors(x))
        return self._replay("contract", expansion.factors(expansion.preprocess.applied(x)))

    def _keeps_samples_apart(self) -> bool:
        norms = [m for m in self.expansion.modules() if isinstance(m, nn.BatchNorm1d)]
        return not any(norm.training or not norm.track_running_stats for norm in norms)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a torch.Tensor, got {type(x).__name__}")
        if x.shape[-1:] != (self.m,):
            raise ShapeError(f"expected input of shape (*batch, {self.m}), got {tuple(x.shape)}")
        batch, x = x.shape[:-1], inputs.cast(x, self._like().dtype)
        x = x if len(batch) == 1 else x.reshape(math.prod(batch), self.m)
        x = self.preprocess.applied(x)
        n_bytes = x.shape[0] * max(self._features.sizes) * x.element_size()
        y = self._within_budget(self._product, [x], n_bytes, self._keeps_samples_apart)
        y = y if (bias := self.bias) is None else y + bias
        y = y if isinstance(self.remainder, ZeroRemainder) else y + self.remainder(x)
        y = self.postprocess.applied(y).contiguous()
        return y if len(batch) == 1 else y.view(*batch, self.n)

    def __repr__(self) -> str:
        sizes = f"{self.m} -> {self._features.size:,} features -> {self.n}"
        parts = [self.expansion, self.reconciliation, self.remainder]
        steps = {"preprocess": self.preprocess, "postprocess": self.postprocess}
        lines = [f"{sizes}, parameters={n_parameters(self):,}"]
        lines += [repr(part) for part in parts if not isinstance(part, ZeroRemainder)]
        lines += [f"{name}={it}" for name, it in steps.items() if it.given]
        return "RPNHead(\n" + "".join(f"  {line}\n" for line in lines) + ")"


def _features_of(expansion: Expansion, m: int) -> tuple[Structure, bool]:
    """Return what the weight multiplies, and whether the head applies a layer norm afterwards."""
    raw = expansion.structure(m)
    normalizes = expansion.postprocess.given == ("layer_norm",) and max(map(len, raw.blocks)) > 1
    return raw if normalizes else expansion.finished_structure(m), normalizes


def _claimed(given: AnyPart | None, kind: type[AnyPart], default: Callable[[], AnyPart]) -> AnyPart:
    if given is not None and not isinstance(given, kind):
        name = kind.__name__
        raise TypeError(f"{name.lower()} must be an instance of {name}, got {given!r}")
    return (default() if given is None else given).claimed()
