"""Records a network's ``contract()`` once for each kind of call, and replays its plan."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tnlib import runtime
from tnlib.graph import inputs
from tnlib.graph.node import Node
from tnlib.graph.recorder import Recorder, Source, Symbol, free_batch, recording_lock
from tnlib.graph.registry import NodeRegistry
from tnlib.planning.plan import Plan, make_plan, readable_bytes
from tnlib.planning.program import Batch

if TYPE_CHECKING:
    from tnlib.graph.network import TensorNetwork

_MOST_RECORDINGS = 32


class Recording(NamedTuple):
    """A plan, and where its inputs come from.

    Attributes:
        plan: The steps.
        sources: The place of each input.
        strays: Tensors and networks that ``contract()`` found elsewhere. They may differ on the
            next call, so a recording that has any is used only once.
    """

    plan: Plan
    sources: tuple[Source, ...]
    strays: tuple[Any, ...]


class Call(NamedTuple):
    """One call of a network. Calls with equal keys have the same plan."""

    network: "TensorNetwork"
    tensors: list[Tensor]
    is_list: bool
    method: str
    args: tuple[Any, ...]
    options: dict[str, Any]

    def key_and_holders(self) -> tuple[Any, list[Any]]:
        nodes = self.network._data_nodes
        skip = inputs.n_batch_axes(next(iter(nodes.values()))) if nodes else 0
        shapes = tuple([(t.ndim, *t.shape[skip:]) for t in self.tensors])
        holders = [self.network, *self.tensors]
        arguments = _frozen((self.args, self.options), holders) if self.args or self.options else ()
        return (self.method, self.network.training, self.is_list, shapes, arguments), holders


def _frozen(value: Any, holders: list[Any]) -> Any:
    """Return a hashable stand-in for an argument, and collect the tensors and networks in it."""
    if isinstance(value, Tensor | NodeRegistry):
        same = [i for i, held in enumerate(holders) if held is value]
        holders.append(value)
        if isinstance(value, Tensor):
            return "held", tuple(same), tuple(value.shape), value.dtype
        data = _frozen(
            [node._value for node in value._data_nodes.values() if node._value is not None], holders
        )
        return "held", tuple(same), value._revision, data
    if isinstance(value, dict):
        return "dict", *[(name, _frozen(item, holders)) for name, item in value.items()]
    if isinstance(value, list | tuple):
        return "list", *[_frozen(item, holders) for item in value]
    return value


def _record(call: Call, key: Any, holders: list[Any]) -> Recording:
    network, active = call.network, Recorder(list(holders))
    with recording_lock:
        if call.tensors:
            _bind_data(active, call)
        with active.active():
            result = getattr(network, call.method)(*call.args, **call.options)
            if not isinstance(result, Node):
                raise TypeError(f"{call.method}() must return a Node, got {type(result).__name__}")
            output: Any = result._operand()
        plan = make_plan(active.builder.finish(output.value))
        recording = Recording(plan, tuple(active.sources), tuple(active.holders[len(holders) :]))
        if not recording.strays:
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
    symbols = symbols if axis is None else active.emit("unbind", symbols, axis)
    active.data.update(zip(nodes, symbols, strict=True))


def recording_for(call: Call) -> tuple[Recording, list[Tensor]]:
    """Return the recording for a call, and the tensors that its plan takes."""
    key, holders = call.key_and_holders()
    recording = call.network._recordings.get(key)
    if recording is None:
        record = torch.compiler.disable(_record) if torch.compiler.is_compiling() else _record
        recording = record(call, key, holders)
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
    (plan, _, _), operands = recording_for(call)
    room = call.network.memory_budget // operands[0].element_size()
    n_data, sizes = len(call.tensors), zip(operands[0].shape, plan.program.shapes[0], strict=True)
    batch = math.prod([size for size, planned in sizes if isinstance(planned, Batch)])
    if max(plan.largest_fixed, plan.largest_per_sample * batch) <= room:
        return runtime.run(plan, operands, room)

    n_rows = len(operands[0])
    per_row = plan.largest_per_sample * batch // max(n_rows, 1)
    if max(plan.largest_fixed, per_row) > room or not _divisible(plan, n_data):
        needed = max(plan.largest_fixed, per_row if per_row > room else per_row * n_rows)
        raise MemoryError(
            call.network._over_budget(readable_bytes(needed * operands[0].element_size()))
        )
    return in_parts(
        lambda *tensors: runtime.run(plan, tensors, room),
        operands[:n_data],
        room // per_row,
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


def _divisible(plan: Plan, n_data: int) -> bool:
    """Return whether each row of the result depends on that row of the data alone."""
    program = plan.program
    for step in program.steps:
        shape = program.shapes[step.reads[0]] if step.reads else ()
        if step.kernel == "split" or (
            step.kernel == "renormalize"
            and any(isinstance(shape[i], Batch) for i in step.settings[1])
        ):
            return False
    patterns = [
        [axis for axis, size in enumerate(program.shapes[value]) if isinstance(size, Batch)]
        for value in (program.output, *program.inputs)
    ]
    return n_data > 0 and patterns == [[0]] * (1 + n_data) + [[]] * (len(patterns) - 1 - n_data)
