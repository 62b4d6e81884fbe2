"""Records a network's ``contract()`` once for each kind of call, and finds its plan again."""

from dataclasses import fields, is_dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from tnlib import runtime
from tnlib.compiler.ir import Program, batch_axes
from tnlib.graph import guards, inputs
from tnlib.graph.axes import Axis, is_node
from tnlib.graph.edge import Edge
from tnlib.graph.recorder import Origin, Recorder, Symbol, recording_lock
from tnlib.graph.storage import attribute, is_network

if TYPE_CHECKING:
    from tnlib.graph.network import TensorNetwork
    from tnlib.graph.node import Node

Options = dict[str, object]
_MOST_RECORDINGS = 32


class Recording(NamedTuple):
    """A plan, and where its inputs come from.

    Attributes:
        executable: The compiled steps.
        origins: The place of each input.
        batch_axes: Those of the first input.
        n_data: How many of the inputs are data. They come first.
        captured: Tensors and networks that ``contract()`` found outside its arguments. They may
            differ on the next call, so a recording that has any is used only once.
        guards: What ``contract()`` could read. The plan is right while all of it stays the same.
        keyed: The objects whose ids are in the key. While they live, no others get those ids.
    """

    executable: runtime.Executable
    origins: tuple[Origin, ...]
    batch_axes: tuple[int, ...]
    n_data: int
    captured: tuple[object, ...]
    guards: tuple[guards.Guard, ...]
    keyed: tuple[object, ...]


def recording_for(
    network: "TensorNetwork", method: str, given: object, args: tuple[object, ...], options: Options
) -> tuple[Recording, list[Tensor]]:
    """Return the recording for a call of a method on some data, and the tensors that it takes."""
    is_list, nodes = not isinstance(given, Tensor), network._data_nodes.values()
    data = [] if given is None else inputs.as_tensors(given)
    if len(data) > 1:
        inputs.check_batches(nodes, data)
    arguments: list[Any] = [network, *data]
    others: list[object] = []
    skip = inputs.n_batch_axes(next(iter(nodes))) if data else 0
    shapes = tuple([(tensor.ndim, *tensor.shape[skip:]) for tensor in data])
    frozen = _frozen((args, options), arguments, others) if args or options else ()
    key = method, network.training, is_list, shapes, frozen
    recording = network._recordings.get(key)
    if recording is None or not guards.hold(recording.guards):
        record = torch.compiler.disable(_record) if torch.compiler.is_compiling() else _record
        recording = record(key, data, args, options, arguments, others)
        arguments += recording.captured
    operands = []
    for position, path in recording.origins:
        found = arguments[position]
        for name in path:
            found = attribute(found, name)
        operands.append(found)
    if len(operands) > len(data):
        dtype = operands[len(data)].dtype
        for i, tensor in enumerate(data):
            if tensor.dtype != dtype:
                operands[i] = inputs.cast(tensor, dtype)
    return recording, operands


def _frozen(value: object, arguments: list[object], others: list[object]) -> object:
    """Return an option's part of the key.

    Its tensors and networks are added to ``arguments``, and what needs guards to ``others``.
    """
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return kind, value
    if isinstance(value, list | tuple | dict | set | frozenset):
        others += [] if kind in (list, tuple, dict) else [kind]
        return kind, *[_frozen(item, arguments, others) for item in guards.contents(value)]
    same = tuple([i for i, earlier in enumerate(arguments) if earlier is value])
    if isinstance(value, Tensor):
        arguments.append(value)
        return Tensor, same, tuple(value.shape), value.dtype
    if is_network(value):
        arguments.append(value)
        others.append(value)
        data = [node._value for node in value._data_nodes.values() if node._value is not None]
        return kind, same, value._revision, _frozen(data, arguments, others)
    if isinstance(value, guards.CONSTANTS):
        return kind, value, str(value) if value == 0 else ""  # -0.0 equals 0.0.
    if is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        others.append(kind)
        return kind, *[_frozen(getattr(value, it.name), arguments, others) for it in fields(kind)]
    others.append(value)
    return kind, value if isinstance(value, MethodType | Edge | Axis) else id(value)


def _record(
    key: tuple[str, bool, bool, object, object],
    data: list[Tensor],
    args: tuple[object, ...],
    options: Options,
    arguments: list[Any],
    others: list[object],
) -> Recording:
    (method, _, is_list, _, _), network, active = key, arguments[0], Recorder(arguments)
    with recording_lock:
        readable = guards.Search(network, method, others)
        if data:
            active.bind(data, is_list)
        program = _traced(active, readable, method, args, options)
        recording = Recording(
            runtime.compile_program(program),
            tuple(active.origins),
            batch_axes(program.shapes[0]),
            len(data),
            tuple(active.arguments[len(arguments) :]),
            (*readable.guards, *[guards.Guard(guards.tied, network, *it) for it in active.tied]),
            tuple([it for it in others if not is_network(it)]),
        )
        recordings = network._recordings
        recordings.pop(key, None)
        if readable.is_complete and not (recording.captured or active.uses_values):
            recordings[key] = recording
            if len(recordings) > _MOST_RECORDINGS:
                del recordings[next(iter(recordings))]  # The oldest.
    return recording


def _traced(
    active: Recorder, found: guards.Search, method: str, args: tuple[object, ...], options: Options
) -> Program:
    with guards.keeping_nodes(found.containers), active.active():
        result = getattr(active.network, method)(*args, **options)
        if not is_node(result):
            raise TypeError(f"{method}() must return a Node, got {type(result).__name__}")
        output = cast(Symbol, result._operand())
        active.check([output])
    return active.builder.finish(output.value)


def program_of(network: "TensorNetwork", given: object) -> "tuple[Program, dict[int, Node]]":
    """Record ``contract()`` without compiling it. Also return the leaves, by their values."""
    data = [] if given is None else inputs.as_tensors(given)
    active = Recorder([network, *data])
    if data:
        active.bind(data, not isinstance(given, Tensor))
    program = _traced(active, guards.Search(network, "contract", []), "contract", (), {})
    read = [node for node in network._nodes.values() if node._slot in active._stored]
    return program, {active._stored[node._slot].value: node for node in read}
