"""Matrix product states as scikit-learn estimators."""

from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from tnlib.embeddings import Poly
from tnlib.models import MPSLayer
from tnlib.training import fit
from tnlib.training.tasks import TaskName

_STEPS = 600  # What epochs=None aims at.


class _MPSEstimator(BaseEstimator):
    """An ``MPSLayer`` on polynomial features. Inputs are scaled to the training range, and clipped.

    Args:
        bond_dim: The size of the bonds.
        degree: That of the embedding.
        epochs: Passes over the data. By default at least 10, and more on small data.
        batch_size: See ``tnlib.fit``.
        lr: See ``tnlib.fit``.
        random_state: Fixes the start and the order of the samples.
    """

    def __init__(
        self,
        bond_dim: int = 10,
        degree: int = 2,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.bond_dim, self.degree, self.epochs = bond_dim, degree, epochs
        self.batch_size, self.lr, self.random_state = batch_size, lr, random_state

    def _train(self, X: np.ndarray, y: np.ndarray, n_outputs: int, task: TaskName) -> None:
        self.scaler_ = MinMaxScaler(clip=True).set_output(transform="default").fit(X)
        epochs = (
            max(10, _STEPS // max(10, min(50, len(X) // 16)))
            if self.epochs is None
            else self.epochs
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(
                check_random_state(self.random_state).randint(2**31 - 1)
            )
            model = MPSLayer(
                X.shape[1] + 1,
                None,
                n_outputs,
                self.bond_dim,
                embedding=Poly(self.degree),
                std=1e-3,
            )
            options: dict[str, Any] = {
                "task": task,
                "epochs": epochs,
                "batch_size": self.batch_size,
                "lr": self.lr,
            }
            self.history_ = fit(model, (self.scaler_.transform(X), y), progress=False, **options)
        self.model_ = model.double().eval()  # A sample's result then hardly depends on its batch.

    def _outputs(self, X: Any) -> torch.Tensor:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=np.float64)
        with torch.no_grad():
            return torch.cat(
                [self.model_(part) for part in torch.tensor(self.scaler_.transform(X)).split(4096)]
            )


class MPSClassifier(ClassifierMixin, _MPSEstimator):
    __doc__ = _MPSEstimator.__doc__

    def fit(self, X: Any, y: Any) -> "MPSClassifier":
        """Train on labels of any kind."""
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("a classifier needs at least two classes, got one class")
        self._train(X, labels, len(self.classes_), "classification")
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of ``classes_``."""
        return self._outputs(X).softmax(1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        best = self._outputs(X).argmax(1).numpy()
        return self.classes_[best]


class MPSRegressor(RegressorMixin, _MPSEstimator):
    __doc__ = _MPSEstimator.__doc__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> "MPSRegressor":
        """Train on one target or several, of any scale."""
        X, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        columns, self._shape = y.reshape(len(y), -1).astype(np.float64), y.shape[1:]
        self.target_scaler_ = StandardScaler().set_output(transform="default").fit(columns)
        targets = self.target_scaler_.transform(columns) + 1  # Outputs start at 1.
        self._train(X, targets, columns.shape[1], "regression")
        return self

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X).numpy() - 1
        return self.target_scaler_.inverse_transform(outputs).reshape(-1, *self._shape)
