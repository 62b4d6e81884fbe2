"""The CPU back end of the regrouping kernel: splits the batch among threads and provides memory."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlib.kernels import jit
from tnlib.kernels.matrices import CHUNK
from tnlib.kernels.regroup import compiled
from tnlib.kernels.simd import VECTOR_BYTES
from tnlib.planning.tables import Regrouping

Settings = tuple[Regrouping, tuple[int, ...]]


@lru_cache(maxsize=128)
def _tables(
    plan: Regrouping, batch: int, n_rows: int, rank: int, length: int, threads: int, backward: bool
) -> tuple[Any, ...]:
    """Return the integer arguments of the kernel: tasks, pieces, scratch bounds and sizes."""
    pitch, width = jit.round_up(batch, length), jit.round_up(plan.width, length)
    work = pitch * rank * (plan.n_windows * plan.width + 8 * plan.rows.array.size)
    tasks = jit.cut_batch(
        batch, length, max(1, min(threads, pitch // length, work // jit.WORK_PER_THREAD // 4))
    )
    lanes = min(CHUNK, jit.round_up(max(stop - start for start, stop in tasks), length))
    step = lanes + (length if lanes > 4 * length else 0)  # Odd steps spread over the cache sets.
    turned = max(n_rows, plan.width) * step
    for_backward = (plan.n_windows * rank * step, turned, lanes * width, compiled.GROUP * width)
    bounds = np.array(
        [0, *accumulate([turned, *[size * backward for size in for_backward]])], dtype=np.int64
    )
    n_targets = plan.copies * plan.n_segments
    sizes = (
        int(backward),
        n_rows,
        plan.width,
        rank,
        plan.n_windows,
        plan.stride,
        n_targets,
        pitch,
        step,
    )
    pieces = (plan.rows.array, plan.windows.array, plan.targets.array)
    return np.array(tasks, dtype=np.int64), *pieces, bounds, sizes


def _prepare(
    plan: Regrouping, u: Tensor, x: Tensor, weights: Tensor, backward: bool
) -> tuple[Any, ...]:
    """Return the tables, and the inputs as arrays, with zeros around each row of the weights."""
    flat, margin, rank = jit.flat(x), plan.width - plan.stride, weights.shape[0]
    length = VECTOR_BYTES // flat.itemsize
    padded = np.zeros((rank, plan.length + 2 * margin + length), flat.dtype)
    padded[:, margin : margin + plan.length] = weights.numpy(force=True)
    tables = _tables(plan, *u.shape, rank, length, jit.n_threads(), backward)
    return tables, (jit.flat(u), flat, padded.ravel())


def _launch(tables: tuple[Any, ...], *arrays: np.ndarray) -> None:
    jit.launch(compiled, tables, arrays, n_tasks=len(tables[0]), scratch=int(tables[4][-1]))


def forward(
    settings: Settings, keep: bool, u: Tensor, x: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the segments, and the windows' dot products for ``backward``."""
    plan, ranks = settings
    tables, inputs = _prepare(plan, u, x, weights, False)
    (*_, rank, n_windows, _, n_targets, pitch, _), dtype = tables[-1], inputs[0].dtype
    dots, segments = [jit.aligned(n * rank * pitch, dtype) for n in (n_windows, n_targets)]
    _launch(tables, *inputs, dots, segments, dots[:0], dots[:0], np.empty((1, 0), dtype))
    unpadded = segments.reshape(n_targets, *ranks, pitch)[..., : x.shape[0]]
    return torch.from_numpy(unpadded), torch.from_numpy(dots)


def backward(
    settings: Settings,
    tensors: Sequence[Tensor],
    saved: Sequence[Tensor],
    grad: Tensor,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of ``u``, ``x`` and the weights, or None where not needed."""
    (plan, _), (u, x, weights) = settings, tensors
    tables, inputs = _prepare(plan, u, x, weights, True)
    pitch, dtype, margin = tables[-1][-2], inputs[0].dtype, plan.width - plan.stride
    padded = np.zeros((*grad.shape[:-1], pitch), dtype)
    padded[..., : x.shape[0]] = grad.numpy(force=True)
    grad_u, grad_x = [
        np.empty(t.shape if need else 0, dtype) for t, need in zip((u, x), needs, strict=False)
    ]
    replicas = np.zeros((len(tables[0]), len(inputs[2]) * needs[2]), dtype)
    _launch(
        tables, *inputs, saved[0].numpy(), padded.ravel(), grad_u.ravel(), grad_x.ravel(), replicas
    )
    total = (replicas[0] if len(replicas) == 1 else replicas.sum(0)).reshape(weights.shape[0], -1)
    grads = (grad_u, grad_x, total[:, margin : margin + plan.length])
    return [torch.from_numpy(g) if need else None for g, need in zip(grads, needs, strict=True)]
