"""Remainders: the term that a head adds to the product of weight and features."""

from torch import Tensor, nn

from tnlib.errors import ShapeError
from tnlib.rpn.parts import Part, Processing, Steps


class Remainder(Part):
    """From ``(batch, m)`` to ``(batch, n)``. A subclass writes ``map``, and ``bind`` for parameters.

    Args:
        preprocess: Steps before the map; see ``RPNHead``.
        activation: Steps after it.
    """

    def __init__(self, *, preprocess: Steps = None, activation: Steps = None) -> None:
        super().__init__()
        self.preprocess, self.activation = Processing(preprocess), Processing(activation)

    def bind(self, m: int, n: int) -> None:
        """Create whatever depends on the numbers of inputs and outputs."""
        self.n = n
        self.preprocess.bind(m)
        self.activation.bind(n)

    def map(self, x: Tensor) -> Tensor:
        """Map ``(batch, m)`` to ``(batch, n)``."""
        raise NotImplementedError(f"{type(self).__name__} must define map()")

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.map(self.preprocess(x)))


class ConstantRemainder(Remainder):
    """``(batch, n)``: ``c`` for every output."""

    def __init__(self, c: float = 1.0, **steps: Steps) -> None:
        super().__init__(**steps)
        self.c = c

    def map(self, x: Tensor) -> Tensor:
        return x.new_full((x.shape[0], self.n), self.c)


class ZeroRemainder(ConstantRemainder):
    """``(batch, n)``: zeros. A head skips it."""

    def __init__(self) -> None:
        super().__init__(0.0)


class IdentityRemainder(Remainder):
    """``(batch, m)``: ``x`` itself, for a head with as many outputs as inputs."""

    def bind(self, m: int, n: int) -> None:
        if m != n:
            raise ShapeError(f"IdentityRemainder needs m == n, got {m} -> {n}; use LinearRemainder")
        super().bind(m, n)

    def map(self, x: Tensor) -> Tensor:
        return x


class LinearRemainder(Remainder):
    """``(batch, n)``: a linear layer of ``x``."""

    def __init__(self, bias: bool = False, **steps: Steps) -> None:
        super().__init__(**steps)
        self.bias = bias

    def bind(self, m: int, n: int) -> None:
        super().bind(m, n)
        self.linear = nn.Linear(m, n, bias=self.bias)

    def map(self, x: Tensor) -> Tensor:
        return self.linear(x)
