"""Trains the ensemble behind an estimator: chains that differ in their order of columns and rows."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tnlib.embeddings import Categories, PerInput, QuantileSpline
from tnlib.embeddings.combined import fit_new
from tnlib.estimators import blending, chains
from tnlib.estimators.rows import FOLDS, Rows
from tnlib.models import MPS, Ensemble
from tnlib.provenance import TaskName, update_provenance
from tnlib.pruning import prune_and_retrain
from tnlib.sizes import check_total, positive
from tnlib.tables.columns import Column
from tnlib.training import History, RandomMissing, fit, leakage, predict
from tnlib.training.data import as_source

_SPLINE_DIM, _HIDDEN = 14, 0.15
_LARGE = 100_000  # From this many cells on, the default has half as many members.
_STEPS_PER_ROUND = 100  # Of retraining after a round of pruning.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The arguments of an estimator, and its task. None stands for what suits the table."""

    task: TaskName
    n_members: int | None
    bond_dim: int
    degree: int
    epochs: int | None
    batch_size: int | None
    lr: float | None

    def __post_init__(self) -> None:
        positive("bond_dim", self.bond_dim)
        for name in ("n_members", "epochs", "batch_size"):
            if getattr(self, name) is not None:
                positive(name, getattr(self, name))

    def options(self, n_rows: int, n_columns: int) -> dict[str, Any]:
        """Return the arguments of ``fit`` for one member."""
        batch_size = self.batch_size or _batch_size(n_rows)
        n_batches = math.ceil(n_rows * (1 - 1 / FOLDS) / batch_size)
        n_steps = min(1500, 27 * math.sqrt(n_rows))
        return {
            "task": self.task,
            "epochs": self.epochs or max(5, min(100, round(n_steps / n_batches))),
            "batch_size": batch_size,
            "lr": 0.025 * min(1, math.sqrt(10 / n_columns)) if self.lr is None else self.lr,
            "loss": partial(_smoothed, n_rows) if self.task == "classification" else None,
            "scheduler": "one-cycle",
            "max_grad_norm": 1.0,
            "augment": RandomMissing(_HIDDEN),
            "progress": False,
        }


def _batch_size(n_rows: int) -> int:
    return min(max(32, n_rows // 16), 256)


def _smoothed(n_rows: int, logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy by Laplace's rule of succession, as few rows cannot justify certainty."""
    n_classes = max(2, logits.shape[1])
    share = n_classes / (n_rows + 4 * n_classes)
    if logits.shape[1] == 1:
        targets = labels + (0.5 - labels) * share
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=share)


def _embedding(columns: Sequence[Column], x: Tensor, degree: int) -> PerInput:
    def of(column: Column, values: Tensor) -> Categories | QuantileSpline:
        if column.kind == "category":
            return Categories(max(1, len(column.categories)))
        return QuantileSpline(
            _SPLINE_DIM if len(values[~values.isnan()].unique()) > 2 else 2, degree
        )

    return PerInput(list(map(of, columns, x.T)))


def _best_constant(rows: Rows, task: TaskName) -> Tensor:
    """Return the outputs that know nothing of a row, but not quite 0, which ``fit`` takes for a fault."""
    if task == "regression":
        return torch.full(rows.y.shape[1:], 0.01)
    logs = np.log(np.bincount(rows.y, rows.weights / rows.weights.mean()) + 1)
    return torch.tensor(np.diff(logs) if len(logs) == 2 else logs - logs.mean()) + 0.01


def train(
    columns: Sequence[Column], rows: Rows, shares: np.ndarray, recipe: Recipe
) -> tuple[Ensemble, list[History]]:
    """Train each member on all folds but one, which tells when to stop.

    ``shares`` are the rows' weights in the population, whose mean stands in for a missing value.
    """
    x, y, bond = (
        torch.from_numpy(rows.x).to(torch.get_default_dtype()),
        torch.from_numpy(rows.y),
        recipe.bond_dim,
    )
    n_members = recipe.n_members or FOLDS * (2 if x.numel() < _LARGE else 1)
    embedding, options = _embedding(columns, x, recipe.degree), recipe.options(*x.shape)
    check_total(n_members * sum(embedding.dims) * bond**2)
    fit_new(embedding, x, shares)
    members, histories = [], []
    blends = n_members >= FOLDS and FOLDS <= len(x) <= blending.MOST_ROWS and x.numel() < _LARGE
    first_outputs = _best_constant(rows, recipe.task)
    held_out = torch.full((n_members * blends, len(x), len(first_outputs)), torch.nan)
    for number in range(n_members):
        if number % FOLDS == 0:
            folds = torch.from_numpy(rows.folds())
        order = chains.random_order(x)
        member = chains.new_chain(copy.deepcopy(embedding), order, bond, first_outputs)
        options["optimizer"] = partial(chains.adam_at, chains.rates_of(member, bond, len(x)))
        data = whole = as_source((x, y), member).weighted(rows.weights)
        if len(x) >= FOLDS:
            is_held = folds == number % FOLDS
            data, held = [whole.part(it.nonzero()[:, 0]) for it in (~is_held, is_held)]
            options |= {
                "validation": held,
                "minimize": "loss",
                "patience": max(4, options["epochs"] // 4),
            }
        with warnings.catch_warnings():  # Only rows that recur in any sample are in several folds.
            warnings.filterwarnings("ignore", "the model has been trained on the validation data")
            histories.append(fit(member, data, **options))
        members.append(member)
        if blends:
            held_out[number, is_held] = predict(member, x[is_held])
    if blends:
        members = _with_kernel_machine(members, held_out.nanmean(0), embedding, x, rows, recipe)
    ensemble = Ensemble(members)
    update_provenance(ensemble, task=recipe.task)
    leakage.remember(ensemble, leakage.sketch_of(whole))
    return ensemble, histories


def _with_kernel_machine(
    members: list[MPS], held_out: Tensor, embedding: PerInput, x: Tensor, rows: Rows, recipe: Recipe
) -> list[MPS]:
    y, weights = torch.from_numpy(rows.y), torch.from_numpy(rows.weights / rows.weights.mean())
    if recipe.task == "regression":
        targets = y

        def loss(outputs: Tensor) -> Tensor:  # The errors are Gaussian, of any variance.
            return len(y) / 2 * (weights @ (outputs - y).square().sum(1) + 1e-12).log()
    else:
        targets = functional.one_hot(y).double()[:, -held_out.shape[1] :]

        def loss(outputs: Tensor) -> Tensor:
            labels = y[:, None].double() if outputs.shape[1] == 1 else y
            return weights @ _smoothed(len(y), outputs, labels).flatten()

    return blending.blended(
        members, held_out.double(), embedding, x, targets, weights, loss, recipe.bond_dim
    )


def distilled(model: nn.Module, x: Tensor, size: Mapping[str, Any]) -> nn.Module:
    """Return a pruned copy that has learnt the model's outputs, also for rows with missing values."""
    batch_size = _batch_size(len(x))
    epochs = math.ceil(_STEPS_PER_ROUND * batch_size / len(x))
    options: dict[str, Any] = {
        "epochs": epochs,
        "batch_size": batch_size,
        "augment": RandomMissing(_HIDDEN),
    }
    small = prune_and_retrain(copy.deepcopy(model).float(), x, **size, **options, progress=False)
    return small.model.double().eval()
