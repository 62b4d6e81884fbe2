"""Matches a network's input to its data nodes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.graph.axes import is_batch

if TYPE_CHECKING:
    from tnlib.graph.node import Node

Data = Tensor | Sequence[Tensor]
Shape = tuple[int, ...]

_captured: ContextVar[dict[object, Any] | None] = ContextVar("captured", default=None)


@contextmanager
def capturing() -> Iterator[dict[object, Any]]:
    """Collect what a subclass's ``add_data`` gives to data nodes, instead of storing it in them."""
    token = _captured.set(found := {})  # type: ignore[var-annotated]
    try:
        yield found
    finally:
        _captured.reset(token)


def capture(receiver: object, data: Data) -> bool:
    found = _captured.get()
    if found is not None:
        found[receiver] = data
    return found is not None


def as_tensors(data: object) -> list[Tensor]:
    tensors: list[Any] = list(data) if isinstance(data, (list, tuple)) else [data]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a tensor or a list of tensors, got {type(tensor).__name__}")
    return tensors


def n_batch_axes(node: "Node") -> int:
    """Return how many batch axes a data node begins with."""
    n = 0
    while n < len(node._base_names) and is_batch(node._base_names[n]):
        n += 1
    return n


def fits(shape: Sequence[int], node: "Node") -> bool:
    """Return whether a shape is that of a node, but for the sizes of batch axes."""
    sizes = zip(shape, node._sizes(), node._base_names, strict=False)
    return len(shape) == node.rank and all(a == b or is_batch(name) for a, b, name in sizes)


def _spell(shape: Sequence[int], names: Sequence[str]) -> str:
    parts = [name if is_batch(name) else str(size) for size, name in zip(shape, names, strict=True)]
    return f"({', '.join(parts)})"


def site_axis(nodes: Sequence["Node"], shapes: Sequence[Shape], is_list: bool) -> int | None:
    """Check the shapes of an input, and return its axis of sites if it has one."""
    if is_list or (len(nodes) == 1 and len(shapes[0]) == nodes[0].rank):
        if len(shapes) != len(nodes):
            raise ShapeError(f"expected a list of {len(nodes)} tensors, got {len(shapes)}")
        for i, (shape, node) in enumerate(zip(shapes, nodes, strict=True)):
            if not fits(shape, node):
                wanted = _spell(node._sizes(), node._base_names)
                raise ShapeError(f"expected input {i} of shape {wanted}, got {tuple(shape)}")
        return None
    (shape,), first = shapes, nodes[0]
    axis, sizes, names = n_batch_axes(first), first._sizes(), first._base_names
    if any(not fits(sizes, node) for node in nodes):
        raise ShapeError("the inputs have different sizes, so give them as a list of tensors")
    if shape[axis : axis + 1] == (len(nodes),) and fits(shape[:axis] + shape[axis + 1 :], first):
        return axis
    wanted = _spell((*sizes[:axis], len(nodes), *sizes[axis:]), (*names[:axis], "", *names[axis:]))
    hint = ""
    if shape[axis:] == (len(nodes),):
        hint = f"; embed it first, for example with embeddings.poly(x, degree={sizes[-1] - 1})"
    raise ShapeError(f"expected input of shape {wanted}, got {tuple(shape)}{hint}")


def check_batches(nodes: Iterable["Node"], tensors: Sequence[Tensor]) -> None:
    """Raise if axes of one name differ in size, since a size of 1 would broadcast silently."""
    sizes: dict[str, int] = {}
    for node, tensor in zip(nodes, tensors, strict=False):
        for axis in range(min(n_batch_axes(node), tensor.ndim)):
            name, size = f"{node._base_names[axis]}{axis}", tensor.shape[axis]
            if sizes.setdefault(name, size) != size:
                raise ShapeError(f"the inputs have batches of {sizes[name]} and of {size} samples")


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert input to a model's dtype where nothing is lost or autocast is on; else raise."""
    if tensor.dtype == dtype:
        return tensor
    device = tensor.device.type
    if tensor.is_floating_point() or tensor.is_complex():
        if torch.finfo(tensor.dtype).eps == torch.finfo(dtype).eps:
            return tensor if tensor.is_complex() else tensor.to(dtype)
        if device == "meta" or not torch.is_autocast_enabled(device):
            raise TypeError(
                f"expected input of dtype {dtype}, like the model, got {tensor.dtype}; "
                "convert one of them with .to()"
            )
    return tensor.to(dtype)
