"""Matrix product operators, and batches of states for them to act on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnlib.arguments import saved
from tnlib.errors import ShapeError
from tnlib.graph import Edge, Node, TensorNetwork, fills
from tnlib.graph.node import Device
from tnlib.graph.wiring import aliases, join_chain
from tnlib.models.chain import Boundary, Chain, closed, compact, core_shapes, repeated, saved_once
from tnlib.models.contractions import halved, ordered
from tnlib.models.mps import MPS, UMPS
from tnlib.models.starts import per_core
from tnlib.sizes import MOST_SITES, Sizes, per_site, positive, single, span


class MPSData(TensorNetwork):
    """A batch of matrix product states, as the input of an ``MPO``. It has no parameters.

    The sizes are those of ``MPS``. ``add_data`` takes cores with the batch axes first, such as
    ``decompositions.vec_to_mps`` returns, and their bonds may have any size.
    """

    bond_dim = Chain.bond_dim

    def __init__(
        self,
        n_features: int | None = None,
        phys_dim: Sizes | None = None,
        bond_dim: Sizes | None = None,
        boundary: Boundary = "obc",
        n_batches: int = 1,
        tensors: Sequence[Tensor] | None = None,
    ) -> None:
        super().__init__("mps_data")
        self.n_batches = n_batches
        if tensors is None:
            count = positive("n_features", n_features, MOST_SITES)
            shapes = core_shapes(per_site("phys_dim", phys_dim, count), bond_dim, boundary)
        else:
            cores, boundary = closed(tensors, 3, boundary, n_batches)
            shapes = [tuple(core.shape[n_batches:]) for core in cores]
        self.boundary, self.n_features = boundary, len(shapes)
        names = ("batch",) * n_batches + ("left", "feature", "right")
        self.mats_env = [
            Node((1,) * n_batches + shape, names, f"mats_env_node_({site})", self, data=True)
            for site, shape in enumerate(shapes)
        ]
        join_chain([*self.mats_env, self.mats_env[0]], -1, -3)  # Open ends close at size 1.
        if tensors is not None:
            self.add_data(tensors)

    @property
    def phys_dim(self) -> list[int]:
        """The size of each site's open axis."""
        return [node.size("feature") for node in self.mats_env]

    @property
    def tensors(self) -> list[Tensor]:
        """The cores, ``(*batch, left, phys, right)``. Open ends lack their outer bond."""
        cores = [node.require_tensor() for node in self.mats_env]
        return compact(cores, self.boundary, self.n_batches)

    def add_data(self, data: Sequence[Tensor]) -> None:  # type: ignore[override]
        """Hold these cores, in the form of ``tensors``."""
        cores, boundary = closed(data, 3, self.boundary, self.n_batches)
        dims, batches = [core.shape[-2] for core in cores], {core.shape[:-3] for core in cores}
        if (dims, boundary, len(batches)) != (self.phys_dim, self.boundary, 1):
            wanted = f"one batch of {self.boundary} cores with phys_dim {self.phys_dim}"
            raise ShapeError(f"expected {wanted}, got {[tuple(core.shape) for core in data]}")
        self._hold_data(cores)


class MPO(Chain):
    """A matrix product operator, from ``(*batch, n_features, in_dim)`` to an axis for each site.

    Its cores are ``(left, input, right, output)``. The arguments are those of ``MPS``. By default
    the cores are random, at the scale that keeps the size of the input's entries; ``init_method``
    may name a fill of ``Node`` instead.

    Example:
        >>> import torch, tnlib as tn
        >>> tn.models.MPO(3, in_dim=2, out_dim=4, bond_dim=3)(torch.rand(8, 3, 2)).shape
        torch.Size([8, 4, 4, 4])
    """

    saved_arguments = saved(
        *("n_features", "in_dim", "out_dim", "bond_dim", "boundary", "n_batches", "packed"),
        init_method=lambda _: "zeros",
    )

    def __init__(
        self,
        n_features: int | None = None,
        in_dim: Sizes | None = None,
        out_dim: Sizes | None = None,
        bond_dim: Sizes | None = None,
        boundary: Boundary = "obc",
        tensors: Sequence[Tensor] | None = None,
        n_batches: int = 1,
        init_method: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        packed: bool = True,
        **options: float,
    ) -> None:
        super().__init__("mpo", n_batches, None)
        if tensors is not None or init_method is None:
            fills.check_options(None, options, ())
        if tensors is None:
            count = positive("n_features", n_features, MOST_SITES)
            inputs, outputs = per_site("in_dim", in_dim, count), per_site("out_dim", out_dim, count)
            shapes = core_shapes(inputs, bond_dim, boundary, outputs)
        else:
            given, boundary = closed(tensors, 4, boundary)
            shapes = [tuple(core.shape) for core in given]

        def make(site: int) -> Tensor:
            if tensors is not None:
                return given[site].detach().to(device=device, dtype=dtype)
            shape = shapes[site]
            n_terms = shape[1] * (1 if site == 0 and boundary == "obc" else shape[0])
            own = options if init_method else {"std": n_terms**-0.5}
            return fills.fill(shape, init_method or "randn", device, dtype, **own)

        self._build(shapes, boundary)
        self._init_cores(self._by_node(per_core(len(shapes), self._shared_sites(), make)), packed)
        self.n_inputs = len(shapes)

    @property
    def in_dim(self) -> list[int]:
        """The size of each site's input."""
        return [node.size("input") for node in self._mats_env]

    @property
    def out_dim(self) -> list[int]:
        """The size of each site's output."""
        return [node.size("output") for node in self._mats_env]

    def _input_edges(self) -> list[Edge]:
        return [node["input"] for node in self._mats_env]

    def contract(
        self,
        inline_input: bool = False,
        inline_mats: bool = False,
        renormalize: bool = False,
        mps: MPSData | MPS | None = None,
    ) -> Node:
        """Return the output, with the axes ``(*batch, *outputs)``.

        Args:
            inline_input: Accepted and ignored; the planner chooses the order.
            inline_mats: Likewise.
            renormalize: Whether to scale each sample's output to length 1.
            mps: An ``MPSData`` or ``MPS`` to act on, instead of data: call ``mpo(mps=states)``.
        """
        cores = self.aliases()
        if mps is not None and mps.phys_dim != self.in_dim:
            raise ShapeError(f"expected states with phys_dim {self.in_dim}, got {mps.phys_dim}")
        if isinstance(mps, MPS):
            inputs, name = mps.aliases(), "input"
        else:
            inputs, name = aliases(self._inputs() if mps is None else mps.mats_env), "feature"
        for core, node in zip(cores, inputs, strict=True):
            core["input"] ^ node[name]
        sites = [core @ node for core, node in zip(cores, inputs, strict=True)]
        result = ordered(halved(sites), [core["output"] for core in cores])
        return result.renormalize(axis=range(-len(cores), 0)) if renormalize else result

    def extra_repr(self) -> str:
        return (
            f"sites={self.n_features}, in_dim={span(self.in_dim)}, out_dim={span(self.out_dim)}, "
            f"bond_dim={span(self.bond_dim)}, boundary={self.boundary!r}, {super().extra_repr()}"
        )


class UMPO(MPO):
    """A periodic ``MPO`` with the same core ``(bond, in, bond, out)``, ``tensor``, at every site."""

    saved_arguments = saved_once(MPO.saved_arguments, "in_dim", "out_dim", "bond_dim")
    uniform_memory = UMPS.uniform_memory
    _is_uniform = True

    def __init__(
        self,
        n_features: int,
        in_dim: int | None = None,
        out_dim: int | None = None,
        bond_dim: int | None = None,
        tensor: Tensor | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        single(in_dim=in_dim, out_dim=out_dim, bond_dim=bond_dim)
        cores = None if tensor is None else repeated(tensor, n_features, 4)
        super().__init__(n_features, in_dim, out_dim, bond_dim, "pbc", cores, *args, **options)
