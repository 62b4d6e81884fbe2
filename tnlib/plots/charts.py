"""Charts of training and pruning."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn

from tnlib.errors import ShapeError
from tnlib.models import MPS
from tnlib.pruning import PruneResult, RetrainResult, prune
from tnlib.pruning.bonds import find_bonds, sizes_of
from tnlib.pruning.one_shot import InputLayer, first_input_layer
from tnlib.rpn import RPNHead
from tnlib.training import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

Curve = RetrainResult | Iterable[PruneResult | tuple[int, float]]


def require(name: str) -> ModuleType:
    """Import a module that only the ``plots`` extra installs."""
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"plots need {name}: install tnlib's 'plots' extra") from error


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (6.4, 3.8)) -> Axes:
    return ax or require("matplotlib.pyplot").subplots(figsize=size, layout="constrained")[1]


def labelled(ax: Axes, x: str, y: str) -> Axes:
    ax.set(xlabel=x, ylabel=y)
    ax.grid(alpha=0.3)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_legend(ax: Axes, lines: Sequence[Line2D], labels: Sequence[str]) -> None:
    for text in ax.legend(lines, labels, frameon=False).get_texts():
        text.set_parse_math(False)


def _points(curve: Curve) -> tuple[np.ndarray, bool]:
    """Return sorted ``(parameters, accuracy)`` rows, and whether all were measured on unseen data."""
    if isinstance(curve, RetrainResult):
        points = [(it.parameters, it.retrained.accuracy) for it in curve.rounds if it.accepted]
        points.append((curve.parameters_before, curve.before.accuracy))
        is_validated = curve.is_validated
    else:
        curve = list(curve)
        points = [
            (it.parameters, it.accuracy) if isinstance(it, PruneResult) else it for it in curve
        ]
        is_validated = all(it.is_validated for it in curve if isinstance(it, PruneResult))
    if not points or any(accuracy is None for _, accuracy in points):
        raise ValueError("a curve needs points with an accuracy; prune with labelled data")
    return np.array(sorted(map(tuple, points))), is_validated


def accuracy_vs_size(curves: Curve | Mapping[str, Curve], ax: Axes | None = None) -> Axes:
    """Plot accuracy against the number of parameters. Results without validation are marked.

    Args:
        curves: One curve, or a dict of them by name. A curve is the result of
            ``prune_and_retrain``, a list of results of ``prune``, or ``(parameters, accuracy)`` pairs.
        ax: Where to draw.
    """
    given = curves if isinstance(curves, Mapping) else {"": curves}
    named = {name: _points(curve) for name, curve in given.items()}
    seen = {name for name, (_, is_validated) in named.items() if not is_validated}
    ax = axes_or_new(ax)
    lines = [ax.plot(it[:, 0], 100 * it[:, 1], marker="o")[0] for it, _ in named.values()]
    ax.xaxis.set_major_formatter("{x:,.0f}")
    if isinstance(curves, Mapping):
        add_legend(
            ax, lines, [f"{name}, training" if name in seen else str(name) for name in named]
        )
    return labelled(ax, "parameters", "training " * (len(seen) == len(named)) + "accuracy (%)")


def bond_sizes(
    model: nn.Module, image_shape: Sequence[int] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the size of each bond; with ``image_shape``, as an image of the larger bond at each site."""
    if image_shape is None:
        sizes, ax = sizes_of(find_bonds(model)), axes_or_new(ax)
        ax.stairs(sizes, fill=True)
        ax.locator_params(integer=True)
        return labelled(ax, "bond", "size")
    if not isinstance(model, MPS) or model.n_inputs != math.prod(image_shape):
        raise ShapeError(
            f"an image of shape {tuple(image_shape)} needs an MPS with an input for each pixel"
        )
    sizes = [max(node.size("left"), node.size("right")) for node in model.in_env]
    grid, ax = _on_pixels(model, sizes, image_shape), axes_or_new(ax, (4.6, 3.8))
    ticks = range(0, grid.max() + 1, 1 + grid.max() // 8)
    ax.figure.colorbar(ax.imshow(grid, vmin=0), ax=ax, label="bond size", ticks=ticks)
    ax.set(xticks=[], yticks=[])
    return ax


def _on_pixels(
    layer: InputLayer, values: Sequence[int], image_shape: Sequence[int]
) -> np.ma.MaskedArray:
    """Return an image with a value at each kept input, which is masked at the others."""
    grid = np.ma.masked_all(math.prod(image_shape), int)
    grid[layer.kept_inputs] = values
    grid = grid.reshape(image_shape)
    if getattr(layer, "mode", None) == "snake":
        grid[1::2] = grid[1::2, ::-1].copy()
    return grid


def kept_inputs(
    source: nn.Module | PruneResult | RetrainResult,
    image_shape: Sequence[int],
    image: Tensor | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Mark the pixels that a pruned model still reads, on a grey ``image`` if one is given."""
    layer = first_input_layer(source if isinstance(source, nn.Module) else source.model)
    n_inputs = layer.m if isinstance(layer, RPNHead) else layer and layer.n_inputs
    if layer is None or len(image_shape) != 2 or n_inputs != math.prod(image_shape):
        raise ShapeError(
            f"an image of shape {tuple(image_shape)} needs a chain, tree or RPN head with an input "
            "for each pixel"
        )
    rows, columns = _on_pixels(layer, [1] * len(layer.kept_inputs), image_shape).nonzero()
    shown = np.zeros(image_shape) if image is None else image.detach().cpu().float().numpy()
    ax = axes_or_new(ax, (3.8, 4))
    ax.imshow(shown.reshape(image_shape), cmap="gray_r", vmin=0, vmax=1.5 * (shown.max() or 1))
    ax.scatter(columns, rows, s=(130 / max(image_shape)) ** 2, marker="s", c="C3", linewidths=0)
    ax.set(xticks=[], yticks=[], title=f"{len(rows):,} of {n_inputs:,} inputs are read")
    return ax


def spectra(
    source: nn.Module | PruneResult, bonds: Sequence[int] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the Schmidt values of a model, or the importances that ``prune`` found, at some bonds."""
    values = (source if isinstance(source, PruneResult) else prune(source, keep=1)).spectra
    if bonds is None:
        bonds = sorted({len(values) * k // 6 for k in range(1, 6)})
    ax = axes_or_new(ax)
    lines = [
        ax.semilogy(np.arange(1, len(values[i]) + 1), values[i] / values[i][0], marker=".")[0]
        for i in bonds
    ]
    add_legend(ax, lines, [f"bond {i}" for i in bonds])
    ax.locator_params(axis="x", integer=True)
    return labelled(ax, "direction", "singular value / largest")


def training_curves(
    histories: History | Mapping[str, History],
    metric: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot ``"accuracy"``, ``"loss"`` or a metric by epoch: solid for validation, dashed for training."""
    named = histories if isinstance(histories, Mapping) else {"": histories}
    metric = metric or ("accuracy" if all(it.accuracy for it in named.values()) else "loss")
    if metric not in ("accuracy", "loss", *[key for it in named.values() for key in it.metrics]):
        raise ValueError(f"metric must be 'accuracy', 'loss' or one of the run's, got {metric!r}")
    ax, lines, labels = axes_or_new(ax), [], []
    unit = 100 if metric == "accuracy" else 1
    for number, (name, history) in enumerate(named.items()):
        for split, prefix, style in (("training", "", ".--"), ("validation", "val_", ".-")):
            if values := [unit * value for value in history.curves.get(prefix + metric, [])]:
                lines += ax.plot(range(1, len(values) + 1), values, style, color=f"C{number}")
                labels.append(f"{name}, {split}" if name else split)
    add_legend(ax, lines, labels)
    ax.locator_params(axis="x", integer=True)
    return labelled(ax, "epoch", "accuracy (%)" if metric == "accuracy" else metric)


def images(
    x: Tensor, image_shape: Sequence[int], columns: int = 12, ax: Axes | None = None
) -> Axes:
    """Show images in [0, 1] as a grid: grey or RGB, and flat or with any channels first.

    ``image_shape`` ends in the height and the width.
    """
    size = tuple(image_shape[-2:])
    channels, rest = divmod(math.prod(x.shape[1:]), math.prod(size))
    if rest or channels not in (1, 3) or (x.ndim > 3 and x.shape[-2:] != size):
        raise ShapeError(f"expected images {size} with 1 or 3 channels first, got {tuple(x.shape)}")
    tiles = x.detach().cpu().float().reshape(len(x), channels, *size).clamp(0, 1).numpy()
    rows = -(-len(tiles) // columns)
    margins = (0, rows * columns - len(tiles)), (0, 0), (1, 1), (1, 1)
    tiles = np.pad(tiles, margins, constant_values=channels == 3)  # White in both cases.
    grid = np.block([list(row) for row in np.split(tiles, rows)]).transpose(1, 2, 0)
    ax = axes_or_new(ax, (0.6 * columns, 0.6 * rows + 0.4))
    ax.imshow(grid if channels == 3 else grid[:, :, 0], cmap="gray_r", vmin=0, vmax=1)
    ax.set_axis_off()
    return ax
