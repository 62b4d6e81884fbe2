"""Canonical forms of trees, as pure functions. A tree is its layers of cores, from leaves to root.

A core is ``(*inputs, output)``, and takes the next cores of the layer below in order. It is in
double precision on the CPU, and of any scale.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from tnlib.linalg import chains, scales
from tnlib.linalg.truncation import Truncation

Layers = Sequence[Sequence[Tensor]]
Bonds = list[tuple[int, int]]  # The parent and its axis, for each core but the root.


def _flattened(tree: Layers) -> tuple[list[Tensor], Bonds]:
    """Return the cores from leaves to root, and where each is attached."""
    cores = [core for layer in tree for core in layer]
    parents = range(len(tree[0]), len(cores))
    return cores, [(parent, axis) for parent in parents for axis in range(cores[parent].ndim - 1)]


def _children(bonds: Bonds, n_leaves: int) -> Iterator[list[int]]:
    """Yield the children of each core."""
    yield from [[]] * n_leaves
    for _, group in groupby(range(len(bonds)), lambda child: bonds[child][0]):
        yield list(group)


def _on_inputs(matrices: Sequence[Tensor], core: Tensor) -> Tensor:
    """Multiply a matrix into each input of a core, and return ``(inputs, output)``."""
    for axis, matrix in enumerate(matrices):
        core = torch.tensordot(matrix, core, ([1], [axis])).movedim(0, axis)
    return core.flatten(0, -2)


def _balanced(tree: Layers) -> tuple[list[Tensor], list[Tensor]]:
    """Return cores whose subtrees' states have norms near 1, and the exponents that those lack."""
    cores, bonds = _flattened(tree)
    grams: list[Tensor] = []
    exponents: list[Tensor] = []
    for i, children in enumerate(_children(bonds, len(tree[0]))):
        incoming = torch.zeros(() if children else cores[i].shape[:-1], dtype=torch.float64)
        for child in children:
            incoming = incoming[..., None] + exponents[child]
        incoming, core = incoming[..., None], cores[i]
        bounds = (incoming + core.abs().log2().ceil()).flatten(0, -2).amax(0)
        bounded = scales.times_power(core, incoming - bounds)
        gram = bounded.flatten(0, -2).mH @ _on_inputs([grams[j] for j in children], bounded)
        gram, outgoing = scales.unit_gram(gram, bounds)
        cores[i] = scales.times_power(core, incoming - outgoing)
        grams.append(gram)
        exponents.append(outgoing)
    return cores, exponents


def _weights(balanced: Sequence[Tensor], bonds: Bonds, outputs: Tensor) -> list[Tensor]:
    """Return about how much each direction of each core's output adds to the tree's norm."""
    weights = [outputs] * len(balanced)
    for child, (parent, axis) in reversed(list(enumerate(bonds))):
        weights[child] = (
            (balanced[parent] * weights[parent]).movedim(axis, 0).flatten(1).norm(dim=1)
        )
    return weights


def _with_unit_root(cores: list[Tensor], exponents: Tensor) -> float:
    """Give the root of balanced cores its outputs' relative sizes. Returns the log scale left."""
    largest = exponents.max().nan_to_num(neginf=0.0)
    cores[-1] = scales.times_power(cores[-1], exponents - largest)
    return largest.item() * math.log(2)


def canonical_form(
    tree: Layers, rule: Truncation | None, *, random_signs: bool
) -> tuple[list[Tensor], float]:
    """Return isometries towards the root, from leaves to root, and the log scale that they lack.

    Each bond is truncated by the SVD of its two cores as they are. If their gauge hides a direction
    that matters, they are balanced first, and weighted by what lies above.
    """
    cores, bonds = _flattened(tree)
    balanced, exponents = _balanced(tree)
    log_scale = _with_unit_root(balanced, exponents[-1])
    weights = _weights(balanced, bonds, torch.ones_like(exponents[-1]))
    shares = [weight.log2() for weight in weights[:-1]]
    if bonds and scales.is_lopsided(scales.padded(exponents[:-1]), scales.padded(shares)):
        cores, logs = balanced, [0.0] * len(cores)
    else:
        cores, logs = map(list, zip(*map(scales.normalized, cores), strict=True))
        weights, log_scale = [torch.ones(())] * len(cores), 0.0
    for i, (j, axis) in enumerate(bonds):
        parent, lacking = cores[j].movedim(axis, 0), logs[i] + logs[j]
        following = (parent * weights[j]).flatten(1)
        q, rest = chains.split_off(cores[i].flatten(0, -2), following, rule, log_scale + lacking)
        if random_signs:
            signs = torch.randint(2, (len(rest),)) * 2 - 1
            q, rest = q * signs, rest * signs[:, None]
        parent, log = scales.normalized(chains.absorb(rest, parent))
        cores[i], cores[j] = q.reshape(*cores[i].shape[:-1], -1), parent.movedim(0, axis)
        logs[j] = lacking + log
    return cores, log_scale + logs[-1] if cores[-1].any() else 0.0


def relative_error(original: Layers, other: Layers) -> float:
    """Return ``‖other - original‖ / ‖original‖``; see ``chains.relative_error``."""
    both = [_balanced(original), _balanced(other)]
    logs = [_with_unit_root(cores, exponents[-1]) for cores, exponents in both]
    states: list[list[Tensor]] = []
    for i, children in enumerate(_children(_flattened(original)[1], len(original[0]))):
        larger = [
            _on_inputs([states[child][k] for child in children], cores[i])
            for k, (cores, _) in enumerate(both)
        ]
        states.append(chains.shared_triangle(*larger))
    return chains.relative_distance(states[-1], logs)
