"""What is to be explained, and how its data and results are spelled: a model, or an estimator."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from tnlib.devices import as_tensor
from tnlib.embeddings import Categories, FittedEmbedding, PerInput
from tnlib.embeddings.combined import leaves
from tnlib.interpret.multilinear import terms_of
from tnlib.interpret.results import Dependence, ShapleyValues
from tnlib.provenance import provenance_of
from tnlib.training.batches import Inputs
from tnlib.training.data import Source, inputs_of

MOST_ELEMENTS = 2**21  # Of the vectors in one call.


class Subject:
    """A model. Inputs are known by position, and results are tensors."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.terms = model, terms_of(model)
        self.n_inputs = self.terms[0].network.n_inputs
        self.width = max(len(term.owners) for term in self.terms)
        self.classifies = provenance_of(model).task == "classification"

    def source(self, x: object) -> Source:
        return inputs_of(x, self.model)

    def batches(self, source: Source, n_copies: int = 1) -> Iterator[Inputs]:
        """Yield batches that are small enough to be run so many times at once."""
        return (x for x, _ in source.batches(max(1, MOST_ELEMENTS // (self.width * n_copies))))

    def means(self, background: object) -> list[Tensor]:
        """Return each term's mean vectors: over a background, or else those of its fitted embeddings."""
        if background is None:
            return [term.embed(self._all_missing(term.network))[0] for term in self.terms]
        source = self.source(background)
        return [
            torch.stack([term.embed(x).sum(0) for x in self.batches(source)]).sum(0)
            / source.n_samples
            for term in self.terms
        ]

    def _all_missing(self, network: Any) -> Tensor:
        count = self.n_inputs * getattr(network.embedding, "channels", 1)
        x = torch.full((1, count), torch.nan, dtype=network.dtype, device=network.device)
        if not all(
            isinstance(it, FittedEmbedding) for it, _ in leaves(network.embedding, x.nan_to_num())
        ):
            raise ValueError(
                "give a background: some samples, such as the training data, to average over"
            )
        return x

    def position(self, name: Hashable) -> int:
        if not isinstance(name, int | np.integer) or not 0 <= name < self.n_inputs:
            raise ValueError(
                f"expected the position of one of {self.n_inputs} inputs, got {name!r}"
            )
        return int(name)

    def holds_categories(self, position: int) -> bool:
        embedding = self.terms[0].network.embedding
        return isinstance(
            list(embedding)[position] if isinstance(embedding, PerInput) else embedding, Categories
        )

    def grid(self, position: int, values: Any) -> Tensor:
        """Return the values that a user gives for an input, as the model takes them."""
        return as_tensor(values)

    def scaled(self, changes: Tensor, outputs: Sequence[int]) -> Tensor:
        """Return changes of the model's outputs, along the last axis, in the user's units."""
        return changes.cpu()

    def of_outputs(self, outputs: Tensor) -> Any:
        return outputs.cpu()

    def of_samples(self, values: Tensor) -> Any:
        return values

    def of_inputs(self, values: Tensor) -> Any:
        return values

    def of_grid(self, position: int, grid: Tensor, outputs: Tensor) -> Any:
        return Dependence(grid.cpu(), outputs.cpu())


class EstimatorSubject(Subject):
    """A fitted estimator. Inputs are also known by name, and results are tables."""

    def __init__(self, estimator: Any) -> None:
        estimator.n_parameters()  # Raises unless it is fitted.
        super().__init__(estimator.model_)
        self.estimator = estimator
        self.names = list(getattr(estimator, "feature_names_in_", range(self.n_inputs)))

    def source(self, x: object) -> Source:
        return super().source(self.estimator.encode(x))

    def position(self, name: Hashable) -> int:
        if isinstance(name, str) and name not in self.names:
            raise ValueError(f"there is no column {name!r}; there are {self.names!s:.400}")
        return self.names.index(name) if name in self.names else super().position(name)

    def grid(self, position: int, values: Any) -> Tensor:
        column = self.estimator.columns_[position]
        inputs = column.encode(given := pd.Series(values, name=self.names[position]))
        if np.isnan(inputs).any():
            raise ValueError(
                f"the model knows no {given[np.isnan(inputs)].iloc[0]!r} in column {given.name!r}"
            )
        return torch.tensor(inputs, device="cpu")

    def scaled(self, changes: Tensor, outputs: Sequence[int]) -> Tensor:
        return changes.cpu() * as_tensor(self.estimator.output_scale_[list(outputs)])

    def of_outputs(self, outputs: Tensor) -> Any:
        return outputs.cpu().numpy() * self.estimator.output_scale_ + self.estimator.output_shift_

    def of_samples(self, values: Tensor) -> Any:
        result = values.numpy().view(ShapleyValues)
        result.names = self.names
        return result

    def of_inputs(self, values: Tensor) -> Any:
        if values.ndim == 1:
            return pd.Series(values.numpy(), self.names)
        return pd.DataFrame(values.numpy(), self.names, self.names)

    def of_grid(self, position: int, grid: Tensor, outputs: Tensor) -> Any:
        index = self.estimator.columns_[position].decode(grid.cpu().numpy())
        count = outputs.shape[1]
        names = self.estimator.classes_[-count:] if self.classifies else range(count)
        return pd.DataFrame(self.of_outputs(outputs), index.rename(self.names[position]), names)


def subject_of(model: object) -> Subject:
    if isinstance(model, nn.Module):
        return Subject(model)
    from tnlib.estimators import TableEstimator  # It imports scikit-learn, which takes a second.

    if not isinstance(model, TableEstimator):
        raise TypeError(
            f"expected a module, an MPSClassifier or an MPSRegressor, got {type(model).__name__}"
        )
    return EstimatorSubject(model)
