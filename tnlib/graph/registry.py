"""The structure of a network: which nodes it has, and their names."""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tnlib.graph import state
from tnlib.graph.recorder import recorder, refuse_while_recording
from tnlib.graph.storage import Storage, TensorStore, as_parameter, key_for, retire

if TYPE_CHECKING:
    from tnlib.graph.edge import Edge
    from tnlib.graph.node import Node

_revisions = count()


class NodeRegistry(TensorStore):
    """The leaf and data nodes of a network. Results of operations belong to no registry."""

    _nodes: dict[str, "Node"]
    _data_nodes: dict[str, "Node"]
    _repeats: dict[str, int]
    _recordings: dict[Any, Any]
    _revision: int

    def __init__(self) -> None:
        super().__init__()
        self.__dict__.update(_nodes={}, _data_nodes={}, _repeats={})
        self._changed()

    def _changed(self) -> None:
        """Forget the plans, here and in any network that was given this one as an argument."""
        self.__dict__.update(_recordings={}, _revision=next(_revisions))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name not in ("training", "_is_torch_compile") and not recorder():
            self._changed()

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        def kinds() -> list[Any]:
            return [(it.dtype, it.device) for it in (*self.parameters(), *self.buffers())]

        before = kinds()
        super()._apply(fn, recurse)
        if kinds() != before:  # contract() may have asked a node for these.
            self._changed()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_recordings": {}}

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)
        self._changed()

    @property
    def nodes(self) -> dict[str, "Node"]:
        """The leaf and data nodes, by name."""
        return dict(self._nodes)

    @property
    def nodes_names(self) -> list[str]:
        return list(self._nodes)

    @property
    def leaf_nodes(self) -> dict[str, "Node"]:
        """The nodes whose tensors the network stores."""
        return {name: node for name, node in self._nodes.items() if node.is_leaf()}

    @property
    def data_nodes(self) -> dict[str, "Node"]:
        """The nodes that receive the input, in its order."""
        return dict(self._data_nodes)

    @property
    def edges(self) -> list["Edge"]:
        """The dangling edges of the leaf nodes."""
        edges = (edge for node in self.leaf_nodes.values() for edge in node.edges)
        return [edge for edge in edges if edge.is_dangling() and not edge.is_batch()]

    def bonds(self) -> list["Edge"]:
        """Return the bonds between parameter nodes that share their tensors with no other."""
        own = [
            n
            for n in self._nodes.values()
            if n.is_parameter() and n._storage and n._storage.n_nodes == 1
        ]
        members = set(own)
        return [
            node[axis]
            for node in own
            for axis, port in enumerate(node._ports)
            if port.is_first and port.partner and port.partner.owner in members
        ]

    def __getitem__(self, name: str) -> "Node":
        if name not in self._nodes:
            raise KeyError(f"no node is named {name!r}; there are {list(self._nodes)[:20]}")
        return self._nodes[name]

    def delete_node(self, node: "Node") -> None:
        """Disconnect a node, and remove it with its tensor."""
        if self._nodes.get(node.name) is not node:
            raise ValueError(f"node {node.name!r} is not a leaf or data node of this network")
        node.disconnect()
        self._remove(node)

    def _add(self, node: "Node", name: str) -> None:
        """Register a node. Nodes that are given the same name are numbered."""
        if name in self._nodes and name not in self._repeats:
            self._rename(self._nodes[name], self._numbered(name))
        node._name = self._numbered(name) if name in self._repeats else name
        node._network = self  # type: ignore[assignment]
        self._nodes[node._name] = node
        if node.is_data():
            self._data_nodes[node._name] = node
        self._changed()

    def _numbered(self, stem: str) -> str:
        number = self._repeats.get(stem, 0)
        while f"{stem}_{number}" in self._nodes:
            number += 1
        self._repeats[stem] = number + 1
        return f"{stem}_{number}"

    def _rename(self, node: "Node", name: str) -> None:
        if name != node._name and name in self._nodes:
            name = self._numbered(name)
        for table in ("_nodes", "_data_nodes"):
            members = self.__dict__[table].items()
            self.__dict__[table] = {name if it is node else key: it for key, it in members}
        storage, is_parameter = node._storage, node.is_parameter()
        if storage and storage.key == key_for(node._name, is_parameter):
            storage.key = self._put(name, self._take(storage), is_parameter)
        node._name = name
        self._changed()

    def _remove(self, node: "Node") -> None:
        refuse_while_recording("removing a node")
        self._release(node)
        del self._nodes[node._name]
        self._data_nodes.pop(node._name, None)

    def _store(self, node: "Node", tensor: Tensor) -> None:
        """Give a node that has no tensor one of its own."""
        tensor = as_parameter(tensor) if node.is_parameter() else tensor
        node._storage = Storage(self._put(node._name, tensor, node.is_parameter()))
        self._changed()

    def init_tensors(self, tensors: Mapping["Node", "Tensor | Node"], packed: bool) -> None:
        """Give all the parameter nodes their first tensors, or those of the nodes that they map to."""
        own = {node: tensor for node, tensor in tensors.items() if isinstance(tensor, Tensor)}
        for node, tensor in own.items():
            node._storage = Storage(
                "" if packed else self._put(node._name, as_parameter(tensor), True)
            )
        if packed:
            self._pack({node._stored(): tensor for node, tensor in own.items()})
        for node, source in tensors.items():
            if not isinstance(source, Tensor):
                node.set_tensor_from(source)
        self._changed()

    def _release(self, node: "Node") -> None:
        """Take a node's tensor away from it."""
        node._stop_sharing()
        storage = node._storage
        if storage is not None:
            node._shape = self._shape_of(storage)
            if storage.n_nodes == 1:
                retire(self._take(storage))
            node._storage, storage.n_nodes = None, storage.n_nodes - 1
        self._changed()

    def _receive(self, nodes: Iterable["Node"]) -> None:
        """Move nodes here from other networks. Their parameters stay the same objects."""
        arrived: dict[Storage, Storage] = {}
        waiting = {node: node._sharing for node in nodes}
        for node in waiting:
            source, storage = node.network, node._storage
            if storage is not None:
                if storage.piece:
                    source._unpack()
                tensor = source._take(storage) if storage.n_nodes == 1 else source._read(storage)
                node._storage, storage.n_nodes = None, storage.n_nodes - 1
            source._remove(node)
            self._add(node, node._stem)
            if storage in arrived:
                node._storage = arrived[storage]
                node._storage.n_nodes += 1
            elif storage is not None:
                key = self._put(node._name, tensor, node.is_parameter())
                node._storage = arrived[storage] = Storage(key)
        for node, sharing in waiting.items():
            node._sharing = [other for other in sharing if other in waiting]

    def _owners(self) -> dict[Storage, "Node"]:
        """Return the first node that uses each tensor."""
        owners: dict[Storage, Node] = {}
        for node in self._nodes.values():
            if node._storage is not None:
                owners.setdefault(node._storage, node)
        return owners

    def read_tensors(self, nodes: Iterable["Node"]) -> list[Tensor]:
        """Return the tensors of many leaf nodes, faster than one by one."""
        refuse_while_recording("reading a tensor")
        return self._read_all(node._stored() for node in nodes)

    def replace_tensors(self, tensors: Mapping["Node", Tensor]) -> None:
        """Give many leaf nodes new tensors at once. The sizes of the bonds among them may change.

        An optimizer that holds a replaced parameter raises at its next step.
        """
        refuse_while_recording("setting a tensor")
        by_storage = {node._stored(): tensor for node, tensor in tensors.items()}
        state.check_shapes(self, {storage: t.shape for storage, t in by_storage.items()})
        self._replace(by_storage)
        self._changed()

    def pack(self) -> None:
        """Store all parameter nodes end to end in a few flat parameters.

        Optimizers then see a few tensors instead of one for each node, and kernels read the cores
        in place. Freezing, deleting or moving a single node unpacks the network again.
        """
        storages = [storage for storage, node in self._owners().items() if node.is_parameter()]
        self._pack(dict(zip(storages, self._read_all(storages), strict=True)))
        self._changed()

    def unpack(self) -> None:
        """Give each parameter node a parameter of its own."""
        self._unpack()

    @property
    def packed(self) -> bool:
        return bool(self._shards)

    def _unpack(self) -> None:
        storages, owners = self._packed(), self._owners()
        for storage, tensor in zip(storages, self._read_all(storages), strict=True):
            parameter = as_parameter(tensor, getattr(self, storage.key).requires_grad)
            storage.key, storage.piece = self._put(owners[storage].name, parameter, True), None
        for key in self._shards:
            retire(self._parameters.pop(key))
        self._shards.clear()
        self._changed()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._shards:
            destination[prefix + state.SHAPES] = state.shape_table(self)

    def _has_all_tensors(self, state_dict: Mapping[str, Tensor], prefix: str) -> bool:
        """Return whether a state dict has the tensor of every node, packed or not."""
        keys = (
            prefix + key_for(node.name, node.is_parameter()) for node in self._owners().values()
        )
        return prefix + state.SHAPES in state_dict or all(key in state_dict for key in keys)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        try:
            state.adapt(self, state_dict, prefix)
        except ValueError as error:
            rest[-1].append(str(error))
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)
