"""Dense and hybrid models for 28 x 28 images, to compare with. All train through ``fit``.

Each takes images as ``(batch, 784)`` or ``(batch, 1, 28, 28)``, and returns ``(batch, n_classes)``.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.models import ConvMPSLayer


def mlp(
    dims: Sequence[int] = (784, 256, 10), *, dropout: float = 0.0, bias: bool = True
) -> nn.Sequential:
    """Return a perceptron with these widths, and ReLU and any dropout between its layers."""
    if len(dims) < 2:
        raise ValueError(f"dims must hold at least the numbers of inputs and outputs, got {dims}")
    layers: list[nn.Module] = [nn.Flatten()]
    for m, n in pairwise(dims[:-1]):
        layers += [nn.Linear(m, n, bias=bias), nn.ReLU()]
        layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers, nn.Linear(dims[-2], dims[-1], bias=bias))


def cnn(n_classes: int = 10) -> nn.Sequential:
    """Return two convolutions and two linear layers: 21,840 parameters for ten classes."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        nn.Flatten(),
        nn.Linear(320, 50),
        nn.ReLU(),
        nn.Linear(50, n_classes),
    )


def dualized_mlp(dims: Sequence[int] = (784, 256, 256, 10)) -> nn.Sequential:
    """Return a perceptron without biases, with orthogonal weights scaled by √(fan-out / fan-in)."""
    model = mlp(dims, bias=False)
    for weight in model.parameters():
        nn.init.orthogonal_(weight, gain=math.sqrt(weight.shape[0] / weight.shape[1]))
    return model


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Push all singular values towards 1, by the Newton-Schulz steps that ``torch.optim.Muon`` uses."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.addmm(x, polynomial, x, beta=3.4445)
    return x


class DualizedSGD(torch.optim.SGD):
    """Steps along each orthogonalized gradient, times √(fan-out / fan-in). The layers share ``lr``.

    Muon at zero momentum does the same in bfloat16, which is very slow on most processors.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float = 0.1) -> None:
        super().__init__(parameters, lr)

    def step(self, closure: Any = None) -> Any:
        """Update the weights, which must all be matrices."""
        loss = None if closure is None else closure()
        weights = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        for weight in weights:
            scale = math.sqrt(weight.shape[0] / weight.shape[1]) / len(weights)
            weight.grad.copy_(_orthogonalized(weight.grad) * scale)
        super().step()
        return loss


def square_error(output: Tensor, labels: Tensor) -> Tensor:
    """Return the mean squared distance of outputs ``(batch, class)`` from the one-hot labels."""
    return nn.functional.mse_loss(output, nn.functional.one_hot(labels, output.shape[1]).to(output))


def hybrid(n_classes: int = 10, width: int = 32, bond_dim: int = 12) -> nn.Sequential:
    """Return three convolutions, and a snake MPS layer over their 7 x 7 map in place of dense ones."""

    def block(m: int, n: int, *pooling: nn.Module) -> list[nn.Module]:
        return [nn.Conv2d(m, n, 3, padding=1, bias=False), *pooling, nn.BatchNorm2d(n), nn.ReLU()]

    return nn.Sequential(
        nn.Flatten(),
        nn.Unflatten(1, (1, 28, 28)),
        *block(1, width // 2, nn.MaxPool2d(2)),
        *block(width // 2, width),
        *block(width, width, nn.MaxPool2d(2)),
        nn.Dropout(0.2),
        nn.ConstantPad3d((0, 0, 0, 0, 1, 0), 1.0),  # A channel of ones, as in embeddings.add_ones.
        ConvMPSLayer(width + 1, n_classes, bond_dim, kernel_size=7, mode="snake"),
        nn.Flatten(),
    )
