"""Writes a complex chain as a real one of twice the bonds, which the compiled kernel can run.

A state holds each entry's two parts in turn. Its product with a core ``w`` is then that with the real
core whose rows are those of ``w`` and ``1j * w`` in turn. A mirrored core is read by columns, where the
same rows give the conjugate product.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tnlib.compiler.layouts import NO_FEATURE, ChainLayout, Segment, Site
from tnlib.kernels import bridge
from tnlib.kernels.bridge import Tensors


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


def _pieces(weights: Sequence[Tensor], spans: Sequence[tuple[int, int, int]]) -> list[Tensor]:
    """Return each ``(weight, start, stop)``. One split has one gradient, where slices have many."""
    found = {}
    for number, weight in enumerate(weights):
        cuts = sorted(
            {0, weight.numel(), *[i for own, *ends in spans if own == number for i in ends]}
        )
        parts = weight.view(-1).split([b - a for a, b in pairwise(cuts)])
        found.update({(number, start): it for start, it in zip(cuts, parts, strict=False)})
    return [found[span[:2]] for span in spans]


class _Turned:
    """For the bridge: ``(row, entry)`` to ``(row, 2, entry)``, with each row and that times ``1j``."""

    def forward(self, tensors: Tensors, keep: bool) -> tuple[Tensors, Tensors]:
        rows = tensors[0].detach()
        both = rows.new_empty(len(rows), 2, rows.shape[1])
        both[:, 0] = rows
        torch.mul(rows, 1j, out=both[:, 1])
        return [both], []

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, needs: tuple[bool, ...]
    ) -> Tensors:
        return [torch.add(*grads[0].unbind(1), alpha=-1j)]

    def portable(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (torch.stack([tensors[0], tensors[0] * 1j], 1),)


def as_real(
    layout: ChainLayout, x: Tensor, weights: Sequence[Tensor]
) -> tuple[ChainLayout, list[Tensor], list[Tensor]]:
    """Return the real layout, its features and weights, and the complex passthroughs."""
    is_real = not (x.requires_grad or x.imag.any())  # That halves the work.
    (real, runs), tensors = _planned(layout, 1 if is_real else 2), []
    x = x.real.contiguous() if is_real else torch.view_as_real(x.resolve_conj()).flatten(1)
    for segment in layout.segments:
        rows = torch.eye(2 * segment.rows, dtype=x.dtype, device=x.device)[::2]
        tensors.append((rows.T if segment.mirrored else rows).contiguous())
    spans = [
        (weight, start, start + math.prod(shape)) for weight, start, shape in layout.passthroughs
    ]
    pieces = _pieces(weights, [*spans, *[run[:3] for run in runs]])
    passed = [piece.view(it.shape) for piece, it in zip(pieces, layout.passthroughs, strict=False)]
    for run, piece in zip(runs, pieces[len(spans) :], strict=True):
        _, phys, last = run.shape
        for width in (last, 2 * phys * last) if run.n_parts == 2 else (phys * last,):
            (piece,) = bridge.run(_Turned(), [piece.view(-1, width)])
        tensors.append(torch.view_as_real(piece))
    return real, [x, *tensors], passed


def complex_ends(layout: ChainLayout, ends: Tensor) -> Tensor:
    """Return the ends of the complex chain, from those of the real one."""
    parts = torch.view_as_complex(ends.unflatten(1, (-1, 2)))
    each = zip(
        parts.split([it.rows * it.width for it in layout.segments], 1), layout.segments, strict=True
    )
    return torch.cat([own.conj() if segment.mirrored else own for own, segment in each], 1)
