"""Describes modules as JSON, in two ways.

An *architecture* can be built again, from a fixed list of classes. An *outline* of any module can only
be compared, so that weights are never loaded into one that computes something else.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from tnlib import embeddings, models, rpn
from tnlib.arguments import arguments_of
from tnlib.checkpoint import attachments
from tnlib.checkpoint.files import Json, decode, encode
from tnlib.graph import TensorNetwork
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.rpn.parts import Processing

_TORCH_CLASSES = """
    AdaptiveAvgPool2d AvgPool2d BatchNorm1d BatchNorm2d CELU ConstantPad3d Conv1d Conv2d Dropout
    Dropout2d ELU Flatten GELU Identity LayerNorm LeakyReLU Linear LogSoftmax MaxPool2d Mish
    PReLU ReLU SELU SiLU Sequential Sigmoid Softmax Softplus Tanh Unflatten
"""
Outline = dict[str, dict[str, Json]]

# Arguments that loading overrides, or that do not change what a model computes in eval mode.
ADAPTABLE = (
    *("bond_dim", "rank", "fixed_gauge", "n_weights", "packed"),
    *("dropout", "inplace", "memory_budget", "momentum", "name"),
)
_FOLLOW_THE_HEAD = ("in_features", "out_features", "num_features")  # When its units are pruned.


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
    config = getattr(module, "config", None) if isinstance(module, TensorNetwork) else None
    found = (config() if callable(config) else arguments_of(module)).items()
    return {name: it.arguments() if isinstance(it, Processing) else it for name, it in found}


def _without_defaults(kind: type, arguments: dict[str, object]) -> dict[str, object]:
    """Leave out torch's default flags, so that an older torch, which may lack them, opens a file."""
    parameters = inspect.signature(kind).parameters.values()
    defaults = [(p.name, p.default) for p in parameters if isinstance(p.default, bool | str)]
    return dict(pair for pair in arguments.items() if pair not in defaults)


def describe(model: nn.Module) -> Json:
    """Return the architecture of a module. A module that occurs twice is stored once."""
    names = {kind: name for name, kind in _classes().items()}
    seen: dict[nn.Module, int] = {}

    def each(values: Mapping[str, object]) -> Json:
        return {name: encode(value, other) for name, value in values.items()}

    def other(value: object) -> Json:
        if isinstance(value, torch.Tensor):  # Its values are in the state dict.
            return {"empty": list(value.shape)}
        if isinstance(value, nn.ModuleList):
            return encode(list(value), other)
        module = attachments.uncompiled(value)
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


def outline(model: nn.Module) -> Outline:
    """Return the class, constructor arguments and hooks of each submodule, by its plain name."""
    entries: Outline = {}
    in_heads = {
        part for it in model.modules() if isinstance(it, rpn.RPNHead) for part in it.modules()
    }
    for path, module in attachments.named_modules(model):
        entry = entries.setdefault(path, {"hooks": []})
        entry["hooks"] += attachments.hook_names(module)
        if attachments.is_compiled(module):
            continue
        lazy = getattr(module, "cls_to_become", None)  # It learns its sizes from the file.
        entry["class"] = (lazy or type_before_parametrizations(module)).__name__
        entry["settings"] = {} if lazy else _settings(module)
        for name in _FOLLOW_THE_HEAD if module in in_heads else ():
            entry["settings"].pop(name, None)
        if isinstance(module, EmbeddedNetwork):
            entry["embedded"] = _embedded_values(module.embedding)
    return entries


def _settings(module: nn.Module) -> dict[str, Json]:
    try:
        settings = {**saved_arguments(module), "rewired": False}
    except ValueError:
        settings = {"rewired": True}
    if isinstance(module, TensorNetwork):
        settings["n_weights"] = sum(p.numel() for p in module.parameters(recurse=False))
    if isinstance(module, rpn.Reconciliation):
        settings["rank"] = settings.pop("r", None)
    if isinstance(module, nn.modules.dropout._DropoutNd):
        settings["dropout"] = settings.pop("p", None)
    return {name: _as_json(value) for name, value in settings.items()}


def _as_json(value: object) -> Json:
    """Keep numbers and text, and name all else. Submodules have entries of their own."""
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, np.generic | int | float | str | None):
        return value.item() if isinstance(value, np.generic) else value
    return "a module" if isinstance(value, nn.Module) else attachments.name_of(value)


def _embedded_values(embedding: Callable[[Tensor], Tensor] | None) -> list[float] | None:
    """Return a few values of an embedding that is a fixed function, whose name says little."""
    if embedding is None or isinstance(getattr(embedding, "__self__", embedding), nn.Module):
        return None
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            vectors = embedding(torch.tensor([[0.1, 0.4, 0.9]], device="cpu"))
        except RuntimeError:  # It uses tensors of another dtype or device.
            return None
    if vectors.requires_grad:
        return None
    return torch.view_as_real(vectors.to(torch.complex128)).flatten().tolist()


def difference(saved: Outline, own: Outline, ignored: Collection[str] = ()) -> str | None:
    """Name the first way in which a model's outline departs from a file's, if there is one."""
    for path in saved | own:
        theirs, ours = saved.get(path, {}), own.get(path, {})
        place = repr(path) if path else "the top module"
        classes = [entry.get("class", "missing") for entry in (theirs, ours)]
        if classes[0] != classes[1]:
            return f"{place} is {classes[0]} in the file, but {classes[1]} in the model"
        for hook in theirs["hooks"]:
            if theirs["hooks"].count(hook) > ours["hooks"].count(hook):
                return f"{place} has the hook {hook} in the file, but not in the model"
        for name, value in theirs["settings"].items():
            now = ours["settings"].get(name, value)  # Other releases keep other arguments.
            if name not in ignored and value != now and str(value) != str(now):  # NaN is not NaN.
                return f"{place} has {name}={value!s:.60} in the file, but {now!s:.60} in the model"
        a, b = theirs.get("embedded"), ours.get("embedded")
        if a and b and not (len(a) == len(b) and np.allclose(a, b, 1e-4, 1e-6, equal_nan=True)):
            return f"the embedding of {place} gives other values than the file's"
    return None
