"""Pruning without retraining."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np
import torch
from torch import nn

from tnlib.checkpoint.attachments import copy_of, running_eagerly
from tnlib.devices import DeviceLike, usable
from tnlib.linalg.chains import exact
from tnlib.modules import in_mode, n_parameters, unwrapped
from tnlib.provenance import provenance_of, update_provenance
from tnlib.pruning import importance
from tnlib.pruning.balancing import Balancing
from tnlib.pruning.bonds import find_bonds, sizes_of
from tnlib.pruning.validation import (
    SeenDataError,
    check_start,
    data_name,
    doubt_about,
    judged,
    note_unknown_training,
    passes,
    sample_of,
    unseen_share,
)
from tnlib.sizes import positive
from tnlib.training.batches import call
from tnlib.training.data import Source, Tensors, as_source
from tnlib.training.distributed import World
from tnlib.training.evaluation import BATCH_SIZE, Evaluation
from tnlib.training.hints import hints_of
from tnlib.training.tasks import Loss, Task, TaskName, infer_task


@dataclass(frozen=True, repr=False)
class PruneResult:
    """A pruned model, and what changed.

    Attributes:
        model: The new model.
        ranks_before: The size of each prunable bond, layer by layer.
        ranks: The same after pruning.
        parameters_before: The number of parameters.
        parameters: The same after pruning.
        error: With data, the relative error of the outputs on a sample of it. Without, the root
            of the discarded squared Schmidt values, which estimates that of the weight tensors.
        before: Loss and accuracy on the validation data, or else on a sample of the data. None
            without targets.
        after: The same after pruning.
        spectra: For each bond, the importance of its directions.
        is_validated: Whether ``before`` and ``after`` are from data that the model was not
            trained on. If not, they flatter it.
    """

    model: nn.Module
    ranks_before: list[int]
    ranks: list[int]
    parameters_before: int
    parameters: int
    error: float
    before: Evaluation | None
    after: Evaluation | None
    spectra: list[np.ndarray] = field(compare=False)
    is_validated: bool

    @property
    def accuracy_before(self) -> float | None:
        return None if self.before is None else self.before.accuracy

    @property
    def accuracy(self) -> float | None:
        return None if self.after is None else self.after.accuracy

    def __repr__(self) -> str:
        parts = [
            f"parameters {self.parameters_before:,} -> {self.parameters:,}",
            f"mean rank {np.mean(self.ranks_before):.1f} -> {np.mean(self.ranks):.1f}",
            f"error {self.error:.3g}",
        ]
        if self.before and self.after:
            change = f"{self.before.headline} -> {self.after.headline.split()[1]}"
            parts.append(f"{data_name(self.is_validated)} {change}")
        return f"PruneResult({', '.join(parts)})"


def budget_of(model: nn.Module, max_params: int | None, keep: float | None) -> int | None:
    """Return the size that one of the two arguments asks for."""
    if max_params is not None and keep is not None:
        raise ValueError("give max_params or keep, not both")
    if keep is not None and not 0 < keep <= 1:
        raise ValueError(f"keep must be a fraction in (0, 1], got {keep}")
    if keep is not None:
        return int(keep * n_parameters(model))
    return None if max_params is None else positive("max_params", max_params)


def prune(
    model: nn.Module,
    data: Any = None,
    *,
    max_params: int | None = None,
    keep: float | None = None,
    max_drop: float | None = None,
    rank: int | None = None,
    validation: Any = None,
    task: TaskName | None = None,
    loss: Loss | None = None,
    device: DeviceLike = None,
) -> PruneResult:
    """Return a copy of a model with smaller bonds. The model itself stays as it is.

    All bonds of all tensor-network layers compete under one budget. With data, a direction counts
    by its effect on the outputs; without, by its Schmidt value, which is much less accurate.

    Args:
        model: A tensor-network model, or any module that contains some.
        data: As for ``fit``. About 4,000 samples are used, and they need no targets.
        max_params: The most parameters that the whole model may have.
        keep: The same as a fraction of its present size.
        max_drop: Instead of a size: prune as far as the validation accuracy falls by at most this,
            so 0.01 is one point. Where there is no accuracy, it bounds the loss's relative rise.
        rank: The largest size of any bond, alone or together with one of the above.
        validation: Data on which to measure, or a share of ``data``. ``max_drop`` needs data that
            the model was not trained on, and by default takes the share that ``fit`` held out.
        task: As for ``fit``. Without targets, outputs count as logits only if this, or the task
            that the model was trained for, is ``"classification"``.
        loss: As for ``fit``.
        device: Where to compute, and to put the result. By default, where the model is.
    """
    find_bonds(model)
    budget = budget_of(model, max_params, keep)
    if (budget, max_drop, rank) == (None, None, None) or None not in (budget, max_drop):
        raise ValueError("give one target: max_params, keep, max_drop or rank")
    if max_drop is not None and not 0 <= max_drop < 1:
        raise ValueError(f"max_drop must be a fraction in [0, 1), got {max_drop}")
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise ValueError("the model has weights that are NaN or infinite")
    if task not in (None, *get_args(TaskName)):
        raise ValueError(f"task must be one of {get_args(TaskName)}, got {task!r}")
    rank = None if rank is None else positive("rank", rank)
    with torch.inference_mode(False), running_eagerly(model):
        model = copy_of(model).to(device if device is None else usable(device))
        note_unknown_training(model)
        if task is not None:
            update_provenance(model, task=task)
        sample, judge, doubt = _data(model, data, validation, max_drop is not None)
        settled = _task(model, judge, loss, task)
        if max_drop is not None and settled is None:
            raise ValueError("max_drop needs data or validation data with targets")
        if max_drop is not None and doubt:
            raise SeenDataError(doubt)
        return _prune(model, sample, judge, settled, budget, max_drop, rank, doubt is None)


def _data(
    model: nn.Module, data: Any, validation: Any, has_floor: bool
) -> tuple[Tensors | None, Source | None, str | None]:
    """Return a sample to prune by, data to measure on, and why that is no validation data."""
    source = None if data is None else as_source(data, model)
    judge: Source | None = None
    doubt: str | None = "there is no validation data"
    is_share = isinstance(validation, float) or (validation is None and has_floor)
    if is_share and source is not None:
        source, judge, doubt = unseen_share(model, source, validation)
    elif validation is not None:
        judge = as_source(validation, model)
        doubt = doubt_about(model, judge, source)
    sample = None if source is None else sample_of(source)
    return sample, judge or sample, doubt


def _task(
    model: nn.Module, judge: Source | None, loss: Loss | None, task: TaskName | None
) -> Task | None:
    """Return the task, or None if there is nothing to measure."""
    has_loss = loss is not None or hints_of(unwrapped(model)).suggested_loss is not None
    if judge is None or (judge.sample(1)[1] is None and not has_loss):
        return None
    return infer_task(model, judge, loss, task)


def _prune(
    model: nn.Module,
    sample: Tensors | None,
    judge: Source | None,
    task: Task | None,
    budget: int | None,
    max_drop: float | None,
    rank: int | None,
    is_validated: bool,
) -> PruneResult:
    def evaluate(candidate: nn.Module) -> Any:
        return None if task is None or judge is None else judged(candidate, judge, task, World())

    before = evaluate(model)
    if max_drop is not None:
        check_start(before)
    balancing = Balancing(model, _factors(model, sample, task), rank)
    level = balancing.top if budget is None else balancing.level_within(budget)
    if max_drop is not None:
        level = bisect_left(
            range(level + 1),
            True,
            key=lambda k: passes(evaluate(balancing.pruned(k)), before, max_drop),
        )
    if level > balancing.top and rank is not None and rank < max(balancing.sizes):
        raise ValueError(f"rank={rank} alone loses more than max_drop={max_drop}; relax either")
    # Past the top, no level keeps to the floor.
    small = model if level > balancing.top else balancing.pruned(level)
    return PruneResult(
        model=small,
        ranks_before=balancing.sizes,
        ranks=sizes_of(find_bonds(small)),
        parameters_before=n_parameters(model),
        parameters=n_parameters(small),
        error=balancing.discarded(level) if sample is None else _output_error(model, small, sample),
        before=before,
        after=evaluate(small),
        spectra=balancing.spectra,
        is_validated=is_validated,
    )


def _factors(model: nn.Module, sample: Tensors | None, task: Task | None) -> importance.Factors:
    if sample is None:
        return importance.from_weights(find_bonds(model))
    x = sample.sample(sample.n_samples)[0]
    with torch.no_grad(), in_mode(model, False):
        output = call(model, sample.sample(1)[0])
    name = provenance_of(model).task if task is None else task.name
    are_logits = output.ndim == 2 and output.shape[1] > 1 and name == "classification"
    frozen = [
        p
        for p in model.parameters()
        if not p.requires_grad and (p.is_floating_point() or p.is_complex())
    ]
    for parameter in frozen:
        parameter.requires_grad_(True)
    factors = importance.from_data(model, find_bonds(model), x, are_logits)
    for parameter in frozen:
        parameter.requires_grad_(False)
    return factors


def _output_error(model: nn.Module, small: nn.Module, sample: Source) -> float:
    error = size = 0.0
    with torch.no_grad(), in_mode(model, False), in_mode(small, False):
        for x, _ in sample.batches(BATCH_SIZE):
            output = exact(call(model, x))
            error += float((exact(call(small, x)) - output).norm()) ** 2
            size += float(output.norm()) ** 2
    return math.sqrt(error / size) if size else 0.0
