"""The classes that a tinyBIG file may name, and how to build what stands for each."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import lr_scheduler

from tnlib import rpn
from tnlib.interop.config_files import Entries, as_number

_DENSITIES = ("Normal", "Cauchy", "Chi2", "Gamma", "Exponential", "Laplace")
_PLAIN = """
    Identity Reciprocal Taylor Fourier Trigonometric Hyperbolic ArcHyperbolic ArcTrigonometric BSpline
    HybridProbabilistic GaussianRBF InverseQuadraticRBF Chebyshev Jacobi Hermite Laguerre Legendre
    Gegenbauer Bessel ReverseBessel Fibonacci Lucas Combinatorial Nested Extended
"""
_TORCH_STEPS = "CELU Dropout ELU GELU Identity LeakyReLU Mish ReLU SELU SiLU Sigmoid Softplus Tanh"


class Kind(NamedTuple):
    """What builds a class, and the keys of a file that it takes under other names."""

    build: Callable[..., Any]
    renamed: Mapping[str, str] = {}

    def arguments(self, entries: Entries) -> dict[str, Any]:
        """Take the entries that it has parameters for. Each is a number, a word or a list of numbers."""
        names = {
            name: name
            for name, it in inspect.signature(self.build).parameters.items()
            if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)
            and name not in self.renamed.values()
        }
        found = {
            own: entries.take(key)
            for key, own in {**names, **self.renamed}.items()
            if key in entries.left
        }
        for name, value in found.items():
            if isinstance(value, list):  # YAML takes 1e-3 for text.
                found[name] = value = [as_number(it) if isinstance(it, str) else it for it in value]
            items = value if isinstance(value, list) else [value]
            if not all(isinstance(it, int | float) for it in items) and not isinstance(value, str):
                raise ValueError(f"{name} in {entries.place} cannot be {value!r:.40}")
        return found


def _ours(name: str, suffix: str, **defaults: object) -> Callable[..., Any]:
    return partial(getattr(rpn, name + suffix), **defaults)


def _expansions() -> dict[str, Kind]:
    found = {name: _ours(name, "Expansion") for name in (*_PLAIN.split(), *_DENSITIES)}
    found |= {f"naive{name}": _ours(name, "Expansion", naive=True) for name in _DENSITIES}
    for name in ("Meyer", "Ricker", "Shannon", "DoG"):
        found[f"{name}Wavelet"] = _ours(name, "WaveletExpansion", a=1.0)
    found["harrWavelet"] = partial(rpn.HaarWaveletExpansion, a=1.0)
    found["betaWavelet"] = partial(rpn.BetaWaveletExpansion, a=1.0, alpha=1.0, beta=1.0)
    found["combinatorialNormal"] = partial(rpn.CombinatorialNormalExpansion, d=1)
    kinds = {f"{name.lower()}expansion": Kind(it) for name, it in found.items()}
    kinds["linearexpansion"] = Kind(lambda c=1.0, **steps: rpn.LinearExpansion(c, **steps))
    for name in ("identity", "reciprocal", "linear", "nested", "extended"):
        kinds[f"{name}compression"] = kinds[f"{name}expansion"]
    for name in ("max", "min", "mean", "sum", "prod", "median"):
        kinds[f"{name}compression"] = Kind(
            partial(rpn.StatisticCompression, name.replace("prod", "product"))
        )
    return kinds


def _reconciliations() -> dict[str, Kind]:
    names = "Constant Identity Masking HM LPHM DualLPHM Hypernet"
    names += " RandomMatrixAdaption RandomMatrixHypernet"
    found = {name: _ours(name, "Reconciliation") for name in names.split()}
    found |= {"lorr": rpn.LowRankReconciliation, "constantEye": rpn.EyeReconciliation}
    found |= {
        "one": partial(rpn.ConstantReconciliation, 1),
        "zero": partial(rpn.ConstantReconciliation, 0),
    }
    found["duplicatedPadding"] = partial(rpn.DuplicatedPaddingReconciliation, layout="outer")
    return {f"{name.lower()}reconciliation": Kind(it) for name, it in found.items()}


def _interdependences() -> dict[str, Kind]:
    kernel = rpn.KernelInterdependence

    def chain(
        h: int = 1, accumulative: bool = False, bi_directional: bool = False
    ) -> rpn.Interdependence:
        return rpn.ChainInterdependence(h, accumulate=accumulative, bidirectional=bi_directional)

    found: dict[str, Callable[..., Any]] = {
        "identity": lambda: rpn.IdentityInterdependence(),
        "linear_kernel": lambda: kernel(),
        "cosine_similarity": lambda: kernel("cosine"),
        "pearson_correlation": lambda: kernel("pearson"),
        "polynomial_kernel": lambda c=0.0, d=1: kernel("polynomial", 1.0, c, d),
        "hyperbolic_tangent_kernel": lambda c=0.0, alpha=1.0: kernel("tanh", alpha, c),
        "exponential_kernel": lambda gamma=1.0: kernel("gaussian", gamma),
        "gaussian_rbf_kernel": lambda sigma=1.0: kernel("gaussian", 0.5 / sigma**2),
        "anisotropic_rbf_kernel": lambda a_scalar=1.0: kernel("gaussian", a_scalar),
        "laplacian_kernel": lambda sigma=1.0: kernel("manhattan", 1 / sigma),
        "minkowski_distance": lambda p: kernel("minkowski", degree=p),
        "manhattan_distance": lambda: kernel("manhattan"),
        "euclidean_distance": lambda: kernel("euclidean"),
        "chebyshev_distance": lambda: kernel("chebyshev"),
        "canberra_distance": lambda: kernel("canberra"),
        "kl_divergence": lambda: kernel("kl"),
        "rv_coefficient": lambda: kernel("rv"),
        "mutual_information": lambda: kernel("mutual_information"),
        "chain": lambda bi_directional=False: chain(bi_directional=bi_directional),
        "multihop_chain": chain,
        "inverse_approx_multihop_chain": lambda: rpn.InverseChainInterdependence(),
        "exponential_approx_multihop_chain": lambda: rpn.ExponentialChainInterdependence(),
    }
    return {f"{name.replace('_', '')}interdependence": Kind(it) for name, it in found.items()}


def _batch_norm(num_features: int, eps: float = 1e-5, momentum: float = 0.1) -> nn.Module:
    """tinyBIG neither trains nor saves a step in a list, and leaves it in training mode."""
    return nn.BatchNorm1d(num_features, eps, affine=False, track_running_stats=False)


def _layer_norm(normalized_shape: int) -> str:
    return "layer_norm"


def _named(package: Any, names: str) -> dict[str, Kind]:
    return {name.lower(): Kind(getattr(package, name)) for name in names.split()}


EXPANSIONS, RECONCILIATIONS, INTERDEPENDENCES = (
    _expansions(),
    _reconciliations(),
    _interdependences(),
)
REMAINDERS = {
    "zeroremainder": Kind(
        lambda **steps: rpn.ConstantRemainder(0.0, **steps) if any(steps.values()) else None
    ),
    "constantremainder": Kind(rpn.ConstantRemainder),
    "identityremainder": Kind(rpn.IdentityRemainder),
    "linearremainder": Kind(rpn.LinearRemainder, {"enable_bias": "bias"}),
}
FUSIONS = {f"{it}fusion": it for it in ("mean", "sum", "max", "min", "median")} | {
    "averagefusion": "mean",
    "summationfusion": "sum",
    "prodfusion": "product",
    "parameterizedweightedsummationfusion": "learned",
}
STEPS = _named(nn, f"{_TORCH_STEPS} Softmax LogSoftmax BatchNorm1d LayerNorm")
LISTED_STEPS = STEPS | {"batchnorm1d": Kind(_batch_norm), "layernorm": Kind(_layer_norm)}
OPTIMIZERS = _named(torch.optim, "Adadelta Adagrad Adam Adamax AdamW NAdam RAdam RMSprop SGD")
SCHEDULERS = _named(
    lr_scheduler, "ConstantLR CosineAnnealingLR ExponentialLR LinearLR MultiStepLR StepLR"
)
LOSSES = _named(
    nn, "BCELoss BCEWithLogitsLoss CrossEntropyLoss HuberLoss L1Loss MSELoss NLLLoss SmoothL1Loss"
)


def known[T](table: Mapping[str, T], package: str, name: str, place: str) -> T:
    """Look a dotted name up by its last part. Nothing is imported."""
    key = name.rpartition(".")[2].replace("_", "").lower()
    if not name.startswith(f"{package}.") or key not in table:
        raise ValueError(f"{place} names the class {name!r:.100}, which tnlib does not build there")
    return table[key]
