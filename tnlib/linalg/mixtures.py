"""A mixture of Markov chains, as the cores of a Born machine."""

import torch
from torch import Tensor

_ROUNDS = 20
_PSEUDO_COUNT = 0.05
_MOST_ELEMENTS = 4 * 10**7


def _fitted(x: Tensor, n_values: int, n_chains: int) -> tuple[Tensor, Tensor]:
    """Return the chains' weights and their transitions ``(chain, site, before, value)``, by EM."""
    x = x[: max(1, _MOST_ELEMENTS // (x.shape[1] * n_values**2))]
    pairs = torch.nn.functional.pad(x, (1, -1)) * n_values + x
    seen = torch.zeros(*x.shape, n_values**2).scatter_(2, pairs.unsqueeze(2), 1.0).flatten(1)
    shares = torch.rand(len(x), n_chains, generator=torch.Generator().manual_seed(0))
    for _ in range(_ROUNDS):
        counts = (shares.T @ seen).view(n_chains, -1, n_values, n_values) + _PSEUDO_COUNT
        transitions, weights = counts / counts.sum(3, keepdim=True), shares.sum(0) + _PSEUDO_COUNT
        shares = (seen @ transitions.log().flatten(1).T + weights.log()).softmax(1)
    return weights / weights.sum(), transitions


def mixture_cores(x: Tensor, n_values: int, n_chains: int) -> list[Tensor]:
    """Return closed cores whose squared amplitudes are about a mixture fitted to integers ``x``.

    A bond carries which chain is meant and the value before, so it has ``n_chains * n_values``.
    """
    weights, transitions = _fitted(x, n_values, n_chains)
    same_chain, same_value, bond = torch.eye(n_chains), torch.eye(n_values), n_chains * n_values
    blocks = torch.einsum("kspv,kl,vw->skpvlw", transitions.sqrt(), same_chain, same_value)
    cores = list(blocks.reshape(-1, bond, n_values, bond))
    cores[0] = torch.tensordot(weights.sqrt(), cores[0][::n_values], 1).unsqueeze(0)
    cores[-1] = cores[-1].sum(2, keepdim=True)
    return cores
