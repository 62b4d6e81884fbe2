"""The tensor functions that run operations. They know nothing of nodes, and trust their callers."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from tnlib.compiler.ir import Op

Kernel = Callable[..., Tensor | Sequence[Tensor]]
_Function = TypeVar("_Function", bound=Kernel)

KERNELS: dict[type[Op], Kernel] = {}


def implements(kind: type[Op]) -> Callable[[_Function], _Function]:
    """Register a function of ``(op, *operands)`` as the kernel of an operation."""

    def register(function: _Function) -> _Function:
        KERNELS[kind] = function
        return function

    return register
