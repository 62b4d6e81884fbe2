"""Puts all that an estimator holds into its model's provenance, where a checkpoint keeps it."""

import copy
from dataclasses import asdict

import numpy as np
from sklearn.utils.validation import check_is_fitted
from torch import nn

from tnlib.checkpoint.files import Json, decode, encode
from tnlib.estimators.density import MPSDensity
from tnlib.estimators.reader import TableReader
from tnlib.estimators.supervised import MPSClassifier, MPSRegressor
from tnlib.provenance import provenance_of, update_provenance
from tnlib.tables.columns import Column
from tnlib.tables.writing import Spelling
from tnlib.training import History

_CLASSES = {kind.__name__: kind for kind in (MPSClassifier, MPSRegressor, MPSDensity)}
_RECORDS = {"column": Column, "history": History, "spelling": Spelling}


def _tagged(value: object) -> Json:
    for tag, kind in _RECORDS.items():
        if isinstance(value, kind):
            return {tag: asdict(value)}  # type: ignore[call-overload]
    if isinstance(value, np.random.RandomState):
        return None
    raise TypeError(f"a checkpoint cannot hold the {type(value).__name__} in this estimator")


def _untagged(value: Json) -> object:
    ((tag, fields),) = value.items()
    return _RECORDS[tag](**fields)


def packed(estimator: object) -> nn.Module:
    """Return an estimator's model, with its arguments and fitted attributes attached."""
    if not isinstance(estimator, TableReader) or type(estimator) not in _CLASSES.values():
        raise TypeError(
            f"expected a torch.nn.Module or one of {[*_CLASSES]}, got {type(estimator).__name__}"
        )
    check_is_fitted(estimator)
    fitted = {
        name: it for name, it in vars(estimator).items() if name.endswith("_") and name != "model_"
    }
    description = {
        "class": type(estimator).__name__,
        "arguments": encode(estimator.get_params(), _tagged),
        "fitted": encode(fitted, _tagged),
        "dtypes": {name: it.dtype.str for name, it in fitted.items() if isinstance(it, np.ndarray)},
    }
    model = copy.copy(estimator.model_)
    update_provenance(model, estimator=description)
    return model


def unpacked(model: nn.Module) -> TableReader:
    """Invert ``packed``."""
    description = provenance_of(model).estimator or {}
    estimator = _CLASSES[description["class"]](**decode(description["arguments"], _untagged))
    for name, value in decode(description["fitted"], _untagged).items():
        dtype = description["dtypes"].get(name)
        setattr(estimator, name, value if dtype is None else np.array(value, dtype))
    update_provenance(model, estimator=None)
    estimator.model_ = model
    return estimator
