"""Iterative pruning: rounds of pruning and retraining."""

import math
import sys
import time
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from tnlib.checkpoint.attachments import copy_of, running_eagerly
from tnlib.devices import DeviceLike
from tnlib.modules import check_finite, check_module, n_parameters
from tnlib.pruning import floors
from tnlib.pruning.bonds import find_bonds, sizes_of
from tnlib.pruning.candidates import Candidates
from tnlib.pruning.one_shot import budget_of, classifies, kept_inputs_of, suggests_loss
from tnlib.sizes import positive
from tnlib.training.data import Source, as_source
from tnlib.training.distillation import taught_task
from tnlib.training.distributed import World, current_world
from tnlib.training.evaluation import Evaluation
from tnlib.training.history import History
from tnlib.training.tasks import Loss, TaskName, infer_task
from tnlib.training.trainer import fit

_SMALLEST_STEP = 0.95  # A search ends when not even this share of the size is good enough.
_FIT_OPTIONS = {"lr", "optimizer", "scheduler", "max_grad_norm", "patience", "augment", "seed"}
_FIT_OPTIONS |= {"cuda_graph"}


@dataclass(frozen=True)
class Round:
    """One round, measured on the validation data, or else on training data.

    Attributes:
        parameters: The size after pruning.
        pruned: The result before retraining.
        retrained: The result after it. With validation, that of the best epoch, or of the weights
            before retraining if those are better.
        accepted: Whether it stayed above the floor, so that the next round starts from it.
        history: Of the retraining.
        seconds: The time that the round took.
        is_validated: Whether the results are from data that the model was not trained on. If not,
            they flatter it, and decide nothing.
    """

    parameters: int
    pruned: Evaluation
    retrained: Evaluation
    accepted: bool
    history: History
    seconds: float
    is_validated: bool

    def __str__(self) -> str:
        return (
            f"{self.parameters:>9,} parameters: {floors.data_name(self.is_validated)} "
            f"{self.pruned.headline} pruned, "
            f"{self.retrained.headline.split()[1]} retrained, {self.seconds:.1f} s"
        ) + ("" if self.accepted else " (rejected)")


@dataclass(frozen=True, repr=False)
class RetrainResult:
    """The smallest model that was accepted, and each round on the way; see ``Round``."""

    model: nn.Module
    parameters_before: int
    before: Evaluation
    after: Evaluation
    rounds: list[Round]
    is_validated: bool

    @property
    def parameters(self) -> int:
        """The size of the model."""
        return n_parameters(self.model)

    @property
    def ranks(self) -> list[int]:
        """The size of each prunable bond, layer by layer."""
        return sizes_of(find_bonds(self.model))

    @property
    def kept_inputs(self) -> list[int] | None:
        """The positions of the inputs that the first chain, tree or RPN head still reads."""
        return kept_inputs_of(self.model)

    @property
    def accuracy(self) -> float | None:
        """That of ``after``, for a classifier."""
        return self.after.accuracy

    def __repr__(self) -> str:
        name = floors.data_name(self.is_validated)
        start = f"{self.parameters_before:>9,} parameters: {name} {self.before.headline}"
        return "\n".join([start, *map(str, self.rounds)])


def prune_and_retrain(
    model: nn.Module,
    data: object,
    *,
    max_params: int | None = None,
    keep: float | None = None,
    min_accuracy: float | None = None,
    max_drop: float | None = None,
    bonds_only: bool = False,
    teacher: nn.Module | bool | None = True,
    step: float = 0.6,
    epochs: int = 2,
    final_epochs: int | None = None,
    validation: object = None,
    batch_size: int | None = None,
    task: TaskName | None = None,
    loss: Loss | None = None,
    device: DeviceLike = None,
    progress: bool = True,
    **fit_options: Any,
) -> RetrainResult:
    """Prune a copy of a model step by step, and retrain it after each step.

    Give a size, a floor, or both. A round that ends below the floor is rejected, and a smaller
    step is tried. With no target at all, the floor is ``max_drop=0.005``. A floor needs
    validation data that the model was not trained on. If pruning straight to the size does better
    than all the rounds, that is the result.

    Args:
        model: As for ``prune``. It stays as it is.
        data: As for ``fit``.
        max_params: The size to reach.
        keep: The same as a fraction of the present size.
        min_accuracy: The lowest validation accuracy to accept, as a fraction.
        max_drop: The same relative to the start, as for ``prune``.
        bonds_only: As for ``prune``.
        teacher: As for ``fit``. By default, a classifier or regressor learns from its unpruned self.
            None leaves only the targets.
        step: The share of the parameters that a round keeps, at least.
        epochs: Epochs of retraining in each round.
        final_epochs: Those of the round that reaches the size. By default, ``3 * epochs``.
        validation: Data to judge by, or a share of ``data`` to hold out. By default, the share that
            ``fit`` held out of it, if there is one.
        batch_size: As for ``fit``.
        task: As for ``fit``.
        loss: As for ``fit``.
        device: Where to compute, and to put the result. By default, where the model is.
        progress: Whether to report on the way.
        fit_options: Passed to ``fit``. An ``optimizer`` must be a function, as each round needs
            a new one.

    Example:
        >>> import tnlib as tn
        >>> data = tn.datasets.load("digits")
        >>> model = tn.models.MPSLayer(65, None, 10, 6, embedding=tn.embeddings.Poly(2))
        >>> small = tn.prune_and_retrain(model, data.train, keep=0.8, progress=False).model
        >>> small.n_parameters() <= 0.8 * model.n_parameters()
        True
    """
    check_module(model)
    check_finite(model)
    budget = budget_of(model, max_params, keep)
    floors.check_fractions(min_accuracy=min_accuracy, max_drop=max_drop)
    if not 0 < step < 1:
        raise ValueError(f"step must lie between 0 and 1, got {step}")
    if isinstance(fit_options.get("optimizer"), torch.optim.Optimizer):
        raise TypeError("each round needs a new optimizer, so pass a function that builds one")
    for name in fit_options.keys() - _FIT_OPTIONS:
        raise TypeError(f"prune_and_retrain() got an unexpected keyword argument {name!r}")
    epochs = positive("epochs", epochs)
    final_epochs = positive("final_epochs", 3 * epochs if final_epochs is None else final_epochs)
    if (budget, min_accuracy, max_drop) == (None, None, None):
        max_drop = 0.005
    has_floor = (min_accuracy, max_drop) != (None, None)
    world, best = current_world(), floors.working_copy(model, device)
    world.spread(best)
    whole = as_source(data, best, batch_size)
    if teacher and loss is None and whole.sample(1)[1] is None and not suggests_loss(best):
        teacher = best if teacher is True else teacher
        settled = taught_task(best, copy_of(teacher), whole, None, task)
    else:
        settled = infer_task(best, whole, loss, task)
    if min_accuracy is not None and not settled.has_accuracy:
        raise ValueError("min_accuracy needs a classification task; use max_drop")
    source, judge, doubt = floors.split_data(best, whole, validation, world, retrains=True)
    evaluate = partial(floors.judged, data=judge, task=settled, world=world)
    before = after = evaluate(best)
    if has_floor:
        floors.check_floor(before, doubt)
    batch_size = whole.batch_size_for(batch_size)  # A share of a loader's data keeps its own.
    fit_options.update(
        task=settled.name or task, loss=loss, batch_size=batch_size, progress=progress
    )
    fit_options["validation"] = None if doubt else judge  # Seen data would favour early epochs.
    if isinstance(teacher, bool):
        teacher = best if teacher and settled.name else None
    fit_options["teacher"] = teacher
    are_logits = classifies(best, None if settled.teacher else settled, task)
    cutter = _Cutter(best, floors.sample_of(source), are_logits, bonds_only, world)
    at_once = None if budget is None else cutter.cut(best, budget)  # Raises if it is out of reach.
    source, check = floors.held_back(source, world) if doubt else (source, judge)

    def is_better(a: nn.Module, b: nn.Module) -> bool:
        return check is not None and evaluate(a, data=check).score > evaluate(b, data=check).score

    def run_round(size: int) -> tuple[nn.Module, Round]:
        started = time.perf_counter()
        small = cutter.cut(best, size)
        unretrained, history = copy_of(small), History()
        pruned = result = evaluate(small)
        if math.isfinite(pruned.loss) or not has_floor:
            n_epochs = final_epochs if size == budget else epochs
            history = fit(small, source, epochs=n_epochs, **fit_options)
            result = evaluate(small)
        has_helped = math.isfinite(result.loss) and (doubt or result.score >= pruned.score)
        if math.isfinite(pruned.loss) and not has_helped:
            small, result = unretrained, pruned
        if size == budget and at_once is not None and is_better(at_once, small):
            small, result = at_once, (pruned := evaluate(at_once))
        good = not has_floor or floors.passes(result, before, max_drop, min_accuracy)
        seconds = time.perf_counter() - started
        return small, Round(n_parameters(small), pruned, result, good, history, seconds, not doubt)

    rounds = []
    while n_parameters(best) > (goal := budget or cutter.smallest(best)):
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
    return RetrainResult(best, n_parameters(model), before, after, rounds, not doubt)


class _Cutter:
    """Prunes in the first process, and gives every process the result."""

    def __init__(
        self,
        original: nn.Module,
        sample: Source,
        classifies: bool | None,
        bonds_only: bool,
        world: World,
    ) -> None:
        measure = partial(Candidates, sample=sample, classifies=classifies, bonds_only=bonds_only)
        self._measured = lru_cache(maxsize=2)(measure)  # After a rejected round, one comes again.
        self.original, self.world = original, world

    def _candidates(self, model: nn.Module) -> Candidates:
        with torch.inference_mode(False), running_eagerly(model):
            return self._measured(model)

    def _smallest(self, model: nn.Module) -> int:
        return (found := self._candidates(model)).n_parameters(found.last)

    def smallest(self, model: nn.Module) -> int:
        return self.world.from_main(lambda: self._smallest(model))

    def cut(self, model: nn.Module, size: int) -> nn.Module:
        """Return a copy of at most this size. If earlier cuts rule that out, it is the original's."""
        model = model if self.smallest(model) <= size else self.original

        def pruned() -> nn.Module:
            with torch.inference_mode(False):
                return (found := self._candidates(model)).pruned(found.level_within(size))

        if self.world.size == 1:
            return pruned()
        small = copy_of(model)
        small.load_state_dict(self.world.from_main(lambda: pruned().cpu().state_dict()))
        return small
