"""Checkpoints of a run: a model file that also holds all that training needs to go on."""

import inspect
import random
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from tnlib import checkpoint
from tnlib.checkpoint import files
from tnlib.checkpoint.attachments import plain
from tnlib.errors import CheckpointError
from tnlib.modules import dtype_of, frozen_norms
from tnlib.training.batches import Batch, checksum, parts
from tnlib.training.data import Source, Tensors
from tnlib.training.distributed import World
from tnlib.training.rng import repeatable, set_states, state_of

Settings = dict[str, Any]
BY_DEVICE = ("capturable", "foreach", "fused")  # How an optimizer computes, and not what.
_INCIDENTAL = (*BY_DEVICE, "last_epoch", "optimizer")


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


def described(value: Any) -> Any:
    """Return a loss, transform or scheduler as JSON: its name, and the arguments that it shows."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return described(value.tolist())
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, dict):
        return {str(name): described(it) for name, it in value.items() if name not in _INCIDENTAL}
    if isinstance(value, partial):
        return described([value.func, value.args, value.keywords])
    if isinstance(value, nn.Sequential):
        return described(list(value))
    kind = type(value)
    # The attributes of other classes may be a state that has moved on.
    if not is_dataclass(kind) and not kind.__module__.startswith(("torch.", "torchvision.")):
        return getattr(value, "__name__", kind.__name__)
    arguments = {name: getattr(value, name, None) for name in inspect.signature(kind).parameters}
    kept = {name: it for name, it in arguments.items() if not isinstance(it, nn.Parameter)}
    return {"class": kind.__name__, **described(kept)}


def of_weights(model: nn.Module, optimizer: Optimizer, scheduler: Any) -> Settings:
    """Describe what is trained, and the optimizer as it started, even if it has stepped since."""
    groups = []
    for group in optimizer.param_groups:
        own = {name: group.get(name) for name in optimizer.defaults}
        own["lr"] = group.get("initial_lr", group["lr"])
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            own["lr"] = optimizer.defaults.get("lr")
        if "max_momentum" in group:  # A cyclic scheduler moves it.
            own |= {"betas": None, "momentum": group["max_momentum"]}
        groups.append({"class": type(optimizer).__name__, **own, "tensors": len(group["params"])})
    frozen = [plain(name) for name, it in model.named_parameters() if not it.requires_grad]
    fixed = frozen_norms(model)
    norms = [plain(name) for name, module in model.named_modules() if module in fixed]
    dtype = str(dtype_of(model))
    return {"dtype": dtype, "frozen": frozen + norms, "optimizer": described(groups)}


def of_data(source: Source, held_out: Source | None, world: World) -> Settings:
    """Describe the samples of all processes. Those that they have in common count once."""
    own = {
        "samples": source.n_samples,
        "data": _checksums(source),
        "validation": _checksums(held_out),
    }
    found = {name: world.gathered(value) for name, value in own.items()}
    settings = {name: it[0] if it.count(it[0]) == len(it) else it for name, it in found.items()}
    return {**settings, "random generators": [type(it).__name__ for it in source.generators]}


def _checksums(source: Source | None) -> Settings | None:
    """Return checksums of the inputs and targets. What differs from pass to pass has none."""
    if source is None:
        return None

    def added(sums: tuple[int, int], batch: Batch) -> tuple[int, int]:
        return checksum(parts(batch[0]), sums[0]), checksum([batch[1]], sums[1])

    with repeatable(source.generators):
        batches = source.peek()
        sums = first = added((0, 0), next(batches))
        for batch in batches:
            sums = added(sums, batch)
    again = first
    if not isinstance(source, Tensors):
        with repeatable(source.generators):
            again = added((0, 0), next(source.peek()))
    names = zip(("inputs", "targets"), sums, first, again, strict=True)
    return {name: f"checksum {total:08x}" for name, total, a, b in names if a == b}


def differences(saved: Any, own: Any, name: str = "") -> Iterator[str]:
    """Name the settings that differ. One that either side lacks, as an older file does, agrees."""
    if isinstance(saved, dict) and isinstance(own, dict):
        for key in (key for key in saved if key in own):
            yield from differences(saved[key], own[key], f"{name} {key}".strip())
    elif isinstance(saved, list) and isinstance(own, list) and len(saved) == len(own):
        for pair in zip(saved, own, strict=True):
            yield from differences(*pair, name)
    elif saved != own:
        yield f"{name}: {saved!s:.80} in the file, but {own!s:.80} now"
