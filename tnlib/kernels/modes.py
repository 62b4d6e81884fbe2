"""Whether torch is transforming the running code, so that tensors are more than their memory."""

import math
from contextlib import AbstractContextManager
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())
# A CUDA graph holds on to these, since it reads them by address after a cache has dropped them.
CACHED: "WeakValueDictionary[int, Tensor]" = WeakValueDictionary()
_is_batched = torch._C._functorch.is_legacy_batchedtensor
with torch.inference_mode(False):
    _EAGER = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def transforming() -> bool:
    """Return whether a ``torch.func`` transform or forward-mode differentiation is active."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()


def is_plain(*tensors: Tensor) -> bool:
    """Return whether code outside torch may read the memory of these tensors."""
    for it in tensors:
        if type(it) not in _PLAIN_TYPES or it.is_meta or it.is_neg() or _is_batched(it):
            return False
    return not (torch._C._is_tracing() or torch._C._len_torch_dispatch_stack())


def can_inspect(tensor: Tensor) -> bool:
    """Return whether Python may branch on the tensor's values without stalling a device."""
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and not transforming()
        and is_plain(tensor)
    )


def is_capturing(tensor: Tensor) -> bool:
    """Return whether a CUDA graph is being captured, or tried out with waiting forbidden."""
    cuda = torch.cuda
    return (
        tensor.is_cuda
        and cuda.is_initialized()
        and bool(cuda.is_current_stream_capturing() or cuda.get_sync_debug_mode())
    )


def can_read(tensor: Tensor) -> bool:
    """Return whether ``peak`` can read the tensor, if need be by waiting for its device."""
    return not torch.compiler.is_compiling() and is_plain(tensor) and not is_capturing(tensor)


def can_wait(tensor: Tensor) -> bool:
    """Return whether ``on_host`` may wait for the tensor's device, as no graph is being recorded."""
    if torch.compiler.is_compiling() or transforming() or type(tensor) not in _PLAIN_TYPES:
        return False
    is_traced = torch._C._is_tracing() or any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
    return not (is_traced or _is_batched(tensor) or is_capturing(tensor))


def on_host(*tensors: Tensor) -> list[float]:
    """Return the entries of some small tensors, after one wait. On the meta device, all are 1."""
    joined = torch.cat([it.view(-1) for it in tensors])
    return [1.0] * len(joined) if joined.is_meta else joined.tolist()


class _Peak(torch.autograd.Function):
    """The largest entry. Under ``vmap`` it is that of all samples, so Python may branch on it."""

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.amax() if tensor.numel() else torch.tensor(-math.inf, device="cpu")

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: object, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: object, axes: object, tensor: Tensor) -> tuple[Tensor, None]:
        return _Peak.apply(tensor), None


def peak(tensor: Tensor) -> float:
    """Return the largest entry of a tensor without a gradient, also inside ``torch.func``."""
    return float((_Peak.apply if transforming() else _Peak.forward)(tensor))


def as_in_eager_code() -> AbstractContextManager[None]:
    """Inside a custom operator, switch autograd and lazy conjugation on again."""
    return torch._C._ForceDispatchKeyGuard(*_EAGER)


def cacheable(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return an array as a tensor that is safe to keep, whatever mode it is first needed in."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        tensor = torch.from_numpy(array).to(device, dtype)
    CACHED[id(tensor)] = tensor
    return tensor
