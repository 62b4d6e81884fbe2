"""Models that can embed their own input."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.embeddings import Basis
from tnlib.errors import ShapeError
from tnlib.graph import Node, TensorNetwork
from tnlib.linalg.scales import Cores, with_scale
from tnlib.models.input_summary import InputSummary, summarize
from tnlib.models.input_weights import divided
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


def narrowed(cores: Sequence[Tensor], like: Tensor) -> list[Tensor]:
    """Return cores with the dtype and device of ``like``. Raises if they leave its range."""
    new = [core.to(like.dtype) for core in cores]
    for before, after in zip(cores, new, strict=True):
        peak = before.detach().abs().max().item()
        if not after.isfinite().all() or (
            0 < peak < torch.finfo(like.dtype).tiny and before.dtype != like.dtype
        ):
            raise OverflowError(f"the new cores do not fit {like.dtype}; use a wider dtype")
    return [core.to(like.device) for core in new]


class EmbeddedNetwork(TensorNetwork):
    """A network whose input is ``(*batch, n_inputs, dim)``, or raw values if it has an embedding.

    Raw input is ``(*batch, n_inputs)``. Images need not be flattened.

    Attributes:
        input_weights: Usually None. For an embedding such as ``Unit(2)``, no cores give every input
            an output near 1. The default initialization then sets these weights ``w``, and each
            embedded vector ``v`` is divided by ``w · v``, which scales a sample's outputs alike.
            They go wherever the cores go: into state dicts, sums, and ``.tensors``.
    """

    embedding: EmbeddingLike | None
    n_batches: int
    input_weights: Tensor | None
    _fingerprint: float | None = None  # Of a default start that data may still change.
    _centers_start = False  # Whether that start depends on the mean of the input.

    def __init__(self, name: str, n_batches: int, embedding: EmbeddingLike | None) -> None:
        super().__init__(name)
        if not isinstance(n_batches, int) or not 0 <= n_batches <= 8:
            raise ValueError(f"n_batches must be an integer from 0 to 8, got {n_batches!r}")
        self.n_batches, self.embedding = n_batches, embedding
        self.register_buffer("input_weights", None)

    def n_parameters(self) -> int:
        return n_parameters(self)

    def _check_embedding(self, dims: Sequence[int], weights: Tensor | None = None) -> None:
        """Raise unless sites of these sizes take what the embedding and ``weights`` give."""
        dim = embedding_dim(self.embedding)
        if weights is not None:
            if not isinstance(weights, Tensor):
                raise TypeError(f"input_weights must be a tensor, got {type(weights).__name__}")
            if weights.ndim not in (1, 2) or set(dims) - {weights.numel()}:
                raise ShapeError(
                    f"input_weights of shape {tuple(weights.shape)} do not fit inputs of sizes "
                    f"{sorted(set(dims))}"
                )
            dims = weights.shape[-1:]
        if dim is not None and set(dims) - {dim}:
            raise ShapeError(
                f"the embedding has {dim} components, but inputs have {sorted(set(dims))}"
            )

    def _summary(self) -> InputSummary:
        """Describe the embedding's vectors, if there is one."""
        vectors = None if self.embedding is None else probe(self.embedding)
        return InputSummary() if vectors is None or vectors.is_meta else summarize(vectors)

    def _default_cores(self, inputs: InputSummary, like: Tensor) -> dict[Node, Tensor]:
        """Return the default start, with the dtype and device of ``like``."""
        raise NotImplementedError

    def _start(self, like: Tensor, packed: bool) -> None:
        """Store the default cores. Nodes that get none share the first."""
        inputs = self._summary()
        cores = self._default_cores(inputs, like)
        first = next(iter(cores))
        self.init_tensors({node: cores.get(node, first) for node in self.nodes.values()}, packed)
        self._divide_inputs(inputs.input_weights)
        self._mark_start()

    def _mark_start(self, is_default: bool = True) -> None:
        """Remember the weights, if they are a start that ``adapt_to`` can improve."""
        can_adapt = is_default and (self.embedding is None or self._centers_start)
        self._fingerprint = self._checksum() if can_adapt else None

    def _checksum(self) -> float | None:
        weights = [p.detach().cpu() for p in self.parameters() if not p.is_meta]
        return (
            sum(w.abs().float().numpy().sum(dtype="float64") for w in weights) if weights else None
        )

    def _is_untouched(self) -> bool:
        is_free = all(parameter.requires_grad for parameter in self.parameters(recurse=False))
        return is_free and self._fingerprint is not None and self._fingerprint == self._checksum()

    def adapt_to(self, x: Any) -> None:
        """Fit the default start to a batch of input, if the weights are still that start.

        ``fit`` calls this. The parameters stay the same objects.
        """
        vectors = self._vectors(x) if self._is_untouched() else None
        if vectors is None or ((vectors[:, 0] == 1).all() and not self._centers_start):
            return
        inputs = (
            summarize(vectors) if self.embedding is None else self._summary().measured_on(vectors)
        )
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash(self._fingerprint))  # Copies adapt alike.
            cores = self._default_cores(inputs, self._like().new_empty(0, device="cpu"))
            for node, core in cores.items():
                node.require_tensor().copy_(core)
        self._divide_inputs(inputs.input_weights)
        self._fingerprint = None

    def _vectors(self, x: Any) -> Tensor | None:
        """Return a batch as ``(vector, dim)``, or None unless it fits and has one kind of those."""
        if isinstance(x, list | tuple) and len({part.shape for part in x}) == 1:
            x = torch.stack(list(x), -2)
        if not isinstance(x, Tensor) or not self.n_inputs:
            return None
        x = x if self.embedding is None else self.embedding(self._flattened(x))
        self.ensure_data_nodes()
        shapes = {(self.n_inputs, node.size(-1)) for node in self.data_nodes.values()}
        fits = {x.shape[self.n_batches :]} == shapes and x.numel() and x.isfinite().all()
        return x.flatten(0, -2) if fits else None

    def _check_factorizable(self, cores: Sequence[Node]) -> None:
        if any(node.shares_tensor() for node in cores):
            raise ValueError(
                "a uniform model has one shared core, so its bonds cannot change apart"
            )
        self._check_finite()

    def _check_finite(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise ValueError("the model has weights that are NaN or infinite")

    def _with_scale(self, cores: Cores, log_scale: float, site: int | None) -> Cores:
        """Multiply a scale into one core, or spread it if that is None or should not hold it."""
        fits = abs(log_scale) < math.log(torch.finfo(self._like().dtype).max) / 2
        return with_scale(cores, log_scale, site if fits else None)

    def _replace_cores(self, cores: Mapping[Node, Tensor], like: Tensor | None = None) -> None:
        """Convert cores to the dtype and device of ``like`` or the model, and take all or none."""
        new = narrowed(list(cores.values()), self._like() if like is None else like)
        self.replace_tensors(dict(zip(cores, new, strict=True)))

    def _divide_inputs(self, weights: Tensor | None) -> None:
        if weights is not None:
            like = self._like()
            dtype = like.dtype if weights.is_complex() else like.dtype.to_real()
            weights = weights.detach().to(dtype, copy=True).to(like.device)
        self.input_weights = weights

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        before, n_errors = self.input_weights, len(rest[-1])
        weights = state_dict.get(prefix + "input_weights")
        if weights is not None or self._has_all_tensors(state_dict, prefix):
            self._divide_inputs(weights)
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
        return data if self.input_weights is None else divided(data, self.input_weights)

    def _weights_repr(self) -> str:
        weights = self.input_weights
        if weights is None or weights.is_meta:
            return ""
        return f", input_weights=[{', '.join(f'{w:.4g}' for w in weights.flatten().tolist())}]"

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
