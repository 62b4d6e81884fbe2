"""Packs a model's networks while ``fit`` trains it. Torch spends microseconds on every parameter."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from tnlib.graph import TensorNetwork
from tnlib.modules import in_training
from tnlib.training.trials import agree, undone

FEWEST_STEPS = 50  # Packing records each plan again.
_FEWEST_PARAMETERS = 8


def _loose_parameters(model: nn.Module) -> dict[TensorNetwork, list[Tensor]]:
    """Return the networks whose nodes' parameters are many and alike, and have nothing attached."""
    uses = Counter(it for _, it in model.named_parameters(remove_duplicate=False))
    found = {}
    for network in model.modules():
        if isinstance(network, TensorNetwork) and not network.packed:
            own = network._storage.loose_parameters()
            are_plain = all(
                type(it) is nn.Parameter
                and it.requires_grad
                and uses[it] == 1
                and (it.dtype, it.device) == (own[0].dtype, own[0].device)
                and not (it._backward_hooks or it._post_accumulate_grad_hooks)
                for it in own
            )
            if are_plain and len(own) >= _FEWEST_PARAMETERS:
                found[network] = own
    return found


def _is_unaffected(
    model: nn.Module, run: Callable[[], Tensor], expected: Tensor, loose: list[Tensor]
) -> bool:
    """Return whether the model's own code gives the same, and needs no gradient of a loose parameter."""
    try:
        with undone(model), in_training(model), torch.enable_grad():
            output = run()
            grads = torch.autograd.grad(output, loose, torch.ones_like(output), allow_unused=True)
    except Exception:  # It ran a moment ago, so packing is the cause.
        return False
    return agree(output.detach(), expected) and all(it is None for it in grads)


@contextmanager
def packed(model: nn.Module, run: Callable[[], Tensor]) -> Iterator[bool]:
    """Meanwhile, pack what can be. Afterwards, the old parameters are back with the new values.

    It yields whether anything was packed. ``run`` calls the model on some input.
    """
    if not (found := _loose_parameters(model)):
        yield False
        return
    with undone(model), in_training(model), torch.no_grad():
        expected = run()
    with ExitStack() as stack:
        for network in found:
            stack.enter_context(network._storage.packed_meanwhile())
        loose = [it for own in found.values() for it in own]
        if not (is_packed := _is_unaffected(model, run, expected, loose)):
            stack.close()
        yield is_packed
