"""Tensor networks that slide over images. The sites are a patch's pixels."""

from collections.abc import Sequence
from operator import lt
from typing import Any

import torch
from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.kernels.patches import Sliding, cut_patches
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.models.mps import MPS
from tnlib.models.mps_layer import MPSLayer
from tnlib.models.peps import PEPS, UPEPS
from tnlib.models.tree import Tree, UTree
from tnlib.models.uniform import UMPS, UMPSLayer
from tnlib.sizes import Sizes, pair

_MODES = ("flat", "snake")


def _check_mode(mode: str) -> str:
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {mode!r}")
    return mode


def _area(kernel_size: Sizes) -> int:
    height, width = pair("kernel_size", kernel_size)
    return height * width


class Convolutional(EmbeddedNetwork):
    """Applies a network to each patch of ``(batch, channels, height, width)``.

    The channels are each pixel's vector. With ``embedding=``, images have one channel instead.
    The output is ``(batch, height, width)``, or with outputs ``(batch, outputs, height, width)``.
    ``kernel_size``, ``stride``, ``padding`` and ``dilation`` are as in ``nn.Conv2d``. ``mode`` is
    the order of a patch's pixels: ``"flat"`` by rows, or ``"snake"`` with odd rows reversed.
    """

    def _slide(
        self, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, mode: str
    ) -> None:
        self.kernel_size, self.stride = pair("kernel_size", kernel_size), pair("stride", stride)
        self.padding, self.dilation = pair("padding", padding, 0), pair("dilation", dilation)
        self.mode = _check_mode(mode)
        self.in_channels = self._input_size()
        if _area(kernel_size) != self.n_inputs:
            raise ShapeError(
                f"the network has {self.n_inputs} inputs, but a patch is {self.kernel_size}"
            )

    def _input_size(self) -> int:
        """Return the length of the vector that the network takes for a pixel."""
        raise NotImplementedError

    def _patches(self, image: Tensor, mode: str | None) -> Tensor:
        """Return ``(batch, height, width, pixel, channel)``; with an embedding, without channels."""
        if not isinstance(image, Tensor):
            raise TypeError(f"expected a torch.Tensor, got {type(image).__name__}")
        is_snake = _check_mode(mode or self.mode) == "snake"
        sliding = Sliding(self.kernel_size, self.stride, self.dilation, is_snake)
        least = [
            span - 2 * margin for span, margin in zip(sliding.spans, self.padding, strict=True)
        ]
        channels = self.in_channels if self.embedding is None else 1
        if image.ndim != 4 or image.shape[1] != channels or any(map(lt, image.shape[2:], least)):
            wanted = f"(batch, {channels}, >={least[0]}, >={least[1]})"
            raise ShapeError(f"expected images of shape {wanted}, got {tuple(image.shape)}")
        above, beside = self.padding
        if above or beside:
            image = torch.nn.functional.pad(image, (beside, beside, above, above))
        patches = cut_patches(image, sliding)
        return patches if self.embedding is None else patches.squeeze(4)

    def forward(self, image: Tensor, mode: str | None = None, *args: Any, **options: Any) -> Tensor:  # type: ignore[override]
        """Contract the network with every patch. Other arguments go to ``contract``."""
        patches = self._patches(image, mode)
        outputs = super().forward(patches.flatten(0, 2), *args, **options)
        outputs = outputs.reshape(*patches.shape[:3], *outputs.shape[1:])
        return outputs if outputs.ndim == 3 else outputs.movedim((1, 2), (-2, -1)).contiguous()

    def adapt_to(self, x: Tensor) -> None:
        super().adapt_to(self._patches(x[:8], None).flatten(0, 2))

    def _config(self, base: dict[str, Any], *dropped: str, **renamed: Any) -> dict[str, Any]:
        own = {
            name: getattr(self, name)
            for name in ("kernel_size", "stride", "padding", "dilation", "mode")
        }
        kept = {
            name: value
            for name, value in base.items()
            if name not in ("n_batches", "n_features", *dropped)
        }
        return kept | own | renamed


class _ConvChain(Convolutional, MPS):
    def _input_size(self) -> int:
        return self.in_env[0].size("input")


class ConvMPS(_ConvChain):
    """A sliding ``MPS``; see ``Convolutional``. Other keywords are those of ``MPS``."""

    def __init__(
        self,
        in_channels: int,
        bond_dim: Sizes,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        boundary: str = "obc",
        *,
        mode: str = "flat",
        **options: Any,
    ) -> None:
        super().__init__(_area(kernel_size), in_channels, bond_dim, boundary, **options)
        self._slide(kernel_size, stride, padding, dilation, mode)

    def config(self) -> dict[str, Any]:
        return self._config(super().config(), "phys_dim", in_channels=self.in_channels)


class ConvUMPS(_ConvChain, UMPS):
    """A sliding ``UMPS``; see ``Convolutional``. Other keywords are those of ``UMPS``."""

    def __init__(
        self,
        in_channels: int,
        bond_dim: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        mode: str = "flat",
        **options: Any,
    ) -> None:
        super().__init__(_area(kernel_size), in_channels, bond_dim, **options)
        self._slide(kernel_size, stride, padding, dilation, mode)

    def config(self) -> dict[str, Any]:
        return self._config(super().config(), "phys_dim", in_channels=self.in_channels)


class _ConvLayer(_ConvChain, MPSLayer):
    @property
    def out_channels(self) -> int:
        return self.out_dim

    def config(self) -> dict[str, Any]:
        base = super().config()
        channels = {"in_channels": self.in_channels, "out_channels": base["out_dim"]}
        return self._config(base, "in_dim", "out_dim", **channels)


class ConvMPSLayer(_ConvLayer):
    """A sliding ``MPSLayer``; see ``Convolutional``. Other keywords are those of ``MPSLayer``."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        bond_dim: Sizes,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        out_position: int | None = None,
        boundary: str = "obc",
        *,
        mode: str = "flat",
        **options: Any,
    ) -> None:
        super().__init__(
            _area(kernel_size) + 1,
            in_channels,
            out_channels,
            bond_dim,
            out_position,
            boundary,
            **options,
        )
        self._slide(kernel_size, stride, padding, dilation, mode)


class ConvUMPSLayer(_ConvLayer, UMPSLayer):
    """A sliding ``UMPSLayer``; see ``Convolutional``. Other keywords are those of ``UMPSLayer``."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        bond_dim: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        out_position: int | None = None,
        *,
        mode: str = "flat",
        **options: Any,
    ) -> None:
        super().__init__(
            _area(kernel_size) + 1, in_channels, out_channels, bond_dim, out_position, **options
        )
        self._slide(kernel_size, stride, padding, dilation, mode)


class ConvTree(Convolutional, Tree):
    """A sliding ``Tree``; see ``Convolutional``. Other keywords are those of ``Tree``."""

    def __init__(
        self,
        sites_per_layer: Sequence[int],
        bond_dim: Sequence[Any],
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        mode: str = "flat",
        **options: Any,
    ) -> None:
        super().__init__(sites_per_layer, bond_dim, **options)
        self._slide(kernel_size, stride, padding, dilation, mode)

    def _input_size(self) -> int:
        return self.layers[0][0].size(0)

    def config(self) -> dict[str, Any]:
        return self._config(super().config())


class ConvUTree(ConvTree, UTree):
    """A sliding ``UTree``. It takes the arguments of ``ConvTree``, with one shape for all cores."""


class _ConvGrid(Convolutional, PEPS):
    def _input_size(self) -> int:
        return self.in_dim

    def _patches(self, image: Tensor, mode: str | None) -> Tensor:
        if mode not in (None, "flat"):
            raise ValueError(
                f"a grid takes its pixels as they lie, so mode must be 'flat', got {mode!r}"
            )
        return super()._patches(image, mode)

    def config(self) -> dict[str, Any]:
        given = self._config(
            super().config(), "n_rows", "n_cols", "in_dim", in_channels=self.in_dim
        )
        return {name: value for name, value in given.items() if name != "mode"}


class ConvPEPS(_ConvGrid):
    """A sliding ``PEPS``; see ``Convolutional``. Other keywords are those of ``PEPS``."""

    def __init__(
        self,
        in_channels: int,
        bond_dim: Sizes,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(*pair("kernel_size", kernel_size), in_channels, bond_dim, *args, **options)
        self._slide(kernel_size, stride, padding, dilation, "flat")


class ConvUPEPS(ConvPEPS, UPEPS):
    """A sliding ``UPEPS``. It takes the arguments of ``ConvPEPS``, without ``boundary``."""
