"""Canonical forms of trees, as pure functions. A tree is its cores, from leaves to root.

A core is ``(*inputs, output)``, and takes the next cores of the layer below in order. It is in
double precision on the CPU, and of any scale. ``counts`` has the number of cores in each layer.
"""

import math
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from tnlib.linalg import chains, scales
from tnlib.linalg.scales import Cores
from tnlib.linalg.splitting import Truncation


def _stacked(layer: Cores) -> Tensor:
    """Return a layer as ``(core, *inputs, output)``, filled out with zeros."""
    shape = [max(sizes) for sizes in zip(*[core.shape for core in layer], strict=True)]
    stack = layer[0].new_zeros(len(layer), *shape)
    for row, core in zip(stack.unbind(), layer, strict=True):
        row[tuple(map(slice, core.shape))] = core
    return stack


def _on_inputs(matrices: Tensor, stack: Tensor) -> Tensor:
    """Multiply the matrices of the layer below into a stack. Returns ``(core, inputs, output)``."""
    for axis, own in enumerate(matrices.unflatten(0, (len(stack), -1)).unbind(1), 1):
        moved = stack.movedim(axis, 1)
        stack = (own @ moved.flatten(2)).unflatten(2, moved.shape[2:]).movedim(1, axis)
    return stack.flatten(1, -2)


def _balanced(cores: Cores, counts: list[int]) -> tuple[Cores, Cores, float]:
    """Return stacks whose subtrees' states have norms near 1, and the exponents that those lack.

    The root keeps the relative sizes of its outputs, and lacks the log scale that comes third.
    """
    stacks, exponents, grams = Cores(), Cores(), None
    for start, stop in pairwise([0, *accumulate(counts)]):
        stack = _stacked(cores[start:stop])
        flat, incoming = stack.flatten(1, -2), stack.real.new_zeros(len(stack), 1, 1)
        for below in exponents[-1].view(len(stack), stack.ndim - 2, -1).unbind(1) if stacks else ():
            incoming = (incoming + below[:, None]).view(len(stack), -1, 1)
        bounds = (incoming + flat.abs().log2().ceil()).amax(1)
        bounded = scales.times_power(flat, incoming - bounds[:, None])
        half = bounded if grams is None else _on_inputs(grams, bounded.view(stack.shape))
        grams, outgoing = scales.unit_gram(bounded.mH @ half, bounds)
        stacks.append(scales.times_power(flat, incoming - outgoing[:, None]).view(stack.shape))
        exponents.append(outgoing)
    largest = exponents[-1].max().nan_to_num(neginf=0.0)
    stacks[-1] = scales.times_power(stacks[-1], exponents[-1][0] - largest)
    return stacks, exponents, largest.item() * math.log(2)


def _weights(balanced: Cores) -> Cores:
    """Return about how much each direction adds to the tree's norm, as ``(core, output)``."""
    weights = [balanced[-1].real.new_ones(1, balanced[-1].shape[-1])]
    for stack in balanced[:0:-1]:
        weighted = (stack.flatten(1, -2) * weights[0][:, None]).view(stack.shape)
        norms = [weighted.movedim(i, 1).flatten(2).norm(dim=2) for i in range(1, stack.ndim - 1)]
        weights.insert(0, torch.stack(norms, 1).flatten(0, 1))
    return weights


def canonical_form(
    cores: Cores, counts: list[int], rule: Truncation | None, *, random_signs: bool
) -> tuple[Cores, float]:
    """Return isometries towards the root, from leaves to root, and the log scale that they lack.

    Each bond is truncated by the SVD of its two cores as they are. If their gauge hides a direction
    that matters, they are balanced first, and weighted by what lies above.
    """
    balanced, exponents, log_scale = _balanced(cores, counts)
    shares = _weights(balanced)
    is_lopsided = any(map(scales.is_lopsided, exponents[:-1], map(torch.log2, shares)))
    if is_lopsided:
        rows = zip([row for stack in balanced for row in stack], cores, strict=True)
        cores, logs = [row[tuple(map(slice, core.shape))] for row, core in rows], [0.0] * len(cores)
        weights = [row for stack in shares for row in stack]
    else:
        (cores, logs), log_scale = map(list, zip(*map(scales.normalized, cores), strict=True)), 0.0
    parents = [(j, axis) for j in range(counts[0], len(cores)) for axis in range(cores[j].ndim - 1)]
    for i, (j, axis) in enumerate(parents):
        parent, lacking = cores[j].movedim(axis, 0), logs[i] + logs[j]
        following = parent * weights[j][: parent.shape[-1]] if is_lopsided else parent
        cores[i], rest = chains.split_off(cores[i], following.flatten(1), rule, log_scale + lacking)
        if random_signs:
            signs = torch.randint(2, (len(rest),), device="cpu") * 2 - 1
            cores[i], rest = cores[i] * signs, rest * signs[:, None]
        parent, log = scales.normalized(chains.absorb(rest, parent))
        cores[j], logs[j] = parent.movedim(0, axis), lacking + log
    return cores, log_scale + logs[-1] if cores[-1].any() else 0.0


def relative_error(original: Cores, other: Cores, counts: list[int]) -> float:
    """Return ``‖other - original‖ / ‖original‖``; see ``chains.relative_error``."""
    first, _, first_log = _balanced(original, counts)
    second, _, second_log = _balanced(other, counts)
    states = chains.shared_triangle(first[0].flatten(1, -2), second[0].flatten(1, -2))
    for stacks in zip(first[1:], second[1:], strict=True):
        states = chains.shared_triangle(*map(_on_inputs, states, stacks))
    return chains.relative_distance(states[0], states[1], second_log - first_log)
