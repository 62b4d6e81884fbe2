"""Measures a model on data, and keeps the figures of a run."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode

from tnlib.devices import DeviceLike, usable
from tnlib.errors import TrainingError
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.modules import device_of, has_finite_weights, in_mode
from tnlib.training.batches import Batch, Inputs, call, joined, length, moved, parts, row_shapes
from tnlib.training.data import DataLike, Source, as_source, inputs_of
from tnlib.training.distributed import ALONE, Share, World, shares
from tnlib.training.pretrained import n_tokens
from tnlib.training.tasks import Loss, Task, TaskName, infer_task

Metrics = Mapping[str, Callable[..., Any]]  # Each maps all outputs and targets to a number.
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
        metrics: The value of each of your own metrics.
    """

    loss: float
    accuracy: float | None
    n_samples: int
    metrics: dict[str, float] = field(default_factory=dict, hash=False)

    @property
    def figures(self) -> dict[str, float]:
        """The loss, any accuracy, and the metrics, by their names."""
        accuracy = {} if self.accuracy is None else {"accuracy": self.accuracy}
        return {"loss": self.loss, **accuracy, **self.metrics}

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

    def __repr__(self) -> str:
        shown = [f"{name}={value:.4g}" for name, value in self.figures.items()]
        return f"Evaluation({', '.join(shown)}, n_samples={self.n_samples})"


class Tally:
    """Sums losses and correct answers, without waiting for the device until the end.

    For metrics, it keeps the outputs.
    """

    def __init__(self, task: Task, metrics: Metrics | None = None) -> None:
        self.task, self.metrics, self.kept = task, metrics or {}, list[Batch]()
        self.batches: list[tuple[Tensor, Tensor, int, float | Tensor, float | Tensor]] = []
        self.n_judged: Tensor | int = 0

    def add(self, loss: Tensor, right: Tensor, output: Tensor, share: Share, weight: float) -> None:
        """Take the figures of a batch, whose mean loss has this weight in the whole."""
        if not share.count:
            return
        y, weights = share.y, share.sample_weights
        judged = self.task.n_judged(y, share.count, weights)
        factor = judged if self.task.positions else weight
        self.batches.append(
            (loss, right, share.count, factor, factor if weights is None else weights.sum())
        )
        self.n_judged += judged
        if self.metrics:
            targets = y if y is None or self.task.positions else self.task.targets(output, y)
            self.kept.append(moved((output, targets), "cpu"))

    def result(self, world: World = ALONE) -> Evaluation:
        own: list[float] = [0] * 5
        if self.batches:
            losses, corrects, counts, factors, weights = zip(*self.batches, strict=True)
            scales = torch.tensor(factors, dtype=torch.float64, device="cpu")
            terms = torch.stack(losses).cpu().flatten() * scales
            sums = terms.sum(), sum(weights), torch.stack(corrects).sum(), sum(counts)
            own = [*map(float, sums), float(self.n_judged)]
        loss, weight, correct, count, judged = map(sum, zip(*world.gathered(own), strict=True))
        accuracy = correct / (judged or 1) if self.task.has_accuracy else None
        return Evaluation(
            loss / weight if weight else math.nan, accuracy, int(count), self._measured(world)
        )

    def _measured(self, world: World) -> dict[str, float]:
        if not self.metrics:
            return {}
        batches = [batch for own in world.gathered(self.kept) for batch in own]
        if len(set(map(row_shapes, batches))) > 1:
            raise ValueError(
                "metrics need all outputs at once, but they differ in shape; pad them alike"
            )
        output, y = joined(batches)
        return {name: float(metric(output, y)) for name, metric in self.metrics.items()}


def check_metrics(metrics: Metrics | None, task: Task, n_samples: int) -> None:
    """Raise unless these are named functions, and the outputs that they need can be kept."""
    if metrics is None:
        return
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise TypeError("metrics must be a dict from names to functions of (output, y)")
    if metrics and n_samples * task.width * (task.positions or 1) > _MOST_OUTPUTS:
        raise ValueError(
            f"metrics need all outputs at once, and those exceed {_MOST_OUTPUTS:,} numbers"
        )


def measure(
    model: nn.Module,
    source: Source,
    task: Task,
    world: World = ALONE,
    batch_size: int = BATCH_SIZE,
    metrics: Metrics | None = None,
) -> Evaluation:
    """Evaluate, with the samples shared among the processes of ``world``.

    A user's loss need not be a mean of its batches' losses, so its outputs are held and joined.
    """
    tally, size, is_cut = Tally(task, metrics), 0, False
    held: dict[object, list[Batch]] = {}

    def flush(is_part: bool) -> None:
        for x, y in map(joined, held.values()):
            (output,), count = parts(x), length(x)
            loss, weight = _as_part(task, output, y) if is_part else (task.loss(output, y), count)
            tally.add(loss, task.n_correct(output, y), output, Share(x, y, count), weight)
        held.clear()

    with torch.no_grad(), in_mode(model, False):
        own = shares(source, world, task.within_memory(batch_size), task.check)
        for share in _outputs(model, (taught(it, task) for it in own), world):
            (output,), (_, y, count, _, weights) = parts(share.x), share
            is_a_mean = task.custom is None or task.teacher is not None or task.is_weighted
            if is_a_mean or output.shape[:1] != (count,):  # A model may return its loss.
                loss = task.loss(output, y, weights=weights)
                tally.add(loss, task.n_correct(output, y, weights), output, share, count)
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


def _outputs(model: nn.Module, own: Iterator[Share], world: World) -> Iterator[Share]:
    """Yield the batches of every process, with the outputs in place of the inputs."""

    def on(share: Share, device: torch.device | str) -> Share:
        return Share._make(it.to(device) if isinstance(it, Tensor) else it for it in share)

    for share in own:
        share = share._replace(x=(output := call(model, share.x)))
        if world.size == 1:
            yield share
        else:
            yield from (
                on(it, output.device) for it in world.gathered(on(share, "cpu")) if it.count
            )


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
    metrics: Metrics | None = None,
    sample_weight: ArrayLike | None = None,
    batch_size: int | None = None,
    device: DeviceLike = None,
) -> Evaluation:
    """Return a model's loss and accuracy, measured in eval mode. The model stays as it is.

    Args:
        model: Any module.
        data: As for ``fit``.
        task: As for ``fit``.
        loss: ``loss(output, y)``, as for ``fit``. It gets all outputs at once, or if they differ
            in shape or are very many, in parts that count by their labels' weights.
        metrics: As for ``fit``.
        sample_weight: As for ``fit``.
        batch_size: Samples per call. By default 1,024, or all if the model mixes rows. A
            ``DataLoader`` has its own.
        device: Where to compute. By default, where the model is.

    Example:
        >>> import tnlib as tn
        >>> tn.evaluate(tn.rpn.mlp([64, 10]), tn.datasets.load("digits").test).n_samples
        360
    """
    model = _on_device(model, device)
    source = as_source(data, model, batch_size).weighted(sample_weight)
    settled = infer_task(model, source, loss, task)
    check_metrics(metrics, settled, source.n_samples)
    result = measure(model, source, settled, ALONE, batch_size or BATCH_SIZE, metrics)
    if math.isnan(result.loss):
        raise TrainingError(f"the loss is NaN. {likely_cause(model, source.sample(BATCH_SIZE)[0])}")
    return result


def predict(
    model: nn.Module, x: DataLike, *, batch_size: int | None = None, device: DeviceLike = None
) -> Tensor:
    """Return a model's outputs on the CPU, computed in eval mode and in batches.

    For a classifier they are logits, so ``.argmax(1)`` gives the labels.

    Args:
        model: Any module. It stays as it is.
        x: Inputs as for ``fit``, which are checked and converted in the same way. Any targets are
            ignored. The results are in the data's order.
        batch_size: As for ``evaluate``.
        device: As for ``evaluate``.

    Example:
        >>> import torch, tnlib as tn
        >>> tn.predict(tn.rpn.mlp([4, 3]), torch.rand(5000, 4)).shape
        torch.Size([5000, 3])
    """
    model = _on_device(model, device)
    source = inputs_of(x, model, batch_size)
    with torch.no_grad(), in_mode(model, False):
        outputs = [
            call(model, inputs).cpu() for inputs, _ in source.batches(batch_size or BATCH_SIZE)
        ]
    if len({it.shape[1:] for it in outputs}) > 1:
        raise ValueError("the outputs differ in shape from batch to batch; pad the batches alike")
    if (joint := torch.cat(outputs)).isnan().any():
        raise TrainingError(
            f"some outputs are NaN. {likely_cause(model, source.sample(BATCH_SIZE)[0])}"
        )
    return joint


def _on_device(model: nn.Module, device: DeviceLike) -> nn.Module:
    """Return the model, or a copy if it is on another device."""
    if device is not None and torch.empty(0, device=usable(device)).device != device_of(model):
        return copy.deepcopy(model).to(device)
    return model


def likely_cause(model: nn.Module, x: Inputs, step: int = 0) -> str:
    """Return a sentence on what probably made the outputs at this step non-finite or zero."""
    if not has_finite_weights(model):
        return "Some of the model's weights are NaN or infinite."
    largest = 0 if n_tokens(x) else max(float(part.abs().nan_to_num().max()) for part in parts(x))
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
