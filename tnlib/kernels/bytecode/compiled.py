"""The Numba loop that interprets bytecode. ``assembly.py`` encodes it, and ``cpu.py`` provides memory.

Each thread runs all instructions for one vector of samples after another, so values stay in cache.
Hot scalar loops index with ``uintp``, which spares Numba's test for negative indices.
"""

import math

from numba import int64, njit, prange, uintp

from tnlib.kernels.bytecode.instructions import (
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
from tnlib.kernels.bytecode.tiles import lanes_tile, mixed_tile
from tnlib.kernels.cache import cached_jit
from tnlib.kernels.jit import call_compiled
from tnlib.kernels.magnitudes.compiled import Triple, folded, nothing, scan, scan_share
from tnlib.kernels.matrices import ZERO, Array, Arrays, called, inlined, transpose, two_powers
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

# A matrix: its array, its start, and where the offsets of its rows and columns are.
Operand = tuple[Array, int, int, int]
_THIN = 3  # Up to this many samples, long sums are faster one sample at a time.


@inlined
def _add_lanes(m: int, n: int, k: int, offsets: Array, a: Operand, b: Operand, c: Operand) -> None:
    """Add ``a @ b`` to ``c``, in each lane."""
    for i in range(0, m, LANES_ROWS):
        for j in range(0, n, LANES_COLUMNS):
            left, right = (a[0], a[1], a[2] + i, a[3]), (b[0], b[1], b[2], b[3] + j)
            out = (c[0], c[1], c[2] + i, c[3] + j)
            lanes_tile(
                min(LANES_ROWS, m - i), min(LANES_COLUMNS, n - j), k, offsets, left, right, out
            )


@inlined
def _add_mixed(m: int, n: int, k: int, offsets: Array, a: Operand, b: Operand, c: Operand) -> None:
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
def _add_scalars(
    m: int, n: int, k: int, offsets: Array, a: Operand, b: Operand, c: Operand
) -> None:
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
    shape: tuple[int, int, int],
    offsets: Array,
    a: Operand,
    b: Operand,
    c: Operand,
    count: int,
    packed: Array,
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
def _pack(width: int, k: int, offsets: Array, b: Operand, in_lanes: bool, packed: Array) -> None:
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
    shape: tuple[int, int, int],
    offsets: Array,
    a: Operand,
    b: Operand,
    c: Operand,
    count: int,
    packed: Array,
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
def _space(number: int, spaces: Arrays, places: Array) -> Array:
    if number < N_SPACES:
        return spaces[number]
    return array_at(spaces[0], places[number - N_SPACES, 0], places[number - N_SPACES, 1])


@inlined
def _fields(row: Array) -> tuple[int, int, int, int, int]:
    """Return a row's next five numbers; ``assembly.py`` describes them."""
    return row[0], row[1], row[2], row[3], row[4]


@called
def _product(
    row: Array, offsets: Array, spaces: Arrays, places: Array, count: int, packed: Array
) -> None:
    kind, n_stacked, m, n, k = _fields(row[:5])
    a_space, a_start, a_stack, a_rows, a_columns = _fields(row[5:])
    b_space, b_start, b_stack, b_rows, b_columns = _fields(row[10:])
    c_space, c_start, c_stack, c_rows, c_columns = _fields(row[15:])
    left, right = _space(a_space, spaces, places), _space(b_space, spaces, places)
    is_thin = kind == MIXED_PRODUCT and count <= _THIN <= k // 16 and _is_run(offsets, a_columns, k)
    for g in range(n_stacked):
        a = (left, a_start + offsets[a_stack + g], a_rows, a_columns)
        b = (right, b_start + offsets[b_stack + g], b_rows, b_columns)
        c = (spaces[c_space], c_start + offsets[c_stack + g], c_rows, c_columns)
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
    (code, space, _, size, at), length = _fields(row), vector_length(cells)
    if space % GRADIENT == LANES:
        width = size // length
        inside, outside = (cells, at, length), (tensor, sample * width, width)
        if code == STORE:
            transpose(width, count, inside, outside)
        else:
            _fill(cells, at, size if count < length else ZERO, 0.0)
            transpose(count, width, outside, inside)
    else:
        own, other = cells[at : at + size], tensor[row[5] :]
        source, target = (own, other) if code == STORE else (other, own)
        for i in range(0, size - length + 1, length):
            store(target, i, load(source, i))
        for i in range(size - size % length, size):
            target[i] = source[i]


@inlined
def _nonlinear(row: Array, cells: Array) -> None:
    (code, space, _, size, at), first, second = _fields(row), row[5], row[6]
    if code == SPLIT:
        largest, in_lanes = constant(cells, 0.0), space == LANES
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
def _execute(
    rows: Array, tables: Arrays, spaces: Arrays, sample: int, count: int, packed: Array
) -> Triple:
    """Run instructions on ``count`` samples from ``sample`` on; with none, on fixed cells alone.

    Returns the magnitudes that they measured.
    """
    offsets, numbers, places = tables
    measured = nothing(packed)
    for number in range(len(rows)):
        row = rows[number]
        code, space, argument, size, at = _fields(row)
        if code >= LANES_PRODUCT:
            _product(row, offsets, spaces, places, count, packed)
        elif code == FILL:
            _fill(spaces[space], at, size, numbers[argument])
        elif LOAD <= code <= STORE:
            tensor = _space(N_SPACES + argument, spaces, places)
            _copy(row, spaces[space], tensor, sample, count)
        elif code == MEASURE:
            measured = scan(spaces[space], at, size, measured)
        else:
            _nonlinear(row, spaces[space])
    return folded(measured, count or vector_length(packed))


@cached_jit(_nrt=False)
def run_task(task: int, tables: Arrays, arrays: Arrays) -> None:
    """Run a pass for one thread's samples. Each thread computes the fixed cells for itself."""
    tasks, rows, offsets, numbers, sizes = tables
    values, fixed_gradients, places, found, scratch = arrays
    first_row, last_row, n_fixed, n_lanes, is_saved, n_factors = sizes
    start, stop, fixed_at = tasks[task, 0], tasks[task, 1], tasks[task, 2]
    mine, length = scratch[task], vector_length(values)
    fixed, n_vectors = values[fixed_at : fixed_at + n_fixed], (stop - start + length - 1) // length
    # Each task measures a share of the inputs, while denormal ones can still be seen.
    _, smallest, largest = scan_share(places[:n_factors], values, task, len(tasks))
    mode, least = flush_denormals(), math.inf
    for turn in range(-1, n_vectors + 1):
        sample, count, part = start + turn * length, ZERO, rows[first_row:last_row]
        if 0 <= turn < n_vectors:
            count = min(length, stop - sample)
        else:
            part = rows[:first_row] if turn < 0 else rows[last_row:]
        at = sample // length * n_lanes
        lanes = values[at : at + n_lanes] if is_saved and count else mine[:n_lanes]
        spaces = (fixed, lanes, fixed_gradients[task], mine[:n_lanes])
        own = _execute(part, (offsets, numbers, places), spaces, sample, count, mine[n_lanes:])
        least, smallest, largest = min(least, own[0]), min(smallest, own[1]), max(largest, own[2])
    found[task, 0], found[task, 1], found[task, 2] = least, smallest, largest
    restore_mode(mode)


@cached_jit(parallel=True)
def run_tasks(address: int, tables: Arrays, arrays: Arrays) -> None:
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
