"""The Numba loops for a segment whose state is a matrix, as in a ring.

Each site's own matrix is formed first, which takes ``phys * bond**2`` steps. Multiplying by it then
takes ``bond**3``, where carrying each row through the core would take ``phys`` times that.
"""

from numba import int64, njit

from tnlib.kernels.matrices import ZERO, Array, Matrix, called, fetch, product, transpose
from tnlib.kernels.simd import (
    broadcast,
    constant,
    load,
    multiply_add,
    store,
    tile_length,
    vector_length,
)

Grid = tuple[Array, int, int, int]  # A matrix in each lane: a flat array, a start, and two steps.
Shape = tuple[int, int, int]  # That of a core as it is stored.


@njit(inline="always")
def turned(grid: Grid) -> Grid:
    return grid[0], grid[1], grid[3], grid[2]


@called
def multiply_grids(m: int, n: int, depth: int, lanes: int, a: Grid, b: Grid, c: Grid) -> None:
    """Compute ``c[m, n] = a[m, depth] @ b[depth, n]`` in every lane. Tiles at the edges overlap."""
    for lane in range(0, lanes, vector_length(c[0])):
        for i0 in range(0, m, 2):
            i1 = min(i0 + 1, m - 1)
            for j0 in range(0, n, 3):
                j1, j2 = min(j0 + 1, n - 1), min(j0 + 2, n - 1)
                c00 = c01 = c02 = c10 = c11 = c12 = constant(c[0], 0.0)
                left, right = a[1] + lane, b[1] + lane
                for _ in range(depth):
                    a0, a1 = load(a[0], left + i0 * a[2]), load(a[0], left + i1 * a[2])
                    value = load(b[0], right + j0 * b[3])
                    c00, c10 = multiply_add(a0, value, c00), multiply_add(a1, value, c10)
                    value = load(b[0], right + j1 * b[3])
                    c01, c11 = multiply_add(a0, value, c01), multiply_add(a1, value, c11)
                    value = load(b[0], right + j2 * b[3])
                    c02, c12 = multiply_add(a0, value, c02), multiply_add(a1, value, c12)
                    left, right = left + a[3], right + b[2]
                for at, values in ((i0, (c00, c01, c02)), (i1, (c10, c11, c12))):
                    row = c[1] + lane + at * c[2]
                    store(c[0], row + j0 * c[3], values[0])
                    store(c[0], row + j1 * c[3], values[1])
                    store(c[0], row + j2 * c[3], values[2])


@called
def site_matrix(
    shape: Shape, lanes: int, core: Array, features: Matrix, out: Array, coming: tuple[Array, int]
) -> None:
    """Compute ``out[a, b] = sum_i core[a, i, b] * features[i]`` in every lane.

    Meanwhile, fetch the state that is needed next. All states together do not fit the cache.
    """
    n_a, phys, n_b = shape
    for a in range(n_a):
        fetch(coming[0], coming[1] + a * n_b * lanes, n_b * lanes)
        part = (core, a * phys * n_b, int64(1))
        product(n_b, lanes, phys, part, n_b, features, (out, a * n_b * lanes, lanes))


@called
def features_gradient(shape: Shape, lanes: int, core: Array, grad: Array, out: Array) -> None:
    """Compute ``out[i] = sum_ab core[a, i, b] * grad[a, b]`` in every lane."""
    n_a, phys, n_b = shape
    for i in range(phys):
        for lane in range(0, lanes, vector_length(out)):
            total = constant(out, 0.0)
            for a in range(n_a):
                for b in range(n_b):
                    weight = broadcast(core, (a * phys + i) * n_b + b)
                    total = multiply_add(weight, load(grad, (a * n_b + b) * lanes + lane), total)
            store(out, i * lanes + lane, total)


@called
def core_gradient(
    shape: Shape,
    samples: tuple[int, int],
    features: Matrix,
    grad: Array,
    scratch: tuple[Array, Array],
    out: Array,
    adds: bool,
) -> None:
    """Write or add ``sum_lane grad[a, b] * features[i]`` to the flat ``out``, ``(a, i, b)``."""
    (n_a, phys, n_b), (count, lanes), (by_sample, sums) = shape, samples, scratch
    length, side, width = vector_length(out), tile_length(out), n_a * n_b
    step = (width + length - 1) // length * length
    transpose(
        (width + side - 1) // side * side, lanes, (grad, ZERO, lanes), (by_sample, ZERO, step)
    )
    product(phys, width, count, features, int64(1), (by_sample, ZERO, step), (sums, ZERO, width))
    for a in range(n_a):
        for i in range(phys):
            target, source, b = (a * phys + i) * n_b, i * width + a * n_b, 0
            while b < n_b:
                out[target + b] = out[target + b] + sums[source + b] if adds else sums[source + b]
                b += 1
