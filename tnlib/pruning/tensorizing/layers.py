"""The dense layers that can be tensorized, each seen as ``rows @ matrix + bias``."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from tnlib.checkpoint.attachments import named_modules, plain
from tnlib.models import LowRankConv2d, LowRankLinear, MPOLinear
from tnlib.models.low_rank import LowRank

Replacement = LowRank | MPOLinear


@dataclass(eq=False)
class Dense:
    """An ``nn.Linear``. Subclasses stand for other layers."""

    name: str
    module: nn.Module
    takes_mpo = True

    def __post_init__(self) -> None:
        self.weight: Tensor = self.module.get_parameter("weight")
        self.bias: Tensor | None = self.module.bias  # type: ignore[assignment]
        self.n_inputs, self.n_outputs = self.matrix.shape

    @property
    def matrix(self) -> Tensor:
        """The weight as ``(input, output)``."""
        return self.weight.detach().flatten(1).T

    def input_rows(self, x: Tensor) -> Tensor:
        return x.reshape(-1, self.n_inputs)

    def output_rows(self, y: Tensor) -> Tensor:
        return y.reshape(-1, self.n_outputs)

    def blank_low_rank(self) -> LowRank:
        has_bias, weight = self.bias is not None, self.weight
        return LowRankLinear(
            self.n_inputs, self.n_outputs, has_bias, weight.device, weight.dtype, rank=1
        )

    def blank_mpo(self, n_cores: int | None) -> MPOLinear:
        arguments = self.bias is not None, self.weight.device, self.weight.dtype
        return MPOLinear(self.n_inputs, self.n_outputs, *arguments, rank=1, n_cores=n_cores)


class Transposed(Dense):
    """GPT-2's ``Conv1D``, which is a linear layer that stores its weight the other way round."""

    @property
    def matrix(self) -> Tensor:
        return self.weight.detach()


class Convolution(Dense):
    """An ``nn.Conv2d``, whose rows are patches."""

    module: nn.Conv2d
    takes_mpo = False

    def input_rows(self, x: Tensor) -> Tensor:
        conv = self.module
        padded = nn.functional.pad(x, conv._reversed_padding_repeated_twice)
        patches = nn.functional.unfold(padded, conv.kernel_size, conv.dilation, 0, conv.stride)
        return patches.mT.reshape(-1, self.n_inputs)

    def output_rows(self, y: Tensor) -> Tensor:
        return y.movedim(-3, -1).reshape(-1, self.n_outputs)

    def blank_low_rank(self) -> LowRank:
        conv, like = self.module, (self.weight.device, self.weight.dtype)
        window = conv.kernel_size, conv.stride, conv.padding, conv.dilation
        return LowRankConv2d(
            conv.in_channels, self.n_outputs, *window, self.bias is not None, *like, rank=1
        )


def _kind_of(module: nn.Module) -> type[Dense] | None:
    """Subclasses may compute anything, so only the classes themselves count."""
    if type(module) is nn.Conv2d:
        return Convolution if module.groups == 1 and module.padding_mode == "zeros" else None
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):
        return Transposed
    return Dense if type(module) is nn.Linear else None


def find_dense(model: nn.Module, names: Sequence[str] | None, only_mpo: bool) -> list[Dense]:
    """Return the named layers, or all. Those with tied, masked or derived weights are left alone."""
    uses = Counter(id(it) for _, it in model.named_parameters(remove_duplicate=False))
    found = {
        name: kind(name, it)
        for name, it in named_modules(model)
        if (kind := _kind_of(it))
        and (kind.takes_mpo or not only_mpo)
        and "forward" not in vars(it)
        and all(uses[id(tensor)] == 1 for tensor in (it.weight, it.bias) if tensor is not None)
    }
    wanted = list(found if names is None else dict.fromkeys(map(plain, names)))
    if not wanted or not set(wanted) <= set(found):
        raise ValueError(
            f"the layers that can be tensorized are {list(found)!s:.600}"
            + (f", got {list(names)}" if names is not None else "")
            + "; those with tied, masked or parametrized weights stay dense"
            + ", and so do convolutions with structure='mpo'" * only_mpo
        )
    return [found[name] for name in wanted]


@contextmanager
def intercepted(
    layers: Sequence[Dense], forward: Callable[[Dense, Tensor], Tensor]
) -> Iterator[None]:
    """Meanwhile, let ``forward(layer, x)`` compute these layers. Their hooks run around it."""
    with ExitStack() as stack:
        for layer in layers:
            vars(layer.module)["forward"] = partial(forward, layer)
            stack.callback(delattr, layer.module, "forward")
            # Torch's own transformer layers skip their submodules unless those have hooks.
            stack.enter_context(layer.module.register_forward_pre_hook(lambda *_: None))
        yield


def dense_output(layer: Dense, x: Tensor) -> Tensor:
    return type(layer.module).forward(layer.module, x)
