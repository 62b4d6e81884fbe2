"""What the classifier and the regressor share: training on a table, predicting, pruning and saving."""

import copy
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from tnlib.estimators import members
from tnlib.estimators.members import Recipe
from tnlib.estimators.reader import Table, TableReader
from tnlib.estimators.rows import Rows
from tnlib.provenance import TaskName
from tnlib.pruning import prune
from tnlib.tables.columns import Column, encoded
from tnlib.training import predict
from tnlib.training.conversion import as_weights


class TableEstimator(TableReader):
    """The base of ``MPSClassifier`` and ``MPSRegressor``: an ensemble of chains with a site per column.

    A table may hold numbers of any scale, text, categories, booleans, dates and missing values.

    Args:
        bond_dim: The size of the bonds.
        degree: That of the splines that embed numbers.
        epochs: The most passes over the data. By default, as many as suit its size. Each member holds
            a fifth of the rows out, and keeps the weights that do best on those.
        batch_size: See ``tnlib.fit``.
        lr: See ``tnlib.fit``.
        random_state: Fixes all random choices.
        n_members: The number of chains to train. By default 10, or 5 for a table of 100,000 cells
            or more. With at least 5, a table of up to 1,000 rows gets one more: a kernel machine.

    Attributes:
        model_: The ``Ensemble``. It takes what ``encode`` returns.
        columns_: How each column is read.
        target_name_: The name of ``y``, if it had one.
        decimal_comma_: Whether ``tnlib train`` met decimal commas, so that ``1.234`` is in doubt.
        histories_: Each member's training.
        output_scale_: What the model's outputs are multiplied by,
        output_shift_: and what is then added, to give targets or logits.
    """

    _task: TaskName
    output_scale_: np.ndarray
    output_shift_: np.ndarray
    target_name_: str | None
    decimal_comma_: bool

    def __init__(
        self,
        bond_dim: int = 12,
        degree: int = 2,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        random_state: int | np.random.RandomState | None = None,
        *,
        n_members: int | None = None,
    ) -> None:
        self.bond_dim, self.degree, self.epochs = bond_dim, degree, epochs
        self.batch_size, self.lr, self.random_state = batch_size, lr, random_state
        self.n_members = n_members

    def _prepare(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Note what the targets are, and return them as floats that ``Rows`` can merge."""
        raise NotImplementedError

    def _settle(self, rows: Rows) -> Rows:
        """Set the outputs' scale and shift, and return the rows as the members learn them."""
        raise NotImplementedError

    def _checked(self, y: ArrayLike) -> np.ndarray:
        raise NotImplementedError

    def _targets(self, y: ArrayLike) -> np.ndarray:
        """Return targets as the fitted model has learnt them."""
        raise NotImplementedError

    def fit(self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train on a table ``(row, column)`` and its targets. If that fails, nothing changes."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        new = copy.copy(self)
        name = getattr(y, "name", None)
        new.target_name_, new.decimal_comma_ = name if isinstance(name, str) else None, False
        with self._seeded():
            new._fit(new._frame(X, reset=True), new._checked(y), sample_weight)
        self.__dict__ = new.__dict__
        return self

    def _fit(self, frame: pd.DataFrame, y: np.ndarray, sample_weight: ArrayLike | None) -> None:
        if len(frame) != len(y):
            raise ValueError(f"X has {len(frame)} samples, but y has {len(y)}")
        weights = (
            np.ones(len(y)) if sample_weight is None else as_weights(sample_weight, len(y)).numpy()
        )
        counts = weights > 0
        frame, targets = frame[counts], self._prepare(y, weights)[counts]
        self.columns_ = [Column.of(values) for _, values in frame.items()]
        rows = Rows(encoded(self.columns_, frame), targets, weights[counts]).merged()
        names = "n_members", "bond_dim", "degree", "epochs", "batch_size", "lr"
        recipe = Recipe(task=self._task, **{name: getattr(self, name) for name in names})
        model, self.histories_ = members.train(
            self.columns_, self._settle(rows), rows.weights, recipe
        )
        self.model_ = model.double().eval()  # A row's result then hardly depends on its batch.

    def encode(self, X: Table) -> torch.Tensor:
        """Return a table as ``model_`` takes it: scaled numbers, the codes of categories, and NaN."""
        check_is_fitted(self)
        return torch.from_numpy(encoded(self.columns_, self._frame(X, reset=False)))

    def _outputs(self, X: Table) -> np.ndarray:
        x = self.encode(X)
        return (
            predict(self.model_, x, batch_size=4096).numpy() * self.output_scale_
            + self.output_shift_
        )

    def prune(
        self,
        X: Table,
        y: ArrayLike | None = None,
        *,
        max_params: int | None = None,
        keep: float | None = None,
        max_drop: float | None = None,
        retrain: bool = True,
    ) -> Self:
        """Return a smaller copy, which takes the same tables. This estimator stays as it is.

        Args:
            X: Rows to prune by, such as the training data.
            y: Their targets, which only ``max_drop`` needs.
            max_params: The most parameters that all members may have together.
            keep: The same as a fraction of the present size.
            max_drop: Instead of a size, the accuracy that may be lost, or the relative rise of the
                squared error. The rows must be others than those of ``fit``.
            retrain: Whether, for a size, the copy also learns to answer as this estimator does.
        """
        x, small = self.encode(X), copy.copy(self)
        if [max_params, keep, max_drop].count(None) != 2 or (max_drop is not None and y is None):
            raise ValueError("give one target: max_params, keep, or max_drop together with y")
        size: dict[str, Any] = {"max_params": max_params, "keep": keep}
        with self._seeded():
            if max_drop is not None and y is not None:
                small.model_ = prune(
                    self.model_, x, max_drop=max_drop, validation=(x, self._targets(y))
                ).model
            elif retrain:
                small.model_ = members.distilled(self.model_, x, size)
            else:
                small.model_ = prune(self.model_, x, **size).model
        return small
