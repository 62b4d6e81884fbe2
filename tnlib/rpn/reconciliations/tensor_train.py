"""A weight whose cores line up with the factors of a Taylor expansion."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tnlib.graph import Block, Factorized, Node, narrow
from tnlib.rpn.expansions.base import Structure
from tnlib.rpn.reconciliations.base import Factor, Reconciliation, normal
from tnlib.sizes import positive


def _factor_sizes(features: Structure) -> tuple[int, ...]:
    """Return a size for each core: one for each order, or a single one for other features."""
    longest = features.shapes[-1]
    is_powers = features.shapes == [longest[-order:] for order in range(1, len(longest) + 1)]
    return longest if is_powers else (features.size,)


def _core_with_constant(shape: tuple[int, ...]) -> Tensor:
    left, size, _ = shape
    core = torch.empty(shape).normal_(0, (left * size) ** -0.5)
    core[:, 0].normal_(0, left**-0.5)
    return core


class TensorTrainReconciliation(Reconciliation):
    """A train of one core for each order, with bonds of size ``r``, and a matrix to the outputs.

    The term of order ``k`` passes ``x`` through the last ``k`` cores. The cores before them give
    their constant slice instead. So all orders share the cores, and parameters and time grow
    linearly with the order. With other expansions, this is a weight of rank ``r``.
    """

    def __init__(self, r: int = 16) -> None:
        super().__init__()
        self.r = positive("r", r)

    def factors_for(self, n: int, features: Structure) -> dict[str, Factor]:
        sizes, factors = _factor_sizes(features), {}
        for i, size in enumerate(sizes):
            left, is_last = self.r if i else 1, i == len(sizes) - 1
            axes = {f"r{i}": left, f"x{i}": size + (not is_last), f"r{i + 1}": self.r}
            factors[f"core_{i}"] = Factor(
                axes, normal((left * size) ** -0.5) if is_last else _core_with_constant
            )
        return {
            **factors,
            "out": Factor(
                {f"r{len(sizes)}": self.r, "n": n}, normal((self.r * len(sizes)) ** -0.5)
            ),
        }

    def weight(self, nodes: Mapping[str, Node], n: int, features: Structure) -> Factorized:
        *cores, out = nodes.values()
        constants = [narrow(core, 1, 0, 1) for core in cores[:-1]]
        linear = [*[narrow(core, 1, 1, core.size(1) - 1) for core in cores[:-1]], cores[-1]]
        blocks = []
        for start in reversed(range(len(cores))):
            train = constants[:start] + linear[start:]
            blocks.append(
                Block([*train, out], [out["n"], train[0][0], *[core[1] for core in train]])
            )
        return Factorized(blocks, n)
