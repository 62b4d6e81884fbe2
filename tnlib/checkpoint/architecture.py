"""Describes modules as JSON, and builds them again from a fixed list of classes."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from functools import cache

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from tnlib import embeddings, models, rpn
from tnlib.arguments import arguments_of
from tnlib.checkpoint.attachments import uncompiled
from tnlib.checkpoint.files import Json, decode, encode
from tnlib.graph import TensorNetwork
from tnlib.rpn.parts import Processing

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
    for prefix, package in {"embeddings": embeddings, "models": models, "rpn": rpn}.items():
        for name, kind in inspect.getmembers(package, inspect.isclass):
            if issubclass(kind, nn.Module) and kind.__module__.startswith("tnlib."):
                found[f"{prefix}.{name}"] = kind
    return found


def saved_arguments(module: nn.Module) -> dict[str, object]:
    """Like ``arguments_of``, but a network may write ``config()`` instead of declaring them."""
    if isinstance(module, TensorNetwork) and callable(config := getattr(module, "config", None)):
        return config()
    found = arguments_of(module).items()
    return {name: it.arguments() if isinstance(it, Processing) else it for name, it in found}


def _without_defaults(kind: type, arguments: dict[str, object]) -> dict[str, object]:
    """Leave out torch's default flags, so that an older torch, which may lack them, opens a file."""
    parameters = inspect.signature(kind).parameters.values()
    defaults = [(p.name, p.default) for p in parameters if isinstance(p.default, bool | str)]
    return dict(pair for pair in arguments.items() if pair not in defaults)


def describe(model: nn.Module) -> Json:
    """Return the JSON form of a module. A module that occurs twice is stored once."""
    names = {kind: name for name, kind in _classes().items()}
    seen: dict[nn.Module, int] = {}

    def each(values: Mapping[str, object]) -> Json:
        return {name: encode(value, other) for name, value in values.items()}

    def other(value: object) -> Json:
        if isinstance(value, torch.Tensor):  # Its values are in the state dict.
            return {"empty": list(value.shape)}
        if isinstance(value, nn.ModuleList):
            return encode(list(value), other)
        module = uncompiled(value)
        kind = type_before_parametrizations(module)
        if kind not in names:
            raise Undescribable(f"a {kind.__name__}")
        if module in seen:
            return {"same": seen[module]}
        if kind is nn.Sequential:
            arguments = {"layers": {"dict": each(module._modules)}}
        elif names[kind].startswith("nn."):
            arguments = each(_without_defaults(kind, arguments_of(module)))
        else:
            arguments = each(saved_arguments(module))
        seen[module] = len(seen)
        return {"class": names[kind], "arguments": arguments}

    return other(model)


def build(description: Json) -> nn.Module:
    """Invert ``describe``. The weights are not meaningful."""
    built: list[nn.Module] = []

    def other(value: Json) -> object:
        if "empty" in value:
            return torch.empty(value["empty"])
        if "same" in value:
            return built[value["same"]]
        if value["class"] not in _classes():
            raise ValueError(f"the class {value['class']!r} is unknown; a newer tnlib may have it")
        kind, arguments = _classes()[value["class"]], decode({"dict": value["arguments"]}, other)
        if "device" in arguments:  # It would escape the meta device, and allocate.
            raise ValueError("an architecture cannot name a device")
        is_sequence = kind is nn.Sequential
        built.append(kind(OrderedDict(arguments["layers"])) if is_sequence else kind(**arguments))
        return built[-1]

    return decode(description, other)
