"""Plays a tape on tensors: splits the batch among threads and provides memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlib.kernels import jit
from tnlib.kernels.magnitudes import Magnitudes
from tnlib.kernels.simd import VECTOR_BYTES
from tnlib.kernels.tape import compiled
from tnlib.kernels.tape.assembly import Code, backward_code, forward_code
from tnlib.kernels.tape.instructions import DEPTH, FIXED, LANES
from tnlib.kernels.tape.writing import write_tape
from tnlib.planning.tails import Tail

_CYCLES_PER_THREAD = 60_000  # Below this, waking a thread costs more than it saves.
_MOST_LAUNCHES = 64
_SPARE_VECTORS = 16
_CACHED_CELLS = 1 << 17
_CYCLES_PER_UNCACHED = 1.5


class Launch(NamedTuple):
    """The integer arguments of the compiled loop, the floats that it keeps, and its cycles."""

    tables: tuple[Any, ...]
    n_values: int
    cycles: float


class Player:
    """The tape of one tail, encoded for one dtype.

    Attributes:
        scratch: The floats that each thread needs for itself.
    """

    def __init__(self, tail: Tail, dtype: torch.dtype, is_single: bool) -> None:
        self._dtype, self._length = np.dtype(f"f{dtype.itemsize}"), VECTOR_BYTES // dtype.itemsize
        self._tape = tape = write_tape(tail, is_single)
        self._spans = [
            slice(cells.start, cells.start + cells.at.size) if cells.space == FIXED else None
            for cells in tape.inputs
        ]
        self._n_fixed, self._n_lanes = tape.sizes[FIXED], tape.sizes[LANES] * self._length
        self.scratch = self._n_lanes + (DEPTH + _SPARE_VECTORS) * self._length
        self._codes: dict[Any, Code] = {None: forward_code(tape, self._length)}
        self._launches: dict[Any, Launch] = {}
        self._no_gradients = np.empty((jit.MOST_THREADS, 0), self._dtype)

    def launch(self, batch: int, keep: bool, needs: tuple[bool, ...] | None = None) -> Launch:
        """Return how to run the forward pass, or with ``needs`` the backward pass."""
        key = (batch, keep, needs, jit.n_threads())
        launch = self._launches.get(key)
        if launch is None:
            if len(self._launches) >= _MOST_LAUNCHES:
                self._launches.clear()
            launch = self._launches[key] = self._prepare(*key)
        return launch

    def _prepare(
        self, batch: int, keep: bool, needs: tuple[bool, ...] | None, threads: int
    ) -> Launch:
        if needs is not None and needs not in self._codes:
            self._codes[needs] = backward_code(self._tape, self._length, needs)
        code, n_vectors = self._codes[needs], -(-batch // self._length)
        once, each = code.cycles
        n_tasks = max(1, min(threads, n_vectors, int(each * n_vectors / _CYCLES_PER_THREAD)))
        # The values are the lanes of each vector if they are kept, then each thread's fixed cells.
        n_saved, step = self._n_lanes * n_vectors * keep, self._n_fixed * (needs is None)
        parts = enumerate(jit.cut_batch(batch, self._length, n_tasks))
        tasks = np.array([(*part, n_saved + task * step) for task, part in parts], dtype=np.int64)
        sizes = (*code.loop, self._n_fixed, self._n_lanes, int(keep))
        tables = (tasks, code.rows, code.offsets, code.numbers, sizes)
        # Every thread goes through all the fixed cells that it computes, and through all gradients.
        n_touched = self._n_fixed * (1 + keep) - self._tape.n_given
        once += _CYCLES_PER_UNCACHED * max(0, n_touched - _CACHED_CELLS)
        return Launch(tables, n_saved + n_tasks * step, once + each * -(-n_vectors // n_tasks))

    def _run(
        self, launch: Launch, values: np.ndarray, gradients: np.ndarray, tensors: Any
    ) -> np.ndarray:
        """Return the magnitudes that each task measured."""
        found = np.empty((len(launch.tables[0]), 3))
        arrays = (values, gradients, jit.places(tensors), found)
        jit.launch(compiled, launch.tables, arrays, n_tasks=len(found), scratch=self.scratch)
        return found

    def forward(
        self, batch: int, keep: bool, tensors: Sequence[Tensor], measured: list[Magnitudes]
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the values for ``backward`` if ``keep`` is set."""
        launch, cells = self.launch(batch, keep), self._tape.output
        shape = (batch, *cells.at.shape[1:]) if cells.space == LANES else cells.at.shape
        output = torch.from_numpy(np.empty(shape, self._dtype))
        values = jit.aligned(launch.n_values, self._dtype)
        tensors = [*[tensor.contiguous() for tensor in tensors], output]
        found = self._run(launch, values, self._no_gradients, tensors)
        measured += map(Magnitudes._make, found.tolist())
        return output, torch.from_numpy(values)

    def backward(
        self,
        batch: int,
        tensors: Sequence[Tensor],
        values: Tensor,
        grad: Tensor,
        needs: tuple[bool, ...],
    ) -> list[Tensor | None]:
        """Return the gradient of each input that needs one."""
        launch = self.launch(batch, True, needs)
        n_tasks = len(launch.tables[0])
        replicas = jit.aligned(n_tasks * self._n_fixed, self._dtype).reshape(n_tasks, -1)
        # A batch has been loaded, so its gradient takes its place among the tensors.
        places = [
            tensor.contiguous() if span else grad.new_empty(tensor.shape if need else 0)
            for tensor, span, need in zip(tensors, self._spans, needs, strict=True)
        ]
        self._run(launch, values.numpy(), replicas, [*places, grad.contiguous()])
        return [
            (_total(replicas[:, span], place.shape) if span else place) if need else None
            for place, span, need in zip(places, self._spans, needs, strict=True)
        ]


def _total(replicas: np.ndarray, shape: torch.Size) -> Tensor:
    first, *others = [torch.from_numpy(replica.reshape(shape)) for replica in replicas]
    return sum(others, first) if others else first.clone()
