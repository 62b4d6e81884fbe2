"""The Numba loops that measure magnitudes, first in each lane of a vector and then over lanes."""

import math
from typing import Any

import numpy as np

from tnlib.kernels.cache import cached_jit
from tnlib.kernels.magnitudes import rule
from tnlib.kernels.matrices import ZERO, Array, called, inlined
from tnlib.kernels.simd import (
    any_below,
    array_at,
    constant,
    lane_of,
    load,
    max_abs_or_nan,
    min_abs,
    min_nonzero,
    vector_length,
)

Triple = Any  # The fields of ``Magnitudes``, as floats or as vectors.

stays_in_range = inlined(rule.stays_in_range)


@inlined
def nothing(like: Array) -> Triple:
    """Return the vectors from which a scan starts."""
    return constant(like, math.inf), constant(like, math.inf), constant(like, 0.0)


@inlined
def scan(values: Array, at: int, size: int, vectors: Triple) -> Triple:
    """Take consecutive values into ``vectors``. Those after the last whole vector go to all lanes."""
    (least, smallest, largest), length = vectors, vector_length(values)
    own, whole = constant(values, math.inf), at + size - size % length
    for i in range(at, whole, length):
        own, largest = min_abs(own, load(values, i)), max_abs_or_nan(largest, load(values, i))
    least, smallest = min_abs(least, own), min_nonzero(smallest, own)
    if any_below(own, constant(values, np.finfo(values.dtype).tiny)):  # Zeros hide the smallest.
        for i in range(at, whole, length):
            smallest = min_nonzero(smallest, load(values, i))
    for i in range(whole, at + size):
        value = constant(values, values[i])
        least, smallest = min_abs(least, value), min_nonzero(smallest, value)
        largest = max_abs_or_nan(largest, value)
    return least, smallest, largest


@called
def folded(vectors: Triple, n_lanes: int) -> Triple:
    """Return the magnitudes over the first lanes. NaN counts as infinite."""
    least, smallest, largest = math.inf, math.inf, 0.0
    for lane in range(n_lanes):
        least = min(least, np.float64(lane_of(vectors[0], lane)))
        smallest = min(smallest, np.float64(lane_of(vectors[1], lane)))
        size = np.float64(lane_of(vectors[2], lane))
        largest = max(largest, size) if size == size else math.inf
    return least, smallest, largest


@cached_jit(_nrt=False)
def measure(places: Array, like: Array) -> Triple:
    """Return the magnitudes of arrays like ``like``. A row of ``places`` is an address and a length."""
    vectors = nothing(like)
    for row in range(len(places)):
        vectors = scan(
            array_at(like, places[row, 0], places[row, 1]), ZERO, places[row, 1], vectors
        )
    return folded(vectors, vector_length(like))
