"""Keeps with a model what it is being trained for and on, and holds validation data against that."""

import warnings

from torch import nn

from tnlib.provenance import update_provenance
from tnlib.training.processes import World
from tnlib.training.seen import Sketch, Sketcher, overlaps, remember, seen_by
from tnlib.training.sources import Source
from tnlib.training.tasks import Task


def record(model: nn.Module, task: Task, source: Source, shards: list[Sketch]) -> None:
    """Note in a model's provenance that it has learnt from some data."""
    readings = source.clean.integers.readings
    integers = [readings.get(position) for position in range(max(readings, default=-1) + 1)]
    update_provenance(model, integers=integers or None)
    if task.name is not None:
        update_provenance(model, task=task.name)
    remember(model, *shards)


def sketch_of(source: Source) -> Sketch:
    sketcher = Sketcher()
    for x, _ in source.peek():
        sketcher.add(x)
    return sketcher.sketch()


def was_seen(model: nn.Module, data: Source) -> bool:
    """Return whether a model, or any part of it, is known to have been trained on some data."""
    sketch = sketch_of(data)
    return any(overlaps(seen_by(module), sketch) for module in model.modules())


def is_seen(model: nn.Module, held_out: Source | None, world: World) -> bool:
    """Return whether the model has been trained on the validation data, and if so, say so."""
    if held_out is None or not any(world.gathered(was_seen(model, held_out))):
        return False
    if world.is_main:
        warnings.warn(
            "the model has been trained on the validation data, so its figures are kept as "
            "seen_loss and seen_accuracy; give validation data that it has never seen",
            stacklevel=1,
        )
    return True
