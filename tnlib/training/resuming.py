"""Describes the data and settings of a run, so that no other run goes on from its checkpoint."""

import inspect
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from tnlib import checkpoint
from tnlib.checkpoint import files
from tnlib.checkpoint.attachments import plain
from tnlib.errors import CheckpointError
from tnlib.modules import dtype_of, frozen_norms
from tnlib.rpn import Interdependence
from tnlib.training.batches import checksum, tensors_of
from tnlib.training.data import Source, Tensors
from tnlib.training.distributed import World
from tnlib.training.rng import repeatable

Settings = dict[str, object]
BY_DEVICE = ("capturable", "foreach", "fused")  # How an optimizer computes, and not what.
_INCIDENTAL = (*BY_DEVICE, "last_epoch", "optimizer")


class Saved(NamedTuple):
    """A run's checkpoint, and its content."""

    path: files.PathLike
    header: dict[str, Any]
    weights: dict[str, Tensor]
    state: dict[str, Any]

    def check_same_run(self, model: nn.Module, settings: Settings) -> None:
        """Raise unless it is of this architecture, these data and these settings."""
        state = self.state
        theirs = {**state["shape"], "seed": state["seed"], **state.get("settings", {})}
        found = "; ".join(islice(_differences(theirs, settings), 8))
        if found := checkpoint.first_difference(self.header, model) or found:
            raise CheckpointError(
                f"{self.path} is from another run ({found}); name another checkpoint, and to start "
                "from these weights, use tnlib.load"
            )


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
    return Saved(path, *checkpoint.read_run(path))


def _differences(saved: object, own: object, name: str = "") -> Iterator[str]:
    """Name the settings that differ. One that either side lacks, as an older file does, agrees."""
    if isinstance(saved, dict) and isinstance(own, dict):
        for key in (key for key in saved if key in own):
            yield from _differences(saved[key], own[key], f"{name} {key}".strip())
    elif isinstance(saved, list) and isinstance(own, list) and len(saved) == len(own):
        for pair in zip(saved, own, strict=True):
            yield from _differences(*pair, name)
    elif saved != own:
        yield f"{name}: {saved!s:.80} in the file, but {own!s:.80} now"


def of_recipe(model: nn.Module, optimizer: Optimizer, arguments: Settings) -> Settings:
    """Describe the arguments of ``fit``, what is trained, and the optimizer as it started."""
    groups = []
    for group in optimizer.param_groups:
        own = {name: group.get(name) for name in optimizer.defaults}
        own["lr"] = group.get("initial_lr", group["lr"])
        if isinstance(arguments["scheduler"], lr_scheduler.ReduceLROnPlateau):
            own["lr"] = optimizer.defaults.get("lr")
        if "max_momentum" in group:  # A cyclic scheduler moves it.
            own |= {"betas": None, "momentum": group["max_momentum"]}
        groups.append({"class": type(optimizer).__name__, **own, "tensors": len(group["params"])})
    frozen = [plain(name) for name, it in model.named_parameters() if not it.requires_grad]
    fixed = frozen_norms(model)
    frozen += [plain(name) for name, module in model.named_modules() if module in fixed]
    found = {**arguments, "dtype": str(dtype_of(model)), "frozen": frozen, "optimizer": groups}
    return {name: _described(value) for name, value in found.items()}


def of_weights(model: nn.Module) -> str:
    return f"checksum {checksum(it.detach() for it in model.parameters()):08x}"


def of_graphs(model: nn.Module) -> str:
    """Describe the edges and matrices that the model was given, which resuming would replace."""
    parts = [it for it in model.modules() if isinstance(it, Interdependence)]
    return f"checksum {checksum(it for part in parts for it in part.buffers(recurse=False)):08x}"


def _described(value: object) -> Any:
    """Return a loss, transform or scheduler as JSON: its name, and the arguments that it shows."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return _described(value.tolist())
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, dict):
        return {str(name): _described(it) for name, it in value.items() if name not in _INCIDENTAL}
    if isinstance(value, partial):
        return _described([value.func, value.args, value.keywords])
    if isinstance(value, nn.Sequential):
        return _described(list(value))
    kind = type(value)
    # The attributes of other classes may be a state that has moved on.
    if not is_dataclass(kind) and not kind.__module__.startswith(("torch.", "torchvision.")):
        return getattr(value, "__name__", kind.__name__)
    arguments = {name: getattr(value, name, None) for name in inspect.signature(kind).parameters}
    kept = {name: it for name, it in arguments.items() if not isinstance(it, nn.Parameter)}
    return {"class": kind.__name__, **_described(kept)}


def of_data(source: Source, held_out: Source | None, world: World, resume: bool) -> Settings:
    """Describe the samples of all processes. Those that they have in common count once."""
    own: Settings = {
        "samples": source.n_samples,
        "data": _checksums(source, resume),
        "validation": held_out and _checksums(held_out, resume),
    }
    own["sample weights"] = (
        None if source.weights is None else f"checksum {checksum([source.weights]):08x}"
    )
    found = {name: world.gathered(value) for name, value in own.items()}
    settings = {name: it[0] if it.count(it[0]) == len(it) else it for name, it in found.items()}
    return {**settings, "random generators": [type(it).__name__ for it in source.generators]}


def _checksums(source: Source, resume: bool) -> Settings:
    """Return checksums of the inputs and targets. What differs from pass to pass has none."""

    def read(n_batches: int | None) -> tuple[int, int]:
        inputs = targets = 0
        with repeatable(source.generators):
            for x, y in islice(source.peek(), n_batches):
                inputs = checksum(tensors_of((x, None)), inputs)
                targets = targets if y is None else checksum([y], targets)
        return inputs, targets

    sums = first = again = read(None)
    if source.has_persistent_workers:
        again = read(None)
    elif not isinstance(source, Tensors):
        first, again = read(1), read(1)
    if resume and source.has_persistent_workers and first != again:
        raise ValueError(
            "a run cannot be resumed exactly with this DataLoader, as its persistent workers draw "
            "random numbers that no checkpoint can hold; give it persistent_workers=False"
        )
    names = zip(("inputs", "targets"), sums, first, again, strict=True)
    return {name: f"checksum {total:08x}" for name, total, a, b in names if a == b}
