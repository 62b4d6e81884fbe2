"""Models that can embed their own input."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.embeddings import Basis
from tnlib.errors import ShapeError
from tnlib.graph import Node, TensorNetwork
from tnlib.modules import n_parameters

EmbeddingLike = Callable[[Tensor], Tensor]


def probe(embedding: EmbeddingLike) -> Tensor:
    """Return an embedding's vectors for a grid of values in [0, 1], as ``(value, dim)``."""
    tensors = [*embedding.parameters()] if isinstance(embedding, nn.Module) else []
    like = tensors[0] if tensors else torch.empty(0, device="cpu")
    with torch.no_grad():
        vectors = embedding(torch.linspace(0, 1, 1025, device=like.device, dtype=like.dtype)[None])
    if vectors.shape[:-1] != (1, 1025):
        raise ShapeError(
            f"an embedding must map (batch, n) to (batch, n, dim), got {vectors.shape}"
        )
    return vectors[0]


def embedding_dim(embedding: EmbeddingLike | None) -> int | None:
    return None if embedding is None else probe(embedding).shape[-1]


def neutral_weights(vectors: Tensor) -> tuple[Tensor, bool]:
    """Return ``w`` with ``vectors @ w`` closest to 1, and whether to divide inputs by that.

    Dividing is needed if the products are not exactly 1, and possible if they stay clear of 0.
    """
    vectors = vectors.detach().cpu()
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float64))
    if (vectors[:, 0] == 1).all():
        return torch.eye(vectors.shape[1], dtype=vectors.dtype, device="cpu")[0], False
    weights = torch.linalg.pinv(vectors, rtol=1e-6).sum(1)
    products = vectors @ weights
    return weights, bool((products - 1).abs().max() > 1e-5 and products.abs().min() > 0.1)


class EmbeddedNetwork(TensorNetwork):
    """A network whose input is ``(*batch, n_inputs, dim)``, or raw values if it has an embedding.

    Raw input is ``(*batch, n_inputs)``. Images need not be flattened.

    Attributes:
        input_weights: Usually None. For an embedding such as ``Unit(2)``, no cores give every input
            an output near 1. The default initialization then sets these weights ``w``, and each
            embedded vector ``v`` is divided by ``w · v``, which scales a sample's outputs alike.
    """

    embedding: EmbeddingLike | None
    n_batches: int
    input_weights: Tensor | None

    def __init__(self, name: str, n_batches: int, embedding: EmbeddingLike | None) -> None:
        super().__init__(name)
        if not isinstance(n_batches, int) or not 0 <= n_batches <= 8:
            raise ValueError(f"n_batches must be an integer from 0 to 8, got {n_batches!r}")
        self.n_batches, self.embedding = n_batches, embedding
        self.register_buffer("input_weights", None)

    def n_parameters(self) -> int:
        return n_parameters(self)

    def _check_embedding(self, dims: Sequence[int]) -> None:
        dim = embedding_dim(self.embedding)
        if dim is not None and set(dims) - {dim}:
            raise ShapeError(
                f"the embedding has {dim} components, but inputs have {sorted(set(dims))}"
            )

    def _neutral(self) -> tuple[Tensor | None, bool]:
        """Return ``neutral_weights`` for the embedding, or None to mean the first component."""
        vectors = None if self.embedding is None else probe(self.embedding)
        return (None, False) if vectors is None or vectors.is_meta else neutral_weights(vectors)

    def _check_factorizable(self, cores: Sequence[Node]) -> None:
        if len({node._storage for node in cores}) < len(cores):
            raise ValueError(
                "a uniform model has one shared core, so its bonds cannot change apart"
            )
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise ValueError("the model has weights that are NaN or infinite")

    def _like(self) -> Tensor:
        """Return a tensor with the dtype and device of the cores."""
        return next(node for node in self._nodes.values() if node.is_leaf())._like()

    def _most_log_scale(self) -> float:
        """Return the logarithm of the largest scale that one core should hold."""
        return math.log(torch.finfo(self._like().dtype).max) / 2

    def _replace_cores(self, cores: Mapping[Node, Tensor]) -> None:
        """Convert cores to the model's dtype and device, and take all of them or none."""
        like = self._like()
        new = {node: core.to(like.dtype) for node, core in cores.items()}
        if not torch.cat([core.flatten() for core in new.values()]).isfinite().all():
            raise OverflowError(f"the new cores do not fit {like.dtype}; use a wider dtype")
        self.replace_tensors({node: core.to(like.device) for node, core in new.items()})

    def _divide_inputs(self, weights: Tensor | None) -> None:
        like = self._like()
        dtype = like.dtype if weights is None or weights.is_complex() else like.dtype.to_real()
        self.input_weights = None if weights is None else weights.to(dtype).to(like.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        before, n_errors = self.input_weights, len(rest[-1])
        weights = state_dict.get(prefix + "input_weights")
        if weights is not None and before is None:
            self._divide_inputs(weights.clone())
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if len(rest[-1]) > n_errors:
            self.input_weights = before

    @property
    def n_inputs(self) -> int:
        """How many values, or vectors, one sample has."""
        raise NotImplementedError

    def embed(self, data: Any) -> Any:
        """Return input as the data nodes take it."""
        if self.embedding is not None and data is not None:
            data = self._flattened(data)
            if data.dtype == torch.uint8 and not isinstance(self.embedding, Basis):
                raise TypeError(
                    "expected floating-point input, got torch.uint8; divide pixels by 255"
                )
            data = self.embedding(data)
        if self.input_weights is None or not isinstance(data, Tensor):
            return data
        if data.shape[-1:] != self.input_weights.shape:  # The data nodes will say so.
            return data
        parts = data.unbind(-1)  # Broadcasting along so short an axis takes three times as long.
        total = reduce(torch.add, map(torch.mul, parts, self.input_weights.unbind()))
        return torch.stack([part / total for part in parts], -1)

    def _flattened(self, data: Any) -> Tensor:
        if not isinstance(data, Tensor):
            raise TypeError(f"expected a torch.Tensor, got {type(data).__name__}")
        batch, sample = data.shape[: self.n_batches], data.shape[self.n_batches :]
        if not sample or math.prod(sample) != self.n_inputs:
            wanted = ", ".join(["batch"] * self.n_batches + [str(self.n_inputs)])
            raise ShapeError(
                f"expected input of shape ({wanted}), which the model embeds itself, "
                f"got {tuple(data.shape)}"
            )
        return data if len(sample) == 1 else data.reshape(*batch, self.n_inputs)

    def forward(self, data: Any = None, *args: Any, **options: Any) -> Tensor:
        """Contract the network with ``data``. Other arguments go to ``contract``."""
        return self._replay("contract", self.embed(data), *args, **options)
