"""The loop that runs the epochs of ``fit``, validates, and keeps the best weights."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from tnlib.checkpoint import model_state, save_run
from tnlib.checkpoint.attachments import in_own_names
from tnlib.checkpoint.files import PathLike
from tnlib.modules import device_of, in_mode, in_training
from tnlib.training import resuming, rng
from tnlib.training.batches import Inputs, augmented
from tnlib.training.data import Source, Tensors
from tnlib.training.distributed import shares
from tnlib.training.evaluation import (
    Evaluation,
    Metrics,
    Tally,
    measure,
    taught,
)
from tnlib.training.history import Goal, History
from tnlib.training.leakage import Sketcher, record, warn_if_seen
from tnlib.training.optimization import Schedule
from tnlib.training.step import Stepper

Callback = Callable[[nn.Module, History], object]


@dataclass(frozen=True)
class Watch:
    """What judges each epoch, and may end the run."""

    held_out: Source | None
    metrics: Metrics | None
    goal: Goal
    patience: int | None
    callbacks: Sequence[Callback]


@dataclass
class Trainer:
    """The state of one call of ``fit``, from epoch to epoch."""

    stepper: Stepper
    schedule: Schedule
    source: Source
    watch: Watch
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

    def train(self, epochs: int, progress: bool, save: Callable[[], None] | None) -> None:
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
                history.stopped_early = self._is_told_to_stop() and len(history) < epochs
                bar.set_postfix_str(history.latest(), refresh=False)
                if save is not None:
                    self._finish(epochs)  # So that the last file holds the model that is returned.
                    save()

    def _is_told_to_stop(self) -> bool:
        """Call the callbacks, and return whether one of them or the patience ends the run."""
        history, patience, callbacks = self.history, self.watch.patience, self.watch.callbacks
        answers = []
        if callbacks:
            with in_mode(self.model, False):
                answers = self.world.from_main(
                    lambda: [_is_true(callback(self.model, history)) for callback in callbacks]
                )
            if self.stepper.captured is not None:  # A callback may have changed the model.
                self.stepper.captured.reset()
        waited = len(history) - 1 - (history.best_epoch or 0)
        return any(answers) or (patience is not None and waited >= patience)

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
        tally, sketcher, n_before = Tally(task, self.watch.metrics), self.sketcher, stepper.n_steps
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
                    share = share._replace(x=augmented(share.x, self.augment))
                share = taught(share, task)
                tally.add(*stepper(share), share, share.count)
                self.schedule.after_step()
                bar.update()
        except BaseException:  # The model stays usable after Ctrl-C, and has learnt something.
            if sketcher is not None and stepper.n_steps > n_before:
                record(model, task, self.source, [sketcher.sketch()])
            raise
        if sketcher is not None:
            record(model, task, self.source, world.gathered(sketcher.sketch()))
            self.sketcher, self.is_seen = None, warn_if_seen(model, self.watch.held_out, world)
        stepper.check(share.x)
        self.history.lr.append(rate)
        return tally.result(world)

    def _validate(self, trained: Evaluation) -> None:
        result, watch = None, self.watch
        if watch.held_out is not None:
            result = measure(
                self.model, watch.held_out, self.task, self.world, metrics=watch.metrics
            )
        self.history.add(trained, result, self.is_seen)
        if (
            result
            and (score := watch.goal.score(result))
            and (not self.best or score > self.best[0])
        ):
            self.best = (score, copy.deepcopy(self.model.state_dict()))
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


def _is_true(answer: object) -> bool:
    """Only a truth value counts, and not whatever a logging call happens to return."""
    is_boolean = isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", None) == torch.bool
    return is_boolean and bool(answer)
