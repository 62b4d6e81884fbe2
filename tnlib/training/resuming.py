"""Checkpoints of a run: a model file that also holds all that training needs to go on."""

import random
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tnlib import checkpoint
from tnlib.checkpoint import TRAINING_PREFIX, files
from tnlib.errors import CheckpointError


def random_state(device: torch.device) -> dict[str, Any]:
    """Return the state of the generators that dropout and augmentation draw from."""
    kind, keys, *rest = np.random.get_state()
    state = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    return {**state, "numpy": (kind, keys.tolist(), *rest), "kind": device.type}  # type: ignore[attr-defined]


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if state["kind"] == device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state["device"], device)


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        name = f"{TRAINING_PREFIX}{len(tensors)}"
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        items = [[_encode(key, tensors), _encode(item, tensors)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple):
        items = [_encode(item, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(
        f"a checkpoint cannot hold the {type(value).__name__} in this optimizer or scheduler"
    )


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    items = _decode(content, tensors)
    if kind == "tuple":
        return tuple(items)
    return Counter(dict(items)) if kind == "counter" else dict(items)


def write(path: files.PathLike, model: nn.Module, state: dict[str, Any]) -> None:
    tensors = dict(model.state_dict())
    header = {**checkpoint.model_header(model), "training": _encode(state, tensors)}
    files.write(path, header, tensors)


def read(path: files.PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the model's state dict, and the state of training."""
    header, tensors = files.read(path)
    if "training" not in header:
        raise CheckpointError(
            f"{path} is a model, but no checkpoint of fit; load it with tnlib.load"
        )
    return checkpoint.model_state(tensors), _decode(header["training"], tensors)
