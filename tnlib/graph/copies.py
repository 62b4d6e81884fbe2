"""Copy nodes and their products, which hold only a diagonal.

Axis ``i`` of such a node is tied to axis ``ties[i]`` of the smaller tensor that it holds, and the
node is zero wherever tied axes differ. A copy node ties all its axes to a vector of ones.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tnlib.compiler import ops
from tnlib.compiler.ir import Axes
from tnlib.graph.pieces import Piece, target_of
from tnlib.graph.recorder import Value, apply

if TYPE_CHECKING:
    from tnlib.graph.node import Node


def formed(node: Node) -> Value:
    """Return all the entries of a node with ties. A plan checks the memory budget itself."""
    held = node._operand(False)
    if isinstance(held, Tensor):
        node.network.check_budget(node.numel() * held.element_size())
    return apply(ops.Diagonal(node._slot.ties), [held])[0]


@lru_cache(maxsize=1024)
def united(op: ops.Einsum, ties: tuple[Axes, ...]) -> tuple[ops.Einsum, Axes]:
    """Return an einsum of nodes as one of the tensors that they hold, and its result's ties."""
    parents: dict[int, int] = {}

    def root(label: int) -> int:
        while parents.setdefault(label, label) != label:
            parents[label] = label = parents[parents[label]]
        return label

    inputs = []
    for labels, own in zip(op.inputs, ties, strict=True):
        firsts: dict[int, int] = {}
        for axis, label in zip(own or range(len(labels)), labels, strict=True):
            parents[root(label)] = root(firsts.setdefault(axis, label))
        inputs.append([firsts[axis] for axis in sorted(firsts)])
    number: dict[int, int] = {}
    *held, wanted = [
        tuple([number.setdefault(root(label), len(number)) for label in labels])
        for labels in (*inputs, op.output)
    ]
    output = tuple(dict.fromkeys(wanted))
    left = () if output == wanted else tuple(map(output.index, wanted))
    return ops.Einsum(tuple(held), output), left


class Formed(Piece):
    """What ``node.tensor`` is for a copy node. Writing to it or its views makes it the node's own."""

    __module__ = "torch"
    _source: Node  # Of the whole tensor.
    _whole: Formed | None = None  # Of a view.

    @staticmethod
    def of(node: Node) -> Formed:
        with torch.inference_mode(False):
            tensor = node.require_tensor().contiguous().as_subclass(Formed)
        tensor._source = node
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, target, writes = target_of(func, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if not isinstance(target, Formed):
                return func(*args, **kwargs or {})
            whole = target if target._whole is None else target._whole
            if name.startswith("set ") or name == "requires_grad_":
                writes = target is whole
            if writes and isinstance(whole, Formed):
                whole._adopt()
            return _marked(func(*args, **kwargs or {}), whole)

    def _adopt(self) -> None:
        node = self._source
        if not node._slot.ties or (node.shape, node.dtype) != (self.shape, self.dtype):
            raise RuntimeError(f"copy node {node.name!r} has changed; read node.tensor again")
        del self._source
        self.__class__ = Tensor  # type: ignore[assignment]  # The caller holds this object.
        node.set_tensor(self)


def _marked(result: object, whole: Tensor) -> object:
    """Let the views among an operation's results know the tensor that they belong to."""
    if type(result) is tuple:
        return tuple(_marked(it, whole) for it in result)
    if type(result) is not Tensor or type(whole) is not Formed or result.layout != torch.strided:
        return result
    if result.untyped_storage() is whole.untyped_storage():
        result = result.as_subclass(Formed)
        result._whole = whole
    return result
