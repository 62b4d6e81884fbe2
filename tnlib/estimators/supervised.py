"""The classifier and the regressor: what their targets are, and what they predict."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from tnlib.estimators.reader import Table
from tnlib.estimators.rows import Rows
from tnlib.estimators.table import TableEstimator

MOST_CLASSES = 1000


class MPSClassifier(ClassifierMixin, TableEstimator):
    """Predicts labels of any kind. See ``TableEstimator`` for all but the last argument.

    Args:
        class_weight: A weight for each label, or ``"balanced"`` to give all classes one total.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> MPSClassifier(random_state=0).fit(X, y).predict(X[::50]).tolist()
        [0, 1, 2]
    """

    _task = "classification"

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
        class_weight: Mapping[object, float] | Literal["balanced"] | None = None,
    ) -> None:
        super().__init__(
            bond_dim, degree, epochs, batch_size, lr, random_state, n_members=n_members
        )
        self.class_weight = class_weight

    def _checked(self, y: ArrayLike) -> np.ndarray:
        labels = column_or_1d(y, warn=True)
        if pd.isna(labels).any():
            raise ValueError("y has NaN or other missing labels; leave those rows out")
        check_classification_targets(labels)
        return labels

    def _prepare(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        self.classes_ = np.unique(y[weights > 0])
        if not 2 <= len(self.classes_) <= MOST_CLASSES:
            found = "one class" if len(self.classes_) == 1 else f"{len(self.classes_):,}"
            raise ValueError(f"a classifier needs from 2 to {MOST_CLASSES:,} classes, got {found}")
        return pd.Index(self.classes_).get_indexer(pd.Index(y))

    def _settle(self, rows: Rows) -> Rows:
        totals = np.bincount(rows.y, rows.weights)
        if self.class_weight == "balanced":
            factors = totals.mean() / totals
        else:
            factors = compute_class_weight(
                self.class_weight, classes=self.classes_, y=self.classes_
            )
        n_outputs = 1 if len(totals) == 2 else len(totals)
        self.output_scale_, self.output_shift_ = np.ones(n_outputs), np.zeros(n_outputs)
        return rows._replace(weights=rows.weights * factors[rows.y])

    def _targets(self, y: ArrayLike) -> np.ndarray:
        labels = self._checked(y)
        codes = pd.Index(self.classes_).get_indexer(pd.Index(labels))
        if (codes < 0).any():
            raise ValueError(
                f"y has the label {labels[codes < 0][0]}, which the classifier does not know"
            )
        return codes

    def decision_function(self, X: Table) -> np.ndarray:
        """Return logits ``(row, class)``, or for two classes the log-odds of the second, ``(row,)``."""
        logits = self._outputs(X)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict_proba(self, X: Table) -> np.ndarray:
        """Return the probability of each of ``classes_``, as ``(row, class)``."""
        logits = self._outputs(X)
        return softmax(np.pad(logits, ((0, 0), (len(self.classes_) - logits.shape[1], 0))), 1)

    def predict(self, X: Table) -> np.ndarray:
        """Return the likeliest labels, as ``(row,)``."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


class MPSRegressor(RegressorMixin, TableEstimator):
    """Predicts targets of any scale, ``(row,)`` or ``(row, target)``. See ``TableEstimator``.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> MPSRegressor(n_members=2).fit(X[:400], y[:400]).predict(X[400:]).shape
        (42,)
    """

    _task = "regression"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _checked(self, y: ArrayLike) -> np.ndarray:
        return check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")

    def _prepare(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        self.target_shape_ = y.shape[1:]
        return y.reshape(len(y), -1)

    def _settle(self, rows: Rows) -> Rows:
        self.output_shift_ = np.average(rows.y, 0, rows.weights)
        self.output_scale_ = np.average((rows.y - self.output_shift_) ** 2, 0, rows.weights) ** 0.5
        return rows._replace(y=self._targets(rows.y))

    def _targets(self, y: ArrayLike) -> np.ndarray:
        targets = self._checked(y).reshape(-1, len(self.output_shift_)) - self.output_shift_
        return targets / np.where(self.output_scale_ > 0, self.output_scale_, 1)

    def predict(self, X: Table) -> np.ndarray:
        """Return a target for each row, in the shape that ``fit`` was given."""
        return self._outputs(X).reshape(-1, *self.target_shape_)
