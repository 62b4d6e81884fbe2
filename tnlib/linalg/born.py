"""The squared amplitudes of an open chain as probabilities: exact sampling, and a first fit."""

from collections.abc import Iterable, Iterator

import torch
from torch import Generator, Tensor

from tnlib.linalg.scales import Cores, advanced, gauged, in_plain_range, mirrored

_MOST_ELEMENTS = 3 * 10**7  # Of the environments that are held at once.
_MOST_COUNTS = 4 * 10**7
_ROUNDS = 20
_PSEUDO_COUNT = 0.05


# For each site from the left: its core as (left, value, right), and the Gram matrix of what lies to
# its right, summed over the values that are allowed there. Both may have an axis of samples first.
Sites = Iterable[tuple[Tensor, Tensor]]


def _plain_sites(cores: Cores, allowed: Tensor) -> Sites | None:
    """Use one scale for each bond. Returns None if that leaves the range."""
    grams, diagonals = [cores[0].new_ones(1, 1, 1)], []
    for core, mask in zip(cores[::-1], allowed[:, :, None, :, None].unbind(1)[::-1], strict=True):
        half = (core.flatten(0, 1) @ grams[-1].mT).unflatten(1, core.shape[:2]) * mask
        gram = (half.flatten(2) @ core.flatten(1).mH).mT
        diagonals.append(gram.diagonal(0, 1, 2).abs())
        grams.append(gram.div_(diagonals[-1][:, :1, None]))
    fits = in_plain_range(torch.cat(diagonals, 1).log2() / 2)
    return zip(cores, grams[-2::-1], strict=True) if fits else None


def _gauged_sites(cores: Cores, allowed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Give each sample its own exponents, as known values can favour a direction by any factor."""
    steps = list(zip(mirrored(cores), allowed[:, :, None, :, None].unbind(1)[::-1], strict=True))
    rights = [(cores[0].new_ones(1, 1, 1), cores[0].real.new_zeros(1, 1))]
    for core, mask in steps:
        rights.append(advanced(*rights[-1], core * mask))
    for core, mask in reversed(steps):
        (_, outgoing), (gram, incoming) = rights.pop(), rights[-1]
        yield gauged(core * mask, incoming, outgoing).transpose(1, 3).squeeze(0), gram


def _draw(cores: Cores, n: int, allowed: Tensor, generator: Generator | None) -> Tensor:
    """``allowed`` is ``(n or 1, site, value)``."""
    sites = _plain_sites(cores, allowed) or _gauged_sites(cores, allowed)
    state, rows, values = cores[0].new_ones(n, 1, 1), torch.arange(n, device="cpu"), []
    for (core, gram), mask in zip(sites, allowed.unbind(1), strict=True):
        options = (state @ core.flatten(-2)).view(n, *core.shape[-2:])
        weights = ((options.conj() @ gram.squeeze(0)) * options).real.sum(2)
        running = (weights.clamp(min=0) * mask).cumsum(1)
        if not running[:, -1].all():
            raise ValueError("the known values have probability zero under this model")
        draws = running.new_empty(n, 1).uniform_(generator=generator) * running[:, -1:]
        values.append((running[:, :-1] <= draws).sum(1))
        state = options[rows, values[-1]].unsqueeze(1)
        state = state / state.abs().amax(2, keepdim=True)
    return torch.stack(values, 1)


def sample_chain(cores: Cores, n: int, given: Tensor | None, generator: Generator | None) -> Tensor:
    """Return ``n`` samples, ``(n, site)``. They keep the entries of ``given`` that are not -1."""
    values = torch.arange(cores[0].shape[1], device="cpu")
    if given is None:
        return _draw(cores, n, values.new_ones(1, len(cores), len(values)).bool(), generator)
    allowed = (given.unsqueeze(2) == values) | (given.unsqueeze(2) < 0)
    parts = allowed.split(max(1, _MOST_ELEMENTS // sum(len(core) ** 2 for core in cores)))
    return torch.cat([_draw(cores, len(part), part, generator) for part in parts]) if n else given


def _fitted(x: Tensor, n_values: int, n_chains: int) -> tuple[Tensor, Tensor]:
    """Return the chains' weights and their transitions ``(chain, site, before, value)``, by EM."""
    x = x[: max(1, _MOST_COUNTS // (x.shape[1] * n_values**2))]
    pairs = torch.nn.functional.pad(x, (1, -1)) * n_values + x
    seen = torch.zeros(*x.shape, n_values**2, device="cpu")
    seen = seen.scatter_(2, pairs.unsqueeze(2), 1.0).flatten(1)
    shares = torch.rand(len(x), n_chains, generator=torch.Generator().manual_seed(0), device="cpu")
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
    same_chain, same_value = (torch.eye(size, device="cpu") for size in (n_chains, n_values))
    bond = n_chains * n_values
    blocks = torch.einsum("kspv,kl,vw->skpvlw", transitions.sqrt(), same_chain, same_value)
    cores = list(blocks.reshape(-1, bond, n_values, bond))
    cores[0] = torch.tensordot(weights.sqrt(), cores[0][::n_values], 1).unsqueeze(0)
    cores[-1] = cores[-1].sum(2, keepdim=True)
    return cores
