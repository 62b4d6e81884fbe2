"""The default optimizer, schedule and batch size, and the user's own."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from tnlib.training.hints import hints_of
from tnlib.training.pretrained import is_pretrained

OptimizerLike = Optimizer | Callable[..., Optimizer]
SchedulerLike = Literal["one-cycle", "constant"] | LRScheduler | Callable[[Optimizer], LRScheduler]
_DEFAULT_LR = 3e-3
_PRETRAINED_LR = 2e-5  # Ten times as much already ruins a compressed BERT.
_DEFAULT_BATCH_SIZE = 128
_FEWEST_STEPS_PER_EPOCH = 50
_WARM_UP = 0.1


def default_batch_size(model: nn.Module, n_samples: int) -> int:
    """Return what the model suggests, or less on small data, so that an epoch has enough steps."""
    suggestions = (hints_of(module).suggested_batch_size for module in model.modules())
    size = next(filter(None, suggestions), _DEFAULT_BATCH_SIZE)
    return min(size, max(16, n_samples // _FEWEST_STEPS_PER_EPOCH))


def _groups(model: nn.Module, lr: float | None) -> list[dict[str, Any]]:
    """Give each parameter what its outermost module suggests; rates differ 30-fold by family."""
    rates: dict[nn.Parameter, float] = {}
    decays: dict[nn.Parameter, float] = {}
    for module in model.modules():
        hints = hints_of(module)
        rate, decay = hints.suggested_lr, hints.suggested_weight_decay
        rate = _PRETRAINED_LR if rate is None and is_pretrained(module) else rate
        if rate is not None:
            rates = dict.fromkeys(module.parameters(), rate) | rates
        if rate is not None or decay is not None:
            decays = dict.fromkeys(module.parameters(), decay or 0.0) | decays
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        key = lr or rates.get(parameter, _DEFAULT_LR), decays.get(parameter, 0.0)
        groups.setdefault(key, []).append(parameter)
    return [{"params": own, "lr": a, "weight_decay": b} for (a, b), own in groups.items()]


def make_optimizer(
    model: nn.Module, optimizer: OptimizerLike | None, lr: float | None
) -> Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ValueError("the model has no trainable parameters")
    if lr is not None and not 0 < lr < math.inf:
        raise ValueError(f"lr must be positive, got {lr}")
    if optimizer is None:
        fused = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in trainable)
        return torch.optim.AdamW(_groups(model, lr), fused=fused)
    if not isinstance(optimizer, Optimizer):
        return optimizer(trainable) if lr is None else optimizer(trainable, lr=lr)
    if lr is not None:
        raise ValueError("give either lr or an optimizer that has its own")
    optimizer.zero_grad()  # Raises if pruning has replaced its parameters.
    if set(trainable).isdisjoint(p for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("the optimizer holds none of this model's parameters; build a new one")
    return optimizer


def _one_cycle(progress: float) -> float:
    """Rise from 1/25 to 1 over the warm-up, then fall to 0, both along half a cosine."""
    if progress < _WARM_UP:
        return 0.04 + 0.96 * (1 - math.cos(math.pi * progress / _WARM_UP)) / 2
    return (1 + math.cos(math.pi * (progress - _WARM_UP) / (1 - _WARM_UP))) / 2


class Schedule:
    """Steps a scheduler when its kind expects it: cyclic ones after batches, others after epochs."""

    def __init__(self, given: SchedulerLike, optimizer: Optimizer, n_steps: int) -> None:
        self.scheduler: LRScheduler | None = None
        if given == "one-cycle":
            self.scheduler = LambdaLR(optimizer, lambda step: _one_cycle(min(1, step / n_steps)))
        elif callable(given) or isinstance(given, LRScheduler):
            self.scheduler = given(optimizer) if callable(given) else given
        elif given != "constant":
            raise ValueError(f"expected 'one-cycle', 'constant' or a scheduler, got {given!r}")
        if self.scheduler is not None and self.scheduler.optimizer is not optimizer:
            raise ValueError("the scheduler belongs to another optimizer; pass that one too")
        self.per_step = given == "one-cycle" or isinstance(self.scheduler, OneCycleLR | CyclicLR)

    def after_step(self) -> None:
        if self.scheduler is not None and self.per_step:
            self.scheduler.step()

    def after_epoch(self, loss: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)
        elif self.scheduler is not None and not self.per_step:
            self.scheduler.step()
