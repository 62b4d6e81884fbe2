"""Saving and loading models."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.checkpoint import architecture, files
from tnlib.checkpoint.files import PathLike
from tnlib.devices import DeviceLike, usable
from tnlib.errors import CheckpointError
from tnlib.models import MPOLinear

TRAINING_PREFIX = "training/"  # Of the tensors that fit keeps beside the model's.
_BAD_CONTENT = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)


def _blank(description: Any) -> nn.Module:
    with torch.device("meta"):
        return architecture.build(description)


def model_header(model: nn.Module) -> dict[str, Any]:
    """Return the part of a file's header that describes the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    header: dict[str, Any] = {"class": type(model).__name__, "architecture": None}
    try:
        description = architecture.describe(model)
        _blank(description).load_state_dict(model.state_dict(), assign=True)
        header["architecture"] = description
    except architecture.Undescribable as error:
        header["reason"] = str(error)
    except (RuntimeError, ValueError, LookupError):
        header["reason"] = "parts that were changed after it was built"
    layers = [(name, m) for name, m in model.named_modules() if name and type(m) is MPOLinear]
    header["tensorized"] = {name: layer.config() for name, layer in layers}
    header["frozen"] = [name for name, p in model.named_parameters() if not p.requires_grad]
    return header


def model_state(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of a file that belong to the model."""
    return {name: t for name, t in tensors.items() if not name.startswith(TRAINING_PREFIX)}


def save(model: nn.Module, path: PathLike) -> None:
    """Write a model to one safetensors file. If that fails, an older file stays whole.

    tnlib's models and torch's common layers are saved with their architecture. Of any other
    module only the weights are, and ``load`` needs ``into=``.
    """
    files.write(path, model_header(model), model.state_dict())


def load(path: PathLike, device: DeviceLike = None, *, into: nn.Module | None = None) -> nn.Module:
    """Return the model in a file, in eval mode. No code from the file runs.

    Args:
        path: A file from ``save``, or a checkpoint of ``fit``.
        device: Where to put the model. By default the CPU, or wherever ``into`` is.
        into: A module to fill, built with the original arguments. Pruned bonds are resized,
            and linear layers that were tensorized are replaced. If the file does not fit, the
            module stays unchanged.
    """
    target = None if device is None else usable(device)
    header, tensors = files.read(path)
    state = model_state(tensors)
    model = (
        _rebuilt(path, header, state)
        if into is None
        else fill(path, into, state, header.get("tensorized"))
    )
    return (model if target is None else model.to(target)).eval()


def fill(
    path: PathLike, model: nn.Module, state: Mapping[str, Tensor], tensorized: Any = None
) -> nn.Module:
    """Load a state dict whole or not at all, by trying it on a copy first."""
    for target in (copy.deepcopy(model), model):
        try:
            for name, config in (tensorized or {}).items():
                _tensorize_layer(target, name, config)
            target.load_state_dict(state)
        except _BAD_CONTENT as error:
            raise CheckpointError(f"{path} does not fit this model: {_one_line(error)}") from error
    return model


def _tensorize_layer(model: nn.Module, name: str, config: dict[str, Any]) -> None:
    layer = model.get_submodule(name)
    if isinstance(layer, nn.Linear) and layer.weight.shape == (
        config["out_features"],
        config["in_features"],
    ):
        smallest = MPOLinear(**{**config, "rank": 1})  # type: ignore[arg-type]
        model.set_submodule(name, smallest.to(layer.weight))


def _rebuilt(path: PathLike, header: dict[str, Any], state: dict[str, Tensor]) -> nn.Module:
    if header.get("architecture") is None:
        raise CheckpointError(
            f"{path} holds the weights of a {header.get('class')}, which tnlib cannot build "
            f"because it has {header.get('reason')}; build it, and call load(path, into=model)"
        )
    try:
        # On the meta device the declared sizes cost nothing until the stored tensors confirm them.
        model = _blank(header["architecture"])
        model.load_state_dict(state, assign=True)
        for name in header["frozen"]:
            model.get_parameter(name).requires_grad_(False)
    except _BAD_CONTENT as error:
        raise CheckpointError(f"{path} describes no valid model: {_one_line(error)}") from error
    return model


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:500]
