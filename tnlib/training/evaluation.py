"""Measures a model on data, and keeps the figures of a run."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode

from tnlib.devices import DeviceLike, usable
from tnlib.errors import TrainingError
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.modules import device_of, has_finite_weights, in_mode
from tnlib.sizes import positive
from tnlib.training.batches import Batch, Inputs, call, joined, length, moved, parts, row_shapes
from tnlib.training.data import DataLike, Source, as_source
from tnlib.training.distributed import ALONE, Share, World, shares
from tnlib.training.pretrained import n_tokens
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


@dataclass(repr=False)
class History:
    """One entry for each epoch. A list stays empty if its figure does not apply.

    Attributes:
        loss: The mean training loss, as measured during the epoch.
        accuracy: The training accuracy, likewise.
        val_loss: The loss on the validation data after the epoch.
        val_accuracy: The accuracy on it.
        seen_loss: Takes the place of ``val_loss`` if the model has been trained on that data.
        seen_accuracy: Likewise for ``val_accuracy``.
        lr: The learning rate of the first parameter group at the epoch's last step.
        seconds: The time that the epoch took.
        best_epoch: With validation, the index of the epoch that did best.
        stopped_early: Whether ``patience`` ran out.
    """

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    val_accuracy: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    stopped_early: bool = False
    seen_loss: list[float] = field(default_factory=list)
    seen_accuracy: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.loss)

    def add(self, trained: Evaluation, validated: Evaluation | None, is_seen: bool = False) -> None:
        """Append one epoch's results."""
        for prefix, result in (("", trained), ("seen_" if is_seen else "val_", validated)):
            for name in ("loss", "accuracy"):
                if (value := getattr(result, name, None)) is not None:
                    getattr(self, prefix + name).append(value)

    def latest(self) -> str:
        """Return the last epoch's figures as text."""
        names = ("loss", "accuracy", "val_loss", "val_accuracy", "seen_loss", "seen_accuracy")
        return ", ".join(
            f"{name}={values[-1]:.4g}" for name in names if (values := getattr(self, name))
        )

    def __repr__(self) -> str:
        return f"History({len(self)} epochs in {sum(self.seconds):.1f} s: {self.latest()})"


class Tally:
    """Sums losses and correct answers, without waiting for the device until the end."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.batches: list[tuple[Tensor, Tensor, int, float | Tensor]] = []
        self.n_judged: Tensor | int = 0

    def add(self, loss: Tensor, right: Tensor, y: Tensor | None, count: int, weight: float) -> None:
        """Take the figures of ``count`` samples, whose mean loss has this weight in the whole."""
        if count:
            judged = self.task.n_judged(y, count)
            self.batches.append((loss, right, count, judged if self.task.positions else weight))
            self.n_judged += judged

    def result(self, world: World = ALONE) -> Evaluation:
        own: list[float] = [0] * 5
        if self.batches:
            losses, corrects, counts, weights = zip(*self.batches, strict=True)
            terms = torch.stack(losses).cpu().flatten() * torch.tensor(weights, dtype=torch.float64)
            sums = terms.sum(), sum(weights), torch.stack(corrects).sum(), sum(counts)
            own = [*map(float, sums), float(self.n_judged)]
        loss, weight, correct, count, judged = map(sum, zip(*world.gathered(own), strict=True))
        accuracy = correct / max(1, judged) if self.task.has_accuracy else None
        return Evaluation(loss / weight if weight else math.nan, accuracy, int(count))


def measure(
    model: nn.Module, source: Source, task: Task, world: World = ALONE, batch_size: int = BATCH_SIZE
) -> Evaluation:
    """Evaluate, with the samples shared among the processes of ``world``.

    A user's loss need not be a mean of its batches' losses, so its outputs are held and joined.
    """
    tally, size, is_cut = Tally(task), 0, False
    held: dict[object, list[Batch]] = {}

    def flush(is_part: bool) -> None:
        for x, y in map(joined, held.values()):
            (output,), count = parts(x), length(x)
            loss, weight = _as_part(task, output, y) if is_part else (task.loss(output, y), count)
            tally.add(loss, task.n_correct(output, y), y, count, weight)
        held.clear()

    with torch.no_grad(), in_mode(model, False):
        own = shares(source, world, task.within_memory(batch_size), task.check)
        for output, y, count in _outputs(model, (taught(it, task) for it in own), world):
            is_a_mean = task.custom is None or task.teacher is not None
            if is_a_mean or output.shape[:1] != (count,):  # A model may return its loss.
                tally.add(task.loss(output, y), task.n_correct(output, y), y, count, count)
                continue
            if size > _MOST_OUTPUTS:
                size, is_cut = 0, True
                flush(True)
            held.setdefault(row_shapes((output, y)), []).append((output, y))
            size += output.numel()
        flush(is_cut or len(held) > 1)
    return tally.result()


def taught(share: Share, task: Task) -> Share:
    """Give a batch its targets, if a teacher provides them."""
    return share._replace(y=task.teacher(share.x)) if task.teacher else share


def _outputs(
    model: nn.Module, own: Iterator[Share], world: World
) -> Iterator[tuple[Tensor, Tensor | None, int]]:
    """Yield outputs with their targets, and their number of samples, from every process."""
    for x, y, count, _ in own:
        output = call(model, x)
        if world.size == 1:
            yield output, y, count
            continue
        for batch, n in world.gathered((moved((output, y), "cpu"), count)):
            if n:
                theirs, targets = moved(batch, output.device)
                yield parts(theirs)[0], targets, n


class _Denominator(TorchFunctionMode):
    """Notes what torch's losses of labels divide by: the weights of the labels that count."""

    def __init__(self, default: float) -> None:
        self.value = default

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in (cross_entropy, nll_loss) and not args[1].is_floating_point():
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
    if device is not None and torch.empty(0, device=usable(device)).device != device_of(model):
        model = copy.deepcopy(model).to(device)
    source = as_source(data, model, positive("batch_size", batch_size))
    result = measure(model, source, infer_task(model, source, loss, task), ALONE, batch_size)
    if math.isnan(result.loss):
        raise TrainingError(f"the loss is NaN. {likely_cause(model, source.sample(BATCH_SIZE)[0])}")
    return result


def likely_cause(model: nn.Module, x: Inputs, step: int = 0) -> str:
    """Return a sentence on what probably made the outputs at this step non-finite or zero."""
    if not has_finite_weights(model):
        return "Some of the model's weights are NaN or infinite."
    largest = 0 if n_tokens(x) else max(float(part.abs().max()) for part in parts(x))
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
