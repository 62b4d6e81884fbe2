"""The Numba loops that measure magnitudes, first in each lane of a vector and then over lanes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlib.kernels import jit
from tnlib.kernels.cache import cached_jit
from tnlib.kernels.magnitudes import rule
from tnlib.kernels.magnitudes.rule import Magnitudes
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

Triple = tuple[Any, Any, Any]  # The fields of ``Magnitudes``, as floats or as vectors.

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


@called
def scan_share(places: Array, like: Array, part: int, n_parts: int) -> Triple:
    """Measure a part of each of some arrays. A row of ``places`` is an address and a length."""
    vectors = nothing(like)
    for row in range(len(places)):
        address, size = places[row, 0], places[row, 1]
        start, stop = size * part // n_parts, size * (part + 1) // n_parts
        vectors = scan(array_at(like, address, size), start, stop - start, vectors)
    return folded(vectors, vector_length(like))


@cached_jit(_nrt=False)
def _measure(places: Array, like: Array) -> Triple:
    return scan_share(places, like, ZERO, np.int64(1))


_LIKE = {torch.float32: np.empty(0, np.float32), torch.float64: np.empty(0, np.float64)}


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Most results are permuted views, which need no copy since the order does not matter."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).contiguous()


def measure(tensors: Sequence[Tensor]) -> Magnitudes:
    dense = [tensor if tensor.is_contiguous() else _in_memory_order(tensor) for tensor in tensors]
    return Magnitudes(*_measure(jit.places(dense), _LIKE[tensors[0].dtype]))
