"""What matrix product states and operators share: cores in a row or a ring."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise

from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.graph import Edge, Node, ParamNode, fills
from tnlib.graph.wiring import join_chain
from tnlib.linalg import chains
from tnlib.linalg.scales import Cores, with_scale
from tnlib.linalg.splitting import check_mode
from tnlib.linalg.truncation import Truncation
from tnlib.models.embedded import EmbeddedNetwork, narrowed
from tnlib.models.input_weights import weighted
from tnlib.models.ladders import closed_twins
from tnlib.sizes import MOST_SITES, Sizes, check_total, per_site, positive

Shape = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class CanonicalReport:
    """What ``canonicalize`` changed."""

    bond_dim_before: list[int]
    bond_dim: list[int]
    parameters_before: int
    parameters: int
    _error: Callable[[], float] = field(compare=False)

    @cached_property
    def relative_error(self) -> float:
        """``‖after - before‖ / ‖before‖`` of the whole weight tensor, computed on first use."""
        return self._error()

    def __repr__(self) -> str:
        return (
            f"CanonicalReport(bonds {span(self.bond_dim_before)} -> {span(self.bond_dim)}, "
            f"parameters {self.parameters_before:,} -> {self.parameters:,})"
        )


def span(sizes: Sequence[int]) -> str:
    """Return sizes in short: ``10`` or ``3..10``."""
    low, high = min(sizes, default=1), max(sizes, default=1)
    return str(low) if low == high else f"{low}..{high}"


def check_boundary(boundary: str) -> str:
    if boundary not in ("obc", "pbc"):
        raise ValueError(f"boundary must be 'obc' (open) or 'pbc' (periodic), got {boundary!r}")
    return boundary


def core_shapes(
    inputs: Sequence[int], bond_dim: Sizes | None, boundary: str, outputs: Sequence[int] = ()
) -> list[Shape]:
    """Return ``(left, input, right, *output)`` for each site. Open ends have a full-size bond."""
    is_open = check_boundary(boundary) == "obc"
    bonds = per_site("bond_dim", bond_dim, len(inputs) - is_open)
    ends = (bonds or [1]) if is_open else bonds[-1:]
    pairs = pairwise([ends[0], *bonds, *ends[-1:] * is_open])
    shapes = [
        (a, d, b, *outputs[i : i + 1])
        for i, (d, (a, b)) in enumerate(zip(inputs, pairs, strict=True))
    ]
    check_total(sum(map(math.prod, shapes)))
    return shapes


def closed(
    tensors: Sequence[Tensor], rank: int, boundary: str, n_batches: int = 0
) -> tuple[list[Tensor], str]:
    """Return given cores as plain tensors with all their bonds, and the boundary they imply.

    An open chain has no outer bonds, or ones of size 1. The second kind is also a ring, so
    ``boundary`` decides for it.
    """
    cores = list(tensors)
    positive("the number of tensors", len(cores), MOST_SITES)
    if not all(isinstance(core, Tensor) for core in cores):
        raise TypeError("tensors must be a list of torch.Tensor")
    cores = weighted(cores, None)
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
        if (a.dtype, a.device) != (b.dtype, b.device) or not (
            a.is_floating_point() or a.is_complex()
        ):
            raise TypeError(
                f"tensors need one floating dtype and one device, got {a.dtype} on {a.device} and "
                f"{b.dtype} on {b.device}"
            )
    if not is_open and cores[0].shape[n_batches] == 1:
        return cores, check_boundary(boundary)
    return cores, "obc" if is_open else "pbc"


def compact(cores: Sequence[Tensor], boundary: str, n_batches: int = 0) -> list[Tensor]:
    """Invert ``closed``."""
    cores = list(cores)
    if boundary == "obc":
        cores[-1] = cores[-1].squeeze(n_batches + 2)
        cores[0] = cores[0].squeeze(n_batches)
    return cores


def _precise(core: Tensor) -> Tensor:
    return chains.exact(core).clone()


class Chain(EmbeddedNetwork):
    """Cores with the axes ``(left, input, right, ...)``, closed by two vectors or into a ring."""

    boundary: str
    n_features: int  # The number of sites. It stays while a subclass merges nodes.
    _left_node: Node | None
    _right_node: Node | None
    _mats_env: list[Node]

    def _sources(self, count: int) -> list[int]:
        """Return for each site the first that has the same core."""
        return list(range(count))

    def _build(self, cores: Sequence[Tensor], boundary: str, packed: bool) -> None:
        """Create the nodes. Sites that share a core ignore all tensors but the first's."""
        self.boundary, self._left_node, self._right_node = boundary, None, None
        self.n_features = len(cores)
        names, sources = ("left", "input", "right", "output"), self._sources(len(cores))
        self._mats_env = nodes = list[Node]()
        tensors: dict[Node, Tensor | Node] = {}
        for site, core in enumerate(cores):
            nodes.append(ParamNode(core.shape, names[: core.ndim], f"mats_env_node_({site})", self))
            tensors[nodes[-1]] = core if sources[site] == site else nodes[sources[site]]
        join_chain(nodes, right=2, left=0)
        if boundary == "pbc":
            nodes[-1]["right"] ^ nodes[0]["left"]
        else:
            self._left_node = ParamNode(cores[0].shape[:1], ["right"], "left_node", self)
            self._right_node = ParamNode(core.shape[2:3], ["left"], "right_node", self)
            self._left_node["right"] ^ nodes[0]["left"]
            nodes[-1]["right"] ^ self._right_node["left"]
            for node in (self._left_node, self._right_node):
                tensors[node] = fills.fill(node.shape, "copy", core.device, core.dtype)
        self.init_tensors(tensors, packed)

    @property
    def mats_env(self) -> list[Node]:
        """The node of each site."""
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
        nodes = self._mats_env[:-1] if self.boundary == "obc" else self._mats_env
        return [node.size("right") for node in nodes]

    def update_bond_dim(self) -> None:
        """Do nothing: ``bond_dim`` is always read from the nodes."""

    @property
    def tensors(self) -> list[Tensor]:
        """The cores, with the boundary vectors absorbed: open ends lack their outer bond.

        They carry the model's ``input_weights``, if it has any.
        """
        return weighted(compact(self.closed_cores(), self.boundary), self._copied_weights())

    def _copied_weights(self) -> Tensor | None:
        return None if self.input_weights is None else self.input_weights.clone()

    def _closed(self, convert: Callable[[Tensor], Tensor]) -> tuple[list[Tensor], float]:
        """Return the converted cores, closed as by ``chains.closed_ends``."""
        ends = [node for node in (self._left_node, self._right_node) if node is not None]
        cores = [convert(core) for core in self.read_tensors([*self._mats_env, *ends])]
        return chains.closed_ends(cores[-2], cores[:-2], cores[-1]) if ends else (cores, 0.0)

    def closed_cores(self, precise: bool = False) -> list[Tensor]:
        """Return the cores with the boundary vectors absorbed, so that outer bonds have size 1.

        If the end cores cannot hold those products, the scale is spread over all cores.

        Args:
            precise: Whether to return detached copies in double precision on the CPU.
        """
        cores, log_scale = self._closed(_precise if precise else lambda core: core)
        cores = with_scale(cores, log_scale) if log_scale else cores
        if precise:
            return cores
        like = self._like()
        cores = cores if cores[0].dtype == like.dtype else narrowed(cores, like)
        return weighted([core.to(like.device) for core in cores], self._copied_weights())

    def flat_cores(self) -> Cores:
        """Return precise closed cores as ``(left, phys, right)``; ``phys`` joins all other axes."""
        self._check_factorizable(self._mats_env)
        return [core.movedim(2, -1).flatten(1, -2) for core in self.closed_cores(precise=True)]

    def set_flat_cores(self, cores: Sequence[Tensor]) -> None:
        """Take cores in the form of ``flat_cores``, with any bond sizes. All or nothing."""
        self._replace_cores(self._by_node(cores))

    def _by_node(self, cores: Sequence[Tensor]) -> dict[Node, Tensor]:
        """Return the tensor of each node, for cores in the form of ``flat_cores``."""
        new = {node: cores[0].new_ones(1) for node in (self._left_node, self._right_node) if node}
        for node, core in zip(self._mats_env, cores, strict=True):
            _, phys, _, *output = node.shape
            new[node] = core.unflatten(1, (phys, *output)).movedim(-1, 2)
        return new

    def twins(self, conjugate: bool = False) -> list[Node]:
        """Return a stand-in for each site, with dangling inputs, to build other networks from."""
        return closed_twins(self._mats_env, self._left_node, self._right_node, conjugate)

    def prunable_bonds(self) -> list[Edge]:
        """Return the bonds from left to right, with those to the boundary vectors."""
        own, nodes = (
            set(self.bonds()),
            [node for node in (self._left_node, *self._mats_env) if node],
        )
        return [node["right"] for node in nodes if node["right"] in own]

    def canonicalize(
        self,
        oc: int | None = None,
        mode: str = "svd",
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
        rule = Truncation(rank=rank, cum_percentage=cum_percentage, cutoff=cutoff)
        check_mode(mode, rule, ("svd", "svdr", "qr"))
        center = self.n_features - 1 if oc is None else oc
        if not 0 <= center < self.n_features:
            raise ValueError(f"oc must be a site from 0 to {self.n_features - 1}, got {oc}")
        before, bonds, count = self.flat_cores(), self.bond_dim, self.n_parameters()
        cores, log_scale = chains.canonical_form(
            before,
            center,
            None if mode == "qr" else rule,
            rescale=renormalize,
            orthogonalize=orthogonalize,
        )
        cores = chains.with_random_signs(cores) if mode == "svdr" else cores
        cores = self._with_scale(cores, log_scale, None if renormalize else center)
        self.set_flat_cores(cores)
        return CanonicalReport(
            bonds,
            self.bond_dim,
            count,
            self.n_parameters(),
            partial(chains.relative_error, before, cores),
        )
