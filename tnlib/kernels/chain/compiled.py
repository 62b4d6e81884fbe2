"""The Numba loops of the chain kernel. ``cpu.py`` prepares their arguments.

The batch lies in the vector lanes: a state is a ``(bond, lanes)`` matrix, so any bond size
vectorizes. A state that drifts away from 1 is scaled by a power of two, which is exact, and the
exponents are summed per sample. A site with extreme values is checked for loss of range.
"""

import numpy as np
from numba import int64, njit, prange

from tnlib.kernels.cache import cached_jit
from tnlib.kernels.chain import rings
from tnlib.kernels.jit import call_compiled
from tnlib.kernels.magnitudes.compiled import Triple, folded, nothing, scan, stays_in_range
from tnlib.kernels.matrices import (
    ZERO,
    Array,
    Arrays,
    Matrix,
    called,
    fetch,
    fill,
    inlined,
    product,
    transpose,
    two_powers,
)
from tnlib.kernels.simd import (
    add,
    any_below,
    array_at,
    binary_exponent,
    constant,
    flush_denormals,
    load,
    max_abs,
    min_abs,
    min_nonzero,
    multiply,
    multiply_add,
    restore_mode,
    store,
    sum_of_lanes,
    tile_length,
    vector_length,
)

# The weights, a segment's sites, whether it is mirrored, the features, and the samples and lanes.
_Chunk = tuple[Array, Array, int, Matrix, int, int]
# A thread's scratch, as ``run_task`` lays it out.
_Work = tuple[Matrix, int, Matrix, Array, Array, Matrix, Array, Array, Array, Array]
# Whether there are maps or rings. Numba leaves out the code behind a None, and so compiles sooner.
_Flag = bool | None
# Between these bounds, no product of a normalized state and a feature can leave the range.
_LOW, _HIGH = 2.0**-42, 2.0**20
_DRIFT = 16.0  # A state is scaled once a lane is this far from 1.


@called
def _outer(m: int, n: int, lanes: int, a: Matrix, b: Matrix, c: Matrix) -> None:
    """Compute ``c[i * n + j] = a[i] * b[j]`` in every lane."""
    for lane in range(0, lanes, vector_length(c[0])):
        for i in range(m):
            factor = load(a[0], a[1] + i * a[2] + lane)
            for j in range(n):
                value = multiply(factor, load(b[0], b[1] + j * b[2] + lane))
                store(c[0], c[1] + (i * n + j) * c[2] + lane, value)


@called
def _fold(m: int, n: int, lanes: int, a: Matrix, a_stride: int, b: Matrix, c: Matrix) -> None:
    """Compute ``c[i] = sum_j a[i, j] * b[j]`` in every lane; ``j`` steps ``a`` by ``a_stride``."""
    for lane in range(0, lanes, vector_length(c[0])):
        for i in range(m):
            total = constant(c[0], 0.0)
            for j in range(n):
                factor = load(a[0], a[1] + i * a[2] + j * a_stride + lane)
                total = multiply_add(factor, load(b[0], b[1] + j * b[2] + lane), total)
            store(c[0], c[1] + i * c[2] + lane, total)


@inlined
def _survey(
    m: int, lanes: int, states: Array, at: int, phys: int, features: Matrix
) -> tuple[bool, bool]:
    """Return whether a new state and its features, but for their zeros, are moderate, and whether
    each lane's largest entry is still near 1. It leaves those entries in row ``m``.
    """
    least = most = lowest_top = constant(states, 1.0)
    for lane in range(0, lanes, vector_length(states)):
        smallest, largest = constant(states, 1.0), constant(states, 0.0)
        for row in range(m):
            value = load(states, at + row * lanes + lane)
            smallest, largest = min_abs(smallest, value), max_abs(largest, value)
        store(states, at + m * lanes + lane, largest)
        lowest_top = min_abs(lowest_top, largest)
        for i in range(phys):
            value = load(features[0], features[1] + i * features[2] + lane)
            smallest, largest = min_nonzero(smallest, value), max_abs(largest, value)
        least, most = min_abs(least, smallest), max_abs(most, largest)
    if any_below(least, constant(states, _LOW)) | any_below(constant(states, _HIGH), most):
        return False, False
    drifts = any_below(lowest_top, constant(states, 1 / _DRIFT))
    return True, not (drifts | any_below(constant(states, _DRIFT), most))


@called
def _magnitudes(m: int, size: int, matrix: Matrix) -> Triple:
    vectors = nothing(matrix[0])
    for row in range(m):
        vectors = scan(matrix[0], matrix[1] + row * matrix[2], size, vectors)
    return folded(vectors, vector_length(matrix[0]))


@called
def _check(results: Triple, features: Triple, core: Array, arriving: float, report: Array) -> float:
    """Add a site to ``report``. Takes and returns the smallest entry of a normalized state."""
    weights = _magnitudes(int64(1), len(core), (core, ZERO, ZERO))
    largest = max(1.0, results[2], features[2], weights[2])
    term = arriving * min(1.0, features[1]) * min(1.0, weights[1])
    if not stays_in_range(results, term, largest, np.float64(np.finfo(core.dtype).tiny)):
        report[0] = 0
    leaving = min(1.0, results[1] / results[2]) if results[2] else 1.0
    report[1], report[2] = min(report[1], results[1], leaving), max(report[2], largest)
    return leaving


@inlined
def _normalize(m: int, lanes: int, states: Array, at: int, exponents: Array) -> None:
    """Scale each lane's largest entry, which row ``m`` holds, into [1, 2). Leave the scale there."""
    for lane in range(0, lanes, vector_length(states)):
        exponent, scale = binary_exponent(load(states, at + m * lanes + lane))
        for row in range(m):
            here = at + row * lanes + lane
            store(states, here, multiply(load(states, here), scale))
        store(states, at + m * lanes + lane, scale)
        store(exponents, lane, add(load(exponents, lane), exponent))


@inlined
def _features(column: int, phys: int, count: int, x: Matrix, window: Matrix, span: int) -> Matrix:
    """Return a site's features with the batch in the lanes.

    The window holds a row of ones, then ``span`` transposed columns of ``x``, and before all that
    the number of the first of them, as an integer. It slides when a site lies outside it.
    """
    array, at, step = window
    if column < 0:
        return window
    place = array[:2].view(np.int32)
    first = int64(place[0])
    if column < first or column + phys > first + span:
        first = column + phys - span if column < first else column
        place[0] = first = max(0, min(first, x[2] - span))
        transpose(count, span, (x[0], x[1] + first, x[2]), (array, at + step, step))
    return array, at + (1 + column - first) * step, step


@njit(inline="always")  # Without reference counting, a real call cannot return an array.
def _core(weights: Array, sites: Array, s: int, like: Array) -> Array:
    """Return the core of site ``s``. A row of ``weights`` is a tensor's address and length."""
    whole = array_at(like, weights[sites[s, 0], 0], weights[sites[s, 0], 1])
    return whole[sites[s, 1] : sites[s, 1] + sites[s, 3] * sites[s, 4] * sites[s, 5]]


@njit(inline="always")
def _map(weights: Array, sites: Array, s: int, like: Array) -> Array:
    """Like ``_core``, for the site's input map."""
    whole = array_at(like, weights[sites[s, 6], 0], weights[sites[s, 6], 1])
    return whole[sites[s, 7] : sites[s, 7] + sites[s, 8] * sites[s, 4]]


@njit(inline="always")
def _mapped(chunk: _Chunk, s: int, given: Matrix, mapped: Array) -> Matrix:
    """Return a site's features after its input map."""
    weights, sites, lanes = chunk[0], chunk[1], chunk[5]
    matrix, phys, features = (
        (_map(weights, sites, s, mapped), ZERO, int64(1)),
        sites[s, 4],
        (mapped, ZERO, lanes),
    )
    product(phys, lanes, sites[s, 8], matrix, phys, given, features)
    return features


@njit(inline="always")
def _matrix_grid(array: Array, shape: rings.Shape, mirrored: int, lanes: int) -> rings.Grid:
    """Return a site's matrix, or its gradient, as ``(in, out)``."""
    grid = (array, ZERO, shape[2] * lanes, lanes)
    return rings.turned(grid) if mirrored else grid


@called
def _forward(
    chunk: _Chunk,
    keep: bool,
    states: Array,
    at: int,
    work: _Work,
    is_general: _Flag,
) -> int:
    """Multiply out a segment, and return where its last state starts."""
    weights, sites, mirrored, x, count, lanes = chunk
    window, span, outer, _, _, _, exponents, report, mapped, matrix = work
    smallest, rows = 1.0, sites[0, 3]
    fill(rows * rows, lanes, (states, at, lanes), 0.0)
    fill(rows, lanes, (states, at, (rows + 1) * lanes), 1.0)
    fill(int64(1), lanes, (exponents, ZERO, ZERO), 0.0)
    for s in range(len(sites)):
        column, n_in, phys, n_out = sites[s, 2], sites[s, 3], sites[s, 4], sites[s, 5]
        map_rows, size, state = sites[s, 8], rows * n_out, (states, at, lanes)
        features = given = _features(column, map_rows or phys, count, x, window, span)
        if is_general is not None and map_rows:
            features = _mapped(chunk, s, given, mapped)
            if not _survey(phys, lanes, mapped, ZERO, map_rows, given)[0]:
                results, own = _magnitudes(phys, count, features), _map(weights, sites, s, states)
                _check(results, _magnitudes(map_rows, count, given), own, 1.0, report)
        core = _core(weights, sites, s, states)
        fetch(core, (-2 if mirrored else 2) * len(core), len(core))  # Its neighbours lie beside it.
        if keep:
            at += (rows * n_in + 1) * lanes
        if is_general is not None and rows > 1:
            at = at if keep else len(states) // 2 - at
            shape = (n_out, phys, n_in) if mirrored else (n_in, phys, n_out)
            rings.site_matrix(shape, lanes, core, features, matrix, (states, at))
            old, new = (states, state[1], n_in * lanes, lanes), (states, at, n_out * lanes, lanes)
            site = _matrix_grid(matrix, shape, mirrored, lanes)
            rings.multiply_grids(rows, n_out, n_in, lanes, old, site, new)
        else:
            if keep:
                fetch(states, at + (n_out + 1) * lanes, (n_out + 1) * lanes)
            if mirrored:
                _outer(phys, n_in, lanes, features, state, outer)
                step, stride = phys * n_in, 1
            else:
                _outer(n_in, phys, lanes, state, features, outer)
                step, stride = 1, n_out
            product(
                n_out, lanes, n_in * phys, (core, ZERO, step), stride, outer, (states, at, lanes)
            )
        is_moderate, is_near_one = _survey(size, lanes, states, at, phys, features)
        if is_moderate:
            smallest = _LOW / _HIGH
        else:
            results = _magnitudes(size, count, (states, at, lanes))
            smallest = _check(results, _magnitudes(phys, count, features), core, smallest, report)
        if is_near_one:
            for lane in range(at + size * lanes, at + (size + 1) * lanes, vector_length(states)):
                store(states, lane, constant(states, 1.0))
        else:
            _normalize(size, lanes, states, at, exponents)
    if smallest * smallest < np.finfo(states.dtype).tiny:  # Two segments may meet without a check.
        report[0] = 0
    return at


@inlined
def _core_gradient(
    shape: tuple[int, int, int],
    chunk: _Chunk,
    left: Matrix,
    features: Matrix,
    right: Matrix,
    work: _Work,
    out: Array,
    adds: bool,
) -> None:
    """Write or add ``sum_b left[l, b] * features[i, b] * right[r, b]`` to the flat ``out``."""
    n_left, phys, n_right = shape
    count, lanes = chunk[4:]
    outer, turned, core = work[2:5]
    length, side, width = vector_length(out), tile_length(out), phys * n_right
    step = (width + length - 1) // length * length
    _outer(phys, n_right, lanes, features, right, outer)
    transpose((width + side - 1) // side * side, lanes, outer, (turned, ZERO, step))
    product(n_left, width, count, left, int64(1), (turned, ZERO, step), (core, ZERO, width))
    whole = len(out) - len(out) % length
    for i in range(0, whole, length):
        store(out, i, add(load(out, i), load(core, i)) if adds else load(core, i))
    while whole < len(out):
        out[whole] = out[whole] + core[whole] if adds else core[whole]
        whole += 1


@called
def _map_gradient(m: int, n: int, lanes: int, a: Matrix, b: Matrix, out: Array, adds: bool) -> None:
    """Write or add ``sum_lane a[i, lane] * b[j, lane]`` to the flat ``out``, ``(m, n)``."""
    for i in range(m):
        for j in range(n):
            total = constant(out, 0.0)
            for lane in range(0, lanes, vector_length(out)):
                factor = load(a[0], a[1] + i * a[2] + lane)
                total = multiply_add(factor, load(b[0], b[1] + j * b[2] + lane), total)
            value = sum_of_lanes(total)
            out[i * n + j] = out[i * n + j] + value if adds else value


@called
def _backward(
    chunk: _Chunk,
    states: Array,
    at: int,
    work: _Work,
    targets: tuple[Array, Array, bool],
    is_general: _Flag,
) -> None:
    """Carry the gradient in ``work`` back from the state at ``at``.

    ``targets`` are the gradients of the weights and of the features, which are skipped if empty, and
    whether to add to the first.
    """
    (weights, sites, mirrored, x, count, lanes), (grad_weights, grad_x, adds) = chunk, targets
    window, span, outer, turned, scratch, grad, _, _, mapped, matrix = work
    rows, found = sites[0, 3], (scratch, ZERO, lanes)
    for s in range(len(sites) - 1, -1, -1):
        column, n_in, phys, n_out = sites[s, 2], sites[s, 3], sites[s, 4], sites[s, 5]
        map_rows, needs_x = sites[s, 8], len(grad_x) > 0 and column >= 0
        features = given = _features(column, map_rows or phys, count, x, window, span)
        if is_general is not None and map_rows:
            features = _mapped(chunk, s, given, mapped)
        scale, core = (states, at + rows * n_out * lanes, lanes), _core(weights, sites, s, states)
        at, ahead = at - (rows * n_in + 1) * lanes, (2 if mirrored else -2) * len(core)
        fetch(core, ahead, len(core))
        shape = (n_out, phys, n_in) if mirrored else (n_in, phys, n_out)
        if is_general is not None and rows > 1:
            _outer(int64(1), rows * n_out, lanes, scale, grad, outer)
            scaled, site = (
                (outer[0], ZERO, n_out * outer[2], outer[2]),
                _matrix_grid(matrix, shape, mirrored, lanes),
            )
            rings.site_matrix(shape, lanes, core, features, matrix, (states, at))
            new = (grad[0], ZERO, n_in * grad[2], grad[2])
            rings.multiply_grids(rows, n_in, n_out, lanes, scaled, rings.turned(site), new)
            rings.multiply_grids(
                n_in, n_out, rows, lanes, (states, at, lanes, n_in * lanes), scaled, site
            )
            if len(grad_weights):
                out = _core(grad_weights, sites, s, states)
                rings.core_gradient(
                    shape, (count, lanes), features, matrix, (turned, scratch), out, adds
                )
            if needs_x or map_rows:
                rings.features_gradient(shape, lanes, core, matrix, scratch)
        else:
            fetch(states, at - (n_in + 1) * lanes, (n_in + 1) * lanes)
            _outer(int64(1), n_out, lanes, scale, grad, grad)
            state = (states, at, lanes)
            if mirrored:
                left, right, step, stride = grad, state, 1, phys * n_in
                bond_step, phys_step = outer[2], n_in * outer[2]
            else:
                left, right, step, stride = state, grad, n_out, 1
                bond_step, phys_step = phys * outer[2], outer[2]
            if len(grad_weights):
                out = _core(grad_weights, sites, s, states)
                fetch(out, ahead, len(out))
                _core_gradient(shape, chunk, left, features, right, work, out, adds)
            product(n_in * phys, lanes, n_out, (core, ZERO, step), stride, grad, outer)
            _fold(n_in, phys, lanes, (outer[0], ZERO, bond_step), phys_step, features, grad)
            if needs_x or map_rows:  # The gradient of the features, as the core takes them.
                _fold(phys, n_in, lanes, (outer[0], ZERO, phys_step), bond_step, state, found)
        of_given = found
        if is_general is not None and map_rows:
            if len(grad_weights):
                out = _map(grad_weights, sites, s, states)
                _map_gradient(map_rows, phys, lanes, given, found, out, adds)
            if needs_x:
                own, of_given = (_map(weights, sites, s, states), ZERO, phys), features
                product(map_rows, lanes, phys, own, int64(1), found, of_given)
        for lane in range(count if needs_x else 0):
            for i in range(map_rows or phys):
                grad_x[x[1] + lane * x[2] + column + i] += of_given[0][i * lanes + lane]


@cached_jit(_nrt=False)
def run_task(task: int, tables: Arrays, arrays: Arrays) -> None:
    """Run one thread's share of a forward or backward pass. ``cpu.py`` describes the arguments."""
    tasks, segments, all_sites, bounds, sizes, is_general = tables
    x, weights, ends, exponents, saved, grad_weights, grad_x, reports, scratch = arrays
    backward, n_columns, n_ends, most_lanes, padded_batch, span, step = sizes
    first_segment, last_segment, start, stop, replica = tasks[task]
    mine, length, report = scratch[task], vector_length(x), reports[task]
    window = (mine[bounds[0] : bounds[1]], length, step)
    outer = (mine[bounds[1] : bounds[2]], ZERO, step)
    grad = (mine[bounds[2] : bounds[3]], ZERO, step)
    turned, core = mine[bounds[3] : bounds[4]], mine[bounds[4] : bounds[5]]
    total, unsaved = mine[bounds[5] : bounds[6]], mine[bounds[6] : bounds[7]]
    mapped, matrix = mine[bounds[7] : bounds[8]], mine[bounds[8] : bounds[9]]
    work = (window, span, outer, turned, core, grad, total, report, mapped, matrix)
    report[0], report[1], report[2], report[3] = 1, _LOW, _HIGH, 0
    mode, is_saved = flush_denormals(), len(saved) > 0
    for sample in range(start, stop, most_lanes):
        count = min(most_lanes, stop - sample)
        lanes = (count + length - 1) // length * length
        window[0][:2].view(np.int32)[0] = -span
        fill(int64(1), lanes, window, 1.0)
        if count < lanes:
            fill(span, length, (window[0], step + lanes, step), 1.0)
        for segment in range(first_segment, last_segment):
            first_site, last_site, mirrored, first_end, saved_at, n_states = segments[segment]
            sites = all_sites[first_site:last_site]
            chunk = (weights, sites, mirrored, (x, sample * n_columns, n_columns), count, lanes)
            size, end = sites[0, 3] * sites[-1, 5], (ends, sample * n_ends + first_end, n_ends)
            states = saved if is_saved else unsaved
            at = saved_at * padded_batch + sample * n_states if is_saved else 0
            if backward and is_saved:
                last = at + (n_states - size - 1) * lanes
            else:
                keep = is_saved or backward > 0
                last = _forward(chunk, keep, states, at, work, is_general)
            if backward:
                fill(size, lanes, grad, 0.0)
                transpose(count, size, end, grad)
                targets = (grad_weights[replica], grad_x, sample > start)
                _backward(chunk, states, last, work, targets, is_general)
            else:
                transpose(size, count, (states, last, lanes), end)
                for lane in range(count):
                    exponents[(sample + lane) * len(segments) + segment] = total[lane]
                    report[3] = max(report[3], abs(total[lane]))
    restore_mode(mode)


@cached_jit(parallel=True)
def run_tasks(address: int, tables: Arrays, arrays: Arrays) -> None:
    """Call ``run_task``, compiled at ``address``, with a thread for each task."""
    tasks, segments, sites, bounds, sizes, is_general = tables
    x, weights, ends, exponents, saved, grad_weights, grad_x, reports, scratch = arrays
    for task in prange(len(tasks)):
        arguments = (
            int64(task),
            (tasks, segments, sites, bounds, sizes, is_general),
            (
                x,
                weights,
                ends,
                exponents,
                saved,
                grad_weights,
                grad_x,
                reports,
                scratch,
            ),
        )
        call_compiled(address, arguments)


@cached_jit(_nrt=False)
def join(ends: Array, exponents: Array, outputs: Array) -> None:
    """The epilogue. A row of ``ends`` holds an ``(output, bond)`` matrix, then a vector."""
    n_outputs = outputs.shape[1]
    bond = ends.shape[1] // (n_outputs + 1)
    for sample in range(len(ends)):
        first, second = two_powers(exponents[sample, 0] + exponents[sample, 1], ends)
        vector = ends[sample, n_outputs * bond :]
        for output in range(n_outputs):
            row, total = ends[sample, output * bond :], ends.dtype.type(0)
            for i in range(bond):
                total += row[i] * vector[i]
            outputs[sample, output] = total * first * second


@cached_jit(_nrt=False)
def join_backward(ends: Array, exponents: Array, grad: Array, grad_ends: Array) -> None:
    """Add to ``grad_ends``."""
    n_outputs = grad.shape[1]
    bond = ends.shape[1] // (n_outputs + 1)
    for sample in range(len(ends)):
        first, second = two_powers(exponents[sample, 0] + exponents[sample, 1], ends)
        vector = ends[sample, n_outputs * bond :]
        grad_vector = grad_ends[sample, n_outputs * bond :]
        for output in range(n_outputs):
            row, grad_row = ends[sample, output * bond :], grad_ends[sample, output * bond :]
            scaled = ends.dtype.type(grad[sample, output] * first * second)
            for i in range(bond):
                grad_row[i] += scaled * vector[i]
                grad_vector[i] += scaled * row[i]
