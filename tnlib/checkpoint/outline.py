"""Outlines any module, so that weights are never loaded into one that computes something else.

An outline has an entry for each submodule: its class, the constructor arguments that it keeps in
attributes, and its hooks. Unlike an architecture, it cannot be built.
"""

from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from tnlib.checkpoint.architecture import saved_arguments
from tnlib.checkpoint.attachments import hook_names, is_compiled, name_of, named_modules
from tnlib.checkpoint.files import Json
from tnlib.graph import TensorNetwork
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.rpn import Reconciliation

Outline = dict[str, dict[str, Json]]

# Arguments that loading overrides, or that do not change what a model computes in eval mode.
ADAPTABLE = (
    *("bond_dim", "rank", "n_weights", "packed"),
    *("dropout", "inplace", "memory_budget", "momentum", "name"),
)


def outline(model: nn.Module) -> Outline:
    """Return the entry of each submodule, by its plain name."""
    entries: Outline = {}
    for path, module in named_modules(model):
        entry = entries.setdefault(path, {"hooks": []})
        entry["hooks"] += hook_names(module)
        if is_compiled(module):
            continue
        lazy = getattr(module, "cls_to_become", None)  # It learns its sizes from the file.
        entry["class"] = (lazy or type_before_parametrizations(module)).__name__
        entry["settings"] = {} if lazy else _settings(module)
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
    if isinstance(module, Reconciliation):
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
    return "a module" if isinstance(value, nn.Module) else name_of(value)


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
