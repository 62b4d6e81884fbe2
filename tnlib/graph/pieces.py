"""What ``node.tensor`` is in a packed network: a view that stands in for a parameter."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, cast

import torch
from torch import Tensor

from tnlib.graph.storage import Place, piece_of

if TYPE_CHECKING:
    from tnlib.graph.node import Node

Options = dict[str, object]
_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")
_RESHAPES = ("set_", "resize_", "resize_as_", "squeeze_", "unsqueeze_", "t_", "transpose_")
_UNPACK = "call unpack() on its network, or build that with packed=False"


def target_of(func: Any, args: Sequence[object], kwargs: Options) -> tuple[str, object, bool]:
    """Return the name of a torch function, its first tensor, and whether it writes to that."""
    name = getattr(func, "__name__", "")
    name = f"{name[2:5]} {func.__self__.__name__}" if name in ("__get__", "__set__") else name
    writes = name in _WRITES or "out" in kwargs or (name[-1:] == "_" and name[:1] != "_")
    return name, kwargs.get("out", args[0] if args else kwargs.get("tensor")), writes


class Piece(Tensor):
    """A node's part of a flat parameter. A plain view would swallow writes and have no gradient.

    Operations return plain tensors. Only ``detach`` returns a piece, of no node, because
    ``nn.Parameter`` demands that.
    """

    __module__ = "torch"  # opt_einsum and others choose their back end by this.
    _node: "Node | None" = None

    @staticmethod
    def of(node: "Node") -> "Piece":
        with torch.inference_mode(False), torch.enable_grad():  # It may be kept, and used later.
            piece = node.require_tensor().as_subclass(Piece)
        piece._node = node
        return piece

    def is_current(self, node: "Node") -> bool:
        """Return whether this is still the memory that ``node`` uses."""
        is_packed = self._node is node and node._slot.piece is not None
        return is_packed and self.is_set_to(node.require_tensor())

    def _place(self) -> tuple[Tensor, Place | None]:
        """Return the flat parameter, and the place in it."""
        node = cast("Node", self._node)
        if not self.is_current(node):
            raise RuntimeError(
                f"the parameter that held this tensor of {node.name!r} has been replaced; "
                "read node.tensor again"
            )
        return node.parameter_slice()[0], node._slot.piece

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, target, writes = target_of(func, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
                _check_inputs(args[1] if func is torch.autograd.grad else kwargs.get("inputs"))
            if isinstance(target, Piece) and target._node is not None:
                if name in _AS_PARAMETER:
                    return _AS_PARAMETER[name](*args, **kwargs)
                if name in _RESHAPES:
                    raise RuntimeError(f"{name} cannot change a packed node; assign node.tensor")
                if writes:
                    target._place()
            result = func(*args, **kwargs)
            return result.as_subclass(Piece) if func is Tensor.detach else result

    def _plain(self) -> Tensor:
        plain = self.as_subclass(Tensor).detach().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(plain, self.requires_grad) if "_is_param" in vars(self) else plain

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._plain().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())


def _check_inputs(inputs: Tensor | Iterable[object] | None) -> None:
    for tensor in [inputs] if isinstance(inputs, Tensor) else inputs or ():
        if isinstance(tensor, Piece) and tensor._node is not None:
            raise RuntimeError(f"autograd cannot single out a packed node; {_UNPACK}")


def _overwrite(view: Tensor, values: Tensor | None, what: str) -> None:
    kinds = [None if it is None else (it.shape, it.dtype, it.device) for it in (view, values)]
    if values is None or kinds[0] != kinds[1]:
        raise RuntimeError(f"{what} of a packed node needs {kinds[0]}, got {kinds[1]}; {_UNPACK}")
    view.detach().copy_(values.detach().clone())


def _grad(piece: Piece) -> Tensor | None:
    whole, place = piece._place()
    return None if whole.grad is None else piece_of(whole.grad, place)


def _set_grad(piece: Piece, values: Tensor | None) -> None:
    whole, place = piece._place()
    if values is not None or whole.grad is not None:
        grad = torch.zeros_like(whole) if whole.grad is None else whole.grad
        _overwrite(piece_of(grad, place), values, "grad")
        whole.grad = grad


def _require_grad(piece: Piece, requires_grad: bool = True) -> Tensor:
    node = cast("Node", piece._node)
    if piece._place()[0].requires_grad == requires_grad:
        return piece
    node.network.unpack()
    return node.require_tensor().requires_grad_(requires_grad)


def _register_hook(piece: Piece, hook: Callable[[Tensor], Tensor | None]) -> object:
    whole, place = piece._place()

    def on_whole(grad: Tensor) -> Tensor:
        grad = grad.clone()
        if (new := hook(piece_of(grad, place).clone())) is not None:
            piece_of(grad, place).copy_(new)
        return grad

    return whole.register_hook(on_whole)


_AS_PARAMETER: dict[str, Callable[..., object]] = {
    "get data": lambda piece: piece_of(*piece._place()).data,
    "set data": lambda piece, values: _overwrite(piece_of(*piece._place()).data, values, "data"),
    "get grad": _grad,
    "set grad": _set_grad,
    "set requires_grad": _require_grad,
    "requires_grad_": _require_grad,
    "register_hook": _register_hook,
}
