"""Steps before and after the parts of a head, given by name or as modules."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from tnlib.kernels.layer_norm import EPS

Step = str | nn.Module
Steps = Step | Sequence[Step] | None


class _Function(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        if self.name == "exp":
            return x.exp()
        return nn.functional.layer_norm(x, x.shape[-1:], eps=EPS)

    def extra_repr(self) -> str:
        return self.name


_NAMED: dict[str, Callable[[], nn.Module]] = {
    "batch_norm": nn.Identity,  # Until bind() knows the size.
    "celu": nn.CELU,
    "dropout": nn.Dropout,
    "elu": nn.ELU,
    "exp": partial(_Function, "exp"),
    "gelu": nn.GELU,
    "layer_norm": partial(_Function, "layer_norm"),
    "leaky_relu": nn.LeakyReLU,
    "log_softmax": partial(nn.LogSoftmax, dim=-1),
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "softmax": partial(nn.Softmax, dim=-1),
    "softplus": nn.Softplus,
    "tanh": nn.Tanh,
}


class Processing(nn.Module):
    """Steps that keep the shape ``(batch, size)``. They are submodules, so they train and save."""

    def __init__(self, steps: Steps) -> None:
        super().__init__()
        several = isinstance(steps, list | tuple)
        self.given = tuple(steps) if several else () if steps is None else (steps,)  # type: ignore[arg-type]
        self.is_bound = "batch_norm" not in self.given
        for number, step in enumerate(self.given):
            if not isinstance(step, nn.Module) and step not in _NAMED:
                raise ValueError(f"a step must be a module or one of {list(_NAMED)}, got {step!r}")
            self.add_module(str(number), _NAMED[step]() if isinstance(step, str) else step)

    def bind(self, size: int) -> None:
        """Create the steps that need to know the size."""
        for number, step in enumerate(self.given):
            if step == "batch_norm":
                self.add_module(str(number), nn.BatchNorm1d(size))
        self.is_bound = True

    def arguments(self) -> list[Step]:
        """Return the steps as they would be given now."""
        pairs = zip(self.given, self._modules.values(), strict=True)
        return [step if isinstance(step, str) else module for step, module in pairs]  # type: ignore[misc]

    def __repr__(self) -> str:
        return repr(self.arguments())

    def applied(self, x: Tensor) -> Tensor:
        """Like calling it, but free if there are no steps."""
        return self(x) if self.given else x

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_bound:
            raise ValueError(
                "'batch_norm' gets its size from a head; alone, give nn.BatchNorm1d(size)"
            )
        for step in self._modules.values():
            x = step(x)  # type: ignore[misc]
        return x
