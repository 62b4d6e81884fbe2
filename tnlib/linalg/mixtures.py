"""A start for a Born machine: the square root of a mixture of Markov chains, fitted by EM.

A bond carries which chain is meant, and which of a few groups the value before fell into. Where the
chains give unlike samples, the squared amplitudes are the mixture's probabilities.
"""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tnlib.devices import cpu_by_default
from tnlib.linalg.alphabets import Alphabet, Symbols

_MOST_COUNTS = 4 * 10**7
_ROUNDS = 40
_PRIOR, _PRIOR_IF_UNSEEN = 0.2, 1e-4  # The counts that each value starts with.
_AS_LABEL = 0.5  # A site is a label if the chain tells at least this share of its entropy.


class _Site(NamedTuple):
    """Each row's bin as a one-hot vector, which is zero if it is missing, and each bin's group."""

    bins: Tensor
    groups: Tensor


def _site(values: Tensor, alphabet: Alphabet, n_groups: int) -> _Site:
    """Give each bin its own group if there are enough, and else groups of about equal shares."""
    bins = (alphabet.bins(values)[:, None] == torch.arange(len(alphabet.amplitudes()))).float()
    counts = bins.sum(0)
    if (counts > 0).sum() <= n_groups:
        groups = ((counts > 0).cumsum(0) - 1).clamp(min=0)
    else:
        groups = ((counts.cumsum(0) - counts / 2) / counts.sum() * n_groups).long()
    return _Site(bins, functional.one_hot(groups.clamp(max=n_groups - 1), n_groups).float())


def _fitted(seen: Tensor, prior: Tensor, rows: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's shares of the chains, and the chains' probabilities of each event.

    ``seen`` is ``(sample, event)``. Events with one number in ``rows`` exclude each other.
    """
    shares = torch.rand(allowed.shape, generator=torch.Generator().manual_seed(0)) * allowed
    for _ in range(_ROUNDS):
        counts = shares.T @ seen + prior
        totals = counts.new_zeros(len(counts), int(rows[-1]) + 1).index_add_(1, rows, counts)
        logs = (counts / totals[:, rows]).log()
        shares = (seen @ logs.T + (shares.sum(0) + _PRIOR).log() + allowed.log()).softmax(1)
    return shares, logs.exp()


def _entropy(counts: Tensor) -> Tensor:
    return torch.special.entr(counts / counts.sum()).sum()


def _by_label(
    sites: Sequence[_Site], alphabets: Sequence[Alphabet], shares: Tensor
) -> tuple[Tensor, Tensor] | None:
    """If a site acts as a label, return which chains each sample may take, and each chain's label.

    Likelihood alone cares little for one site among hundreds, but a sample given that site does.
    """
    best, label = 0.0, None
    for site, alphabet in zip(sites, alphabets, strict=True):
        bins = site.bins[:, site.bins.any(0)]
        if isinstance(alphabet, Symbols) and 2 < bins.shape[1] <= shares.shape[1]:
            joint = shares.T @ bins
            own = _entropy(joint.sum(0))
            told = float(own + _entropy(joint.sum(1)) - _entropy(joint))
            if told > max(best, _AS_LABEL * float(own)):
                best, label = told, bins
    if label is None:
        return None
    owners = label.sum(0).argsort(descending=True)[torch.arange(shares.shape[1]) % label.shape[1]]
    return label[:, owners] + (1 - label.sum(1, keepdim=True)), owners


def mixture_cores(
    x: Tensor, alphabets: Sequence[Alphabet], n_chains: int, n_groups: int
) -> tuple[list[Tensor], Tensor | None]:
    """Return closed cores with bonds of ``n_chains * n_groups``, for samples that may hold NaN.

    If a site acts as a label, and has over twice the usual number of values, it also returns the
    label that each direction of a bond serves.
    """
    with cpu_by_default():
        amplitudes = [it.amplitudes().float() for it in alphabets]
        x = x[: max(1, _MOST_COUNTS // (n_groups * sum(map(len, amplitudes))))]
        sites = [_site(*pair, n_groups) for pair in zip(x.T, alphabets, strict=True)]
        before = [torch.eye(1, n_groups).expand(len(x), -1), *[it.bins @ it.groups for it in sites]]
        events = [
            (a[:, :, None] * b.bins[:, None]).flatten(1)
            for a, b in zip(before, sites, strict=False)
        ]
        priors = [
            torch.where(it.bins.any(0), _PRIOR, _PRIOR_IF_UNSEEN).repeat(n_groups) for it in sites
        ]
        sizes = torch.tensor(list(map(len, amplitudes))).repeat_interleave(n_groups)
        problem = torch.cat(events, 1), torch.cat(priors), torch.repeat_interleave(sizes)
        shares, chances = _fitted(*problem, torch.ones(len(x), n_chains))
        owners = None
        if (labelled := _by_label(sites, alphabets, shares)) is not None:
            shares, chances = _fitted(*problem, labelled[0])
            usual = median(int(it.bins.any(0).sum()) for it in sites)
            if labelled[1].max() >= 2 * usual:  # Or it may be just one pixel among others.
                owners = labelled[1].repeat_interleave(n_groups)
        cores, bond = [], n_chains * n_groups
        for roots, site, states in zip(
            chances.sqrt().split(list(map(len, priors)), 1), sites, amplitudes, strict=True
        ):
            roots = roots.unflatten(1, (n_groups, -1))
            block = torch.einsum(
                "kga,ah,ap,kl->kgplh", roots, site.groups, states, torch.eye(n_chains)
            )
            cores.append(block.reshape(bond, -1, bond))
        weights = (shares.sum(0) + _PRIOR) / len(x)
        cores[0] = torch.tensordot(weights.sqrt(), cores[0][::n_groups], 1).unsqueeze(0)
        cores[-1] = cores[-1].sum(2, keepdim=True)
        return cores, owners
