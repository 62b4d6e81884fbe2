"""The expansion in Numba. The functions of one number lie in the vector lanes."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import int64, prange
from torch import Tensor

from tnlib.compiler import cost
from tnlib.kernels import jit
from tnlib.kernels.basis import Basis, Family
from tnlib.kernels.bridge import Tensors
from tnlib.kernels.cache import cached_jit
from tnlib.kernels.jit import call_compiled
from tnlib.kernels.matrices import Array, Arrays, inlined
from tnlib.kernels.simd import (
    VECTOR_BYTES,
    add,
    constant,
    divide,
    lane_of,
    load,
    multiply,
    multiply_add,
    store,
    sum_of_lanes,
    two_to,
    vector_length,
)

_POLYNOMIAL, _PIECEWISE, _GAUSSIAN, _ = map(int, Family)
_LOG2_E = math.log2(math.e)


@inlined
def _evaluated(family: int, u: float, table: Array, at: int, n_rows: int, step: int) -> Any:
    """Return one vector of the functions, and of their slopes."""
    point, first = constant(table, u), load(table, at + (n_rows - 1) * step)
    if family <= _PIECEWISE:
        value, slope = first, constant(table, 0.0)
        for row in range(n_rows - 2, -1, -1):
            slope = multiply_add(slope, point, value)
            value = multiply_add(value, point, load(table, at + row * step))
        return value, slope
    distance = multiply_add(first, constant(table, -1.0), point)
    square, falling = multiply(distance, distance), multiply(distance, constant(table, -2.0))
    if family == _GAUSSIAN:
        value = two_to(multiply(square, constant(table, -_LOG2_E)))
        return value, multiply(falling, value)
    value = divide(constant(table, 1.0), add(square, constant(table, 1.0)))
    return value, multiply(multiply(falling, value), value)


@inlined
def _run(family: int, backward: bool, task: int, sizes: Any, arrays: Arrays) -> None:
    _, _, n_tasks, n_cells, n_rows, count, step = sizes
    x, table, line, features, grad_x, scratch = arrays
    start, stop = len(x) * task // n_tasks, len(x) * (task + 1) // n_tasks
    length, end, tail = vector_length(x), stop * count, scratch[task]
    scale, shift, origin = line
    for i in range(start, stop):
        u, cell = (x[i] - origin) * scale + shift, int64(0)
        if family == _PIECEWISE and u == u:
            u = min(max(u, x.dtype.type(0)), x.dtype.type(n_cells - 1))
            cell = int64(u)
            u -= x.dtype.type(cell)
        total = constant(x, 0.0)
        for first in range(0, count, length):
            value, slope = _evaluated(family, u, table, cell * n_rows * step + first, n_rows, step)
            at, n_own = i * count + first, min(length, count - first)
            if backward:  # The lanes past the last function must add nothing.
                for lane in range(length if at + length > end else 0):
                    tail[lane] = features[at + lane] if lane < n_own else 0
                grad = load(tail, 0) if at + length > end else load(features, at)
                is_own = load(table, n_cells * n_rows * step + first)
                total = multiply_add(multiply(slope, is_own), grad, total)
            elif at + length <= end:  # The next number overwrites what spills over.
                store(features, at, value)
            else:
                for lane in range(n_own):
                    features[at + lane] = lane_of(value, lane)
        if backward:
            grad_x[i] = sum_of_lanes(total) * scale


@cached_jit(_nrt=False)
def run_task(task: int, tables: Arrays, arrays: Arrays) -> None:
    """Fill one thread's share of the features, or from their gradient that of the input's."""
    family, backward = tables[0][:2]
    if backward:
        _run(family, np.bool_(True), task, tables[0], arrays)
    else:
        _run(family, np.bool_(False), task, tables[0], arrays)


@cached_jit(parallel=True)
def run_tasks(address: int, tables: Arrays, arrays: Arrays) -> None:
    """Call ``run_task``, compiled at ``address``, with a thread for each task."""
    (sizes,), (x, table, line, features, grad_x, scratch) = tables, arrays
    for task in prange(len(scratch)):
        call_compiled(address, (int64(task), (sizes,), (x, table, line, features, grad_x, scratch)))


class BasisCall(NamedTuple):
    """One call for the bridge."""

    basis: Basis
    in_torch: Callable[[Tensor], Tensor]

    def _launch(self, x: np.ndarray, features: np.ndarray, grad_x: np.ndarray) -> None:
        (family, given, *line), length = self.basis, VECTOR_BYTES // x.itemsize
        n_cells, n_rows, count = given.shape
        table = np.zeros((n_cells * n_rows + 1, jit.round_up(count, length)), x.dtype)
        table[:-1, :count], table[-1, :count] = given.reshape(-1, count), 1
        n_tasks = max(1, min(jit.n_threads(), len(x) // cost.EXPANSIONS_PER_THREAD))
        sizes = int(family), len(grad_x), n_tasks, n_cells, n_rows, count, table.shape[1]
        arrays = x, table.ravel(), np.array(line, x.dtype), features, grad_x
        jit.launch(sys.modules[__name__], (sizes,), arrays, n_tasks=n_tasks, scratch=length)

    def forward(self, tensors: Tensors, keep: bool) -> tuple[Tensors, Tensors]:
        x = tensors[0]
        features = x.new_empty(len(x), x.shape[1] * self.basis.table.shape[2])
        self._launch(flat := jit.flat(x), jit.flat(features), flat[:0])
        return [features], []

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, needs: tuple[bool, ...]
    ) -> Tensors:
        grad_x = np.empty_like(flat := jit.flat(tensors[0]))
        self._launch(flat, jit.flat(grads[0]), grad_x)
        return [torch.from_numpy(grad_x.reshape(tensors[0].shape))]

    def portable(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (self.in_torch(*tensors),)
