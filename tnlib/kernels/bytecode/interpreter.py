"""Runs bytecode on tensors: splits the batch among threads and provides memory."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlib.compiler import cost
from tnlib.compiler.partition import Region
from tnlib.kernels import jit
from tnlib.kernels.bytecode import compiled
from tnlib.kernels.bytecode.assembly import Encoded, backward_code, forward_code
from tnlib.kernels.bytecode.codegen import generate
from tnlib.kernels.bytecode.instructions import DEPTH, FIXED, LANES
from tnlib.kernels.magnitudes import Magnitudes
from tnlib.kernels.simd import VECTOR_BYTES

_SPARE_VECTORS = 16


class Launch(NamedTuple):
    """The integer arguments of the compiled loop, the floats that it keeps, and its cycles."""

    tables: jit.Tables
    n_values: int
    cycles: float


class Interpreter:
    """The bytecode of one region, encoded for one dtype.

    Attributes:
        scratch: The floats that each thread needs for itself.
    """

    def __init__(
        self, region: Region, watched: frozenset[int], dtype: torch.dtype, is_single: bool
    ) -> None:
        self._dtype, self._length = np.dtype(f"f{dtype.itemsize}"), VECTOR_BYTES // dtype.itemsize
        self._bytecode = bytecode = generate(region, watched, is_single)
        self._spans = [
            slice(cells.start, cells.start + cells.at.size) if cells.space == FIXED else None
            for cells in bytecode.inputs
        ]
        self._n_fixed, self._n_lanes = bytecode.sizes[FIXED], bytecode.sizes[LANES] * self._length
        self.scratch = self._n_lanes + (DEPTH + _SPARE_VECTORS) * self._length
        self._no_gradients = np.empty((jit.MOST_THREADS, 0), self._dtype)
        self._code, self._launch = (
            lru_cache(maxsize=8)(self._encode),
            lru_cache(maxsize=64)(self._prepare),
        )

    def launch(self, batch: int, keep: bool, needs: tuple[bool, ...] | None = None) -> Launch:
        """Return how to run the forward pass, or with ``needs`` the backward pass."""
        return self._launch(batch, keep, needs, jit.n_threads())

    def _encode(self, needs: tuple[bool, ...] | None) -> Encoded:
        if needs is None:
            return forward_code(self._bytecode, self._length)
        return backward_code(self._bytecode, self._length, needs)

    def _prepare(
        self, batch: int, keep: bool, needs: tuple[bool, ...] | None, threads: int
    ) -> Launch:
        code, n_vectors = self._code(needs), -(-batch // self._length)
        once, each = code.cycles
        n_tasks = max(1, min(threads, n_vectors, int(each * n_vectors / cost.CYCLES_PER_THREAD)))
        # The values are the lanes of each vector if they are kept, then each thread's fixed cells.
        n_saved, step = self._n_lanes * n_vectors * keep, self._n_fixed * (needs is None)
        parts = enumerate(jit.cut_batch(batch, self._length, n_tasks))
        tasks = np.array([(*part, n_saved + task * step) for task, part in parts], dtype=np.int64)
        n_measured = len(self._spans) if needs is None else 0
        sizes = (*code.loop, self._n_fixed, self._n_lanes, int(keep), n_measured)
        tables = (tasks, code.rows, code.offsets, code.numbers, sizes)
        # Every thread goes through all the fixed cells that it computes, and through all gradients.
        n_touched = self._n_fixed * (1 + keep) - self._bytecode.n_given
        once += cost.CYCLES_PER_UNCACHED_CELL * max(0, n_touched - cost.CACHED_CELLS)
        return Launch(tables, n_saved + n_tasks * step, once + each * -(-n_vectors // n_tasks))

    def _run(
        self, launch: Launch, values: np.ndarray, gradients: np.ndarray, tensors: Sequence[Tensor]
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
        launch, cells = self.launch(batch, keep), self._bytecode.output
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
            _total(replicas[:, span], place.shape) if span and need else place
            for place, span, need in zip(places, self._spans, needs, strict=True)
        ]


def _total(replicas: np.ndarray, shape: torch.Size) -> Tensor:
    first, *others = [torch.from_numpy(replica.reshape(shape)) for replica in replicas]
    return sum(others, first) if others else first.clone()
