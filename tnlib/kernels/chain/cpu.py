"""The CPU back end of the chain kernel: splits the work among threads and provides memory."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlib.compiler import cost
from tnlib.compiler.layouts import ChainLayout
from tnlib.compiler.ops import ChainProduct
from tnlib.kernels import jit
from tnlib.kernels.chain import compiled
from tnlib.kernels.magnitudes import HIGH, LOW, Report
from tnlib.kernels.matrices import CHUNK
from tnlib.kernels.simd import VECTOR_BYTES

_WINDOW = 64  # Feature columns that are transposed at a time.
_NO_GRADIENTS = np.empty((jit.MOST_THREADS, 0, 2), dtype=np.int64)

_Tables = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, tuple[int, ...], bool | None]


class _Geometry(NamedTuple):
    """What a layout fixes, whatever the batch.

    A row of ``segments`` holds: first site, last site, mirrored, first column of the ends, first saved
    state, number of states.
    """

    segments: np.ndarray
    sites: np.ndarray
    n_ends: int
    n_saved: int
    work: tuple[int, ...]
    gaps: tuple[tuple[int, int, int], ...]


@lru_cache(maxsize=64)
def _geometry(layout: ChainLayout) -> _Geometry:
    segments, n_sites, n_ends, n_saved = [], 0, 0, 0
    for segment in layout.segments:
        last = n_sites + len(segment.sites)
        segments.append((n_sites, last, segment.mirrored, n_ends, n_saved, segment.n_states))
        n_sites, n_ends = last, n_ends + segment.rows * segment.width
        n_saved += segment.n_states
    return _Geometry(
        np.array(segments, dtype=np.int64),
        np.array([site for segment in layout.segments for site in segment.sites], dtype=np.int64),
        n_ends,
        n_saved,
        tuple(segment.multiply_adds for segment in layout.segments),
        tuple(_gaps(layout)),
    )


def _gaps(layout: ChainLayout) -> Iterator[tuple[int, int, int]]:
    """Yield the weight, start and stop of each stretch of the weights that is no site."""
    sites = [site for segment in layout.segments for site in segment.sites]
    spans = [(it.weight, it.offset, it.numel) for it in sites]
    spans += [(it.map_weight, it.map_offset, it.map_numel) for it in sites if it.map_rows]
    reached = [0] * len(layout.sizes)
    for weight, offset, numel in sorted([*spans, *[(i, n, 0) for i, n in enumerate(layout.sizes)]]):
        if offset > reached[weight]:
            yield weight, reached[weight], offset
        reached[weight] = offset + numel


def _share(work: tuple[int, ...], batch: int, length: int, threads: int) -> list[tuple[int, ...]]:
    """Return a row for each task: its segments' and its samples' bounds, and its gradient replica."""
    n_vectors = -(-batch // length)
    threads = max(1, min(threads, sum(work) * n_vectors * length // cost.MULTIPLY_ADDS_PER_THREAD))
    by_segment = cost.shares_by_segment(work, batch, n_vectors, threads)
    groups = list(pairwise(range(len(work) + 1))) if by_segment else [(0, len(work))]
    n_parts = min(threads // len(groups), n_vectors)
    parts = list(enumerate(jit.cut_batch(batch, length, n_parts)))
    return [(*segments, *samples, replica) for segments in groups for replica, samples in parts]


def _saves_states(layout: ChainLayout, batch: int) -> bool:
    """A ring has bond-squared states for each site. If those are many, it computes them again."""
    return layout.most_rows == 1 or _geometry(layout).n_saved * batch <= cost.MOST_RING_STATES


@lru_cache(maxsize=256)
def _tables(layout: ChainLayout, batch: int, length: int, threads: int, backward: bool) -> _Tables:
    """Return the kernel's integer arguments: tasks, segments, sites, scratch bounds, sizes, a flag."""
    geometry, n_columns, rows = _geometry(layout), layout.n_columns, layout.most_rows
    tasks = _share(geometry.work, batch, length, threads)
    lanes = jit.round_up(max(task[3] - task[2] for task in tasks), length)
    lanes = min(lanes, CHUNK if rows == 1 else 2 * length)
    step = lanes + (length if lanes > 4 * length else 0)  # Odd steps spread over the cache sets.
    n_in, phys, n_out, _, _, map_rows = geometry.sites.T[3:]
    bond, most_phys = layout.widest, int(np.maximum(phys, map_rows).max())
    width = int((np.maximum(n_in, n_out) * phys).max())
    width = jit.round_up(max(width, bond * bond * (rows > 1)), length)
    span = min(n_columns, max(_WINDOW, jit.round_up(most_phys, length)))
    core = max(int((n_in * phys * n_out).max()) + length, most_phys * lanes)
    n_recomputed = 0 if _saves_states(layout, batch) else int(geometry.segments[:, -1].max())
    pieces = (  # In the order in which the kernel unpacks them.
        length + (span + 1) * step,
        width * step,
        rows * bond * step,
        width * lanes if backward else 0,
        jit.round_up(core, length) if backward else 0,
        lanes,
        (n_recomputed if backward else 2 * (rows * bond + 1)) * lanes,
        (most_phys + 1) * lanes * layout.has_maps,
        width * lanes * (rows > 1),
    )
    padded = jit.round_up(batch, length)
    sizes = (int(backward), n_columns, geometry.n_ends, lanes, padded, span, step)
    bounds = np.array([0, *accumulate(pieces)], dtype=np.int64)
    is_general = layout.has_maps or rows > 1 or None
    return np.array(tasks, np.int64), geometry.segments, geometry.sites, bounds, sizes, is_general


def _tables_for(layout: ChainLayout, x: Tensor, *, backward: bool) -> _Tables:
    length = VECTOR_BYTES // x.element_size()
    return _tables(layout, x.shape[0], length, jit.n_threads(), backward)


def _launch(
    tables: _Tables, weights: Sequence[Tensor], x: np.ndarray, *arrays: np.ndarray
) -> np.ndarray:
    """Return for each task the fields of its ``Report``, and the size of its largest exponent."""
    found = np.empty((len(tables[0]), 4))
    given = (x, jit.places(weights), *arrays, found)
    jit.launch(compiled, tables, given, n_tasks=len(found), scratch=int(tables[3][-1]))
    return found


def forward(
    reports: list[Report], layout: ChainLayout, x: Tensor, weights: Sequence[Tensor], keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ends, their exponents, and the states for ``backward`` if ``keep`` is set."""
    geometry, flat, batch = _geometry(layout), jit.flat(x), x.shape[0]
    ends = np.empty((batch, geometry.n_ends), flat.dtype)
    exponents = np.empty((batch, len(layout.segments)), flat.dtype)
    n_saved = geometry.n_saved * jit.round_up(batch, VECTOR_BYTES // flat.itemsize)
    saved = jit.aligned(n_saved * (keep and _saves_states(layout, batch)), flat.dtype)
    outputs = (ends.ravel(), exponents.ravel(), saved, _NO_GRADIENTS, saved[:0])
    found = _launch(_tables_for(layout, x, backward=False), weights, flat, *outputs)
    for in_range, smallest, largest, exponent in found.tolist():
        if not (in_range and smallest > LOW and largest < HIGH and exponent < 16):
            reports.append(Report(bool(in_range), smallest, largest))
    return torch.from_numpy(ends), torch.from_numpy(exponents), torch.from_numpy(saved)


def backward(
    layout: ChainLayout,
    x: Tensor,
    weights: Sequence[Tensor],
    saved: Tensor,
    grad_ends: Tensor,
    needs_x: bool,
    needs_weights: bool,
) -> list[Tensor]:
    """Return the gradients of ``x`` and of each weight. Those that are not needed are empty."""
    flat, tables = jit.flat(x), _tables_for(layout, x, backward=True)
    grad_x = np.zeros(x.shape if needs_x else 0, flat.dtype)
    replicas = [
        [torch.empty_like(weight) for weight in weights if needs_weights]
        for _ in range(tables[0][-1, -1] + 1)
    ]
    for replica in replicas if needs_weights else ():
        for weight, start, stop in _geometry(layout).gaps:
            jit.flat(replica[weight])[start:stop] = 0
    places = np.array([jit.places(replica) for replica in replicas])
    _launch(
        tables,
        weights,
        flat,
        jit.flat(grad_ends),
        flat[:0],
        jit.flat(saved),
        places,
        grad_x.ravel(),
    )
    for replica in replicas[1:]:
        for total, part in zip(replicas[0], replica, strict=True):
            total.add_(part)
    return [torch.from_numpy(grad_x), *(replicas[0] or [x.new_empty(0) for _ in weights])]


def joined(
    reports: list[Report], op: ChainProduct, x: Tensor, weights: Sequence[Tensor], keep: bool
) -> tuple[Tensor, list[Tensor]]:
    """Return the result of a product with an epilogue, and what ``joined_backward`` needs."""
    assert op.epilogue is not None
    ends, exponents, saved = forward(reports, op.epilogue, x, weights, keep)
    rows = ends.numpy()
    outputs = np.empty((len(rows), *[it.shape[1] for it in op.layout.passthroughs]), rows.dtype)
    compiled.join(rows, exponents.numpy(), outputs.reshape(len(rows), -1))
    return torch.from_numpy(outputs), [saved, ends, exponents]


def joined_backward(
    op: ChainProduct,
    x: Tensor,
    weights: Sequence[Tensor],
    kept: Sequence[Tensor],
    grad: Tensor,
    *needs: bool,
) -> list[Tensor]:
    """Like ``backward``, from the gradient of that result."""
    assert op.epilogue is not None
    rows, exponents = kept[1].numpy(), kept[2].numpy()
    found = np.zeros(rows.shape, rows.dtype)
    compiled.join_backward(rows, exponents, jit.flat(grad).reshape(len(rows), -1), found)
    return backward(op.epilogue, x, weights, kept[0], torch.from_numpy(found), *needs)
