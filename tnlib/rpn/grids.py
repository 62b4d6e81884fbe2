"""Patches of an image or a volume, and the parts that gather, convolve or pool them."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.nn import functional

from tnlib.compiler.layouts import IndexTable
from tnlib.errors import ShapeError, check_choice
from tnlib.kernels.dense import indices
from tnlib.rpn.expansions.base import Expansion, Structure
from tnlib.rpn.interdependence.base import Interdependence
from tnlib.rpn.parts import Steps
from tnlib.sizes import Sizes, pair, per_site, positive

Patch = Literal["cuboid", "cylinder", "sphere"]
Mode = Literal["convolution", "padding", "aggregation"]
Statistic = Literal["max", "min", "mean", "sum"]
Radius = int | Sequence[int | Sequence[int]]
_MOST_CELLS = 10**6  # In the box around a patch.


class Grid:
    """Where the patches lie. See ``GridInterdependence``.

    Attributes:
        size: The length of a flat sample.
        n_patches: The number of patches.
        n_cells: How many cells a patch has in each channel.
    """

    def __init__(self, shape: Sequence[int], radius: Radius, step: Sizes, patch: Patch) -> None:
        if not 2 <= len(shape) <= 4:
            raise ValueError(f"shape must be the channels and then 1 to 3 sizes, got {shape}")
        self.shape, n_axes = tuple(positive("shape", it) for it in shape), len(shape) - 1
        self.steps, self.size = per_site("step", step, n_axes), math.prod(shape)
        each: Any = radius if isinstance(radius, Sequence) else [radius] * n_axes
        if len(each) != n_axes:
            raise ValueError(f"radius must be an integer or a list of {n_axes}, got {radius}")
        self.reach = [pair("radius", it, least=0) for it in each]
        self.box = [before + 1 + after for before, after in self.reach]
        positive("the number of cells around a patch", math.prod(self.box), _MOST_CELLS)
        n_round = {"cuboid": 0, "cylinder": 2, "sphere": n_axes}[
            check_choice("patch", patch, Patch)
        ]
        if len({it for own in self.reach[:n_round] for it in own}) > 1:
            raise ValueError(f"a {patch} has one radius along its round axes, got {radius}")
        offsets = np.indices(self.box)[:n_round] - self.reach[0][0]
        self.cells = IndexTable(np.flatnonzero((offsets**2).sum(0) <= self.reach[0][0] ** 2))
        self.n_cells, self.is_box = (
            len(self.cells.array),
            len(self.cells.array) == math.prod(self.box),
        )
        self.counts = [-(-size // step) for size, step in zip(shape[1:], self.steps, strict=True)]
        self.n_patches = math.prod(self.counts)

    def check(self, size: int) -> None:
        if size != self.size:
            raise ShapeError(f"a grid of shape {self.shape} has {self.size:,} values, got {size:,}")

    def _padded(self, x: Tensor, fill: float) -> Tensor:
        """Return flat samples as images, with just the margins that the patches reach."""
        self.check(x.shape[1])
        margins: list[int] = []
        for (before, after), count, step, size in zip(
            self.reach, self.counts, self.steps, self.shape[1:], strict=True
        ):
            margins = [before, max(0, (count - 1) * step + 1 + after - size), *margins]
        images = x.unflatten(1, self.shape)
        return functional.pad(images, margins, value=fill) if any(margins) else images

    def gathered(self, x: Tensor, fill: float = 0.0) -> Tensor:
        """Map ``(batch, size)`` to ``(batch, channel, patch, cell)``."""
        windows = self._padded(x, fill)
        for axis, (width, step) in enumerate(zip(self.box, self.steps, strict=True), 2):
            windows = windows.unfold(axis, width, step)
        flat = windows.flatten(2, 1 + len(self.box)).flatten(3)
        return flat if self.is_box else flat.index_select(3, indices(self.cells, x.device))

    def convolved(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int = 1) -> Tensor:
        """Return ``(batch, output * patch)``, for a weight ``(output, channel * cell)``."""
        filters = weight.unflatten(1, (-1, self.n_cells))
        if not self.is_box:
            blank = filters.new_zeros(*filters.shape[:2], math.prod(self.box))
            filters = blank.index_add(2, indices(self.cells, x.device), filters)
        convolve = getattr(functional, f"conv{len(self.box)}d")
        if all(before == after for before, after in self.reach):
            self.check(x.shape[1])
            images, margins = x.unflatten(1, self.shape), [it for it, _ in self.reach]
        else:
            images, margins = self._padded(x, 0.0), [0] * len(self.box)
        return convolve(
            images, filters.unflatten(2, self.box), bias, self.steps, margins, 1, groups
        ).flatten(1)

    def pooled(self, x: Tensor, statistic: Statistic) -> Tensor:
        """Return ``(batch, channel * patch)``."""
        if statistic == "min":
            return -self.pooled(-x, "max")
        if statistic != "max":
            entry = 1 / self.n_cells if statistic == "mean" else 1.0
            weight = x.new_full((self.shape[0], self.n_cells), entry)
            return self.convolved(x, weight, None, self.shape[0])
        if not self.is_box:
            return self.gathered(x, -math.inf).amax(3).flatten(1)
        pool = getattr(functional, f"max_pool{len(self.box)}d")
        return pool(self._padded(x, -math.inf), self.box, self.steps).flatten(1)


class _OnGrid:
    _built_from: tuple[str, ...] = ("shape", "radius", "step", "patch", "mode", "postprocess")

    def _lay_out(self, shape: Sequence[int], radius: Radius, step: Sizes, patch: Patch) -> None:
        self.grid = Grid(shape, radius, step, patch)
        self.shape, self.radius, self.step, self.patch = self.grid.shape, radius, step, patch


class GridInterdependence(_OnGrid, Interdependence):
    """Gathers the patches of flat images, as a head's ``attribute_interdependence``.

    The centres start at the first cell, and cells outside the grid are zero.

    Args:
        shape: The channels, and then the height, the width and perhaps the depth, or just a length.
        radius: How far a patch reaches from its centre, for all axes or for each. An axis may have
            a pair, for backwards and forwards.
        step: The distance between centres, for all axes or for each.
        patch: A ``"cuboid"``, a ``"sphere"``, or a ``"cylinder"``, which is round in two axes.
        mode: ``"padding"`` lists the cells as ``(patch, channel, cell)``, and ``"aggregation"`` sums
            them to ``(patch, channel)``. With ``"convolution"``, each patch passes through the
            head's expansion and weight by itself, and the head's outputs are ``(output, patch)``.
    """

    def __init__(
        self,
        shape: Sequence[int],
        radius: Radius = 1,
        step: Sizes = 1,
        patch: Patch = "cuboid",
        mode: Mode = "convolution",
    ) -> None:
        super().__init__()
        self._lay_out(shape, radius, step, patch)
        self.mode = check_choice("mode", mode, Mode)
        self.n_positions = self.grid.n_patches if mode == "convolution" else 1

    def output_size(self, size: int) -> int:
        self.grid.check(size)
        n_cells = 1 if self.mode == "aggregation" else self.grid.n_cells
        return self.shape[0] * self.grid.n_patches * n_cells

    def forward(self, values: Tensor, points: Tensor) -> Tensor:
        x, size = values.mT.flatten(0, -2), self.output_size(values.shape[-2])
        if self.mode == "aggregation":
            found = self.grid.pooled(x, "sum").unflatten(1, (self.shape[0], -1))
        else:
            found = self.grid.gathered(x)
        return found.transpose(1, 2).reshape(*values.mT.shape[:-1], size).mT


class PatchExpansion(_OnGrid, Expansion):
    """``(*batch, channel * cell * patch)``: all patches of flat images. See ``GridInterdependence``."""

    def __init__(
        self,
        shape: Sequence[int],
        radius: Radius = 1,
        step: Sizes = 1,
        patch: Patch = "cuboid",
        **steps: Steps,
    ) -> None:
        super().__init__(**steps)
        self._lay_out(shape, radius, step, patch)

    def structure(self, m: int) -> Structure:
        self.grid.check(m)
        return Structure.dense(self.shape[0] * self.grid.n_cells * self.grid.n_patches)

    def expand(self, x: Tensor) -> Tensor:
        return self.grid.gathered(x).mT.flatten(1)


class PoolingCompression(_OnGrid, Expansion):
    """``(*batch, channel * patch)``: a statistic of each patch. See ``GridInterdependence``.

    ``"max"`` and ``"min"`` leave out the cells outside the grid, which ``"mean"`` and ``"sum"`` take
    as zero. By default, a patch is two cells along each axis, and patches do not overlap.
    """

    def __init__(
        self,
        shape: Sequence[int],
        radius: Radius | None = None,
        step: Sizes = 2,
        patch: Patch = "cuboid",
        statistic: Statistic = "max",
        **steps: Steps,
    ) -> None:
        super().__init__(**steps)
        tiling = [(0, it - 1) for it in per_site("step", step, len(shape) - 1)]
        self._lay_out(shape, tiling if radius is None else radius, step, patch)
        self.statistic = check_choice("statistic", statistic, Statistic)

    def structure(self, m: int) -> Structure:
        self.grid.check(m)
        return Structure.dense(self.shape[0] * self.grid.n_patches)

    def expand(self, x: Tensor) -> Tensor:
        return self.grid.pooled(x, self.statistic)
