"""Nodes: tensors with named axes."""

import math
import weakref
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tnlib.compiler.ops import Operator
from tnlib.devices import for_norms
from tnlib.errors import ShapeError, TraceError
from tnlib.graph import contraction, copies, in_place, inputs, operations, splits, stacking
from tnlib.graph.axes import (
    STACK,
    AbstractNode,
    Axes,
    Axis,
    AxisLike,
    Port,
    check_name,
    checked_names,
    is_batch,
    numbered,
)
from tnlib.graph.edge import Edge
from tnlib.graph.fills import check_options, fill
from tnlib.graph.network import TensorNetwork
from tnlib.graph.pieces import Piece
from tnlib.graph.recorder import Symbol, Value, recorder, refuse_while_recording
from tnlib.graph.storage import Slot, as_parameter, piece_of, retire

Device = torch.device | str | None


def _arithmetic(symbol: Operator, reflected: bool = False) -> Callable[..., "Node"]:
    return lambda node, other: operations.arithmetic(symbol, node, other, reflected)


class Node(AbstractNode):
    """A tensor with named axes. Its network saves it as a buffer.

    Methods such as ``permute``, ``conj`` and ``split`` are the functions of those names.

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

    _network: TensorNetwork
    _shape: tuple[int, ...]  # Read only while no tensor gives it.
    _role: Literal["leaf", "data", "result"] = "result"
    _slot = Slot()  # Where the network keeps a leaf's tensor. That of other nodes stays empty.
    _value: Value | None = None  # Of a data node or a result.

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        axes_names: Sequence[str] | None = None,
        name: str | None = None,
        network: TensorNetwork | None = None,
        data: bool = False,
        *,
        override_node: bool = False,
        tensor: Tensor | None = None,
        init_method: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: float,
    ) -> None:
        self._shape = sizes = _checked_shape(shape, tensor, init_method)
        self._base_names = names = checked_names(axes_names, len(sizes))
        is_copy = init_method == "copy" and not (data or self.is_parameter())
        is_copy = is_copy and len(sizes) > len(set(sizes)) == 1 and not any(map(is_batch, names))
        if options and init_method is None:
            check_options(None, options, ())
        if init_method is not None:
            tensor = fill(sizes[:1] if is_copy else sizes, init_method, device, dtype, **options)
            tensor = tensor.fill_(1) if is_copy else tensor  # It holds only its diagonal.
        elif tensor is not None:
            tensor = tensor.to(device=device, dtype=dtype)
        self._name = self._base_name = check_name(name or type(self).__name__.lower(), "a node")
        self._own([Port() for _ in self._shape])
        if data and self.is_parameter():
            raise ValueError("a data node cannot be a ParamNode")
        if active := recorder():
            if data or tensor is None or self.is_parameter():
                refuse_while_recording("creating a data, empty or parameter node")
            self._network, self._value = active.network, tensor
            self._slot = Slot(ties=(0,) * self.rank * is_copy)
            return
        network = TensorNetwork() if network is None else network
        if override_node and self._name in network._nodes:
            network.delete_node(network[self._name])
        self._role, self._slot = "data" if data else "leaf", Slot()
        network._add(self, self._name)
        if tensor is not None:
            self._assign(tensor)

    def _result(
        self,
        name: str,
        value: Value,
        names: Sequence[str],
        ports: Sequence[Port],
        ties: tuple[int, ...] = (),
    ) -> "Node":
        """Return the result of an operation on this node. It owns the ports that nobody does."""
        node = object.__new__(StackNode if STACK in names else Node)
        node._name, node._network, node._value = name, self._network, value
        node._base_names, node._ports = tuple(names), tuple(ports)
        if ties:
            node._shape, node._slot = tuple([value.shape[axis] for axis in ties]), Slot(ties=ties)
        for port in ports:
            if port.owner_ref is None:
                port.owner_ref = weakref.ref(node)
        return node

    def _data_node(self, shape: Sequence[int], names: Sequence[str], name: str) -> "Node":
        """Return a new data node in this node's network."""
        return Node(shape, names, name, self._network, data=True)

    def _own(self, ports: Sequence[Port]) -> None:
        self._ports, reference = tuple(ports), weakref.ref(self)
        for port in ports:
            port.owner_ref = reference

    def _become_leaf(self, name: str, network: TensorNetwork) -> None:
        """Turn a result into a leaf, which takes over the edges that it borrowed."""
        tensor = self.require_tensor().detach().contiguous()
        self._value, self._role, self._slot, self._base_name = None, "leaf", Slot(), name
        self._own(self._ports)
        network._add(self, name)
        self._assign(tensor)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_value": None} if self.is_data() else self.__dict__

    def __setstate__(self, values: dict[str, object]) -> None:
        self.__dict__.update(values)
        if not self.is_resultant():
            self._own(self._ports)

    @property
    def name(self) -> str:
        """Its name. Assigning one that is taken numbers it."""
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._base_name = check_name(name, "a node")
        if self.is_resultant():
            self._name = name
        else:
            self._network._rename(self, name)

    @property
    def network(self) -> TensorNetwork:
        """Its network. Assigning is ``move_to_network``."""
        return self._network

    @network.setter
    def network(self, network: TensorNetwork) -> None:
        self.move_to_network(network)

    def is_leaf(self) -> bool:
        """Return whether its network stores its tensor."""
        return self._role == "leaf"

    def is_data(self) -> bool:
        """Return whether it receives the network's input."""
        return self._role == "data"

    def is_resultant(self) -> bool:
        """Return whether an operation made it. Its network does not list such nodes."""
        return self._role == "result"

    def is_parameter(self) -> bool:
        """Return whether it is a ``ParamNode``."""
        return isinstance(self, ParamNode)

    def is_copy(self) -> bool:
        """Return whether it is a leaf from ``tnlib.copy`` that still holds only its diagonal."""
        return bool(self._slot.ties and self._slot.key)

    @property
    def shape(self) -> torch.Size:
        """The size of each axis."""
        return torch.Size(self._sizes())

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self._ports)

    def size(self, axis: AxisLike | None = None) -> Any:
        """Return the shape, or the size of one axis."""
        return self.shape if axis is None else self._sizes()[self.get_axis_num(axis)]

    def numel(self) -> int:
        """Return the number of entries."""
        return math.prod(self.shape)

    @property
    def axes_names(self) -> list[str]:
        """The name of each axis. Repeated names are numbered."""
        return list(numbered(self._base_names))

    @property
    def axes(self) -> list[Axis]:
        """The ``Axis`` at each position."""
        return [Axis(self, num) for num in range(self.rank)]

    @property
    def edges(self) -> list[Edge]:
        """The ``Edge`` at each axis."""
        return [Edge(self, port) for port in self._ports]

    def get_axis_num(self, axis: AxisLike) -> int:
        """Return the position of an axis that is given by name, position or ``Axis``."""
        if isinstance(axis, str):
            names = numbered(self._base_names)
            if axis not in names:
                problem = "several axes" if axis in self._base_names else "no axis"
                raise IndexError(f"node {self.name!r} has {problem} {axis!r}; its axes are {names}")
            return names.index(axis)
        num, rank = axis.num if isinstance(axis, Axis) else axis, len(self._ports)
        if not -rank <= num < rank:
            raise IndexError(f"node {self._name!r} has {rank} axes, got position {num}")
        return num % rank

    def _positions(self, axes: Axes) -> tuple[int, ...]:
        if axes is None:
            return tuple(range(self.rank))
        several = [axes] if isinstance(axes, int | str | Axis) else axes
        return tuple([self.get_axis_num(axis) for axis in several])

    def get_axis(self, axis: AxisLike) -> Axis:
        """Return the ``Axis`` with this name or position."""
        return Axis(self, self.get_axis_num(axis))

    def get_edge(self, axis: AxisLike) -> Edge:
        """Return the edge at an axis; the same as ``node[axis]``."""
        return Edge(self, self._ports[self.get_axis_num(axis)])

    def __getitem__(self, axis: AxisLike | slice) -> Any:
        return self.edges[axis] if isinstance(axis, slice) else self.get_edge(axis)

    def in_which_axis(self, edge: Edge) -> Axis:
        """Return the axis at which ``edge`` is attached."""
        for port in (edge._port, edge._port.partner):
            if port in self._ports:
                return self.get_axis(self._ports.index(port))
        raise ValueError(f"{edge} is not attached to node {self._name!r}")

    def is_node1(self, axis: AxisLike | None = None) -> bool | list[bool]:
        """Return whether this node is the first end of an edge, or of each."""
        flags = [port.is_first for port in self._ports]
        return flags if axis is None else flags[self.get_axis_num(axis)]

    def neighbours(self, axis: AxisLike | None = None) -> Any:
        """Return the list of connected nodes, or the one at ``axis`` (None if it dangles)."""
        across = [port.partner.owner if port.partner else None for port in self._ports]
        if axis is not None:
            return across[self.get_axis_num(axis)]
        return [node for node in dict.fromkeys(across) if node is not None]

    def is_connected_to(self, other: "Node") -> list[tuple[Axis, Axis]]:
        """Return the pairs of axes by which the two nodes are joined."""
        return [
            (self.get_axis(num), other.get_axis(other._ports.index(port.partner)))
            for num, port in enumerate(self._ports)
            if port.partner in other._ports
        ]

    def disconnect(self, axis: AxisLike | None = None) -> None:
        """Cut the bond at ``axis``, or all bonds."""
        for edge in map(self.get_edge, self._positions(axis)):
            if not edge.is_dangling():
                edge.disconnect()

    def __repr__(self) -> str:
        axes = ", ".join(map("{}={}".format, self.axes_names, self.shape))
        return f"{type(self).__name__}({self._name!r}, {axes})"

    def _sizes(self) -> tuple[int, ...]:
        """Return the shape. Unlike ``torch.Size``, it keeps the symbolic sizes of a recording."""
        if self._slot.key:
            return self._network._storage.shape_of(self._slot)
        return self._shape if self._value is None or self._slot.ties else tuple(self._value.shape)

    def _filled_slot(self) -> Slot:
        if not self._slot.key:
            raise ValueError(f"node {self._name!r} is not a leaf with a tensor")
        return self._slot

    def _operand(self, whole: bool = True) -> Value:
        """Return what operations work on: the tensor, or its symbol while recording.

        Of a node with ties, that is only its diagonal unless ``whole`` is set.
        """
        active, value, slot = recorder(), self._value, self._slot
        if slot.ties and whole:
            return copies.formed(self)
        if active is None:
            if slot.key:
                return self._network._storage.read(slot)
            return value if type(value) is Tensor else self._required(value)
        if type(value) is Symbol:
            return value
        if slot.key:
            return active.stored(self._network, slot, self._base_names)
        return active.data.get(self) or active.given(self._required(value), self._base_names)

    def _required(self, value: Value | None) -> Tensor:
        if isinstance(value, Symbol):
            raise TraceError(f"node {self._name!r} was made while tracing, and has no values")
        if value is None:
            remedy = "add data to its network" if self.is_data() else "set its tensor"
            raise ValueError(f"node {self._name!r} is empty; {remedy} first")
        return value

    def require_tensor(self) -> Tensor:
        """Return the values, or raise if there are none. Of a packed node, they are a plain view."""
        if recorder():
            refuse_while_recording(f"reading the tensor of {self._name!r}")
        slot = self._slot
        if slot.ties and slot.key:
            return self._required(copies.formed(self))
        if slot.ties:  # A result keeps what it has formed, since the caller may write to it.
            with torch.inference_mode(False), torch.enable_grad():
                self._assign(self._required(copies.formed(self)))
        return self._network._storage.read(slot) if slot.key else self._required(self._value)

    def parameter_slice(self) -> tuple[Tensor, slice]:
        """Return the parameter or buffer that holds this leaf, and the leaf's place in it.

        ``whole.flatten()[place]`` are its values. Unless it is packed, that is all of ``whole``.
        """
        slot = self._filled_slot()
        start = slot.piece[0] if slot.piece else 0
        return self._network._storage.whole(slot), slice(start, start + self.numel())

    def shares_tensor(self) -> bool:
        """Return whether another leaf uses this one's tensor."""
        return self._slot.n_nodes > 1

    @property
    def tensor(self) -> Tensor | None:
        """The values, or None. Assigning replaces the parameter, so build optimizers afterwards."""
        is_packed = self._slot.piece and not torch.compiler.is_compiling()
        if is_packed and isinstance(self._like(), nn.Parameter):
            return Piece.of(self)
        if self._slot.ties and self._slot.key and not torch.compiler.is_compiling():
            return copies.Formed.of(self)
        is_empty = self._value is None and not self._slot.key and not recorder()
        return None if is_empty else self.require_tensor()

    @tensor.setter
    def tensor(self, tensor: Tensor | None) -> None:
        self.unset_tensor() if tensor is None else self.set_tensor(tensor)

    def _like(self) -> Value | None:
        if self._slot.key:
            return self._network._storage.whole(self._slot)
        return self._operand(False) if recorder() else self._value

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of its tensor, or None if it is empty."""
        return getattr(self._like(), "dtype", None)

    @property
    def device(self) -> torch.device | None:
        """The device of its tensor, or None if it is empty."""
        return getattr(self._like(), "device", None)

    def is_complex(self) -> bool:
        """Return whether it has a complex tensor."""
        return self.dtype is not None and self.dtype.is_complex

    def is_floating_point(self) -> bool:
        """Return whether it has a real floating-point tensor."""
        return self.dtype is not None and self.dtype.is_floating_point

    def is_conj(self) -> bool:
        """Return whether torch holds the tensor as a lazy conjugate."""
        return (tensor := self.tensor) is not None and tensor.is_conj()

    def make_tensor(
        self,
        shape: Sequence[int] | None = None,
        init_method: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: float,
    ) -> Tensor:
        """Return a tensor filled by ``init_method``, by default of this node's shape."""
        return fill(self.shape if shape is None else shape, init_method, device, dtype, **options)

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
        if not inputs.fits(tensor.shape, self):
            raise ShapeError(f"{self} cannot take a tensor of shape {tuple(tensor.shape)}")
        self._assign(tensor)

    def _assign(self, tensor: Tensor) -> None:
        """Set the values, in any shape."""
        if isinstance(tensor, Piece) and not isinstance(tensor, nn.Parameter):
            if tensor.is_current(self):  # As in node.tensor -= step.
                return
            tensor = tensor.as_subclass(Tensor)
        if self.is_leaf():
            self._network._storage.assign(self, tensor)
        elif not (self.is_data() and inputs.capture(self, tensor)):
            self._value = tensor
            if self._slot.ties:
                self._slot = Slot()

    def unset_tensor(self) -> None:
        """Leave the node empty."""
        refuse_while_recording("setting a tensor")
        if self.is_resultant():
            self._shape = self._sizes()
        self._value = None
        if self._slot.key:
            self._network._storage.release(self)

    def set_tensor_from(self, other: "Node") -> None:
        """Share the tensor, present or future, of another leaf of this type, network and shape."""
        refuse_while_recording("sharing a tensor")
        alike = type(other) is type(self) and other._network is self._network
        if not (alike and self.is_leaf() and other.is_leaf()):
            raise ValueError(f"only leaves of one type and network share tensors: {self}, {other}")
        if other._sizes() != self._sizes():
            raise ShapeError(f"cannot share a tensor between {self} and {other}")
        if other._slot is not self._slot:
            self._network._storage.release(self)
            self._slot = other._slot
            self._slot.n_nodes += 1

    def _sharers(self) -> list["Node"]:
        """Return the nodes that use this one's tensor, in the network's order."""
        nodes = self._network._nodes.values() if self.shares_tensor() else [self]
        return [node for node in nodes if node._slot is self._slot]

    def tensor_address(self) -> str:
        """Return the name of the first node that uses this node's tensor."""
        return self._sharers()[0].name

    def parameterize(self, set_param: bool = True) -> "Node":
        """Make this leaf a ``ParamNode``, or with False a plain ``Node``, and return it.

        Nodes that share its tensor change with it.
        """
        refuse_while_recording("parameterize")
        if not self.is_leaf():
            raise ValueError(f"only leaf nodes can be parameterized, and {self} is none")
        if set_param != self.is_parameter():
            nodes, storage, tensor = self._sharers(), self._network._storage, None
            if self._slot.key:
                tensor = self.require_tensor().detach()
                tensor = as_parameter(tensor) if set_param else tensor.clone()
                retire(storage.take(self._slot))
            for node in nodes:  # Users and edges hold these objects, so they change in place.
                node.__class__ = ParamNode if set_param else Node
            if tensor is not None:
                storage.put(nodes[0], tensor)
            self._network._changed()
        return self

    def alias(self) -> "Node":
        """Return a result that stands for the same tensor, with new edges that all dangle."""
        ports = [Port() for _ in self._ports]
        value, ties = self._operand(False), self._slot.ties
        return self._result(f"{self._name}_copy", value, self._base_names, ports, ties)

    def copy(self, share_tensor: bool = False) -> "Node":
        """Return a node of the same network with the same values, and edges that all dangle.

        Inside ``contract()``, and of a result, this is ``alias``.
        """
        if recorder() or self.is_resultant():
            return self.alias()
        node = type(self)(self._sizes(), self._base_names, f"{self._name}_copy", self._network)
        if share_tensor and self.is_leaf():
            node.set_tensor_from(self)
        elif self._slot.key or self._value is not None:
            node._assign(self._required(self._operand(False)).detach().clone())
        return node

    def move_to_network(self, network: TensorNetwork) -> None:
        """Move this node, and all that are connected to it, to another network."""
        if not isinstance(network, TensorNetwork):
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

    def sum(self, axis: Axes = None) -> Tensor:
        """Return the sum over ``axis`` (default: all), as a plain tensor."""
        return self.require_tensor().sum(self._positions(axis))

    def mean(self, axis: Axes = None) -> Tensor:
        """Return the mean over ``axis`` (default: all), as a plain tensor."""
        return self.require_tensor().mean(self._positions(axis))

    def std(self, axis: Axes = None) -> Tensor:
        """Return the standard deviation over ``axis`` (default: all), as a plain tensor."""
        return self.require_tensor().std(self._positions(axis))

    def norm(self, p: float = 2, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """Return the ``p``-norm of the entries over ``axis`` (default: all), as a plain tensor."""
        return torch.linalg.vector_norm(
            for_norms(self.require_tensor()), p, self._positions(axis), keepdim
        )

    def contract_between(self, other: "Node") -> "Node":
        """Sum over all bonds to ``other``; the same as ``self @ other``."""
        return self @ other

    def contract_between_(self, other: "Node") -> "Node":
        """Replace this node and ``other`` by their contraction."""
        return in_place.contract_between_(self, other)

    __array_ufunc__ = None  # NumPy scalars on the left defer to the node.
    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", True)
    __truediv__, __rtruediv__ = _arithmetic("/"), _arithmetic("/", True)
    __matmul__, __mod__ = contraction.contract_between, contraction.tprod
    conj, log_abs, renormalize = operations.conj, operations.log_abs, operations.renormalize
    permute, permute_ = operations.permute, in_place.permute_
    split, split_ = splits.split, in_place.split_

    def __neg__(self) -> "Node":
        return self * -1


class ParamNode(Node):
    """A node whose tensor is a trainable parameter of its network. It takes ``Node``'s arguments."""

    @property
    def grad(self) -> Tensor | None:
        """The gradient, in the node's shape, or None."""
        grad = self._network._storage.whole(self._slot).grad if self._slot.key else None
        return None if grad is None else piece_of(grad, self._slot.piece)


class StackNode(Node):
    """A result whose first axis is a batch axis named ``"stack"``. See ``stack``."""

    def __init__(self, nodes: Sequence[Node], name: str | None = None) -> None:
        self.__dict__.update(vars(stacking.stack(nodes)), _name=name or STACK)
        self._own(self._ports)

    def reconnect(self, other: "StackNode") -> None:
        """Join the edges of two stacks whose members are joined; the same as ``self ^ other``."""
        for mine in self.edges:
            for theirs in other.edges:
                if mine._port.members_meet(theirs._port):
                    mine.connect(theirs)

    __xor__, unbind = reconnect, stacking.unbind


def _checked_shape(
    shape: Sequence[int] | None, tensor: Tensor | None, init_method: str | None
) -> tuple[int, ...]:
    if tensor is not None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"tensor must be a torch.Tensor, got {type(tensor).__name__}")
        if init_method is not None or (shape is not None and tuple(shape) != tensor.shape):
            raise ValueError("give either a tensor, or a shape and an init_method, not both")
        return tuple(tensor.shape)
    if shape is None:
        raise ValueError("a node needs a shape or a tensor")
    for size in shape:
        if not (isinstance(size, (int, Integral)) and size > 0):
            raise ShapeError(f"sizes must be positive integers, got {shape}")
    return tuple(map(int, shape))
