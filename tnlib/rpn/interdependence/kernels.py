"""Matrices that compare the points with one another."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tnlib.rpn.interdependence.base import Interdependence, check_square, through
from tnlib.rpn.parts import check_positive

_FLOOR = 1e-10


def _unit(points: Tensor) -> Tensor:
    """A point that is zero stays zero."""
    squares = points.square().sum(-1, keepdim=True)
    return points * squares.masked_fill(squares == 0, 1).rsqrt()


def _standardized(points: Tensor) -> Tensor:
    shifted = points - points[..., :1]  # So that a constant point is exactly zero.
    return _unit(shifted - shifted.mean(-1, keepdim=True))


def _gram(points: Tensor) -> Tensor:
    return points @ points.mT


def _without_diagonal(matrix: Tensor) -> Tensor:
    return matrix.masked_fill(
        torch.eye(matrix.shape[-1], dtype=torch.bool, device=matrix.device), 0
    )


def _squared_distances(points: Tensor) -> Tensor:
    centred = points - points.mean(-2, keepdim=True)  # Or the difference below loses digits.
    squares = centred.square().sum(-1, keepdim=True)
    return _without_diagonal((squares + squares.mT - 2 * _gram(centred)).relu())


def _distances(p: float, points: Tensor) -> Tensor:
    return torch.cdist(points, points, p, "donot_use_mm_for_euclid_dist")


def _canberra(points: Tensor) -> Tensor:
    check_square(points, points.shape[-2] * points.shape[-1])
    first, second = points.unsqueeze(-2), points.unsqueeze(-3)
    return ((first - second).abs() / (first.abs() + second.abs() + _FLOOR)).sum(-1)


def _divergences(points: Tensor) -> Tensor:
    logs = points.log_softmax(-1)
    shares = logs.exp()
    return (shares * logs).sum(-1, keepdim=True) - shares @ logs.mT


def _information(points: Tensor) -> Tensor:
    unexplained = 1 - _without_diagonal(_gram(_standardized(points))).square()
    return unexplained.clamp(min=_FLOOR).log() / -2


Map = Callable[[Tensor], Tensor]
_OF_FEATURES: dict[str, Map] = {"linear": lambda it: it, "cosine": _unit, "pearson": _standardized}
_DISTANCES: dict[str, Map] = {
    "gaussian": _squared_distances,
    "manhattan": partial(_distances, 1),
    "euclidean": partial(_distances, 2),
    "chebyshev": partial(_distances, math.inf),
    "canberra": _canberra,
}
_STATISTICS: dict[str, Map] = {
    "kl": _divergences,
    "rv": lambda it: _without_diagonal(_gram(_standardized(it)).clamp(0, 1)),
    "mutual_information": _information,
}
KERNELS = (*_OF_FEATURES, "polynomial", "tanh", *_DISTANCES, "minkowski", *_STATISTICS)


class KernelInterdependence(Interdependence):
    """``A[i, j]`` compares the points ``u`` and ``v``. The first three kernels form no square matrix.

    | ``kernel`` | ``A[i, j]`` |
    |---|---|
    | ``linear``, ``cosine``, ``pearson`` | ``scale`` times ``u·v``, their cosine, or their correlation |
    | ``polynomial``, ``tanh`` | ``(scale·u·v + offset)**degree``, or the tanh of that sum |
    | ``gaussian`` | ``exp(-scale·‖u - v‖²)`` |
    | ``manhattan``, ``euclidean``, ``chebyshev``, ``canberra`` | ``exp(-scale·distance)`` |
    | ``minkowski`` | The same, with the norm of order ``degree`` |
    | ``kl`` | ``scale`` times the divergence of ``softmax(u)`` from ``softmax(v)`` |
    | ``rv`` | ``scale`` times the correlation where it is positive, and 0 on the diagonal |
    | ``mutual_information`` | ``-scale·log(1 - correlation²) / 2``, and 0 on the diagonal |

    Args:
        kernel: One of those names.
        scale: A positive factor.
        offset: For ``polynomial`` and ``tanh``.
        degree: For ``polynomial`` and ``minkowski``.
    """

    reads_points = True

    def __init__(
        self, kernel: str = "linear", scale: float = 1.0, offset: float = 0.0, degree: float = 1
    ) -> None:
        super().__init__()
        if kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {list(KERNELS)}, got {kernel!r}")
        check_positive(scale=scale, degree=degree)
        if offset and kernel not in ("polynomial", "tanh"):
            raise ValueError(f"the {kernel} kernel has no offset")
        if degree != 1 and kernel != "minkowski" and (kernel != "polynomial" or degree % 1):
            raise ValueError(f"the {kernel} kernel cannot have the degree {degree}")
        self.kernel, self.scale, self.offset, self.degree = kernel, scale, offset, degree

    def _formed(self, points: Tensor) -> Tensor:
        if self.kernel in _STATISTICS:
            return _STATISTICS[self.kernel](points) * self.scale
        if self.kernel in ("polynomial", "tanh"):
            line = _gram(points) * self.scale + self.offset
            return functional.tanh(line) if self.kernel == "tanh" else line**self.degree
        distances = _DISTANCES.get(self.kernel, partial(_distances, self.degree))(points)
        return (distances * -self.scale).exp()

    def forward(self, values: Tensor, points: Tensor) -> Tensor:
        if self.kernel in _OF_FEATURES:
            features = _OF_FEATURES[self.kernel](points)
            return through(features, features, values) * self.scale
        check_square(points, points.shape[-2])
        return self._formed(points).mT @ values
