"""Large matrix products through torch's oneDNN, on the processors where its BLAS is slow.

MKL uses AVX-512 only on Intel's processors. On AMD's, oneDNN is two to three times as fast.
"""

from functools import cache

import torch
from torch import Tensor

from tnlib.compiler import cost
from tnlib.kernels import bridge
from tnlib.kernels.bridge import Tensors


@cache
def _is_faster() -> bool:
    if (
        not torch.backends.mkldnn.is_available()
        or torch.backends.cpu.get_cpu_capability() != "AVX512"
    ):
        return False
    return bridge.imported("llvmlite.binding").get_host_cpu_name().startswith("znver")


def _is_by_columns(matrix: Tensor) -> bool:
    return not matrix.is_contiguous() and matrix.T.is_contiguous()


def _product(a: Tensor, b: Tensor) -> Tensor:
    """oneDNN wants the first operand by rows, and takes the second either way."""
    if _is_by_columns(a) and (_is_by_columns(b) or b.numel() < a.numel()):
        return _product(b.T.contiguous(), a.T).T
    weight = b.T if _is_by_columns(b) else b.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), weight, None, "none", [], "")


def _product_like(like: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A gradient with its tensor's layout need not be copied."""
    return _product(b.T, a.T).T if _is_by_columns(like) else _product(a, b)


class ProductCall:
    """One call for the bridge."""

    def forward(self, tensors: Tensors, keep: bool) -> tuple[Tensors, Tensors]:
        return [_product(*[it.detach() for it in tensors]).contiguous()], []

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, needs: tuple[bool, ...]
    ) -> list[Tensor | None]:
        (a, b), (grad,) = tensors, grads
        return [
            _product_like(a, grad, b.T) if needs[0] else None,
            _product_like(b, a.T, grad) if needs[1] else None,
        ]

    def portable(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (torch.mm(*tensors),)


def mm(a: Tensor, b: Tensor) -> Tensor:
    """Like ``torch.mm``."""
    suits = a.dtype == torch.float32 and bridge.suits([a, b]) and torch.backends.mkldnn.enabled
    if suits and cost.onednn_pays(len(a), len(b), b.shape[1]) and _is_faster():
        return bridge.run(ProductCall(), [a, b])[0]
    return a.mm(b)
