"""What each column of a table holds, settled once, and how its values become a model's inputs."""

import re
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
        day_first: Whether dates such as 03/04/2024 have the day first, if the training data showed it.
    """

    kind: Literal["number", "date", "category"]
    categories: list[str] = field(default_factory=list)
    center: float = 0.0
    scale: float = 1.0
    day_first: bool | None = None

    @classmethod
    def of(cls, column: pd.Series) -> "Column":
        """Settle a column from training data. Text that spells numbers or dates is read as those."""
        day_first = None
        if column.dtype.kind in "iufmM":
            kind: Literal["number", "date"] = "date" if column.dtype.kind == "M" else "number"
        else:
            cells, is_declared = Cells(column), isinstance(column.dtype, pd.CategoricalDtype)
            if is_declared or not (cells.are_numbers(".") or cells.are_dates()):
                return cls("category", _categories(cells, is_declared))
            kind, day_first = "date" if cells.are_dates() else "number", cells.day_first()
        values = np.unique(cls(kind).numbers(column))
        if not len(values := values[~np.isnan(values)]):
            return cls(kind)
        low, center, high = np.quantile(values, [0.25, 0.5, 0.75], method="nearest")
        scale = float(high - low) or float(np.ptp(values)) or 1.0
        return cls(kind, [], float(center), scale, day_first)

    def numbers(self, column: pd.Series) -> np.ndarray:
        """Return a column of numbers or dates as floats."""
        if column.dtype.kind in "mM":
            values = seconds_of(column)
        elif column.dtype.kind in "biuf" and self.kind == "number":
            values = column.to_numpy(float, na_value=np.nan)
        else:
            values = (
                Cells(column).numbers(".")
                if self.kind == "number"
                else Cells(column).seconds(self.day_first)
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
        codes = {_as_number(text): code for text, code in codes.items()} | codes
        return cells.by_row(codes.get(it, codes.get(_as_number(it))) for it in cells.texts)

    def is_other(self, column: pd.Series, codes: np.ndarray) -> np.ndarray:
        """Return which cells are not missing, yet got none of the ``codes`` from ``encode``."""
        cells, is_declared = Cells(column), isinstance(column.dtype, pd.CategoricalDtype)
        marks = set() if is_declared else cells.marks()
        return (cells.by_row(it not in marks for it in cells.texts) == 1) & np.isnan(codes)

    def decode(self, inputs: np.ndarray) -> pd.Index:
        """Invert ``encode``."""
        if self.kind == "category":
            return pd.Index(self.categories)[inputs.astype(int)]
        values = inputs * self.scale + self.center
        return pd.to_datetime(values, unit="s") if self.kind == "date" else pd.Index(values)


def _as_number(text: str) -> str:
    """Spell True, 1 and 1.0 alike. A table that has been through an array or a file may have any."""
    return {"False": "0", "True": "1"}.get(text) or re.sub(r"^(-?\d+)[.,]0*$", r"\1", text)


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
