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

from tnlib.checkpoint import model_state, save_run
from tnlib.checkpoint.attachments import in_own_names
from tnlib.checkpoint.files import PathLike
from tnlib.modules import device_of, in_training
from tnlib.training import resuming
from tnlib.training.evaluation import Evaluation, Tally, measure
from tnlib.training.history import History
from tnlib.training.processes import World
from tnlib.training.recipe import Schedule
from tnlib.training.recording import is_seen, record
from tnlib.training.seen import Sketcher
from tnlib.training.settings import BY_DEVICE, Settings
from tnlib.training.sharing import shares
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
    n_steps: int  # In an epoch.
    history: History = field(default_factory=History)
    best: tuple[tuple[float, float], dict[str, Any]] | None = None
    sketcher: Sketcher | None = field(default_factory=Sketcher)  # Until all samples have come once.
    is_seen: bool = False  # Whether the model has been trained on the validation data.

    def train(
        self, epochs: int, patience: int | None, progress: bool, save: Callable[[], Any]
    ) -> None:
        history = self.history
        bar = tqdm(
            total=epochs * self.n_steps,
            initial=len(history) * self.n_steps,
            unit="step",
            mininterval=0.25,
            disable=not (progress and self.world.is_main),
        )

        def is_finished() -> bool:
            return len(history) == epochs or history.stopped_early

        with bar, in_training(self.model), torch.enable_grad():
            if is_finished():
                self._finish()
            while not is_finished():
                bar.set_description(f"epoch {len(history) + 1}/{epochs}", refresh=False)
                started = time.perf_counter()
                self._record(self._epoch(bar))
                history.seconds.append(time.perf_counter() - started)
                if patience is not None and len(history) < epochs:
                    history.stopped_early = len(history) - 1 - (history.best_epoch or 0) >= patience
                bar.set_postfix_str(history.latest(), refresh=False)
                if (
                    is_finished()
                ):  # Before saving, so that the file holds the model that is returned.
                    self._finish()
                save()

    def _finish(self) -> None:
        self.model.zero_grad()
        if self.best is not None:
            self.model.load_state_dict(in_own_names(self.model, model_state(self.best[1])))
        torch.clear_autocast_cache()

    def _epoch(self, bar: Any) -> Evaluation:
        task, world, n_before = self.stepper.task, self.world, self.stepper.n_steps
        tally, sketcher = Tally(task, device_of(self.model)), self.sketcher
        seed = (self.seed * 1_000_003 + len(self.history)) % 2**62
        try:
            for share in shares(self.source, world, self.batch_size, task.check, seed):
                if sketcher is not None and share.count:
                    sketcher.add(share.x)
                self.rate = float(self.stepper.optimizer.param_groups[0]["lr"])
                if self.augment is not None:
                    share = share._replace(x=self.augment(share.x))
                tally.add(*self.stepper(share), share.y, share.count)
                self.schedule.after_step()
                bar.update()
        except BaseException:  # The model stays usable after Ctrl-C, and has learnt something.
            if sketcher is not None and self.stepper.n_steps > n_before:
                record(self.model, task, self.source, [sketcher.sketch()])
            raise
        if sketcher is not None:
            record(self.model, task, self.source, world.gathered(sketcher.sketch()))
            self.sketcher, self.is_seen = None, is_seen(self.model, self.held_out, world)
        self.stepper.check(share.x)
        return tally.result(world)

    def _record(self, trained: Evaluation) -> None:
        history, task = self.history, self.stepper.task
        result = (
            None if self.held_out is None else measure(self.model, self.held_out, task, self.world)
        )
        history.add(trained, result, self.is_seen)
        history.lr.append(self.rate)
        is_finite = result is not None and math.isfinite(result.loss)
        if result and is_finite and (self.best is None or result.score > self.best[0]):
            self.best = (result.score, copy.deepcopy(self.model.state_dict()))
            history.best_epoch = len(history) - 1
        self.schedule.after_epoch((result or trained).loss)

    def save(self, path: PathLike, settings: Settings) -> None:
        scheduler = self.schedule.scheduler
        generators = resuming.random_state(device_of(self.model), self.source.generators)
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
        self.seed = state["seed"]
        self.history = History(**state["history"])
        self.best = state["best"]
        optimizer = self.stepper.optimizer
        for saved, own in zip(
            state["optimizer"]["param_groups"], optimizer.param_groups, strict=False
        ):
            saved.update({name: own[name] for name in BY_DEVICE if name in own})
        optimizer.load_state_dict(state["optimizer"])
        self.stepper.n_steps = len(self.history) * self.n_steps
        if self.schedule.scheduler is not None:
            self.schedule.scheduler.load_state_dict(state["scheduler"])
        generators = state["random"][self.world.rank % len(state["random"])]
        resuming.restore_random_state(generators, device_of(self.model), self.source.generators)
