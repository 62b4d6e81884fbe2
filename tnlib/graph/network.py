"""Tensor networks as torch modules."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tnlib.compiler.ir import BATCH
from tnlib.graph import inputs, replay
from tnlib.graph.edge import Edge
from tnlib.graph.node import Node
from tnlib.graph.recorder import recording_lock
from tnlib.graph.registry import NodeRegistry
from tnlib.graph.storage import as_parameter
from tnlib.modules import in_mode
from tnlib.runtime.explain import explain
from tnlib.sizes import readable_bytes

Network = TypeVar("Network", bound="TensorNetwork")


class TensorNetwork(NodeRegistry):
    """A module made of nodes.

    A subclass creates its nodes in ``__init__``, and overrides ``set_data_nodes`` and
    ``contract``. Calling it records ``contract`` once, on shapes, plans the cheapest way to the
    same result, and from then on replays that plan.

    Attributes:
        memory_budget: The most bytes for one temporary. A larger batch runs in parts, and a
            contraction that cannot be divided raises ``MemoryError`` before it allocates.
    """

    memory_budget: int = 16 * 10**9

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.__dict__["name"] = name or type(self).__name__.lower()

    def _like(self) -> Tensor:
        """Return a tensor with the dtype and device of the first node that has one."""
        for node in self._nodes.values():
            if node._storage is not None:
                return self._whole(node._storage.key)
        return next(self.parameters(), torch.empty(0))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the nodes. A subclass may assign an attribute of its own by this name."""
        return self.__dict__["dtype"] if "dtype" in self.__dict__ else self._like().dtype

    @dtype.setter
    def dtype(self, value: torch.dtype) -> None:
        self.__dict__["dtype"] = value

    @property
    def device(self) -> torch.device:
        """The device of the nodes. A subclass may assign an attribute of its own by this name."""
        return self.__dict__["device"] if "device" in self.__dict__ else self._like().device

    @device.setter
    def device(self, value: torch.device) -> None:
        self.__dict__["device"] = value

    def set_data_nodes(self, input_edges: Sequence[Edge] = (), num_batch_edges: int = 1) -> None:
        """Connect a data node, with the axes ``(*batch, feature)``, to each of ``input_edges``.

        Override it without arguments, and the first call of the network runs it.
        """
        if self._data_nodes:
            raise ValueError("the network has data nodes already; call unset_data_nodes() first")
        if not input_edges:
            raise ValueError(
                f"{type(self).__name__} has no data nodes; call set_data_nodes(input_edges), "
                "or override that method"
            )
        if len(set(input_edges)) < len(input_edges) or not all(
            edge.is_dangling() and edge.node1.network is self for edge in input_edges
        ):
            raise ValueError("input_edges must be distinct dangling edges of this network")
        batch = ["batch"] * num_batch_edges
        for i, edge in enumerate(input_edges):
            shape = (*[1] * num_batch_edges, edge.size())
            node = Node(shape, (*batch, "feature"), f"data_{i}", self, data=True)
            edge._port.join(node._ports[-1])

    def unset_data_nodes(self) -> None:
        """Delete the data nodes."""
        for node in list(self._data_nodes.values()):
            self.delete_node(node)

    def ensure_data_nodes(self) -> None:
        """Call ``set_data_nodes()``, unless there are data nodes already."""
        with recording_lock:
            if not self._data_nodes:
                self.set_data_nodes()

    def add_data(self, data: inputs.Data) -> None:
        """Store an input in the data nodes, to contract them step by step.

        Args:
            data: A tensor of shape ``(*batch, n_inputs, feature)``, or a tensor for each node.
        """
        if inputs.capture(self, data):
            return
        self.ensure_data_nodes()
        nodes, tensors = list(self._data_nodes.values()), inputs.as_tensors(data)
        axis = inputs.site_axis(nodes, [t.shape for t in tensors], not isinstance(data, Tensor))
        self._hold_data(tensors if axis is None else tensors[0].unbind(axis))

    def _hold_data(self, tensors: Sequence[Tensor]) -> None:
        """Put a tensor into each data node, unchecked."""
        for node, tensor in zip(self._data_nodes.values(), tensors, strict=True):
            node._value = tensor

    def contract(self, *args: Any, **options: Any) -> Node:
        """Return the network's result as a node. Subclasses write this."""
        raise NotImplementedError(f"{type(self).__name__} does not define contract()")

    def _call(self, data: Any, method: str, args: Any, options: Any) -> replay.Call:
        if data is None:
            return replay.Call(self, [], False, method, args, options)
        if not self._data_nodes:
            ensure = TensorNetwork.ensure_data_nodes
            (torch.compiler.disable(ensure) if torch.compiler.is_compiling() else ensure)(self)
        if type(self).add_data is not TensorNetwork.add_data:
            data = self._through_add_data(data)
        tensors = inputs.as_tensors(data)
        if len(tensors) != 1:
            inputs.check_batches(list(self._data_nodes.values()), tensors)
        return replay.Call(self, tensors, not isinstance(data, Tensor), method, args, options)

    def _through_add_data(self, data: Any) -> inputs.Data:
        with inputs.capturing() as found:
            self.add_data(data)
        if self in found:
            return found[self]
        return [node._required(found.get(node)) for node in self._data_nodes.values()]

    def _replay(self, method: str, data: Any = None, *args: Any, **options: Any) -> Tensor:
        """Run a method that returns a node, through its plan."""
        return replay.run(self._call(data, method, args, options))

    def forward(self, data: inputs.Data | None = None, *args: Any, **options: Any) -> Tensor:
        """Contract the network with ``data``. Other arguments go to ``contract``."""
        return self._replay("contract", data, *args, **options)

    def trace(self, example: Any = None, *args: Any, **options: Any) -> None:
        """Plan and compile now what the first call would. Any batch size may follow."""
        training = self.training
        with torch.no_grad(), in_mode(self, False):  # Batch norm must learn nothing from this.
            self.training = training
            self(example, *args, **options)

    def reset(self) -> None:
        """Forget the plans, and any input that ``add_data`` stored. Parameters stay as they are."""
        for node in self._data_nodes.values():
            node._value = None
        self._changed()

    def _example(self) -> Any:
        """Return a blank input with the shapes that the data nodes have."""
        if type(self).set_data_nodes is not TensorNetwork.set_data_nodes:
            self.ensure_data_nodes()
        like = next(self.parameters(), torch.empty(0))
        blanks = [like.new_zeros(node.shape) for node in self._data_nodes.values()]
        if len(blanks) < 2 or len({blank.shape for blank in blanks}) > 1:
            return blanks or None
        return torch.stack(blanks, inputs.n_batch_axes(next(iter(self._data_nodes.values()))))

    def explain(self, *args: Any, batch_size: int = BATCH, **options: Any) -> "Explanation":
        """Describe the plan of a call: its steps, kernels, arithmetic and largest temporary.

        Args:
            args: Passed to ``contract``.
            batch_size: The batch for which to count.
            options: Passed to ``contract``.
        """
        return self._explain("contract", self._example(), batch_size, *args, **options)

    def _explain(
        self, method: str, data: Any, batch_size: int, *args: Any, **options: Any
    ) -> "Explanation":
        tensors = [] if data is None else inputs.as_tensors(data)
        call = replay.Call(self, tensors, isinstance(data, list), method, args, options)
        recording, operands = replay.recording_for(call)
        max_elements = self.memory_budget // operands[0].element_size()
        return Explanation(explain(recording.executable, operands, int(batch_size), max_elements))

    def check_budget(self, n_bytes: int) -> None:
        """Raise ``MemoryError`` if a temporary of this size would exceed ``memory_budget``."""
        if n_bytes > self.memory_budget:
            raise MemoryError(self._over_budget(readable_bytes(n_bytes)))

    def _over_budget(self, needed: str) -> str:
        return (
            f"this contraction needs a temporary of {needed}, but memory_budget is "
            f"{readable_bytes(self.memory_budget)}; raise it, or make the network or batch smaller"
        )

    def copy(self: Network, share_tensors: bool = False) -> Network:
        """Return a deep copy, or one that has the very same parameters and buffers."""
        shared = [*map(as_parameter, self.parameters()), *self.buffers()] if share_tensors else []
        return copy.deepcopy(self, {id(tensor): tensor for tensor in shared})

    def parameterize(self: Network, set_param: bool = True, override: bool = False) -> Network:
        """Make all leaves parameters, or with False none, in a copy unless ``override`` is set."""
        network = self if override else self.copy()
        for node in network.leaf_nodes.values():
            node.parameterize(set_param)
        return network


class Explanation(str):
    """Text that shows without quotes at a prompt or in a notebook."""

    __repr__ = str.__str__
