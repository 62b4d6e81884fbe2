"""Matrix product states as scikit-learn estimators."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from tnlib.embeddings import Poly
from tnlib.models import MPSLayer
from tnlib.provenance import TaskName
from tnlib.training import fit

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
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.bond_dim, self.degree, self.epochs = bond_dim, degree, epochs
        self.batch_size, self.lr, self.random_state = batch_size, lr, random_state

    def _train(self, X: ArrayLike, y: np.ndarray, n_outputs: int, task: TaskName) -> None:
        self.scaler_ = MinMaxScaler(clip=True).set_output(transform="default").fit(X)
        epochs, n_steps = self.epochs, max(10, min(50, len(y) // 16))
        with torch.random.fork_rng(devices=[]):
            seed = check_random_state(self.random_state).randint(2**31 - 1)
            torch.default_generator.manual_seed(seed)
            n_sites, embedding = self.n_features_in_ + 1, Poly(self.degree)
            model = MPSLayer(n_sites, None, n_outputs, self.bond_dim, embedding=embedding, std=1e-3)
            self.history_ = fit(
                model,
                (self.scaler_.transform(X), y),
                epochs=max(10, _STEPS // n_steps) if epochs is None else epochs,
                batch_size=self.batch_size,
                lr=self.lr,
                task=task,
                progress=False,
            )
        self.model_ = model.double().eval()  # A sample's result then hardly depends on its batch.

    def _outputs(self, X: ArrayLike) -> torch.Tensor:
        check_is_fitted(self)
        scaled = self.scaler_.transform(validate_data(self, X, reset=False, dtype=np.float64))
        with torch.no_grad():
            return torch.cat([self.model_(part) for part in torch.tensor(scaled).split(4096)])


class MPSClassifier(ClassifierMixin, _MPSEstimator):
    __doc__ = _MPSEstimator.__doc__

    def fit(self, X: ArrayLike, y: ArrayLike) -> "MPSClassifier":
        """Train on ``(sample, feature)`` inputs and ``(sample,)`` labels of any kind."""
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("a classifier needs at least two classes, got one class")
        self._train(X, labels, len(self.classes_), "classification")
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the probability of each of ``classes_``, as ``(sample, class)``."""
        return self._outputs(X).softmax(1).numpy()

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the likeliest labels, as ``(sample,)``."""
        best = self._outputs(X).argmax(1).numpy()
        return self.classes_[best]


class MPSRegressor(RegressorMixin, _MPSEstimator):
    __doc__ = _MPSEstimator.__doc__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike) -> "MPSRegressor":
        """Train on targets of any scale, of shape ``(sample,)`` or ``(sample, target)``."""
        X, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        y = np.asarray(y, np.float64)
        columns, self._shape = y.reshape(len(y), -1), y.shape[1:]
        self.target_scaler_ = StandardScaler().set_output(transform="default").fit(columns)
        targets = self.target_scaler_.transform(columns) + 1  # Outputs start at 1.
        self._train(X, targets, columns.shape[1], "regression")
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return a target for each sample, in the shape that ``fit`` was given."""
        outputs = self._outputs(X).numpy() - 1
        return self.target_scaler_.inverse_transform(outputs).reshape(-1, *self._shape)
