"""Tensor networks that slide over images. The sites are a patch's pixels."""

import math
from collections.abc import Sequence
from operator import attrgetter, lt
from typing import Any, Literal

import torch
from torch import Tensor

from tnlib.arguments import saved
from tnlib.embeddings import Channels
from tnlib.embeddings.combined import unfitted
from tnlib.embeddings.functions import check_tensor
from tnlib.errors import ShapeError
from tnlib.kernels.patches import Sliding, cut_patches
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.models.mps import MPS, UMPS
from tnlib.models.mps_layer import MPSLayer, UMPSLayer
from tnlib.models.peps import PEPS, UPEPS
from tnlib.models.tree import Tree, UTree
from tnlib.sizes import Sizes, pair

PixelOrder = Literal["flat", "snake"]

_WINDOW = saved("kernel_size", "stride", "padding", "dilation", "mode")
_CHAIN = saved("in_channels", _WINDOW)
# The window and the channels take the place of these arguments.
_SIZES = "n_batches", "n_features", "n_rows", "n_cols", "phys_dim", "in_dim", "out_dim"
_FIXED = dict.fromkeys(_SIZES)


class Window:
    """Cuts images into patches. Its sizes are those of ``nn.Conv2d``, as pairs."""

    def __init__(self, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> None:
        self.kernel_size, self.stride = pair("kernel_size", kernel_size), pair("stride", stride)
        self.padding, self.dilation = pair("padding", padding, 0), pair("dilation", dilation)
        self.area = math.prod(self.kernel_size)

    def patches(self, image: Tensor, channels: int, is_snake: bool) -> Tensor:
        """Return ``(batch, height, width, pixel, channel)``."""
        sliding = Sliding(self.kernel_size, self.stride, self.dilation, is_snake)
        (height, width), (above, beside) = sliding.spans, self.padding
        least, shape = (height - 2 * above, width - 2 * beside), check_tensor(image).shape
        if len(shape) != 4 or shape[1] != channels or any(map(lt, shape[2:], least)):
            wanted = f"(batch, {channels}, >={least[0]}, >={least[1]})"
            raise ShapeError(f"expected images of shape {wanted}, got {tuple(shape)}")
        if above or beside:
            image = torch.nn.functional.pad(image, (beside, beside, above, above))
        return cut_patches(image, sliding)


class Convolutional(EmbeddedNetwork):
    """The base of the models that apply a network to each patch of ``(batch, channels, height, width)``.

    The channels are each pixel's vector. With ``embedding=``, images have one channel instead,
    or those of ``Channels``.
    The output is ``(batch, height, width)``, or with outputs ``(batch, outputs, height, width)``.
    ``kernel_size``, ``stride``, ``padding`` and ``dilation`` are as in ``nn.Conv2d``. ``mode`` is
    the order of a patch's pixels: ``"flat"`` by rows, or ``"snake"`` with odd rows reversed.
    """

    _modes: tuple[PixelOrder, ...] = ("flat", "snake")
    takes_sequences = False
    kernel_size = property(attrgetter("window.kernel_size"), doc="A patch's height and width.")
    stride = property(attrgetter("window.stride"), doc="The steps down and across.")
    padding = property(attrgetter("window.padding"), doc="The zeros above and beside the image.")
    dilation = property(attrgetter("window.dilation"), doc="The steps between a patch's pixels.")

    def __init__(self, window: Window, mode: PixelOrder, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.window, self.mode = window, self._checked(mode)
        if window.area != self.n_inputs:
            raise ShapeError(f"a patch {window.kernel_size} does not fit {self.n_inputs} inputs")
        self.in_channels = self._input_edges()[0].size()

    def _checked(self, mode: PixelOrder) -> PixelOrder:
        if mode not in self._modes:
            raise ValueError(f"mode must be {' or '.join(map(repr, self._modes))}, got {mode!r}")
        return mode

    def _patches(self, image: Tensor, mode: PixelOrder | None) -> Tensor:
        is_snake = self._checked(mode or self.mode) == "snake"
        if self.embedding is None:
            return self.window.patches(image, self.in_channels, is_snake)
        if isinstance(self.embedding, Channels):
            return self.window.patches(image, self.embedding.channels, is_snake).mT
        return self.window.patches(image, 1, is_snake).squeeze(4)

    def forward(  # type: ignore[override]
        self, image: Tensor, mode: PixelOrder | None = None, *args: object, **options: object
    ) -> Tensor:
        """Contract the network with every patch. Other arguments go to ``contract``."""
        patches = self._patches(image, mode)
        outputs = super().forward(patches.flatten(0, 2), *args, **options)
        outputs = outputs.reshape(*patches.shape[:3], *outputs.shape[1:])
        return outputs if outputs.ndim == 3 else outputs.movedim((1, 2), (-2, -1)).contiguous()

    @property
    def n_samples_to_adapt(self) -> int:
        """Each image has many patches."""
        return 256 if unfitted(self.embedding) else 8

    def adapt_to(self, x: object) -> None:
        images = check_tensor(x)[: self.n_samples_to_adapt]
        patches = self._patches(images, None).flatten(0, 2)
        order = torch.randperm(
            len(patches), generator=torch.Generator().manual_seed(0), device="cpu"
        )
        super().adapt_to(
            patches[order[: super().n_samples_to_adapt]] if self.embedding else patches
        )


def _components(in_channels: int, options: dict[str, object]) -> int:
    """With ``Channels``, ``in_channels`` may count those of the image, or its components."""
    embedding = options.get("embedding")
    if isinstance(embedding, Channels) and in_channels == embedding.channels:
        return embedding.dim
    return in_channels


class ConvMPS(Convolutional, MPS):
    """A sliding ``MPS``; see ``Convolutional``. Then come ``boundary`` and the keywords of ``MPS``."""

    saved_arguments = saved(MPS.saved_arguments, _CHAIN, **_FIXED)

    def __init__(
        self,
        in_channels: int,
        bond_dim: Sizes,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *args: object,
        mode: PixelOrder = "flat",
        **options: object,
    ) -> None:
        window = Window(kernel_size, stride, padding, dilation)
        sizes = window.area, _components(in_channels, options), bond_dim
        Convolutional.__init__(self, window, mode, *sizes, *args, **options)


class ConvUMPS(Convolutional, UMPS):  # type: ignore[misc]
    """A sliding ``UMPS``. It takes the arguments of ``ConvMPS``, without ``boundary``."""

    saved_arguments = saved(UMPS.saved_arguments, _CHAIN, **_FIXED)
    __init__ = ConvMPS.__init__


class ConvMPSLayer(Convolutional, MPSLayer):
    """A sliding ``MPSLayer``; see ``Convolutional``.

    After ``dilation`` come ``out_position``, ``boundary``, and the keywords of ``MPSLayer``.
    """

    saved_arguments = saved(MPSLayer.saved_arguments, _CHAIN, "out_channels", **_FIXED)
    out_channels = MPSLayer.out_dim

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        bond_dim: Sizes,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *args: object,
        mode: PixelOrder = "flat",
        **options: object,
    ) -> None:
        window = Window(kernel_size, stride, padding, dilation)
        sizes = window.area + 1, _components(in_channels, options), out_channels, bond_dim
        Convolutional.__init__(self, window, mode, *sizes, *args, **options)


class ConvUMPSLayer(Convolutional, UMPSLayer):  # type: ignore[misc]
    """A sliding ``UMPSLayer``. It takes the arguments of ``ConvMPSLayer``, without ``boundary``."""

    saved_arguments = saved(UMPSLayer.saved_arguments, _CHAIN, "out_channels", **_FIXED)
    out_channels = MPSLayer.out_dim
    __init__ = ConvMPSLayer.__init__


class ConvTree(Convolutional, Tree):
    """A sliding ``Tree``; see ``Convolutional``. Other keywords are those of ``Tree``."""

    saved_arguments = saved(Tree.saved_arguments, _WINDOW, **_FIXED)

    def __init__(
        self,
        sites_per_layer: Sequence[int],
        bond_dim: Sequence[Sizes],
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        mode: PixelOrder = "flat",
        **options: object,
    ) -> None:
        window = Window(kernel_size, stride, padding, dilation)
        Convolutional.__init__(self, window, mode, sites_per_layer, bond_dim, **options)


class ConvUTree(Convolutional, UTree):
    """A sliding ``UTree``. It takes the arguments of ``ConvTree``, with one shape for all cores."""

    saved_arguments = saved(UTree.saved_arguments, _WINDOW, **_FIXED)
    __init__ = ConvTree.__init__


class ConvPEPS(Convolutional, PEPS):
    """A sliding ``PEPS``; see ``Convolutional``. Other keywords are those of ``PEPS``."""

    saved_arguments = saved(PEPS.saved_arguments, _CHAIN, mode=None, **_FIXED)
    _modes = ("flat",)  # A grid takes its pixels as they lie.

    def __init__(
        self,
        in_channels: int,
        bond_dim: Sizes,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *args: object,
        **options: object,
    ) -> None:
        window = Window(kernel_size, stride, padding, dilation)
        sizes = *window.kernel_size, _components(in_channels, options), bond_dim
        Convolutional.__init__(self, window, "flat", *sizes, *args, **options)


class ConvUPEPS(Convolutional, UPEPS):
    """A sliding ``UPEPS``. It takes the arguments of ``ConvPEPS``, without ``boundary``."""

    saved_arguments = saved(ConvPEPS.saved_arguments, boundary=None)
    _modes = ("flat",)
    __init__ = ConvPEPS.__init__
