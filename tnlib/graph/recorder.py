"""Runs the steps of operations: at once on tensors, or onto a record while tracing."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tnlib import runtime
from tnlib.compiler import ops
from tnlib.compiler.builder import Builder
from tnlib.compiler.ir import BATCH, Op, Shape
from tnlib.errors import TraceError
from tnlib.graph.axes import STACK, Port, is_batch
from tnlib.graph.inputs import site_axis
from tnlib.graph.storage import Slot

if TYPE_CHECKING:
    from tnlib.graph.network import TensorNetwork
    from tnlib.graph.node import Node

_active: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)
recorder = _active.get  # Returns the recorder of this thread, if it is tracing.
recording_lock = threading.RLock()  # contract() may rewire edges until its recording ends.

_LAYOUT = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "device"),
    *("dtype", "element_size", "is_complex", "is_floating_point"),
}
_CASTS = {"to", "float", "double"}


class Symbol(NamedTuple):
    """Stands for a tensor while recording. Its dtype and device are those of its first source."""

    value: int
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    builder: Builder


Value = Tensor | Symbol
Path = tuple[str, ...]  # The attributes that lead from an object to a tensor.
Origin = tuple[int, Path]  # The position of that object among a call's arguments, and the path.


class Recorder(TorchFunctionMode):
    """Collects what ``contract()`` does.

    Attributes:
        arguments: The network, its data and the call's other tensors and networks. Those that
            ``contract()`` captures from elsewhere are appended.
        origins: Where each of the program's inputs comes from.
        data: The value of each data node.
        uses_values: Whether it has computed with a tensor itself, which a plan cannot repeat.
        tied: Pairs of paths from the network that lead to the same input.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.builder = Builder()
        self.uses_values = False
        self.tied: list[tuple[Path, Path]] = []
        self.arguments = list(arguments)
        self.network: TensorNetwork = arguments[0]
        self.origins: list[Origin] = []
        self.data: dict[Node, Symbol] = {}
        self._stored: dict[Slot, Symbol] = {}
        self._given: dict[int, Symbol] = {}
        self._wiring: list[tuple[Port, Port | None, bool]] = []

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        name = func.__self__.__name__ if name == "__get__" else name
        self.uses_values |= not (name in _LAYOUT or (name in _CASTS and result is args[0]))
        return result

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            with self:
                yield
        finally:
            _active.reset(token)
            for port, partner, is_first in reversed(self._wiring):
                port.partner, port.is_first = partner, is_first

    def remember(self, *ports: Port) -> None:
        """Note how ports are wired now, so that they can be put back."""
        self._wiring += [(port, port.partner, port.is_first) for port in ports]

    def add_input(self, origin: Origin, tensor: Tensor, names: Sequence[str] = ()) -> Symbol:
        """Make a tensor an input. If its axes have names, the sizes of batch axes stay open."""
        free = [i for i, name in enumerate(names) if is_batch(name) and name != STACK]
        shape = tuple([BATCH if i in free else size for i, size in enumerate(tensor.shape)])
        self.origins.append(origin)
        value = self.builder.add_input(shape)
        return Symbol(value, shape, tensor.dtype, tensor.device, self.builder)

    def bind(self, data: Sequence[Tensor], is_list: bool) -> None:
        """Give the data nodes their values: a tensor each, or their parts of one."""
        nodes, symbols = list(self.network._data_nodes.values()), []
        axis = site_axis(nodes, [tensor.shape for tensor in data], is_list)
        for i, tensor in enumerate(data):
            names = nodes[i]._base_names
            names = names if axis is None else (*names[:axis], "site", *names[axis:])
            symbols.append(self.add_input((1 + i, ()), tensor, names))
        symbols = symbols if axis is None else self.emit(ops.Unbind(axis), symbols)
        self.data.update(zip(nodes, symbols, strict=True))

    def _position(self, thing: object) -> int:
        if not any(it is thing for it in self.arguments):
            self.arguments.append(thing)
        return [it is thing for it in self.arguments].index(True)

    def stored(self, network: "TensorNetwork", slot: Slot, names: Sequence[str]) -> Symbol:
        """Return the value of a leaf node, whose axes have these names."""
        if slot not in self._stored:
            origin, storage = (self._position(network), (slot.key,)), network._storage
            whole = self.add_input(origin, storage.whole(slot), () if slot.piece else names)
            self._stored[slot] = whole
            if slot.piece:
                split = partial(self.emit, operands=[whole])
                self._stored |= storage.cut(slot, split, lambda it: self.emit(ops.Unbind(0), [it]))
        return self._stored[slot]

    def given(self, tensor: Tensor, names: Sequence[str] = ()) -> Symbol:
        """Return the value of a tensor that belongs to no node of the network."""
        if id(tensor) not in self._given:
            named = [
                *self.network.named_parameters(remove_duplicate=False),
                *self.network.named_buffers(remove_duplicate=False),
            ]
            paths = [tuple(name.split(".")) for name, it in named if it is tensor]
            self.tied += [(paths[0], other) for other in paths[1:]]
            is_own = paths and not any(it is tensor for it in self.arguments)
            origin = (0, paths[0]) if is_own else (self._position(tensor), ())
            self._given[id(tensor)] = self.add_input(origin, tensor, names)
        return self._given[id(tensor)]

    def check(self, symbols: Sequence[Symbol]) -> None:
        if any(symbol.builder is not self.builder for symbol in symbols):
            raise TraceError(
                "contract() uses a result that it kept from an earlier call, which has no values; "
                "compute it in every call"
            )

    def emit(self, op: Op, operands: Sequence[Value]) -> list[Symbol]:
        symbols = [self.given(it) if isinstance(it, Tensor) else it for it in operands]
        self.check(symbols)
        writes = self.builder.emit(op, *[symbol.value for symbol in symbols])
        return [Symbol(value, self.builder.shapes[value], *symbols[0][2:]) for value in writes]


def refuse_while_recording(action: str) -> None:
    if _active.get() is not None:
        raise TraceError(
            f"{action} is not possible inside a traced contract(), which runs once, on shapes, "
            "and is then replayed; use operations on nodes, or do this in forward()"
        )


def apply(op: Op, operands: Sequence[Any]) -> Sequence[Value]:
    """Run one operation, or record it, and return its results."""
    active = _active.get()
    return runtime.apply(op, operands) if active is None else active.emit(op, operands)
