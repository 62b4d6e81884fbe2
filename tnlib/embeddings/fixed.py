"""The base of all embeddings that are modules, and those that are fixed functions of one value."""

from torch import Tensor, nn

from tnlib.embeddings.functions import (
    basis,
    check_range,
    check_size,
    fourier,
    legendre,
    one_hot,
    poly,
    unit,
)


class Embedding(nn.Module):
    """An embedding as a module: from values of any shape to ``(*shape, dim)``.

    Attributes:
        dim: The number of components.
        domain: The range of values for which it is meant, if it has one. ``fit`` checks it.
    """

    domain: tuple[float, float] | None = None

    def __init__(self, dim: int = 2) -> None:
        super().__init__()
        self.dim = check_size("dim", dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Poly(Embedding):
    """The module form of ``poly``."""

    def __init__(self, degree: int = 2) -> None:
        super().__init__(check_size("degree", degree, 0) + 1)
        self.degree = degree

    def forward(self, x: Tensor) -> Tensor:
        return poly(x, self.degree)

    def extra_repr(self) -> str:
        return f"degree={self.degree}"


class AddOnes(Poly):
    """The module form of ``add_ones``."""

    def __init__(self) -> None:
        super().__init__(1)


class Unit(Embedding):
    """The module form of ``unit``."""

    domain = (0.0, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return unit(x, self.dim)


class Fourier(Embedding):
    """The module form of ``fourier``."""

    domain = (0.0, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return fourier(x, self.dim)


class Legendre(Embedding):
    """The module form of ``legendre``."""

    domain = (0.0, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return legendre(x, self.dim)


class Basis(Embedding):
    """One-hot vectors: of integers below ``dim``, or of the ``dim`` equal bins of [0, 1]."""

    domain = (0.0, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return basis(x, self.dim)
        check_range(x, 1, "Basis")
        return one_hot((x.detach() * self.dim).floor().clamp(0, self.dim - 1), self.dim)
