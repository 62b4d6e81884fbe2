"""The tensor functions that run operations. They know nothing of nodes, and trust their callers."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tnlib.compiler.ir import Op

Kernel = Callable[..., Tensor | Sequence[Tensor]]

KERNELS: dict[type[Op], Kernel] = {}


def implements[F: Kernel](kind: type[Op]) -> Callable[[F], F]:
    """Register a function of ``(op, *operands)`` as the kernel of an operation."""

    def register(function: F) -> F:
        KERNELS[kind] = function
        return function

    return register
