"""Writes a complex chain as a real one of twice the bonds, which the compiled kernel can run.

A state holds each entry's two parts in turn. Its product with a core ``w`` is then that with the real
core whose rows are those of ``w`` and ``1j * w`` in turn. A mirrored core is read by columns, where the
same rows give the conjugate product.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tnlib.compiler.layouts import NO_FEATURE, ChainLayout, Segment, Site


class _Run(NamedTuple):
    """Cores of one shape that lie end to end, and become one weight of the real chain."""

    weight: int
    start: int
    stop: int
    shape: tuple[int, int, int]  # As they are stored.
    n_parts: int  # Of each feature.


@lru_cache(maxsize=64)
def _planned(layout: ChainLayout, n_parts: int) -> tuple[ChainLayout, list[_Run]]:
    """Return the real layout. Its first weights are sites that make each segment's rows complex."""
    runs, segments = list[_Run](), []
    for number, (sites, mirrored) in enumerate(layout.segments):
        new = {}
        for site in sorted(sites):
            weight, offset, column, n_in, phys, n_out = site[:6]
            own_parts = 1 if column == NO_FEATURE else n_parts
            shape = (n_out, phys, n_in) if mirrored else (n_in, phys, n_out)
            run = _Run(weight, offset, offset, shape, own_parts)
            if runs and runs[-1]._replace(start=offset) == run:
                run = runs.pop()
            runs.append(run._replace(stop=offset + site.numel))
            place = len(layout.segments) + len(runs) - 1, 4 * own_parts * (offset - run.start)
            new[site] = Site(*place, column * own_parts, 2 * n_in, phys * own_parts, 2 * n_out)
        first = Site(number, 0, NO_FEATURE, sites[0].n_in, 1, 2 * sites[0].n_in)
        segments.append(Segment((first, *[new[site] for site in sites]), mirrored))
    sizes = [it.sites[0].numel for it in segments]
    sizes += [4 * it.n_parts * (it.stop - it.start) for it in runs]
    return ChainLayout(tuple(segments), tuple(sizes), layout.n_columns * n_parts), runs


def _pieces(weights: Sequence[Tensor], runs: list[_Run]) -> list[Tensor]:
    """Return each run's stretch. One split has one gradient, where slices would have many."""
    found = {}
    for number, weight in enumerate(weights):
        cuts = sorted(
            {0, weight.numel(), *[i for it in runs if it.weight == number for i in it[1:3]]}
        )
        parts = weight.view(-1).split([b - a for a, b in pairwise(cuts)])
        found.update({(number, start): it for start, it in zip(cuts, parts, strict=False)})
    return [found[run.weight, run.start] for run in runs]


def as_real(
    layout: ChainLayout, x: Tensor, weights: Sequence[Tensor]
) -> tuple[ChainLayout, list[Tensor]]:
    """Return the real layout, and its features and weights."""
    is_real = not (x.requires_grad or x.imag.any())  # That halves the work.
    (real, runs), tensors = _planned(layout, 1 if is_real else 2), []
    x = x.real.contiguous() if is_real else torch.view_as_real(x.resolve_conj()).flatten(1)
    for segment in layout.segments:
        rows = torch.eye(2 * segment.rows, dtype=x.dtype, device=x.device)[::2]
        tensors.append((rows.T if segment.mirrored else rows).contiguous())
    for run, piece in zip(runs, _pieces(weights, runs), strict=True):
        _, phys, last = run.shape
        for width in (last, 2 * phys * last) if run.n_parts == 2 else (phys * last,):
            piece = piece.view(-1, width)
            piece = torch.stack([piece, piece * 1j], 1)
        tensors.append(torch.view_as_real(piece))
    return real, [x, *tensors]


def complex_ends(layout: ChainLayout, ends: Tensor) -> Tensor:
    """Return the ends of the complex chain, from those of the real one."""
    parts = torch.view_as_complex(ends.unflatten(1, (-1, 2)))
    each = zip(
        parts.split([it.rows * it.width for it in layout.segments], 1), layout.segments, strict=True
    )
    return torch.cat([own.conj() if segment.mirrored else own for own, segment in each], 1)
