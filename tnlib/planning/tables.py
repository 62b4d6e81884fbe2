"""Index tables that a plan carries for its kernels."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Table:
    """Integers, and their copies on devices, which the kernels fill in."""

    array: np.ndarray
    copies: dict[Any, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, eq=False)
class Regrouping:
    """How an outer product ``u ⊗ x`` falls into segments of another length.

    The product is a grid, with a row of ``width`` entries for each entry of ``u``. It is laid end
    to end ``copies`` times and cut into segments of ``length``. A piece is the part of one grid
    row within one segment of one copy. A piece times a segment's weights is ``u[row]`` times the
    dot product of ``x`` with a window of those weights, padded with zeros at both ends. Windows
    start at multiples of ``stride``, so there are few, and pieces share them.

    Attributes:
        width: The length of ``x``.
        length: That of a segment.
        copies: How many copies it takes to end on a segment's end.
        n_segments: The most segments that one copy touches.
        rows: Each piece's entry of ``u``.
        windows: Its window.
        targets: ``copy * n_segments + segment``, with segments counted within the copy.
    """

    width: int
    length: int
    copies: int
    n_segments: int
    rows: Table
    windows: Table
    targets: Table

    @property
    def stride(self) -> int:
        return math.gcd(self.width, self.length)

    @property
    def n_windows(self) -> int:
        return (self.length + self.width) // self.stride - 1


def n_copies(total: int, length: int) -> int:
    return length // math.gcd(total, length)


def regrouping(n_rows: int, width: int, length: int) -> Regrouping:
    total, stride = n_rows * width, math.gcd(width, length)
    copies = n_copies(total, length)
    starts = np.union1d(np.arange(0, copies * total, width), np.arange(0, copies * total, length))
    copy, row, segment = starts // total, starts // width, starts // length
    local = segment - copy * total // length
    n_segments = int(local.max()) + 1
    windows = (row * width - segment * length + width) // stride - 1
    tables = map(Table, (row % n_rows, windows, copy * n_segments + local))
    return Regrouping(width, length, copies, n_segments, *tables)


def segment_numbers(n_outputs: int, total: int, grouping: Regrouping) -> Table:
    """Return, as ``(n_outputs, n_segments)``, the segments of the flat weight that a row touches."""
    first = np.arange(n_outputs) * total // grouping.length
    last = n_outputs * total // grouping.length - 1
    return Table(np.minimum(first[:, None] + np.arange(grouping.n_segments), last))
