"""What a module can tell ``fit`` about how to train it."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any, Protocol, cast

from torch import Tensor, nn

from tnlib.checkpoint.attachments import copy_of
from tnlib.embeddings import Channels, FittedEmbedding, PerInput
from tnlib.embeddings.combined import fit_new, n_samples_to_fit, unfitted
from tnlib.modules import in_mode, unwrapped


class TrainingHints(Protocol):
    """The attributes that training reads from a module. Any module may define any of them.

    Attributes:
        suggested_lr: The peak learning rate of its parameters. The outermost module wins.
        suggested_weight_decay: Their weight decay, likewise. A module that names only a rate has none.
        suggested_batch_size: The most samples per step. The first module with one wins.
        suggested_loss: The whole model's ``loss(output, y)``, unless a loss or a task is given.
        adapt_to: Gets some of its training inputs before the first step. In a ``Sequential``, only
            layers without weights or statistics may come before it.
        n_samples_to_adapt: How many samples that is, at most.
        frozen_size: Entries of its own parameters with exactly this absolute value get no gradient.
        mixes_rows: Whether it mixes its input along the axis before the last. If those are the
            samples, every call gets all of them, unless a batch size is given.
        embedding: What the first layer applies to its input, which must lie in its ``domain``, and
            may have NaN if it is a fitted one.
    """

    suggested_lr: float | None = None
    suggested_weight_decay: float | None = None
    suggested_batch_size: int | None = None
    suggested_loss: Callable[..., Tensor] | None = None
    adapt_to: Callable[..., object] | None = None
    n_samples_to_adapt: int = 256
    frozen_size: float | None = None
    mixes_rows: bool = False
    embedding: object = None


class _Reader:
    """Reads each hint only when it is asked for, as a rate may take a pass over all sites."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __getattr__(self, name: str) -> object:
        return getattr(self.module, name, getattr(TrainingHints, name))


def hints_of(module: nn.Module) -> TrainingHints:
    """Return the hints of a module itself, with the defaults for those that it lacks."""
    return cast(TrainingHints, _Reader(module))


def frozen_entries(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return each parameter that has entries of its module's ``frozen_size``, and which those are."""
    found = [
        (parameter, parameter.detach().abs() == size)
        for module in model.modules()
        if (size := hints_of(module).frozen_size) is not None
        for parameter in module.parameters(recurse=False)
    ]
    return [(parameter, mask) for parameter, mask in found if mask.any()]


def adapt(model: nn.Module, sample: Callable[[int], Any]) -> None:
    """Call ``adapt_to``, with ``sample(count)`` as the model's input.

    Layers that learn would change the input of those after them, so the search ends at one.
    """
    model = unwrapped(model)
    if (hints := hints_of(model)).adapt_to is not None:
        hints.adapt_to(sample(hints.n_samples_to_adapt))
    elif isinstance(model, Channels | FittedEmbedding | PerInput) and unfitted(model):
        fit_new(model, sample(n_samples_to_fit(sample(1).numel())))
    elif type(model) is nn.Sequential:
        n_fixed = len(list(takewhile(lambda layer: not layer.state_dict(), list(model)[:-1])))
        with in_mode(model, False):
            adapt(model[n_fixed], lambda count: model[:n_fixed](sample(count)))


def runnable(model: nn.Module, sample: Callable[[int], object]) -> nn.Module:
    """Return the model, or if its embeddings are still to be fitted, a copy with that done.

    So a call can be checked before anything changes.
    """
    if unfitted(model):
        adapt(model := copy_of(model), sample)
    return model
