"""``fit``, and the loop that runs its epochs, validates, and keeps the best weights."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from tnlib.checkpoint import fill, model_state, save_run
from tnlib.checkpoint.attachments import in_own_names
from tnlib.checkpoint.files import PathLike
from tnlib.devices import DeviceLike, usable
from tnlib.modules import device_of, in_training
from tnlib.sizes import positive
from tnlib.training import optimization, resuming, rng
from tnlib.training.batches import Inputs
from tnlib.training.data import DataLike, Source, Tensors, as_source, hold_out
from tnlib.training.distillation import taught_task, teacher_for
from tnlib.training.distributed import current_world, shares
from tnlib.training.evaluation import Evaluation, History, Tally, measure, taught
from tnlib.training.hints import adapt
from tnlib.training.leakage import Sketcher, record, warn_if_seen
from tnlib.training.optimization import OptimizerLike, Schedule, SchedulerLike
from tnlib.training.step import Stepper
from tnlib.training.tasks import Loss, TaskName, infer_task

_HELD_OUT = 0.1


def fit(
    model: nn.Module,
    data: DataLike,
    *,
    epochs: int = 10,
    batch_size: int | None = None,
    lr: float | None = None,
    task: TaskName | None = None,
    loss: Loss | None = None,
    optimizer: OptimizerLike | None = None,
    scheduler: SchedulerLike | None = None,
    max_grad_norm: float | None = None,
    validation: DataLike | float | None = None,
    patience: int | None = None,
    augment: Callable[..., Inputs] | None = None,
    teacher: nn.Module | None = None,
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
        model: Any module that returns a tensor, or a result with ``.logits``.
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
        teacher: A model with the same inputs and outputs, to learn from. If the data has targets,
            its outputs make half of the loss, and if not, they are the targets.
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
    whole = as_source(data, model, batch_size, makes_labels=teacher is None)
    batch_size = whole.batch_size_for(batch_size)
    source, held_out = hold_out(whole, validation, batch_size)
    if teacher is not None and whole.sample(1)[1] is None:
        settled, second = taught_task(model, teacher, whole, loss, task), None
    else:
        settled = infer_task(model, whole, loss, task, held_out, world)
        second = None if teacher is None else teacher_for(model, teacher, whole, settled)
    if batch_size is None:
        batch_size = settled.within_memory(optimization.default_batch_size(model, source.n_samples))
    optimizer = optimization.make_optimizer(model, optimizer, lr)
    n_steps = max(world.gathered(source.n_batches(positive("batch_size", batch_size))))
    schedule = Schedule(scheduler, optimizer, epochs * n_steps)
    settings: resuming.Settings = {} if seed is None else {"seed": seed}
    if checkpoint is not None:
        settings |= {"epochs": epochs, "batch size": batch_size, "task": settled.name}
        settings |= {"patience": patience, "max_grad_norm": max_grad_norm}
        settings |= {"loss": loss, "augment": augment}
        settings["teacher"] = None if teacher is None else resuming.of_weights(teacher)
        settings["scheduler"] = scheduler if isinstance(scheduler, str) else schedule.scheduler
        settings = resuming.of_recipe(model, optimizer, settings)
        settings |= resuming.of_data(source, held_out, world, resume)
    if saved is not None:
        world.from_main(lambda: saved.check_same_run(model, settings))
        fill(saved.path, model, saved.weights, saved.header)
    else:
        adapt(model, lambda count: source.sample(count)[0])
    if seed is None:
        seed = world.from_main(lambda: int(torch.randint(2**31, (), device="cpu")))

    stepper = Stepper(model, settled, optimizer, max_grad_norm, world, second)
    trainer = Trainer(stepper, schedule, source, held_out, augment, batch_size, n_steps, seed)
    if saved is not None:
        trainer.restore(saved.state)
    save = None if checkpoint is None else partial(trainer.save, checkpoint, settings)
    trainer.train(epochs, patience, progress, save)
    return trainer.history


@dataclass
class Trainer:
    """The state of one call of ``fit``, from epoch to epoch."""

    stepper: Stepper
    schedule: Schedule
    source: Source
    held_out: Source | None
    augment: Callable[..., Inputs] | None
    batch_size: int
    n_steps: int  # In an epoch.
    seed: int
    history: History = field(default_factory=History)
    best: tuple[tuple[float, float], dict[str, Tensor]] | None = None  # A score and its weights.
    sketcher: Sketcher | None = field(default_factory=Sketcher)  # Until all samples have come once.
    is_seen: bool = False  # Whether the model has been trained on the validation data.

    def __post_init__(self) -> None:
        stepper = self.stepper
        self.model, self.task, self.world = stepper.model, stepper.task, stepper.world

    def train(
        self, epochs: int, patience: int | None, progress: bool, save: Callable[[], None] | None
    ) -> None:
        """Run the epochs that are left, and write the checkpoint after each."""
        history = self.history
        bar = tqdm(
            total=epochs * self.n_steps,
            initial=len(history) * self.n_steps,
            unit="step",
            mininterval=0.25,
            disable=not (progress and self.world.is_main),
        )
        with bar, in_training(self.model), torch.enable_grad():
            while not self._finish(epochs):
                bar.set_description(f"epoch {len(history) + 1}/{epochs}", refresh=False)
                started = time.perf_counter()
                self._validate(self._epoch(bar))
                history.seconds.append(time.perf_counter() - started)
                if patience is not None and len(history) < epochs:
                    history.stopped_early = len(history) - 1 - (history.best_epoch or 0) >= patience
                bar.set_postfix_str(history.latest(), refresh=False)
                if save is not None:
                    self._finish(epochs)  # So that the last file holds the model that is returned.
                    save()

    def _finish(self, epochs: int) -> bool:
        """Return whether the run is over, and if so, go back to the best weights."""
        if len(self.history) < epochs and not self.history.stopped_early:
            return False
        self.model.zero_grad()
        if self.best is not None:
            self.model.load_state_dict(in_own_names(self.model, model_state(self.best[1])))
        torch.clear_autocast_cache()
        return True

    def _epoch(self, bar: tqdm) -> Evaluation:
        model, task, world, stepper = self.model, self.task, self.world, self.stepper
        tally, sketcher, n_before = Tally(task), self.sketcher, stepper.n_steps
        seed = (self.seed * 1_000_003 + len(self.history)) % 2**62
        # Hashing batch by batch would slow the steps.
        at_once = isinstance(self.source, Tensors) and world.size == 1
        if sketcher is not None and at_once:
            sketcher.add(next(self.source.peek())[0])
        try:
            for share in shares(self.source, world, self.batch_size, task.check, seed):
                if sketcher is not None and share.count and not at_once:
                    sketcher.add(share.x)
                rate = float(stepper.optimizer.param_groups[0]["lr"])
                if self.augment is not None:
                    share = share._replace(x=self.augment(share.x))
                share = taught(share, task)
                tally.add(*stepper(share), share.y, share.count, share.count)
                self.schedule.after_step()
                bar.update()
        except BaseException:  # The model stays usable after Ctrl-C, and has learnt something.
            if sketcher is not None and stepper.n_steps > n_before:
                record(model, task, self.source, [sketcher.sketch()])
            raise
        if sketcher is not None:
            record(model, task, self.source, world.gathered(sketcher.sketch()))
            self.sketcher, self.is_seen = None, warn_if_seen(model, self.held_out, world)
        stepper.check(share.x)
        self.history.lr.append(rate)
        return tally.result(world)

    def _validate(self, trained: Evaluation) -> None:
        held_out = self.held_out
        result = measure(self.model, held_out, self.task, self.world) if held_out else None
        self.history.add(trained, result, self.is_seen)
        if result and math.isfinite(result.loss) and (not self.best or result.score > self.best[0]):
            self.best = (result.score, copy.deepcopy(self.model.state_dict()))
            self.history.best_epoch = len(self.history) - 1
        self.schedule.after_epoch((result or trained).loss)

    def save(self, path: PathLike, settings: resuming.Settings) -> None:
        scheduler = self.schedule.scheduler
        generators = rng.snapshot(device_of(self.model), self.source.generators)
        state = {
            "shape": {name: settings[name] for name in ("epochs", "batch size", "samples")},
            "settings": settings,
            "seed": self.seed,
            "history": asdict(self.history),
            "best": self.best,
            "optimizer": self.stepper.optimizer.state_dict(),
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "random": self.world.gathered(generators),
        }
        self.world.from_main(lambda: save_run(self.model, path, state))

    def restore(self, state: dict[str, Any]) -> None:
        self.seed, self.best = state["seed"], state["best"]
        self.history = History(**state["history"])
        optimizer, groups = self.stepper.optimizer, state["optimizer"]["param_groups"]
        for saved, own in zip(groups, optimizer.param_groups, strict=False):
            saved.update({name: own[name] for name in resuming.BY_DEVICE if name in own})
        optimizer.load_state_dict(state["optimizer"])
        self.stepper.n_steps = len(self.history) * self.n_steps
        if self.schedule.scheduler is not None:
            self.schedule.scheduler.load_state_dict(state["scheduler"])
        generators = state["random"][self.world.rank % len(state["random"])]
        rng.restore(generators, device_of(self.model), self.source.generators)
