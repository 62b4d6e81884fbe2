"""Tensor networks as torch modules."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tnlib import runtime
from tnlib.compiler.ir import BATCH
from tnlib.graph import hyperedges, inputs
from tnlib.graph.axes import Axis
from tnlib.graph.edge import Edge
from tnlib.graph.inputs import Data
from tnlib.graph.recorder import recorder, recording_lock, refuse_while_recording
from tnlib.graph.replay import Recording, program_of, recording_for
from tnlib.graph.storage import SHAPES, Slot, Storage, as_parameter, attribute, key_for, retire
from tnlib.modules import in_mode
from tnlib.runtime.explain import explain
from tnlib.sizes import readable_bytes

if TYPE_CHECKING:
    from tnlib.graph.node import Node

_revisions = count()


class TensorNetwork(nn.Module):
    """A module made of nodes.

    A subclass creates its nodes in ``__init__``, and overrides ``set_data_nodes`` and
    ``contract``. Calling it records ``contract`` once, on shapes, plans the cheapest way to the
    same result, and from then on replays that plan.

    Attributes:
        memory_budget: The most bytes for one temporary. A larger batch runs in parts, and a
            contraction that cannot be divided raises ``MemoryError`` before it allocates.
    """

    memory_budget: int = 16 * 10**9
    _storage: Storage
    _nodes: dict[str, Node]  # Leaves and data nodes. Results of operations are not listed.
    _data_nodes: dict[str, Node]
    _repeats: dict[str, int]  # The next number for each name that is repeated.
    _recordings: dict[object, Recording]
    _revision: int

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.__dict__.update(_storage=Storage(self), _nodes={}, _data_nodes={}, _repeats={})
        self.__dict__["name"] = name or type(self).__name__.lower()
        self._changed()

    def _changed(self) -> None:
        """Forget the plans, here and in any network that was given this one as an argument."""
        self.__dict__.update(_recordings={}, _revision=next(_revisions))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name not in ("training", "_is_torch_compile") and not recorder():
            self._changed()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        def kinds() -> list[object]:
            return [(it.dtype, it.device) for it in (*self.parameters(), *self.buffers())]

        before = kinds()
        super()._apply(fn, recurse)
        if kinds() != before:  # contract() may have asked a node for these.
            self._changed()
        return self

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_recordings": {}}

    def __setstate__(self, values: dict[str, object]) -> None:
        super().__setstate__(values)
        self._changed()

    def _like(self) -> Tensor:
        """Return a tensor with the dtype and device of the first node that has one."""
        for node in self._nodes.values():
            if node._slot.key:
                return attribute(self, node._slot.key)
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

    @property
    def nodes(self) -> dict[str, Node]:
        """The leaf and data nodes, by name."""
        return dict(self._nodes)

    @property
    def nodes_names(self) -> list[str]:
        """The names of the leaf and data nodes."""
        return list(self._nodes)

    @property
    def leaf_nodes(self) -> dict[str, Node]:
        """The nodes whose tensors the network stores."""
        return {name: node for name, node in self._nodes.items() if node.is_leaf()}

    @property
    def data_nodes(self) -> dict[str, Node]:
        """The nodes that receive the input, in its order."""
        return dict(self._data_nodes)

    @property
    def edges(self) -> list[Edge]:
        """The dangling edges of the leaf nodes."""
        edges = (edge for node in self.leaf_nodes.values() for edge in node.edges)
        return [edge for edge in edges if edge.is_dangling() and not edge.is_batch()]

    def bonds(self) -> list[Edge]:
        """Return the bonds between parameter nodes that share their tensors with no other."""
        nodes = [node for node in self._nodes.values() if node.is_parameter() and node._slot.key]
        own = dict.fromkeys(node for node in nodes if not node.shares_tensor())
        return [
            node[axis]
            for node in own
            for axis, port in enumerate(node._ports)
            if port.is_first and port.partner and port.partner.owner in own
        ]

    def hyperedges(self) -> list[list[Axis]]:
        """Return the groups of parameter axes that share a summed index, such as a CP rank.

        They are found by tracing ``contract()`` without arguments, in eval mode. A network that
        cannot be traced so has none, unless it overrides this. Pruning resizes each group as one.
        """
        if type(self).contract.__module__.startswith("tnlib.") or recorder():
            return []  # Built-in models have none, and tracing a long one takes time.
        with recording_lock, in_mode(self, False):
            had_data_nodes = bool(self._data_nodes)
            try:
                traced = program_of(self, self._example())
            except Exception:  # It is the user's code, and may never have been meant for this call.
                return []
            finally:
                if not had_data_nodes:
                    self.unset_data_nodes()
        return hyperedges.find(*traced)

    def __getitem__(self, name: str) -> Node:
        if name not in self._nodes:
            raise KeyError(f"no node is named {name!r}; there are {list(self._nodes)[:20]}")
        return self._nodes[name]

    def delete_node(self, node: Node) -> None:
        """Disconnect a node, and remove it with its tensor."""
        if self._nodes.get(node.name) is not node:
            raise ValueError(f"node {node.name!r} is not a leaf or data node of this network")
        node.disconnect()
        self._remove(node)

    def _add(self, node: Node, name: str) -> None:
        """Register a node. Nodes that are given the same name are numbered."""
        if name in self._nodes and name not in self._repeats:
            self._rename(self._nodes[name], self._numbered(name))
        node._name, node._network = self._numbered(name) if name in self._repeats else name, self
        self._nodes[node._name] = node
        if node.is_data():
            self._data_nodes[node._name] = node
        self._changed()

    def _numbered(self, name: str) -> str:
        number = self._repeats.get(name, 0)
        while f"{name}_{number}" in self._nodes:
            number += 1
        self._repeats[name] = number + 1
        return f"{name}_{number}"

    def _rename(self, node: Node, name: str) -> None:
        if name != node._name and name in self._nodes:
            name = self._numbered(name)
        for table in ("_nodes", "_data_nodes"):
            members = self.__dict__[table].items()
            self.__dict__[table] = {name if it is node else key: it for key, it in members}
        is_named_for_it, node._name = node._slot.key == key_for(node), name
        if is_named_for_it:
            self._storage.put(node, self._storage.take(node._slot))
        self._changed()

    def _remove(self, node: Node) -> None:
        refuse_while_recording("removing a node")
        self._storage.release(node)
        del self._nodes[node._name]
        self._data_nodes.pop(node._name, None)

    def _receive(self, nodes: Iterable[Node]) -> None:
        """Move nodes here from other networks. Their parameters stay the same objects."""
        arrived: dict[Slot, Slot] = {}
        for node in nodes:
            source, slot, tensor = node.network._storage, node._slot, None
            if slot.piece:
                source.unpack()
            if slot.key:
                tensor = source.whole(slot) if node.shares_tensor() else source.take(slot)
            node.network._remove(node)
            self._add(node, node._base_name)
            if arrived.setdefault(slot, node._slot) is not node._slot:
                node._slot = arrived[slot]
                node._slot.n_nodes += 1
            elif tensor is not None:
                self._storage.put(node, tensor)

    def init_tensors(self, tensors: Mapping[Node, Tensor | Node], packed: bool) -> None:
        """Fill a new network's empty parameter nodes at once, unchecked, and perhaps pack them.

        A node that maps to another node shares that one's tensor.
        """
        own = {node: tensor for node, tensor in tensors.items() if isinstance(tensor, Tensor)}
        if packed:
            self._storage.pack({node._slot: tensor for node, tensor in own.items()})
        for node, source in tensors.items():
            if not isinstance(source, Tensor):
                node.set_tensor_from(source)
            elif not packed:
                self._storage.put(node, as_parameter(source))
        self._changed()

    @contextmanager
    def rewiring(self) -> Iterator[None]:
        """Remove all nodes, for the block to add new ones. If it raises, the old ones come back."""
        before, keys = dict(vars(self)), {slot.key for slot in self._storage.owners()}
        if keys - self._parameters.keys() - self._buffers.keys():
            raise ValueError("masked or parametrized weights cannot take other nodes")
        for table in ("_parameters", "_buffers"):
            vars(self)[table] = {key: it for key, it in before[table].items() if key not in keys}
        vars(self).update(_storage=Storage(self), _nodes={}, _data_nodes={}, _repeats={})
        try:
            yield
        except BaseException:
            vars(self).clear()
            vars(self).update(before)
            raise
        for key in keys:
            retire(before["_parameters"].get(key))
        self._changed()

    def read_tensors(self, nodes: Iterable[Node]) -> list[Tensor]:
        """Return the tensors of many leaf nodes, faster than one by one."""
        refuse_while_recording("reading a tensor")
        nodes = list(nodes)
        tensors = self._storage.read_all([node._filled_slot() for node in nodes])
        pairs = zip(nodes, tensors, strict=True)
        return [node.require_tensor() if node._slot.ties else tensor for node, tensor in pairs]

    def replace_tensors(self, tensors: Mapping[Node, Tensor]) -> None:
        """Give many leaf nodes new tensors at once. The sizes of the bonds among them may change.

        So may those of hyperedges, whose copy nodes follow. An optimizer that holds a replaced
        parameter raises at its next step.
        """
        refuse_while_recording("setting a tensor")
        by_slot = {node._filled_slot(): tensor for node, tensor in tensors.items()}
        shapes = {slot: tensor.shape for slot, tensor in by_slot.items()}
        by_slot = self._storage.resized_copies(shapes) | by_slot
        self._storage.check_shapes({slot: tensor.shape for slot, tensor in by_slot.items()})
        self._storage.replace(by_slot)
        self._changed()

    def pack(self) -> None:
        """Store all parameter nodes end to end in a few flat parameters.

        Optimizers then see a few tensors instead of one for each node, and kernels read the cores
        in place. Freezing, deleting or moving a single node unpacks the network again.
        """
        slots = self._storage.parameter_slots()
        self._storage.pack(dict(zip(slots, self._storage.read_all(slots), strict=True)))
        self._changed()

    def unpack(self) -> None:
        """Give each parameter node a parameter of its own."""
        self._storage.unpack()

    @property
    def packed(self) -> bool:
        """Whether parameter nodes lie in flat parameters; see ``pack``."""
        return bool(self._storage.shards)

    def _has_all_tensors(self, state_dict: Mapping[str, Tensor], prefix: str) -> bool:
        """Return whether a state dict has the tensor of every node, packed or not."""
        keys = (prefix + key_for(node) for node in self._storage.owners().values())
        return prefix + SHAPES in state_dict or all(key in state_dict for key in keys)

    def _tells_its_nodes(
        self, state_dict: Mapping[str, Tensor], prefix: str, is_whole: bool
    ) -> bool:
        """Return whether a state dict is that of a network, and not only some of its parameters."""
        keys = (prefix + key_for(node) for node in self._nodes.values())
        return prefix + SHAPES in state_dict or (
            is_whole and any(key in state_dict for key in keys)
        )

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        self._storage.save(state, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        try:
            self._storage.adapt(state_dict, prefix)
        except ValueError as error:
            rest[-1].append(str(error))
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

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
            node = edge.node1._data_node(shape, (*batch, "feature"), f"data_{i}")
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

    def add_data(self, data: Data) -> None:
        """Store an input in the data nodes, to contract them step by step.

        It is a tensor of shape ``(*batch, n_inputs, feature)``, or a tensor for each node.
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

    def _replay(
        self, method: str, data: Data | None = None, /, *args: object, **options: object
    ) -> Tensor:
        """Run a method that returns a node, through its plan."""
        if data is not None:
            if not self._data_nodes and torch.compiler.is_exporting():
                self.ensure_data_nodes()
                try:
                    return self._replay(method, data, *args, **options)
                finally:  # Exporting puts the module's attributes back, but would leave edges joined.
                    self.unset_data_nodes()
            if not self._data_nodes:
                ensure = TensorNetwork.ensure_data_nodes
                (torch.compiler.disable(ensure) if torch.compiler.is_compiling() else ensure)(self)
            if type(self).add_data is not TensorNetwork.add_data:
                data = self._through_add_data(data)
        recording, operands = recording_for(self, method, data, args, options)
        executable, itemsize = recording.executable, operands[0].element_size()
        plan, max_elements = executable.plan, self.memory_budget // itemsize
        largest, n_data = plan.largest_per_sample, recording.n_data
        for axis in recording.batch_axes:
            largest *= operands[0].shape[axis]
        if plan.largest_fixed <= max_elements and _is_within(largest, max_elements):
            return runtime.run(executable, operands, max_elements)
        self.check_budget(plan.largest_fixed * itemsize)
        return self._within_budget(
            lambda *rows: runtime.run(executable, [*rows, *operands[n_data:]], max_elements),
            operands[:n_data],
            largest * itemsize,
            partial(plan.is_separable, n_data),
        )

    def _through_add_data(self, data: Data) -> Data:
        with inputs.capturing() as found:
            self.add_data(data)
        if self in found:
            return found[self]
        return [node._required(found.get(node)) for node in self._data_nodes.values()]

    def _within_budget(
        self,
        function: Callable[..., Tensor],
        data: Sequence[Tensor],
        n_bytes: int,
        is_separable: Callable[[], bool],
    ) -> Tensor:
        """Return ``function(*data)``, whose largest temporary has ``n_bytes``.

        If that exceeds the budget and the rows of ``data`` are independent, they run in parts,
        and backward computes each part again.
        """
        if _is_within(n_bytes, self.memory_budget):
            return function(*data)
        row_bytes = n_bytes // data[0].shape[0] if is_separable() else n_bytes
        self.check_budget(row_bytes)
        if torch.is_grad_enabled():
            # A CUDA graph cannot read the generator's state, and tnlib's own modules draw nothing.
            is_random = not all(type(it).__module__.startswith("tnlib.") for it in self.modules())
            function = partial(
                checkpoint, function, use_reentrant=False, preserve_rng_state=is_random
            )
        parts = [tensor.split(self.memory_budget // row_bytes) for tensor in data]
        return torch.cat([function(*part) for part in zip(*parts, strict=True)])

    def forward(self, data: Data | None = None, *args: Any, **options: Any) -> Tensor:
        """Contract with ``data``, shaped as for ``add_data``. Other arguments go to ``contract``."""
        return self._replay("contract", data, *args, **options)

    def trace(self, example: object = None, *args: object, **options: object) -> None:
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

    def _example(self) -> Data | None:
        """Return a blank input with the shapes that the data nodes have."""
        if type(self).set_data_nodes is not TensorNetwork.set_data_nodes:
            self.ensure_data_nodes()
        like = next(self.parameters(), torch.empty(0))
        blanks = [like.new_zeros(node.shape) for node in self._data_nodes.values()]
        if len(blanks) < 2 or len({blank.shape for blank in blanks}) > 1:
            return blanks or None
        return torch.stack(blanks, inputs.n_batch_axes(next(iter(self._data_nodes.values()))))

    def contract_example(self) -> Tensor:
        """Return the result of ``contract()`` for one sample of random input."""
        blanks = self._example()
        data = None if blanks is None else [torch.rand_like(it) for it in inputs.as_tensors(blanks)]
        return self._replay("contract", data[0] if data and isinstance(blanks, Tensor) else data)

    def explain(self, *args: object, batch_size: int = BATCH, **options: object) -> Explanation:
        """Describe the plan of a call: its steps, kernels, arithmetic and largest temporary.

        It counts for ``batch_size`` samples. Other arguments go to ``contract``.
        """
        return self._explain("contract", self._example(), batch_size, *args, **options)

    def _explain(
        self, method: str, data: Data | None, batch_size: int, /, *args: object, **options: object
    ) -> Explanation:
        recording, operands = recording_for(self, method, data, args, options)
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

    def copy(self, share_tensors: bool = False) -> Self:
        """Return a deep copy, or one that has the very same parameters and buffers."""
        shared = [*map(as_parameter, self.parameters()), *self.buffers()] if share_tensors else []
        return copy.deepcopy(self, {id(tensor): tensor for tensor in shared})

    def parameterize(self, set_param: bool = True, override: bool = False) -> Self:
        """Make all leaves parameters, or with False none, in a copy unless ``override`` is set."""
        network = self if override else self.copy()
        for node in network.leaf_nodes.values():
            node.parameterize(set_param)
        return network


def _is_within(size: int, limit: int) -> bool:
    """An exported graph takes any batch whole. Asking about its size would restrict it."""
    return (torch.compiler.is_exporting() and isinstance(size, torch.SymInt)) or size <= limit


class Explanation(str):
    """Text that shows without quotes at a prompt or in a notebook."""

    __repr__ = str.__str__
