"""Charts of the results of ``tnlib.interpret``."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tnlib.plots.charts import add_legend, axes_or_new, labelled

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _name(axis: Any, names: Iterable[object], **style: Any) -> None:
    """Label the ticks 0, 1, 2 and so on. Users' text is never read as a formula."""
    labels = list(map(str, names))
    axis.set_ticks(range(len(labels)), labels, parse_math=False, **style)


def _by_input(
    values: pd.Series, label: str, top: int, image_shape: Sequence[int] | None, ax: Axes | None
) -> Axes:
    """Draw the largest as bars, or all as an image."""
    if image_shape is not None:
        ax, limit = axes_or_new(ax, (4.6, 3.8)), values.abs().max() or 1
        image = ax.imshow(values.to_numpy().reshape(image_shape), "RdBu_r", vmin=-limit, vmax=limit)
        ax.figure.colorbar(image, ax=ax, label=label)
        ax.set(xticks=[], yticks=[])
        return ax
    shown = values.iloc[np.argsort(values.abs().to_numpy())[-top:]]
    ax = axes_or_new(ax, (6.4, 1 + 0.25 * len(shown)))
    ax.barh(range(len(shown)), shown, color=np.where(shown < 0, "C0", "C3").tolist())
    _name(ax.yaxis, shown.index)
    return labelled(ax, label, "")


def _series(values: Any, names: Any = None) -> pd.Series:
    return values if isinstance(values, pd.Series) else pd.Series(np.asarray(values), names)


def importances(
    values: Any, image_shape: Sequence[int] | None = None, top: int = 15, ax: Axes | None = None
) -> Axes:
    """Plot the ``top`` results of ``interpret.importances``, or all as an image."""
    return _by_input(_series(values), "importance", top, image_shape, ax)


def shapley_values(
    values: Any,
    sample: int = 0,
    output: int = 0,
    image_shape: Sequence[int] | None = None,
    top: int = 15,
    ax: Axes | None = None,
) -> Axes:
    """Plot the ``top`` Shapley values of one sample and output, or all as an image. Red raises it."""
    own = _series(
        values[sample, :, output],
        getattr(values, "names", None) if isinstance(values, np.ndarray) else None,
    )
    return _by_input(own, "Shapley value", top, image_shape, ax)


def _matrix(values: np.ndarray, label: str, ax: Axes | None) -> Axes:
    ax = axes_or_new(ax, (5.6, 4.6))
    ax.figure.colorbar(ax.imshow(values, "Reds", vmin=0), ax=ax, label=label)
    return ax


def interactions(values: Any, top: int = 15, ax: Axes | None = None) -> Axes:
    """Plot the result of ``interpret.interactions``, for the ``top`` inputs that interact most."""
    table = values if isinstance(values, pd.DataFrame) else pd.DataFrame(np.asarray(values))
    shown = np.argsort(-table.to_numpy().max(1))[:top]
    ax = _matrix(table.to_numpy()[np.ix_(shown, shown)], "interaction", ax)
    _name(ax.xaxis, table.index[shown], rotation=90)
    _name(ax.yaxis, table.index[shown])
    return ax


def partial_dependence(result: Any, ax: Axes | None = None) -> Axes:
    """Plot the result of ``interpret.partial_dependence``: lines, or dots for categories."""
    if not isinstance(result, pd.DataFrame):
        values, outputs = map(np.asarray, result)
        result = pd.DataFrame(
            outputs, values if values.ndim == 1 else list(map(str, values.round(3)))
        )
    ax, are_categories = axes_or_new(ax), result.index.dtype.kind not in "iufM"
    if are_categories:
        lines = ax.plot(range(len(result)), result.to_numpy(), "o")
        _name(ax.xaxis, result.index, rotation=45, ha="right")
    else:
        lines = ax.plot(result.index, result.to_numpy(), ".-")
    if len(lines) > 1:
        add_legend(ax, lines, list(map(str, result.columns)))
    labelled(ax, "value" if result.index.name is None else str(result.index.name), "mean output")
    ax.xaxis.label.set_parse_math(False)
    return ax


def entropy_profile(values: Any, ax: Axes | None = None) -> Axes:
    """Plot the result of ``interpret.entropy_profile``."""
    ax = axes_or_new(ax)
    ax.plot(np.asarray(values))
    ax.locator_params(axis="x", integer=True)
    return labelled(ax, "cut after site", "entropy (nats)")


def mutual_information(values: Any, ax: Axes | None = None) -> Axes:
    """Plot the result of ``interpret.mutual_information``."""
    ax = _matrix(np.asarray(values), "mutual information (nats)", ax)
    ax.set(xlabel="site", ylabel="site")
    return ax
