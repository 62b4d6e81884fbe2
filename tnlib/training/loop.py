"""``fit``: checks its arguments, and sets up a run."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tnlib.checkpoint import fill
from tnlib.checkpoint.files import PathLike
from tnlib.devices import DeviceLike, usable
from tnlib.modules import unwrapped
from tnlib.sizes import positive
from tnlib.training import resuming, settings
from tnlib.training.hints import hints_of
from tnlib.training.history import History
from tnlib.training.inference import agreed, check_targets, infer_task
from tnlib.training.processes import current_world
from tnlib.training.recipe import Schedule, default_batch_size, make_optimizer
from tnlib.training.run import Run
from tnlib.training.sources import Loader, Source, as_source, hold_out
from tnlib.training.steps import Stepper
from tnlib.training.tasks import Loss, TaskName

HELD_OUT = 0.1


def fit(
    model: nn.Module,
    data: Any,
    *,
    epochs: int = 10,
    batch_size: int | None = None,
    lr: float | None = None,
    task: TaskName | None = None,
    loss: Loss | None = None,
    optimizer: Any = None,
    scheduler: Any = None,
    max_grad_norm: float | None = None,
    validation: Any = None,
    patience: int | None = None,
    augment: Callable[[Any], Any] | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    seed: int | None = None,
    device: DeviceLike = None,
    progress: bool = True,
) -> History:
    """Train a model in place.

    The default recipe is AdamW at the rate that the model suggests, a one-cycle schedule, and
    gradients clipped to norm 1. Under ``torchrun``, each batch is shared among the processes.

    Args:
        model: Any module that returns a tensor.
        data: ``(x, y)`` as tensors or arrays, a ``Dataset`` or a ``DataLoader``. ``x`` may be a
            list or dict of inputs. They are converted to the model's dtype, and uint8 pixels are
            divided by 255, unless the model takes category codes.
        epochs: Passes over the data.
        batch_size: Samples per step, over all processes. By default 128, or fewer on small data.
        lr: The peak learning rate.
        task: ``"classification"`` or ``"regression"``. By default, what the model was last trained
            for, or else what the targets show. It stays with the model.
        loss: ``loss(output, y)``, a mean over the batch. It gets labels as int64, and targets of
            the outputs' size in their shape. By default cross-entropy or squared error.
        optimizer: An optimizer, or a function from parameters to one, such as ``torch.optim.SGD``.
            With it, there is no schedule and no clipping unless those are given too.
        scheduler: ``"one-cycle"``, ``"constant"``, a torch scheduler, or a function from the
            optimizer to one. Cyclic ones step after each batch, and others after each epoch.
        max_grad_norm: The norm to which gradients are clipped; ``math.inf`` for none.
        validation: Data to measure after each epoch, or a share of ``data`` to hold out. The model
            then ends with the weights of its best epoch.
        patience: Stop after this many epochs without a better validation result. Without
            ``validation``, a tenth of the data is held out.
        augment: Transforms the inputs of each training batch.
        checkpoint: A file to write after each epoch. ``tnlib.load`` opens it as a model.
        resume: Whether to go on from ``checkpoint`` if it exists, exactly as if never stopped.
            A file from other data, settings or architecture is refused.
        seed: Fixes the order of the samples. By default it is drawn from torch's generator.
        device: Where to move the model first. By default it stays where it is.
        progress: Whether to show a progress bar.

    Raises:
        TrainingError: If outputs or gradients are not finite, or all zero. No such gradient
            reaches the weights.
    """
    positive("epochs", epochs)
    if patience is not None and positive("patience", patience) and validation is None:
        validation = HELD_OUT
    if max_grad_norm is None:
        max_grad_norm = 1.0 if optimizer is None else math.inf
    if not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be positive, got {max_grad_norm}")
    if scheduler is None:
        scheduler = "one-cycle" if optimizer is None else "constant"
    world = current_world()
    saved = world.from_main(lambda: resuming.read(checkpoint, resume))
    if device is not None:
        model.to(usable(device))
    whole = as_source(data, model, batch_size)
    source, held_out, batch_size = training_data(model, whole, validation, batch_size)
    settled = agreed(infer_task(model, whole, loss, task), world)
    if held_out is not None:
        check_targets(model, held_out, settled)  # Fails now, and not after an epoch.
    optimizer = make_optimizer(model, optimizer, lr)
    n_steps = max(world.gathered(source.n_batches(batch_size)))
    schedule = Schedule(scheduler, optimizer, epochs * n_steps)
    given: settings.Settings = {} if seed is None else {"seed": seed}
    if checkpoint is not None:
        given |= {"epochs": epochs, "batch size": batch_size, "task": settled.name}
        given |= {"patience": patience, "max_grad_norm": max_grad_norm}
        given |= settings.described({"loss": loss, "augment": augment, "scheduler": schedule.given})
        given |= settings.of_weights(model, optimizer, schedule.scheduler)
        given |= settings.of_data(source, held_out, world)
    if checkpoint is not None and saved is not None:
        world.from_main(lambda: resuming.check_same_run(checkpoint, saved, model, given))
        fill(checkpoint, model, saved.weights, saved.header)
    elif (hints := hints_of(unwrapped(model))).adapt_to is not None:
        hints.adapt_to(source.sample(hints.n_samples_to_adapt)[0])
    if seed is None:
        seed = world.from_main(lambda: int(torch.randint(2**31, (), device="cpu")))

    stepper = Stepper(model, settled, optimizer, max_grad_norm, world)
    run = Run(model, source, held_out, batch_size, stepper, schedule, augment, world, seed, n_steps)
    if saved is not None:
        run.restore(saved.state)
    run.train(
        epochs, patience, progress, lambda: run.save(checkpoint, given) if checkpoint else None
    )
    return run.history


def training_data(
    model: nn.Module, data: Any, validation: Any, batch_size: int | None
) -> tuple[Source, Source | None, int]:
    """Return the training samples, the validation samples, and the batch size."""
    source = as_source(data, model, batch_size)
    if isinstance(source, Loader):
        if batch_size not in (None, source.loader.batch_size or batch_size):
            raise ValueError("a DataLoader has its own batch size; leave batch_size out")
        batch_size = source.loader.batch_size
    source, held_out = hold_out(source, validation, batch_size)
    if batch_size is None:
        batch_size = default_batch_size(model, source.n_samples)
    return source, held_out, positive("batch_size", batch_size)
