"""Finds how much the outputs depend on the values inside a model, by ordinary backward passes.

Each sample's outputs are probed in a random direction. The signs are random, so that sums of squared
gradients over a batch have no cross terms on average.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

import torch
from torch import Tensor, nn

from tnlib.modules import in_mode
from tnlib.training.batches import Inputs, called, output_of, parts, select
from tnlib.training.data import Source
from tnlib.training.pretrained import n_tokens, padding_of

N_SAMPLES, _BATCH_SIZE = 4096, 32
_N_TOKENS, _TOKENS_PER_CALL = 16_384, 512
MOST_ELEMENTS = 64 * 10**6  # Of the values of one kind that are held at once.
# Takes a value inside the model, and a function to call with its gradient. Returns it for further use.
Tap = Callable[[Tensor, Callable[[Tensor], None]], Tensor]


class Watcher(Protocol):
    def watching(self, tap: Tap) -> AbstractContextManager[None]:
        """Meanwhile, make the model pass the values of interest through ``tap``."""


class Rows:
    """Keeps rows of values and of their gradients, until there are too many."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._n_elements = self._n_offered = 0

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def add(self, values: Tensor, gradients: Tensor) -> None:
        self._n_offered += len(values)
        if self._n_elements < MOST_ELEMENTS and len(values):
            self._n_elements += max(values.numel(), gradients.numel())
            self._pairs.append((values.detach().cpu(), gradients.cpu()))

    def joined(self) -> tuple[Tensor, Tensor, float]:
        """Return all of both, and how many rows each stands for. They are no longer kept."""
        values, gradients = map(torch.cat, zip(*self._pairs, strict=True))
        self._pairs = []
        check_finite(*values.aminmax(), *gradients.aminmax())
        return values, gradients, self._n_offered / len(values)


def check_finite(*measured: Tensor) -> None:
    if not all(it.isfinite().all() for it in measured):
        raise ValueError("the model's outputs or gradients are NaN or infinite on this data")


def probed(
    model: nn.Module, x: Inputs, classifies: bool | None, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the outputs, and a random direction for each, larger where a change would matter more.

    Unless ``classifies`` is given, outputs count as logits if the model calls them so.
    """
    with torch.enable_grad():
        output = output_of(result := called(model, x))
    classifies = hasattr(result, "logits") if classifies is None else classifies
    values, shape = output.detach(), output.shape
    probe = torch.randint(2, shape, generator=generator, device="cpu", dtype=torch.int8).to(values)
    probe = probe.mul_(2).sub_(1)
    if classifies and values.ndim in (2, 3) and shape[-1] > 1:
        # The Fisher metric of a softmax. A classifier's is softened, as it is almost always saturated.
        spread = values.real.std(1, keepdim=True).clamp(min=1e-20) if values.ndim == 2 else None
        p = (values.real if spread is None else values.real / spread).softmax(-1)
        probe *= p.sqrt()
        probe -= p.mul_(probe.real.sum(-1, keepdim=True))
        probe = probe if spread is None else probe / spread
    padding = padding_of(x, values)
    return output, probe if padding is None else probe.masked_fill_(padding, 0)


def sample_size(source: Source) -> tuple[int, int]:
    """Return how many samples to measure on, and how many of them in one call."""
    if source.is_together:  # Every call runs on all rows.
        return N_SAMPLES, N_SAMPLES // 16
    if not (length := n_tokens(source.sample(8)[0])):
        return N_SAMPLES, _BATCH_SIZE
    return min(N_SAMPLES, max(1, _N_TOKENS // length)), max(1, _TOKENS_PER_CALL // length)


def gradients(
    model: nn.Module,
    sample: Source,
    classifies: bool | None,
    parameters: Sequence[Tensor],
    watchers: Sequence[Watcher],
) -> Iterator[tuple[Tensor, ...]]:
    """Yield the gradients of probed outputs, batch by batch, even of frozen parameters."""
    count, batch_size = sample_size(sample)
    generator, x = torch.Generator().manual_seed(0), sample.sample(count)[0]
    order = torch.arange(count, device=parts(x)[0].device) % sample.n_samples
    tapped: dict[Tensor, Callable[[Tensor], None]] = {}

    def tap(value: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        if torch.is_grad_enabled():  # A copy, since the model may go on to change it in place.
            value = value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
            tapped[value] = receive
        return value.clone()

    with ExitStack() as stack:
        for parameter in (it for it in parameters if not it.requires_grad):
            stack.callback(parameter.requires_grad_().requires_grad_, False)
        for context in (in_mode(model, False), *[it.watching(tap) for it in watchers]):
            stack.enter_context(context)
        for rows in order.split(batch_size):
            output, probe = probed(model, select((x, None), rows)[0], classifies, generator)
            if not (wanted := [*parameters, *tapped]):
                return
            found = torch.autograd.grad(output, wanted, probe, materialize_grads=True)
            for receive, gradient in zip(tapped.values(), found[len(parameters) :], strict=True):
                receive(gradient)
            tapped.clear()
            yield found[: len(parameters)]
