"""Measures a model on data."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.devices import DeviceLike, usable
from tnlib.errors import TrainingError
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.modules import device_of, in_mode
from tnlib.sizes import positive
from tnlib.training.batches import Batch, Inputs, call, joined, moved, parts, row_shapes
from tnlib.training.data import Source, as_source
from tnlib.training.distributed import Share, World, shares
from tnlib.training.tasks import Loss, Task, TaskName, infer_task

BATCH_SIZE = 1024
_MOST_OUTPUTS = 2**26  # That are kept for one call of a user's loss.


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
        """A key by which better is larger: accuracy, then loss. A loss that is not finite is worst."""
        if not math.isfinite(self.loss):
            return -math.inf, -math.inf
        return self.accuracy or 0.0, -self.loss


class Tally:
    """Sums losses and correct answers, without waiting for the device until the end."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device = task, device
        self.losses: list[Tensor] = []
        self.correct: list[Tensor] = []
        self.counts: list[int] = []
        self.n_ignored: Tensor | int = 0

    def add(self, loss: Tensor, n_correct: Tensor, y: Tensor | None, count: int) -> None:
        if count:
            self.losses.append(loss)
            self.correct.append(n_correct)
            self.counts.append(count)
            self.n_ignored += self.task.n_ignored(y)

    def result(self, world: World) -> Evaluation:
        sums = [0.0, 0.0, 0.0]
        if self.counts:
            counts = torch.tensor(self.counts, dtype=torch.float64)
            losses = (torch.stack(self.losses).cpu().flatten() * counts).sum()
            sums = [float(losses), float(torch.stack(self.correct).sum()), sum(self.counts)]
        loss, correct, count, ignored = world.total([*sums, float(self.n_ignored)], self.device)
        accuracy = correct / max(1, count - ignored) if self.task.has_accuracy else None
        return Evaluation(loss / count, accuracy, int(count))


def measure(
    model: nn.Module, source: Source, task: Task, world: World, batch_size: int = BATCH_SIZE
) -> Evaluation:
    """Evaluate, with the samples shared among the processes of ``world``."""
    tally = Tally(task, device_of(model))
    with torch.no_grad(), in_mode(model, False):
        results = _outputs(model, shares(source, world, batch_size, task.check), world)
        for (output, y), count in results if task.custom is None else _in_one_piece(results):
            tally.add(task.loss(output, y), task.n_correct(output, y), y, count)
    return tally.result(World())


def _outputs(model: nn.Module, own: Iterator[Share], world: World) -> Iterator[tuple[Batch, int]]:
    """Yield outputs with their targets, and their number of samples, from every process."""
    for x, y, count, _ in own:
        output = call(model, x)
        if world.size == 1:
            yield (output, y), count
            continue
        for batch, n in world.gathered((moved((output, y), "cpu"), count)):
            if n:
                yield moved(batch, output.device), n


def _in_one_piece(results: Iterator[tuple[Batch, int]]) -> Iterator[tuple[Batch, int]]:
    """Join the batches of each shape. With class weights, a loss is no mean of its batches' losses."""
    held: dict[Any, list[Batch]] = {}
    size = 0
    for (output, y), count in results:
        if output.shape[:1] != (count,):  # Such as a model that returns its own loss.
            yield (output, y), count
            continue
        held.setdefault(row_shapes((output, y)), []).append((output, y))
        size += output.numel()
        if size > _MOST_OUTPUTS:
            yield from ((whole, len(whole[0])) for whole in map(joined, held.values()))
            held, size = {}, 0
    yield from ((whole, len(whole[0])) for whole in map(joined, held.values()))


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
        loss: ``loss(output, y)``, as for ``fit``. It gets all outputs at once, so that class weights
            count as they should.
        batch_size: Samples per call. A ``DataLoader`` has its own.
        device: Where to compute. By default, where the model is.
    """
    model = on_device(model, device)
    source = as_source(data, model, positive("batch_size", batch_size))
    result = measure(model, source, infer_task(model, source, loss, task), World(), batch_size)
    if math.isnan(result.loss):
        raise TrainingError(f"the loss is NaN. {likely_cause(model, source.sample(BATCH_SIZE)[0])}")
    return result


_STARTUP_STEPS = 2


def likely_cause(model: nn.Module, x: Inputs, step: int = 0) -> str:
    """Return a sentence on what probably made the outputs at this step non-finite or zero."""
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        return "Some of the model's weights are NaN or infinite."
    largest = max(float(part.abs().max()) for part in parts(x))
    if largest > 20:
        return f"The inputs reach {largest:.3g}; scale them to [0, 1]."
    if step >= _STARTUP_STEPS:
        return "The learning rate is probably too high; pass a smaller lr."
    if any(isinstance(module, EmbeddedNetwork) for module in model.modules()):
        return (
            "The initialization probably does not suit the embedding, so a long product of cores "
            "overflows or vanishes. Use the default init_method with embedding=..., or "
            "renormalize=True, and inputs in [0, 1]."
        )
    return "Check the model's initialization, and the scale of the inputs and targets."
