"""Divides batches among the processes of ``torchrun``, so that they compute what one would."""

import atexit
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor, nn

from tnlib.modules import device_of
from tnlib.training.batches import Inputs, checksum, length, select, tensors_of
from tnlib.training.data import Check, Source
from tnlib.training.rng import repeatable, set_states, state_of


@dataclass(frozen=True)
class World:
    """This process among ``size``. With one process, every method does nothing."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def from_main[T](self, compute: Callable[[], T]) -> T:
        """Call ``compute()`` in the first process, and give all of them its result or its error."""
        if self.size == 1:
            return compute()
        box: list[Any] = [None, None]
        if self.is_main:
            try:
                box[0] = compute()
            except Exception as error:  # The others would wait for ever.
                box[1] = error
        dist.broadcast_object_list(box)
        if box[1] is not None:
            raise box[1]
        return box[0]

    def gathered[T](self, value: T) -> list[T]:
        """Return the value of each process."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def spread(self, model: nn.Module) -> None:
        """Move a model to this process's GPU if all have it on the same one, as after ``.cuda()``."""
        device = device_of(model)
        if self.size > 1 and len(set(self.gathered(device))) == 1 and device.type == "cuda":
            model.to(torch.device("cuda", torch.cuda.current_device()))


ALONE = World()


def current_world() -> World:
    """Join the process group if ``torchrun`` started this process."""
    if not dist.is_available():
        return ALONE
    has_peers = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ
    if has_peers and not dist.is_initialized():
        if torch.cuda.is_available():
            local_rank = int(os.environ.get("LOCAL_RANK", "0"))
            torch.cuda.set_device(local_rank % torch.cuda.device_count())
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return World(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else ALONE


class Share(NamedTuple):
    """One process's part of a batch.

    Attributes:
        count: Its number of samples. If that is 0, ``x`` and ``y`` are stand-ins, with which the
            process takes part in averaging the gradients.
        weight: What its mean loss counts for in an even average over the processes.
        sample_weights: What each sample counts for, if they differ.
    """

    x: Inputs
    y: Tensor | None
    count: int  # type: ignore[assignment]
    weight: float = 1.0
    sample_weights: Tensor | None = None


def _is_sharded(source: Source, world: World) -> bool:
    """Return whether the processes have different samples. All of them must ask."""
    if source.is_sharded is None:
        with repeatable(source.generators):
            own = source.n_samples, checksum(tensors_of(source.sample(256)))
        source.is_sharded = len(set(world.gathered(own))) > 1
    return source.is_sharded


def weighted_alike(source: Source, sample_weight: ArrayLike | None, world: World) -> Source:
    """Like ``source.weighted``, but the mean weight is 1 over the samples of all processes."""
    found = source.weighted(sample_weight)
    if sample_weight is not None and found.weights is not None and world.size > 1:
        own = float(source.weights_of(sample_weight).sum())
        total, count = map(sum, zip(*world.gathered((own, source.n_samples)), strict=True))
        found.weights *= (own / source.n_samples) / (total / count)
    return found


def shares(
    source: Source, world: World, batch_size: int, check: Check, seed: int | None = None
) -> Iterator[Share]:
    """Yield this process's part of each batch. A batch is divided only if all processes hold it."""
    pairs = source.batches(batch_size, seed, check), source.weights_by_batch(batch_size, seed)
    batches = (Share(x, y, length(x), 1.0, own) for (x, y), own in zip(*pairs, strict=False))
    if world.size == 1:
        return batches
    if source.is_stream or _is_sharded(source, world):
        return _compared(batches, world)
    # All processes must shuffle alike, whichever generator a sampler draws its order from.
    states = world.from_main(lambda: [state_of(generator) for generator in source.generators])
    set_states(source.generators, states)
    with repeatable([], seed or 0):
        first = next(batches)
    return (_divided(batch, world) for batch in chain([first], batches))


def _divided(whole: Share, world: World) -> Share:
    total, weights = whole.count, whole.sample_weights
    start, stop = (math.ceil(total * rank / world.size) for rank in (world.rank, world.rank + 1))
    rows, count = slice(start, stop) if stop > start else slice(1), stop - start
    own = None if weights is None else weights[rows]
    return Share(*select(whole[:2], rows), count, count * world.size / total, own)


def _compared(batches: Iterator[Share], world: World) -> Iterator[Share]:
    """Go on until every process has run out. Only a stream's batches show if it shards itself."""
    for batch in chain(batches, repeat(None)):
        count = 0 if batch is None else batch.count
        found = world.gathered((count, batch and checksum(tensors_of(batch[:2]))))
        total = sum(n for n, _ in found)
        if not total:
            return
        if batch is not None:
            latest = batch
        if len(set(found)) == 1:
            yield _divided(latest, world)
        else:
            yield latest._replace(count=count, weight=count * world.size / total)


class _Sum(torch.autograd.Function):
    """Sums a tensor over the processes, and so its gradient too."""

    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:
        return _Sum.forward(ctx, grad)


def _joined(rows: Tensor, counts: list[int], world: World) -> Tensor:
    """Concatenate the first ``counts[rank]`` rows of each process, with their gradients."""
    blocks = [rows.new_zeros(count, *rows.shape[1:]) for count in counts]
    blocks[world.rank] = rows[: counts[world.rank]]
    return _Sum.apply(torch.cat(blocks))


def whole_batch(output: Tensor, share: Share, world: World) -> tuple[Tensor, Tensor | None] | None:
    """Return the outputs and targets of all processes, or None if they do not line up."""
    tensors = [output] if share.y is None else [output, share.y]
    has_rows = all(tensor.shape[:1] == (length(share.x),) for tensor in tensors)
    found = world.gathered((share.count, has_rows, tuple(tensor.shape[1:] for tensor in tensors)))
    counts, have_rows, shapes = zip(*found, strict=True)
    if not all(have_rows) or len(set(shapes)) > 1:
        return None
    y = None if share.y is None else _joined(share.y, list(counts), world)
    return _joined(output, list(counts), world), y


@contextmanager
def shared_statistics(model: nn.Module, share: Share, world: World) -> Iterator[None]:
    """Give the batch norms that are training the samples of all processes.

    ``nn.SyncBatchNorm`` does so by itself, but only on GPUs.
    """
    own: list[tuple[Tensor, int]] = []

    def before(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = arguments[0].movedim(1, -1)
        rows = x.flatten(0, -2)  # (position, channel), as lengths may differ by process.
        counts = world.gathered(len(rows) if share.count else 0)
        own.append((x, sum(counts[: world.rank])))
        return _joined(rows, counts, world)[(..., *[None] * (x.ndim - 2))], *arguments[1:]

    def after(_: nn.Module, arguments: object, output: Tensor) -> Tensor:
        x, start = own.pop()
        if not share.count:  # Any values will do, if the backward pass comes through here.
            return output[0].flatten().expand(x.shape).movedim(-1, 1).contiguous()
        rows = output[start : start + x.shape[:-1].numel()]
        return rows.reshape(x.shape).movedim(-1, 1).contiguous()

    with ExitStack() as hooks:
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and norm.training:
                hooks.enter_context(norm.register_forward_pre_hook(before))
                hooks.enter_context(norm.register_forward_hook(after, prepend=True))
        yield
