"""Finds by trial which bonds of a user's network are only summed over.

Such a bond can be rotated, and padded with zeros, without any change to the outputs. One that passes
through a function such as ``tanh``, or whose size the code relies on, cannot.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tnlib.checkpoint.attachments import copy_of
from tnlib.graph import Edge, Node, TensorNetwork
from tnlib.linalg.chains import exact
from tnlib.training.batches import Inputs, call

_MOST_TRIALS = 64


def summed_bonds(
    model: nn.Module, layer: TensorNetwork, bonds: Sequence[Edge], x: Inputs | None
) -> list[Edge]:
    """Return the bonds that pass: in the whole model on ``x``, or else in the layer on random input."""
    whole = layer if x is None else model

    def outputs(changed: Sequence[Edge]) -> Tensor | None:
        copy = copy_of(whole).eval()
        own = dict(zip(whole.modules(), copy.modules(), strict=True))[layer]
        assert isinstance(own, TensorNetwork)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                own.replace_tensors({own[node.name]: it for node, it in _regauged(changed).items()})
                torch.default_generator.manual_seed(0)
                return own.contract_example() if x is None else call(copy, x)
            except Exception:  # It is the user's code, and may fail in any way on other sizes.
                return None

    if not bonds or (expected := outputs([])) is None:
        return []
    tolerance = torch.finfo(expected.dtype).eps ** 0.5 * exact(expected).norm()
    passed, waiting = set[Edge](), [bonds]
    for group, _ in zip(waiting, range(_MOST_TRIALS), strict=False):
        found = outputs(group)
        is_alike = found is not None and found.shape == expected.shape
        if found is not None and is_alike and (exact(found) - exact(expected)).norm() < tolerance:
            passed.update(group)
        elif len(group) > 1:
            waiting += [group[: len(group) // 2], group[len(group) // 2 :]]
    return [edge for edge in bonds if edge in passed]


def _regauged(bonds: Sequence[Edge]) -> dict[Node, Tensor]:
    """Return the tensors after each bond is rotated into a space of one or two more dimensions."""
    tensors: dict[Node, Tensor] = {}
    for number, edge in enumerate(bonds):
        noise = torch.randn(edge.size() + 1 + number % 2, edge.size(), device="cpu")
        isometry = torch.linalg.qr(noise.double()).Q.T
        for node, axis in ((it.node, it.num) for it in edge.axes if it):
            tensor = tensors.get(node, node.require_tensor())
            tensors[node] = (tensor.movedim(axis, -1) @ isometry.to(tensor)).movedim(-1, axis)
    return tensors
