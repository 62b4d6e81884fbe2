"""What each column of a table holds, settled once, and how its values become a model's inputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from tnlib.tables.cells import Cells, seconds_of

MOST_CATEGORIES = 255
_LARGEST = 1e30  # Inputs stay finite in float32.


@dataclass(frozen=True)
class Column:
    """How one column is read.

    Attributes:
        kind: Whether it holds numbers, dates or categories.
        categories: Those that have a code. Any other counts as missing.
        center: Subtracted from a number in double precision, so that its digits survive in single.
        scale: What it is then divided by.
    """

    kind: Literal["number", "date", "category"]
    categories: list[str] = field(default_factory=list)
    center: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, column: pd.Series) -> "Column":
        """Settle a column from training data. Text that spells numbers or dates is read as those."""
        if column.dtype.kind in "iufmM":
            kind: Literal["number", "date"] = "date" if column.dtype.kind == "M" else "number"
        else:
            cells, is_declared = Cells(column), isinstance(column.dtype, pd.CategoricalDtype)
            if is_declared or not (cells.are_numbers(".") or cells.are_dates()):
                return cls("category", _categories(cells, is_declared))
            kind = "date" if cells.are_dates() else "number"
        values = np.unique(cls(kind).numbers(column))
        if not len(values := values[~np.isnan(values)]):
            return cls(kind)
        low, center, high = np.quantile(values, [0.25, 0.5, 0.75], method="nearest")
        return cls(kind, [], float(center), float(high - low) or float(np.ptp(values)) or 1.0)

    def numbers(self, column: pd.Series) -> np.ndarray:
        """Return a column of numbers or dates as floats."""
        if column.dtype.kind in "mM":
            values = seconds_of(column)
        elif column.dtype.kind in "biuf" and self.kind == "number":
            values = column.to_numpy(float, na_value=np.nan)
        else:
            values = (
                Cells(column).numbers(".") if self.kind == "number" else Cells(column).seconds()
            )
        if np.isinf(values).any():
            raise ValueError(
                f"column {column.name!r} has infinite values; make them NaN, or finite"
            )
        return values

    def encode(self, column: pd.Series) -> np.ndarray:
        """Return the model's input for each row, which is NaN for a missing value."""
        if self.kind != "category":
            return ((self.numbers(column) - self.center) / self.scale).clip(-_LARGEST, _LARGEST)
        cells, codes = Cells(column), {text: code for code, text in enumerate(self.categories)}
        return cells.by_row(map(codes.get, cells.texts))

    def decode(self, inputs: np.ndarray) -> pd.Index:
        """Invert ``encode``."""
        if self.kind == "category":
            return pd.Index(self.categories)[inputs.astype(int)]
        values = inputs * self.scale + self.center
        return pd.to_datetime(values, unit="s") if self.kind == "date" else pd.Index(values)


def _categories(cells: Cells, is_declared: bool) -> list[str]:
    """Return the commonest. Text that occurs once, as a name or a key does, can teach nothing."""
    counts, marks = Counter[str](), set() if is_declared else cells.marks()
    for text, count in zip(cells.texts, cells.counts(), strict=True):
        counts[text] += count * (text not in marks)
    ranked = sorted(counts, key=lambda text: (-counts[text], text))
    return sorted(text for text in ranked[:MOST_CATEGORIES] if counts[text] > 1)


def encoded(columns: Sequence[Column], frame: pd.DataFrame) -> np.ndarray:
    """Return a table as a model's input, ``(row, column)``."""
    pairs = zip(columns, frame.items(), strict=True)
    return np.stack([column.encode(values) for column, (_, values) in pairs], 1)
