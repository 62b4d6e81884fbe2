"""Matrix product states."""

import copy
import statistics
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.graph import Node
from tnlib.graph.node import Device
from tnlib.linalg.chains import direct_sum
from tnlib.models.chain import Chain, closed, core_shapes, span
from tnlib.models.chain_init import initial_cores, uniform_cores
from tnlib.models.embedded import EmbeddingLike, embedding_dim
from tnlib.models.input_summary import InputSummary
from tnlib.models.input_weights import on_shared_inputs, weights_of
from tnlib.models.ladders import applied, marginal, ordered, product
from tnlib.models.state_queries import State, check_same_sites
from tnlib.sizes import MOST_SITES, Sizes, per_site, positive


class MPS(State):
    """A matrix product state, whose sites take inputs or stay open as outputs.

    Args:
        n_features: The number of sites.
        phys_dim: The size of each site's open axis.
        bond_dim: The size of the bond to the right of each site: ``n_features - 1`` of them for
            open boundaries, and ``n_features`` for periodic ones.
        boundary: ``"obc"`` (open) or ``"pbc"`` (periodic).
        tensors: Cores to copy, instead of the four arguments above. They are
            ``(left, phys, right)``. The outer bonds of an open chain are left out, or have size 1;
            with ``boundary="pbc"``, the second kind is a ring.
        in_features: The sites that take inputs, in the input's order. By default, all the others.
        out_features: The sites that stay open.
        n_batches: The number of batch axes of the input.
        init_method: See ``initialize``.
        device: Where to create the parameters.
        dtype: Their dtype.
        embedding: Maps raw input to vectors. Without it, the input must be embedded already.
        renormalize: The default of that option of ``contract``.
        packed: Whether the cores share a few flat parameters. Without it, each is a parameter
            that can be frozen or optimized alone, and steps are slower.
        input_weights: See ``EmbeddedNetwork``. By default, those that ``tensors`` carry, or that
            the start needs.
        options: Passed to ``initialize``.
    """

    _in_features: list[int]

    def __init__(
        self,
        n_features: int | None = None,
        phys_dim: Sizes | None = None,
        bond_dim: Sizes | None = None,
        boundary: str = "obc",
        tensors: Sequence[Tensor] | None = None,
        in_features: Sequence[int] | None = None,
        out_features: Sequence[int] | None = None,
        n_batches: int = 1,
        init_method: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        embedding: EmbeddingLike | None = None,
        renormalize: bool = False,
        packed: bool = True,
        input_weights: Tensor | None = None,
        **options: float,
    ) -> None:
        super().__init__("mps", n_batches, embedding)
        if tensors is not None:
            cores, boundary = closed(tensors, 3, boundary)
            input_weights = weights_of(tensors) if input_weights is None else input_weights
            cores = [core.detach().to(device=device, dtype=dtype) for core in cores]
            shapes = [tuple(core.shape) for core in cores]
            _check_unused(options)
        else:
            count = positive("n_features", n_features, MOST_SITES)
            phys_dim = embedding_dim(embedding) if phys_dim is None else phys_dim
            shapes = core_shapes(per_site("phys_dim", phys_dim, count), bond_dim, boundary)
        self._in_features = _input_sites(len(shapes), in_features, out_features)
        self._check_embedding([shapes[site][1] for site in self._in_features], input_weights)
        is_default = tensors is None and init_method in (None, "identity")
        inputs = self._summary() if is_default else InputSummary()
        inputs = inputs if input_weights is None else InputSummary(input_weights, divides=True)
        if tensors is None:
            cores = self._initial(shapes, boundary, init_method, inputs, options, device, dtype)
        self.renormalize = renormalize
        self._build(cores, boundary, packed)
        self._divide_inputs(inputs.input_weights)
        self._mark_start(is_default and input_weights is None and not options)

    def _label_site(self) -> int | None:
        """Return the site that a layer has for its output."""
        return None

    def _initial(
        self,
        shapes: Sequence[tuple[int, ...]],
        boundary: str,
        method: str | None,
        inputs: InputSummary,
        options: dict[str, float],
        device: Device,
        dtype: torch.dtype | None,
    ) -> list[Tensor]:
        outputs = set(range(len(shapes))) - set(self._in_features)
        if self._centers_start and method in (None, "identity") and not options:
            return uniform_cores(shapes, self._label_site(), inputs, device=device, dtype=dtype)
        if method == "unit" and self._label_site() is None:
            outputs = set()
        return initial_cores(
            shapes,
            method or "identity",
            outputs=outputs,
            sources=self._sources(len(shapes)),
            is_open=boundary == "obc",
            neutral=inputs.neutral,
            options=options,
            device=device,
            dtype=dtype,
        )

    def initialize(
        self,
        tensors: Sequence[Tensor] | None = None,
        init_method: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: float,
    ) -> None:
        """Set all cores, and ``input_weights``, again. This replaces the parameters.

        Args:
            tensors: Cores to copy, as the constructor takes them. Their bonds may have any size.
            init_method: The default, ``"identity"``, makes each site nearly the identity for
                every input, so outputs start near 1 at any length. It adapts to the model's
                embedding; without one it expects a first component of 1, and ``fit`` adapts it to
                the data; see also ``input_weights``. Uniform models without ``std`` also get
                directions that remember the last few sites.
                ``"randn_eye"`` always expects that first component. ``"unit"`` has a
                random orthogonal matrix for each component, and ``"canonical"`` random
                isometries. The fills of ``Node`` work too.
            device: Where to put the cores. By default they stay.
            dtype: Their dtype, likewise.
            options: ``std`` of the noise (1e-6) for the first two; the options of a fill.
        """
        like = self._like().new_empty(0, device=device, dtype=dtype)
        dims = [node.size(1) for node in self.in_env]
        is_default = tensors is None and init_method in (None, "identity")
        if tensors is None:
            self._check_embedding(dims)
            inputs = self._summary() if is_default else InputSummary()
            weights = inputs.input_weights
            self.replace_tensors(self._fresh(init_method, inputs, options, like))
        else:
            _check_unused(options)
            cores, weights = self._fitting(tensors), weights_of(tensors)
            self._check_embedding(dims, weights)
            self._replace_cores(self._by_node(cores), like)
        self._divide_inputs(weights)
        self._mark_start(is_default and not options)

    def _fitting(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return given cores closed and detached. Raises unless they fit this model's sites."""
        cores, boundary = closed(tensors, 3, self.boundary)
        if (boundary, [core.shape[1] for core in cores]) != (self.boundary, self.phys_dim):
            raise ShapeError(
                f"expected the cores of a {self.boundary} chain with phys_dim {self.phys_dim}"
            )
        for site, source in enumerate(self._sources(len(cores))):
            if source != site and not torch.equal(cores[source], cores[site]):
                raise ValueError(
                    f"sites {source} and {site} share a core, but their tensors differ"
                )
        return [core.detach() for core in cores]

    def _fresh(
        self, method: str | None, inputs: InputSummary, options: dict[str, float], like: Tensor
    ) -> dict[Node, Tensor]:
        shapes = [node.shape for node in self._mats_env]
        cores = self._initial(
            shapes, self.boundary, method, inputs, options, like.device, like.dtype
        )
        new = dict(zip(self._mats_env, cores, strict=True))
        ends = [node for node in (self.left_node, self.right_node) if node is not None]
        return new | {node: torch.eye(1, node.numel()).to(like)[0] for node in ends}

    def _default_cores(self, inputs: InputSummary, like: Tensor) -> dict[Node, Tensor]:
        return self._fresh(None, inputs, {}, like)

    @property
    def suggested_lr(self) -> float:
        """The peak rate for ``fit``. Changes to all cores add up, so it falls with their size."""
        width = min(max(statistics.mean(self.bond_dim or [10]), 3), 10) / 10
        height = max(statistics.median(self.phys_dim), 5) / 5
        return min(1e-2, 0.2 / (self.n_features * width * height))

    @property
    def n_inputs(self) -> int:
        return len(self._in_features)

    @property
    def in_features(self) -> list[int]:
        """The sites that take inputs. Assigning makes all others outputs."""
        return list(self._in_features)

    @in_features.setter
    def in_features(self, sites: Sequence[int]) -> None:
        self._in_features = _input_sites(self.n_features, sites, None)
        self.unset_data_nodes()

    @property
    def out_features(self) -> list[int]:
        """The sites that stay open. Assigning makes all others inputs."""
        return sorted(set(range(self.n_features)) - set(self._in_features))

    @out_features.setter
    def out_features(self, sites: Sequence[int]) -> None:
        self.in_features = _input_sites(self.n_features, None, sites)

    @property
    def in_regions(self) -> list[list[int]]:
        """The runs of neighbouring input sites, from left to right."""
        return _runs(sorted(self._in_features))

    @property
    def out_regions(self) -> list[list[int]]:
        """The runs of neighbouring output sites, from left to right."""
        return _runs(self.out_features)

    @property
    def in_env(self) -> list[Node]:
        return [self._mats_env[site] for site in self._in_features]

    @property
    def out_env(self) -> list[Node]:
        return [self._mats_env[site] for site in self.out_features]

    def set_data_nodes(self) -> None:  # type: ignore[override]
        if self._in_features:
            super().set_data_nodes([node["input"] for node in self.in_env], self.n_batches)

    def _blocks(self, renormalize: bool) -> list[Node]:
        """Return the chain as output cores, and the products of the inputs between them."""
        if self._in_features and not self.data_nodes:
            raise ValueError("the model has input sites, so it needs data")
        data = dict(zip(self.in_env, self.data_nodes.values(), strict=True))
        nodes = [node for node in (self.left_node, *self._mats_env, self.right_node) if node]
        outputs, blocks = set(self.out_env), []
        for is_output, group in groupby(nodes, outputs.__contains__):
            members = list(group)
            if is_output:
                blocks += members
                continue
            if members[-1] is self.right_node and members[0] is not self.left_node:
                members.reverse()
            block = members[0] @ data[members[0]] if members[0] in data else members[0]
            for node in members[1:]:
                block = block @ node @ data[node] if node in data else block @ node
            bonds = [axis for axis in block.axes if not axis.is_batch()]
            has_inputs = len(members) > 1 or members[0] in data
            blocks.append(block.renormalize(axis=bonds) if renormalize and has_inputs else block)
        return blocks

    def contract(
        self,
        inline_input: bool = False,
        inline_mats: bool = False,
        renormalize: bool | None = None,
        marginalize_output: bool = False,
        embedding_matrices: Tensor | Sequence[Tensor] | None = None,
        mpo: Chain | None = None,
    ) -> Node:
        """Return the output, with the axes ``(*batch, *output sites)``.

        Args:
            inline_input: Accepted and ignored; the planner chooses the order.
            inline_mats: Likewise.
            renormalize: Whether to scale each sample's product of consecutive input sites to
                length 1. That changes the outputs but not which is largest. It is never needed
                to avoid overflow along the way.
            marginalize_output: Whether to sum over the output sites against the conjugate. The
                result is then ``<ψ_a|ψ_b>`` for each pair of samples, ``(*batch, *batch)``, and
                its diagonal holds the marginals.
            embedding_matrices: For that sum, a matrix ``M`` for each output site, or one for all,
                to give ``<ψ_a|M|ψ_b>``.
            mpo: An ``MPO`` to apply to the output sites, or likewise to put between the two, with
                its inputs as rows.
        """
        renormalize = self.renormalize if renormalize is None else renormalize
        if renormalize and not self.out_features:
            raise ValueError("with no output site, renormalize=True would leave only a sign")
        blocks, edges = self._blocks(renormalize), [node["input"] for node in self.out_env]
        if marginalize_output:
            return marginal(blocks, edges, embedding_matrices, None if mpo is None else mpo.twins())
        if embedding_matrices is not None:
            raise ValueError("embedding_matrices needs marginalize_output=True")
        return (
            ordered(product(blocks), edges) if mpo is None else applied(mpo.twins(), blocks, edges)
        )

    def __add__(self, other: "MPS") -> "MPS":
        """Return the sum of two states as a new ``MPS``, with this one's inputs and embedding.

        If their ``input_weights`` differ, each input site of the sum has components for each term.
        """
        if not isinstance(other, State):
            raise TypeError(f"expected an MPS, got {type(other).__name__}")
        *terms, weights = on_shared_inputs(
            self.closed_cores(), other.closed_cores(), set(self._in_features)
        )
        check_same_sites(*[[core.shape[1] for core in cores] for cores in terms])
        return MPS(
            tensors=direct_sum(terms[0], terms[1], self.boundary == other.boundary == "obc"),
            in_features=self.in_features,
            n_batches=self.n_batches,
            embedding=copy.deepcopy(self.embedding),
            input_weights=weights,
        )

    def config(self) -> dict[str, Any]:
        """Return the constructor arguments of a model that this one's state dict loads into."""
        sizes = {
            "n_features": self.n_features,
            "phys_dim": self.phys_dim,
            "bond_dim": self.bond_dim,
        }
        return {
            **sizes,
            "boundary": self.boundary,
            "in_features": self.in_features,
            **self._options(),
        }

    def _options(self) -> dict[str, Any]:
        names = ("n_batches", "embedding", "renormalize", "packed")
        options = {"init_method": "zeros", **{name: getattr(self, name) for name in names}}
        if self.input_weights is not None and self.input_weights.ndim == 2:
            options["input_weights"] = self.input_weights  # They decide the sizes of the sites.
        return options

    def extra_repr(self) -> str:
        dims = self.phys_dim
        return (
            f"inputs={self.n_inputs}x{span([dims[site] for site in self._in_features])}, "
            f"outputs={[dims[site] for site in self.out_features][:8]}, "
            f"bond_dim={span(self.bond_dim)}, "
            f"boundary={self.boundary!r}, parameters={self.n_parameters():,}{self._weights_repr()}"
        )


def _runs(sites: Sequence[int]) -> list[list[int]]:
    groups = groupby(enumerate(sites), lambda pair: pair[1] - pair[0])
    return [[site for _, site in run] for _, run in groups]


def _check_unused(options: dict[str, float]) -> None:
    if options:
        raise TypeError(f"unexpected keywords {sorted(options)}: given tensors are not initialized")


def _input_sites(
    count: int, inputs: Sequence[int] | None, outputs: Sequence[int] | None
) -> list[int]:
    for sites in (inputs or (), outputs or ()):
        if not set(sites) <= set(range(count)):
            raise ValueError(f"expected sites from 0 to {count - 1}, got {list(sites)}")
    others = sorted(set(range(count)) - set(outputs or ()))
    if inputs is not None and outputs is not None and sorted(set(inputs)) != others:
        raise ValueError("in_features and out_features must together name each site once")
    return others if inputs is None else list(dict.fromkeys(map(int, inputs)))
