"""Measures a model on data."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.devices import DeviceLike, usable
from tnlib.errors import TrainingError
from tnlib.modules import device_of, in_mode
from tnlib.sizes import positive
from tnlib.training.cleaning import call, length
from tnlib.training.diagnosis import likely_cause
from tnlib.training.inference import infer_task
from tnlib.training.processes import World
from tnlib.training.sources import Source, as_source
from tnlib.training.tasks import Loss, Task, TaskName

BATCH_SIZE = 1024


@dataclass(frozen=True)
class Evaluation:
    """Means over all samples.

    Attributes:
        loss: Cross-entropy for classification and squared error for regression, unless given.
        accuracy: The share of correct labels, from 0 to 1. None unless the task is classification.
        n_samples: How many samples were measured.
    """

    loss: float
    accuracy: float | None
    n_samples: int

    @property
    def headline(self) -> str:
        """The accuracy, or else the loss, as text."""
        return f"loss {self.loss:.4g}" if self.accuracy is None else f"accuracy {self.accuracy:.2%}"

    @property
    def score(self) -> tuple[float, float]:
        """A key by which better is larger: accuracy, then loss."""
        return self.accuracy or 0.0, -self.loss


class Tally:
    """Sums losses and correct answers, without waiting for the device until the end."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device = task, device
        self.losses: list[Tensor] = []
        self.correct: list[Tensor] = []
        self.counts: list[int] = []

    def add(self, loss: Tensor, n_correct: Tensor, count: int) -> None:
        if count:
            self.losses.append(loss)
            self.correct.append(n_correct)
            self.counts.append(count)

    def result(self, world: World) -> Evaluation:
        sums = [0.0, 0.0, 0.0]
        if self.counts:
            losses = torch.stack(self.losses).cpu().double() @ torch.tensor(self.counts).double()
            sums = [float(losses), float(torch.stack(self.correct).sum()), sum(self.counts)]
        loss, correct, count = world.total(sums, self.device)
        return Evaluation(
            loss / count, correct / count if self.task.has_accuracy else None, int(count)
        )


def measure(
    model: nn.Module, source: Source, task: Task, world: World, batch_size: int = BATCH_SIZE
) -> Evaluation:
    """Evaluate, with the samples shared among the processes of ``world``."""
    tally = Tally(task, device_of(model))
    with torch.no_grad(), in_mode(model, False):
        for batch in source.batches(batch_size, check=task.check):
            (x, y), count = (batch, length(batch[0])) if source.is_sharded else world.share(batch)
            output = call(model, x)
            tally.add(task.loss(output, y), task.n_correct(output, y), count)
    return tally.result(world)


def on_device(model: nn.Module, device: DeviceLike) -> nn.Module:
    """Return the model, or a copy of it if it is on another device."""
    if device is None or torch.empty(0, device=usable(device)).device == device_of(model):
        return model
    return copy.deepcopy(model).to(device)


def evaluate(
    model: nn.Module,
    data: Any,
    *,
    task: TaskName | None = None,
    loss: Loss | None = None,
    batch_size: int = BATCH_SIZE,
    device: DeviceLike = None,
) -> Evaluation:
    """Return a model's loss and accuracy, measured in eval mode. The model stays as it is.

    Args:
        model: Any module.
        data: As for ``fit``.
        task: As for ``fit``.
        loss: ``loss(output, y)``, a mean over the batch. By default, as for ``fit``.
        batch_size: Samples per call. A ``DataLoader`` has its own.
        device: Where to compute. By default, where the model is.
    """
    model = on_device(model, device)
    source = as_source(data, model, positive("batch_size", batch_size))
    result = measure(model, source, infer_task(model, source, loss, task), World(), batch_size)
    if math.isnan(result.loss):
        raise TrainingError(f"the loss is NaN. {likely_cause(model, source.sample(BATCH_SIZE)[0])}")
    return result
