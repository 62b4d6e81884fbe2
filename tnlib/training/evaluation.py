"""Measures a model on data."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tnlib.devices import DeviceLike, usable
from tnlib.errors import TrainingError
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.modules import device_of, in_mode
from tnlib.sizes import positive
from tnlib.training.batches import Batch, Inputs, call, joined, length, parts, row_shapes
from tnlib.training.data import DataLike, Source, as_source
from tnlib.training.distributed import ALONE, Share, World, shares
from tnlib.training.tasks import Loss, Task, TaskName, infer_task

BATCH_SIZE = 1024
_STARTUP_STEPS = 2  # Outputs that are useless by then are the start's fault.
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

    def __init__(self, task: Task) -> None:
        self.task = task
        self.batches: list[tuple[Tensor, Tensor, int, float]] = []
        self.n_ignored: Tensor | int = 0

    def add(
        self, loss: Tensor, correct: Tensor, y: Tensor | None, count: int, weight: float
    ) -> None:
        """Take the figures of ``count`` samples, whose mean loss has this weight in the whole."""
        if count:
            self.batches.append((loss, correct, count, weight))
            self.n_ignored += self.task.n_ignored(y)

    def result(self, world: World = ALONE) -> Evaluation:
        own: list[float] = [0] * 5
        if self.batches:
            losses, corrects, counts, weights = zip(*self.batches, strict=True)
            terms = torch.stack(losses).cpu().flatten() * torch.tensor(weights, dtype=torch.float64)
            sums = terms.sum(), sum(weights), torch.stack(corrects).sum(), sum(counts)
            own = [*map(float, sums), float(self.n_ignored)]
        loss, weight, correct, count, ignored = map(sum, zip(*world.gathered(own), strict=True))
        accuracy = correct / max(1, count - ignored) if self.task.has_accuracy else None
        return Evaluation(loss / weight if weight else math.nan, accuracy, int(count))


def measure(
    model: nn.Module, source: Source, task: Task, world: World = ALONE, batch_size: int = BATCH_SIZE
) -> Evaluation:
    """Evaluate, with the samples shared among the processes of ``world``."""
    tally = Tally(task)
    with torch.no_grad(), in_mode(model, False):
        results = _outputs(model, shares(source, world, batch_size, task.check), world)
        for output, y, count, is_part in results if task.custom is None else _joined(results):
            loss, weight = _as_part(task, output, y) if is_part else (task.loss(output, y), count)
            tally.add(loss, task.n_correct(output, y), y, count, weight)
    return tally.result()


class _Outputs(NamedTuple):
    output: Tensor
    y: Tensor | None
    n_samples: int
    is_part: bool = False  # Whether a user's loss gets the other outputs in other calls.


def _outputs(model: nn.Module, own: Iterator[Share], world: World) -> Iterator[_Outputs]:
    """Yield the outputs of every process."""
    for x, y, count, _ in own:
        output = call(model, x)
        if world.size == 1:
            yield _Outputs(output, y, count)
            continue
        for theirs, targets, n in world.gathered(
            (output.cpu(), y if y is None else y.cpu(), count)
        ):
            if n:
                yield _Outputs(theirs.to(output), y if targets is None else targets.to(y), n)


def _joined(results: Iterator[_Outputs]) -> Iterator[_Outputs]:
    """Join the batches of each shape, as a user's loss need not be a mean of its batches' losses."""
    held: dict[object, list[Batch]] = {}
    size, is_cut = 0, False

    def flushed() -> Iterator[_Outputs]:
        for output, y in map(joined, held.values()):
            yield _Outputs(parts(output)[0], y, length(output), is_cut or len(held) > 1)
        held.clear()

    for output, y, count, _ in results:
        if output.shape[:1] != (count,):  # Such as a model that returns its own loss.
            yield _Outputs(output, y, count)
            continue
        if size > _MOST_OUTPUTS:
            size, is_cut = 0, True
            yield from flushed()
        held.setdefault(row_shapes((output, y)), []).append((output, y))
        size += output.numel()
    yield from flushed()


class _Denominator(TorchFunctionMode):
    """Notes what torch's losses of labels divide by: the weights of the labels that count."""

    def __init__(self, default: float) -> None:
        self.value = default

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func in (functional.cross_entropy, functional.nll_loss)
            and not args[1].is_floating_point()
        ):
            labels, weight = args[1][args[1] != kwargs["ignore_index"]].long(), kwargs["weight"]
            self.value = len(labels) if weight is None else float(weight[labels].sum())
        return func(*args, **kwargs or {})


def _as_part(task: Task, output: Tensor, y: Tensor | None) -> tuple[Tensor, float]:
    """Return a user's loss of some outputs and its weight in the whole, if its halves agree to it."""

    def weighed(rows: slice) -> tuple[Tensor, float]:
        with _Denominator(len(output[rows])) as weight:
            loss = task.loss(output[rows], None if y is None else y[rows])
        return loss if weight.value else torch.zeros_like(loss), weight.value

    (loss, weight), half = weighed(slice(None)), len(output) // 2
    if half > 1:
        halves = [float(a) * b for a, b in map(weighed, (slice(half), slice(half, None)))]
        tolerance = max(1e-4, 8 * torch.finfo(loss.dtype).eps) * sum(map(abs, halves))
        if abs(sum(halves) - float(loss) * weight) > tolerance:
            raise ValueError(
                "the loss is no mean over the samples, so it needs all outputs at once, but they "
                f"differ in shape or exceed {_MOST_OUTPUTS:,} numbers; pad them alike, measure fewer "
                "samples, or give class weights to torch's cross_entropy"
            )
    return loss, weight


def on_device(model: nn.Module, device: DeviceLike) -> nn.Module:
    """Return the model, or a copy of it if it is on another device."""
    if device is None or torch.empty(0, device=usable(device)).device == device_of(model):
        return model
    return copy.deepcopy(model).to(device)


def evaluate(
    model: nn.Module,
    data: DataLike,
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
        loss: ``loss(output, y)``, as for ``fit``. It gets all outputs at once, or if they differ
            in shape or are very many, in parts that count by their labels' weights.
        batch_size: Samples per call. A ``DataLoader`` has its own.
        device: Where to compute. By default, where the model is.
    """
    model = on_device(model, device)
    source = as_source(data, model, positive("batch_size", batch_size))
    result = measure(model, source, infer_task(model, source, loss, task), ALONE, batch_size)
    if math.isnan(result.loss):
        raise TrainingError(f"the loss is NaN. {likely_cause(model, source.sample(BATCH_SIZE)[0])}")
    return result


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
