"""Checkpoints of a run: a model file that also holds all that training needs to go on."""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tnlib import checkpoint
from tnlib.checkpoint import TRAINING_PREFIX, files
from tnlib.errors import CheckpointError
from tnlib.training.randomness import set_states, state_of
from tnlib.training.settings import Settings, differences


class Saved(NamedTuple):
    """The content of a run's checkpoint."""

    header: dict[str, Any]
    weights: dict[str, Tensor]
    state: dict[str, Any]


def random_state(device: torch.device, own: Sequence[Any]) -> dict[str, Any]:
    """Return the state of the generators that dropout, augmentation and a loader's ``own`` order use."""
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "kind": device.type}
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    return {**state, "numpy": np.random.get_state(), "own": [state_of(it) for it in own]}


def restore_random_state(state: dict[str, Any], device: torch.device, own: Sequence[Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if state["kind"] == device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state["device"], device)
    if "own" in state:
        set_states(own, state["own"])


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
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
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
    tensors = checkpoint.model_state(model.state_dict())
    header = {**checkpoint.model_header(model), "training": _encode(state, tensors)}
    files.write(path, header, tensors)


def read(path: files.PathLike | None, resume: bool) -> Saved | None:
    """Return the run to go on from, or None to start one."""
    if path is None:
        if resume:
            raise ValueError("resume=True needs checkpoint=path")
        return None
    if not files.target_of(path).exists():
        Path(path).expanduser().parent.mkdir(parents=True, exist_ok=True)  # Fails before an epoch.
        return None
    if not resume:
        raise FileExistsError(f"{path} exists; pass resume=True to go on from it, or remove it")
    header, tensors = files.read(path)
    if "training" not in header:
        raise CheckpointError(
            f"{path} is a model, but no checkpoint of fit; load it with tnlib.load"
        )
    return Saved(header, checkpoint.model_state(tensors), _decode(header["training"], tensors))


def check_same_run(
    path: files.PathLike, saved: Saved, model: nn.Module, settings: Settings
) -> None:
    """Raise unless a checkpoint is of this architecture, these data and these settings."""
    theirs = {
        **saved.state["shape"],
        "seed": saved.state["seed"],
        **saved.state.get("settings", {}),
    }
    found = checkpoint.first_difference(saved.header, model) or "; ".join(
        islice(differences(theirs, settings), 8)
    )
    if found:
        raise CheckpointError(
            f"{path} is from another run ({found}); name another checkpoint, and to start from "
            "these weights, use tnlib.load"
        )
