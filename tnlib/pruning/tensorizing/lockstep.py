"""Replaces layers one after another, so that each can make up for the errors of those before it.

Every batch runs twice, through the dense layers and through the new ones. All these runs are
coroutines that stop at the next layer to replace, so each passes through the model only once, whatever
its structure.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from tnlib.pruning.tensorizing.layers import Dense, dense_output, intercepted
from tnlib.training.batches import Inputs, call


class Arrival(NamedTuple):
    """What a layer gets from one batch: in the dense model, and in the model as replaced so far."""

    batch: int
    dense: Tensor
    changed: Tensor


@torch.no_grad()
def replace_in_turn(
    model: nn.Module,
    batches: Sequence[Inputs],
    layers: Sequence[Dense],
    replace: Callable[[Dense, list[Arrival]], nn.Module],
    replaced: Mapping[Dense, nn.Module],
) -> dict[Dense, nn.Module]:
    """Call ``replace`` for each of the layers, and return its results with those ``replaced`` before."""
    done = dict(replaced)
    waiting: dict[greenlet, tuple[Dense, Tensor]] = {}

    def run(x: Inputs) -> None:
        call(model, x)

    twins = [(greenlet(run), greenlet(run)) for _ in batches]
    are_dense = {dense for dense, _ in twins}

    def forward(layer: Dense, x: Tensor) -> Tensor:
        if layer not in done:
            waiting[getcurrent()] = layer, x
            scheduler.switch()
        return dense_output(layer, x) if getcurrent() in are_dense else done[layer](x)

    def arrivals(layer: Dense) -> list[Arrival]:
        found = []
        for number, pair in enumerate(twins):
            inputs = [waiting[it][1] for it in pair if it in waiting and waiting[it][0] is layer]
            if inputs:  # A model that branches on its values may send the twins different ways.
                is_alike = inputs[0].shape == inputs[-1].shape
                found.append(Arrival(number, inputs[0], inputs[-1 if is_alike else 0]))
        return found

    scheduler, n_wanted = getcurrent(), len(done) + len(layers)
    with intercepted([*replaced, *layers], forward):
        try:
            for pair, x in zip(twins, batches if layers else (), strict=False):
                for twin in pair:
                    twin.switch(x)
            while waiting:
                layer = next(iter(waiting.values()))[0]
                with torch.autocast(layer.weight.device.type, enabled=False):
                    done[layer] = replace(layer, arrivals(layer))
                if len(done) == n_wanted:
                    break
                for twin in [it for it in waiting if waiting[it][0] is layer]:
                    del waiting[twin]
                    twin.switch()
        finally:
            for twin in reversed([twin for pair in twins for twin in pair if twin]):
                twin.throw()  # In this order, they leave any contexts as they found them.
    return done
