"""Embeddings that are fitted to data. Their mean is ``(1, 0, ...)``, which NaN stands for."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from tnlib.devices import as_tensor
from tnlib.embeddings.fixed import Embedding
from tnlib.embeddings.functions import MOST_COMPONENTS, check_size, check_tensor
from tnlib.errors import ShapeError
from tnlib.sizes import positive

_FEWEST_PIECES = 32
_FENCE = 1.0  # Values are clipped this far outside the middle 90%, in multiples of its width.
# The size of the features beside the constant 1. A model multiplies many, so they stay below it.
_OF_NUMBERS, _OF_CATEGORIES = 0.4, 0.5


class FittedEmbedding(Embedding):
    """The base of the embeddings that learn each input's distribution.

    A vector is 1, and then features whose mean over the data is 0. NaN gives that mean vector, so
    a model averages the input out. ``tnlib.fit`` fits a new one to the training data.

    Each buffer has a row for each input, or one for all.
    """

    def _add_buffers(self, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            self.register_buffer(name, torch.empty(0, *shape))

    @property
    def n_inputs(self) -> int:
        """How many inputs it was fitted to: 0 if it is new, and 1 if it treats all alike."""
        return len(next(self.buffers()))

    def _describe(self, values: np.ndarray, shares: np.ndarray) -> list[np.ndarray]:
        """Return one input's row of each buffer, from its distinct values and their frequencies."""
        raise NotImplementedError

    def _vectors(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def fit(self, x: Tensor, sample_weight: ArrayLike | None = None) -> Self:
        """Learn each column of ``(sample, input)``, or from ``(sample,)`` one rule for all inputs."""
        x = as_tensor(x).detach()
        if x.is_complex() or x.isinf().any() or not x.numel():
            raise ValueError(
                f"{self} is fitted to real values that are finite or NaN, and needs some"
            )
        like = next(self.buffers())
        columns = x.reshape(len(x), -1).T.to(like.dtype).cpu().double().numpy()
        weights = np.ones(len(x)) if sample_weight is None else np.asarray(sample_weight, float)
        rows = []
        for column in columns:
            counts = ~np.isnan(column) & (weights > 0)
            values, places = np.unique(column[counts], return_inverse=True)
            totals = np.bincount(places, weights[counts])
            rows.append(self._describe(values, totals / (totals.sum() or 1)))
        for name, parts in zip(list(self._buffers), zip(*rows, strict=True), strict=True):
            self._set(name, torch.from_numpy(np.stack(parts)))
        return self

    def _set(self, name: str, values: Tensor) -> None:
        like = self.get_buffer(name)
        with torch.inference_mode(False):
            setattr(self, name, values.to(like.dtype, copy=True).to(like.device))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for name, own in list(self.named_buffers()):
            if (given := state.get(prefix + name, own)).shape[1:] == own.shape[1:]:
                self._set(name, given)
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(*batch, n_inputs)`` to ``(*batch, n_inputs, dim)``."""
        if not (count := self.n_inputs):
            raise RuntimeError(
                f"{self} is not fitted yet; call its fit(x), or adapt_to(x) of the layer that has it"
            )
        if check_tensor(x).shape[-1:] != (count,) and count > 1:
            raise ShapeError(f"{self} was fitted to {count} inputs, got the shape {tuple(x.shape)}")
        return self._vectors(x) if count > 1 else self._vectors(x.unsqueeze(-1)).squeeze(-2)


class QuantileSpline(FittedEmbedding):
    """For numbers of any scale: 1, the standardized value, and splines of its quantile.

    Outliers are clipped, and so are values beyond those that it was fitted to.

    Args:
        dim: The number of components, at least 2.
        degree: That of the splines.

    Example:
        >>> spline = QuantileSpline(4).fit(torch.randn(100))
        >>> spline(torch.tensor([torch.nan]))
        tensor([[1., 0., 0., 0.]])
    """

    starts: (
        Tensor  # The function is linear on each of some pieces, between two of the data's values.
    )
    widths: Tensor
    means: Tensor  # How much of each piece lies below a value, on average.
    rises: Tensor  # What each component gains over each piece.

    def __init__(self, dim: int = 8, degree: int = 2) -> None:
        super().__init__(dim)
        if dim < 2:
            raise ValueError(f"dim must be at least 2, got {dim}")
        self.degree, count = check_size("degree", degree, 0), max(_FEWEST_PIECES, 2 * dim)
        self._add_buffers(starts=(count,), widths=(count,), means=(count,), rises=(count, dim - 1))

    def _describe(self, values: np.ndarray, shares: np.ndarray) -> list[np.ndarray]:
        count = self.starts.shape[1]
        starts, widths, means = np.zeros(count), np.ones(count), np.zeros(count)
        rises = np.zeros((count, self.dim - 1))
        if len(values) > 1:
            values, shares = _without_outliers(values, shares)
            # Half by samples and half by distinct values, or a common value would hide the others.
            levels = shares.cumsum() - shares / 2 + np.linspace(0, 1, len(values))
            levels = (levels - levels[0]) / np.ptp(levels)
            places = np.arange(len(values))
            if len(values) > count + 1:
                places = np.unique(levels.searchsorted(np.linspace(0, 1, count + 1)))
            knots, used = values[places], len(places) - 1
            starts[:used], widths[:used] = knots[:-1], np.diff(knots)
            below = ((values[:, None] - starts) / widths).clip(0, 1)
            means = shares @ below
            spread = np.sqrt(shares @ (values - shares @ values) ** 2)
            waves = _waves(levels[places], self.dim - 2, self.degree)
            rises[:used] = _OF_NUMBERS * np.diff(np.c_[knots / spread, waves], axis=0)
        return [starts, widths, means, rises]

    def _vectors(self, x: Tensor) -> Tensor:
        below = ((x.unsqueeze(-1) - self.starts) / self.widths).clamp(0, 1)
        centred = (below - self.means).nan_to_num()
        features = torch.einsum("...ip,ipf->...if", centred, self.rises.to(centred.dtype))
        return nn.functional.pad(features.to(centred.dtype), (1, 0), value=1.0)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, degree={self.degree}"


def _without_outliers(values: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Clip sorted, distinct values. Each counts once, so that a common one makes no outliers."""
    low, high = (
        np.quantile(values, 0.05, method="higher"),
        np.quantile(values, 0.95, method="lower"),
    )
    if high > low:
        values = values.clip(low - _FENCE * (high - low), high + _FENCE * (high - low))
    values, places = np.unique(values, return_inverse=True)
    return values, np.bincount(places, shares)


def _waves(levels: np.ndarray, count: int, degree: int) -> np.ndarray:
    """Return ``(level, count)``: splines on [0, 1] that follow cosines of rising frequency.

    The faster ones are smaller, so that a model learns the broad shape of a function first.
    """
    from scipy.interpolate import BSpline  # Slow to import.

    degree, frequencies = min(degree, count), np.arange(1, count + 1)
    knots = np.pad(np.linspace(0, 1, count - degree + 2), degree, "edge")
    angles = np.pi * np.outer((np.arange(count + 1) + 0.5) / (count + 1), frequencies)
    return BSpline.design_matrix(levels, knots, degree) @ (np.cos(angles) / frequencies)


class Categories(FittedEmbedding):
    """For numbers that name categories: 1, and half of a one-hot vector less its mean.

    A category that it was not fitted to counts as missing.

    Args:
        n_categories: The most that an input has. ``dim`` is one more.

    Example:
        >>> Categories(2).fit(torch.tensor([7, 7, 7, 9]))(torch.tensor([9, 8]))
        tensor([[ 1.0000, -0.3750,  0.3750],
                [ 1.0000,  0.0000,  0.0000]])
    """

    values: Tensor  # Filled out with infinity.
    shares: Tensor

    def __init__(self, n_categories: int) -> None:
        super().__init__(positive("n_categories", n_categories, MOST_COMPONENTS - 1) + 1)
        self.n_categories = n_categories
        self._add_buffers(values=(n_categories,), shares=(n_categories,))

    def _describe(self, values: np.ndarray, shares: np.ndarray) -> list[np.ndarray]:
        if (spare := self.n_categories - len(values)) < 0:
            raise ValueError(f"an input has {len(values):,} different values, too many for {self}")
        return [np.pad(values, (0, spare), constant_values=np.inf), np.pad(shares, (0, spare))]

    def _vectors(self, x: Tensor) -> Tensor:
        found = (x.unsqueeze(-1) == self.values).to(self.shares.dtype)
        features = (found - found.sum(-1, keepdim=True) * self.shares) * _OF_CATEGORIES
        return nn.functional.pad(features, (1, 0), value=1.0)

    def extra_repr(self) -> str:
        return f"n_categories={self.n_categories}"
