"""Measures what each side of a bond sends through it.

The output is a sum of terms ``vᵀ g``, with ``v`` from the bond's first side and ``g`` from its
second. Both functions return factors ``a`` and ``b`` for each bond, with ``a aᴴ`` the second
moment of ``v`` and ``b bᴴ`` that of ``g``, in double precision on the CPU. A hyperedge
has such a factor for each end.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import islice

import torch
from torch import Tensor, nn

from tnlib.graph import Node
from tnlib.linalg.chains import exact, normalized
from tnlib.pruning.bonds import Bond, End, nodes_of
from tnlib.pruning.components import scaled
from tnlib.pruning.probing import MOST_ELEMENTS, Watcher, check_finite, gradients
from tnlib.training.data import Source

Factors = list[Sequence[Tensor]]

_RIDGE = 1e-10


def from_data(
    model: nn.Module,
    bonds: Sequence[Bond],
    sample: Source,
    classifies: bool | None,
    watchers: Sequence[Watcher],
) -> Factors:
    """Measure on a sample. The watchers take what they need from the same passes.

    With an identity matrix put on a bond, the gradient of a probed output with respect to it is
    ``J = Σ v gᵀ``, which is a core contracted with its own gradient. ``J Jᴴ`` and ``Jᵀ conj(J)``
    then give the two moments, whatever the network and whatever surrounds it.
    """
    ends = [end for bond in bonds for end in (bond if len(bond) > 2 else bond[:1])]
    places = [end.node.parameter_slice() for end in ends]
    wholes = list(dict.fromkeys(whole for whole, _ in places))
    cores = [end.as_matrix(end.node.require_tensor().detach()).T for end in ends]
    moments = [torch.zeros((), device="cpu")] * len(ends)
    energies = {bond[0]: 0.0 for bond in bonds if len(bond) > 2}
    group_size = max(1, MOST_ELEMENTS // (1 + sum(whole.numel() for whole in wholes)))
    batches = gradients(model, sample, classifies, wholes, watchers)
    while group := list(islice(batches, group_size)):
        stacks = dict(zip(wholes, map(torch.stack, zip(*group, strict=True)), strict=True))
        for i, (end, core, (whole, place)) in enumerate(zip(ends, cores, places, strict=True)):
            grads = stacks[whole].flatten(1)[:, place].unflatten(1, end.node.shape)
            j = exact(core @ end.as_matrix(grads, 1).conj())
            sides = torch.stack([j.transpose(0, 1).flatten(1), j.permute(2, 0, 1).flatten(1)])
            moments[i] = moments[i] + sides @ sides.mH
            if end in energies:  # The diagonal holds the effect of each component.
                energies[end] += float(j.diagonal(0, 1, 2).abs().square().sum())
    check_finite(*moments)
    roots = dict(zip(ends, map(_sides, moments), strict=True))
    return [
        scaled([roots[it][0] for it in bond], energies[bond[0]])
        if len(bond) > 2
        else roots[bond[0]]
        for bond in bonds
    ]


def root(moments: Tensor) -> Tensor:
    """Return a factor of full rank for each matrix of second moments."""
    values, vectors = torch.linalg.eigh(moments)
    values = values.clamp(min=0) + (_RIDGE * values[..., -1:] + 1e-100)
    return vectors * values.sqrt().unsqueeze(-2)


def _sides(moments: Tensor) -> tuple[Tensor, Tensor]:
    first, second = root(moments)
    return first / first.norm(), second  # Both traces are the total; count it once.


def from_weights(bonds: Sequence[Bond]) -> Factors:
    """Measure in the Frobenius norm of each whole weight tensor, which is scaled to 1.

    This orthogonalizes towards every bond, so the spectra are Schmidt values. It is exact on
    chains and trees, and an approximation where bonds form loops.
    """
    tensors = {node: exact(node.require_tensor()) for node in nodes_of(bonds)}
    across = {end: bond[:i] + bond[i + 1 :] for bond in bonds for i, end in enumerate(bond)}
    ends_at: dict[Node, list[End]] = defaultdict(list)
    for end in across:
        ends_at[end.node].append(end)
    sent: dict[End, Tensor] = {}

    def send(end: End) -> None:
        tensor = tensors[end.node]
        for other in ends_at[end.node]:
            if other != end and (arrived := [sent[it] for it in across[other] if it in sent]):
                tensor = torch.tensordot(tensor, reduce(_joint, arrived), ([other.axis], [0]))
                tensor = tensor.movedim(-1, other.axis)
        factor = normalized(torch.linalg.qr(end.as_matrix(tensor), mode="r").R.T)[0]
        size, rank = factor.shape
        sent[end] = nn.functional.pad(factor, (0, size - rank))

    order = _breadth_first(ends_at, across)
    has_loops = len(across) - len(bonds) >= len(order)
    for _ in range(3 if has_loops else 1):
        for direction in (-1, 1):
            for node in list(order)[::direction]:
                for end in ends_at[node]:
                    if any((order[it.node] - order[node]) * direction >= 0 for it in across[end]):
                        send(end)
    factors = [[sent[end] for end in bond] for bond in bonds]
    return [
        scaled([a, b, *more]) if more else (a / (float((a.T @ b).norm()) or 1.0), b)
        for a, b, *more in factors
    ]


def _joint(a: Tensor, b: Tensor) -> Tensor:
    """Return a factor of the moment of the entrywise product of two independent vectors."""
    values, vectors = torch.linalg.eigh((a @ a.mH) * (b @ b.mH))
    return normalized(vectors * values.clamp(min=0).sqrt())[0]


def _breadth_first(ends_at: dict[Node, list[End]], across: dict[End, Bond]) -> dict[Node, int]:
    order: dict[Node, int] = {}
    for root in ends_at:
        queue = [root]
        for node in queue:
            if node not in order:
                order[node] = len(order)
                queue += [it.node for end in ends_at[node] for it in across[end]]
    return order
