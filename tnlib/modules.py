"""Questions about any torch module, and its training mode."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = "; an estimator has fit, predict and prune of its own" * hasattr(model, "columns_")
        raise TypeError(
            f"expected a torch.nn.Module as the model, got {type(model).__name__}{hint}"
        )


def has_finite_weights(model: nn.Module) -> bool:
    return all(parameter.isfinite().all() for parameter in model.parameters())


def check_finite(model: nn.Module) -> None:
    if not has_finite_weights(model):
        raise ValueError("the model has weights that are NaN or infinite")


def n_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def device_of(model: nn.Module) -> torch.device:
    tensor = next(chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if tensor is None else tensor.device


def dtype_of(model: nn.Module) -> torch.dtype:
    """Return the real dtype in which a model takes its input."""
    tensors = chain(model.parameters(), model.buffers())
    dtypes = (t.dtype.to_real() for t in tensors if t.is_floating_point() or t.is_complex())
    return next(dtypes, torch.get_default_dtype())


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside ``torch.compile``, data parallelism, or a ``Sequential`` of one."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif type(model) is nn.Sequential and len(model) == 1:
            model = model[0]
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the modules that a model applies in turn, without those that only reshape."""
    model = unwrapped(model)
    if inspect.getattr_static(model, "forward") is nn.Sequential.forward:
        return [layer for child in model.children() for layer in layers_of(child)]
    return [] if isinstance(model, nn.Flatten | nn.Unflatten | nn.Identity) else [model]


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Switch to training or eval mode, then give each submodule its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def frozen_norms(model: nn.Module) -> list[nn.Module]:
    """Return the norms whose running statistics must not move.

    A norm is frozen if its parameters are, or if it is in eval mode while the model is not. A model
    in eval mode, as ``load`` returns it, says nothing about its norms.
    """
    is_training = unwrapped(model).training
    return [
        norm
        for norm in model.modules()
        if getattr(norm, "track_running_stats", False)
        and (
            (is_training and not norm.training)
            or {parameter.requires_grad for parameter in norm.parameters()} == {False}
        )
    ]


@contextmanager
def in_training(model: nn.Module) -> Iterator[None]:
    """Switch to training mode, except for the norms that are frozen."""
    frozen = frozen_norms(model)
    with in_mode(model, True):
        for norm in frozen:
            norm.eval()
        yield
