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
        image_shape: ``(height, width)``.
        strength: The largest change of each entry of the affine map, whose shifts are in halves of
            the image.
        flip: Whether to mirror half of the images from left to right.
    """

    image_shape: tuple[int, ...]
    strength: float = 0.1
    flip: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        """Warp ``(batch, *channels, height, width)`` or flat images, and keep their shape."""
        if math.prod(x.shape[1:]) % math.prod(self.image_shape):
            raise ShapeError(f"expected images of shape {self.image_shape}, got {tuple(x.shape)}")
        images = x.reshape(len(x), -1, *self.image_shape)
        like = {"dtype": x.dtype, "device": x.device}
        maps = torch.eye(2, 3, **like) + (torch.rand(len(x), 2, 3, **like) * 2 - 1) * self.strength  # type: ignore[call-overload]
        if self.flip:
            maps[:, 0] *= torch.randint(2, (len(x), 1), device=x.device) * 2 - 1
        grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
        warped = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return warped.clamp(x.min(), x.max()).view(x.shape)  # Rounding must not leave the range.
