"""One-shot pruning, without retraining."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
import torch
from torch import nn

from tnlib.checkpoint.attachments import running_eagerly
from tnlib.devices import DeviceLike
from tnlib.linalg.chains import exact
from tnlib.models.pruned_inputs import PrunableInputs
from tnlib.modules import check_finite, check_module, in_mode, n_parameters, unwrapped
from tnlib.provenance import provenance_of, update_provenance
from tnlib.pruning import floors
from tnlib.pruning.candidates import Candidates
from tnlib.pruning.probing import sample_size
from tnlib.rpn import RPNHead
from tnlib.sizes import positive
from tnlib.training.batches import call
from tnlib.training.data import Source, as_source
from tnlib.training.distributed import ALONE
from tnlib.training.evaluation import BATCH_SIZE, Evaluation
from tnlib.training.hints import hints_of
from tnlib.training.pretrained import n_tokens
from tnlib.training.tasks import Loss, Task, TaskName, check_task_name, infer_task

InputLayer = PrunableInputs | RPNHead


@dataclass(frozen=True, repr=False)
class PruneResult:
    """A pruned model, and what changed.

    Attributes:
        model: The new model.
        ranks_before: The size of each prunable bond, layer by layer.
        ranks: The same after pruning. A site that is dropped takes one bond with it.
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
    def kept_inputs(self) -> list[int] | None:
        """The positions of the inputs that the first chain, tree or RPN head still reads."""
        return kept_inputs_of(self.model)

    @property
    def accuracy_before(self) -> float | None:
        """That of ``before``, for a classifier."""
        return None if self.before is None else self.before.accuracy

    @property
    def accuracy(self) -> float | None:
        """That of ``after``, for a classifier."""
        return None if self.after is None else self.after.accuracy

    def __repr__(self) -> str:
        parts = [f"parameters {self.parameters_before:,} -> {self.parameters:,}"]
        if self.ranks:
            parts.append(f"mean rank {np.mean(self.ranks_before):.1f} -> {np.mean(self.ranks):.1f}")
        if kept := self.kept_inputs:
            parts.append(f"{len(kept):,} inputs")
        parts.append(f"error {self.error:.3g}")
        if self.before and self.after:
            change = f"{self.before.headline} -> {self.after.headline.split()[1]}"
            parts.append(f"{floors.data_name(self.is_validated)} {change}")
        return f"PruneResult({', '.join(parts)})"


def first_input_layer(model: nn.Module) -> InputLayer | None:
    """Return the first layer that can tell which inputs it reads."""
    return next((it for it in model.modules() if isinstance(it, InputLayer)), None)


def kept_inputs_of(model: nn.Module) -> list[int] | None:
    layer = first_input_layer(model)
    return None if layer is None else layer.kept_inputs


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
    data: object = None,
    *,
    max_params: int | None = None,
    keep: float | None = None,
    max_drop: float | None = None,
    rank: int | None = None,
    bonds_only: bool = False,
    validation: object = None,
    task: TaskName | None = None,
    loss: Loss | None = None,
    device: DeviceLike = None,
) -> PruneResult:
    """Return a smaller copy of a model, which takes the same inputs. The model stays as it is.

    With data, all that can shrink competes under one budget, by its effect on the outputs: bonds,
    the input directions and sites of chains and trees, and the units and inputs of RPN heads. Without
    data, only bonds do, by their Schmidt values, which is much less accurate.

    Args:
        model: A tensor-network model, or any module that contains some.
        data: As for ``fit``. About 4,000 samples are used, and they need no targets.
        max_params: The most parameters that the whole model may have.
        keep: The same as a fraction of its present size.
        max_drop: Instead of a size: prune as far as the validation accuracy falls by at most this,
            so 0.01 is one point. Where there is no accuracy, it bounds the loss's relative rise.
        rank: The largest size of any bond, together with one of the above. Alone, it changes
            only bonds.
        bonds_only: Whether to keep all inputs and units whole, so that a chain still has ``tensors``,
            a norm and an entropy.
        validation: Data on which to measure, or a share of ``data``. ``max_drop`` needs data that
            the model was not trained on, and by default takes the share that ``fit`` held out.
        task: As for ``fit``. Without targets, outputs count as logits only if this, or the task
            that the model was trained for, is ``"classification"``.
        loss: As for ``fit``.
        device: Where to compute, and to put the result. By default, where the model is.

    Example:
        >>> import tnlib as tn
        >>> data = tn.datasets.load("digits")
        >>> model = tn.models.MPSLayer(65, None, 10, 6, embedding=tn.embeddings.Poly(2))
        >>> small = tn.prune(model, data.train, max_params=2000).model
        >>> small.n_parameters() <= 2000
        True
    """
    check_module(model)
    budget = budget_of(model, max_params, keep)
    if (budget, max_drop, rank) == (None, None, None) or None not in (budget, max_drop):
        raise ValueError("give one target: max_params, keep, max_drop or rank")
    floors.check_fractions(max_drop=max_drop)
    check_finite(model)
    check_task_name(task)
    rank = None if rank is None else positive("rank", rank)
    with torch.inference_mode(False), running_eagerly(model):
        model = floors.working_copy(model, device)
        if task is not None:
            update_provenance(model, task=task)
        sample, judge, doubt = _data(model, data, validation, max_drop is not None)
        settled = task_of(model, judge, loss, task)

        def evaluate(it: nn.Module) -> Evaluation | None:
            return floors.judged(it, judge, settled, ALONE) if judge and settled else None

        def fails(level: int) -> bool:
            after = evaluate(candidates.pruned(level))
            return not (before and after and floors.passes(after, before, max_drop, None))

        before = evaluate(model)
        if max_drop is not None:
            if before is None:
                raise ValueError("max_drop needs data or validation data with targets")
            floors.check_floor(before, doubt)
        are_logits = classifies(model, settled, task)
        bonds_only = bonds_only or (budget, max_drop) == (None, None)
        goal = 0 if max_drop is not None else n_parameters(model) if budget is None else budget
        candidates = Candidates(
            model, sample, are_logits, rank=rank, bonds_only=bonds_only, goal=goal
        )
        level = candidates.first if budget is None else candidates.level_within(budget)
        if max_drop is not None:
            level += bisect_left(range(level, candidates.last + 1), True, key=fails) - 1
        if level < candidates.first:  # No level keeps to the floor.
            if rank is not None and rank < max(candidates.ranks(0), default=0):
                raise ValueError(
                    f"rank={rank} alone loses more than max_drop={max_drop}; relax either"
                )
            level = 0
        small = candidates.pruned(level)
        return PruneResult(
            model=small,
            ranks_before=candidates.ranks(0),
            ranks=candidates.ranks(level),
            parameters_before=n_parameters(model),
            parameters=n_parameters(small),
            error=_output_error(model, small, sample) if sample else candidates.discarded(level),
            before=before,
            after=evaluate(small),
            spectra=candidates.spectra,
            is_validated=doubt is None,
        )


def _data(
    model: nn.Module, data: object, validation: object, has_floor: bool
) -> tuple[Source | None, Source | None, str | None]:
    """Return a sample to prune by, data to measure on, and why that is no validation data."""
    if validation is None and (data is None or not has_floor):
        sample = None if data is None else floors.sample_of(as_source(data, model))
        return sample, sample, "there is no validation data"
    if data is not None:
        split = floors.split_data(model, as_source(data, model), validation, ALONE, False)
        return floors.sample_of(split.source), split.judge, split.doubt
    if isinstance(validation, Real):
        raise ValueError(f"validation={validation} is a share of the data, but no data is given")
    judge = as_source(validation, model)
    return None, judge, floors.doubt_about(model, judge)


def suggests_loss(model: nn.Module) -> bool:
    return hints_of(unwrapped(model)).suggested_loss is not None


def task_of(
    model: nn.Module, judge: Source | None, loss: Loss | None, task: TaskName | None
) -> Task | None:
    """Return the task, or None if there is nothing to measure."""
    if judge is None or (judge.sample(1)[1] is None and loss is None and not suggests_loss(model)):
        return None
    return infer_task(model, judge, loss, task)


def classifies(model: nn.Module, settled: Task | None, name: TaskName | None) -> bool | None:
    """Return whether the outputs are logits, or None if nothing has settled that."""
    name = settled.name if settled else name or provenance_of(model).task
    return None if name is None else name == "classification"


def _output_error(model: nn.Module, small: nn.Module, sample: Source) -> float:
    error = size = 0.0
    with torch.no_grad(), in_mode(model, False), in_mode(small, False):
        for x, _ in sample.batches(
            sample_size(sample)[1] if n_tokens(sample.sample(1)[0]) else BATCH_SIZE
        ):
            output = exact(call(model, x))
            error = math.hypot(error, (exact(call(small, x)) - output).norm())
            size = math.hypot(size, output.norm())
    return error / size if size else 0.0
