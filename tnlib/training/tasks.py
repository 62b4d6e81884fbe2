"""What a model's outputs mean: the loss and the accuracy that follow, and the targets that fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from tnlib.errors import ShapeError

Loss = Callable[..., Tensor]
TaskName = Literal["classification", "regression"]


@dataclass(frozen=True)
class Task:
    """A kind of problem.

    Attributes:
        name: None if only the loss knows what the targets mean.
        shape: That of one sample's outputs.
        custom: The loss, if the user or the model gave one.
        converts: Whether targets of the outputs' size get their shape, and become floats.
    """

    name: TaskName | None
    shape: tuple[int, ...]
    custom: Loss | None = None
    converts: bool = True

    @property
    def has_accuracy(self) -> bool:
        return self.name == "classification"

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def _are_labels(self, y: Tensor) -> bool:
        """Return whether each sample has the number of a class, and not a value for each output."""
        return self.has_accuracy and self.width > 1 and y.numel() == len(y)

    def _labelled(self, y: Tensor) -> Tensor | None:
        """Return which labels count, if the loss is one that can leave some out."""
        ignored = getattr(self.custom, "ignore_index", None)
        return None if ignored is None or not self._are_labels(y) else y != ignored

    def check(self, y: Tensor | None) -> None:
        """Raise unless a batch's targets suit the task."""
        if problem := self.problem_with(y):
            raise problem

    def problem_with(self, y: Tensor | None) -> ValueError | None:
        """Return the error that a batch's targets deserve, if any."""
        if self.name is None:
            return None
        if y is None:
            return ValueError("the data has no targets; pass (x, y), or a loss that needs none")
        if not self.has_accuracy:  # Sizes are compared in the loss, as they may vary by batch.
            return None
        if y.is_complex() or y.numel() not in (len(y), len(y) * self.width):
            return ShapeError(
                f"to classify with {self.width} outputs, each sample needs a label or a one-hot "
                f"row, but its targets have the shape {tuple(y.shape[1:])} and dtype {y.dtype}"
            )
        if self._are_labels(y):
            labelled = self._labelled(y)
            return _problem_with_labels(y if labelled is None else y[labelled], self.width)
        rows = y.reshape(len(y), self.width)
        if ((rows == 0) | (rows == 1)).all() and (self.width == 1 or (rows.sum(1) == 1).all()):
            return None
        needed = "0 or 1" if self.width == 1 else "labels or one-hot rows"
        return ValueError(
            f"the task is classification, so targets must be {needed}, but some are not; for "
            "squared error, pass task='regression'"
        )

    def _targets(self, output: Tensor, y: Any) -> Any:
        """Return targets as every loss gets them: int64 labels, or else shaped like the outputs."""
        if y is None:
            return None
        if self._are_labels(y):
            return y.reshape(len(y)).long()
        if self.converts and y.numel() == output.numel():
            y = y.reshape(output.shape)
            if not (y.is_floating_point() or y.is_complex()):
                return y.to(widened(output.dtype).to_real())
        return y.long() if y.dtype == torch.bool else y

    def loss(self, output: Tensor, y: Any, smoothing: float = 0.0) -> Tensor:
        """Return the mean loss of a batch. Labels may be smoothed towards the uniform."""
        y = self._targets(output, y)
        if self.custom is not None:
            if y is not None and y.is_floating_point():
                output = output.to(widened(output.dtype))
            loss = self.custom(output, y)
            if loss.numel() != 1:
                raise ShapeError(f"the loss must be a mean over the batch, got {tuple(loss.shape)}")
            return loss
        output = output.to(widened(output.dtype))
        if not self.has_accuracy:
            error = output - _alike(y, output)
            return (error.abs() if error.is_complex() else error).square().mean()
        if self.width == 1:
            targets = y * (1 - smoothing) + smoothing / 2
            return functional.binary_cross_entropy_with_logits(output.real, targets.to(output.real))
        labels = y if y.ndim == 1 else y.argmax(1)
        return functional.cross_entropy(output.real, labels, label_smoothing=smoothing)

    def n_correct(self, output: Tensor, y: Any) -> Tensor:
        output = output.detach().real
        if not self.has_accuracy:
            return output.new_zeros((), dtype=torch.int64)
        if self.width == 1:
            return ((output.reshape(len(y)) > 0) == y.reshape(len(y))).sum()
        if not self._are_labels(y):
            return (output.argmax(1) == y.reshape(output.shape).to(output).argmax(1)).sum()
        correct, labelled = output.argmax(1) == y.reshape(len(y)), self._labelled(y)
        return (correct if labelled is None else correct & labelled.reshape(len(y))).sum()

    def n_ignored(self, y: Any) -> Tensor | int:
        """Return how many samples have the label that the loss ignores."""
        labelled = self._labelled(y)
        return 0 if labelled is None else (~labelled).sum()


def widened(dtype: torch.dtype) -> torch.dtype:
    """Half precision would round the targets, and the sum over a batch."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _alike(y: Tensor, output: Tensor) -> Tensor:
    if y.shape != output.shape:
        raise ShapeError(
            f"each sample has outputs of shape {tuple(output.shape[1:])} and targets of "
            f"{tuple(y.shape[1:])}, and the task is regression; make them match, or pass a loss "
            "or task='classification'"
        )
    return y


def _problem_with_labels(y: Tensor, n_classes: int) -> ValueError | None:
    low, high = map(float, y.aminmax()) if y.numel() else (0, 0)
    if low >= 0 and high < n_classes and not (y.is_floating_point() and (y != y.round()).any()):
        return None
    return ValueError(
        f"the model has {n_classes} outputs, so labels must be integers from 0 to "
        f"{n_classes - 1}, but they run from {low:g} to {high:g}; number the classes with "
        "numpy.unique(y, return_inverse=True), or change the number of outputs"
    )
