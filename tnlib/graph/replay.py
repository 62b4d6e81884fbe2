"""Records a network's ``contract()`` once for each kind of call, and replays its plan."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tnlib import runtime
from tnlib.compiler import ops
from tnlib.compiler.ir import BatchDim
from tnlib.graph import guards, inputs
from tnlib.graph.axes import Axis
from tnlib.graph.edge import Edge
from tnlib.graph.node import Node
from tnlib.graph.recorder import Recorder, Source, Symbol, free_batch, recording_lock
from tnlib.graph.registry import NodeRegistry
from tnlib.sizes import readable_bytes

if TYPE_CHECKING:
    from tnlib.graph.network import TensorNetwork

_MOST_RECORDINGS = 32


class Recording(NamedTuple):
    """A plan, and where its inputs come from.

    Attributes:
        executable: The compiled steps.
        sources: The place of each input.
        strays: Tensors and networks that ``contract()`` found elsewhere. They may differ on the
            next call, so a recording that has any is used only once.
        guards: What ``contract()`` could read. The plan is right while all of it stays the same.
        arguments: The objects whose ids are in the key. While they live, no others get those ids.
    """

    executable: runtime.Executable
    sources: tuple[Source, ...]
    strays: tuple[Any, ...]
    guards: tuple[guards.Guard, ...]
    arguments: tuple[Any, ...]


class Call(NamedTuple):
    """One call of a network. Calls with equal keys have the same plan."""

    network: "TensorNetwork"
    tensors: list[Tensor]
    is_list: bool
    method: str
    args: tuple[Any, ...]
    options: dict[str, Any]

    def key(self, holders: list[Any], others: list[Any]) -> Any:
        """Return the key. Tensors and networks among the arguments go to ``holders``."""
        nodes = self.network._data_nodes
        skip = inputs.n_batch_axes(next(iter(nodes.values()))) if nodes else 0
        shapes = tuple([(t.ndim, *t.shape[skip:]) for t in self.tensors])
        given = self.args or self.options
        arguments = _frozen((self.args, self.options), holders, others) if given else ()
        return self.method, self.network.training, self.is_list, shapes, arguments


def _frozen(value: Any, holders: list[Any], others: list[Any]) -> Any:
    """Return a hashable stand-in for an argument. What that does not describe goes to ``others``."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return kind, value
    if isinstance(value, list | tuple | dict | set | frozenset):
        others += [] if kind in (list, tuple, dict) else [kind]
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return kind, *[_frozen(item, holders, others) for item in items]
    if isinstance(value, Tensor | NodeRegistry):
        same = tuple([i for i, held in enumerate(holders) if held is value])
        holders.append(value)
        if isinstance(value, Tensor):
            return "held", same, tuple(value.shape), value.dtype
        others.append(value)
        data = [node._value for node in value._data_nodes.values() if node._value is not None]
        return "held", same, value._revision, _frozen(data, holders, others)
    if isinstance(value, guards.CONSTANTS):
        return kind, value, str(value) if value == 0 else ""  # -0.0 equals 0.0.
    if is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        others.append(kind)
        return kind, *[_frozen(getattr(value, it.name), holders, others) for it in fields(kind)]
    others.append(value)
    return kind, value if isinstance(value, MethodType | Edge | Axis) else id(value)


def _record(call: Call, key: Any, holders: list[Any], others: list[Any]) -> Recording:
    network, active = call.network, Recorder(list(holders))
    with recording_lock:
        readable = guards.Search(network, call.method, others)
        if call.tensors:
            _bind_data(active, call)
        with guards.keeping_nodes(readable.containers), active.active():
            result = getattr(network, call.method)(*call.args, **call.options)
            if not isinstance(result, Node):
                raise TypeError(f"{call.method}() must return a Node, got {type(result).__name__}")
            output: Any = result._operand()
            active.check([output])
        recording = Recording(
            runtime.compile_program(active.builder.finish(output.value)),
            tuple(active.sources),
            tuple(active.holders[len(holders) :]),
            (*readable.guards, *[guards.Guard(guards.tied, network, *it) for it in active.tied]),
            tuple([it for it in others if not isinstance(it, NodeRegistry)]),
        )
        network._recordings.pop(key, None)
        if readable.is_complete and not (recording.strays or active.uses_values):
            if len(network._recordings) >= _MOST_RECORDINGS:
                network._recordings.clear()
            network._recordings[key] = recording
    return recording


def _bind_data(active: Recorder, call: Call) -> None:
    nodes = list(call.network._data_nodes.values())
    axis = inputs.site_axis(nodes, [tuple(t.shape) for t in call.tensors], call.is_list)
    symbols: list[Symbol] = []
    for i, (node, tensor) in enumerate(zip(nodes, call.tensors, strict=False)):
        names = node._stems if axis is None else (*node._stems[:axis], "", *node._stems[axis:])
        symbols.append(active.add_input(Source(1 + i), free_batch(tensor.shape, names), tensor))
    symbols = symbols if axis is None else active.emit(ops.Unbind(axis), symbols)
    active.data.update(zip(nodes, symbols, strict=True))


def recording_for(call: Call) -> tuple[Recording, list[Tensor]]:
    """Return the recording for a call, and the tensors that its plan takes."""
    holders: list[Any] = [call.network, *call.tensors]
    others: list[Any] = []
    key = call.key(holders, others)
    recording = call.network._recordings.get(key)
    if recording is None or not guards.hold(recording.guards):
        record = torch.compiler.disable(_record) if torch.compiler.is_compiling() else _record
        recording = record(call, key, holders, others)
    holders += recording.strays
    operands = []
    for position, path in recording.sources:
        held = holders[position]
        for name in path:
            held = getattr(held, name)
        operands.append(held)
    n_data = len(call.tensors)
    for like in operands[n_data : n_data + 1]:
        operands[:n_data] = [inputs.cast(tensor, like.dtype) for tensor in call.tensors]
    return recording, operands


def run(call: Call) -> Tensor:
    """Run a call. A batch whose temporaries would exceed the memory budget runs in parts."""
    recording, operands = recording_for(call)
    executable, plan = recording.executable, recording.executable.plan
    max_elements = call.network.memory_budget // operands[0].element_size()
    n_data, sizes = len(call.tensors), zip(operands[0].shape, plan.program.shapes[0], strict=True)
    batch = math.prod([size for size, planned in sizes if isinstance(planned, BatchDim)])
    if max(plan.largest_fixed, plan.largest_per_sample * batch) <= max_elements:
        return runtime.run(executable, operands, max_elements)

    n_rows = len(operands[0])
    per_row = plan.largest_per_sample * batch // max(n_rows, 1)
    if max(plan.largest_fixed, per_row) > max_elements or not plan.is_separable(n_data):
        needed = max(plan.largest_fixed, per_row if per_row > max_elements else per_row * n_rows)
        raise MemoryError(
            call.network._over_budget(readable_bytes(needed * operands[0].element_size()))
        )
    return in_parts(
        lambda *tensors: runtime.run(executable, tensors, max_elements),
        operands[:n_data],
        max_elements // per_row,
        *operands[n_data:],
    )


def in_parts(
    function: Callable[..., Tensor], data: Sequence[Tensor], n_rows: int, *rest: Tensor
) -> Tensor:
    """Call ``function(*data, *rest)`` on ``n_rows`` at a time. Backward computes each part again."""
    if torch.is_grad_enabled():
        function = partial(checkpoint, function, use_reentrant=False)
    parts = zip(*[tensor.split(n_rows) for tensor in data], strict=True)
    return torch.cat([function(*part, *rest) for part in parts])
