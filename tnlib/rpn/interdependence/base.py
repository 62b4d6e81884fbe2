"""What all interdependence shares, and the matrices that are given or are sums of others."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from tnlib.errors import ShapeError
from tnlib.rpn.parts import Part
from tnlib.sizes import positive

MOST_HOPS = 1000
MOST_ENTRIES = 250_000_000  # Of the square matrices that a call forms.


class Interdependence(Part):
    """A matrix ``A`` that relates some points: a batch's rows, or the columns of those rows.

    A subclass writes ``forward``, which multiplies by ``A`` and need not form it.

    Attributes:
        reads_points: Whether ``A`` depends on the values of the points.
        n_positions: Into how many parts the result falls that share a head's expansion and weight.
    """

    reads_points = False
    n_positions = 1

    def bind(self, size: int | None, n_features: int | None) -> None:
        """Create whatever depends on the number of points or on their length. A head knows one."""

    def output_size(self, size: int) -> int:
        """Return the number of columns of ``A``."""
        return size

    def forward(self, values: Tensor, points: Tensor) -> Tensor:
        """Return ``Aᵀ @ values``, for ``(*batch, size, k)`` and points ``(*batch, size, feature)``."""
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def matrix(self, points: Tensor) -> Tensor:
        """Form ``A``, as ``(*batch, size, output_size)``."""
        check_square(points, points.shape[-2])
        identity = torch.eye(points.shape[-2], dtype=points.dtype, device=points.device)
        return self(identity.expand(*points.shape[:-1], -1), points).mT

    def check_size(self, values: Tensor, size: int) -> None:
        """Raise unless there are that many points."""
        if values.shape[-2] != size:
            raise ShapeError(f"{self} relates {size:,} rows or columns, got {values.shape[-2]:,}")


def check_square(points: Tensor, width: int) -> None:
    """Raise if a matrix with this many entries for each point would be too large."""
    if (
        not torch.compiler.is_compiling()
        and (count := points.shape[:-1].numel() * width) > MOST_ENTRIES
    ):
        raise MemoryError(
            f"relating {points.shape[-2]:,} rows or columns takes {count:,} numbers, and the limit is "
            f"{MOST_ENTRIES:,}; pass a smaller batch, or choose a linear kernel or a graph"
        )


def through(left: Tensor, right: Tensor, values: Tensor) -> Tensor:
    """Return ``left @ right.mT @ values``. It forms the square matrix only where that is less work."""
    size, rank, k = *left.shape[-2:], values.shape[-1]
    if not torch.compiler.is_compiling() and size * (rank + k) < 2 * rank * k:
        return left @ right.mT @ values
    return left @ (right.mT @ values)


def after_hops(
    hop: Callable[[Tensor], Tensor], values: Tensor, count: int, accumulate: bool
) -> Tensor:
    """Apply a matrix ``count`` times. With ``accumulate``, add up the results of all those hops."""
    total = hop(values)
    for _ in range(count - 1):
        total = hop(total + values if accumulate else total)
    return total


class IdentityInterdependence(Interdependence):
    """The identity. With a ``size``, the first so many points stay, or zeros are added."""

    def __init__(self, size: int | None = None) -> None:
        super().__init__()
        self.size = size if size is None else positive("size", size)

    def output_size(self, size: int) -> int:
        return self.size or size

    def forward(self, values: Tensor, points: Tensor) -> Tensor:
        more = self.output_size(values.shape[-2]) - values.shape[-2]
        return nn.functional.pad(values, (0, 0, 0, more)) if more else values


class ConstantInterdependence(Interdependence):
    """A given matrix ``A``, which is saved with the model."""

    A: Tensor

    def __init__(self, A: Tensor | Sequence[Sequence[float]]) -> None:
        super().__init__()
        self.register_buffer("A", torch.as_tensor(A).detach() * 1.0)
        if self.A.ndim != 2 or self.A.is_sparse:
            raise ShapeError("expected a dense matrix; for a sparse one, use GraphInterdependence")

    def output_size(self, size: int) -> int:
        self.check_size(torch.empty(size, 0, device="meta"), len(self.A))
        return self.A.shape[1]

    def forward(self, values: Tensor, points: Tensor) -> Tensor:
        self.check_size(values, len(self.A))
        return self.A.T @ values

    def __repr__(self) -> str:
        return f"ConstantInterdependence({' x '.join(map(str, self.A.shape))})"


class HybridInterdependence(Interdependence):
    """A weighted sum of other matrices, each applied in its own way. By default it is their mean."""

    def __init__(
        self, parts: Sequence[Interdependence], weights: Sequence[float] | None = None
    ) -> None:
        super().__init__()
        if not parts or not all(
            isinstance(it, Interdependence) and it.n_positions == 1 for it in parts
        ):
            raise TypeError(
                f"expected a list of interdependences, and no convolution, got {parts!r}"
            )
        self.parts = cast(list[Interdependence], nn.ModuleList([it.claimed() for it in parts]))
        self.weights = [1 / len(parts)] * len(parts) if weights is None else [*map(float, weights)]
        if len(self.weights) != len(parts):
            raise ValueError(f"expected {len(parts)} weights, got {len(self.weights)}")
        self.reads_points = any(it.reads_points for it in parts)

    def bind(self, size: int | None, n_features: int | None) -> None:
        for part in self.parts:
            part.bind(size, n_features)

    def output_size(self, size: int) -> int:
        if len(sizes := {part.output_size(size) for part in self.parts}) > 1:
            raise ShapeError(f"matrices with {sorted(sizes)} columns cannot be added")
        return sizes.pop()

    def forward(self, values: Tensor, points: Tensor) -> Tensor:
        self.output_size(values.shape[-2])
        first, *others = [
            it(values, points) * w for it, w in zip(self.parts, self.weights, strict=True)
        ]
        return sum(others, first)
