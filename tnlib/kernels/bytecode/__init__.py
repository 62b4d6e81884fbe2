"""The bytecode interpreter: a region of small steps as one compiled call, and one autograd node.

Small steps cost torch far more in calls and copies than in arithmetic. Large ones are faster in
its BLAS, so each kind of call compares estimates once.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from tnlib.compiler import cost
from tnlib.compiler.ir import Shape, batch_axes, with_batch
from tnlib.compiler.partition import Region
from tnlib.kernels import bridge
from tnlib.kernels.bridge import Tensors
from tnlib.kernels.magnitudes import Magnitudes

if TYPE_CHECKING:
    from tnlib.kernels.bytecode.interpreter import Interpreter


class RegionCall(NamedTuple):
    """One call for the bridge. ``measured`` gets the magnitudes of the watched values."""

    interpreter: "Interpreter"
    batch: int
    portable: Callable[..., tuple[Tensor, ...]]
    measured: list[Magnitudes]

    def forward(self, tensors: Tensors, keep: bool) -> tuple[Tensors, Tensors]:
        output, values = self.interpreter.forward(self.batch, keep, tensors, self.measured)
        return [output], [values]

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, needs: tuple[bool, ...]
    ) -> Sequence[Tensor | None]:
        return self.interpreter.backward(self.batch, tensors, saved[0], grads[0], needs)


class Chooser:
    """Builds a region's interpreters when they are first needed, and chooses for each kind of call."""

    def __init__(self, region: Region, watched: frozenset[int]) -> None:
        self.region, self.watched = region, watched
        self._interpreter, self.choose = cache(self._build), lru_cache(maxsize=64)(self._choose)

    def _build(self, dtype: torch.dtype, is_single: bool) -> "Interpreter":
        module = bridge.imported(f"{__name__}.interpreter")
        return module.Interpreter(self.region, self.watched, dtype, is_single)

    def _choose(
        self,
        shapes: tuple[Shape, ...],
        dtype: torch.dtype,
        keep: bool,
        max_elements: int,
        threads: int,
    ) -> tuple["Interpreter", int] | None:
        """Return the fastest interpreter and the batch size, if one suits the call and beats torch."""
        steps, planned = self.region.steps, list(self.region.inputs.values())
        sizes = [it[0] for it, own in zip(shapes, planned, strict=True) if it and batch_axes(own)]
        batch = sizes[0] if sizes else 0
        if list(shapes) != [with_batch(shape, batch) for shape in planned]:
            return None
        options = [self._interpreter(dtype, is_single) for is_single in {False, batch == 1}]
        best = min(options, key=lambda it: it.launch(batch, keep).cycles)
        launch, work = best.launch(batch, keep), cost.work_in_torch(steps, batch) / threads
        fits = max(launch.n_values, threads * best.scratch) <= max_elements
        wins = cost.interpreter_wins(launch.cycles, work, len(steps), len(shapes))
        return (best, batch) if fits and wins else None
