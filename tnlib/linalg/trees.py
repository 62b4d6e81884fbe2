"""Canonical forms of trees, as pure functions. A tree is its layers of cores, from leaves to root.

A core is ``(*inputs, output)``, and takes the next cores of the layer below in order.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from tnlib.linalg import chains
from tnlib.linalg.truncation import Truncation

Layers = Sequence[Sequence[Tensor]]


def canonical_form(tree: Layers, rule: Truncation | None, most_log_scale: float) -> Layers:
    """Make each core an isometry towards the root, which keeps the scale unless that is too large."""
    layers = [list(layer) for layer in tree]
    logs = [[0.0] * len(layer) for layer in layers]
    for depth, (children, parents) in enumerate(pairwise(layers)):
        for j, child in enumerate(children):
            k, axis = divmod(j, parents[0].ndim - 1)
            parent, lacking = parents[k].movedim(axis, 0), logs[depth][j] + logs[depth + 1][k]
            two = [child.reshape(1, -1, child.shape[-1]), parent.reshape(len(parent), -1, 1)]
            if rule is None:
                two, log = chains.orthogonalized(two, 1)
            else:
                two, log = chains.truncated(two, 1, rule, log_scale=lacking)
            children[j] = two[0].reshape(*child.shape[:-1], -1)
            parents[k] = two[1].reshape(-1, *parent.shape[1:]).movedim(0, axis)
            logs[depth + 1][k] = lacking + log
    (log_scale,) = logs[-1]
    if abs(log_scale) < most_log_scale:
        return [*layers[:-1], [layers[-1][0] * math.exp(log_scale)]]
    share = math.exp(log_scale / sum(map(len, layers)))
    return [[core * share for core in layer] for layer in layers]


def log_overlap(bra: Layers, ket: Layers) -> tuple[complex, float]:
    """Return the inner product of two trees as a phase and the logarithm of a size."""
    overlaps: list[Tensor] = []
    log_size = 0.0
    for bra_layer, ket_layer in zip(bra, ket, strict=True):
        below, is_first, overlaps = iter(overlaps), not overlaps, []
        for a, b in zip(bra_layer, ket_layer, strict=True):
            for axis in () if is_first else range(b.ndim - 1):
                b = torch.tensordot(next(below), b, ([1], [axis])).movedim(0, axis)
            overlap, log = chains.normalized(a.flatten(0, -2).mH @ b.flatten(0, -2))
            overlaps.append(overlap)
            log_size += log
    return chains.phase_and_log(overlaps[0].trace().item(), log_size)
