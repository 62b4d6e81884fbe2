"""What expansions, reconciliations and remainders share, and the steps before and after them."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from tnlib.arguments import arguments_of
from tnlib.kernels.layer_norm import EPS

Step = str | nn.Module | Callable[[Tensor], Tensor]
Steps = Step | Sequence[Step] | None


class Part(nn.Module):
    """A part of a head. It keeps each constructor argument in an attribute of that name."""

    _in_use = False
    _built_from: tuple[str, ...] = ()  # The attributes that a head reads only once.

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if self._in_use and name in self._built_from:
            raise AttributeError(
                f"a head has been built from {type(self).__name__}.{name}, so that cannot change; "
                "build a new part and a new head"
            )
        super().__setattr__(name, value)

    def claimed(self) -> Self:
        """Return this part for a head, or a copy if another head has it already."""
        part = copy.deepcopy(self) if self._in_use else self
        part._in_use = True
        return part

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in arguments_of(self).items()]
        shown = [text for text in given if not text.endswith(("=None", "=[]"))]
        return f"{type(self).__name__}({', '.join(shown)})"


class _Function(nn.Module):
    """A step for which torch has no module that works at any size."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        if self.name == "batch_norm":
            raise ValueError("'batch_norm' gets its size from a head; give nn.BatchNorm1d(size)")
        return x.exp() if self.name == "exp" else nn.functional.layer_norm(x, x.shape[-1:], eps=EPS)


_NAMED: dict[str, Callable[[], nn.Module]] = {
    "celu": nn.CELU,
    "dropout": nn.Dropout,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
    "log_softmax": partial(nn.LogSoftmax, dim=-1),
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "softmax": partial(nn.Softmax, dim=-1),
    "softplus": nn.Softplus,
    "tanh": nn.Tanh,
    **{name: partial(_Function, name) for name in ("batch_norm", "exp", "layer_norm")},
}


class _Plain(nn.Module):
    """A user's function as a step."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


# These are saved by their names. Dropout's function would go on dropping in eval mode.
_NAME_OF = {
    getattr(package, name): name
    for package in (torch, nn.functional)
    for name in _NAMED.keys() - {"batch_norm", "layer_norm"}
    if hasattr(package, name)
}


def _checked(step: object) -> Step:
    if isinstance(step, type) or not (callable(step) or step in _NAMED):
        raise ValueError(
            f"a step must be a module, a function or one of {list(_NAMED)}, got {step!r}"
        )
    return next((name for function, name in _NAME_OF.items() if function is step), step)  # type: ignore[arg-type]


class Processing(nn.Module):
    """Steps that keep the shape ``(batch, size)``. They are submodules, so they train and save."""

    _modules: dict[str, nn.Module]  # type: ignore[assignment]

    def __init__(self, steps: Steps) -> None:
        super().__init__()
        listed: Any = (
            steps if isinstance(steps, list | tuple) else () if steps is None else (steps,)
        )
        self.given = tuple(map(_checked, listed))
        for number, step in enumerate(self.given):
            module = _NAMED[step]() if isinstance(step, str) else step
            self.add_module(
                str(number), module if isinstance(module, nn.Module) else _Plain(module)
            )

    def bind(self, size: int) -> None:
        """Create the steps that need to know the size."""
        for number, step in enumerate(self.given):
            if step == "batch_norm":
                self.add_module(str(number), nn.BatchNorm1d(size))

    def arguments(self) -> list[Step]:
        """Return the steps as they would be given now."""
        pairs = zip(self.given, self._modules.values(), strict=True)
        return [module if isinstance(step, nn.Module) else step for step, module in pairs]

    def applied(self, x: Tensor) -> Tensor:
        """Like calling it, but free if there are no steps."""
        return self(x) if self.given else x

    def forward(self, x: Tensor) -> Tensor:
        for step in self._modules.values():
            x = step(x)
        return x

    def __repr__(self) -> str:
        return repr(self.arguments())


def check_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not number > 0:
            raise ValueError(f"{name} must be positive, got {number}")
