"""``fit``: checks its arguments, settles the defaults, and starts the loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from numpy.typing import ArrayLike
from torch import nn

from tnlib.checkpoint import fill
from tnlib.checkpoint.files import PathLike
from tnlib.devices import DeviceLike, usable
from tnlib.modules import check_module
from tnlib.sizes import positive, single
from tnlib.training import optimization, packing, resuming
from tnlib.training.batches import Inputs, call
from tnlib.training.data import DataLike, as_source, hold_out
from tnlib.training.distillation import taught_task, teacher_for
from tnlib.training.distributed import current_world, weighted_alike
from tnlib.training.evaluation import Metrics, check_metrics
from tnlib.training.hints import adapt, runnable
from tnlib.training.history import Goal, History
from tnlib.training.loop import Callback, Trainer, Watch
from tnlib.training.optimization import OptimizerLike, Schedule, SchedulerLike
from tnlib.training.step import Stepper
from tnlib.training.tasks import Loss, TaskName, infer_task

_HELD_OUT = 0.1
_EPOCHS, _EPOCHS_OF_ONE_STEP = 10, 200


def fit(
    model: nn.Module,
    data: DataLike,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    task: TaskName | None = None,
    loss: Loss | None = None,
    sample_weight: ArrayLike | None = None,
    optimizer: OptimizerLike | None = None,
    scheduler: SchedulerLike | None = None,
    max_grad_norm: float | None = None,
    validation: DataLike | float | None = None,
    patience: int | None = None,
    metrics: Metrics | None = None,
    minimize: str | None = None,
    maximize: str | None = None,
    callbacks: Sequence[Callback] = (),
    augment: Callable[..., Inputs] | None = None,
    teacher: nn.Module | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    seed: int | None = None,
    device: DeviceLike = None,
    cuda_graph: bool = True,
    progress: bool = True,
) -> History:
    """Train a model in place.

    The default recipe is AdamW at the rate that the model suggests, a one-cycle schedule, and
    gradients clipped to norm 1. Under ``torchrun``, each batch is shared among the processes.

    Args:
        model: Any module that returns a tensor, or a result with ``.logits``.
        data: ``(x, y)`` as tensors or arrays, a ``Dataset`` or a ``DataLoader``. ``x`` may be a
            list or dict of inputs. They are converted to the model's dtype, and uint8 pixels are
            divided by 255, unless the model takes category codes.
        epochs: Passes over the data. By default 10, or 200 if each is one step on rows that are mixed.
        batch_size: Samples per step, over all processes. By default 128, or fewer on small data. A
            model that mixes rows gets all at once, and those with the label -100 only as company.
        lr: The peak learning rate.
        task: ``"classification"`` or ``"regression"``. By default, what the model was last trained
            for, or else what the targets show. It stays with the model.
        loss: ``loss(output, y)``, a mean over the batch. It gets labels as int64, and targets of
            the outputs' size in their shape. By default cross-entropy or squared error.
        sample_weight: What each sample counts for in the loss and the accuracy, also in a share
            that is held out. Your own ``loss`` must then return a value for each sample.
        optimizer: An optimizer, or a function from parameters to one, such as ``torch.optim.SGD``.
            With it, there is no schedule and no clipping unless those are given too.
        scheduler: ``"one-cycle"``, ``"constant"``, a torch scheduler, or a function from the
            optimizer to one. Cyclic ones step after each batch, and others after each epoch.
        max_grad_norm: The norm to which gradients are clipped; ``math.inf`` for none.
        validation: Data to measure after each epoch, or a share of ``data`` to hold out. The model
            then ends with the weights of its best epoch.
        patience: Stop after this many epochs without a better validation result. Without
            ``validation``, a tenth of the data is held out.
        metrics: Functions ``metric(output, y)`` by name. After each epoch they get all its training
            outputs on the CPU, and then all those of the validation data.
        minimize: The figure that chooses the best epoch: ``"loss"``, or the name of a metric. By
            default, accuracy does, and then the loss.
        maximize: The same for a figure that is better when larger.
        callbacks: Functions ``callback(model, history)`` to call after each epoch, in eval mode and
            in the first process. One that returns True ends the run.
        augment: Transforms the inputs of each training batch.
        teacher: A model with the same inputs and outputs, to learn from. If the data has targets,
            its outputs make half of the loss, and if not, they are the targets.
        checkpoint: A file to write after each epoch. ``tnlib.load`` opens it as a model.
        resume: Whether to go on from ``checkpoint`` if it exists, exactly as if never stopped.
            A file from other data, settings or architecture is refused.
        seed: Fixes the order of the samples. By default it is drawn from torch's generator.
        device: Where to move the model first. By default it stays where it is.
        cuda_graph: Whether, on CUDA, to replay the forward and backward pass as one graph where
            the model allows it. The graph must first agree with an ordinary step.
        progress: Whether to show a progress bar.

    Raises:
        TrainingError: If outputs or gradients are not finite, or all zero. No such gradient
            reaches the weights.

    Example:
        >>> import tnlib as tn
        >>> data = tn.datasets.load("digits")
        >>> model = tn.models.MPSLayer(65, None, 10, 6, embedding=tn.embeddings.Poly(2))
        >>> history = tn.fit(model, data.train, epochs=2, validation=0.1, progress=False)
        >>> len(history.val_accuracy)
        2
    """
    single(epochs=epochs)
    goal = Goal.of(minimize, maximize, metrics if isinstance(metrics, Mapping) else ())
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError("callbacks must be a list of functions of (model, history)")
    is_patient = patience is not None and positive("patience", patience)
    if validation is None and (is_patient or goal.name):
        validation = _HELD_OUT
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
    world.spread(model)
    if teacher is not None:
        check_module(teacher)
    whole = as_source(data, model, batch_size, makes_labels=teacher is None, teacher=teacher)
    whole = weighted_alike(whole, sample_weight, world)
    if teacher is not None and whole.weights is not None:
        raise ValueError("give a teacher or sample_weight, not both")
    epochs = epochs or (_EPOCHS_OF_ONE_STEP if whole.is_together else _EPOCHS)
    batch_size = whole.batch_size_for(batch_size)
    source, held_out = hold_out(whole, validation, batch_size)
    trial = runnable(model, lambda count: source.sample(count)[0])
    if teacher is not None and whole.sample(1)[1] is None:
        settled, second = taught_task(trial, teacher, whole, loss, task), None
    else:
        settled = infer_task(trial, whole, loss, task, held_out, world)
        second = None if teacher is None else teacher_for(trial, teacher, whole, settled)
    check_metrics(metrics, settled, source.n_samples)
    if goal.name == "accuracy" and not settled.has_accuracy:
        raise ValueError("only a classification task has an accuracy")
    if batch_size is None:
        batch_size = settled.within_memory(optimization.default_batch_size(model, source.n_samples))
    # These may hold the parameters, or name them.
    may_pack = not callbacks and all(
        it is None for it in (optimizer, settled.custom, teacher, checkpoint)
    )
    optimizer = optimization.make_optimizer(model, optimizer, lr)
    n_steps = max(world.gathered(source.n_batches(positive("batch_size", batch_size))))
    schedule = Schedule(scheduler, optimizer, epochs * n_steps)
    settings: resuming.Settings = {} if seed is None else {"seed": seed}
    if checkpoint is not None:
        settings |= {"epochs": epochs, "batch size": batch_size, "task": settled.name}
        settings |= {"patience": patience, "max_grad_norm": max_grad_norm}
        settings |= {"loss": loss, "augment": augment, "goal": goal, "metrics": [*(metrics or ())]}
        settings["teacher"] = None if teacher is None else resuming.of_weights(teacher)
        settings["scheduler"] = scheduler if isinstance(scheduler, str) else schedule.scheduler
        settings = resuming.of_recipe(model, optimizer, settings)
        settings["graphs"] = resuming.of_graphs(model)
        settings |= resuming.of_data(source, held_out, world, resume)
    if saved is not None:
        world.from_main(lambda: saved.check_same_run(model, settings))
        fill(saved.path, model, saved.weights, saved.header)
    else:
        adapt(model, lambda count: source.sample(count)[0])
    if seed is None:
        seed = world.from_main(lambda: int(torch.randint(2**31, (), device="cpu")))

    may_pack = may_pack and isinstance(scheduler, str) and epochs * n_steps >= packing.FEWEST_STEPS
    tried = packing.packed(model, lambda: call(model, source.sample(batch_size)[0]))
    with tried if may_pack else nullcontext() as is_packed:
        if is_packed:
            optimizer = optimization.make_optimizer(model, None, lr)
            schedule = Schedule(scheduler, optimizer, epochs * n_steps)
        stepper = Stepper(model, settled, optimizer, max_grad_norm, world, second, cuda_graph)
        watch = Watch(held_out, metrics, goal, patience, callbacks)
        trainer = Trainer(stepper, schedule, source, watch, augment, batch_size, n_steps, seed)
        if saved is not None:
            trainer.restore(saved.state)
        save = None if checkpoint is None else partial(trainer.save, checkpoint, settings)
        trainer.train(epochs, progress, save)
    return trainer.history
