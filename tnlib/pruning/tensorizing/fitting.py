"""Fits the new layers to what the dense ones give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from tqdm import tqdm

from tnlib.linalg.chains import exact
from tnlib.linalg.low_rank import Metric
from tnlib.pruning.tensorizing import formats
from tnlib.pruning.tensorizing.formats import Option
from tnlib.pruning.tensorizing.layers import Dense
from tnlib.pruning.tensorizing.lockstep import Arrival
from tnlib.pruning.tensorizing.moments import RIDGE_TO_FIT, Measured, Moments

_CORRECTION = 0.3  # The share of earlier layers' errors that a layer makes up for.


def metric_of(layer: Dense, measured: Mapping[Dense, Measured], ridge: float) -> Metric:
    """Without moments, errors count relative to the weight's norm."""
    if layer in measured:
        return measured[layer].metric(ridge)
    matrix = exact(layer.matrix)
    left, right = [torch.eye(size, dtype=matrix.dtype, device="cpu") for size in matrix.shape]
    return Metric(left / max(float(matrix.norm()), 1e-150) ** 2, right)


@dataclass
class Fitter:
    """Builds the chosen form of each layer.

    Attributes:
        errors: For each layer that was built, the relative error of its weight, in its metric.
    """

    chosen: Mapping[Dense, Option]
    measured: dict[Dense, Measured]
    n_cores: int | None
    bar: tqdm
    errors: dict[Dense, float] = field(default_factory=dict)

    def alone(self, layer: Dense) -> nn.Module:
        """Fit a layer to the inputs that it has in the dense model."""
        matrix, own = exact(layer.matrix), self.measured.get(layer)
        mean = matrix.new_zeros(len(matrix)) if own is None else own.inputs.mean()
        return self._built(layer, matrix, metric_of(layer, self.measured, RIDGE_TO_FIT), mean)

    def after_others(self, layer: Dense, arrivals: Sequence[Arrival]) -> nn.Module:
        """Fit a layer from what it gets now to what it gave in the dense model."""
        own, inputs = self.measured[layer], Moments(centres=layer.bias is not None)
        cross = layer.matrix.new_zeros(layer.n_inputs, layer.n_outputs)
        drift = cross.new_zeros(layer.n_outputs)
        for number, dense, changed in arrivals:
            rows, weights = layer.input_rows(changed), own.weights[number]
            if len(weights) != len(rows):
                weights = weights.mean().nan_to_num().expand(len(rows))
            inputs.add(rows, weights)
            if inputs.n_rows:
                missing = (layer.input_rows(dense - changed) @ layer.matrix) * weights[:, None]
                cross.addmm_((rows - inputs.shift).mH, missing)
                drift += missing.sum(0)
        matrix, metric, mean = exact(layer.matrix), own.metric(RIDGE_TO_FIT, inputs), inputs.mean()
        drift, cross = exact(drift) / inputs.total, exact(cross) / inputs.total
        cross -= (mean - exact(inputs.shift)).conj()[:, None] * drift
        target = matrix + _CORRECTION * torch.cholesky_solve(
            cross, torch.linalg.cholesky(metric.left)
        )
        return self._built(layer, target, metric, mean)

    def _built(self, layer: Dense, target: Tensor, metric: Metric, mean: Tensor) -> nn.Module:
        """Any bias makes the mean input give what it gives in the dense layer."""
        new, weight = formats.build(layer, self.chosen[layer], target, metric, self.n_cores)
        lost, whole = [float(metric.squared(it)) for it in (target - weight, target)]
        self.errors[layer] = (lost / whole) ** 0.5 if whole > 0 and lost > 0 else 0.0
        if layer.bias is not None:
            bias = exact(layer.bias) + mean @ (exact(layer.matrix) - weight)
            new.bias = nn.Parameter(bias.to(layer.bias.dtype).to(layer.bias.device))
        self.measured.pop(layer, None)
        self.bar.update()
        return new
