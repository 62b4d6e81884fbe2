"""Prunes the units that RPN heads read: hidden ones between two layers, or the model's own inputs.

A unit counts by what the others cannot stand in for. When it goes, the heads that read it are refitted
by least squares, so that the kept features give what the dropped ones gave.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from tnlib.checkpoint.attachments import hook_names, own_parameters, reparametrizations
from tnlib.graph import Node
from tnlib.linalg.chains import exact
from tnlib.linalg.elimination import Fit, eliminate
from tnlib.modules import in_mode
from tnlib.pruning.allocation import Dimension
from tnlib.pruning.importance import root
from tnlib.pruning.probing import Rows, Tap
from tnlib.rpn import RPN, Interdependence, LinearRemainder, RPNHead, RPNLayer, narrowing

_MOST_FEATURES = (
    2048  # That are refitted. Those of the least important units are only averaged out.
)
_RIDGE = 0.01  # Times the features' mean variance, and their number for each sample.


def find_units(model: nn.Module) -> list["Units"]:
    """Return the inputs of each layer of heads that can lose some, with the heads that make them."""
    own = own_parameters(model)
    uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    for part in [it for it in uses if isinstance(it, Interdependence)]:
        uses.update(part.modules())  # The head that holds its matrix keeps its sizes.
    in_layers = {head for it in uses if isinstance(it, RPNLayer) for head in it.heads}
    stages: dict[nn.Module, list[RPNHead]] = {}  # Layers, and heads that stand alone.
    stages |= {it: [it] for it in uses if isinstance(it, RPNHead) and it not in in_layers}
    stages |= {it: list(it.heads) for it in uses if isinstance(it, RPNLayer)}
    free = {it: heads for it, heads in stages.items() if _is_free(it, heads, own, uses)}
    rows = [list(it.layers) for it in uses if type(it) is RPN]
    rows += [list(it) for it in uses if type(it) is nn.Sequential]
    before = {second: first for row in rows for first, second in pairwise(row) if first in free}
    found = []
    for stage, heads in free.items():
        tables = [it for it in map(narrowing.features_by_input, heads) if it is not None]
        if len(tables) < len(heads) or len({tuple(it.kept_inputs) for it in heads}) > 1:
            continue
        is_hidden = stage in before and getattr(before[stage], "fusion", "") != "concat"
        makers = free[before[stage]] if is_hidden and heads[0].input_table is None else []
        readers = list(map(_Reader, heads, tables))
        found.append(Units(readers, makers if all(map(narrowing.can_lose_outputs, makers)) else []))
    return found


def _is_free(
    stage: nn.Module, heads: list[RPNHead], own: set[int], uses: Counter[nn.Module]
) -> bool:
    """Return whether no ties, masks, hooks or subclasses could rely on a layer's sizes."""
    are_plain = all(type(head) is RPNHead and uses[head] == 1 for head in heads)
    are_plain = are_plain and not any(head.has_interdependence for head in heads)
    are_own = all(id(it) in own and not it.is_complex() for it in stage.parameters())
    has_own_code = type(stage) not in (RPNHead, RPNLayer) or any(map(hook_names, stage.modules()))
    return are_plain and are_own and not (has_own_code or reparametrizations(stage))


class _Reader:
    """A head as a linear model: of its expansion's features, and then of its remainder's."""

    def __init__(self, head: RPNHead, table: Tensor) -> None:
        self.head, self.rows, self.n_expanded = head, Rows(), table.numel()
        self.has_linear = isinstance(head.remainder, LinearRemainder)
        others = self.n_expanded + torch.arange(len(table), device="cpu")[:, None]
        self.table = torch.cat([table, others], 1) if self.has_linear else table
        linear_bias = self.has_linear and head.remainder.bias
        self.bias_key = (
            "bias" if head.bias is not None else "remainder.linear.bias" * bool(linear_bias)
        )

    @contextmanager
    def watching(self, tap: Tap) -> Iterator[None]:
        """Collect the inputs, and the gradients of the outputs before any steps."""
        head, inputs = self.head, list[Tensor]()

        def tapped(y: Tensor) -> Tensor:
            x = inputs.pop().reshape(-1, head.m)[:, head.kept_inputs]
            return tap(y, lambda it: self.rows.add(x, it.reshape(-1, head.n)))

        def arrives(_: nn.Module, args: tuple[Tensor, ...], options: dict[str, Tensor]) -> None:
            inputs.append((*args, *options.values())[0].detach().to(head.dtype, copy=True))

        if head.postprocess.given:
            leaving = head.postprocess.register_forward_pre_hook(lambda _, args: tapped(args[0]))
        else:
            leaving = head.register_forward_hook(lambda _, __, y: tapped(y))
        with leaving, head.register_forward_pre_hook(arrives, with_kwargs=True):
            yield

    def measure(self) -> None:
        head, (x, gradients, weight) = self.head, self.rows.joined()
        with torch.no_grad(), in_mode(head, False):
            x = head.preprocess.applied(x.to(head.device))
            parts = [head.expansion(x), *[head.remainder.preprocess.applied(x)] * self.has_linear]
        self.features = exact(torch.cat(parts, 1))
        self.means = self.features.mean(0)
        self.pull = root(weight * exact(gradients).T @ exact(gradients))

    def weights(self, head: RPNHead) -> Tensor:
        """Return ``(channel, output, feature)``, of this head or of a copy."""
        linear = [cast(LinearRemainder, head.remainder).linear.weight] if self.has_linear else []
        dense = [torch.cat([head.to_dense(it), *linear], 1) for it in range(head.channels)]
        return exact(torch.stack(dense))

    def errors_alone(self) -> Tensor:
        """Return the error of replacing each unit's features by their means."""
        centred = (self.features - self.means)[:, self.table].permute(1, 2, 0)
        weights = (self.weights(self.head).mean(0).T @ self.pull)[self.table]
        return ((centred @ centred.mT) * (weights @ weights.mT)).sum((1, 2)) / len(self.features)

    def _regressors(self, units: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the places of some units' features, their values, and their moments with a ridge."""
        places = self.table[units].flatten()
        values = self.features[:, places] - (self.means[places] if self.bias_key else 0)
        moments = values.T @ values / len(values)
        ridge = (1e-8 + _RIDGE * len(places) / len(values)) * moments.diagonal().mean() + 1e-100
        moments.diagonal().add_(ridge)
        return places, values, moments

    def fit(self, units: Tensor) -> Fit:
        places, _, moments = self._regressors(units)
        weights = self.weights(self.head).mean(0).T[places] @ self.pull
        return Fit(torch.linalg.inv(moments).contiguous(), weights, self.table.shape[1])

    def refitted(self, head: RPNHead, kept: Tensor, best: Tensor) -> dict[str, Tensor]:
        """Return a copy's new tensors for the kept units. The ``best`` of those make up for the rest."""
        weights, places = self.weights(head), self.table[kept].flatten().sort().values
        lost = self.features @ weights.index_fill(2, places, 0).mT  # (channel, sample, output)
        used, values, moments = self._regressors(best)
        shifts = torch.zeros_like(weights)
        shifts[..., used] = torch.linalg.solve(moments, values.T @ lost / len(values)).mT
        expanded, others = places[places < self.n_expanded], places[places >= self.n_expanded]
        state = (
            {"remainder.linear.weight": (weights + shifts).mean(0)[:, others]}
            if len(others)
            else {}
        )
        for channel, shift in enumerate(shifts):
            *left, last = head.factor_nodes(channel).values()
            change = shift[:, expanded]
            for node in left:  # The part of it that a weight of low rank can take.
                change = torch.linalg.pinv(exact(node.require_tensor())) @ change
                shift[:, expanded] = exact(node.require_tensor()) @ change
            state[f"param_{last.name}"] = exact(last.require_tensor())[:, expanded] + change
        if self.bias_key:
            missing = lost.mean((0, 1)) - shifts.mean(0) @ self.means
            state[self.bias_key] = exact(head.get_parameter(self.bias_key)) + missing
        return {key: it.to(head.dtype).to(head.device) for key, it in state.items()}


class Units:
    """The inputs of one layer of heads, and any heads that make them and nothing else."""

    def __init__(self, readers: Sequence[_Reader], makers: Sequence[RPNHead]) -> None:
        self.readers, self.makers = readers, makers
        self.n_refitted = max(1, _MOST_FEATURES // max(it.table.shape[1] for it in readers))

    @contextmanager
    def watching(self, tap: Tap) -> Iterator[None]:
        with ExitStack() as stack:
            for reader in self.readers:
                stack.enter_context(reader.watching(tap))
            yield

    @torch.no_grad()
    def dimensions(self) -> list[Dimension]:
        """Work out what was watched, and return the number of units as a dimension, if it may shrink."""
        if not all(reader.rows for reader in self.readers):
            return []
        for reader in self.readers:
            reader.measure()
        alone, order = torch.stack([it.errors_alone() for it in self.readers]).sum(0).sort()
        best, rest = order[-self.n_refitted :], slice(-self.n_refitted)
        chosen, errors = eliminate([reader.fit(best) for reader in self.readers], len(best))
        self._worst_first = torch.cat([order[rest], best[chosen]])
        totals = np.cumsum([0, *alone[rest].tolist(), *errors])[::-1].tolist()
        return [Dimension(totals, [(it, it.numel()) for it in self._ends()])]

    def _ends(self) -> Iterator[Node | Tensor]:
        """Yield the nodes and parameters that have an axis along the units."""
        for head in (reader.head for reader in self.readers):
            yield from narrowing.along_inputs(head)
        for head in self.makers:
            yield from narrowing.along_outputs(head)

    @torch.no_grad()
    def cut(self, copies: Mapping[nn.Module, nn.Module], size: int) -> None:
        """Leave so many units in the copies of the heads."""
        kept = self._worst_first[-size:].sort().values
        for reader in self.readers:
            head = cast(RPNHead, copies[reader.head])
            state = reader.refitted(head, kept, self._worst_first[-min(size, self.n_refitted) :])
            narrowing.keep_inputs(head, kept, state, is_narrower=bool(self.makers))
        for maker in self.makers:
            narrowing.keep_outputs(cast(RPNHead, copies[maker]), kept)
