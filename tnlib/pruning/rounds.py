"""Rounds of pruning and retraining."""

import copy
import math
import sys
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from tnlib.devices import DeviceLike, usable
from tnlib.modules import n_parameters
from tnlib.pruning.bonds import ParameterCount, find_bonds, sizes_of
from tnlib.pruning.once import budget_of, prune, within
from tnlib.sizes import positive
from tnlib.training.evaluation import Evaluation, measure
from tnlib.training.history import History
from tnlib.training.inference import infer_task
from tnlib.training.loop import HELD_OUT, fit, training_data
from tnlib.training.processes import current_world
from tnlib.training.tasks import Loss

_SMALLEST_STEP = 0.95  # A search ends when not even this share of the size is good enough.


@dataclass(frozen=True)
class Round:
    """One round, measured on the validation data.

    Attributes:
        parameters: The size after pruning.
        pruned: The result before retraining.
        retrained: The result of the best epoch; with validation data of your own, or of the weights
            before retraining if those are better.
        accepted: Whether it stayed above the floor, so that the next round starts from it.
        history: Of the retraining.
        seconds: The time that the round took.
    """

    parameters: int
    pruned: Evaluation
    retrained: Evaluation
    accepted: bool
    history: History
    seconds: float

    def __str__(self) -> str:
        return (
            f"{self.parameters:>9,} parameters: {self.pruned.headline} pruned, "
            f"{self.retrained.headline.split()[1]} retrained, {self.seconds:.1f} s"
        ) + ("" if self.accepted else " (rejected)")


@dataclass(frozen=True, repr=False)
class RetrainResult:
    """The smallest model that was accepted, and each round on the way."""

    model: nn.Module
    parameters_before: int
    before: Evaluation
    after: Evaluation
    rounds: list[Round]

    @property
    def parameters(self) -> int:
        return n_parameters(self.model)

    @property
    def ranks(self) -> list[int]:
        return sizes_of(find_bonds(self.model))

    @property
    def accuracy(self) -> float | None:
        return self.after.accuracy

    def __repr__(self) -> str:
        start = f"{self.parameters_before:>9,} parameters: {self.before.headline}"
        return "\n".join([start, *map(str, self.rounds)])


def prune_and_retrain(
    model: nn.Module,
    data: Any,
    *,
    max_params: int | None = None,
    keep: float | None = None,
    min_accuracy: float | None = None,
    max_drop: float | None = None,
    step: float = 0.6,
    epochs: int = 2,
    final_epochs: int | None = None,
    validation: Any = None,
    batch_size: int | None = None,
    loss: Loss | None = None,
    device: DeviceLike = None,
    progress: bool = True,
    **fit_options: Any,
) -> RetrainResult:
    """Prune a copy of a model step by step, and retrain it after each step.

    Give a size, a floor, or both. A round that ends below the floor is rejected, and a smaller
    step is tried. With no target at all, the floor is ``max_drop=0.005``.

    Args:
        model: As for ``prune``. It stays as it is.
        data: As for ``fit``.
        max_params: The size to reach.
        keep: The same as a fraction of the present size.
        min_accuracy: The lowest validation accuracy to accept, as a fraction.
        max_drop: The same relative to the start, as for ``prune``.
        step: The share of the parameters that a round keeps, at least.
        epochs: Epochs of retraining in each round.
        final_epochs: Those of the round that reaches the size. By default, ``3 * epochs``.
        validation: Data to judge by, or a share of ``data`` to hold out; by default a tenth. Data
            that the model was trained on flatters the start, so prefer unseen data for a floor.
        batch_size: As for ``fit``.
        loss: As for ``fit``.
        device: Where to compute, and to put the result. By default, where the model is.
        progress: Whether to report on the way.
        fit_options: Passed to ``fit``. An ``optimizer`` must be a function, as each round needs
            a new one.
    """
    bonds, budget = find_bonds(model), budget_of(model, max_params, keep)
    smallest = ParameterCount(model, bonds)(np.ones(len(bonds), dtype=int))
    _check_options(budget, smallest, min_accuracy, max_drop, step, fit_options)
    final_epochs = (
        3 * positive("epochs", epochs)
        if final_epochs is None
        else positive("final_epochs", final_epochs)
    )
    if (budget, min_accuracy, max_drop) == (None, None, None):
        max_drop = 0.005
    world, count = current_world(), n_parameters(model)
    best = copy.deepcopy(model).to(device if device is None else usable(device))
    share = HELD_OUT if validation is None else validation
    source, judge, batch_size = training_data(best, data, share, batch_size)
    assert judge is not None
    task = infer_task(best, source, loss)
    if min_accuracy is not None and not task.has_accuracy:
        raise ValueError("min_accuracy needs a classification task; use max_drop")
    before = after = measure(best, judge, task, world)
    fit_options.update(validation=judge, batch_size=batch_size, loss=loss, progress=progress)

    def run_round(size: int) -> tuple[nn.Module, Round]:
        started, small = time.perf_counter(), copy.deepcopy(best)
        state = world.from_main(
            lambda: prune(best, source, max_params=size, loss=loss).model.cpu().state_dict()
        )
        small.load_state_dict(state)
        pruned = measure(small, judge, task, world)
        history = fit(
            small, source, epochs=final_epochs if size == budget else epochs, **fit_options
        )
        result = measure(small, judge, task, world)
        # Data that the model has seen favours the weights from before retraining, wrongly.
        if not isinstance(share, float) and pruned.score > result.score:
            small.load_state_dict(state)
            result = pruned
        good = (result.accuracy or 0) >= (min_accuracy or 0) and (
            max_drop is None or within(result, before, max_drop)
        )
        return small, Round(
            n_parameters(small), pruned, result, good, history, time.perf_counter() - started
        )

    rounds, goal = [], budget or smallest
    while n_parameters(best) > goal:
        ratio = goal / n_parameters(best)
        n_left = math.ceil(math.log(ratio) / math.log(step) - 1e-9)  # Equal steps to the goal.
        size = goal if n_left <= 1 else max(goal, int(n_parameters(best) * ratio ** (1 / n_left)))
        small, record = run_round(size)
        rounds.append(record)
        if progress and world.is_main:
            tqdm.write(str(record), file=sys.stderr)
        if record.accepted:
            best, after = small, record.retrained
        elif (step := math.sqrt(max(step, ratio))) > _SMALLEST_STEP:
            break
    return RetrainResult(best, count, before, after, rounds)


def _check_options(
    budget: int | None,
    smallest: int,
    min_accuracy: float | None,
    max_drop: float | None,
    step: float,
    fit_options: dict[str, Any],
) -> None:
    if budget is not None and budget < smallest:
        raise ValueError(
            f"the model cannot have fewer than {smallest:,} parameters, got {budget:,}"
        )
    for name, value in (("min_accuracy", min_accuracy), ("max_drop", max_drop)):
        if value is not None and not 0 <= value <= 1:
            raise ValueError(f"{name} must be a fraction from 0 to 1, got {value}")
    if not 0 < step < 1:
        raise ValueError(f"step must lie between 0 and 1, got {step}")
    if isinstance(fit_options.get("optimizer"), torch.optim.Optimizer):
        raise TypeError("each round needs a new optimizer, so pass a function that builds one")
    for name in fit_options.keys() - {
        "lr",
        "optimizer",
        "scheduler",
        "max_grad_norm",
        "patience",
        "augment",
        "seed",
    }:
        raise TypeError(f"prune_and_retrain() got an unexpected keyword argument {name!r}")
