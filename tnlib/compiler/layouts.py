"""Where the operands of fused kernels lie in flat storage."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

NO_FEATURE = -1


class Site(NamedTuple):
    """One core of a segment.

    Attributes:
        weight: Which of the weight tensors holds the core.
        offset: Start of the core in that tensor, flattened. No two sites overlap.
        column: First of its ``n_columns`` in the features, which no other site reads.
            A boundary vector has ``NO_FEATURE``, and ``phys`` 1.
        n_in: Size of the bond by which the state arrives.
        phys: Size of the input axis.
        n_out: Size of the bond by which it leaves.
        map_weight: Like ``weight``, for an input map: a matrix ``(map_rows, phys)`` that the features
            pass through on their way to the core.
        map_offset: Like ``offset``, for that.
        map_rows: The number of features that it takes, or 0 if there is no map.
    """

    weight: int
    offset: int
    column: int
    n_in: int
    phys: int
    n_out: int
    map_weight: int = 0
    map_offset: int = 0
    map_rows: int = 0

    @property
    def numel(self) -> int:
        return self.n_in * self.phys * self.n_out

    @property
    def map_numel(self) -> int:
        return self.map_rows * self.phys

    @property
    def n_columns(self) -> int:
        return self.map_rows or self.phys


class Segment(NamedTuple):
    """Consecutive sites, in the order in which they are multiplied.

    Cores are stored as ``(n_in, phys, n_out)``, or as ``(n_out, phys, n_in)`` if ``mirrored``.
    Per sample, the product is a ``(rows, width)`` matrix. From a closed end, ``rows`` is 1.
    """

    sites: tuple[Site, ...]
    mirrored: bool

    @property
    def rows(self) -> int:
        return self.sites[0].n_in

    @property
    def width(self) -> int:
        return self.sites[-1].n_out

    @property
    def n_states(self) -> int:
        """Numbers that one sample leaves for the backward pass: states and their scales."""
        return self.rows**2 + 1 + sum(self.rows * site.n_out + 1 for site in self.sites)

    @property
    def multiply_adds(self) -> int:
        by_matrices = self.rows * (self.rows > 1)
        return sum(it.numel + it.map_numel + by_matrices * it.n_in * it.n_out for it in self.sites)


class Passthrough(NamedTuple):
    """A piece of the weights that is no site, but that the plan needs.

    The kernel hands it on, so that its weight tensor gets one gradient and not one per piece.
    """

    weight: int
    offset: int
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ChainLayout:
    """Segments that share their weight tensors and one feature matrix.

    Layouts compare by identity, which keeps the look-ups on every call cheap.

    Attributes:
        segments: The independent products.
        sizes: Number of elements of each weight tensor.
        n_columns: Width of the feature matrix.
        passthroughs: Other pieces of the weights to hand on.
        widest: The largest bond.
        most_rows: The most rows of a segment. It is 1 unless there is a ring.
        longest: The most sites of a segment.
        most_phys: The largest input axis.
        has_maps: Whether any site has an input map.
    """

    segments: tuple[Segment, ...]
    sizes: tuple[int, ...]
    n_columns: int
    passthroughs: tuple[Passthrough, ...] = ()
    widest: int = field(init=False)
    most_rows: int = field(init=False)
    longest: int = field(init=False)
    most_phys: int = field(init=False)
    has_maps: bool = field(init=False)

    def __post_init__(self) -> None:
        sites = [site for segment in self.segments for site in segment.sites]
        object.__setattr__(self, "widest", max(max(it.n_in, it.n_out) for it in sites))
        object.__setattr__(self, "most_rows", max(it.rows for it in self.segments))
        object.__setattr__(self, "longest", max(len(it.sites) for it in self.segments))
        object.__setattr__(self, "most_phys", max(it.phys for it in sites))
        object.__setattr__(self, "has_maps", any(it.map_rows for it in sites))

    @property
    def padded_bond(self) -> int:
        """The power of two that a GPU kernel is compiled for."""
        return max(16, 1 << (self.widest - 1).bit_length())

    @property
    def n_ends(self) -> int:
        """Entries of all the segments' products together."""
        return sum([segment.rows * segment.width for segment in self.segments])


@dataclass(frozen=True, eq=False)
class IndexTable:
    """Positions that a kernel needs. Tables compare by identity."""

    array: np.ndarray


@dataclass(frozen=True, eq=False)
class Regrouping:
    """How an outer product ``u ⊗ x`` falls into stretches of another length.

    The product is a grid, with a row of ``width`` entries for each entry of ``u``. It is laid end
    to end ``copies`` times and cut into stretches of ``length``. A piece is the part of one grid
    row within one stretch of one copy. A piece times a stretch's weights is ``u[row]`` times the
    dot product of ``x`` with a window of those weights, padded with zeros at both ends. Windows
    start at multiples of ``stride``, so there are few, and pieces share them.

    Attributes:
        width: The length of ``x``.
        length: That of a stretch.
        copies: How many copies it takes to end on a stretch's end.
        n_stretches: The most stretches that one copy touches.
        rows: Each piece's entry of ``u``.
        windows: Its window.
        targets: ``copy * n_stretches + stretch``, with stretches counted within the copy.
    """

    width: int
    length: int
    copies: int
    n_stretches: int
    rows: IndexTable
    windows: IndexTable
    targets: IndexTable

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
    copy, row, stretch = starts // total, starts // width, starts // length
    local = stretch - copy * total // length
    n_stretches = int(local.max()) + 1
    windows = (row * width - stretch * length + width) // stride - 1
    tables = map(IndexTable, (row % n_rows, windows, copy * n_stretches + local))
    return Regrouping(width, length, copies, n_stretches, *tables)


def stretch_numbers(n_outputs: int, total: int, grouping: Regrouping) -> IndexTable:
    """Return, as ``(n_outputs, n_stretches)``, the stretches of the flat weight that a row touches."""
    first = np.arange(n_outputs) * total // grouping.length
    last = n_outputs * total // grouping.length - 1
    return IndexTable(np.minimum(first[:, None] + np.arange(grouping.n_stretches), last))
