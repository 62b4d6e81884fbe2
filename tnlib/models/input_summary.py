"""What a default start needs to know about the vectors that a model takes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tnlib.linalg.chains import exact
from tnlib.models.input_weights import divided


@dataclass(frozen=True)
class InputSummary:
    """The defaults stand for vectors of which only the first component is known, to be 1.

    Attributes:
        neutral: The weights ``w`` that bring ``w · v`` closest to 1, or None for the first component.
        divides: Whether the model has to divide each vector by that product.
        mean: The mean of the vectors, after any division.
        spread: Their root-mean-square distance from it.
    """

    neutral: Tensor | None = None
    divides: bool = False
    mean: Tensor | None = None
    spread: float = 1.0

    @property
    def input_weights(self) -> Tensor | None:
        return self.neutral if self.divides else None

    def neutral_of(self, dim: int) -> Tensor:
        """Return the neutral weights, also where they only pick the first component."""
        return torch.eye(1, dim, device="cpu")[0] if self.neutral is None else self.neutral

    def measured_on(self, vectors: Tensor) -> "InputSummary":
        """Return a copy with the mean and spread of ``(sample, dim)``, before any division."""
        vectors = exact(vectors)
        if self.input_weights is not None:
            vectors = divided(vectors, exact(self.input_weights))
        spread = vectors.std(0, correction=0).norm().item()
        return replace(self, mean=vectors.mean(0), spread=spread if spread > 1e-6 else 1.0)


def summarize(vectors: Tensor) -> InputSummary:
    """Describe vectors ``(sample, dim)``.

    Dividing is needed if the products are not exactly 1, and possible if they stay clear of 0.
    """
    vectors = exact(vectors)
    if (vectors[:, 0] == 1).all():
        return InputSummary().measured_on(vectors)
    weights = torch.linalg.pinv(vectors, rtol=1e-6).sum(1)
    products = vectors @ weights
    divides = bool((products - 1).abs().max() > 1e-5 and products.abs().min() > 0.1)
    return InputSummary(weights, divides).measured_on(vectors)
