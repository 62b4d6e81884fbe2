"""Second moments of what each layer gets, and of the gradients at what it gives."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from tqdm import tqdm

from tnlib.linalg.chains import exact
from tnlib.linalg.low_rank import Metric
from tnlib.pruning.probing import N_SAMPLES, check_finite, probed
from tnlib.pruning.tensorizing.layers import Dense, dense_output, intercepted
from tnlib.training.batches import Inputs, call, length, row_shapes, select
from tnlib.training.data import Loader, Source
from tnlib.training.rng import preserved

# Sizes count the values that the widest layer gets and gives.
_MOST_PER_CALL, _MOST_HELD = 10**6, 60 * 10**6
_MOST_SAMPLES_PER_CALL = 256
_BLOCK = 768  # Only the blocks of a moment on and above its diagonal are summed.
_INPUT_RIDGE = 0.1  # Times the median variance, and the number of inputs for each row.
# Times the gradients' mean variance. They are far noisier than inputs, so directions are chosen with
# a large ridge. Errors are compared with a small one, or layers with few active outputs would get most.
RIDGE_TO_FIT, RIDGE_TO_COMPARE = 1.0, 0.05


class Moments:
    """Weighted sums of rows, and of their outer products."""

    def __init__(self, centres: bool) -> None:
        self.centres, self.n_rows, self.total = centres, 0, 0.0

    def add(self, rows: Tensor, weights: Tensor | None = None) -> None:
        if weights is None:
            weights = rows.real.new_ones(len(rows))
        elif not weights.all():
            rows, weights = rows[weights > 0], weights[weights > 0]
        if not len(rows):
            return
        if not self.n_rows:  # Sums about the first mean lose no digits to a large offset.
            self.shift = rows.mean(0) * self.centres
            self.first, self.second = 0 * self.shift, rows.new_zeros(rows.shape[1], rows.shape[1])
        scaled = (rows - self.shift).mul_(weights.sqrt()[:, None])
        self.n_rows, self.total = self.n_rows + len(rows), self.total + float(weights.sum())
        self.first += weights.sqrt().to(rows.dtype) @ scaled
        for start in range(0, len(self.second), _BLOCK):
            block = self.second[start : start + _BLOCK, start:]
            block.addmm_(scaled[:, start : start + _BLOCK].mH, scaled[:, start:])

    def mean(self) -> Tensor:
        """Return the mean row, or zeros unless the moments are centred."""
        return (exact(self.shift) + exact(self.first) / self.total) * self.centres

    def covariance(self) -> Tensor:
        check_finite(self.first, self.second.diagonal())
        upper, offset = self.second.triu(), exact(self.first) / self.total * self.centres
        matrix = exact(upper.add_(self.second.triu(1).mH)).div_(self.total)
        return matrix.addr_(offset.conj(), offset, alpha=-1)


def input_side(inputs: Moments) -> Tensor:
    """Return the inputs' covariance, drawn towards the identity as far as rows are few."""
    matrix = inputs.covariance()
    variances, share = matrix.diagonal().real, _INPUT_RIDGE * len(matrix) / inputs.n_rows
    matrix.diagonal().add_(min(share, 1) * variances.median() + 1e-6 * variances.mean() + 1e-100)
    return matrix


@dataclass
class Measured:
    """What one layer has met.

    Attributes:
        weights: For each batch in which the layer ran just once, how much each row matters. Padding
            has no gradient, and so counts for nothing.
    """

    inputs: Moments
    gradients: Moments = field(default_factory=lambda: Moments(centres=False))
    weights: dict[int, Tensor] = field(default_factory=dict)

    def metric(self, ridge: float, inputs: Moments | None = None) -> Metric:
        """Return the norm that tells how much a change of the weight changes the outputs."""
        right = self.gradients.covariance().mul_(self.gradients.total)
        right.diagonal().add_(ridge * right.diagonal().real.mean() + 1e-100)
        return Metric(input_side(inputs or self.inputs), right)


def sample_batches(model: nn.Module, layers: Sequence[Dense], source: Source) -> list[Inputs]:
    """Return about 4,000 samples in small batches, or fewer if the layers' values are large."""
    sizes, batches = [1], list[Inputs]()

    def sized(layer: Dense, x: Tensor) -> Tensor:
        y = dense_output(layer, x)
        sizes.append(x.numel() + y.numel())
        return y

    def size_of(x: Inputs) -> int:
        del sizes[1:]
        with torch.no_grad(), intercepted(layers, sized):
            call(model, select((x, None), slice(1))[0])
        return max(sizes)

    known: dict[object, int] = {}
    n_samples = n_held = 0
    for x in _shuffled(source):
        shapes = row_shapes((x, None))
        size = known[shapes] = known.get(shapes) or size_of(x)
        step = max(1, _MOST_PER_CALL // size)
        for start in range(0, length(x), step):
            batches.append(select((x, None), slice(start, start + step))[0])
            n_samples, n_held = n_samples + length(batches[-1]), n_held + length(batches[-1]) * size
            if n_samples >= N_SAMPLES or n_held >= _MOST_HELD:
                return batches
    return batches


def _shuffled(source: Source) -> Iterator[Inputs]:
    with preserved(source.generators):
        seed = None if isinstance(source, Loader) else 0  # A loader has its own order.
        yield from (x for x, _ in source.batches(_MOST_SAMPLES_PER_CALL, seed))


def measure(
    model: nn.Module,
    layers: Sequence[Dense],
    batches: Sequence[Inputs],
    classifies: bool | None,
    progress: bool,
) -> dict[Dense, Measured]:
    """Return the moments of the layers that the outputs depend on, from one pass over the batches."""
    found = {layer: Measured(Moments(centres=layer.bias is not None)) for layer in layers}
    calls: list[tuple[Dense, Tensor, Tensor]] = []

    def watched(layer: Dense, x: Tensor) -> Tensor:
        y = dense_output(layer, x)
        if torch.is_grad_enabled():  # The model may go on to change either in place.
            calls.append((layer, x.detach().clone(), y if y.requires_grad else y.requires_grad_()))
        return y.clone()

    generator = torch.Generator().manual_seed(0)
    with intercepted(layers, watched):
        for number, x in enumerate(tqdm(batches, "measuring", unit="batch", disable=not progress)):
            output, probe = probed(model, x, classifies, generator)
            if not (calls and output.requires_grad):
                calls.clear()
                continue
            grads = torch.autograd.grad(
                output, [y for *_, y in calls], probe, materialize_grads=True
            )
            counts = Counter(layer for layer, *_ in calls)
            for (layer, given, _), grad in zip(calls, grads, strict=True):
                rows, own = layer.output_rows(grad), found[layer]
                check_finite(weights := rows.norm(dim=1))
                own.gradients.add(rows[weights > 0])
                own.inputs.add(layer.input_rows(given), weights)
                if counts[layer] == 1:
                    own.weights[number] = weights
            del output, probe, grads, calls[:]
    return {layer: own for layer, own in found.items() if own.inputs.n_rows}
