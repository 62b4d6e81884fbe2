"""A density as a chain without negative entries, which is a hidden Markov model."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tnlib.compiler.layouts import IndexTable
from tnlib.embeddings.functions import MOST_COMPONENTS, check_tensor, refuse_in_graph
from tnlib.errors import ShapeError
from tnlib.graph import Node, TensorNetwork, einsum, inputs
from tnlib.graph.network import Explanation
from tnlib.graph.node import Device
from tnlib.kernels.dense import indices
from tnlib.kernels.modes import can_read, peak
from tnlib.linalg import bumps
from tnlib.sizes import MOST_SITES, check_total, positive

_MEMBER = "batch_of_members"  # So each gets its own exponents, as their densities can be far apart.


class _Chains(TensorNetwork):
    """Each site's vector meets the bond that leaves it, in a hyperedge. It holds no weights."""

    def __init__(self, n_sites: int, n_members: int, bond: int) -> None:
        super().__init__("chains")
        for site in range(n_sites):
            Node((1, n_members, bond), ("batch", _MEMBER, "state"), f"data_{site}", self, data=True)

    def contract(self, first: Tensor, transitions: Sequence[Tensor]) -> Node:
        start, *vectors = [node.alias() for node in self.data_nodes.values()]
        state = einsum("mr,bmr->bmr", Node(axes_names=(_MEMBER, "state"), tensor=first), start)
        for matrix, vector in zip(transitions, vectors, strict=True):
            core = Node(axes_names=(_MEMBER, "left", "right"), tensor=matrix)
            state = einsum("bml,mlr,bmr->bmr", state, core, vector)
        return einsum("bmr->bm", state).log_abs()


_chains = lru_cache(maxsize=8)(_Chains)


class HiddenMarkov(nn.Module):
    """A density over real values and categories, as the mean of some chains without negative entries.

    A bond is a hidden state. At a real site, each state has a bump with a centre and a width, and at
    a site of categories it has their probabilities. Calling it maps ``(batch, site)`` to log-densities
    ``(batch,)``. NaN is a missing value. ``MPSDensity`` builds and trains one for a table.

    Args:
        n_categories: For each site, how many categories it has, or 0 for a real value.
        bond_dim: The number of states.
        n_members: The number of chains.
        device: Where to put the parameters.
        dtype: Their dtype.

    Example:
        >>> model = HiddenMarkov([3, 0], bond_dim=4)
        >>> round(model(torch.tensor([[k, torch.nan] for k in range(3)])).exp().sum().item(), 4)
        1.0
    """

    def __init__(
        self,
        n_categories: Sequence[int],
        bond_dim: int,
        n_members: int = 1,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not hasattr(n_categories, "__len__"):
            raise TypeError(f"n_categories needs one number for each site, got {n_categories!r}")
        n_sites = positive("the number of sites", len(n_categories), MOST_SITES)
        self.n_categories = [
            it and positive("n_categories", it, MOST_COMPONENTS) for it in n_categories
        ]
        self.bond_dim, self.n_members = (
            positive("bond_dim", bond_dim),
            positive("n_members", n_members),
        )
        check_total(n_members * bond_dim * (n_sites * (bond_dim + 2) + sum(n_categories)))
        counts, states = np.array(self.n_categories), (n_members, bond_dim)
        self.real_sites, self.category_sites = np.flatnonzero(counts == 0), np.flatnonzero(counts)
        self._order = IndexTable(np.r_[self.real_sites, self.category_sites])
        self._counts = IndexTable(counts[self.category_sites])

        def drawn(*shape: int) -> Any:
            values = torch.randn(shape, device=device, dtype=dtype) / 4
            return nn.Parameter(values) if values.numel() else None

        # Probabilities are held as logarithms, up to a constant. What no site needs is None.
        self.first, self.transitions = drawn(*states), drawn(n_sites - 1, *states, bond_dim)
        self.centres, self.log_widths = [drawn(len(self.real_sites), *states) for _ in range(2)]
        self.chances = drawn(sum(n_categories), *states)

    @staticmethod
    def suggested_loss(output: Tensor, _: object) -> Tensor:
        """The negative log-likelihood per sample, in nats."""
        return -output.mean()

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Check samples, and return their real values and their codes, each as ``(site, batch)``."""
        if check_tensor(x).shape[1:] != (len(self.n_categories),):
            raise ShapeError(
                f"expected input (batch, {len(self.n_categories)}), got {tuple(x.shape)}"
            )
        ordered = inputs.cast(x, self.first.dtype).T.index_select(0, indices(self._order, x.device))
        values, codes = ordered.split([len(self.real_sites), len(self.category_sites)])
        codes, wanted = codes.detach(), "a category is a whole number from 0, below n_categories"
        is_bad = (
            (codes < 0) | (codes >= indices(self._counts, x.device)[:, None]) | (codes.frac() > 0)
        )
        if not can_read(x):
            refuse_in_graph(is_bad, wanted)
        elif peak(is_bad) > 0:
            raise ValueError(f"{wanted}, got {-peak(-codes.where(is_bad, torch.inf)):g}")
        return values, codes

    def log_chances(self) -> list[Tensor]:
        """Return ``(category, member, state)`` for each site of categories."""
        sizes = [it for it in self.n_categories if it]
        return [it.log_softmax(0) for it in self.chances.split(sizes)] if sizes else []

    def log_emissions(self, x: Tensor) -> list[Tensor]:
        """Return each state's log-density of each site's value, as ``(batch, member, state)``."""
        values, codes = self.split(x)
        found = {}
        if len(values):
            known = zip(values.nan_to_num(), self.centres, self.log_widths, strict=True)
            for site, (own, centres, log_widths) in zip(
                self.real_sites.tolist(), known, strict=True
            ):
                z = (own[:, None, None] - centres) * (-log_widths).exp()
                found[site] = bumps.log_falloff(z) + (bumps.LOG_PEAK - log_widths)
        for site, own, table in zip(
            self.category_sites.tolist(), codes, self.log_chances(), strict=True
        ):
            found[site] = table.index_select(0, own.nan_to_num().long())
        are_missing = x.isnan().T[:, :, None, None]
        return [found[site].masked_fill(it, 0) for site, it in enumerate(are_missing)]

    def probabilities(self) -> list[Tensor]:
        """Return those of the first state, ``(member, state)``, and then each transition's."""
        later = [] if self.transitions is None else self.transitions.softmax(3).unbind()
        return [self.first.softmax(1), *later]

    def by_member(self, vectors: Sequence[Tensor], probabilities: Sequence[Tensor]) -> Tensor:
        """Return the logarithm of each chain's product with some vectors, as ``(batch, member)``."""
        chains = _chains(len(vectors), self.n_members, self.bond_dim)
        return chains(list(vectors), probabilities[0], list(probabilities[1:]))

    def scaled_emissions(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return emissions whose largest is 1, and their log-scales ``(batch, member, site)``."""
        logs = self.log_emissions(x)
        tops = [it.detach().amax(2, keepdim=True) for it in logs]
        return [(it - top).exp() for it, top in zip(logs, tops, strict=True)], torch.cat(tops, 2)

    def log_densities(self, x: Tensor) -> Tensor:
        """Return that of each chain, as ``(batch, member)``."""
        vectors, offsets = self.scaled_emissions(x)
        return self.by_member(vectors, self.probabilities()) + offsets.sum(2)

    def forward(self, x: Tensor) -> Tensor:
        """Return the exact log-density of each sample, in nats. Missing values are summed out."""
        return self.log_densities(x).logsumexp(1) - math.log(self.n_members)

    def explain(self, *, batch_size: int = 64) -> Explanation:
        """Describe the plan of the chains."""
        chains = _chains(len(self.n_categories), self.n_members, self.bond_dim)
        first, *transitions = self.probabilities()
        return chains.explain(first, transitions, batch_size=batch_size)

    def extra_repr(self) -> str:
        sites = f"real={len(self.real_sites)}, categorical={len(self.category_sites)}"
        return f"{sites}, bond_dim={self.bond_dim}, n_members={self.n_members}"
