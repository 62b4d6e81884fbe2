"""The tape kernel: many small steps of a plan as one compiled call, and one autograd node.

Small steps cost torch far more in calls and copies than in arithmetic. Large ones are faster in
its BLAS, so each kind of call compares estimates once.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tnlib.kernels import fusing
from tnlib.kernels.magnitudes import Magnitudes
from tnlib.planning.program import with_batch
from tnlib.planning.shapes import FLOPS_PER_CALL
from tnlib.planning.tails import Tail

if TYPE_CHECKING:
    from tnlib.kernels.tape.cpu import Player

_FLOPS_PER_CYCLE = 25
_CALLS_PER_STEP = 3  # With its views. Starting a tape takes as long as two steps.
_MOST_CHOICES = 64


class Job(NamedTuple):
    """A tape, a batch size, the same steps in torch, and a list for the magnitudes it measures."""

    player: "Player"
    batch: int
    portable: Callable[..., Tensor]
    measured: list[Magnitudes]


_KERNEL = fusing.Fusable(
    lambda job, *tensors: job.portable(*tensors),
    lambda job, keep, *tensors: job.player.forward(job.batch, keep, tensors, job.measured),
    lambda job, tensors, saved, *rest: job.player.backward(job.batch, tensors, saved[0], *rest),
)


def _player(tail: Tail, dtype: torch.dtype, is_single: bool) -> "Player":
    if (dtype, is_single) not in tail.tapes:
        cpu = fusing.imported(f"{__name__}.cpu")
        tail.tapes[dtype, is_single] = cpu.Player(tail, dtype, is_single)
    return tail.tapes[dtype, is_single]


def _is_faster(tail: Tail, batch: int, cycles: float, threads: int) -> bool:
    work = (tail.fixed_cost + tail.sample_cost * batch) / threads
    n_calls_saved = _CALLS_PER_STEP * (len(tail.steps) - 2) - len(tail.inputs) / 8
    return _FLOPS_PER_CYCLE * cycles < FLOPS_PER_CALL * n_calls_saved + work


def _choose(
    tail: Tail,
    shapes: tuple[torch.Size, ...],
    dtype: torch.dtype,
    keep: bool,
    room: int,
    threads: int,
) -> tuple["Player", int] | None:
    """Return the fastest tape and the batch size, if a tape suits the shapes and beats torch."""
    batch = 0 if tail.batched is None else shapes[tail.batched][:1].numel()
    if list(shapes) != [with_batch(tail.program.shapes[value], batch) for value in tail.inputs]:
        return None
    players = [_player(tail, dtype, is_single) for is_single in (False, True)[: 1 + (batch == 1)]]
    player = min(players, key=lambda player: player.launch(batch, keep).cycles)
    launch = player.launch(batch, keep)
    fits = max(launch.n_values, threads * player.scratch) <= room
    return (player, batch) if fits and _is_faster(tail, batch, launch.cycles, threads) else None


def play(
    tail: Tail,
    portable: Callable[..., Tensor],
    room: int,
    tensors: Sequence[Tensor],
    measured: list[Magnitudes],
) -> Tensor | None:
    """Return the result of a tail, or None if its steps should run one by one.

    Args:
        tail: The steps.
        portable: The same in torch, for double backward.
        room: The most elements for one of its arrays.
        tensors: The tail's inputs.
        measured: Gets the magnitudes of the watched values.
    """
    if not fusing.suits(tensors):
        return None
    shapes, keep = tuple([tensor.shape for tensor in tensors]), fusing.needs_gradient(tensors)
    key = (shapes, tensors[0].dtype, keep, room, torch.get_num_threads())
    choice: Any = tail.choices.get(key, ...)
    if choice is ...:
        if len(tail.choices) >= _MOST_CHOICES:
            tail.choices.clear()
        choice = tail.choices[key] = _choose(tail, *key)
    if choice is None:
        return None
    player, batch = choice
    return fusing.run_fused(_KERNEL, Job(player, batch, portable, measured), tensors)
