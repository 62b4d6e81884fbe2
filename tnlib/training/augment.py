"""Augmentation for ``fit``."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tnlib.errors import ShapeError


@dataclass(frozen=True)
class RandomWarp:
    """Moves, turns, scales and shears each image a little. Flat images stay flat.

    Attributes:
        image_shape: ``(height, width)``, or ``(channels, height, width)``. Channels move together.
        strength: The largest change of each entry of the affine map, whose shifts are in halves of
            the image.
        flip: Whether to mirror half of the images from left to right.
    """

    image_shape: tuple[int, ...]
    strength: float = 0.1
    flip: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        """Warp ``(batch, *channels, height, width)`` or flat images, and keep their shape."""
        size = tuple(self.image_shape[-2:])
        is_turned = x.ndim > 3 and x.shape[-2:] != size
        if is_turned or math.prod(x.shape[1:]) % math.prod(self.image_shape):
            raise ShapeError(
                f"expected images {self.image_shape}, with any channels first, got {tuple(x.shape)}"
            )
        images = x.reshape(len(x), -1, *size)
        like = {"dtype": x.dtype, "device": x.device}
        maps = torch.eye(2, 3, **like) + (torch.rand(len(x), 2, 3, **like) * 2 - 1) * self.strength  # type: ignore[call-overload]
        if self.flip:
            maps[:, 0] *= torch.randint(2, (len(x), 1), device=x.device) * 2 - 1
        grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
        # The same as padding_mode="border", which Apple's device lacks.
        for coordinates, length in zip(grid.unbind(-1), size[::-1], strict=True):
            coordinates.clamp_(1 / length - 1, 1 - 1 / length)
        warped = functional.grid_sample(images, grid, align_corners=False)
        return warped.clamp(x.min(), x.max()).view(x.shape)  # Rounding must not leave the range.


@dataclass(frozen=True)
class RandomMissing:
    """Hides each value with some probability, by making it NaN. The model needs fitted embeddings.

    That regularizes it, and teaches it to do without missing values.
    """

    share: float = 0.1

    def __post_init__(self) -> None:
        if not 0 <= self.share < 1:
            raise ValueError(f"share must be in [0, 1), got {self.share}")

    def __call__(self, x: Tensor) -> Tensor:
        """Return a copy of a batch with some values hidden."""
        return x.masked_fill(torch.rand_like(x) < self.share, math.nan)
