"""Runs epochs, validates, and keeps the best weights."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from tnlib.checkpoint.files import PathLike
from tnlib.modules import device_of, in_mode
from tnlib.training import resuming
from tnlib.training.cleaning import length
from tnlib.training.evaluation import Evaluation, Tally, measure
from tnlib.training.history import History
from tnlib.training.processes import World
from tnlib.training.recipe import Schedule
from tnlib.training.sources import Source
from tnlib.training.steps import Stepper


@dataclass
class Run:
    """The state of one call of ``fit``, from epoch to epoch."""

    model: nn.Module
    source: Source
    held_out: Source | None
    batch_size: int
    stepper: Stepper
    schedule: Schedule
    augment: Callable[[Any], Any] | None
    world: World
    seed: int
    history: History = field(default_factory=History)
    best: tuple[tuple[float, float], dict[str, Any]] | None = None

    def train(
        self, epochs: int, patience: int | None, progress: bool, save: Callable[[], Any]
    ) -> None:
        history, n_steps = self.history, self.source.n_batches(self.batch_size)
        bar = tqdm(
            total=epochs * n_steps,
            initial=len(history) * n_steps,
            unit="step",
            mininterval=0.25,
            disable=not (progress and self.world.is_main),
        )
        with bar, in_mode(self.model, True), torch.enable_grad():
            while len(history) < epochs and not history.stopped_early:
                bar.set_description(f"epoch {len(history) + 1}/{epochs}", refresh=False)
                started = time.perf_counter()
                self._record(self._epoch(bar))
                history.seconds.append(time.perf_counter() - started)
                if patience is not None and len(history) < epochs:
                    history.stopped_early = len(history) - 1 - (history.best_epoch or 0) >= patience
                bar.set_postfix_str(history.latest(), refresh=False)
                save()
        self.model.zero_grad()
        if self.best is not None:
            self.model.load_state_dict(self.best[1])

    def _epoch(self, bar: Any) -> Evaluation:
        tally, world = Tally(self.stepper.task, device_of(self.model)), self.world
        seed = (self.seed * 1_000_003 + len(self.history)) % 2**62
        for batch in self.source.batches(self.batch_size, seed, self.stepper.task.check):
            (x, y), count = batch, length(batch[0])
            weight = 1.0
            if world.size > 1 and not self.source.is_sharded:
                (x, y), count = world.share(batch)
                weight = count * world.size / length(batch[0])  # Gradients are averaged evenly.
            self.rate = float(self.stepper.optimizer.param_groups[0]["lr"])
            x = x if self.augment is None else self.augment(x)
            tally.add(*self.stepper(x, y, weight), count)
            self.schedule.after_step()
            bar.update()
        self.stepper.check(x)
        return tally.result(world)

    def _record(self, trained: Evaluation) -> None:
        history, task = self.history, self.stepper.task
        result = (
            None if self.held_out is None else measure(self.model, self.held_out, task, self.world)
        )
        history.add(trained, result)
        history.lr.append(self.rate)
        if (
            result
            and not math.isnan(result.loss)
            and (self.best is None or result.score > self.best[0])
        ):
            self.best = (result.score, copy.deepcopy(self.model.state_dict()))
            history.best_epoch = len(history) - 1
        self.schedule.after_epoch((result or trained).loss)

    def save(self, path: PathLike, shape: dict[str, int]) -> None:
        scheduler = self.schedule.scheduler
        state = {
            "shape": shape,
            "seed": self.seed,
            "history": asdict(self.history),
            "best": self.best,
            "optimizer": self.stepper.optimizer.state_dict(),
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "random": self.world.gathered(resuming.random_state(device_of(self.model))),
        }
        self.world.from_main(lambda: resuming.write(path, self.model, state))

    def restore(self, state: dict[str, Any]) -> None:
        self.seed = state["seed"]
        self.history = History(**state["history"])
        self.best = state["best"]
        self.stepper.optimizer.load_state_dict(state["optimizer"])
        self.stepper.n_steps = len(self.history) * self.source.n_batches(self.batch_size)
        if self.schedule.scheduler is not None:
            self.schedule.scheduler.load_state_dict(state["scheduler"])
        generators = state["random"][self.world.rank % len(state["random"])]
        resuming.restore_random_state(generators, device_of(self.model))
