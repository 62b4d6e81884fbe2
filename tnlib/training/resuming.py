"""Checkpoints of a run: a model file that also holds all that training needs to go on."""

import random
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tnlib import checkpoint
from tnlib.checkpoint import files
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
    return Saved(*checkpoint.read_run(path))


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
