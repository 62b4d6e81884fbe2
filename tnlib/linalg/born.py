"""Exact samples from the squared amplitudes of an open chain."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from tnlib.linalg.alphabets import Alphabet
from tnlib.linalg.scales import Cores, advanced, gauged, in_plain_range, mirrored

_MOST_ELEMENTS = 3 * 10**7  # Of the environments that are held at once.

# For each site from the left: its core as (left, value, right), and the Gram matrix of what lies to
# its right, summed over the values that are allowed there. Both may have an axis of samples first.
Sites = Iterable[tuple[Tensor, Tensor]]


class _Given(NamedTuple):
    """What each sample knows of one site: its value or NaN, and the vector of that."""

    values: Tensor
    vectors: Tensor

    def allowed(self, core: Tensor) -> Tensor:
        """Project ``(..., left, value, right)`` onto the vector, in the samples that have one."""
        if (is_free := self.values.isnan()).all():
            return core
        vectors = self.vectors[:, None, :, None]
        return torch.where(
            is_free[:, None, None, None], core, vectors * (core * vectors).sum(2, True)
        )


def _plain_sites(cores: Cores, given: Sequence[_Given]) -> Sites | None:
    """Use one scale for each bond. Returns None if that leaves the range."""
    grams, diagonals = [cores[0].new_ones(1, 1, 1)], []
    for core, own in zip(cores[::-1], given[::-1], strict=True):
        half = own.allowed((core.flatten(0, 1) @ grams[-1].mT).unflatten(1, core.shape[:2]))
        gram = (half.flatten(2) @ core.flatten(1).mH).mT
        diagonals.append(gram.diagonal(0, 1, 2).abs())
        grams.append(gram.div_(diagonals[-1][:, :1, None]))
    fits = in_plain_range(torch.cat([it.flatten() for it in diagonals]).log2() / 2)
    return zip(cores, grams[-2::-1], strict=True) if fits else None


def _gauged_sites(cores: Cores, given: Sequence[_Given]) -> Iterator[tuple[Tensor, Tensor]]:
    """Give each sample its own exponents, as known values can favour a direction by any factor."""
    steps = list(zip(mirrored(cores), given[::-1], strict=True))
    rights = [(cores[0].new_ones(1, 1, 1), cores[0].real.new_zeros(1, 1))]
    for core, own in steps:
        rights.append(advanced(*rights[-1], own.allowed(core[None])))
    for core, own in reversed(steps):
        (_, outgoing), (gram, incoming) = rights.pop(), rights[-1]
        yield gauged(own.allowed(core[None]), incoming, outgoing).transpose(1, 3).squeeze(0), gram


def _draw(
    cores: Cores, alphabets: Sequence[Alphabet], x: Tensor, generator: Generator | None
) -> Tensor:
    given = [
        _Given(it, own.vectors(it.nan_to_num())) for it, own in zip(x.T, alphabets, strict=True)
    ]
    sites = _plain_sites(cores, given) or _gauged_sites(cores, given)
    state, columns = cores[0].new_ones(len(x), 1, 1), []
    for (core, gram), alphabet, known in zip(sites, alphabets, x.T, strict=True):
        options = (state @ core.flatten(-2)).view(len(x), *core.shape[-2:])
        weighted = options.conj() @ gram.squeeze(0)
        drawn = alphabet.draw(
            options, weighted, x.new_empty(len(x), 1).uniform_(generator=generator)
        )
        columns.append(drawn.where(known.isnan(), known))
        vectors = alphabet.vectors(columns[-1]).unsqueeze(2)
        state = (options * vectors).sum(1, keepdim=True)
        if not ((weighted * vectors).sum(1, keepdim=True) * state).real.sum(2).gt(0).all():
            raise ValueError("the known values have probability zero under this model")
        state = state / state.abs().amax(2, keepdim=True)
    return torch.stack(columns, 1)


def sample_chain(
    cores: Cores, alphabets: Sequence[Alphabet], x: Tensor, generator: Generator | None
) -> Tensor:
    """Return doubles ``(n, site)`` with each NaN replaced by a sample, given the rest of its row."""
    held = len(cores) * max(it.dim for it in alphabets)
    held += 0 if x.isnan().all() else sum(len(core) ** 2 for core in cores)
    parts = x.split(max(1, _MOST_ELEMENTS // held))
    return torch.cat([_draw(cores, alphabets, part, generator) for part in parts]) if len(x) else x
