"""Large arrays that are declared through their factors, and need never be formed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, count

from tnlib.compiler import ops
from tnlib.compiler.passes.strategies import BATCH_LABEL
from tnlib.errors import ShapeError
from tnlib.graph.axes import Port, is_batch
from tnlib.graph.edge import Edge
from tnlib.graph.node import Node
from tnlib.graph.recorder import Value, apply


@dataclass(frozen=True)
class Block:
    """The contraction of some nodes over their bonds, flattened.

    Attributes:
        nodes: The factors. One without bonds may occur several times.
        edges: The open edges in row-major order. By default, as they occur on the nodes.
    """

    nodes: Sequence[Node]
    edges: Sequence[Edge] | None = None

    def _lowered(self, operands: dict[Node, int]) -> ops.FactorBlock:
        fresh, inputs, dangling = count(), [], []
        ports = {port for node in self.nodes for port in node._ports}
        labels: dict[Port | None, int] = {}
        for node in self.nodes:
            for port, name in zip(node._ports, node._base_names, strict=True):
                if is_batch(name):
                    labels[port] = BATCH_LABEL
                elif port.partner in ports:
                    labels[port] = labels[port.partner] if port.partner in labels else next(fresh)
                else:
                    labels[port] = next(fresh)
                    dangling.append(labels[port])
            inputs.append(tuple(labels[port] for port in node._ports))
        edges = self.edges
        output = dangling if edges is None else [labels.get(edge._port, -2) for edge in edges]
        if sorted(output) != sorted(dangling):
            raise ValueError(f"the edges must be the open edges of {self.nodes}, got {self.edges}")
        positions = tuple(operands.setdefault(node, len(operands)) for node in self.nodes)
        return ops.FactorBlock(positions, tuple(inputs), tuple(output))

    def numel(self) -> int:
        """Return the number of entries, without the batch."""
        block = self._lowered({})
        shapes = [size for node in self.nodes for size in node._sizes()]
        sizes = dict(zip(chain(*block.inputs), shapes, strict=True))
        return math.prod(sizes[label] for label in block.output)


@dataclass(frozen=True)
class Factorized:
    """A matrix made of blocks side by side.

    Attributes:
        blocks: Each is reshaped to ``n_rows`` rows.
        n_rows: The number of rows. None stands for features: a row for each sample, where each
            block is an outer product of nodes with the axes ``(batch, feature)``.

    Example:
        >>> import torch
        >>> x = Node(axes_names=("batch", "feature"), tensor=torch.tensor([[1.0, 2.0]]))
        >>> features = Factorized([Block([x]), Block([x, x])])
        >>> features.to_dense().tensor
        tensor([[1., 2., 1., 2., 2., 4.]])
        >>> weight = Factorized([Block([Node(tensor=torch.ones(2)), Node(tensor=torch.ones(3))])], 1)
        >>> (weight @ features).tensor
        tensor([[12.]])
    """

    blocks: Sequence[Block]
    n_rows: int | None = None

    @property
    def n_columns(self) -> int:
        """The length of a row."""
        return sum(block.numel() for block in self.blocks) // (self.n_rows or 1)

    def _result(self, value: Value, names: tuple[str, str]) -> Node:
        return self.blocks[0].nodes[0]._result("factorized", value, names, (Port(), Port()))

    def to_dense(self) -> Node:
        """Form the matrix, with the axes ``(output, feature)`` or ``(batch, feature)``."""
        operands: dict[Node, int] = {}
        blocks = tuple(block._lowered(operands) for block in self.blocks)
        (value,) = apply(ops.Densify(self.n_rows, blocks), [node._operand() for node in operands])
        return self._result(value, ("batch" if self.n_rows is None else "output", "feature"))

    def __matmul__(self, features: "Factorized") -> Node:
        """Return this matrix times each sample's features, with the axes ``(batch, output)``."""
        nodes = [node for block in features.blocks for node in block.nodes]
        if self.n_rows is None or any(
            node.rank != 2 or not is_batch(node._base_names[0]) for node in nodes
        ):
            raise ValueError(
                "@ takes a matrix with n_rows, then features made of (batch, feature) nodes"
            )
        if self.n_columns != features.n_columns or any(
            block.numel() % self.n_rows for block in self.blocks
        ):
            raise ShapeError(
                f"expected a weight of {self.n_rows} x {features.n_columns} entries, got blocks of "
                f"{[block.numel() for block in self.blocks]}"
            )
        operands: dict[Node, int] = {}
        blocks = tuple(block._lowered(operands).operands for block in features.blocks)
        weights = tuple(block._lowered(operands) for block in self.blocks)
        op = ops.FactorizedProduct(self.n_rows, weights, blocks)
        (value,) = apply(op, [node._operand() for node in operands])
        return self._result(value, (nodes[0]._base_names[0], "output"))

    def through_layer_norm(self, linear: Callable[["Factorized"], Node]) -> Node:
        """Apply a linear map to the layer norm of these features, without forming them.

        Args:
            linear: From features like these to a node with the axes ``(batch, output)``.
        """
        nodes: dict[Node, int] = {}
        blocks = tuple(block._lowered(nodes).operands for block in self.blocks)
        factors = [node._operand() for node in nodes]
        longer = [
            self._result(apply(ops.AppendOnes(), [it])[0], ("batch", "feature")) for it in factors
        ]
        outputs = linear(Factorized([Block([longer[i] for i in block]) for block in blocks]))
        op = ops.LayerNorm(tuple(factor.shape[1] for factor in factors), blocks)
        joined = apply(ops.Concatenate(1), factors) if len(factors) > 1 else factors
        return self._result(apply(op, [outputs._operand(), *joined])[0], ("batch", "output"))
