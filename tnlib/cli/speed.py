"""Times a training step, and chooses a device by that."""

import math

import torch
from torch import nn

from tnlib.checkpoint.attachments import copy_of
from tnlib.cli.inputs import Pair
from tnlib.devices import working_devices
from tnlib.provenance import TaskName
from tnlib.training import fit
from tnlib.training.distributed import current_world
from tnlib.training.optimization import default_batch_size

_STEPS = 8  # In an epoch. The first epoch is enough to compile kernels and capture a graph.


def seconds_per_step(
    model: nn.Module, data: Pair, device: torch.device, task: TaskName | None, batch_size: int
) -> float:
    """Return how long a step of ``fit`` takes on a copy of the model, once it is under way."""
    x, y = (part[: _STEPS * batch_size] for part in data)
    trial = copy_of(model).requires_grad_().to(device)
    with torch.random.fork_rng(devices=[]):
        history = fit(trial, (x, y), epochs=3, task=task, batch_size=batch_size, progress=False)
    return min(history.seconds[1:]) / math.ceil(len(x) / batch_size)


def fastest_device(
    model: nn.Module, data: Pair, task: TaskName | None, batch_size: int | None = None
) -> torch.device:
    """Return the device on which this model trains fastest. A lone CPU is not timed."""
    devices = list(working_devices())[::-1]  # The CPU wins if nothing works.
    if len(devices) == 1:
        return devices[0]
    size, world = batch_size or default_batch_size(model, len(data[0])), current_world()

    def seconds(device: torch.device) -> float:
        try:
            return seconds_per_step(model, data, device, task, size)
        except Exception:  # If the data is at fault, the command itself will say so.
            return math.inf

    times = list(map(seconds, devices))
    return world.from_main(lambda: devices[times.index(min(times))])
