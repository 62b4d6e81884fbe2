"""The effects of inputs on a model's outputs.

To *average an input out* is to replace its vector by the mean one. The model is linear in that vector,
so this is the exact mean over the input's values, drawn apart from those of the other inputs.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from scipy.special import roots_legendre
from torch import Tensor

from tnlib.devices import as_tensor
from tnlib.embeddings import Channels
from tnlib.interpret.multilinear import Multilinear
from tnlib.interpret.subject import MOST_ELEMENTS, Subject, subject_of
from tnlib.training.batches import Inputs
from tnlib.training.data import Source, as_source

_GRID = 50


@torch.inference_mode(False)
@torch.no_grad()
def baseline(model: object, background: object = None) -> Any:
    """Return the outputs with every input averaged out, ``(output,)``; see ``shapley_values``."""
    subject = subject_of(model)
    pairs = zip(subject.terms, subject.means(background), strict=True)
    return subject.of_outputs(torch.stack([term(mean[None])[0] for term, mean in pairs]).sum(0))


@torch.inference_mode(False)
@torch.no_grad()
def shapley_values(
    model: object, x: object, background: object = None, *, outputs: Sequence[int] | None = None
) -> Any:
    """Return what each input adds to each output, as ``(sample, input, output)``.

    A sample's values sum to its outputs less the ``baseline``. Each sample and output costs as much
    as a training step on a batch of half as many samples as there are inputs.

    Args:
        model: A chain, a tree, an ``Ensemble`` of those, or an estimator.
        x: The samples to explain, as the model takes them.
        background: The samples over which an absent input is averaged. For an estimator or a model
            with fitted embeddings, by default the training data.
        outputs: The positions of the outputs to explain. By default, all.

    Example:
        >>> import tnlib as tn
        >>> model = tn.models.MPSLayer(5, out_dim=3, bond_dim=2, embedding=tn.embeddings.Poly(2))
        >>> shapley_values(model, torch.rand(7, 4), torch.rand(100, 4)).shape
        torch.Size([7, 4, 3])
    """
    subject = subject_of(model)
    source, means = subject.source(x), subject.means(background)
    wanted, parts = _outputs(subject, means, outputs), []
    for batch in subject.batches(source, (subject.n_inputs + 1) // 2):
        pairs = zip(subject.terms, means, strict=True)
        parts.append(sum(_integrated(term, batch, mean, wanted) for term, mean in pairs))
    return subject.of_samples(subject.scaled(torch.cat(parts), wanted))  # type: ignore[arg-type]


@lru_cache(maxsize=16)
def _quadrature(n_inputs: int) -> np.ndarray:
    """Return points in [0, 1] and their weights, exact for polynomials of a degree below this."""
    points, weights = roots_legendre((n_inputs + 1) // 2)
    return np.stack([(points + 1) / 2, weights / 2])


def _integrated(term: Multilinear, x: Inputs, mean: Tensor, outputs: Sequence[int]) -> Tensor:
    """Integrate the gradient along the line from the mean to each sample, as Owen's theorem allows."""
    steps = term.embed(x) - mean
    rule, totals = (
        torch.tensor(_quadrature(len(term.dims)), dtype=steps.dtype, device=steps.device),
        steps.new_zeros(len(outputs), steps.numel()),
    )
    for points, weights in rule.split(max(1, MOST_ELEMENTS // steps.numel()), 1):
        on_the_way = torch.addcmul(mean, points[:, None, None], steps).flatten(0, 1)
        for total, gradient in zip(totals, term.gradients(on_the_way, outputs), strict=True):
            total += weights @ gradient.reshape(len(weights), -1)
    return torch.stack([term.by_input(total.view_as(steps) * steps) for total in totals], 2)


def _outputs(subject: Subject, means: Sequence[Tensor], wanted: Sequence[int] | None) -> list[int]:
    count = subject.terms[0](means[0][None]).shape[1]
    found = list(range(count)) if wanted is None else np.atleast_1d(wanted).tolist()
    if not found or not set(found) <= set(range(count)):
        raise ValueError(f"outputs must be positions from 0 to {count - 1}, got {wanted}")
    return found


def _changes(
    subject: Subject, vectors: Sequence[Tensor], means: Sequence[Tensor], outputs: Sequence[int]
) -> Tensor:
    """Return how much averaging out each input alone lowers the outputs, ``(sample, input, output)``."""
    total = sum(
        torch.stack([term.by_input(it * (own - mean)) for it in term.gradients(own, outputs)], 2)
        for term, own, mean in zip(subject.terms, vectors, means, strict=True)
    )
    changes = subject.scaled(as_tensor(total), outputs)
    # Adding one number to all of a classifier's logits changes nothing.
    return changes - changes.mean(2, True) if subject.classifies and len(outputs) > 1 else changes


@torch.inference_mode(False)
@torch.no_grad()
def importances(model: object, x: object) -> Any:
    """Return how much the outputs change when each input is averaged out over ``x``, ``(input,)``.

    It is the root mean square over the samples and outputs. The arguments are as for
    ``shapley_values``.
    """
    subject = subject_of(model)
    source, means = subject.source(x), subject.means(x)
    outputs = _outputs(subject, means, None)
    total = torch.zeros((), device="cpu")
    for batch in subject.batches(source):
        vectors = [term.embed(batch) for term in subject.terms]
        total = total + _changes(subject, vectors, means, outputs).square().mean(2).sum(0)
    return subject.of_inputs((total / source.n_samples).sqrt())


@torch.inference_mode(False)
@torch.no_grad()
def interactions(model: object, x: object) -> Any:
    """Return how far the effect of each input depends on each other one, ``(input, input)``.

    It is the root mean square of ``f - f(without i) - f(without j) + f(without both)``, which is 0
    if the effects of ``i`` and ``j`` just add up. It costs ``importances`` once for each input.
    """
    subject = subject_of(model)
    source, means = subject.source(x), subject.means(x)
    outputs, total = _outputs(subject, means, None), torch.zeros((), device="cpu")
    for batch in subject.batches(source):
        vectors = [term.embed(batch) for term in subject.terms]
        alone, rows = _changes(subject, vectors, means, outputs), []
        for position in range(subject.n_inputs):
            each = zip(subject.terms, vectors, means, strict=True)
            without = [torch.where(term.owners == position, mean, own) for term, own, mean in each]
            rows.append(
                (alone - _changes(subject, without, means, outputs)).square().mean(2).sum(0)
            )
        total = total + torch.stack(rows).fill_diagonal_(0)
    return subject.of_inputs(((total + total.T) / (2 * source.n_samples)).sqrt())


@torch.inference_mode(False)
@torch.no_grad()
def partial_dependence(model: object, x: object, input: Hashable, *, values: Any = None) -> Any:
    """Return the mean outputs over ``x`` when one input is set to each of some values.

    Args:
        model: As for ``shapley_values``.
        x: The samples, whose other inputs stay as they are.
        input: Its position, or for an estimator its column's name.
        values: By default, up to 50 quantiles of that input in ``x``, or all its categories. If
            inputs are vectors, give these as ``(value, size)``.

    Returns:
        A ``Dependence``, or for an estimator a table with a row for each value.
    """
    subject = subject_of(model)
    source, position = subject.source(x), subject.position(input)
    first = source.sample(1)[0]
    if not isinstance(first, Tensor):
        raise TypeError("partial dependence needs the samples as one tensor")
    grid = (
        _default_grid(subject, source, position)
        if values is None
        else subject.grid(position, values)
    )
    rows = first.repeat_interleave(len(grid), 0)
    _values_of(subject, rows, position).copy_(grid)
    as_source(rows, subject.model)  # Raises if the values do not suit the embedding.
    outputs = _outputs(subject, [subject.terms[0].embed(first)[0]], None)
    total = torch.zeros((), device=first.device)
    for term in subject.terms:
        is_own = term.owners == position
        wanted = term.embed(rows)[:, is_own]
        for batch in subject.batches(source):  # The outputs are linear in this input's vector.
            vectors = term.embed(batch)
            slopes = torch.stack([it[:, is_own] for it in term.gradients(vectors, outputs)], 2)
            total = total + (wanted @ slopes.sum(0) if is_own.any() else term(vectors).sum(0))
    return subject.of_grid(position, grid, total.expand(len(grid), -1) / source.n_samples)


def _values_of(subject: Subject, x: Any, position: int) -> Tensor:
    """Return a view of one input in a contiguous batch: ``(batch,)``, or ``(batch, size)``."""
    embedding = subject.terms[0].network.embedding
    if isinstance(embedding, Channels):
        return x.view(len(x), embedding.channels, -1)[:, :, position]
    return x[:, position] if embedding is None else x.view(len(x), -1)[:, position]


def _default_grid(subject: Subject, source: Source, position: int) -> Tensor:
    found = torch.cat([_values_of(subject, it, position).cpu() for it in subject.batches(source)])
    if found.ndim > 1 or not len(found := found[~found.isnan()].sort().values):
        raise ValueError(
            "give values=, since this input is a vector, or is missing in every sample"
        )
    if len(found.unique()) > _GRID and not subject.holds_categories(position):
        found = found[torch.linspace(0.01, 0.99, _GRID, device="cpu").mul(len(found)).long()]
    return found.unique()
