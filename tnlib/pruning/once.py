"""Pruning without retraining."""

import copy
import math
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from tnlib.devices import DeviceLike, usable
from tnlib.linalg.chains import exact
from tnlib.modules import in_mode, n_parameters
from tnlib.pruning import metrics
from tnlib.pruning.balancing import Balancing
from tnlib.pruning.bonds import find_bonds
from tnlib.sizes import positive
from tnlib.training.evaluation import BATCH_SIZE, Evaluation, measure
from tnlib.training.inference import infer_task
from tnlib.training.loop import HELD_OUT
from tnlib.training.processes import World
from tnlib.training.sources import Source, Tensors, as_source
from tnlib.training.tasks import Loss, Task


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
            parts.append(f"{self.before.headline} -> {self.after.headline.split()[1]}")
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


def within(result: Evaluation, reference: Evaluation, max_drop: float) -> bool:
    """Return whether accuracy fell, or else the loss rose relatively, by at most ``max_drop``."""
    if result.accuracy is None or reference.accuracy is None:
        return result.loss <= reference.loss + max_drop * abs(reference.loss)
    return result.accuracy >= reference.accuracy - max_drop - 1e-12


def prune(
    model: nn.Module,
    data: Any = None,
    *,
    max_params: int | None = None,
    keep: float | None = None,
    max_drop: float | None = None,
    rank: int | None = None,
    validation: Any = None,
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
        validation: Data on which to measure. For ``max_drop``, it defaults to a tenth of ``data``.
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
    with torch.inference_mode(False):
        model = copy.deepcopy(model).to(device if device is None else usable(device))
        source = None if data is None else as_source(data, model)
        judge = None if validation is None else as_source(validation, model)
        if max_drop is not None and judge is None and source is not None:
            source, judge = source.split(HELD_OUT)
        sample = None if source is None else Tensors(source.clean, source.sample(metrics.N_SAMPLES))
        rank = None if rank is None else positive("rank", rank)
        return _prune(model, sample, judge or sample, loss, budget, max_drop, rank)


def _prune(
    model: nn.Module,
    sample: Tensors | None,
    judge: Source | None,
    loss: Loss | None,
    budget: int | None,
    max_drop: float | None,
    rank: int | None,
) -> PruneResult:
    task = None
    if judge is not None and (
        judge.sample(1)[1] is not None or loss or hasattr(model, "suggested_loss")
    ):
        task = infer_task(model, judge, loss)

    def evaluate(candidate: nn.Module) -> Any:
        return None if task is None or judge is None else measure(candidate, judge, task, World())

    before, balancing = evaluate(model), Balancing(model, _factors(model, sample, task), rank)
    level = balancing.top if budget is None else balancing.level_within(budget)
    if max_drop is not None:
        if before is None:
            raise ValueError("max_drop needs data or validation data with targets")
        level = bisect_left(
            range(level),
            True,
            key=lambda k: within(evaluate(balancing.pruned(k)), before, max_drop),
        )
    small = balancing.pruned(level)
    error = balancing.discarded(level) if sample is None else _output_error(model, small, sample)
    sizes = (
        balancing.sizes,
        balancing.ranks(level).tolist(),
        n_parameters(model),
        n_parameters(small),
    )
    return PruneResult(small, *sizes, error, before, evaluate(small), balancing.spectra)


def _factors(model: nn.Module, sample: Tensors | None, task: Task | None) -> metrics.Factors:
    if sample is None:
        return metrics.from_weights(find_bonds(model))
    x = sample.sample(sample.n_samples)[0]
    with torch.no_grad(), in_mode(model, False):
        output = model(sample.sample(1)[0])
    # Without targets, a row of outputs is taken for logits.
    are_logits = output.ndim == 2 and output.shape[1] > 1 and (task is None or task.has_accuracy)
    frozen = [
        p
        for p in model.parameters()
        if not p.requires_grad and (p.is_floating_point() or p.is_complex())
    ]
    for parameter in frozen:
        parameter.requires_grad_(True)
    factors = metrics.from_data(model, find_bonds(model), x, are_logits)
    for parameter in frozen:
        parameter.requires_grad_(False)
    return factors


def _output_error(model: nn.Module, small: nn.Module, sample: Source) -> float:
    error = size = 0.0
    with torch.no_grad(), in_mode(model, False), in_mode(small, False):
        for x, _ in sample.batches(BATCH_SIZE):
            output = exact(model(x))
            error += float((exact(small(x)) - output).norm()) ** 2
            size += float(output.norm()) ** 2
    return math.sqrt(error / size) if size else 0.0
