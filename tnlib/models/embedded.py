"""Models that can embed their own input, and fit their default start to it."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from tnlib.arguments import arguments_of
from tnlib.embeddings import Basis, FittedEmbedding
from tnlib.embeddings.combined import fit_new, n_samples_to_fit, unfitted
from tnlib.errors import ShapeError
from tnlib.graph import Edge, Node, TensorNetwork
from tnlib.graph.inputs import Data
from tnlib.models.input_weights import divided
from tnlib.models.raw_inputs import (
    EmbeddingLike,
    as_embedding,
    embedding_dim,
    flattened,
    summary_of,
)
from tnlib.models.starts import InputSummary, summarize
from tnlib.modules import n_parameters


def as_whole(model: nn.Module, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Mark a dict as ``state_dict()`` marks its own, so that a lack of ``input_weights`` counts."""
    names = [name for name, it in model.named_modules() if isinstance(it, EmbeddedNetwork)]
    whole = OrderedDict(state)
    vars(whole)["_metadata"] = getattr(state, "_metadata", {name: {"version": 1} for name in names})
    return whole


class EmbeddedNetwork(TensorNetwork):
    """A network whose input is ``(*batch, n_inputs, dim)``, or raw values if it has an embedding.

    Raw input is ``(*batch, n_inputs)``. Images need not be flattened. With ``Channels``, it is
    ``(*batch, channels, n_inputs)``.

    Attributes:
        n_inputs: How many values, or vectors, one sample has.
        input_weights: Usually None. For an embedding such as ``Unit(2)``, no cores give every input
            an output near 1. The default initialization then sets these weights ``w``, and each
            embedded vector ``v`` is divided by ``w · v``, which scales a sample's outputs alike.
            They go wherever the cores go: into state dicts, sums, and ``.tensors``.
    """

    n_inputs: int
    input_weights: Tensor | None
    _is_uniform = False  # Whether the sites share one core.
    _own_site: int | None = None  # The output of a layer, which never shares its core.
    _centers_start = False  # Whether the default start depends on the mean of the input.
    _start: Tensor | None = None  # A copy of that start, for as long as data may replace it.
    config = arguments_of

    def __init__(self, name: str, n_batches: int, embedding: EmbeddingLike | None) -> None:
        super().__init__(name)
        if not isinstance(n_batches, int) or not 0 <= n_batches <= 8:
            raise ValueError(f"n_batches must be an integer from 0 to 8, got {n_batches!r}")
        self.n_batches, self.embedding = n_batches, as_embedding(embedding)
        self.register_buffer("input_weights", None)

    def n_parameters(self) -> int:
        """Return the number of weights, with those of the embedding."""
        return n_parameters(self)

    def _input_edges(self) -> list[Edge]:
        """Return the edges at which the cores take the input, in its order."""
        raise NotImplementedError

    def _data_edges(self) -> list[Edge]:
        """Return the edges that the data nodes join."""
        return self._input_edges()

    def set_data_nodes(self) -> None:  # type: ignore[override]
        """Connect a data node ``(*batch, feature)`` to each input. The first call does that."""
        if edges := self._data_edges():
            super().set_data_nodes(edges, self.n_batches)

    def _inputs(self) -> list[Node]:
        """Return the data nodes, for ``contract``."""
        if self.n_inputs and not self.data_nodes:
            raise ValueError(f"the {type(self).__name__} has inputs, so it needs data")
        return list(self.data_nodes.values())

    def _check_embedding(self, dims: Sequence[int], weights: Tensor | None = None) -> None:
        """Raise unless sites of these sizes take what the embedding and ``weights`` give."""
        dim, sizes = embedding_dim(self.embedding), sorted(set(dims))
        if not isinstance(weights, Tensor | None):
            raise TypeError(f"input_weights must be a tensor, got {type(weights).__name__}")
        if isinstance(dim, list):
            if self._is_uniform:
                raise ValueError(
                    "a uniform model has one core, so it takes one embedding, not a list"
                )
            if dim != list(dims):
                raise ShapeError(
                    f"the embeddings have {dim} components, but inputs have {list(dims)}"
                )
            if weights is not None and weights.shape != (len(dim), 1, max(dim)):
                raise ShapeError(f"input_weights {tuple(weights.shape)} do not fit inputs {dim}")
            return
        if weights is not None:
            if weights.ndim not in (1, 2) or set(sizes) - {weights.numel()}:
                raise ShapeError(f"input_weights {tuple(weights.shape)} do not fit inputs {sizes}")
            sizes = [weights.shape[-1]]
        if dim is not None and set(sizes) - {dim}:
            raise ShapeError(f"the embedding has {dim} components, but inputs have {sizes}")

    def _shared_sites(self) -> list[int]:
        """Return the places, among the leaf nodes, of those that have one core."""
        sites = range(len(self.leaf_nodes) if self._is_uniform else 0)
        return [site for site in sites if site != self._own_site]

    def _init_cores(self, cores: Mapping[Node, Tensor], packed: bool) -> None:
        """Store the first tensors. Shared sites need one only for the first of them."""
        nodes, shared = list(self.nodes.values()), self._shared_sites()
        self.init_tensors({**cores, **{nodes[it]: nodes[shared[0]] for it in shared[1:]}}, packed)

    def _summary(self) -> InputSummary:
        """Describe the embedding's vectors, if there is one."""
        return summary_of(self.embedding)

    def _default_cores(self, inputs: InputSummary, like: Tensor) -> dict[Node, Tensor]:
        """Return the default start, with the dtype and device of ``like``."""
        raise NotImplementedError

    def _init_default(self, like: Tensor, packed: bool) -> None:
        inputs = self._summary()
        self._init_cores(self._default_cores(inputs, like), packed)
        self._started(inputs.input_weights, is_default=True)

    def _started(self, weights: Tensor | None, is_default: bool) -> None:
        """Take the ``input_weights`` of new cores, and note whether ``adapt_to`` may replace both."""
        like = self._like()
        if isinstance(self.embedding, nn.Module) and not like.is_meta:
            for it in (it for it in self.embedding.modules() if isinstance(it, FittedEmbedding)):
                it.to(like.device, like.dtype.to_real())
        if weights is not None:
            dtype = like.dtype if weights.is_complex() else like.dtype.to_real()
            weights = weights.detach().to(dtype, copy=True).to(like.device)
        self.input_weights = weights
        can_adapt = is_default and (self.embedding is None or self._centers_start)
        self._start = self._own_values() if can_adapt and not like.is_meta else None

    def _own_values(self) -> Tensor:
        tensors = [*self.parameters(recurse=False), *self.buffers(recurse=False)]
        return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu()

    def _is_new(self) -> bool:
        """Return whether the model is still its default start, and free to leave it."""
        # Torch reports no write through .data or NumPy, so only the values can tell.
        if self._start is None or not torch.equal(self._start, self._own_values()):
            vars(self)["_start"] = None
            return False
        wholes = (node.parameter_slice()[0] for node in self.leaf_nodes.values())
        return all(isinstance(it, nn.Parameter) and it.requires_grad for it in wholes)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        super()._apply(fn, recurse)
        if self._start is not None:  # It is rounded as the weights are.
            like = self._like()
            vars(self)["_start"] = None if like.is_meta else self._start.to(like.dtype)
        return self

    @property
    def n_samples_to_adapt(self) -> int:
        """How many samples ``fit`` gives to ``adapt_to``."""
        return n_samples_to_fit(self.n_inputs) if unfitted(self.embedding) else 256

    def adapt_to(self, x: object) -> None:
        """Fit any new embeddings to a batch of input, and the default start if the model is new.

        ``fit`` calls this. A model that was trained, loaded, given tensors, pruned or edited keeps
        its cores. The parameters stay the same objects.
        """
        if unfitted(self.embedding):
            fit_new(self.embedding, self._values(x))
        if not self._is_new() or (inputs := self._measured(x)) is None:
            return
        if inputs.neutral is None and not self._centers_start:
            vars(self)["_start"] = None  # The start suits this input as it is.
            return
        seed = hash(self._own_values().abs().double().sum().item())  # So copies adapt alike.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            cores = self._default_cores(inputs, self._like().new_empty(0, device="cpu"))
            for node, core in cores.items():
                node.require_tensor().copy_(core)
        self._started(inputs.input_weights, is_default=False)

    def _values(self, x: Any) -> Tensor:
        """Return raw input with one batch axis. Inputs that share a core count as samples of one."""
        values = self._flattened(x)[None].flatten(0, self.n_batches)
        return values.flatten(0, 1)[:, None] if self._is_uniform else values

    def _measured(self, x: object) -> InputSummary | None:
        """Describe a batch, or return None unless it fits and its vectors are of one kind."""
        if self.embedding is not None and self.n_inputs:
            vectors = self.embedding(self._values(x)[: 256 * self.n_inputs**self._is_uniform])
            is_usable = isinstance(vectors, Tensor) and vectors.numel() and vectors.isfinite().all()
            return self._summary().measured_on(vectors) if is_usable else None
        if isinstance(x, list | tuple) and len({part.shape for part in x}) == 1:
            x = torch.stack(list(x), -2)
        if not isinstance(x, Tensor) or not self.n_inputs:
            return None
        self.ensure_data_nodes()
        shapes = {(self.n_inputs, node.size(-1)) for node in self.data_nodes.values()}
        fits = {x.shape[self.n_batches :]} == shapes and x.numel() and x.isfinite().all()
        return summarize(x.flatten(0, -2)) if fits else None

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> Any:
        """As in torch. The state's bonds may have any size, and bring or remove ``input_weights``."""
        state = as_whole(self, state_dict) if strict else state_dict
        return super().load_state_dict(state, strict, assign)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        metadata, *_, errors = rest
        before, n_errors = (self.input_weights, self._start), len(errors)
        weights = state.get(prefix + "input_weights")
        if weights is not None or self._has_all_tensors(state, prefix):
            # Parameters alone say nothing of buffers. Unless packed, only metadata tells them apart.
            is_whole = "version" in metadata or prefix + "weight_shapes" in state
            self._started(before[0] if weights is None and not is_whole else weights, False)
        super()._load_from_state_dict(state, prefix, *rest)
        if len(errors) > n_errors:
            self.input_weights, self._start = before

    def embed(self, data: Any) -> Any:
        """Return input as the data nodes take it: ``(*batch, n_inputs, dim)``, or a list."""
        data, weights = self._embedded(data), self.input_weights
        if weights is not None and weights.ndim == 3:
            weights = self._of_read_inputs(weights)
        return data if weights is None else divided(data, weights)

    def _of_read_inputs(self, rows: Tensor) -> Tensor:
        return rows

    def _embedded(self, data: Any) -> Any:
        is_raw = self.embedding is not None and data is not None
        return self.through_embedding(self._flattened(data)) if is_raw else data

    def through_embedding(self, values: Tensor) -> Tensor:
        """Return the vectors of raw values that are laid out as the embedding takes them."""
        if values.dtype == torch.uint8 and not isinstance(self.embedding, Basis):
            raise TypeError("expected floating-point input, got uint8; divide pixels by 255")
        return cast(Callable, self.embedding)(values)

    def _flattened(self, data: Tensor) -> Tensor:
        return flattened(data, self.embedding, self.n_batches, self.n_inputs)

    def forward(self, data: Data | None = None, *args: object, **options: object) -> Tensor:
        """Contract the network with ``data``. Other arguments go to ``contract``."""
        return self._replay("contract", self.embed(data), *args, **options)

    def extra_repr(self) -> str:
        text, weights = f"parameters={self.n_parameters():,}", self.input_weights
        values = [] if weights is None or weights.is_meta else weights.flatten().tolist()
        shown = ", ".join(f"{value:.4g}" for value in values[:16]) + ", ..." * (len(values) > 16)
        return f"{text}, input_weights=[{shown}]" if shown else text
