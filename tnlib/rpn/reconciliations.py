"""Reconciliations make an ``(n, D)`` weight from few parameters."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tnlib.graph import Block, Factorized, Node, entrywise, narrow
from tnlib.rpn.expansions.base import Structure
from tnlib.rpn.parts import Part
from tnlib.sizes import positive

Fill = Callable[[tuple[int, ...]], Tensor]
Layout = Literal["outer", "kronecker"]
Nodes = Mapping[str, Node]

_ORDERS = {"outer": ("p", "q", "s", "t"), "kronecker": ("p", "s", "q", "t")}
_MOST_TRIAL_DIVISORS = 10**7
# A few numbers that steer fixed random matrices have far to go. So they get a high rate, and start
# small beside matrices that are large.
_STEERING_LR, _LEVERAGE = 3e-2, 16


class Factor(NamedTuple):
    """One tensor of a weight.

    Attributes:
        axes: The size of each axis, by name. An axis that two factors name is a bond.
        fill: Makes the values from the shape. By default they are random, at the scale that
            gives the whole weight a variance of ``gain**2 / D``.
        trainable: Whether it is a parameter. If not, it is fixed, and saved with the model.
    """

    axes: dict[str, int]
    fill: Fill | None = None
    trainable: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the axes, in order."""
        return tuple(self.axes.values())


def _normal(std: float) -> Fill:
    return lambda shape: torch.empty(shape).normal_(0, std)


def _constant(value: float) -> Fill:
    return lambda shape: torch.full(shape, float(value))


def _after_sigmoid(shape: tuple[int, ...], fan_in: int = 1) -> Tensor:
    """Return large values whose rows cancel, so that sigmoids that all start at ½ give zero."""
    values = torch.empty(shape).normal_(0, _LEVERAGE / math.sqrt(shape[0] * fan_in))
    return values - values.mean(0) if shape[0] > 1 else values


def initial_values(factors: Mapping[str, Factor], D: int, gain: float) -> dict[str, Tensor]:
    """Return values for the factors. Those without a fill all get the same scale."""
    axes = Counter(axis for factor in factors.values() for axis in factor.axes.items())
    n_terms = math.prod(size for (_, size), count in axes.items() if count > 1)
    n_random = sum(factor.fill is None for factor in factors.values())
    bound = math.sqrt(3) * (D * n_terms / gain**2) ** (-0.5 / max(n_random, 1))
    return {
        name: it.fill(it.shape) if it.fill else torch.empty(it.shape).uniform_(-bound, bound)
        for name, it in factors.items()
    }


class Reconciliation(Part):
    """A recipe for an ``(n, D)`` weight. It holds no tensors; a head creates them as its nodes.

    A subclass writes ``factors``, and sets ``order`` if the open axes are not ``n`` and ``D``.

    Attributes:
        order: The open axes, in the row-major order in which they make up the weight.
        suggested_lr: The peak learning rate for ``fit``.
        gain: The size of the initial outputs, relative to that of the features.
        is_prunable: Whether bonds between parameters may be pruned. Set it to False if ``weight``
            does anything along such a bond but sum over it.
    """

    order: tuple[str, ...] = ("n", "D")
    suggested_lr = 3e-3
    gain = 1.0
    is_prunable = True

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        """Return the tensors of an ``(n, D)`` weight, by name."""
        raise NotImplementedError(f"{type(self).__name__} must define factors()")

    def factors_for(self, n: int, features: Structure) -> dict[str, Factor]:
        """Like ``factors``, for a weight that follows the structure of the features."""
        return self.factors(n, features.size)

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        """Declare the ``(n, D)`` weight. Override this to apply node operations to factors first."""
        edges = {name: node[name] for node in nodes.values() for name in node.axes_names}
        return Factorized([Block(list(nodes.values()), [edges[name] for name in self.order])], n)

    def n_parameters(self, n: int, D: int) -> int:
        """Return the number of parameters of an ``(n, D)`` weight."""
        factors = self.factors_for(positive("n", n), Structure.dense(positive("D", D)))
        return sum(math.prod(factor.shape) for factor in factors.values() if factor.trainable)


class _BuiltIn(Reconciliation):  # A user's own class may set these names in ``factors``.
    _built_from = ("c", "p", "q", "r", "l", "hidden_dim", "static", "layout", "order")


class IdentityReconciliation(Reconciliation):
    """Every entry of the ``(n, D)`` weight is a parameter."""

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        return {"W": Factor({"n": n, "D": D})}


class ConstantReconciliation(_BuiltIn):
    """Every entry of the ``(n, D)`` weight is ``c``."""

    def __init__(self, c: float = 1.0) -> None:
        super().__init__()
        self.c = c

    def factors_for(self, n: int, features: Structure) -> dict[str, Factor]:
        sizes = enumerate(features.sizes)
        ones = {f"ones_{i}": Factor({f"x{i}": size}, _constant(1), False) for i, size in sizes}
        return {"c": Factor({"n": n}, _constant(self.c), False), **ones}

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        c, *ones = nodes.values()
        return Factorized([Block([c, *[ones[i] for i in block]]) for block in features.blocks], n)


class EyeReconciliation(Reconciliation):
    """The ``(n, D)`` identity: the first ``n`` features, and zeros if there are fewer."""

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        eye = {"eye": Factor({"n": n, "first": min(n, D)}, lambda shape: torch.eye(*shape), False)}
        zeros = {"rows": n, "rest": D - n} if n < D else {}
        return eye | {it: Factor({it: size}, _constant(0), False) for it, size in zeros.items()}

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        eye, *zeros = nodes.values()
        return Factorized([Block([eye]), Block(zeros)] if zeros else [Block([eye])], n)


class MaskingReconciliation(_BuiltIn):
    """An ``(n, D)`` weight under a fixed random mask, which keeps each entry with probability ``p``."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 < p <= 1:
            raise ValueError(f"p must be in (0, 1], got {p}")
        self.p = p

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        mask = Factor({"row": n, "column": D}, lambda it: torch.empty(it).bernoulli_(self.p), False)
        return {"W": Factor({"n": n, "D": D}), "mask": mask}

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        return Factorized([Block([nodes["W"] * nodes["mask"]])], n)


class LowRankReconciliation(_BuiltIn):
    """``A @ B``, of the shapes ``(n, r)`` and ``(r, D)``."""

    def __init__(self, r: int = 2) -> None:
        super().__init__()
        self.r = positive("r", r)

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        return {"A": Factor({"n": n, "r": self.r}), "B": Factor({"r": self.r, "D": D})}


class RandomMatrixAdaptionReconciliation(LowRankReconciliation):
    """``diag(rows) @ A @ diag(ranks) @ B``, for a fixed random ``(n, r)`` ``A`` and ``(r, D)`` ``B``."""

    suggested_lr = _STEERING_LR

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        return {
            "rows": Factor({"row": n, "one": 1}, _constant(1)),
            "ranks": Factor({"rank": self.r}, _constant(0.5 / _LEVERAGE)),
            "A": Factor({"n": n, "r": self.r}, _normal(self.r**-0.5), False),
            "B": Factor({"r": self.r, "D": D}, _normal(_LEVERAGE * D**-0.5), False),
        }

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        return Factorized([Block([nodes["A"] * nodes["rows"] * nodes["ranks"], nodes["B"]])], n)


class HypernetReconciliation(_BuiltIn):
    """A network with one sigmoid layer maps ``l`` parameters to the ``(n, D)`` weight.

    Args:
        l: The number of parameters.
        hidden_dim: The width of the sigmoid layer.
        static: Whether the network stays fixed.
    """

    is_prunable = False

    def __init__(self, l: int = 64, hidden_dim: int = 128, static: bool = True) -> None:  # noqa: E741
        super().__init__()
        self.l, self.hidden_dim = positive("l", l), positive("hidden_dim", hidden_dim)
        self.static = static
        if static:
            self.suggested_lr = _STEERING_LR

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        hidden, trains = {"hidden": self.hidden_dim}, not self.static
        return {
            "w": Factor({"l": self.l}, _normal(2 / _LEVERAGE * self.l**-0.5)),
            "first": Factor({"l": self.l, **hidden}, _normal(1), trains),
            "bias": Factor({"unit": self.hidden_dim}, _constant(0), trains),
            "second": Factor({**hidden, "n": n, "D": D}, lambda it: _after_sigmoid(it, D), trains),
        }

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        hidden = entrywise(nodes["w"] @ nodes["first"] + nodes["bias"], "sigmoid")
        return Factorized([Block([hidden, nodes["second"]])], n)


class RandomMatrixHypernetReconciliation(_BuiltIn):
    """``sigmoid(w @ P @ Q) @ S @ T``: ``l`` parameters ``w`` mix ``r`` fixed ``(n, D)`` weights."""

    suggested_lr = _STEERING_LR

    def __init__(self, r: int = 2, l: int = 64, hidden_dim: int = 128) -> None:  # noqa: E741
        super().__init__()
        self.r, self.l = positive("r", r), positive("l", l)
        self.hidden_dim = positive("hidden_dim", hidden_dim)

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        r, hidden = self.r, self.hidden_dim
        return {
            "w": Factor({"l": self.l}, _normal(2 / _LEVERAGE * self.l**-0.5)),
            "P": Factor({"l": self.l, "r1": r}, _normal(1), False),
            "Q": Factor({"r1": r, "hidden": hidden}, _normal(r**-0.5), False),
            "S": Factor({"hidden": hidden, "r2": r}, _after_sigmoid, False),
            "T": Factor({"r2": r, "n": n, "D": D}, _normal((r * D) ** -0.5), False),
        }

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        hidden = entrywise(nodes["w"] @ nodes["P"] @ nodes["Q"], "sigmoid")
        return Factorized([Block([hidden, nodes["S"], nodes["T"]])], n)


def _divisor(name: str, given: int | None, size: int, of: str) -> int:
    """Return ``given``, or the largest divisor of ``size`` that is not above its root."""
    if given is not None and size % given == 0:
        return given
    root = min(math.isqrt(size), _MOST_TRIAL_DIVISORS)
    small = (k for k in range(root, 0, -1) if size % k == 0)
    if given is None:
        return next(small)
    near = sorted(
        {d for k in small for d in (k, size // k)}, key=lambda d: abs(math.log(d / given))
    )
    raise ValueError(f"{name} must divide {of}, {size}, got {given}; try one of {sorted(near[:5])}")


class HMReconciliation(_BuiltIn):
    """Hypercomplex multiplication: the product of a ``(p, q)`` ``A`` and an ``(n/p, D/q)`` ``B``.

    Args:
        p: A divisor of ``n``. By default, the largest that is not above its root.
        q: Likewise of ``D``.
        layout: ``"outer"`` is ``reshape(vec(A) vec(B)ᵀ, (n, D))``, which tinyBIG computes.
            ``"kronecker"`` is ``A ⊗ B``.
    """

    suggested_lr = 1e-2
    gain = 0.05  # Products of several factors train better from a small start.

    def __init__(
        self, p: int | None = None, q: int | None = None, *, layout: Layout = "outer"
    ) -> None:
        super().__init__()
        if layout not in _ORDERS:
            raise ValueError(f"layout must be one of {list(_ORDERS)}, got {layout!r}")
        self.p = None if p is None else positive("p", p)
        self.q = None if q is None else positive("q", q)
        self.layout, self.order = layout, _ORDERS[layout]

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        p, q = _divisor("p", self.p, n, "the outputs"), _divisor("q", self.q, D, "the features")
        return self._first(p, q) | self._second(n // p, D // q)

    def _first(self, p: int, q: int) -> dict[str, Factor]:
        return {"A": Factor({"p": p, "q": q})}

    def _second(self, s: int, t: int) -> dict[str, Factor]:
        return {"B": Factor({"s": s, "t": t})}


class LPHMReconciliation(HMReconciliation):
    """Like ``HMReconciliation``, with ``B = S @ T`` of the shapes ``(n/p, r)`` and ``(r, D/q)``."""

    def __init__(
        self, p: int | None = None, q: int | None = None, r: int = 2, *, layout: Layout = "outer"
    ) -> None:
        super().__init__(p, q, layout=layout)
        self.r = positive("r", r)

    def _second(self, s: int, t: int) -> dict[str, Factor]:
        return {"S": Factor({"s": s, "r2": self.r}), "T": Factor({"r2": self.r, "t": t})}


class DualLPHMReconciliation(LPHMReconciliation):
    """Like ``LPHMReconciliation``, with ``A = P @ Q`` of the shapes ``(p, r)`` and ``(r, q)`` too.

    Example:
        >>> DualLPHMReconciliation(p=8, q=784, r=5).n_parameters(64, 615_440)
        7925
    """

    def _first(self, p: int, q: int) -> dict[str, Factor]:
        return {"P": Factor({"p": p, "r1": self.r}), "Q": Factor({"r1": self.r, "q": q})}


class DuplicatedPaddingReconciliation(HMReconciliation):
    """An ``(n/p, D/q)`` ``B``, repeated ``p`` times down and ``q`` times across.

    ``q`` defaults to ``p``. With ``layout="outer"``, the flat ``B`` is repeated, as in tinyBIG.
    """

    suggested_lr, gain = Reconciliation.suggested_lr, Reconciliation.gain

    def __init__(self, p: int = 2, q: int | None = None, *, layout: Layout = "kronecker") -> None:
        super().__init__(p, p if q is None else q, layout=layout)

    def _first(self, p: int, q: int) -> dict[str, Factor]:
        return {"A": Factor({"p": p, "q": q}, _constant(1), False)}


def _core_with_constant(shape: tuple[int, ...]) -> Tensor:
    left, size, _ = shape
    core = torch.empty(shape).normal_(0, (left * size) ** -0.5)
    core[:, 0].normal_(0, left**-0.5)
    return core


class TensorTrainReconciliation(_BuiltIn):
    """A train of one ``(r, m + 1, r)`` core for each order, and an ``(r, n)`` matrix to the outputs.

    The term of order ``k`` passes ``x`` through the last ``k`` cores. The cores before them give
    their constant slice instead. So all orders share the cores, and parameters and time grow
    linearly with the order. With other expansions, this is a weight of rank ``r``.
    """

    def __init__(self, r: int = 16) -> None:
        super().__init__()
        self.r = positive("r", r)

    def factors_for(self, n: int, features: Structure) -> dict[str, Factor]:
        longest, r, cores = features.shapes[-1], self.r, {}
        is_powers = features.shapes == [longest[-order:] for order in range(1, len(longest) + 1)]
        sizes = longest if is_powers else (features.size,)
        for i, size in enumerate(sizes):
            left, is_last = r if i else 1, i == len(sizes) - 1
            axes = {f"r{i}": left, f"x{i}": size + (not is_last), f"r{i + 1}": r}
            fill = _normal((left * size) ** -0.5) if is_last else _core_with_constant
            cores[f"core_{i}"] = Factor(axes, fill)
        out = Factor({f"r{len(sizes)}": r, "n": n}, _normal((r * len(sizes)) ** -0.5))
        return {**cores, "out": out}

    def weight(self, nodes: Nodes, n: int, features: Structure) -> Factorized:
        *cores, last, out = nodes.values()
        constants = [narrow(core, 1, 0, 1) for core in cores]
        linear = [narrow(core, 1, 1, core.size(1) - 1) for core in cores]
        trains = [[*constants[:k], *linear[k:], last] for k in reversed(range(len(cores) + 1))]
        blocks = [Block([*it, out], [out["n"], it[0][0], *[c[1] for c in it]]) for it in trains]
        return Factorized(blocks, n)
