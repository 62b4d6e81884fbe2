"""Settles the task, once for a whole data set."""

import warnings
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from tnlib.errors import ShapeError
from tnlib.modules import in_mode, unwrapped
from tnlib.provenance import provenance_of
from tnlib.training.cleaning import call
from tnlib.training.hints import hints_of
from tnlib.training.processes import World
from tnlib.training.sources import Source, Tensors
from tnlib.training.tasks import Loss, Task, TaskName, widened

_OF_LABELS = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)
_OF_BITS = (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits)
_OF_VALUES = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
)


def infer_task(
    model: nn.Module, source: Source, loss: Loss | None, task: TaskName | None = None
) -> Task:
    """Return the task that is given, or else the model's, or else the one that the targets show.

    Targets in memory are checked now. ``Source.batches`` checks the others as they come.
    """
    if task is not None and task not in get_args(TaskName):
        raise ValueError(f"task must be one of {get_args(TaskName)}, got {task!r}")
    output, y = _first_outputs(model, source)
    shape, suggested = tuple(output.shape[1:]), hints_of(unwrapped(model)).suggested_loss
    if loss is None and task is None and suggested is not None:
        return Task(None, shape, suggested, converts=False)
    found = Task(task, shape, loss)
    if y is None:
        found = found if loss else replace(found, name="regression")  # Which needs targets.
    elif task is None:
        settled: Any = provenance_of(model).task
        name = _with_own_loss(found, source, y, settled) if loss else settled
        found = replace(found, name=name if loss else name or _shown(found, source, y))
    if found.has_accuracy and found.width > 1 and len(shape) > 1:
        raise ShapeError(f"to classify, a sample needs a row of outputs, got the shape {shape}")
    if isinstance(source, Tensors):
        found.check(source.all[1])
    _check(found, output, y)
    if loss and y is not None and y.numel() == output.numel():
        found = replace(found, converts=not _needs_targets_as_given(loss, output, y))
    return found


def agreed(task: Task, world: World) -> Task:
    """Return the task of all processes' targets. One shard may hold only the counts 0 and 1."""
    names = set(world.gathered(task.name))
    if len(names) == 1:
        return task
    return replace(task, name="regression" if "regression" in names else None)


def check_targets(model: nn.Module, source: Source, task: Task) -> None:
    """Raise if more data, such as validation data, does not suit the model or its task."""
    for _, y in source.peek():
        task.check(y)
    _check(task, *_first_outputs(model, source))


def _first_outputs(model: nn.Module, source: Source) -> tuple[Tensor, Tensor | None]:
    x, y = source.sample(2)
    with torch.no_grad(), in_mode(model, False):
        output = call(model, x)
    if not isinstance(output, Tensor):
        raise TypeError(f"the model must return a tensor, got {type(output).__name__}")
    return output, y


def _check(task: Task, output: Tensor, y: Tensor | None) -> None:
    task.check(y)
    if task.custom is None:
        task.loss(output, y)  # It compares the shapes.


def _are_all_classes(task: Task, source: Source) -> bool:
    """Return whether every target of a data set is a label or a one-hot row."""
    classifying = replace(task, name="classification")
    is_row = task.width == 1 or len(task.shape) == 1
    return is_row and not any(classifying.problem_with(y) for _, y in source.peek())


def _shown(task: Task, source: Source, y: Tensor) -> TaskName:
    """Return the task of targets under the default loss. ``y`` is a few of them."""
    if task.width == 1 and y.is_floating_point():
        return "regression"
    is_one_each = y.numel() == len(y)
    if is_one_each and (y.dtype == torch.bool or task.width > 1) and len(task.shape) <= 1:
        return "classification"
    return "classification" if _are_all_classes(task, source) else "regression"


def _with_own_loss(task: Task, source: Source, y: Tensor, settled: Any) -> TaskName | None:
    """A loss may give targets any meaning, so name a task only where it is plain."""

    def is_among(losses: tuple[Any, ...]) -> bool:
        return any(task.custom is it or type(task.custom) is it for it in losses)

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
