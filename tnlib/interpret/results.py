"""The results that are neither a tensor nor a table."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor


class Dependence(NamedTuple):
    """The mean ``outputs``, ``(value, output)``, when one input is set to each of some ``values``."""

    values: Tensor
    outputs: Tensor


class ShapleyValues(np.ndarray):
    """An array ``(row, column, output)`` that knows the ``names`` of its columns.

    Slices and results of arithmetic are plain arrays.
    """

    names: Sequence[Hashable] | None = None

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __array_wrap__(
        self, array: Any, context: object = None, return_scalar: bool = False
    ) -> Any:
        return np.asarray(array)[()]

    def frame(self, output: int = 0) -> pd.DataFrame:
        """Return one output's values as a table, with the columns' names."""
        return pd.DataFrame(self[:, :, output], columns=self.names)
