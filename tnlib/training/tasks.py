"""What a model's outputs mean, settled once for a data set, and the loss and accuracy that follow."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tnlib.errors import ShapeError, check_choice
from tnlib.modules import in_mode, layers_of, unwrapped
from tnlib.provenance import TaskName, provenance_of
from tnlib.training.batches import Inputs, call
from tnlib.training.data import Source, Tensors
from tnlib.training.distributed import ALONE, World
from tnlib.training.hints import hints_of
from tnlib.training.pretrained import IGNORED

Loss = Callable[..., Tensor]
_MOST_OUTPUTS = 2**26
_OF_LABELS = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)
_OF_BITS = (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits)
_OF_PROBABILITIES = (nn.BCELoss, functional.binary_cross_entropy)
_OF_VALUES = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
)


@dataclass(frozen=True)
class Task:
    """A kind of problem.

    Attributes:
        name: None if only the loss knows what the targets mean.
        shape: That of one sample's outputs.
        custom: The loss, if the user or the model gave one.
        converts: Whether targets of the outputs' size get their shape, and become floats.
        are_logits: Whether a classifier's single output is a logit, and not a probability.
        positions: For a label at each position of a sequence, its length in a first batch. ``shape``
            is then that of one position's outputs.
        teacher: Gives the targets of some inputs, if the data has none.
        is_weighted: Whether samples have weights, so that ``custom`` gives a loss for each.
    """

    name: TaskName | None
    shape: tuple[int, ...]
    custom: Loss | None = None
    converts: bool = True
    are_logits: bool = True
    positions: int = 0
    teacher: Callable[[Inputs], Tensor] | None = None
    is_weighted: bool = False

    @property
    def has_accuracy(self) -> bool:
        return self.name == "classification"

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def _are_labels(self, y: Tensor) -> bool:
        """Return whether each sample has the number of a class, and not a value for each output."""
        return self.has_accuracy and self.width > 1 and (y.numel() == len(y) or self.positions > 0)

    def _labelled(self, y: Tensor | None) -> Tensor | None:
        """Return which labels count, if the loss is one that can leave some out."""
        ignored = IGNORED if self.positions else getattr(self.custom, "ignore_index", None)
        return None if ignored is None or y is None or not self._are_labels(y) else y != ignored

    def check(self, y: Tensor | None) -> None:
        """Raise unless a batch's targets suit the task."""
        if y is None and self.name is not None:
            raise ValueError("the data has no targets; pass (x, y), or a loss that needs none")
        # Other tasks compare sizes in the loss, as they may vary by batch.
        if y is not None and self.has_accuracy and (problem := self.problem_with_classes(y)):
            raise problem

    def problem_with_classes(self, y: Tensor) -> ValueError | None:
        """Return the error that a classifier's targets deserve, if any."""
        width, y = self.width, y.flatten() if self.positions else y
        if y.is_complex() or y.numel() not in (len(y), len(y) * width):
            return ShapeError(
                f"to classify with {width} outputs, each sample needs a label or a one-hot row, "
                f"but its targets have the shape {tuple(y.shape[1:])} and dtype {y.dtype}"
            )
        if self._are_labels(y):
            y = y if (labelled := self._labelled(y)) is None else y[labelled]
            low, high = map(float, y.aminmax()) if y.numel() else (0, 0)
            if low >= 0 and high < width and not (y.is_floating_point() and y.frac().any()):
                return None
            return ValueError(
                f"the model has {width} outputs, so labels must be integers from 0 to {width - 1}, "
                f"but they run from {low:g} to {high:g}; number the classes with "
                "numpy.unique(y, return_inverse=True), or change the number of outputs"
            )
        rows = y.reshape(len(y), width)
        if ((rows == 0) | (rows == 1)).all() and (width == 1 or (rows.sum(1) == 1).all()):
            return None
        needed = "0 or 1" if width == 1 else "labels or one-hot rows"
        return ValueError(
            f"the task is classification, so targets must be {needed}, but some are not; for "
            "squared error, pass task='regression'"
        )

    def targets(self, output: Tensor, y: Tensor) -> Tensor:
        """Return targets as every loss gets them: int64 labels, or else shaped like the outputs."""
        if self._are_labels(y):
            return y.reshape(len(y)).long()
        if self.converts and y.numel() == output.numel() and not _is_transposed(y, output):
            y = y.reshape(output.shape)
            if not (y.is_floating_point() or y.is_complex()):
                return y.to(widened(output.dtype).to_real())
        return y.long() if y.dtype == torch.bool else y

    def loss(
        self, output: Tensor, y: Any, smoothing: float = 0.0, weights: Tensor | None = None
    ) -> Tensor:
        """Return the mean loss of a batch, each sample's times its weight if it has one.

        Labels may be smoothed towards the uniform.
        """
        if self.positions:  # A batch may have no label at all.
            logits = output.flatten(0, 1).to(widened(output.dtype))
            total = functional.cross_entropy(logits, y.flatten(), reduction="sum")
            return total / (y != IGNORED).sum().clamp(min=1)
        y = None if y is None else self.targets(output, y)
        if self.custom is None:
            output = output.to(widened(output.dtype))
            loss = self._default_loss(output, y, smoothing, "mean" if weights is None else "none")
        else:
            if y is not None and y.is_floating_point():
                output = output.to(widened(output.dtype))
            loss = self.custom(output, y)
            if self.is_weighted and loss.shape[:1] != output.shape[:1]:
                raise ShapeError(
                    "with sample_weight, the loss must be one for each sample, as with "
                    f"reduction='none', got {tuple(loss.shape)}"
                )
            if not self.is_weighted and loss.numel() != 1:
                raise ShapeError(f"the loss must be a mean over the batch, got {tuple(loss.shape)}")
        if weights is not None:
            loss = loss.reshape(len(weights), -1) * weights[:, None]
        return loss.mean() if self.is_weighted or weights is not None else loss

    def _default_loss(self, output: Tensor, y: Tensor, smoothing: float, reduction: str) -> Tensor:
        if not self.has_accuracy:
            if y.shape != output.shape:
                raise ShapeError(
                    f"each sample has outputs of shape {tuple(output.shape[1:])} and targets of "
                    f"{tuple(y.shape[1:])}, and the task is regression; make them match, or pass a "
                    "loss or task='classification'"
                )
            error = output - y
            squares = (error.abs() if error.is_complex() else error).square()
            return squares.mean() if reduction == "mean" else squares
        if self.width == 1:
            targets = y * (1 - smoothing) + smoothing / 2 if smoothing else y
            logits = output.real if self.are_logits else output.real.logit(1e-7)
            return functional.binary_cross_entropy_with_logits(
                logits, targets.to(logits), reduction=reduction
            )
        labels = y if y.ndim == 1 else y.argmax(1)
        return functional.cross_entropy(
            output.real, labels, label_smoothing=smoothing, reduction=reduction
        )

    def n_correct(self, output: Tensor, y: Any, weights: Tensor | None = None) -> Tensor:
        """Return the number of correct answers, or the sum of their samples' weights."""
        if not self.has_accuracy:
            return output.new_zeros((), dtype=torch.int64)
        correct = self._are_correct(output.detach().real, y)
        return (correct if weights is None else correct * weights).sum()

    def _are_correct(self, output: Tensor, y: Tensor) -> Tensor:
        if self.positions:
            return output.argmax(2) == y
        if self.width == 1:
            return (output.reshape(len(y)) > (0 if self.are_logits else 0.5)) == y.reshape(len(y))
        if not self._are_labels(y):
            return output.argmax(1) == y.reshape(output.shape).to(output).argmax(1)
        correct, labelled = output.argmax(1) == y.reshape(len(y)), self._labelled(y)
        return correct if labelled is None else correct & labelled.reshape(len(y))

    def n_judged(self, y: Tensor | None, count: int, weights: Tensor | None) -> Tensor | int:
        """Return how many answers count in a batch, or their weight: those with a label."""
        labelled = self._labelled(y)
        if weights is not None:
            return (weights if labelled is None else weights[labelled.flatten()]).sum()
        return count if labelled is None else labelled.sum()

    def within_memory(self, batch_size: int) -> int:
        """Return a batch size at which the outputs, such as a language model's, are not too many."""
        return min(batch_size, max(1, _MOST_OUTPUTS // max(1, self.width * (self.positions or 1))))


def widened(dtype: torch.dtype) -> torch.dtype:
    """Half precision would round the targets, and the sum over a batch."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _is_transposed(y: Tensor, output: Tensor) -> bool:
    """Return whether two tensors have the same axes in another order, which a reshape scrambles."""
    ours, theirs = ([size for size in it.shape if size != 1] for it in (y, output))
    return ours != theirs and sorted(ours) == sorted(theirs)


def check_task_name(name: TaskName | None) -> None:
    if name is not None:
        check_choice("task", name, TaskName)


def infer_task(
    model: nn.Module,
    source: Source,
    loss: Loss | None,
    name: TaskName | None = None,
    held_out: Source | None = None,
    world: World = ALONE,
) -> Task:
    """Return the task that is named, or else the model's, or else the one that the targets show.

    Targets in memory, and those of ``held_out``, are checked now. ``Source.batches`` checks the
    others as they come.
    """
    check_task_name(name)
    output, y = _first_outputs(model, source)
    are_logits = not (ends_in_sigmoid(model) or _is_among(loss, _OF_PROBABILITIES))
    task = Task(
        name,
        tuple(output.shape[1:]),
        loss,
        are_logits=are_logits,
        is_weighted=source.weights is not None,
    )
    suggested = hints_of(unwrapped(model)).suggested_loss
    if loss is None and name is None and suggested is not None:
        task = replace(task, custom=suggested, converts=False)
    elif loss is None and name != "regression" and _are_per_position(output, y):
        task, name = replace(task, shape=task.shape[1:], positions=task.shape[0]), "classification"
    elif y is None:
        name = name if loss else "regression"  # Which needs targets.
    elif name is None and loss:
        name = _with_own_loss(task, source, y, model)
    elif name is None:
        name = provenance_of(model).task or _shown(task, source, y)
    if len(names := set(world.gathered(name))) > 1:  # One shard may hold only the counts 0 and 1.
        name = "regression" if "regression" in names else None
    task = replace(task, name=name)
    if task.is_weighted and task.positions:
        raise ValueError(
            "sample_weight needs one target for each sample, not one for each position"
        )
    if task.has_accuracy and task.width > 1 and len(task.shape) > 1:
        raise ShapeError(f"to classify, a sample needs a row of outputs, not {task.shape}")
    _check(task, output, y, source if isinstance(source, Tensors) else None)
    if loss and y is not None and y.numel() == output.numel():
        task = replace(task, converts=not _needs_targets_as_given(loss, output, y))
    if held_out is not None:
        _check(task, *_first_outputs(model, held_out), held_out)
    return task


def _are_per_position(output: Tensor, y: Tensor | None) -> bool:
    are_labels = y is not None and y.dtype == torch.int64 and y.shape == output.shape[:2]
    return are_labels and output.ndim == 3 and output.shape[2] > 1


def ends_in_sigmoid(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.Sigmoid) for layer in layers_of(model)[-1:])


def _is_among(loss: Loss | None, losses: tuple[object, ...]) -> bool:
    return any(loss is it or type(loss) is it for it in losses)


def _first_outputs(model: nn.Module, source: Source) -> tuple[Tensor, Tensor | None]:
    x, y = source.sample(2)
    with torch.no_grad(), in_mode(model, False):
        return call(model, x), y


def _check(task: Task, output: Tensor, y: Tensor | None, whole: Source | None) -> None:
    for _, targets in whole.peek() if whole else [(output, y)]:
        task.check(targets)
    if task.custom is None:
        task.loss(output, y)  # It compares the shapes.


def _are_all_classes(task: Task, source: Source) -> bool:
    """Return whether every target of a data set is a label or a one-hot row."""
    classifying = replace(task, name="classification")
    is_row = task.width == 1 or len(task.shape) == 1
    problems = (y is None or classifying.problem_with_classes(y) for _, y in source.peek())
    return is_row and not any(problems)


def _shown(task: Task, source: Source, y: Tensor) -> TaskName:
    """Return the task of targets under the default loss. ``y`` is a few of them."""
    if task.width == 1 and y.is_floating_point():
        return "regression"
    is_one_each = y.numel() == len(y)
    if is_one_each and (y.dtype == torch.bool or task.width > 1) and len(task.shape) <= 1:
        return "classification"
    return "classification" if _are_all_classes(task, source) else "regression"


def _with_own_loss(task: Task, source: Source, y: Tensor, model: nn.Module) -> TaskName | None:
    """A loss may give targets any meaning, so name a task only where it is plain."""
    is_among, settled = partial(_is_among, task.custom), provenance_of(model).task
    is_one_each = y.numel() == len(y)
    if task.width > 1 and is_one_each and len(task.shape) == 1 and is_among(_OF_LABELS[:2]):
        return "classification"
    if settled == "regression" and not is_among(_OF_LABELS + _OF_BITS):
        return "regression"
    # One output might as well be a probability as a logit.
    may_classify = task.width > 1 or settled or is_among(_OF_BITS)
    if may_classify and _are_all_classes(task, source):
        return "classification"
    if is_among(_OF_VALUES):
        return "regression"
    are_counts = task.width == 1 and is_one_each and not y.is_floating_point()
    return "regression" if are_counts and not _are_all_classes(task, source) else None


def _needs_targets_as_given(loss: Loss, output: Tensor, y: Tensor) -> bool:
    """Try a loss on two made-up samples. One that squeezes its outputs needs flat targets."""
    if y.shape[:1] != output.shape[:1]:
        return True
    if y.shape == output.shape and (y.is_floating_point() or y.is_complex()):
        return False
    bits = torch.arange(2, device=output.device).repeat_interleave(y[0].numel())
    outputs = torch.linspace(0.5, 0.9, len(bits), device=output.device).square()
    outputs = outputs.to(widened(output.dtype)).view(2, *output.shape[1:])

    def order_matters(targets: Tensor) -> bool:
        # Broadcasting meets every output with every target, in whatever order.
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                first, second = loss(outputs, targets), loss(outputs, targets.flip(0))
        except (IndexError, RuntimeError, ValueError):  # How torch refuses a shape or a dtype.
            return False
        return not torch.allclose(first, second, equal_nan=True)

    def suits(like: Tensor) -> bool:
        targets = bits.view(2, *like.shape[1:]).to(torch.result_type(like, 1))
        return order_matters(targets) or order_matters(targets + 1)  # It may divide by them.

    return not suits(outputs if y.is_complex() else outputs.real) and suits(y)
