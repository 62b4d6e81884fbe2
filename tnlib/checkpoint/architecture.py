"""Describes modules as JSON, and builds them again from a fixed list of classes."""

import inspect
from collections import OrderedDict
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from tnlib import embeddings, models, rpn
from tnlib.arguments import arguments_of
from tnlib.checkpoint.attachments import uncompiled
from tnlib.graph import TensorNetwork
from tnlib.rpn.processing import Processing

_TORCH_CLASSES = """
    AdaptiveAvgPool2d AvgPool2d BatchNorm1d BatchNorm2d CELU ConstantPad3d Conv1d Conv2d Dropout
    Dropout2d ELU Flatten GELU Identity LayerNorm LeakyReLU Linear LogSoftmax MaxPool2d Mish
    PReLU ReLU SELU SiLU Sequential Sigmoid Softmax Softplus Tanh Unflatten
"""


class Undescribable(Exception):
    """The module holds something that only its owner's code can build."""


@cache
def _classes() -> dict[str, type[nn.Module]]:
    found = {f"nn.{name}": getattr(nn, name) for name in _TORCH_CLASSES.split()}
    for package in (embeddings, models, rpn):
        for name, kind in vars(package).items():
            if (
                inspect.isclass(kind)
                and issubclass(kind, nn.Module)
                and kind.__module__.startswith("tnlib.")
            ):
                found[f"{package.__name__.removeprefix('tnlib.')}.{name}"] = kind
    return found


def saved_arguments(module: nn.Module) -> dict[str, Any]:
    """Like ``arguments_of``, but a network may write ``config()`` instead of declaring them."""
    if isinstance(module, TensorNetwork) and callable(config := getattr(module, "config", None)):
        return config()
    found = arguments_of(module).items()
    return {name: it.arguments() if isinstance(it, Processing) else it for name, it in found}


def _arguments(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, nn.Sequential):
        return {"layers": dict(module._modules)}
    found = saved_arguments(module)
    if type_before_parametrizations(module).__module__.startswith("torch."):
        # Leaving defaults out lets a file open under an older torch, which may lack those arguments.
        for name, parameter in inspect.signature(type(module)).parameters.items():
            if isinstance(parameter.default, bool | str) and found.get(name) == parameter.default:
                del found[name]
    return found


def describe(module: nn.Module) -> Any:
    """Return the JSON form of a module. A module that occurs twice is stored once."""
    names = {kind: name for name, kind in _classes().items()}
    seen: dict[nn.Module, int] = {}

    def encode(value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, torch.Tensor):  # Its values are in the state dict.
            return {"empty": list(value.shape)}
        if isinstance(value, tuple):
            return {"tuple": [encode(item) for item in value]}
        if isinstance(value, list | nn.ModuleList):
            return [encode(item) for item in value]
        if isinstance(value, dict):
            return {"dict": {name: encode(item) for name, item in value.items()}}
        value = uncompiled(value)
        kind = type_before_parametrizations(value)
        if kind not in names:
            raise Undescribable(f"a {kind.__name__}")
        if value in seen:
            return {"same": seen[value]}
        arguments = {name: encode(item) for name, item in _arguments(value).items()}
        seen[value] = len(seen)
        return {"class": names[kind], "arguments": arguments}

    return encode(module)


def build(description: Any) -> nn.Module:
    """Invert ``describe``. The weights are not meaningful."""
    built: list[nn.Module] = []

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "empty" in value:
            return torch.empty(value["empty"])
        if "tuple" in value:
            return tuple(decode(value["tuple"]))
        if "dict" in value:
            return {name: decode(item) for name, item in value["dict"].items()}
        if "same" in value:
            return built[value["same"]]
        if value["class"] not in _classes():
            raise ValueError(f"the class {value['class']!r} is unknown; a newer tnlib may have it")
        kind, arguments = _classes()[value["class"]], decode({"dict": value["arguments"]})
        if "device" in arguments:  # It would escape the meta device, and allocate.
            raise ValueError("an architecture cannot name a device")
        is_sequence = kind is nn.Sequential
        built.append(kind(OrderedDict(arguments["layers"])) if is_sequence else kind(**arguments))
        return built[-1]

    return decode(description)
