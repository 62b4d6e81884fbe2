"""Full, fixed, low-rank and random weights."""

import math
from collections.abc import Mapping

import torch

from tnlib.graph import Block, Factorized, Node, entrywise
from tnlib.rpn.expansions.base import Structure
from tnlib.rpn.reconciliations.base import Factor, Reconciliation, constant, normal
from tnlib.sizes import positive

Nodes = Mapping[str, Node]
_FEW_PARAMETERS_LR = 3e-2  # A few numbers that steer fixed random matrices have far to go.


def _whole(n: int, *nodes: Node) -> Factorized:
    return Factorized([Block(nodes)], n)


class IdentityReconciliation(Reconciliation):
    """Every entry of the weight is a parameter."""

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        return {"W": Factor({"n": n, "D": D})}


class ConstantReconciliation(Reconciliation):
    """Every entry of the weight is ``c``."""

    def __init__(self, c: float = 1.0) -> None:
        super().__init__()
        self.c = c

    def factors_for(self, n: int, features: Structure) -> dict[str, Factor]:
        ones = {
            f"ones_{i}": Factor({f"x{i}": size}, constant(1), False)
            for i, size in enumerate(features.sizes)
        }
        return {"c": Factor({"n": n}, constant(self.c), False), **ones}

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        return Factorized(
            [
                Block([nodes["c"], *[nodes[f"ones_{i}"] for i in block]])
                for block in features.blocks
            ],
            n,
        )


class EyeReconciliation(Reconciliation):
    """The rectangular identity: the first ``n`` features, and zeros if there are fewer."""

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        eye = {"eye": Factor({"n": n, "first": min(n, D)}, lambda shape: torch.eye(*shape), False)}
        zeros = {
            "rows": Factor({"rows": n}, constant(0), False),
            "rest": Factor({"rest": D - n}, constant(0), False),
        }
        return eye | zeros if n < D else eye

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        eye, *zeros = nodes.values()
        return Factorized([Block([eye]), Block(zeros)] if zeros else [Block([eye])], n)


class MaskingReconciliation(Reconciliation):
    """A full weight under a fixed random mask, which keeps each entry with probability ``p``."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 < p <= 1:
            raise ValueError(f"p must be in (0, 1], got {p}")
        self.p = p

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        mask = Factor(
            {"row": n, "column": D}, lambda shape: torch.empty(shape).bernoulli_(self.p), False
        )
        return {"W": Factor({"n": n, "D": D}), "mask": mask}

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        return _whole(n, nodes["W"] * nodes["mask"])


class LowRankReconciliation(Reconciliation):
    """``A @ B`` with inner size ``r``."""

    def __init__(self, r: int = 2) -> None:
        super().__init__()
        self.r = positive("r", r)

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        return {"A": Factor({"n": n, "r": self.r}), "B": Factor({"r": self.r, "D": D})}


class RandomMatrixAdaptionReconciliation(LowRankReconciliation):
    """``diag(rows) @ A @ diag(ranks) @ B``, where ``A`` and ``B`` are fixed and random."""

    suggested_lr = _FEW_PARAMETERS_LR

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        return {
            "rows": Factor({"row": n, "one": 1}, constant(1)),
            "ranks": Factor({"rank": self.r}, constant(1)),
            "A": Factor({"n": n, "r": self.r}, normal(self.r**-0.5), False),
            "B": Factor({"r": self.r, "D": D}, normal(D**-0.5), False),
        }

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        return _whole(n, nodes["A"] * nodes["rows"] * nodes["ranks"], nodes["B"])


class HypernetReconciliation(Reconciliation):
    """A network with one sigmoid layer maps ``l`` parameters to the weight.

    Args:
        l: The number of parameters.
        hidden_dim: The width of the sigmoid layer.
        static: Whether the network stays fixed.
    """

    is_prunable = False

    def __init__(self, l: int = 64, hidden_dim: int = 128, static: bool = True) -> None:  # noqa: E741
        super().__init__()
        self.l = positive("l", l)
        self.hidden_dim = positive("hidden_dim", hidden_dim)
        self.static = static
        if static:
            self.suggested_lr = _FEW_PARAMETERS_LR

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        hidden, trains = self.hidden_dim, not self.static
        return {
            "w": Factor({"l": self.l}, normal(self.l**-0.5)),
            "first": Factor({"l": self.l, "hidden": hidden}, normal(1), trains),
            "bias": Factor({"unit": hidden}, normal(1), trains),
            "second": Factor(
                {"hidden": hidden, "n": n, "D": D}, normal(math.sqrt(3 / (hidden * D))), trains
            ),
        }

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        hidden = entrywise(nodes["w"] @ nodes["first"] + nodes["bias"], "sigmoid")
        return _whole(n, hidden, nodes["second"])


class RandomMatrixHypernetReconciliation(Reconciliation):
    """``sigmoid(w @ P @ Q) @ S @ T``, with ``l`` parameters ``w`` and fixed factors of rank ``r``."""

    suggested_lr = _FEW_PARAMETERS_LR

    def __init__(self, r: int = 2, l: int = 64, hidden_dim: int = 128) -> None:  # noqa: E741
        super().__init__()
        self.r = positive("r", r)
        self.l = positive("l", l)
        self.hidden_dim = positive("hidden_dim", hidden_dim)

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        r, hidden = self.r, self.hidden_dim
        return {
            "w": Factor({"l": self.l}, normal(self.l**-0.5)),
            "P": Factor({"l": self.l, "r1": r}, normal(1), False),
            "Q": Factor({"r1": r, "hidden": hidden}, normal(r**-0.5), False),
            "S": Factor({"hidden": hidden, "r2": r}, normal(math.sqrt(3 / hidden)), False),
            "T": Factor({"r2": r, "n": n, "D": D}, normal((r * D) ** -0.5), False),
        }

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        hidden = entrywise(nodes["w"] @ nodes["P"] @ nodes["Q"], "sigmoid")
        return _whole(n, hidden, nodes["S"], nodes["T"])
