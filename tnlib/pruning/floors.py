"""Finds data that a model was not trained on, and judges pruned models on it."""

import math
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

from torch import Tensor, nn

from tnlib.checkpoint.attachments import copy_of
from tnlib.devices import DeviceLike, usable
from tnlib.pruning.probing import sample_size
from tnlib.training import leakage
from tnlib.training.batches import output_of
from tnlib.training.data import Source, Tensors, as_source
from tnlib.training.distributed import World
from tnlib.training.evaluation import Evaluation, measure
from tnlib.training.tasks import Task

_FEWEST_HELD_BACK, _MOST_HELD_BACK = 20, 2000
_MOST_COMPARED = 2**17  # Rows that are compared one by one, where both data sets are at hand.


class SeenDataError(ValueError):
    """A floor was asked for, but the model may have been trained on the data that would judge it."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"a floor (max_drop or min_accuracy) needs unseen data, but {cause}. Pass other samples "
            "as validation=(x, y), or train with fit(..., validation=0.1), or ask for a size"
        )
        self.cause = cause


class Split(NamedTuple):
    """Samples to prune and retrain with, samples to measure on, and why those may not be unseen."""

    source: Source
    judge: Source
    doubt: str | None


def sample_of(source: Source) -> Tensors:
    return Tensors(source.convert, source.sample(sample_size(source)[0]))


def working_copy(model: nn.Module, device: DeviceLike) -> nn.Module:
    """Return a copy. One without a sketch has seen more than any later ``fit`` shows."""
    model = copy_of(model).to(device if device is None else usable(device))
    if not leakage.seen_by(model).counts:
        leakage.remember(model, leakage.Sketch(is_partial=True))
    return model


def split_data(
    model: nn.Module, whole: Source, validation: object, world: World, retrains: bool
) -> Split:
    """Take the given data or share for validation, or else the share that ``fit`` held out."""
    if not (validation is None or isinstance(validation, Real)):
        judge = as_source(validation, model)
        # With sharded data each process has its own evidence, and all must decide alike.
        doubts = world.gathered(doubt_about(model, judge, whole, retrains))
        return Split(whole, judge, next(filter(None, doubts), None))
    share, doubt = None if validation is None else float(validation), None
    if any(leakage.seen_by(module).is_partial for module in model.modules()):
        doubt = "nothing records all that the model was trained on"
    elif (split := _split_of_fit(model, whole)) is None:
        doubt = "fit held out none of this data"
    elif share is None:
        return split
    elif round(share * whole.n_samples) > split.judge.n_samples:  # Smaller shares lie within it.
        doubt = f"fit held out only {split.judge.n_samples:,} samples of this data"
    source, judge = (whole, sample_of(whole)) if share is None else whole.split(share)
    return Split(source, judge, doubt)


def held_back(source: Source, world: World) -> tuple[Source, Source | None]:
    """Return samples to retrain on, and a few others by which to check that it has helped.

    The model has seen those, which favours it as it was. So retraining that wins on them is very
    likely to win on unseen data too.
    """
    count, split = min(source.n_samples // 10, _MOST_HELD_BACK), None
    if count >= _FEWEST_HELD_BACK:
        with suppress(ValueError):  # Not every loader can be split.
            split = source.split(count / source.n_samples)
    return split if all(world.gathered(bool(split))) and split else (source, None)


def doubt_about(
    model: nn.Module, judge: Source, source: Source | None = None, retrains: bool = False
) -> str | None:
    """Return why the given validation data is not unseen, or None if nothing shows that."""
    if leakage.was_seen(model, judge):
        return "the model was trained on the validation data, or on part of it"
    if source is None:
        return None
    # Reading all of a loader could take longer than pruning.
    source = source if isinstance(source, Tensors) else sample_of(source)
    seen = leakage.seen_by(model)
    is_training_data = retrains or seen.is_partial or seen == leakage.sketch_of(source)
    if is_training_data and leakage.overlaps(
        leakage.sketch_of(source, _MOST_COMPARED), leakage.sketch_of(judge, _MOST_COMPARED)
    ):
        return "the validation data repeats samples of the training data"
    return None


def _split_of_fit(model: nn.Module, whole: Source) -> Split | None:
    """Return the split that ``fit`` made of this data, if the model has seen only its first part.

    Data that the sketch does not recognize may still be the training data, scaled or augmented.
    So a share counts as unseen only if the model was trained on exactly the samples that are left.
    """
    seen = leakage.seen_by(model)
    try:
        rest, held = whole.split(1 - seen.n_samples / whole.n_samples)
    except ValueError:  # No samples would be left over, or this loader cannot be split.
        return None
    is_unseen = seen == leakage.sketch_of(rest) and not leakage.was_seen(model, held)
    return Split(rest, held, None) if is_unseen else None


def judged(model: nn.Module, data: Source, task: Task, world: World) -> Evaluation:
    """Like ``measure``, but the loss is NaN if any output is not finite, which a loss may hide."""
    finite: list[Tensor] = []
    with model.register_forward_hook(
        lambda _, __, it: finite.append(output_of(it).isfinite().all())
    ):
        result = measure(model, data, task, world)
    return result if all(world.gathered(all(finite))) else replace(result, loss=math.nan)


def check_floor(before: Evaluation, doubt: str | None) -> None:
    """Raise unless a model that starts from this result can be held to a floor."""
    if doubt:
        raise SeenDataError(doubt)
    if not math.isfinite(before.loss):
        raise ValueError(
            "the model's outputs or loss are NaN or infinite on the validation data, so it cannot "
            "be held to a floor"
        )


def check_fractions(**limits: float | None) -> None:
    for name, value in limits.items():
        if value is not None and not 0 <= value <= 1:
            raise ValueError(f"{name} must be a fraction from 0 to 1, got {value}")


def passes(
    result: Evaluation, before: Evaluation, max_drop: float | None, min_accuracy: float | None
) -> bool:
    """Return whether a result is finite and keeps to the floors.

    ``max_drop`` bounds the fall of the accuracy, or where there is none, the loss's relative rise.
    """
    if not math.isfinite(result.loss) or (result.accuracy or 0) < (min_accuracy or 0):
        return False
    if max_drop is None:
        return True
    if result.accuracy is None or before.accuracy is None:
        return result.loss <= before.loss + max_drop * abs(before.loss)
    return result.accuracy >= before.accuracy - max_drop - 1e-12


def data_name(is_validated: bool) -> str:
    return "validation" if is_validated else "training"
