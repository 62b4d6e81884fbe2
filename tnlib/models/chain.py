"""What matrix product states and operators share: cores in a row or a ring."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from tnlib.arguments import Reader, saved
from tnlib.embeddings.functions import check_tensor
from tnlib.errors import ShapeError
from tnlib.graph import Edge, Node, ParamNode, TensorNetwork
from tnlib.graph.wiring import aliases, join_chain
from tnlib.linalg import chains
from tnlib.linalg.scales import Cores, with_scale
from tnlib.models import canonical
from tnlib.models.canonical import CanonicalMode, CanonicalReport
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.models.input_weights import weighted, weights_of
from tnlib.models.starts import Shape
from tnlib.sizes import MOST_SITES, Sizes, check_total, per_site, positive

Boundary = Literal["obc", "pbc"]


def check_boundary(boundary: Boundary) -> Boundary:
    if boundary not in ("obc", "pbc"):
        raise ValueError(f"boundary must be 'obc' (open) or 'pbc' (periodic), got {boundary!r}")
    return boundary


def core_shapes(
    inputs: Sequence[int], bond_dim: Sizes | None, boundary: Boundary, outputs: Sequence[int] = ()
) -> list[Shape]:
    """Return ``(left, input, right, *output)`` for each site. Open ends have a full-size bond."""
    is_open = check_boundary(boundary) == "obc"
    bonds = per_site("bond_dim", bond_dim, len(inputs) - is_open)
    ends = (bonds or [1]) if is_open else bonds[-1:]
    sites = enumerate(zip(inputs, pairwise([ends[0], *bonds, *ends[-1:] * is_open]), strict=True))
    shapes = [(a, d, b, *outputs[i : i + 1]) for i, (d, (a, b)) in sites]
    check_total(sum(map(math.prod, shapes)))
    return shapes


def closed(
    tensors: Sequence[Tensor], rank: int, boundary: Boundary, n_batches: int = 0
) -> tuple[list[Tensor], Boundary]:
    """Return given cores as plain tensors with all their bonds, and the boundary they imply.

    An open chain has no outer bonds, or ones of size 1. The second kind is also a ring, so
    ``boundary`` decides for it.
    """
    cores = weighted(list(map(check_tensor, tensors)), None)
    positive("the number of tensors", len(cores), MOST_SITES)
    shapes, full = [tuple(core.shape) for core in cores], rank + n_batches
    is_open = cores[0].ndim < full
    if is_open and min(cores[0].ndim, cores[-1].ndim) > n_batches:
        cores[0] = cores[0].unsqueeze(n_batches)
        cores[-1] = cores[-1].unsqueeze(n_batches + 2)
    for i, core in enumerate(cores):
        if core.ndim != full or 0 in core.shape[n_batches:]:
            raise ShapeError(
                f"cores have {full} axes, less the outer bonds of an open chain, "
                f"but tensor {i} has shape {shapes[i]}"
            )
    for i, (a, b) in enumerate(pairwise([*cores, cores[0]])):
        if a.shape[n_batches + 2] != b.shape[n_batches]:
            following = shapes[(i + 1) % len(cores)]
            raise ShapeError(f"tensor {i}, {shapes[i]}, does not fit the next one, {following}")
        is_inexact = a.is_floating_point() or a.is_complex()
        if (a.dtype, a.device) != (b.dtype, b.device) or not is_inexact:
            found = f"{a.dtype} on {a.device} and {b.dtype} on {b.device}"
            raise TypeError(f"tensors need one floating dtype and one device, got {found}")
    if not is_open and cores[0].shape[n_batches] == 1:
        return cores, check_boundary(boundary)
    return cores, "obc" if is_open else "pbc"


def compact(cores: Sequence[Tensor], boundary: Boundary, n_batches: int = 0) -> list[Tensor]:
    """Invert ``closed``."""
    cores = list(cores)
    if boundary == "obc":
        cores[-1] = cores[-1].squeeze(n_batches + 2)
        cores[0] = cores[0].squeeze(n_batches)
    return cores


def repeated(tensor: Tensor, n_features: int, rank: int = 3) -> list[Tensor]:
    """Return the core of a uniform ring once for each site."""
    if tensor.ndim != rank or tensor.shape[0] != tensor.shape[2]:
        raise ShapeError(f"expected {rank} axes with equal bonds, got {tuple(tensor.shape)}")
    return [tensor] * positive("n_features", n_features, MOST_SITES)


def saved_once(base: dict[str, Reader], *sizes: str) -> dict[str, Reader]:
    """Return a base's saved arguments for a uniform ring, which has one of each of these sizes."""
    once = {name: partial(lambda read, it: max(read(it), default=1), base[name]) for name in sizes}
    return saved(base, boundary=None, **once)


def chain_of(
    network: TensorNetwork, shapes: Sequence[Shape], sites: Sequence[int] | None = None
) -> list[Node]:
    """Add empty nodes ``(left, input, right, *output)`` in a row, and name them for their sites."""
    names, nodes = ("left", "input", "right", "output"), list[Node]()
    for site, shape in zip(sites or range(len(shapes)), shapes, strict=True):
        nodes.append(ParamNode(shape, names[: len(shape)], f"mats_env_node_({site})", network))
    join_chain(nodes, right=2, left=0)
    return nodes


class Chain(EmbeddedNetwork):
    """Cores with the axes ``(left, input, right, ...)``, closed by two vectors or into a ring.

    Attributes:
        boundary: ``"obc"`` (open) or ``"pbc"`` (periodic).
        n_features: The number of sites. It stays while a subclass merges nodes.
    """

    _left_node: Node | None = None
    _right_node: Node | None = None

    def _build(self, shapes: Sequence[Shape], boundary: Boundary) -> None:
        self.boundary, self.n_features = boundary, len(shapes)
        self._add_nodes(shapes)

    def _add_nodes(self, shapes: Sequence[Shape], sites: Sequence[int] | None = None) -> None:
        self._mats_env = nodes = chain_of(self, shapes, sites)
        if self.boundary == "pbc":
            nodes[-1]["right"] ^ nodes[0]["left"]
        else:
            self._left_node = ParamNode(shapes[0][:1], ["right"], "left_node", self)
            self._right_node = ParamNode(shapes[-1][2:3], ["left"], "right_node", self)
            join_chain([self._left_node, nodes[0]], right=0, left=0)
            join_chain([nodes[-1], self._right_node], right=2, left=0)

    def _by_node(self, cores: Sequence[Tensor]) -> dict[Node, Tensor]:
        """Return the tensor of each node: these cores, and boundary vectors ``(1, 0, ...)``."""
        ends = {self._left_node: cores[0].shape[0], self._right_node: cores[-1].shape[2]}
        vectors = {
            node: torch.eye(1, n, device="cpu").to(cores[0])[0] for node, n in ends.items() if node
        }
        return dict(zip(self._mats_env, cores, strict=True)) | vectors

    @property
    def mats_env(self) -> list[Node]:
        """The node of each site that pruning has left."""
        return self._mats_env

    @property
    def left_node(self) -> Node | None:
        """The vector that closes an open chain on the left."""
        return self._left_node

    @property
    def right_node(self) -> Node | None:
        """The vector that closes an open chain on the right."""
        return self._right_node

    @property
    def bond_dim(self) -> list[int]:
        """The size of the bond to the right of each site, without an open chain's last."""
        nodes = self.mats_env[:-1] if self.boundary == "obc" else self.mats_env
        return [node.size("right") for node in nodes]

    def update_bond_dim(self) -> None:
        """Do nothing. TensorKrowch needs this call; here ``bond_dim`` is read from the nodes."""

    @property
    def tensors(self) -> list[Tensor]:
        """The cores, with the boundary vectors absorbed: open ends lack their outer bond.

        They carry the model's ``input_weights``, if it has any.
        """
        cores = self.closed_cores()
        return weighted(compact(cores, self.boundary), weights_of(cores))

    def _closed(self, convert: Callable[[Tensor], Tensor]) -> tuple[list[Tensor], float]:
        """Return the converted cores, closed as by ``chains.closed_ends``."""
        ends = [node for node in (self._left_node, self._right_node) if node is not None]
        cores = [convert(core) for core in self.read_tensors([*self._mats_env, *ends])]
        return chains.closed_ends(cores[-2], cores[:-2], cores[-1]) if ends else (cores, 0.0)

    def closed_cores(self) -> list[Tensor]:
        """Return ``tensors`` with outer bonds, of size 1 for an open chain.

        If the end cores cannot hold the boundary vectors, the scale is spread over all cores.
        """
        (cores, log_scale), like = self._closed(lambda core: core), self._like()
        if log_scale or (cores[0].dtype, cores[0].device) != (like.dtype, like.device):
            cores = [canonical.narrowed(core, like) for core in with_scale(cores, log_scale)]
        weights = None if self.input_weights is None else self.input_weights.clone()
        return weighted(cores, weights)

    def flat_cores(self) -> Cores:
        """Return double copies on the CPU, as ``(left, phys, right)``; ``phys`` joins all other axes."""
        canonical.check_factorizable(self, self._mats_env)
        cores, log_scale = self._closed(chains.exact)
        return list(map(chains.flattened, with_scale(cores, log_scale) if log_scale else cores))

    def set_flat_cores(self, cores: Sequence[Tensor]) -> None:
        """Take cores in the form of ``flat_cores``, with any bond sizes. All or nothing."""
        pairs = zip(cores, self._mats_env, strict=True)
        shaped = [chains.unflattened(core, node.shape) for core, node in pairs]
        canonical.replace_cores(self, self._by_node(shaped), self._like())

    def aliases(self, conjugate: bool = False) -> list[Node]:
        """Return a stand-in for each site, with dangling inputs, to build other networks from."""
        left, right = self._left_node, self._right_node
        if left is None or right is None:
            return aliases(self._mats_env, conjugate)
        first, *sites, last = aliases([left, *self._mats_env, right], conjugate)
        sites[0] = first @ sites[0]
        sites[-1] = sites[-1] @ last
        return sites

    def prunable_bonds(self) -> list[Edge]:
        """Return the bonds from left to right, with those to the boundary vectors."""
        own, nodes = set(self.bonds()), filter(None, (self._left_node, *self._mats_env))
        return [node["right"] for node in nodes if node["right"] in own]

    def canonicalize(
        self,
        oc: int | None = None,
        mode: CanonicalMode = "svd",
        rank: int | None = None,
        cum_percentage: float | None = None,
        cutoff: float | None = None,
        renormalize: bool = False,
        orthogonalize: bool = False,
    ) -> CanonicalReport:
        """Make every core but one an isometry, and truncate the bonds. Bonds never grow.

        The model changes only if everything succeeds. Its parameters are replaced, so an
        optimizer that was built before raises at its next step.

        Args:
            oc: The site that is no isometry. By default, the last.
            mode: ``"svd"``, ``"svdr"`` (with random signs), or ``"qr"``, which cannot truncate.
            rank: The most singular values to keep at each bond.
            cum_percentage: The share of their sum to keep.
            cutoff: The smallest one to keep.
            renormalize: Whether to spread the norm evenly over the cores, and to apply ``cutoff``
                to rescaled values. A norm too large for the dtype is spread in any case.
            orthogonalize: Whether to orthogonalize before truncating. That makes the result
                independent of the gauge, and cuts about twice as deep at one ``cum_percentage``.
                It is done in any case for a ring's closing bond, and for a gauge so lopsided that
                a direction which matters would look like rounding noise.
        """
        rule = canonical.rule_for(mode, rank, cum_percentage, cutoff)
        before, bonds, count = self.flat_cores(), self.bond_dim, self.n_parameters()
        center = len(before) - 1 if oc is None else oc
        if not 0 <= center < len(before):
            raise ValueError(f"oc must be a site from 0 to {len(before) - 1}, got {oc}")
        cores, log_scale = chains.canonical_form(
            before, center, rule, rescale=renormalize, orthogonalize=orthogonalize
        )
        cores = chains.with_random_signs(cores) if mode == "svdr" else cores
        cores = canonical.rescaled(cores, log_scale, None if renormalize else center, self._like())
        self.set_flat_cores(cores)
        error = partial(chains.relative_error, before, cores)
        return CanonicalReport(bonds, self.bond_dim, count, self.n_parameters(), error)
