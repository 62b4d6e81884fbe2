"""Nodes: tensors with named axes."""

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tnlib import graph
from tnlib.errors import ShapeError, TraceError
from tnlib.graph.axes import STACK, check_name, checked_stems, is_batch
from tnlib.graph.described import Described
from tnlib.graph.fills import check_options, fill
from tnlib.graph.operators import Operators
from tnlib.graph.pieces import Piece
from tnlib.graph.ports import Port
from tnlib.graph.recorder import Symbol, Value, recorder, refuse_while_recording
from tnlib.graph.storage import Storage, piece_of

if TYPE_CHECKING:
    from tnlib.graph.network import TensorNetwork

Device = torch.device | str | None
_LEAF, _DATA, _RESULT = "leaf", "data", "result"


class Node(Described, Operators):
    """A tensor with named axes. Its network saves it as a buffer.

    Args:
        shape: Sizes of the axes. Give this or ``tensor``.
        axes_names: A name for each axis. One that contains ``"batch"`` makes a batch axis.
        name: Its name in the network. Repeated names are numbered.
        network: The network to join. By default it gets one of its own.
        data: Whether it receives the network's input.
        override_node: Whether to delete a node of the same name instead of numbering both.
        tensor: Its values.
        init_method: ``"zeros"``, ``"ones"``, ``"copy"``, ``"rand"`` or ``"randn"``, to fill
            ``shape``. Without it, the node stays empty.
        device: Where to create the tensor.
        dtype: Its dtype.
        options: ``low`` and ``high`` for ``"rand"``; ``mean`` and ``std`` for ``"randn"``.

    Example:
        >>> a = Node(axes_names=("row", "column"), tensor=torch.ones(2, 3))
        >>> b = Node(axes_names=("row",), tensor=torch.ones(3))
        >>> _ = a["column"] ^ b["row"]
        >>> (a @ b).tensor
        tensor([3., 3.])
    """

    _network: "TensorNetwork"
    _storage: Storage | None = None  # Of a leaf.
    _value: Value | None = None  # Of a data node or a result.
    _sharing: Sequence["Node"] = ()  # The empty nodes that will share the first tensor of any.
    _role = _LEAF

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        axes_names: Sequence[str] | None = None,
        name: str | None = None,
        network: "TensorNetwork | None" = None,
        data: bool = False,
        *,
        override_node: bool = False,
        tensor: Tensor | None = None,
        init_method: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: float,
    ) -> None:
        self._shape, tensor = _shape_and_tensor(shape, tensor, init_method, device, dtype, options)
        self._stems = checked_stems(axes_names, len(self._shape))
        self._name = self._stem = check_name(name or type(self).__name__.lower(), "a node")
        self._own([Port() for _ in self._shape])
        if data and self.is_parameter():
            raise ValueError("a data node cannot be a ParamNode")
        if active := recorder():
            if data or tensor is None or self.is_parameter():
                refuse_while_recording("creating a data, empty or parameter node")
            self._role, self._network, self._value = _RESULT, active.holders[0], tensor
            return
        network = graph.TensorNetwork() if network is None else network
        if override_node and self._name in network._nodes:
            network.delete_node(network[self._name])
        self._role = _DATA if data else _LEAF
        network._add(self, self._name)
        if tensor is not None:
            self._assign(tensor)

    @staticmethod
    def _result(
        name: str, source: "Node", value: Value, stems: Sequence[str], ports: Sequence[Port]
    ) -> "Node":
        """Return the result of an operation on ``source``. It owns the ports that nobody does."""
        node = object.__new__(graph.StackNode if STACK in stems else Node)
        node._name = node._stem = name
        node._role, node._network, node._value = _RESULT, source._network, value
        node._shape, node._stems, node._ports = tuple(value.shape), tuple(stems), tuple(ports)
        for port in ports:
            if port._owner is None:
                port.owner = node
        return node

    def _own(self, ports: Sequence[Port]) -> None:
        self._ports = tuple(ports)
        for port in ports:
            port.owner = self

    def _become_leaf(self, name: str, network: "TensorNetwork") -> None:
        """Turn a result into a leaf, which takes over the edges that it borrowed."""
        tensor, self._value, self._role, self._stem = self.require_tensor(), None, _LEAF, name
        self._own(self._ports)
        network._add(self, name)
        network._store(self, tensor.detach().contiguous())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_value": None} if self.is_data() else self.__dict__

    def __setstate__(self, values: dict[str, Any]) -> None:
        self.__dict__.update(values)
        if not self.is_resultant():
            self._own(self._ports)

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._stem = check_name(name, "a node")
        if self.is_resultant():
            self._name = name
        else:
            self._network._rename(self, name)

    @property
    def network(self) -> "TensorNetwork":
        """Its network. Assigning is ``move_to_network``."""
        return self._network

    @network.setter
    def network(self, network: "TensorNetwork") -> None:
        self.move_to_network(network)

    def is_leaf(self) -> bool:
        return self._role == _LEAF

    def is_data(self) -> bool:
        return self._role == _DATA

    def is_resultant(self) -> bool:
        return self._role == _RESULT

    def is_parameter(self) -> bool:
        return isinstance(self, ParamNode)

    def _sizes(self) -> tuple[int, ...]:
        if self._storage is not None:
            return self._network._shape_of(self._storage)
        return self._shape if self._value is None else tuple(self._value.shape)

    def _stored(self) -> Storage:
        if self._storage is None:
            raise ValueError(f"node {self._name!r} is not a leaf with a tensor")
        return self._storage

    def _operand(self) -> Value:
        """Return what operations work on: the tensor, or its symbol while recording."""
        active = recorder()
        if active is None:
            return (
                self.require_tensor()
                if self._storage is None
                else self._network._read(self._storage)
            )
        if self._storage is not None:
            return active.stored(self._network, self._storage, self._stems)
        if self in active.data or isinstance(self._value, Symbol):
            return active.data.get(self, self._value)  # type: ignore[return-value]
        return active.given(self._required(self._value), self._stems)

    def _required(self, tensor: Tensor | None) -> Tensor:
        if tensor is None:
            remedy = "add data to its network" if self.is_data() else "set its tensor"
            raise ValueError(f"node {self._name!r} is empty; {remedy} first")
        return tensor

    def require_tensor(self) -> Tensor:
        """Return the values, or raise if there are none. Of a packed node, they are a plain view."""
        return self._required(self._tensor())

    def parameter_slice(self) -> tuple[Tensor, slice]:
        """Return the parameter or buffer that holds this leaf, and the leaf's place in it.

        ``whole.flatten()[place]`` are its values. Unless it is packed, that is all of ``whole``.
        """
        storage = self._stored()
        start = storage.piece[0] if storage.piece else 0
        return self._network._whole(storage.key), slice(start, start + self.numel())

    def shares_tensor(self) -> bool:
        """Return whether another leaf uses this one's tensor."""
        return self._storage is not None and self._storage.n_nodes > 1

    def _tensor(self) -> Tensor | None:
        refuse_while_recording(f"reading the tensor of {self._name!r}")
        if isinstance(self._value, Symbol):
            raise TraceError(f"node {self._name!r} was made while tracing, and has no values")
        return self._network._read(self._storage) if self._storage else self._value

    @property
    def tensor(self) -> Tensor | None:
        """The values. Assigning replaces the parameter, so build optimizers afterwards."""
        is_packed = self._storage and self._storage.piece and not torch.compiler.is_compiling()
        if is_packed and isinstance(self._like(), torch.nn.Parameter):
            return Piece.of(self)
        return self._tensor()

    @tensor.setter
    def tensor(self, tensor: Tensor | None) -> None:
        self.unset_tensor() if tensor is None else self.set_tensor(tensor)

    def _like(self) -> Any:
        if self._storage is not None:
            return self._network._whole(self._storage.key)
        return self._operand() if recorder() else self._value

    @property
    def dtype(self) -> torch.dtype | None:
        return getattr(self._like(), "dtype", None)

    @property
    def device(self) -> torch.device | None:
        return getattr(self._like(), "device", None)

    def is_complex(self) -> bool:
        return self.dtype is not None and self.dtype.is_complex

    def is_floating_point(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    def is_conj(self) -> bool:
        """Return whether torch holds the tensor as a lazy conjugate."""
        return (tensor := self._tensor()) is not None and tensor.is_conj()

    def make_tensor(
        self,
        shape: Sequence[int] | None = None,
        init_method: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: float,
    ) -> Tensor:
        """Return a tensor filled by ``init_method``, by default of this node's shape."""
        return fill(
            self._sizes() if shape is None else shape, init_method, device, dtype, **options
        )

    def set_tensor(
        self,
        tensor: Tensor | None = None,
        init_method: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: float,
    ) -> None:
        """Set the values to ``tensor``, or fill them by ``init_method``. Sizes must stay."""
        refuse_while_recording("setting a tensor")
        if tensor is None:
            device, dtype = device or self.device, dtype or self.dtype
            tensor = self.make_tensor(None, init_method, device, dtype, **options)
        elif not isinstance(tensor, Tensor):
            raise TypeError(f"expected a torch.Tensor, got {type(tensor).__name__}")
        sizes = zip(tensor.shape, self._sizes(), self._stems, strict=False)
        if tensor.ndim != self.rank or any(a != b and not is_batch(name) for a, b, name in sizes):
            raise ShapeError(f"{self} cannot take a tensor of shape {tuple(tensor.shape)}")
        self._assign(tensor)

    def _assign(self, tensor: Tensor) -> None:
        if isinstance(tensor, Piece) and not isinstance(tensor, torch.nn.Parameter):
            if tensor.is_current(self):  # As in node.tensor -= step.
                return
            tensor = tensor.as_subclass(Tensor)
        storage = self._storage
        if storage is not None:
            if storage.piece and (
                isinstance(tensor, torch.nn.Parameter) or not _alike(tensor, self)
            ):
                self._network._unpack()
            self._network._replace({storage: tensor})
        elif self.is_leaf():
            self._network._store(self, tensor)
            for node in self._stop_sharing():
                node.set_tensor_from(self)
        elif not (self.is_data() and graph.inputs.capture(self, tensor)):
            self._value = tensor

    def _stop_sharing(self) -> list["Node"]:
        """Leave the empty nodes that wait for one tensor, and return them."""
        others, self._sharing = [node for node in self._sharing if node is not self], ()
        for node in others:
            node._sharing = others
        return others

    def unset_tensor(self) -> None:
        """Leave the node empty."""
        refuse_while_recording("setting a tensor")
        self._value = None
        if self._storage is not None:
            self._network._release(self)

    def set_tensor_from(self, other: "Node") -> None:
        """Share the tensor of another leaf of the same type, network and shape."""
        refuse_while_recording("sharing a tensor")
        if (
            type(other) is not type(self)
            or other._network is not self._network
            or not (self.is_leaf() and other.is_leaf())
        ):
            raise ValueError(f"only leaves of one type and network share tensors: {self}, {other}")
        if other._sizes() != self._sizes():
            raise ShapeError(f"cannot share a tensor between {self} and {other}")
        if other._storage is None and other is not self:
            self._network._release(self)
            sharing = [*(other._sharing or [other]), self]
            for node in sharing:
                node._sharing = sharing
        elif other._storage is not self._storage:
            self._network._release(self)
            self._storage = other._stored()
            self._storage.n_nodes += 1

    def tensor_address(self) -> str:
        """Return the name of the first node that uses this node's tensor."""
        return self._network._owners()[self._storage].name if self._storage else self._name

    def parameterize(self, set_param: bool = True) -> "Node":
        """Make this leaf a ``ParamNode``, or with False a plain ``Node``, and return it.

        Nodes that share its tensor change with it.
        """
        refuse_while_recording("parameterize")
        if not self.is_leaf():
            raise ValueError(f"only leaf nodes can be parameterized, and {self} is none")
        if set_param != self.is_parameter():
            nodes, tensor = [self, *self._stop_sharing()], self._tensor()
            if self._storage and self._storage.n_nodes > 1:
                nodes = [it for it in self._network._nodes.values() if it._storage is self._storage]
            for node in nodes:
                self._network._release(node)
                node.__class__ = ParamNode if set_param else Node
            if tensor is not None:
                self._network._store(nodes[0], tensor.detach().clone())
            for node in nodes[1:]:
                node.set_tensor_from(nodes[0])
        return self

    def alias(self) -> "Node":
        """Return a result that stands for the same tensor, with new edges that all dangle."""
        ports = [Port() for _ in self._ports]
        return Node._result(f"{self._name}_copy", self, self._operand(), self._stems, ports)

    def copy(self, share_tensor: bool = False) -> "Node":
        """Return a node of the same network with the same values, and edges that all dangle.

        Inside ``contract()``, and of a result, this is ``alias``.
        """
        if recorder() or self.is_resultant():
            return self.alias()
        node = type(self)(self._sizes(), self._stems, f"{self._name}_copy", self._network)
        if share_tensor and self.is_leaf():
            node.set_tensor_from(self)
        elif (tensor := self.tensor) is not None:
            node.set_tensor(tensor.detach().clone())
        return node

    def move_to_network(self, network: "TensorNetwork") -> None:
        """Move this node, and all that are connected to it, to another network."""
        if not isinstance(network, graph.TensorNetwork):
            raise TypeError(f"expected a TensorNetwork, got {type(network).__name__}")
        if network is self._network:
            return
        refuse_while_recording("moving a node")
        component, seen = [self], {self}
        for node in component:
            component += [other for other in node.neighbours() if other not in seen]
            seen.update(component[len(seen) :])
        order = [node for node in self._network._nodes.values() if node in seen]
        network._receive(order)
        for node in component:
            node._network = network


AbstractNode = Node  # TensorKrowch's name for the base of all nodes.


class ParamNode(Node):
    """A node whose tensor is a trainable parameter of its network. It takes ``Node``'s arguments."""

    @property
    def grad(self) -> Tensor | None:
        if self._storage is None:
            return None
        grad = getattr(self._network, self._storage.key).grad
        return None if grad is None else piece_of(grad, self._storage)


def _alike(tensor: Tensor, node: Node) -> bool:
    return (tensor.dtype, tensor.device) == (node.dtype, node.device)


def _shape_and_tensor(
    shape: Sequence[int] | None,
    tensor: Tensor | None,
    init_method: str | None,
    device: Device,
    dtype: torch.dtype | None,
    options: dict[str, float],
) -> tuple[tuple[int, ...], Tensor | None]:
    if init_method is None:
        check_options(None, options, ())
    if tensor is not None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"tensor must be a torch.Tensor, got {type(tensor).__name__}")
        if init_method is not None or (shape is not None and tuple(shape) != tensor.shape):
            raise ValueError("give either a tensor, or a shape and an init_method, not both")
        return tuple(tensor.shape), tensor.to(device=device, dtype=dtype)
    if shape is None:
        raise ValueError("a node needs a shape or a tensor")
    if not all([isinstance(size, (int, Integral)) and size > 0 for size in shape]):  # noqa: C419
        raise ShapeError(f"sizes must be positive integers, got {shape}")
    sizes = tuple(map(int, shape))
    return sizes, None if init_method is None else fill(
        sizes, init_method, device, dtype, **options
    )
