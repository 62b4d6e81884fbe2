"""Works out from outputs and targets what is being learnt, and so the loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tnlib.errors import ShapeError
from tnlib.modules import in_mode
from tnlib.training.sources import Source, Tensors

Loss = Callable[..., Tensor]


@dataclass(frozen=True)
class Task:
    """A kind of problem.

    Attributes:
        kind: ``"classes"``, ``"one-hot"``, ``"binary"``, ``"regression"`` or ``"custom"``.
        custom: The loss, if the user or the model gave one.
    """

    kind: str
    custom: Loss | None = None

    @property
    def has_accuracy(self) -> bool:
        return self.kind in ("classes", "one-hot", "binary")

    def _labels(self, output: Tensor, y: Tensor) -> Tensor:
        if self.kind == "one-hot":
            return y.argmax(1)
        labels = y.reshape(len(y)).long()
        # On an accelerator this would wait for the device; data in memory was checked before.
        if labels.is_cpu and self.kind == "classes" and self.custom is None:
            _check_labels(y, output.shape[1])
        return labels

    def loss(self, output: Tensor, y: Any, smoothing: float = 0.0) -> Tensor:
        """Return the mean loss of a batch. Labels may be smoothed towards the uniform."""
        if self.custom is not None:
            return self.custom(output, self._labels(output, y) if self.kind == "classes" else y)
        if self.kind == "regression":
            error = output - y.reshape(output.shape)
            return (error.abs() if error.is_complex() else error).square().mean()
        if self.kind == "binary":
            logits = output.real.reshape(len(y))
            targets = y.reshape(len(y)) * (1 - smoothing) + smoothing / 2
            return functional.binary_cross_entropy_with_logits(logits, targets.to(logits))
        return functional.cross_entropy(
            output.real, self._labels(output, y), label_smoothing=smoothing
        )

    def n_correct(self, output: Tensor, y: Any) -> Tensor:
        output = output.detach().real
        if not self.has_accuracy:
            return output.new_zeros((), dtype=torch.int64)
        guesses = output.reshape(len(y)) > 0 if self.kind == "binary" else output.argmax(1)
        return (guesses == (y.argmax(1) if self.kind == "one-hot" else y.reshape(len(y)))).sum()


def _check_labels(y: Tensor, n_classes: int) -> None:
    low, high = map(float, y.aminmax())
    if low < 0 or high >= n_classes or (y.is_floating_point() and (y != y.round()).any()):
        raise ValueError(
            f"the model has {n_classes} outputs, so labels must be integers from 0 to "
            f"{n_classes - 1}, but they run from {low:g} to {high:g}; number the classes with "
            "numpy.unique(y, return_inverse=True), or change the number of outputs"
        )


def infer_task(model: nn.Module, source: Source, loss: Loss | None) -> Task:
    """Look at a few outputs and at the targets.

    One label per sample for several outputs is classification, and so are one-hot rows. Integers
    0 and 1 for one output are binary classification. Targets of the outputs' shape are regression.
    """
    x, y = source.sample(2)
    with torch.no_grad(), in_mode(model, False):
        output = model(x)
    if not isinstance(output, Tensor):
        raise TypeError(f"the model must return a tensor, got {type(output).__name__}")
    if loss is None and hasattr(model, "suggested_loss"):
        return Task("custom", model.suggested_loss)  # type: ignore[arg-type]
    if y is None:
        if loss is None:
            raise ValueError("the data has no targets; pass (x, y), or a loss that needs none")
        return Task("custom", loss)
    width, same_size = output[0].numel(), y.numel() == output.numel()
    y = source.all[1] if isinstance(source, Tensors) else source.sample(256)[1]
    assert y is not None
    is_bits = not y.is_complex() and bool(((y == 0) | (y == 1)).all())
    if output.ndim == 2 and width > 1 and y[0].numel() == 1:
        if loss is None:
            _check_labels(y, width)
        elif y.is_floating_point() and (y != y.round()).any():
            return Task("custom", loss)
        return Task("classes", loss)
    if same_size and width == 1 and is_bits and not y.is_floating_point() and loss is None:
        return Task("binary")
    if same_size and output.ndim == y.ndim == 2 and width > 1 and is_bits and (y.sum(1) == 1).all():
        return Task("one-hot", loss)
    if loss is None and not same_size:
        shapes = f"outputs of shape {tuple(output.shape[1:])} and targets of {tuple(y.shape[1:])}"
        raise ShapeError(f"each sample has {shapes}; make them match, or pass a loss")
    return Task("regression" if loss is None else "custom", loss)
