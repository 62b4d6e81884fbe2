"""Where the cores and features of a chain lie in flat storage."""

from dataclasses import dataclass, field
from typing import NamedTuple

NO_FEATURE = -1


class Site(NamedTuple):
    """One core of an arm.

    Attributes:
        weight: Which of the weight tensors holds the core.
        offset: Start of the core in that tensor, flattened. No two sites overlap.
        column: First of its ``phys`` columns in the features, which no other site reads.
            A boundary vector has ``NO_FEATURE``, and ``phys`` 1.
        n_in: Size of the bond by which the sweep arrives.
        phys: Size of the input axis.
        n_out: Size of the bond by which it leaves.
    """

    weight: int
    offset: int
    column: int
    n_in: int
    phys: int
    n_out: int

    @property
    def numel(self) -> int:
        return self.n_in * self.phys * self.n_out


class Arm(NamedTuple):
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
        """Numbers that one row of one sample leaves for the backward pass: vectors and scales."""
        return self.rows + 1 + sum(site.n_out + 1 for site in self.sites)

    @property
    def multiply_adds(self) -> int:
        return self.rows * sum(site.numel for site in self.sites)


class Spare(NamedTuple):
    """A piece of the weights that is no site, but that the plan needs.

    The kernel hands it on, so that its weight tensor gets one gradient and not one per piece.
    """

    weight: int
    offset: int
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ChainLayout:
    """Arms that share their weight tensors and one feature matrix.

    Layouts compare by identity, which keeps the look-ups on every call cheap.

    Attributes:
        arms: The independent products.
        sizes: Number of elements of each weight tensor.
        n_columns: Width of the feature matrix.
        spares: Other pieces of the weights to hand on.
        widest: The largest bond.
    """

    arms: tuple[Arm, ...]
    sizes: tuple[int, ...]
    n_columns: int
    spares: tuple[Spare, ...] = ()
    widest: int = field(init=False)

    def __post_init__(self) -> None:
        bonds = (max(site.n_in, site.n_out) for arm in self.arms for site in arm.sites)
        object.__setattr__(self, "widest", max(bonds))

    @property
    def n_ends(self) -> int:
        """Entries of all the arms' products together."""
        return sum([arm.rows * arm.width for arm in self.arms])

    @property
    def n_rows(self) -> int:
        return sum([arm.rows for arm in self.arms])
