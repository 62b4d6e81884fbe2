"""The RPN head."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.arguments import arguments_of, saved, unless_none
from tnlib.errors import ShapeError
from tnlib.graph import Block, Edge, Factorized, Node, ParamNode, TensorNetwork, inputs
from tnlib.graph.node import Device
from tnlib.models.pruned_inputs import TABLE
from tnlib.modules import n_parameters
from tnlib.rpn.expansions.base import Expansion, Structure
from tnlib.rpn.expansions.basic import IdentityExpansion
from tnlib.rpn.grids import GridInterdependence
from tnlib.rpn.interdependence.base import Interdependence
from tnlib.rpn.parts import Part, Processing, Steps
from tnlib.rpn.reconciliations import Factor, IdentityReconciliation, Reconciliation, initial_values
from tnlib.rpn.remainders import Remainder, ZeroRemainder
from tnlib.sizes import positive, readable_bytes

SIZES = "pruned_sizes"  # A key in the state dict of a pruned head.
_MOST_CHANNELS = 1024
_LR_ON_GRAPHS, _DECAY_ON_GRAPHS = 2e-2, 2.0  # A graph gets few steps, and has few labels.
_BUILT_FROM = ("m", "n", "channels", "expansion", "reconciliation")
_MIXING = ("attribute_interdependence", "instance_interdependence")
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
        attribute_interdependence: Mixes the columns of ``x`` before the expansion.
        instance_interdependence: Mixes the features along the axis before the last: the positions
            of sequences ``(batch, position, m)``, or the rows of ``(batch, m)``. The channels share it.
        bias: Whether to add a learnt bias.
        preprocess: Steps before everything else: a module, a function, a list of steps, or one of
            ``"layer_norm"``, ``"batch_norm"``, ``"dropout"``, ``"relu"``, ``"gelu"``, ``"silu"``,
            ``"tanh"``, ``"sigmoid"``, ``"softmax"`` and other activations.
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

    # Pruning may lower the sizes, and the state then brings its own.
    saved_arguments = saved(
        *_BUILT_FROM,
        *_OPTIONS,
        unless_none(*_MIXING),
        m=lambda it: it._built[0],
        n=lambda it: it._built[1],
    )
    input_table: Tensor | None  # The positions of the inputs that are read, unless all are.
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
        attribute_interdependence: Interdependence | None = None,
        instance_interdependence: Interdependence | None = None,
        bias: bool = False,
        preprocess: Steps = None,
        postprocess: Steps = None,
        memory_budget: int = 10**9,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.m, self.n = positive("m", m), positive("n", n)
        self._built, self._kept = (m, n), tuple[int, ...]()
        self.channels = positive("channels", channels, _MOST_CHANNELS)
        self.memory_budget = positive("memory_budget", memory_budget)
        self.preprocess, self.postprocess = Processing(preprocess), Processing(postprocess)
        self.expansion = _claimed(expansion, Expansion, IdentityExpansion)
        self.reconciliation = _claimed(reconciliation, Reconciliation, IdentityReconciliation)
        self.remainder = _claimed(remainder, Remainder, ZeroRemainder)
        self.attribute_interdependence = _bound(attribute_interdependence, m, None)
        self.instance_interdependence = _bound(instance_interdependence, None, m)
        self._is_on_graph = any(
            hasattr(it, "edges") for it in self.modules() if isinstance(it, Interdependence)
        )
        if self._is_on_graph:
            self.suggested_weight_decay = _DECAY_ON_GRAPHS
        # The parts of a sample that share the expansion and the weight.
        self._n_positions = getattr(attribute_interdependence, "n_positions", 1)
        if n % self._n_positions or getattr(instance_interdependence, "n_positions", 1) > 1:
            raise ShapeError(
                "a convolution is an attribute_interdependence, and n must be a multiple of its "
                f"{self._n_positions} patches, got {n}"
            )

        self._add_nodes(m, n, dtype or torch.get_default_dtype())
        self.pack()
        self.bias = nn.Parameter(torch.zeros(self._n_rows)) if bias else None
        self.register_buffer(TABLE, None)
        self.to(device=device, dtype=dtype)

    def _add_nodes(self, m: int, n: int, dtype: torch.dtype) -> None:
        """Create the weights, and the parts' own, for ``m`` inputs that are read."""
        self._features, self._normalizes = _features_of(self.expansion, self._n_expanded)
        factors = self.reconciliation.factors_for(self._n_rows, self._features)
        largest = max(*self._features.sizes, *[math.prod(it.shape) for it in factors.values()])
        self.check_budget(largest * dtype.itemsize)
        self.expansion.bind(self._n_expanded)
        self.remainder.bind(m, n)
        self.preprocess.bind(m)
        self.postprocess.bind(n)
        self._channels = [self._add_weight(factors, channel) for channel in range(self.channels)]
        for i, size in enumerate(self._features.sizes):
            Node((1, size), ("batch", "feature"), f"factor_{i}", self, data=True)

    @property
    def _n_rows(self) -> int:
        return self.n // self._n_positions

    @property
    def _n_expanded(self) -> int:
        if self.attribute_interdependence is None:
            return len(self._kept) or self.m
        return self.attribute_interdependence.output_size(self.m) // self._n_positions

    @property
    def mixes_rows(self) -> bool:
        """Whether the outputs of a row depend on the other rows of its batch or sequence."""
        reads_rows = getattr(self.attribute_interdependence, "reads_points", False)
        return reads_rows or self.instance_interdependence is not None

    @property
    def has_interdependence(self) -> bool:
        """Whether it mixes rows or columns. It then keeps all its inputs and outputs when pruned."""
        return not (
            self.attribute_interdependence is None and self.instance_interdependence is None
        )

    @property
    def kept_inputs(self) -> list[int]:
        """The positions of the inputs that the head reads."""
        return list(self._kept or range(self.m))

    def _resize(self, m: int, n: int, kept: Sequence[int]) -> None:
        """Take other sizes, with new weights that are to be loaded. ``kept`` is empty for all inputs."""
        like, packed, modes = self._like(), self.packed, [it.training for it in self.modules()]
        frozen = {name for name, it in self.named_parameters() if not it.requires_grad}
        with self.rewiring(), torch.inference_mode(False), torch.device(like.device):
            vars(self).update(m=m, n=n, _kept=tuple(kept))
            self._add_nodes(len(kept) or m, n, like.dtype)
            self.bias = None if self.bias is None else nn.Parameter(torch.zeros(self._n_rows))
            self.input_table = torch.tensor(kept) if kept else None
            (self.pack if packed else self.unpack)()
            self.to(like.dtype)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for module, mode in zip(self.modules(), modes, strict=True):
            module.training = mode

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if (self.m, self.n) != self._built or self._kept:
            state[prefix + SIZES] = torch.tensor([self.m, self.n], device="cpu")

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        metadata, *_, errors = rest
        sizes, table = state.pop(prefix + SIZES, None), state.get(prefix + TABLE)
        if sizes is not None or self._tells_its_nodes(state, prefix, "version" in metadata):
            found = [*self._built] if sizes is None else sizes.round().long().flatten().tolist()
            kept = [] if table is None else table.round().long().flatten().tolist()
            fits = len(found) == 2 and all(
                0 < a <= b for a, b in zip(found, self._built, strict=True)
            )
            if not fits or kept != sorted(set(kept) & set(range(found[0]))):
                errors.append(
                    f"{prefix}{SIZES} and {TABLE} do not fit a head of the sizes {self._built}"
                )
                return
            if (*found, *kept) != (self.m, self.n, *self._kept):
                self._resize(found[0], found[1], kept)
        super()._load_from_state_dict(state, prefix, *rest)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*_BUILT_FROM, *_MIXING) and getattr(self, name, value) != value:
            features = name == "expansion" and _features_of(value, self._n_expanded)
            if features != (self._features, self._normalizes):
                raise AttributeError(
                    f"this head's weights are built for {name}={getattr(self, name)}, and do not "
                    f"fit {value}; build a new RPNHead"
                )
            value = value.claimed()
            value.bind(self._n_expanded)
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
        planned = self.reconciliation.factors_for(self._n_rows, self._features)
        is_pruned = any(it.shape != planned[name].shape for name, it in self._channels[0].items())
        rate = max(self.reconciliation.suggested_lr, _LR_ON_GRAPHS * self._is_on_graph)
        return rate * (0.15 if is_pruned else 1)

    def factor_nodes(self, channel: int = 0) -> dict[str, Node]:
        """Return the nodes of one channel's weight, under the reconciliation's names for them."""
        return dict(self._channels[channel])

    def weight(self, channel: int = 0) -> Factorized:
        """Return one channel's ``(n, D)`` weight, without forming it."""
        return self.reconciliation.weight(self._channels[channel], self._n_rows, self._features)

    def to_dense(self, channel: int = 0) -> Tensor:
        """Form one channel's ``(n, D)`` weight."""
        self.check_budget(self._n_rows * self._features.size * self._like().element_size())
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

    def _weighted(self, x: Tensor) -> Tensor:
        n_bytes = x.shape[0] * max(self._features.sizes) * x.element_size()
        return self._within_budget(self._product, [x], n_bytes, self._keeps_samples_apart)

    def _mean_weight(self) -> Node:
        first, *others = [self.weight(channel).to_dense() for channel in range(self.channels)]
        return sum(others, first) / self.channels if others else first

    def _interdependent(self, points: Tensor) -> Tensor:
        """Map ``(*batch, row, m)`` to ``(*batch, row, n)``, with the bias.

        Mixing rows commutes with the weight, so it comes on whichever side of that is narrower.
        """
        columns, rows, bias = (
            self.attribute_interdependence,
            self.instance_interdependence,
            self.bias,
        )
        expansion, shape = self.expansion, points.shape[:-1]
        is_linear = type(expansion) is IdentityExpansion
        is_linear = is_linear and not (expansion.preprocess.given or expansion.postprocess.given)
        if is_linear and isinstance(columns, GridInterdependence) and self._n_positions > 1:
            own, bias = (bias, None) if rows is None else (None, bias)
            y = columns.grid.convolved(points.flatten(0, -2), self._replay("_mean_weight"), own)
        else:
            x = points if columns is None else columns(points.mT, points.mT).mT
            if is_linear and rows is not None and x.shape[-1] < self.n:
                x, rows = rows(x, points), None
                shape = x.shape[:-1]
            y = self._weighted(x.reshape(-1, x.shape[-1] // self._n_positions))
            y = y.unflatten(0, (-1, self._n_positions)).mT if self._n_positions > 1 else y
        y = y.reshape(*shape, self.n)
        y = y if rows is None else rows(y, points)
        if bias is None:
            return y
        return y + (bias.repeat_interleave(self._n_positions) if self._n_positions > 1 else bias)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a torch.Tensor, got {type(x).__name__}")
        if x.shape[-1:] != (self.m,):
            raise ShapeError(f"expected input of shape (*batch, {self.m}), got {tuple(x.shape)}")
        batch, x = x.shape[:-1], inputs.cast(x, self._like().dtype)
        x = x if len(batch) == 1 else x.reshape(math.prod(batch), self.m)
        x = x.index_select(1, self.input_table) if self._kept else x  # type: ignore[arg-type]
        x = self.preprocess.applied(x)
        if self.has_interdependence:
            y = self._interdependent(x.view(*(batch or (1,)), self.m))
            batch, y = batch and y.shape[:-1], y.flatten(0, -2)
        else:
            y = self._weighted(x)
            y = y if (bias := self.bias) is None else y + bias
        y = y if isinstance(self.remainder, ZeroRemainder) else y + self.remainder(x)
        y = self.postprocess.applied(y).contiguous()
        return y if len(batch) == 1 else y.view(*batch, self.n)

    def __repr__(self) -> str:
        kept = f" ({len(self._kept)} read)" if self._kept else ""
        sizes = f"{self.m}{kept} -> {self._features.size:,} features -> {self.n}"
        parts = [self.expansion, self.reconciliation, self.remainder]
        steps = {"preprocess": self.preprocess, "postprocess": self.postprocess}
        lines = [f"{sizes}, parameters={n_parameters(self):,}"]
        lines += [repr(part) for part in parts if not isinstance(part, ZeroRemainder)]
        lines += [f"{name}={it}" for name in _MIXING if (it := getattr(self, name)) is not None]
        lines += [f"{name}={it}" for name, it in steps.items() if it.given]
        return "RPNHead(\n" + "".join(f"  {line}\n" for line in lines) + ")"


def _features_of(expansion: Expansion, m: int) -> tuple[Structure, bool]:
    """Return what the weight multiplies, and whether the head applies a layer norm afterwards."""
    raw = expansion.structure(m)
    normalizes = expansion.postprocess.given == ("layer_norm",) and max(map(len, raw.blocks)) > 1
    return raw if normalizes else expansion.finished_structure(m), normalizes


def _bound(
    given: Interdependence | None, size: int | None, n_features: int | None
) -> Interdependence | None:
    if given is not None:
        given = _claimed(given, Interdependence, Interdependence)
        given.bind(size, n_features)
    return given


def _claimed[AnyPart: Part](
    given: AnyPart | None, kind: type[AnyPart], default: Callable[[], AnyPart]
) -> AnyPart:
    if given is not None and not isinstance(given, kind):
        name = kind.__name__
        raise TypeError(f"{name.lower()} must be an instance of {name}, got {given!r}")
    return (default() if given is None else given).claimed()
