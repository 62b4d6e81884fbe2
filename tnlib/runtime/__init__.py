"""Runs plans on tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlib.kernels.modes import transforming
from tnlib.planning.plan import Plan
from tnlib.runtime.checked import run_checked
from tnlib.runtime.opaque import run_opaque
from tnlib.runtime.steps import KERNELS

__all__ = ["KERNELS", "run"]


def run(plan: Plan, operands: Sequence[Tensor], room: int = 0) -> Tensor:
    """Run a plan. The result has the precision of its operands.

    Args:
        plan: The steps.
        operands: Its inputs.
        room: The most elements for an array of the tape kernel. Without any, steps run one by one.
    """
    if not torch.compiler.is_compiling() or torch.compiler.is_exporting() or transforming():
        return run_checked(plan, operands, room)
    if plan.signature is None:
        return torch.compiler.disable(run_checked)(plan, operands, room)
    return run_opaque(plan, operands, room)
