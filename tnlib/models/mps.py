"""Matrix product states."""

import copy
import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from tnlib.arguments import saved
from tnlib.errors import ShapeError
from tnlib.graph import Axis, Edge, Node
from tnlib.graph.node import Device
from tnlib.linalg import chains
from tnlib.linalg.scales import Cores
from tnlib.models.canonical import replace_cores
from tnlib.models.chain import Boundary, Chain, closed, core_shapes, repeated, saved_once
from tnlib.models.contractions import Form, applied, blocks_of, marginal, transfer
from tnlib.models.input_weights import on_shared_inputs, weights_of
from tnlib.models.pruned_inputs import PrunableInputs
from tnlib.models.raw_inputs import EmbeddingLike, embedding_dim
from tnlib.models.sequences import outputs_for, sequences_in
from tnlib.models.starts import ChainStart, InputSummary
from tnlib.modules import check_finite
from tnlib.sizes import MOST_SITES, Sizes, per_site, positive, single, span

_MOST_OPEN_ON_APPLE = 6  # Two axes each, and four for a ring's bonds. That device allows 16.


class MPS(Chain, PrunableInputs):
    """A matrix product state, whose sites take inputs or stay open as outputs.

    ``norm``, ``inner``, ``entropy`` and ``reduced_density`` treat every site as open.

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
        embedding: Maps raw input to vectors; or a list with an embedding for each input. Without
            it, the input must be embedded already.
        renormalize: The default of that option of ``contract``.
        packed: Whether the cores share a few flat parameters. Without it, each is a parameter
            that can be frozen or optimized alone, and steps are slower.
        input_weights: See ``EmbeddedNetwork``. By default, those that ``tensors`` carry, or that
            the start needs.
        options: Passed to ``initialize``.

    Example:
        >>> import torch, tnlib as tn
        >>> tn.models.MPS(n_features=5, phys_dim=2, bond_dim=3)(torch.rand(8, 5, 2)).shape
        torch.Size([8])
    """

    saved_arguments = saved(
        *("n_features", "phys_dim", "bond_dim", "boundary", "in_features"),
        *("n_batches", "embedding", "renormalize", "packed"),
        bond_dim=lambda it: it.bond_dim if it.input_table is None else 1,
        init_method=lambda _: "zeros",
        # Those of a sum decide the sizes of its sites. Others come with the state.
        input_weights=lambda it: w if (w := it.input_weights) is not None and w.ndim == 2 else ...,
    )
    _sites: Sequence[int] = ()  # Once inputs are pruned, the site of each node,
    _phys_dim: Sequence[int] = ()  # and the sizes that all sites had.

    def __init__(
        self,
        n_features: int | None = None,
        phys_dim: Sizes | None = None,
        bond_dim: Sizes | None = None,
        boundary: Boundary = "obc",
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
        if tensors is None:
            count = positive("n_features", n_features, MOST_SITES)
            if phys_dim is None and isinstance(phys_dim := embedding_dim(self.embedding), list):
                phys_dim = _by_site(phys_dim, _input_sites(count, in_features, out_features), count)
            shapes = core_shapes(per_site("phys_dim", phys_dim, count), bond_dim, boundary)
        else:
            cores, boundary = _given(tensors, boundary, options)
            cores = [core.to(device=device, dtype=dtype) for core in cores]
            shapes = [tuple(core.shape) for core in cores]
            input_weights = weights_of(tensors) if input_weights is None else input_weights
        self._build(shapes, boundary)
        self.renormalize = renormalize
        self.in_features = _input_sites(len(shapes), in_features, out_features)
        self._check_embedding([shapes[site][1] for site in self._in_features], input_weights)
        is_default = tensors is None and input_weights is None and init_method in (None, "identity")
        inputs = self._summary() if is_default else InputSummary(input_weights, input_weights)
        if tensors is None:
            like = torch.empty(0, device=device, dtype=dtype)
            cores = self._chain_start(like).cores(init_method, inputs, options)
        self._init_cores(self._by_node(cores), packed)
        self._started(inputs.input_weights, is_default and not options)

    def _chain_start(self, like: Tensor) -> ChainStart:
        shapes, is_open = [node.shape for node in self._mats_env], self.boundary == "obc"
        is_layer = self._own_site is not None
        sites = self._in_features, self.out_features, self._shared_sites()
        return ChainStart(shapes, *sites, is_open, is_layer, like)

    def _default_cores(self, inputs: InputSummary, like: Tensor) -> dict[Node, Tensor]:
        return self._by_node(self._chain_start(like).cores(None, inputs, {}))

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
        self.require_all_inputs("initialize")
        like = self._like().new_empty(0, device=device, dtype=dtype)
        weights = None if tensors is None else weights_of(tensors)
        self._check_embedding([node.size(1) for node in self.in_env], weights)
        is_default = tensors is None and init_method in (None, "identity")
        if tensors is None:
            inputs = self._summary() if is_default else InputSummary()
            cores = self._chain_start(like).cores(init_method, inputs, options)
            self.replace_tensors(self._by_node(cores))
            weights = inputs.input_weights
        else:
            cores, boundary = _given(tensors, self.boundary, options)
            if (boundary, [core.shape[1] for core in cores]) != (self.boundary, self.phys_dim):
                raise ShapeError(f"expected {self.boundary} cores with phys_dim {self.phys_dim}")
            for a, b in pairwise(self._shared_sites()):
                if not torch.equal(cores[a], cores[b]):
                    raise ValueError(f"sites {a} and {b} share a core, but their tensors differ")
            replace_cores(self, self._by_node(cores), like)
        self._started(weights, is_default and not options)

    @property
    def suggested_lr(self) -> float:
        """The peak rate for ``fit``. Changes to all cores add up, so it falls with their size."""
        width = min(max(statistics.mean(self.bond_dim or [10]), 3), 10) / 10
        height = max(statistics.median(self.phys_dim), 5) / 5
        return min(1e-2, 0.2 / (len(self._mats_env) * width * height))

    @property
    def phys_dim(self) -> list[int]:
        """The size of each site's open axis. Pruning does not change it."""
        return list(self._phys_dim) if self._sites else [node.size(1) for node in self._mats_env]

    @property
    def input_dims(self) -> list[int]:
        """The size of each input's vector."""
        dims = self.phys_dim
        return [dims[site] for site in self._in_features]

    def _nodes_at(self, sites: Sequence[int]) -> list[Node]:
        """Return the nodes of those of some sites that pruning has left."""
        if not self._sites:
            return [self._mats_env[site] for site in sites]
        nodes = dict(zip(self._sites, self._mats_env, strict=True))
        return [nodes[site] for site in sites if site in nodes]

    def rewiring(self) -> AbstractContextManager[None]:  # type: ignore[override]
        self._phys_dim = self.phys_dim  # While the nodes can still tell it.
        return super().rewiring()

    def _wire(self, ranks: Mapping[int, int]) -> None:
        sizes = {site: self._phys_dim[site] for site in self.out_features}
        sizes |= {self._in_features[position]: rank for position, rank in ranks.items()}
        self._add_nodes([(1, sizes[site], 1) for site in sorted(sizes)], sorted(sizes))
        self._sites = () if self._input_ranks is None else sorted(sizes)

    def prunable_inputs(self) -> list[Axis]:
        own = [it for it in (self._left_node, *self._mats_env, self._right_node) if it]
        n_sites = len(self._sites) or self.n_features  # A subclass may have merged or added nodes.
        is_plain = len(self.leaf_nodes) == len(own) + len(self.input_maps)
        return super().prunable_inputs() if is_plain and len(self._mats_env) == n_sites else []

    @property
    def in_features(self) -> list[int]:
        """The sites that take inputs. Assigning makes all others outputs."""
        return list(self._in_features)

    @in_features.setter
    def in_features(self, sites: Sequence[int]) -> None:
        self.require_all_inputs("assigning in_features or out_features")
        self._in_features = _input_sites(self.n_features, sites, None)
        self.n_inputs = len(self._in_features)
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
        """The nodes of ``in_features``, without those that pruning has dropped."""
        return self._nodes_at(self._in_features)

    @property
    def out_env(self) -> list[Node]:
        """The nodes of ``out_features``."""
        return self._nodes_at(self.out_features)

    def _input_edges(self) -> list[Edge]:
        return [node["input"] for node in self.in_env]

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
        nodes = [node for node in (self.left_node, *self._mats_env, self.right_node) if node]
        data = dict(zip(self.in_env, self._inputs(), strict=True))
        blocks = blocks_of(nodes, data, set(self.out_env), renormalize)
        edges = [node["input"] for node in self.out_env]
        operator = None if mpo is None else mpo.aliases()
        if marginalize_output:
            return marginal(blocks, edges, embedding_matrices, operator)
        if embedding_matrices is not None:
            raise ValueError("embedding_matrices needs marginalize_output=True")
        return applied(operator, blocks, edges)

    def _transfer(self, other: "MPS | None", traced: list[int] | None, form: Form) -> Node:
        """Replayed by the queries. None stands for this state, and for all sites."""
        return transfer((other or self).aliases(), self.aliases(conjugate=True), traced, form)

    def norm(self, log_scale: bool = False) -> Tensor:
        """Return the norm, or its logarithm, which is finite at any length. It has a gradient."""
        self.require_all_inputs("norm")
        log = self._replay("_transfer", None, None, None, "log") / 2
        return log if log_scale else log.exp()

    def inner(self, other: "MPS", log_scale: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Return ``<self|other>``, or like ``slogdet`` its phase and the logarithm of its size."""
        if not isinstance(other, MPS):
            raise TypeError(f"expected an MPS, got {type(other).__name__}")
        for state in (self, other):
            state.require_all_inputs("inner")
        _check_same_sites(self.phys_dim, other.phys_dim)
        overlap = partial(self._replay, "_transfer", None, other, None)
        return (overlap("unit"), overlap("log")) if log_scale else overlap("value")

    def reduced_density(self, trace_sites: Sequence[int] = (), renormalize: bool = True) -> Tensor:
        """Return the density matrix of the other sites: their ket axes, then their bra axes.

        For a model on Apple's device, that of more than 6 sites is on the CPU.

        Args:
            trace_sites: The sites to trace out.
            renormalize: Whether to scale it to trace 1.
        """
        self.require_all_inputs("reduced_density")
        kept, traced = _input_sites(self.n_features, None, trace_sites), sorted(set(trace_sites))
        if len(kept) > 12:
            raise ValueError(f"at most 12 sites can stay, got {len(kept)}")
        state = self
        if len(kept) > _MOST_OPEN_ON_APPLE and self.device.type == "mps":
            tensors = [*self.parameters(), *self.buffers()]
            state = copy.deepcopy(self, {id(it): it.cpu() for it in tensors})  # Gradients pass.
        density = state._replay("_transfer", None, None, traced, "unit" if renormalize else "value")
        side = math.isqrt(density.numel())
        return density / density.reshape(side, side).diagonal().sum() if renormalize else density

    def closed_cores(self) -> list[Tensor]:
        self.require_all_inputs("reading or adding the tensors")
        return super().closed_cores()

    def aliases(self, conjugate: bool = False) -> list[Node]:
        self.require_all_inputs("aliases")
        return super().aliases(conjugate)

    def require_open_ends(self, what: str) -> None:
        """Raise unless the state is an open chain with all its inputs, which ``what`` needs."""
        self.require_all_inputs(what)
        if self.boundary != "obc" and self.bond_dim[-1] > 1:
            raise ValueError(f"{what} needs open boundaries")

    def entropy(self, middle_site: int, renormalize: bool = False) -> Tensor | tuple[Tensor, ...]:
        """Return the entanglement entropy, in nats, of the cut after ``middle_site``.

        The Schmidt values are always normalized. With ``renormalize``, the result is a pair of
        the entropy and the logarithm of the norm. Both have gradients.
        """
        if not 0 <= middle_site <= (last := self.n_features - 2):
            raise ValueError(f"middle_site must be from 0 to {last}, got {middle_site}")
        self.require_open_ends("entropy")
        check_finite(self)
        (cores, lacking), like = self._closed(chains.widened), self._like().real
        entropy, log_norm = chains.entropy(cores, middle_site + 1)
        results = [it.to(like.dtype).to(like.device) for it in (entropy, log_norm + lacking)]
        return tuple(results) if renormalize else results[0]

    def canonicalize_univocal(self) -> None:
        """Bring the cores into a form that depends on the state alone, and not on its gauge."""
        self.require_open_ends("the univocal form")
        eps = torch.finfo(self._like().dtype).eps
        noise = max(eps, min(100 * eps, 1e-4))  # Half precision has no digits to spare.
        self.set_flat_cores(chains.univocal_form(self.flat_cores(), noise))

    def __add__(self, other: "MPS") -> "MPS":
        """Return the sum of two states as a new ``MPS``, with this one's inputs and embedding.

        If their ``input_weights`` differ, each input site of the sum has components for each term.
        """
        if not isinstance(other, MPS):
            return NotImplemented
        terms = self.closed_cores(), other.closed_cores()
        a, b, weights = on_shared_inputs(*terms, set(self._in_features))
        _check_same_sites([core.shape[1] for core in a], [core.shape[1] for core in b])
        return MPS(
            tensors=chains.direct_sum(a, b, self.boundary == other.boundary == "obc"),
            in_features=self.in_features,
            n_batches=self.n_batches,
            embedding=copy.deepcopy(self.embedding),
            input_weights=weights,
        )

    def extra_repr(self) -> str:
        dims = self.phys_dim
        return (
            f"inputs={self.n_inputs}x{span([dims[site] for site in self._in_features])}, "
            f"outputs={[dims[site] for site in self.out_features][:8]}, "
            f"bond_dim={span(self.bond_dim)}, boundary={self.boundary!r}, {super().extra_repr()}"
        )


class UMPS(MPS):
    """A periodic ``MPS`` with the same core ``(bond, phys, bond)``, ``tensor``, at every site.

    It takes sequences of any length. For mixed lengths, give a list of raw sequences, or
    ``{"values": padded, "lengths": lengths}``. Each then has the outputs that it has alone.
    """

    saved_arguments = saved_once(MPS.saved_arguments, "phys_dim", "bond_dim")
    _is_uniform = _centers_start = takes_sequences = True

    def __init__(
        self,
        n_features: int,
        phys_dim: int | None = None,
        bond_dim: int | None = None,
        tensor: Tensor | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        single(phys_dim=phys_dim, bond_dim=bond_dim)
        cores = None if tensor is None else repeated(tensor, n_features)
        super().__init__(n_features, phys_dim, bond_dim, "pbc", cores, *args, **options)

    @property
    def uniform_memory(self) -> Node:
        """A node with the shared core. Setting its tensor sets that of every site that has it."""
        return self._mats_env[self._shared_sites()[0]]

    def _values(self: Any, x: object) -> Tensor:
        found = sequences_in(x, self)
        return MPS._values(self, x) if found is None else found.values[found.counts][:, None]

    def forward(self: Any, data: Any = None, *args: object, **options: object) -> Tensor:
        """Contract the network with ``data``. Other arguments go to ``contract``."""
        if (found := sequences_in(data, self)) is None:
            return MPS.forward(self, data, *args, **options)
        if args or options or self.in_features != sorted(self.in_features):
            raise ShapeError(
                f"with options or reordered sites, a sequence needs {self.n_inputs} inputs"
            )
        return outputs_for(found, self)


def _check_same_sites(first: Sequence[int], second: Sequence[int]) -> None:
    if first != second:
        raise ShapeError(f"the states have different sites: {first} and {second}")


def _by_site(dims: Sequence[int], sites: Sequence[int], count: int) -> list[int]:
    """Return the sizes of some inputs in the order of their sites, which must be all."""
    if not len(dims) == len(sites) == count:
        raise ValueError(
            f"{len(dims)} embeddings do not tell the sizes of {count} sites; give phys_dim"
        )
    return [dim for _, dim in sorted(zip(sites, dims, strict=True))]


def _runs(sites: Sequence[int]) -> list[list[int]]:
    groups = groupby(enumerate(sites), lambda pair: pair[1] - pair[0])
    return [[site for _, site in run] for _, run in groups]


def _given(tensors: Sequence[Tensor], boundary: Boundary, options: dict) -> tuple[Cores, Boundary]:
    if options:
        raise TypeError(f"unexpected keywords {sorted(options)}: given tensors are not initialized")
    cores, boundary = closed(tensors, 3, boundary)
    return [core.detach() for core in cores], boundary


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
