"""What a module can tell ``fit`` about how to train it."""

from collections.abc import Callable
from dataclasses import dataclass, fields

from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class TrainingHints:
    """The attributes that training reads from a module. Any module may define any of them.

    Attributes:
        suggested_lr: The peak learning rate of its parameters. The outermost module wins.
        suggested_weight_decay: Their weight decay, likewise. A module that names only a rate has none.
        suggested_batch_size: The most samples per step. The first module with one wins.
        suggested_loss: The whole model's ``loss(output, y)``, unless a loss or a task is given.
        adapt_to: The whole model's method, which gets some training inputs before the first step.
        n_samples_to_adapt: How many samples that is, at most.
        embedding: What the first layer applies to its input, which must lie in its ``domain``.
    """

    suggested_lr: float | None = None
    suggested_weight_decay: float | None = None
    suggested_batch_size: int | None = None
    suggested_loss: Callable[..., Tensor] | None = None
    adapt_to: Callable[..., object] | None = None
    n_samples_to_adapt: int = 256
    embedding: object = None


def hints_of(module: nn.Module) -> TrainingHints:
    """Return the hints of a module itself, without those of its submodules."""
    names = (hint.name for hint in fields(TrainingHints))
    return TrainingHints(**{name: getattr(module, name) for name in names if hasattr(module, name)})
