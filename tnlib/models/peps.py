"""Projected entangled pair states: grids of cores."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from tnlib.arguments import saved
from tnlib.errors import check_choice
from tnlib.graph import Edge, Node, ParamNode
from tnlib.graph.node import Device
from tnlib.models.chain import Boundary, check_boundary
from tnlib.models.contractions import product, zipped
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.models.raw_inputs import EmbeddingLike, as_embedding
from tnlib.models.starts import InputSummary, noise
from tnlib.sizes import MOST_SITES, Sizes, check_total, pair, positive

GridSide = Literal["up", "down", "left", "right"]
_NOISE = 0.1


class PEPS(EmbeddedNetwork):
    """A grid, from ``(*batch, n_rows * n_cols, in_dim)`` in row order to one number per sample.

    A core has the axes ``input``, ``left``, ``right``, ``up`` and ``down``, less those at an open
    border. ``grid`` holds the nodes, row by row.

    Args:
        n_rows: The number of rows.
        n_cols: The number of columns.
        in_dim: The size of each input's vector.
        bond_dim: The size of the horizontal bonds, and of the vertical ones.
        boundary: ``"obc"`` or ``"pbc"`` for the top and bottom, and for the left and right.
        n_batches: See ``MPS``, also for the remaining arguments.

    Example:
        >>> import torch, tnlib as tn
        >>> tn.models.PEPS(n_rows=3, n_cols=3, in_dim=2, bond_dim=2)(torch.rand(8, 9, 2)).shape
        torch.Size([8])
    """

    saved_arguments = saved(
        "n_rows", "n_cols", "in_dim", "bond_dim", "boundary", "n_batches", "embedding", "packed"
    )

    def __init__(
        self,
        n_rows: int,
        n_cols: int,
        in_dim: int,
        bond_dim: Sizes,
        boundary: Boundary | Sequence[Boundary] = ("obc", "obc"),
        n_batches: int = 1,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        embedding: EmbeddingLike | None = None,
        packed: bool = True,
    ) -> None:
        super().__init__("peps", n_batches, as_embedding(embedding, positive("in_dim", in_dim)))
        self.n_rows, self.n_cols = positive("n_rows", n_rows), positive("n_cols", n_cols)
        self.in_dim, self.bond_dim = positive("in_dim", in_dim), list(pair("bond_dim", bond_dim))
        both = [boundary, boundary] if isinstance(boundary, str) else boundary
        self.boundary = list(map(check_boundary, both))
        if len(self.boundary) != 2:
            raise ValueError(f"boundary must have two entries, got {boundary}")
        self.n_inputs = positive("n_rows * n_cols", n_rows * n_cols, MOST_SITES)
        check_total(self.n_inputs * in_dim * math.prod(self.bond_dim) ** 2)
        self._check_embedding([in_dim] * self.n_inputs)
        self.grid = [[self._site(i, j) for j in range(n_cols)] for i in range(n_rows)]
        for i, row in enumerate(self.grid):
            for j, node in enumerate(row):
                if "right" in node.axes_names:
                    node["right"] ^ row[(j + 1) % n_cols]["left"]
                if "down" in node.axes_names:
                    node["down"] ^ self.grid[(i + 1) % n_rows][j]["up"]
        self._init_default(torch.empty(0, device=device, dtype=dtype), packed)

    def _default_cores(self, inputs: InputSummary, like: Tensor) -> dict[Node, Tensor]:
        """Return cores that are 1 for every input while all bonds are at 0, and noise elsewhere."""
        cores, nodes = {}, [node for row in self.grid for node in row]
        for position, node in enumerate(nodes[: 1 if self._is_uniform else None]):
            cores[node] = noise(node.shape, _NOISE / math.sqrt(max(node.shape)), like)
            cores[node].view(self.in_dim, -1)[:, 0] = inputs.at(position).neutral_of(self.in_dim)
        return cores

    def _site(self, i: int, j: int) -> Node:
        across, along = self.bond_dim
        wraps_down, wraps_right = [it == "pbc" for it in self.boundary]
        axes = {
            "input": self.in_dim,
            "left": across * (wraps_right or j > 0),
            "right": across * (wraps_right or j < self.n_cols - 1),
            "up": along * (wraps_down or i > 0),
            "down": along * (wraps_down or i < self.n_rows - 1),
        }
        present = {name: size for name, size in axes.items() if size}
        return ParamNode(list(present.values()), list(present), f"grid_env_node_({i},{j})", self)

    @property
    def suggested_lr(self) -> float:
        """The peak rate for ``fit``. Changes to all cores add up, so it falls with their number."""
        return min(1e-2, 0.3 / self.n_inputs)

    def _input_edges(self) -> list[Edge]:
        return [node["input"] for row in self.grid for node in row]

    def contract(
        self, from_side: GridSide = "up", max_bond: int = 32, inline: bool = False
    ) -> Node:
        """Return ``(*batch,)``, absorbing one line of the grid after another.

        Args:
            from_side: Where to start: ``"up"``, ``"down"``, ``"left"`` or ``"right"``.
            max_bond: The largest bond of the absorbed part. If that can lose nothing, the grid is
                contracted exactly, with no SVD. Otherwise the result is an approximation.
            inline: Accepted and ignored.
        """
        check_choice("from_side", from_side, GridSide)
        data, by_rows = iter(self._inputs()), from_side in ("up", "down")
        lines = [[product([node @ next(data)]) for node in row] for row in self.grid]
        lines = lines if by_rows else [list(column) for column in zip(*lines, strict=True)]
        lines = lines[::-1] if from_side in ("down", "right") else lines
        n_open = len(lines[0]) * (1 + (self.boundary[not by_rows] == "pbc"))
        is_exact = self.bond_dim[by_rows] ** n_open <= positive("max_bond", max_bond) ** 2
        if len(lines) < 3:
            return zipped(*lines)
        if is_exact:
            return product([node for line in lines for node in line])
        edge = lines[0]
        for number, line in enumerate(lines[1:-1]):
            step = -1 if number % 2 else 1  # Going back over isometries keeps the truncation sound.
            edge = _absorbed(edge[::step], line[::step], max_bond)[::step]
        return zipped(edge, lines[-1])

    def extra_repr(self) -> str:
        return (
            f"grid={self.n_rows}x{self.n_cols}, in_dim={self.in_dim}, bond_dim={self.bond_dim}, "
            f"boundary={self.boundary}, {super().extra_repr()}"
        )


def _absorbed(edge: Sequence[Node], line: Sequence[Node], max_bond: int) -> list[Node]:
    """Multiply a line into the edge of the absorbed part, splitting off one site at a time."""
    result, carried = list[Node](), list[Node]()
    for i in range(len(line) - 1):
        block = product([*carried, edge[i], line[i]])
        rest = (*edge[i + 1 :], *line[i + 1 :])
        ahead = {axis for node in rest for axis, _ in block.is_connected_to(node)}
        onward = [axis for axis in block.axes if axis in ahead]
        behind = [axis for axis in block.axes if axis not in ahead and not axis.is_batch()]
        site, *carried = block.split(behind, onward, side="right", rank=max_bond)
        result.append(site)
    return [*result, product([*carried, edge[-1], line[-1]])]


class UPEPS(PEPS):
    """A periodic ``PEPS`` with the same core at every site."""

    saved_arguments = saved(PEPS.saved_arguments, boundary=None)
    _is_uniform = True

    def __init__(
        self, n_rows: int, n_cols: int, in_dim: int, bond_dim: Sizes, *args: Any, **options: Any
    ) -> None:
        super().__init__(n_rows, n_cols, in_dim, bond_dim, ("pbc", "pbc"), *args, **options)
