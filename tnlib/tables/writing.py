"""Writes a model's values back into a table, in the types that its columns came in."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from tnlib.tables.columns import Column


def _name_of(zone: object) -> str | None:
    """Return a name that pandas reads back. UTC stands for a zone that has none."""
    try:
        return None if zone is None else str(pd.Timestamp(0, tz=str(zone)).tz)
    except (KeyError, ValueError):
        return "UTC"


@dataclass(frozen=True)
class Spelling:
    """How a training table wrote one column.

    Attributes:
        dtype: Its dtype's kind, as NumPy names it.
        labels: For each category, a cell that held it.
        zone: The time zone of dates, if they had one.
    """

    dtype: str
    labels: list[str | bool | int | float]
    zone: str | None

    @classmethod
    def of(cls, column: Column, cells: pd.Series) -> "Spelling":
        labels: list = list(column.categories)
        if labels:
            codes, rows = np.unique(column.encode(cells), return_index=True)
            for code, cell in zip(codes[~np.isnan(codes)], cells.iloc[rows].tolist(), strict=False):
                cell = cell.item() if isinstance(cell, np.generic) else cell
                if isinstance(cell, str | int | float):  # A checkpoint keeps all else as text.
                    labels[int(code)] = cell
        return cls(cells.dtype.kind, labels, _name_of(getattr(cells.dtype, "tz", None)))

    def written(self, column: Column, inputs: np.ndarray) -> pd.Series:
        """Invert ``column.encode``. A code that is past the categories is written as missing."""
        if column.kind == "category":
            cells = np.array([*self.labels, None], dtype=object)[inputs.astype(int)]
            return pd.Series(cells).infer_objects()
        return self._typed(column, inputs * column.scale + column.center)

    def _typed(self, column: Column, numbers: np.ndarray) -> pd.Series:
        if column.kind == "date":
            dates = pd.Series(pd.to_datetime(numbers, unit="s", utc=True)).dt.round("us")
            return dates.dt.tz_convert(self.zone)
        return pd.Series(pd.to_timedelta(numbers, unit="s") if self.dtype == "m" else numbers)

    def filled(
        self, column: Column, cells: pd.Series, is_missing: np.ndarray, inputs: np.ndarray
    ) -> pd.Series:
        """Write some cells anew. The others keep their values, though integers and text become floats."""
        if not is_missing.any():
            return cells
        new = self.written(column, inputs).set_axis(cells.index)
        if column.kind == "category":
            is_declared = isinstance(cells.dtype, pd.CategoricalDtype)
            own = pd.Series(cells.cat.categories if is_declared else cells.dropna().unique())
            by_code = dict(zip(column.encode(own), own.astype(object), strict=True))
            # The table's own cells come first, as a label may only be their text.
            pairs = zip(inputs, new.astype(object), strict=True)
            new = pd.Series([by_code.get(*it) for it in pairs], cells.index, object)
            mixed = cells.astype(object).mask(is_missing, new)
            if not is_declared:
                return mixed.infer_objects()
            more = new[is_missing & new.notna() & ~new.isin(cells.cat.categories)].unique()
            return mixed.astype((cells.cat.add_categories(more) if len(more) else cells).dtype)
        if cells.dtype.kind in "iu" and (cells.abs() > 2**53).any():  # A float would lose digits.
            return cells.astype(object).mask(is_missing, new)
        if cells.dtype.kind != new.dtype.kind:
            cells = self._typed(column, column.numbers(cells)).set_axis(cells.index)
        if column.kind == "date":  # A date without a zone is in UTC.
            new = pd.to_datetime(new, utc=True).dt.tz_convert(cells.dt.tz)
        return cells.mask(is_missing, new.astype(cells.dtype))
