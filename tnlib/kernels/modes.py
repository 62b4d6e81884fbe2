"""Whether torch is transforming the running code, so that tensors are more than their memory."""

import numpy as np
import torch
from torch import Tensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def transforming() -> bool:
    """Return whether a ``torch.func`` transform or forward-mode differentiation is active."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()


def is_plain(tensor: Tensor) -> bool:
    """Return whether code outside torch may read the tensor's memory."""
    return (
        type(tensor) in _PLAIN_TYPES
        and not (tensor.is_meta or tensor.is_neg() or _is_batched(tensor))
        and not (torch._C._is_tracing() or torch._C._len_torch_dispatch_stack())
    )


def can_inspect(tensor: Tensor) -> bool:
    """Return whether Python may branch on the tensor's values without stalling a device."""
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and not transforming()
        and is_plain(tensor)
    )


def cacheable(array: np.ndarray, device: torch.device) -> Tensor:
    """Return an array as a tensor that is safe to keep, whatever mode it is first needed in."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        return torch.from_numpy(array).to(device)
