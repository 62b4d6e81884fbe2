"""The Numba loop that plays a tape. ``assembly.py`` encodes it, and ``cpu.py`` provides memory.

Each thread plays the whole tape for one vector of samples after another, so values stay in cache.
Hot scalar loops index with ``uintp``, which spares Numba's test for negative indices.
"""

import math
from typing import Any

from numba import int64, njit, prange, uintp

from tnlib.kernels.cache import cached_jit
from tnlib.kernels.jit import call_compiled
from tnlib.kernels.magnitudes.compiled import folded, nothing, scan
from tnlib.kernels.matrices import ZERO, Array, called, inlined, transpose, two_powers
from tnlib.kernels.simd import (
    array_at,
    binary_exponent,
    constant,
    flush_denormals,
    load,
    max_abs,
    multiply_add,
    restore_mode,
    store,
    sum_of_lanes,
    vector_length,
)
from tnlib.kernels.tape.instructions import (
    DEPTH,
    FILL,
    GRADIENT,
    LANES,
    LANES_COLUMNS,
    LANES_PRODUCT,
    LANES_ROWS,
    LOAD,
    MEASURE,
    MIXED_PRODUCT,
    MIXED_ROWS,
    N_SPACES,
    POWERS,
    SCALAR_PRODUCT,
    SPLIT,
    STORE,
)
from tnlib.kernels.tape.tiles import lanes_tile, mixed_tile

Table = Any  # A matrix: its array, its start, and where the offsets of its rows and columns are.
_THIN = 3  # Up to this many samples, long sums are faster one sample at a time.


@inlined
def _add_lanes(m: int, n: int, k: int, offsets: Array, a: Table, b: Table, c: Table) -> None:
    """Add ``a @ b`` to ``c``, in each lane."""
    for i in range(0, m, LANES_ROWS):
        for j in range(0, n, LANES_COLUMNS):
            left, right = (a[0], a[1], a[2] + i, a[3]), (b[0], b[1], b[2], b[3] + j)
            out = (c[0], c[1], c[2] + i, c[3] + j)
            lanes_tile(
                min(LANES_ROWS, m - i), min(LANES_COLUMNS, n - j), k, offsets, left, right, out
            )


@inlined
def _add_mixed(m: int, n: int, k: int, offsets: Array, a: Table, b: Table, c: Table) -> None:
    """Add ``a @ b`` to ``c``, where ``a`` holds numbers and the others vectors."""
    for j in range(n):
        i = ZERO
        while i < m:
            rows = m - i
            if rows > MIXED_ROWS:
                rows = min(MIXED_ROWS, (rows + 1) // 2)
            left, right = (a[0], a[1], a[2] + i, a[3]), (b[0], b[1], b[2], b[3] + j)
            mixed_tile(rows, 1, k, offsets, left, right, (c[0], c[1], c[2] + i, c[3] + j))
            i += rows


@inlined
def _add_scalars(m: int, n: int, k: int, offsets: Array, a: Table, b: Table, c: Table) -> None:
    """Add ``a @ b`` to ``c``, where all hold numbers."""
    for i in range(m):
        for inner in range(k):
            factor = a[0][a[1] + offsets[a[2] + i] + offsets[a[3] + inner]]
            source, target = b[1] + offsets[b[2] + inner], c[1] + offsets[c[2] + i]
            for j in range(n):
                value = factor * b[0][uintp(source + offsets[uintp(b[3] + j)])]
                c[0][uintp(target + offsets[uintp(c[3] + j)])] += value


@inlined
def _is_run(offsets: Array, at: int, count: int) -> bool:
    """Return whether ``count`` offsets are consecutive."""
    is_run = True
    for j in range(count):
        is_run &= offsets[at + j] == offsets[at] + j
    return is_run


@called
def _add_thin(
    shape: Any, offsets: Array, a: Table, b: Table, c: Table, count: int, packed: Array
) -> None:
    """Like ``_add_mixed`` for the first few lanes, with vectors along the consecutive rows of ``a``."""
    (m, n, k), length = shape, vector_length(packed)
    whole = k - k % length
    for j in range(n):
        for lane in range(count):
            for inner in range(k):
                packed[inner] = b[0][b[1] + offsets[b[2] + inner] + offsets[b[3] + j] + lane]
            for i in range(m):
                at, sums = a[1] + offsets[a[2] + i] + offsets[a[3]], constant(packed, 0.0)
                for inner in range(0, whole, length):
                    sums = multiply_add(load(a[0], at + inner), load(packed, inner), sums)
                total = sum_of_lanes(sums)
                for inner in range(whole, k):
                    total += a[0][at + inner] * packed[inner]
                c[0][c[1] + offsets[c[2] + i] + offsets[c[3] + j] + lane] += total


@inlined
def _pack(width: int, k: int, offsets: Array, b: Table, in_lanes: bool, packed: Array) -> None:
    """Copy ``width`` columns of ``b`` into one vector for each row, or for each lane of each row."""
    source, length = b[0], vector_length(packed)
    is_run, spare = width == length and _is_run(offsets, b[3], width), DEPTH * length
    for row in range(k):
        at = b[1] + offsets[b[2] + row]
        if in_lanes:
            for j in range(width):
                store(packed, spare + j * length, load(source, at + offsets[b[3] + j]))
            transpose(length, length, (packed, spare, length), (packed, row * length, k * length))
        elif is_run:
            store(packed, row * length, load(source, at + offsets[b[3]]))
        else:
            for j in range(width):
                packed[uintp(row * length + j)] = source[uintp(at + offsets[uintp(b[3] + j)])]


@called
def _add_packed(
    shape: Any, offsets: Array, a: Table, b: Table, c: Table, count: int, packed: Array
) -> None:
    """Add ``a @ b`` to the fixed ``c``, summed over ``count`` lanes if that is not 0."""
    (m, n, k), length = shape, vector_length(packed)
    spare, target = DEPTH * length, c[0]
    for j in range(0, n, length):
        width = min(length, n - j)
        _pack(width, k, offsets, (b[0], b[1], b[2], b[3] + j), count > 0, packed)
        is_run = width == length and _is_run(offsets, c[3] + j, width)
        step = m if is_run else 2 * MIXED_ROWS
        for i in range(0, m, step):
            rows, out = min(step, m - i), (target, c[1], c[2], c[3] + j)
            if not is_run:
                out = (packed, spare, ZERO, ZERO)
                for row in range(rows):
                    store(packed, spare + row * length, constant(packed, 0.0))
            left, right = (a[0], a[1], a[2] + i, a[3]), (packed, ZERO, ZERO, ZERO)
            _add_mixed(rows, int64(1), k * max(count, 1), offsets, left, right, out)
            for row in range(0 if is_run else rows):
                at = c[1] + offsets[c[2] + i + row]
                for column in range(width):
                    value = packed[uintp(spare + row * length + column)]
                    target[uintp(at + offsets[uintp(c[3] + j + column)])] += value


@njit(inline="always")  # Without reference counting, a real call cannot return an array.
def _space(number: int, spaces: Any, places: Array) -> Array:
    if number < N_SPACES:
        return spaces[number]
    return array_at(spaces[0], places[number - N_SPACES, 0], places[number - N_SPACES, 1])


@called
def _product(
    row: Array, offsets: Array, spaces: Any, places: Array, count: int, packed: Array
) -> None:
    kind, m, n, k = row[0], row[2], row[3], row[4]
    left = _space(row[5], spaces, places)
    right = _space(row[10], spaces, places)
    out = spaces[row[15]]
    is_thin = kind == MIXED_PRODUCT and count <= _THIN <= k // 16 and _is_run(offsets, row[9], k)
    for g in range(row[1]):
        a = (left, row[6] + offsets[row[7] + g], row[8], row[9])
        b = (right, row[11] + offsets[row[12] + g], row[13], row[14])
        c = (out, row[16] + offsets[row[17] + g], row[18], row[19])
        if kind == LANES_PRODUCT:
            _add_lanes(m, n, k, offsets, a, b, c)
        elif kind == MIXED_PRODUCT and is_thin:
            _add_thin((m, n, k), offsets, a, b, c, count, packed)
        elif kind == MIXED_PRODUCT:
            _add_mixed(m, n, k, offsets, a, b, c)
        elif kind == SCALAR_PRODUCT:
            _add_scalars(m, n, k, offsets, a, b, c)
        else:
            _add_packed((m, n, k), offsets, a, b, c, count, packed)


@inlined
def _fill(cells: Array, at: int, size: int, number: float) -> None:
    for i in range(at, at + size, vector_length(cells)):
        store(cells, i, constant(cells, number))


@inlined
def _copy(row: Array, cells: Array, tensor: Array, sample: int, count: int) -> None:
    """Load or store part of a fixed tensor, or ``count`` samples of a batch."""
    size, at, length = row[3], row[4], vector_length(cells)
    if row[1] % GRADIENT == LANES:
        width = size // length
        inside, outside = (cells, at, length), (tensor, sample * width, width)
        if row[0] == STORE:
            transpose(width, count, inside, outside)
        else:
            _fill(cells, at, size if count < length else ZERO, 0.0)
            transpose(count, width, outside, inside)
    else:
        own, other = cells[at : at + size], tensor[row[5] :]
        source, target = (own, other) if row[0] == STORE else (other, own)
        for i in range(0, size - length + 1, length):
            store(target, i, load(source, i))
        for i in range(size - size % length, size):
            target[i] = source[i]


@inlined
def _nonlinear(row: Array, cells: Array) -> None:
    code, size, at, first, second = row[0], row[3], row[4], row[5], row[6]
    if code == SPLIT:
        largest, in_lanes = constant(cells, 0.0), row[1] == LANES
        for i in range(at, at + size, vector_length(cells) if in_lanes else 1):
            largest = max_abs(largest, load(cells, i) if in_lanes else constant(cells, cells[i]))
        exponent, scale = binary_exponent(largest)
        store(cells, first, exponent)
        store(cells, second, scale)
        return
    for i in range(size):
        x = cells[at + i]
        if code == POWERS:
            cells[first + i], cells[second + i] = two_powers(x, cells)
        else:
            cells[first + i], cells[second + i] = math.log(abs(x)), 1 / x


@called
def _play(rows: Array, tables: Any, spaces: Any, sample: int, count: int, packed: Array) -> Any:
    """Run instructions on ``count`` samples from ``sample`` on; with none, on fixed cells alone.

    Returns the magnitudes that they measured.
    """
    offsets, numbers, places = tables
    measured = nothing(packed)
    for number in range(len(rows)):
        row = rows[number]
        code = row[0]
        if code >= LANES_PRODUCT:
            _product(row, offsets, spaces, places, count, packed)
        elif code == FILL:
            _fill(spaces[row[1]], row[4], row[3], numbers[row[2]])
        elif LOAD <= code <= STORE:
            tensor = _space(N_SPACES + row[2], spaces, places)
            _copy(row, spaces[row[1]], tensor, sample, count)
        elif code == MEASURE:
            measured = scan(spaces[row[1]], row[4], row[3], measured)
        else:
            _nonlinear(row, spaces[row[1]])
    return folded(measured, count or vector_length(packed))


@cached_jit(_nrt=False)
def run_task(task: int, tables: Any, arrays: Any) -> None:
    """Play a pass for one thread's samples. Each thread computes the fixed cells for itself."""
    tasks, rows, offsets, numbers, sizes = tables
    values, fixed_gradients, places, found, scratch = arrays
    first_row, last_row, n_fixed, n_lanes, is_saved = sizes
    start, stop, fixed_at = tasks[task, 0], tasks[task, 1], tasks[task, 2]
    mine, length = scratch[task], vector_length(values)
    fixed, n_vectors = values[fixed_at : fixed_at + n_fixed], (stop - start + length - 1) // length
    mode, least, smallest, largest = flush_denormals(), math.inf, math.inf, 0.0
    for turn in range(-1, n_vectors + 1):
        sample, count, part = start + turn * length, ZERO, rows[first_row:last_row]
        if 0 <= turn < n_vectors:
            count = min(length, stop - sample)
        else:
            part = rows[:first_row] if turn < 0 else rows[last_row:]
        at = sample // length * n_lanes
        lanes = values[at : at + n_lanes] if is_saved and count else mine[:n_lanes]
        spaces = (fixed, lanes, fixed_gradients[task], mine[:n_lanes])
        own = _play(part, (offsets, numbers, places), spaces, sample, count, mine[n_lanes:])
        least, smallest, largest = min(least, own[0]), min(smallest, own[1]), max(largest, own[2])
    found[task, 0], found[task, 1], found[task, 2] = least, smallest, largest
    restore_mode(mode)


@cached_jit(parallel=True)
def run_tasks(address: int, tables: Any, arrays: Any) -> None:
    """Call ``run_task``, compiled at ``address``, with a thread for each task."""
    tasks, rows, offsets, numbers, sizes = tables
    values, fixed_gradients, places, found, scratch = arrays
    for task in prange(len(tasks)):
        arguments = (
            int64(task),
            (tasks, rows, offsets, numbers, sizes),
            (values, fixed_gradients, places, found, scratch),
        )
        call_compiled(address, arguments)
