"""Fast tensor-network models for PyTorch: train, prune and retrain."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tnlib import baselines, datasets, decompositions, embeddings, interop, models, rpn
from tnlib.checkpoint import load, save
from tnlib.devices import best_device
from tnlib.errors import CheckpointError, ShapeError, TraceError, TrainingError
from tnlib.graph import (
    AbstractNode,
    Axis,
    Block,
    Edge,
    Factorized,
    Node,
    ParamNode,
    StackNode,
    TensorNetwork,
    add,
    conj,
    connect,
    contract,
    contract_,
    contract_between,
    contract_between_,
    contract_edges,
    copy,
    disconnect,
    div,
    einsum,
    empty,
    entrywise,
    get_shared_edges,
    log_abs,
    mul,
    narrow,
    ones,
    permute,
    permute_,
    qr,
    qr_,
    rand,
    randn,
    renormalize,
    rq,
    rq_,
    split,
    split_,
    stack,
    stacked_einsum,
    sub,
    svd,
    svd_,
    svdr,
    svdr_,
    tprod,
    unbind,
    zeros,
)
from tnlib.pruning import prune, prune_and_retrain, tensorize
from tnlib.training import RandomWarp, evaluate, fit, fit_sweeps

if TYPE_CHECKING:
    from tnlib import plots
    from tnlib.estimators import MPSClassifier, MPSRegressor
    from tnlib.plots import draw

__version__ = "0.1.0"
__all__ = [
    "AbstractNode",
    "Axis",
    "Block",
    "CheckpointError",
    "Edge",
    "Factorized",
    "MPSClassifier",
    "MPSRegressor",
    "Node",
    "ParamNode",
    "RandomWarp",
    "ShapeError",
    "StackNode",
    "TensorNetwork",
    "TraceError",
    "TrainingError",
    "add",
    "baselines",
    "best_device",
    "conj",
    "connect",
    "contract",
    "contract_",
    "contract_between",
    "contract_between_",
    "contract_edges",
    "copy",
    "datasets",
    "decompositions",
    "disconnect",
    "div",
    "draw",
    "einsum",
    "embeddings",
    "empty",
    "entrywise",
    "evaluate",
    "fit",
    "fit_sweeps",
    "get_shared_edges",
    "interop",
    "load",
    "log_abs",
    "models",
    "mul",
    "narrow",
    "ones",
    "permute",
    "permute_",
    "plots",
    "prune",
    "prune_and_retrain",
    "qr",
    "qr_",
    "rand",
    "randn",
    "renormalize",
    "rpn",
    "rq",
    "rq_",
    "save",
    "split",
    "split_",
    "stack",
    "stacked_einsum",
    "sub",
    "svd",
    "svd_",
    "svdr",
    "svdr_",
    "tensorize",
    "tprod",
    "unbind",
    "zeros",
]

_LAZY = {
    "plots": "plots",
    "draw": "plots",
    "MPSClassifier": "estimators",
    "MPSRegressor": "estimators",
}


def __getattr__(name: str) -> Any:
    """Import on first use what needs a library that is slow to import."""
    if name not in _LAZY:
        raise AttributeError(f"module 'tnlib' has no attribute {name!r}")
    module = import_module(f"tnlib.{_LAZY[name]}")
    return module if name == _LAZY[name] else getattr(module, name)
