"""One training step, which never lets a bad gradient reach the weights."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.optim import Optimizer

from tnlib.devices import for_norms
from tnlib.errors import TrainingError
from tnlib.modules import device_of
from tnlib.training.batches import Inputs, call
from tnlib.training.cuda_graph import Captured
from tnlib.training.distillation import TEACHER_SHARE, Teacher
from tnlib.training.distributed import Share, World, shared_statistics, whole_batch
from tnlib.training.evaluation import likely_cause
from tnlib.training.hints import frozen_entries
from tnlib.training.tasks import Task

_CHECK_EVERY = 100  # Steps on an accelerator, where each look at a value stalls the device.


class Stepper:
    """Computes gradients, clips them, and updates the weights."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        optimizer: Optimizer,
        max_norm: float,
        world: World,
        teacher: Teacher | None,
        cuda_graph: bool,
    ) -> None:
        self.teacher = teacher  # One that is learnt from beside the targets.
        self.model, self.task, self.optimizer, self.max_norm = model, task, optimizer, max_norm
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.frozen = frozen_entries(model)
        self.world, self.forward, self.n_steps = world, model, 0
        if world.size > 1:  # It averages gradients, and starts from the first process's weights.
            self.forward = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        self.on_cpu = device_of(model).type == "cpu"
        self.unchecked: list[Tensor] = []
        self.captured: Captured | None = None
        is_plain = world.size == 1 and task.custom is None and teacher is None
        if cuda_graph and is_plain and device_of(model).type == "cuda":
            self.captured = Captured(self._gradients, model, self.parameters)

    def _loss(self, share: Share) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs, their mean loss, and this process's term of the whole batch's loss."""
        if self.world.size == 1:
            output = call(self.forward, share.x)
            loss = self.task.loss(output, share.y, weights=share.sample_weights)
            return output, loss, loss
        with shared_statistics(self.model, share, self.world):
            output = call(self.forward, share.x)
        # With class weights, say, a batch's loss is no mean of its parts' losses.
        is_joint = self.task.custom is not None and not self.task.is_weighted
        whole = whole_batch(output, share, self.world) if is_joint else None
        loss = self.task.loss(*(whole or (output, share.y)), weights=share.sample_weights)
        return output, loss, loss if whole else loss * share.weight

    def _gradients(self, share: Share) -> tuple[Tensor, ...]:
        """Return the loss, the number of correct answers, the gradient's norm and the outputs."""
        for parameter in self.parameters:
            parameter.grad = None
        # Autocast keeps its casts of the weights, as from validation, however those change later.
        torch.clear_autocast_cache()
        output, loss, term = self._loss(share)
        if (teacher := self.teacher) is not None:
            lesson = teacher.loss(output, teacher.outputs(share.x)) * share.weight
            term = (1 - TEACHER_SHARE) * term + TEACHER_SHARE * lesson
        torch.clear_autocast_cache()
        term.backward()
        for weight, is_frozen in self.frozen:
            if weight.grad is not None:
                weight.grad.masked_fill_(is_frozen, 0)
        grads = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        sizes = list(map(for_norms, grads))
        norm = nn.utils.get_total_norm(sizes) if len(sizes) != 1 else vector_norm(sizes[0])
        if not self.on_cpu:  # The check comes later, so a bad step must do no harm meanwhile.
            factor = (self.max_norm / norm).clamp(max=1)
            for grad in grads:
                grad.mul_(factor).masked_fill_(~norm.isfinite(), 0)
        elif (size := norm.item()) > self.max_norm:
            torch._foreach_mul_(grads, self.max_norm / size)
        n_correct = self.task.n_correct(output, share.y, share.sample_weights)
        return loss.detach(), n_correct, norm, output.detach()

    def __call__(self, share: Share) -> tuple[Tensor, Tensor, Tensor]:
        """Take a step. Returns the batch's mean loss, its number of correct answers, and its outputs."""
        results: list[tuple[Tensor, Tensor, Tensor]] = []

        def closure() -> Any:
            loss, n_correct, norm, output = (self.captured or self._gradients)(share)
            self.unchecked.append(norm)
            if self.on_cpu or self.n_steps % _CHECK_EVERY == 0:
                self.check(share.x)
                if not norm and not output.any() and loss > 0:
                    self._stop("the outputs and gradients are all zero", share.x)
            results.append((loss, n_correct, output))
            return loss

        self.optimizer.step(closure)
        self.n_steps += 1
        return results[0]

    def check(self, x: Inputs) -> None:
        """Raise if any gradient since the last check was not finite."""
        norms, self.unchecked = self.unchecked, []
        if norms and not math.isfinite(norms[0] if len(norms) == 1 else torch.stack(norms).max()):
            self._stop("the outputs or gradients are NaN or infinite", x)

    def _stop(self, problem: str, x: Inputs) -> NoReturn:
        self.model.zero_grad()
        cause = likely_cause(self.model, x, self.n_steps)
        raise TrainingError(f"training stopped at step {self.n_steps + 1}: {problem}. {cause}")
