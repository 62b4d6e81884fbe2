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
from tnlib.graph.axes import STACK, is_batch
from tnlib.graph.ports import Port
from tnlib.graph.storage import Storage

if TYPE_CHECKING:
    from tnlib.graph.node import Node
    from tnlib.graph.registry import NodeRegistry

_active: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)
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


class Source(NamedTuple):
    """Where a call finds one of its plan's inputs.

    Attributes:
        holder: Position among the call's objects: the network, its data, then other arguments.
        path: The attributes that lead from that object to the tensor.
    """

    holder: int
    path: tuple[str, ...] = ()


class Recorder(TorchFunctionMode):
    """Collects what ``contract()`` does.

    Attributes:
        holders: The call's objects, then any tensors that came from elsewhere.
        sources: Where each of the program's inputs comes from.
        data: The value of each data node.
        uses_values: Whether it has computed with a tensor itself, which a plan cannot repeat.
        tied: Pairs of paths from the network that lead to the same input.
    """

    def __init__(self, holders: list[Any]) -> None:
        super().__init__()
        self.builder = Builder()
        self.uses_values = False
        self.tied: list[tuple[tuple[str, ...], tuple[str, ...]]] = []
        self.holders = holders
        self.sources: list[Source] = []
        self.data: dict[Node, Symbol] = {}
        self._stored: dict[Storage, Symbol] = {}
        self._given: dict[int, Symbol] = {}
        self._wiring: list[tuple[Port, Port | None, bool]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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

    def add_input(self, source: Source, shape: Shape, like: Any) -> Symbol:
        self.sources.append(source)
        return Symbol(self.builder.add_input(shape), shape, like.dtype, like.device, self.builder)

    def _holder(self, thing: Any) -> int:
        position = next((i for i, held in enumerate(self.holders) if held is thing), None)
        if position is None:
            self.holders.append(thing)
        return len(self.holders) - 1 if position is None else position

    def stored(self, network: "NodeRegistry", storage: Storage, names: Sequence[str]) -> Symbol:
        """Return the value of a leaf node, whose axes have these names."""
        if storage not in self._stored:
            source = Source(self._holder(network), (storage.key,))
            tensor = getattr(network, storage.key)
            if storage.piece:
                flat = self.add_input(source, tuple(tensor.shape), tensor)
                cut = partial(self.emit, operands=[flat])
                pieces = network._pieces(
                    storage.key, cut, lambda run, axis: self.emit(ops.Unbind(axis), [run])
                )
                self._stored.update(zip(network._shards[storage.key], pieces, strict=True))
            else:
                self._stored[storage] = self.add_input(
                    source, free_batch(tensor.shape, names), tensor
                )
        return self._stored[storage]

    def given(self, tensor: Tensor, names: Sequence[str] | None = None) -> Symbol:
        """Return the value of a tensor that belongs to no node of the network."""
        if id(tensor) not in self._given:
            network = self.holders[0]
            named = [
                *network.named_parameters(remove_duplicate=False),
                *network.named_buffers(remove_duplicate=False),
            ]
            paths = [tuple(name.split(".")) for name, held in named if held is tensor]
            self.tied += [(paths[0], other) for other in paths[1:]]
            is_own = paths and not any(held is tensor for held in self.holders)
            source = Source(0, paths[0]) if is_own else Source(self._holder(tensor))
            shape = free_batch(tensor.shape, names) if names else tuple(tensor.shape)
            self._given[id(tensor)] = self.add_input(source, shape, tensor)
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


def free_batch(shape: Sequence[int], names: Sequence[str]) -> Shape:
    """Return ``shape`` with its batch sizes left open."""
    pairs = zip(shape, names, strict=True)
    return tuple([BATCH if is_batch(name) and name != STACK else size for size, name in pairs])


def recorder() -> Recorder | None:
    """Return the recorder of this thread, if it is tracing."""
    return _active.get()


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
