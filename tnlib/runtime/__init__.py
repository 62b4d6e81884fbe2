"""Runs operations and programs on tensors."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from tnlib.compiler import ops
from tnlib.compiler.builder import Builder
from tnlib.compiler.ir import Op, Shape
from tnlib.kernels import KERNELS, chain, contraction, dense, layer_norm  # noqa: F401 (to register)
from tnlib.kernels.modes import transforming
from tnlib.runtime.checked import run_checked
from tnlib.runtime.executable import Executable
from tnlib.runtime.opaque import run_opaque

compile_program = lru_cache(maxsize=32)(Executable)


def run(executable: Executable, operands: Sequence[Tensor], max_elements: int = 0) -> Tensor:
    """Run a program. The result has the precision of its operands.

    ``max_elements`` bounds the interpreter's arrays. Without any, a region's steps run one by one.
    """
    if not torch.compiler.is_compiling() or torch.compiler.is_exporting() or transforming():
        return run_checked(executable, operands, max_elements)
    if executable.result_sizes is None:
        return torch.compiler.disable(run_checked)(executable, operands, max_elements)
    return run_opaque(executable, operands, max_elements)


def apply(op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run one operation at once. One that has no kernel of its own is compiled."""
    kernel = KERNELS.get(type(op))
    if kernel is None or (len(operands) > 2 and isinstance(op, ops.Einsum)):
        return [run(_alone(op, tuple([tensor.shape for tensor in operands])), operands)]
    results = kernel(op, *operands)
    return [results] if isinstance(results, Tensor) else results


@lru_cache(maxsize=256)
def _alone(op: Op, shapes: tuple[Shape, ...]) -> Executable:
    builder = Builder()
    inputs = [builder.add_input(tuple(shape)) for shape in shapes]
    return Executable(builder.finish(builder.one(op, *inputs)))
