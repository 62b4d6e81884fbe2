"""The Numba loops of the regrouping kernel. ``cpu.py`` prepares their arguments.

The batch lies in the vector lanes. The windows of the weights are never copied: they are the rows
of a matrix whose row step is the windows' stride.
"""

from typing import Any

from numba import int64, prange

from tnlib.kernels.jit import cached_jit, call_compiled
from tnlib.kernels.matrices import CHUNK, ZERO, Array, Matrix, called, fill, product, transpose
from tnlib.kernels.simd import (
    add,
    constant,
    flush_denormals,
    load,
    multiply_add,
    restore_mode,
    store,
    vector_length,
)

GROUP = 12  # Windows whose gradients are computed before they are added up.


@called
def _spread(
    into: Array,
    by: Array,
    at: Array,
    rank: int,
    lanes: int,
    out: Matrix,
    a: Matrix,
    b: Matrix,
    steps: Any,
) -> None:
    """Compute ``out[into[p], r] += a[by[p], r] * b[at[p], r]`` for every piece and rank.

    ``steps`` are the rows per rank of ``out`` and of ``b``: 0 for one that has no rank axis.
    """
    out_rank, b_rank = (rank if steps[0] else 1), (rank if steps[1] else 1)
    for p in range(len(into)):
        for r in range(rank):
            target = out[1] + (into[p] * out_rank + r * steps[0]) * out[2]
            first = a[1] + (by[p] * rank + r) * a[2]
            second = b[1] + (at[p] * b_rank + r * steps[1]) * b[2]
            for lane in range(0, lanes, vector_length(out[0])):
                left, right = load(a[0], first + lane), load(b[0], second + lane)
                store(out[0], target + lane, multiply_add(left, right, load(out[0], target + lane)))


@called
def _add_weight_gradient(
    n_windows: int, stride: int, count: int, grad_dots: Matrix, x: Matrix, spare: Array, out: Array
) -> None:
    """Add each window's gradient, ``grad_dots[window] @ x``, to its place in ``out``."""
    width = x[2]
    for first in range(0, n_windows, GROUP):
        n_rows = min(GROUP, n_windows - first)
        rows = (grad_dots[0], grad_dots[1] + first * grad_dots[2], grad_dots[2])
        product(n_rows, width, count, rows, int64(1), x, (spare, ZERO, width))
        for row in range(n_rows):
            start = (first + row) * stride
            for j in range(0, width, vector_length(out)):
                store(out, start + j, add(load(out, start + j), load(spare, row * width + j)))


@cached_jit(_nrt=False)
def run_task(task: int, tables: Any, arrays: Any) -> None:
    """Run one thread's samples of a forward or backward pass."""
    tasks, rows, windows, targets, bounds, sizes = tables
    u, x, weights, dots, segments, grad_u, grad_x, grad_weights, scratch = arrays
    backward, n_rows, width, rank, n_windows, stride, n_targets, pitch, step = sizes
    mine, length, span = scratch[task], vector_length(x), len(weights) // rank
    turned = (mine[bounds[0] : bounds[1]], ZERO, step)
    grad_dots, grad_turned = mine[bounds[1] : bounds[2]], (mine[bounds[2] : bounds[3]], ZERO, step)
    plain, spare = mine[bounds[3] : bounds[4]], mine[bounds[4] : bounds[5]]
    mode, one = flush_denormals(), int64(1)
    for sample in range(tasks[task, 0], tasks[task, 1], CHUNK):
        count = min(CHUNK, tasks[task, 1] - sample)
        lanes = (count + length - 1) // length * length
        own_u, own_x = (u, sample * n_rows, n_rows), (x, sample * width, width)
        own_dots, own_segments = (dots, sample, pitch), (segments, sample, pitch)
        if count < lanes:
            fill(max(n_rows, width), length, (turned[0], lanes - length, step), 0.0)
        if not backward:
            transpose(count, width, own_x, turned)
            for r in range(rank):
                out = (dots, r * pitch + sample, rank * pitch)
                product(n_windows, lanes, width, (weights, r * span, stride), one, turned, out)
            transpose(count, n_rows, own_u, turned)
            fill(n_targets * rank, lanes, own_segments, 0.0)
            _spread(
                targets, windows, rows, rank, lanes, own_segments, own_dots, turned, (one, ZERO)
            )
            continue

        transpose(count, n_rows, own_u, turned)
        fill(n_windows * rank, lanes, (grad_dots, ZERO, step), 0.0)
        _spread(
            windows,
            targets,
            rows,
            rank,
            lanes,
            (grad_dots, ZERO, step),
            own_segments,
            turned,
            (one, ZERO),
        )
        if len(grad_u):
            fill(n_rows, lanes, grad_turned, 0.0)
            _spread(
                rows,
                targets,
                windows,
                rank,
                lanes,
                grad_turned,
                own_segments,
                own_dots,
                (ZERO, one),
            )
            transpose(n_rows, count, grad_turned, (grad_u, sample * n_rows, n_rows))
        if len(grad_x):
            fill(width, lanes, turned, 0.0)
            for r in range(rank):
                of_rank = (grad_dots, r * step, rank * step)
                product(
                    width, lanes, n_windows, (weights, r * span, one), stride, of_rank, grad_turned
                )
                for at in range(0, width * step, length):
                    store(turned[0], at, add(load(turned[0], at), load(grad_turned[0], at)))
            transpose(width, count, turned, (grad_x, sample * width, width))
        if grad_weights.shape[1]:
            padded = (width + length - 1) // length * length
            for i in range(count):
                store(plain, (i + 1) * padded - length, constant(plain, 0.0))
                for j in range(width):
                    plain[i * padded + j] = x[(sample + i) * width + j]
            for r in range(rank):
                of_rank = (grad_dots, r * step, rank * step)
                out_row = grad_weights[task][r * span :]
                _add_weight_gradient(
                    n_windows, stride, count, of_rank, (plain, ZERO, padded), spare, out_row
                )
    restore_mode(mode)


@cached_jit(parallel=True)
def run_tasks(address: int, tables: Any, arrays: Any) -> None:
    """Call ``run_task``, compiled at ``address``, with a thread for each task."""
    tasks, rows, windows, targets, bounds, sizes = tables
    u, x, weights, dots, segments, grad_u, grad_x, grad_weights, scratch = arrays
    for task in prange(len(tasks)):
        arguments = (
            int64(task),
            (tasks, rows, windows, targets, bounds, sizes),
            (u, x, weights, dots, segments, grad_u, grad_x, grad_weights, scratch),
        )
        call_compiled(address, arguments)
