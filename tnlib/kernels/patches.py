"""Cuts images into the patches that a sliding network takes."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlib.kernels.modes import cacheable, can_inspect


class Sliding(NamedTuple):
    """How a window moves, as in ``nn.Conv2d``. A snake reverses its odd rows."""

    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    is_snake: bool

    @property
    def spans(self) -> list[int]:
        """The height and width that one window covers."""
        return [d * (k - 1) + 1 for k, d in zip(self.kernel_size, self.dilation, strict=True)]


def _through_views(images: Tensor, sliding: Sliding) -> Tensor:
    (height, width), (down, across) = sliding.spans, sliding.dilation
    windows = images.unfold(2, height, sliding.stride[0]).unfold(3, width, sliding.stride[1])
    patches = windows[..., ::down, ::across].movedim(1, -1)
    if sliding.is_snake:
        is_odd = torch.arange(sliding.kernel_size[0], device=images.device)[:, None, None] % 2 == 1
        patches = torch.where(is_odd, patches.flip(4), patches)
    return patches.flatten(3, 4)


@lru_cache(maxsize=16)
def _positions(shape: tuple[int, ...], sliding: Sliding) -> tuple[Tensor, tuple[int, ...]]:
    """Return where in a flat image each entry of its patches lies, and the shape of those."""
    numbered = torch.from_numpy(np.arange(math.prod(shape))).view(1, *shape)
    patches = _through_views(numbered, sliding).numpy()
    return cacheable(patches.reshape(1, -1), numbered.device), patches.shape[1:]


def cut_patches(images: Tensor, sliding: Sliding) -> Tensor:
    """Return ``(batch, height, width, pixel, channel)`` for ``(batch, channel, height, width)``."""
    if not can_inspect(images):
        return _through_views(images, sliding)
    # On the CPU, gathering is five times as fast as copying through views with short axes.
    positions, shape = _positions(images.shape[1:], sliding)
    count = images.shape[0]
    return images.flatten(1).gather(1, positions.expand(count, -1)).view(count, *shape)
