"""The entanglement of a matrix product state. Every site counts as open, and entropies are in nats."""

import torch
from torch import Tensor

from tnlib.linalg import chains
from tnlib.linalg.scales import Cores
from tnlib.models import MPS


def _right_isometries(state: MPS, what: str) -> Cores:
    """Return the cores of the normalized state, in which all that lies to the right traces to 1."""
    if not isinstance(state, MPS):
        raise TypeError(f"{what} needs an MPS, got {type(state).__name__}")
    state.require_open_ends(what)
    cores, _ = chains.canonical_form(state.flat_cores(), 0)
    if not cores[0].any():
        raise ValueError(f"the state is zero, so it has no {what}")
    return [cores[0] / cores[0].norm(), *cores[1:]]


def _entropy(densities: Tensor) -> Tensor:
    return torch.special.entr(torch.linalg.eigvalsh(densities).clamp(min=0)).sum(-1)


def _traced(left: Tensor, core: Tensor) -> Tensor:
    """Carry ``(..., ket, bra)`` across a site that is traced out."""
    ket = torch.einsum("...ab,asc->...cbs", left, core)
    return ket.flatten(-2) @ core.conj().flatten(0, 1)


def entropy_profile(state: MPS) -> Tensor:
    """Return the entanglement entropy of the cut after each site but the last, in one sweep."""
    cores = _right_isometries(state, "entropy")
    left, found = cores[0].new_ones(1, 1), cores[0].real.new_zeros(len(cores) - 1)
    for site, core in enumerate(cores[:-1]):
        found[site] = _entropy(left := _traced(left, core))
    return found


def mutual_information(state: MPS) -> Tensor:
    """Return ``S(i) + S(j) - S(i, j)`` for each pair of sites, with zeros on the diagonal.

    ``S`` is the von Neumann entropy of the sites' reduced density matrix.
    """
    cores = _right_isometries(state, "mutual information")
    left, alone = cores[0].new_ones(1, 1), cores[0].real.new_zeros(len(cores))
    found = alone.new_zeros(len(cores), len(cores))
    # By their size: earlier sites, and the states (site, ket, bra, ket bond, bra bond) with each open.
    earlier: dict[int, tuple[list[int], Tensor]] = {}
    for site, core in enumerate(cores):
        own, size = torch.einsum("ab,asc,btd->stcd", left, core, core.conj()), core.shape[1]
        alone[site] = _entropy(own.diagonal(0, 2, 3).sum(2))
        closing = torch.einsum("auc,bvc->abuv", core, core.conj())
        for dim, (sites, states) in earlier.items():
            pairs = torch.einsum("kstab,abuv->ksutv", states, closing)
            joint = _entropy(pairs.reshape(len(sites), dim * size, -1))
            found[sites, site] = alone[sites] + alone[site] - joint
            earlier[dim] = sites, _traced(states, core)
        sites, states = earlier.get(size, ([], own[None][:0]))
        earlier[size], left = ([*sites, site], torch.cat([states, own[None]])), _traced(left, core)
    return (found + found.T).clamp(min=0)
