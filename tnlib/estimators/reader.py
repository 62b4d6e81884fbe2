"""What all estimators share: taking a table as it comes, and working from their own random state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from tnlib.devices import cpu_by_default
from tnlib.modules import n_parameters
from tnlib.sizes import positive

type Table = pd.DataFrame | ArrayLike
MOST_COLUMNS = 10_000


class TableReader(BaseEstimator):
    """The base of tnlib's estimators. Each keeps its torch module in ``model_``."""

    random_state: int | np.random.RandomState | None
    model_: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _frame(self, X: Table, reset: bool) -> pd.DataFrame:
        if isinstance(X, np.ma.MaskedArray):
            X = np.ma.filled(X.astype(float if X.dtype.kind in "biuf" else object), np.nan)
        if isinstance(X, pd.DataFrame):
            if X.empty or any(dtype.kind == "c" for dtype in X.dtypes):
                raise ValueError(
                    f"X needs rows and columns, and no complex numbers; it is {X.shape}"
                )
            frame = X
        else:
            frame = pd.DataFrame(
                check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
            )
        positive("the number of columns", frame.shape[1], MOST_COLUMNS)
        validate_data(
            self, X if hasattr(X, "columns") else frame, skip_check_array=True, reset=reset
        )
        return frame

    @contextmanager
    def _on_the_cpu(self) -> Iterator[None]:
        """Meanwhile, none of the modes that a caller may have set for torch apply."""
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False), cpu_by_default():
            yield

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Meanwhile, work on the CPU and draw from ``random_state``. Torch's generator stays."""
        with torch.random.fork_rng(devices=[]), self._on_the_cpu():
            seed = check_random_state(self.random_state).randint(2**31 - 1)
            torch.default_generator.manual_seed(seed)
            yield

    def n_parameters(self) -> int:
        """Return the number of weights of all members."""
        check_is_fitted(self)
        return n_parameters(self.model_)
