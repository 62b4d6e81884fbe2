"""Matrix routines for Numba kernels. A matrix is a flat array, a start and a row step."""

from typing import Any

import numpy as np
from numba import int64, njit

from tnlib.kernels.simd import (
    HAS_WIDE_REGISTERS,
    broadcast_like,
    constant,
    load_like,
    multiply_add,
    prefetch,
    store,
    tile_length,
    transpose_tile,
    vector_length,
    zero_pair,
)

Array = Any  # A NumPy array inside Numba, whose rules for it are not mypy's.
Arrays = tuple[Array, ...]
Matrix = tuple[Array, int, int]

CHUNK = 128  # Samples handled together: enough to reuse each weight, few enough to stay in cache.

# The caller owns all memory, so reference counting is off. Wrappers only cost compile time.
_OPTIONS = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined = njit(forceinline=True, error_model="numpy", **_OPTIONS)
called = njit(error_model="numpy", **_OPTIONS)
# Numba compiles a function again for each literal argument; a NumPy integer is no literal.
ZERO: Any = np.int64(0)


@inlined
def _tile(
    rows: int, zero: Array, a: Matrix, a_stride: int, b: Matrix, depth: int, c: Matrix
) -> None:
    """Compute up to six rows by one vector like ``zero`` of ``c = a @ b``, in registers."""
    (left, at, step), (right, right_at, right_step), (out, out_at, out_step) = a, b, c
    c0 = c1 = c2 = c3 = c4 = c5 = zero
    for _ in range(depth):
        column = load_like(zero, right, right_at)
        c0 = multiply_add(broadcast_like(zero, left, at), column, c0)
        if rows > 1:
            c1 = multiply_add(broadcast_like(zero, left, at + step), column, c1)
        if rows > 2:
            c2 = multiply_add(broadcast_like(zero, left, at + 2 * step), column, c2)
        if rows > 3:
            c3 = multiply_add(broadcast_like(zero, left, at + 3 * step), column, c3)
        if rows > 4:
            c4 = multiply_add(broadcast_like(zero, left, at + 4 * step), column, c4)
        if rows > 5:
            c5 = multiply_add(broadcast_like(zero, left, at + 5 * step), column, c5)
        at += a_stride
        right_at += right_step
    store(out, out_at, c0)
    if rows > 1:
        store(out, out_at + out_step, c1)
    if rows > 2:
        store(out, out_at + 2 * out_step, c2)
    if rows > 3:
        store(out, out_at + 3 * out_step, c3)
    if rows > 4:
        store(out, out_at + 4 * out_step, c4)
    if rows > 5:
        store(out, out_at + 5 * out_step, c5)


@inlined
def _column(
    m: int, zero: Array, a: Matrix, a_stride: int, b: Matrix, depth: int, c: Matrix
) -> None:
    row = ZERO
    while row < m:
        rows = m - row
        if rows > 6:
            rows = min(6, (rows + 1) // 2)  # 5 + 5 hides more latency than 6 + 4.
        left, out = (a[0], a[1] + row * a[2], a[2]), (c[0], c[1] + row * c[2], c[2])
        # Each branch is compiled for a constant number of rows.
        if rows == 6:
            _tile(int64(6), zero, left, a_stride, b, depth, out)
        elif rows == 5:
            _tile(int64(5), zero, left, a_stride, b, depth, out)
        elif rows == 4:
            _tile(int64(4), zero, left, a_stride, b, depth, out)
        elif rows == 3:
            _tile(int64(3), zero, left, a_stride, b, depth, out)
        elif rows == 2:
            _tile(int64(2), zero, left, a_stride, b, depth, out)
        else:
            _tile(int64(1), zero, left, a_stride, b, depth, out)
        row += rows


@called
def product(m: int, n: int, depth: int, a: Matrix, a_stride: int, b: Matrix, c: Matrix) -> None:
    """Compute ``c[m, n] = a[m, depth] @ b[depth, n]``; columns of ``a`` lie ``a_stride`` apart.

    ``n`` is rounded up to whole vectors. Columns go from last to first, so ``c`` needs no padding
    between rows: what spills over a row's end is overwritten by the next row's start.
    """
    length = vector_length(c[0])
    column = (n + length - 1) // length * length
    while column > 0:
        is_pair = HAS_WIDE_REGISTERS and column > length
        column -= 2 * length if is_pair else length
        right, out = (b[0], b[1] + column, b[2]), (c[0], c[1] + column, c[2])
        if is_pair:
            _column(m, zero_pair(c[0]), a, a_stride, right, depth, out)
        else:
            _column(m, constant(c[0], 0.0), a, a_stride, right, depth, out)


@called
def transpose(m: int, n: int, source: Matrix, target: Matrix) -> None:
    """Compute ``target[n, m] = source[m, n].T``."""
    (a, a_at, a_step), (b, b_at, b_step) = source, target
    side = tile_length(a)
    whole_m, whole_n = m - m % side, n - n % side
    for i in range(0, whole_m, side):
        for j in range(0, whole_n, side):
            corner = (a, a_at + i * a_step + j, a_step)
            transpose_tile(corner, (b, b_at + j * b_step + i, b_step))
    for i in range(0 if whole_n < n else whole_m, m):
        j = whole_n if i < whole_m else 0
        while j < n:
            b[b_at + j * b_step + i] = a[a_at + i * a_step + j]
            j += 1


@called
def fill(m: int, lanes: int, target: Matrix, value: float) -> None:
    array, at, step = target
    for row in range(m):
        for lane in range(0, lanes, vector_length(array)):
            store(array, at + row * step + lane, constant(array, value))


@inlined
def fetch(array: Array, start: int, count: int) -> None:
    """Start to load some entries into the cache."""
    for at in range(start, start + count, vector_length(array)):
        prefetch(array, at)


@inlined
def two_powers(exponent: float, like: Array) -> tuple[float, float]:
    """Return two finite factors of ``2**exponent``, which can be out of range while a result is not."""
    limit, whole = 126 if like.itemsize == 4 else 1022, int64(exponent)
    first, second = max(-limit, min(whole // 2, limit)), max(-1023, min(whole - whole // 2, limit))
    return np.int64((first + 1023) << 52).view(np.float64), np.int64((second + 1023) << 52).view(
        np.float64
    )
