"""Distillation: a model learns to give the outputs of another, its teacher."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from tnlib.errors import ShapeError
from tnlib.modules import check_module, device_of, dtype_of, in_mode
from tnlib.provenance import provenance_of
from tnlib.training.batches import Inputs, call, called, like, output_of, parts
from tnlib.training.data import Source
from tnlib.training.pretrained import padding_of
from tnlib.training.tasks import (
    Loss,
    Task,
    TaskName,
    check_task_name,
    ends_in_sigmoid,
    widened,
)

TEACHER_SHARE = 0.5  # Of the teacher in the loss, where there are targets too.


@dataclass(frozen=True)
class Teacher:
    """A model to learn from. It runs in eval mode, where it is, and never changes.

    Attributes:
        task: What the outputs mean.
    """

    model: nn.Module
    task: Task

    def outputs(self, x: Inputs) -> Tensor:
        """Return the teacher's outputs, which are minus infinity for padding."""
        dtype, device = dtype_of(self.model), device_of(self.model)
        own = [it.to(device, dtype if it.is_floating_point() else None) for it in parts(x)]
        with torch.no_grad(), in_mode(self.model, False):
            output = call(self.model, like(x, own)).to(parts(x)[0].device)
        padding = padding_of(x, output)
        return output if padding is None else output.masked_fill(padding, -math.inf)

    def loss(self, output: Tensor, taught: Tensor) -> Tensor:
        """Return the divergence of a classifier's probabilities, or else the task's loss."""
        task, output = self.task, output.to(widened(output.dtype))
        taught = taught.to(output.dtype)
        if output.ndim == 3 and (is_real := taught.real.amax(2) > -math.inf).logical_not().any():
            output, taught = output[is_real], taught[is_real]
        if not task.has_accuracy:
            return task.loss(output, taught)
        logits = [it.real if task.are_logits else it.real.logit(1e-7) for it in (output, taught)]
        if task.width == 1:
            logits = [functional.pad(it.reshape(-1, 1), (1, 0)) for it in logits]
        own, wanted = [it.log_softmax(-1) for it in logits]
        return (wanted.exp() * (wanted - own)).sum(-1).mean()


def teacher_for(model: nn.Module, teacher: nn.Module, source: Source, task: Task) -> Teacher:
    """Check a teacher against a model and its data."""
    check_module(teacher)
    if teacher is model:
        raise ValueError("a model cannot be its own teacher; pass a copy that stays as it is")
    found = Teacher(teacher, task)
    x = source.sample(2)[0]
    outputs = found.outputs(x), Teacher(model, task).outputs(x)
    shapes = [tuple(it.shape[1:]) for it in outputs]
    if shapes[0] != shapes[1]:
        raise ShapeError(
            f"a sample has outputs {shapes[0]} in the teacher, but {shapes[1]} in the model"
        )
    return found


def taught_task(
    model: nn.Module, teacher: nn.Module, source: Source, loss: Loss | None, name: TaskName | None
) -> Task:
    """Return the task of data without targets, whose place the teacher's outputs take."""
    check_task_name(name)
    check_module(teacher)
    name = name or provenance_of(model).task or provenance_of(teacher).task
    with torch.no_grad(), in_mode(model, False):
        shape = tuple(output_of(result := called(model, source.sample(2)[0])).shape[1:])
    if name is None and hasattr(result, "logits") and shape[-1:] != (1,):
        name = "classification"
    meaning = Task(None if loss else name, shape, loss, are_logits=not ends_in_sigmoid(model))
    found = teacher_for(model, teacher, source, meaning)
    return replace(meaning, name=None, custom=found.loss, converts=False, teacher=found.outputs)
