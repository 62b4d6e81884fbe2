"""Balanced truncation: ranks the directions of each bond, and projects the weakest away."""

from bisect import bisect_right
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor, nn

from tnlib.checkpoint.attachments import copy_of
from tnlib.graph import Node, TensorNetwork
from tnlib.linalg.chains import exact
from tnlib.linalg.splitting import thin_svd
from tnlib.pruning.bonds import Bond, find_bonds, parameter_counter, sizes_of
from tnlib.pruning.components import Components
from tnlib.pruning.importance import Factors


class Directions:
    """The directions of one bond, with their importance in descending order as ``spectrum``."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        u, spectrum, vh = thin_svd(a.T @ b)
        self.spectrum, self._sides = spectrum.numpy(), torch.stack([b @ vh.mH, a.conj() @ u])

    def discarded(self, rank: int) -> float:
        """Return the summed squares of the importances that a rank drops."""
        return (self.spectrum[rank:] ** 2).sum()

    def matrices(self, rank: int) -> list[Tensor]:
        """Return what to multiply into each end, ``(size, rank)``, to keep the first directions.

        The oblique projector is split evenly, in the basis that is nearest to the old one. Cores
        then keep their scale, so the same learning rate retrains them.
        """
        q_left, q_right = torch.linalg.qr(self._sides[..., :rank]).Q
        u, cosines, vh = thin_svd(q_right.mH @ q_left)
        scales = cosines.clamp(min=1e-12).rsqrt()
        first, second = q_left @ vh.mH * scales, q_right @ u * scales
        u, _, vh = thin_svd((first + second)[:rank].mH)
        return [first @ u @ vh, (second @ u @ vh).conj()]


class Balancing:
    """All ways to prune one model, from the smallest (level 0) to ``top``, which keeps the most."""

    def __init__(
        self, model: nn.Module, bonds: list[Bond], factors: Factors, rank: int | None
    ) -> None:
        self.model = model
        self.count, self.sizes = parameter_counter(model, bonds), sizes_of(bonds)
        self.directions = [Components(it) if len(it) > 2 else Directions(*it) for it in factors]
        self.spectra: list[np.ndarray] = [it.spectrum for it in self.directions]
        worths = [(s**2 / c)[1:rank] for s, c in zip(self.spectra, _costs(bonds), strict=True)]
        worths = [w[w > 1e-28 * s[0] ** 2] for w, s in zip(worths, self.spectra, strict=True)]
        owners = np.repeat(np.arange(len(worths)), list(map(len, worths)))
        self._best_first = owners[np.argsort(-np.concatenate(worths), kind="stable")]
        self.top = len(owners)

    def ranks(self, level: int) -> list[int]:
        """Return the ranks when ``level`` directions are kept beyond the first of each bond."""
        return (1 + np.bincount(self._best_first[:level], minlength=len(self.sizes))).tolist()

    def level_within(self, max_params: int) -> int:
        """Return the highest level at which the model has at most ``max_params`` parameters."""
        levels = range(self.top + 1)
        if n_within := bisect_right(levels, max_params, key=lambda k: self.count(self.ranks(k))):
            return n_within - 1
        raise ValueError(
            f"the model has {self.count(self.ranks(0)):,} parameters even with every bond at 1, "
            f"so it cannot be pruned to {max_params:,}"
        )

    def discarded(self, level: int) -> float:
        """Return the root of the summed squared errors of the bonds at a level."""
        pairs = zip(self.directions, self.ranks(level), strict=True)
        return float(np.sqrt(sum(directions.discarded(rank) for directions, rank in pairs)))

    def pruned(self, level: int) -> nn.Module:
        """Return a pruned copy of the model."""
        model = copy_of(self.model)
        changed: dict[TensorNetwork, dict[Node, Tensor]] = defaultdict(dict)
        for i, (bond, rank) in enumerate(zip(find_bonds(model), self.ranks(level), strict=True)):
            if rank < self.sizes[i]:
                matrices = self.directions[i].matrices(rank)
                for (node, axis), matrix in zip(bond, matrices, strict=True):
                    tensors = changed[node.network]
                    tensor = tensors[node] if node in tensors else exact(node.require_tensor())
                    tensors[node] = (tensor.movedim(axis, -1) @ matrix).movedim(-1, axis)
        for network, tensors in changed.items():
            network.replace_tensors({n: it.to(n.dtype).to(n.device) for n, it in tensors.items()})
        return model


def _costs(bonds: list[Bond]) -> list[np.ndarray]:
    """Return the parameters that each direction takes, relative to the first one of a bond.

    A bond's j-th direction takes about j times as many, since its neighbours grow with it. The
    components of a hyperedge all take the same.
    """
    sizes = np.array(sizes_of(bonds))
    last = np.array([sum(end.node.numel() for end in bond) for bond in bonds]) / sizes
    is_pair = np.array([len(bond) == 2 for bond in bonds])
    unit = (last / sizes)[is_pair].mean() if is_pair.any() else 1
    return [
        np.arange(1, size + 1) if is_pair[i] else np.full(size, last[i] / unit)
        for i, size in enumerate(sizes)
    ]
