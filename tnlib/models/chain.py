"""What matrix product states and operators share: cores in a row or a ring."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.graph import Edge, Node, ParamNode, fills
from tnlib.linalg import chains
from tnlib.linalg.splitting import check_mode
from tnlib.linalg.truncation import Truncation
from tnlib.models.embedded import EmbeddedNetwork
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


def closed(tensors: Sequence[Tensor], rank: int, n_batches: int = 0) -> tuple[list[Tensor], str]:
    """Return cores in TensorKrowch's shapes with all their bonds, and the boundary they imply."""
    cores = list(tensors)
    positive("the number of tensors", len(cores), MOST_SITES)
    if not all(isinstance(core, Tensor) for core in cores):
        raise TypeError("tensors must be a list of torch.Tensor")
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
    return cores, "obc" if is_open else "pbc"


def compact(cores: Sequence[Tensor], boundary: str, n_batches: int = 0) -> list[Tensor]:
    """Invert ``closed``."""
    cores = list(cores)
    if boundary == "obc":
        cores[-1] = cores[-1].squeeze(n_batches + 2)
        cores[0] = cores[0].squeeze(n_batches)
    return cores


class Chain(EmbeddedNetwork):
    """Cores with the axes ``(left, input, right, ...)``, closed by two vectors or into a ring."""

    boundary: str
    left_node: Node | None
    right_node: Node | None
    _mats_env: list[Node]

    def _sources(self, count: int) -> list[int]:
        """Return for each site the first that has the same core."""
        return list(range(count))

    def _build(self, cores: Sequence[Tensor], boundary: str, packed: bool) -> None:
        """Create the nodes. Sites that share a core ignore all tensors but the first's."""
        self.boundary, self.left_node, self.right_node = boundary, None, None
        names, sources = ("left", "input", "right", "output"), self._sources(len(cores))
        self._mats_env = nodes = list[Node]()
        tensors: dict[Node, Tensor | Node] = {}
        for site, core in enumerate(cores):
            nodes.append(ParamNode(core.shape, names[: core.ndim], f"mats_env_node_({site})", self))
            tensors[nodes[-1]] = core if sources[site] == site else nodes[sources[site]]
        for a, b in pairwise(nodes):
            a._ports[2].join(b._ports[0])
        if boundary == "pbc":
            nodes[-1]["right"] ^ nodes[0]["left"]
        else:
            self.left_node = ParamNode(cores[0].shape[:1], ["right"], "left_node", self)
            self.right_node = ParamNode(core.shape[2:3], ["left"], "right_node", self)
            self.left_node["right"] ^ nodes[0]["left"]
            nodes[-1]["right"] ^ self.right_node["left"]
            for node in (self.left_node, self.right_node):
                tensors[node] = fills.fill(node.shape, "copy", core.device, core.dtype)
        self._store_all(tensors, packed)

    @property
    def mats_env(self) -> list[Node]:
        """The node of each site."""
        return self._mats_env

    @property
    def n_features(self) -> int:
        """The number of sites."""
        return len(self._mats_env)

    @property
    def bond_dim(self) -> list[int]:
        """The size of the bond to the right of each site, without an open chain's last."""
        nodes = self._mats_env[:-1] if self.boundary == "obc" else self._mats_env
        return [node.size("right") for node in nodes]

    def update_bond_dim(self) -> None:
        """Do nothing: ``bond_dim`` is always read from the nodes."""

    @property
    def tensors(self) -> list[Tensor]:
        """The cores, with the boundary vectors absorbed: open ends lack their outer bond."""
        return compact(self.closed_cores(), self.boundary)

    def closed_cores(self, precise: bool = False) -> list[Tensor]:
        """Return the cores with the boundary vectors absorbed, so that outer bonds have size 1.

        Args:
            precise: Whether to return detached copies in double precision on the CPU.
        """
        ends = [node for node in (self.left_node, self.right_node) if node is not None]
        cores = self.read_tensors([*self._mats_env, *ends])
        cores = [chains.exact(core).clone() for core in cores] if precise else cores
        if ends:
            *cores, left, right = cores
            cores[0] = torch.tensordot(left, cores[0], 1).unsqueeze(0)
            cores[-1] = torch.tensordot(cores[-1], right, ([2], [0])).unsqueeze(2)
        return cores

    def flat_cores(self) -> chains.Cores:
        """Return precise closed cores as ``(left, phys, right)``; ``phys`` joins all other axes."""
        self._check_factorizable(self._mats_env)
        return [core.movedim(2, -1).flatten(1, -2) for core in self.closed_cores(precise=True)]

    def set_flat_cores(self, cores: Sequence[Tensor]) -> None:
        """Take cores in the form of ``flat_cores``, with any bond sizes. All or nothing."""
        new = {node: cores[0].new_ones(1) for node in (self.left_node, self.right_node) if node}
        for node, core in zip(self._mats_env, cores, strict=True):
            _, phys, _, *output = node._sizes()
            new[node] = core.unflatten(1, (phys, *output)).movedim(-1, 2)
        self._replace_cores(new)

    def twins(self, conjugate: bool = False) -> list[Node]:
        """Return a stand-in for each site, with dangling inputs, to build other networks from."""
        return closed_twins(self._mats_env, self.left_node, self.right_node, conjugate)

    def prunable_bonds(self) -> list[Edge]:
        """Return the bonds from left to right, with those to the boundary vectors."""
        own, nodes = set(self.bonds()), [node for node in (self.left_node, *self._mats_env) if node]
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
        for i in range(len(cores) - 1) if mode == "svdr" else ():
            signs = torch.randint(2, cores[i].shape[2:]) * 2 - 1
            cores[i], cores[i + 1] = cores[i] * signs, cores[i + 1] * signs[:, None, None]
        fits = abs(log_scale) < self._most_log_scale()
        cores = chains.with_scale(cores, log_scale, center if fits and not renormalize else None)
        self.set_flat_cores(cores)
        return CanonicalReport(
            bonds,
            self.bond_dim,
            count,
            self.n_parameters(),
            partial(chains.relative_error, before, cores),
        )
