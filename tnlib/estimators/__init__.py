"""Matrix product states as scikit-learn estimators, for tables and series."""

from tnlib.estimators.density import MPSDensity
from tnlib.estimators.supervised import MPSClassifier, MPSRegressor
from tnlib.estimators.table import TableEstimator

__all__ = ["MPSClassifier", "MPSDensity", "MPSRegressor", "TableEstimator"]
