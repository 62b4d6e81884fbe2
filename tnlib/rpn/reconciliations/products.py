"""Weights that are products of a ``(p, q)`` matrix ``A`` and an ``(s, t)`` matrix ``B``."""

import math

from tnlib.rpn.reconciliations.base import Factor, Reconciliation, constant
from tnlib.sizes import positive

_ORDERS = {"outer": ("p", "q", "s", "t"), "kronecker": ("p", "s", "q", "t")}
_MOST_TRIAL_DIVISORS = 10**7


def _divisor(name: str, given: int | None, size: int, of: str) -> int:
    """Return ``given``, or the largest divisor of ``size`` that is not above its root."""
    if given is not None and size % given == 0:
        return given
    root = min(math.isqrt(size), _MOST_TRIAL_DIVISORS)
    if given is None:
        return next(k for k in range(root, 0, -1) if size % k == 0)
    divisors = {d for k in range(1, root + 1) if size % k == 0 for d in (k, size // k)}
    near = sorted(sorted(divisors, key=lambda d: abs(math.log(d / given)))[:5])
    raise ValueError(f"{name} must divide {of}, {size}, got {given}; try one of {near}")


class HMReconciliation(Reconciliation):
    """Hypercomplex multiplication: full ``A`` and ``B``, with ``s = n / p`` and ``t = D / q``.

    Args:
        p: A divisor of ``n``. By default, the largest that is not above its root.
        q: Likewise of ``D``.
        layout: ``"outer"`` is ``reshape(vec(A) vec(B)ᵀ, (n, D))``, which tinyBIG computes.
            ``"kronecker"`` is ``A ⊗ B``.
    """

    suggested_lr = 1e-2
    gain = 0.05  # Products of several factors train better from a small start.

    def __init__(
        self, p: int | None = None, q: int | None = None, *, layout: str = "outer"
    ) -> None:
        super().__init__()
        if layout not in _ORDERS:
            raise ValueError(f"layout must be one of {list(_ORDERS)}, got {layout!r}")
        self.p, self.q = [
            None if size is None else positive(name, size) for name, size in (("p", p), ("q", q))
        ]
        self.layout, self.order = layout, _ORDERS[layout]

    def factors(self, n: int, D: int) -> dict[str, Factor]:
        p, q = _divisor("p", self.p, n, "the outputs"), _divisor("q", self.q, D, "the features")
        return self._first(p, q) | self._second(n // p, D // q)

    def _first(self, p: int, q: int) -> dict[str, Factor]:
        return {"A": Factor({"p": p, "q": q})}

    def _second(self, s: int, t: int) -> dict[str, Factor]:
        return {"B": Factor({"s": s, "t": t})}


class LPHMReconciliation(HMReconciliation):
    """Like ``HMReconciliation``, with ``B = S @ T`` of rank ``r``."""

    def __init__(
        self, p: int | None = None, q: int | None = None, r: int = 2, *, layout: str = "outer"
    ) -> None:
        super().__init__(p, q, layout=layout)
        self.r = positive("r", r)

    def _second(self, s: int, t: int) -> dict[str, Factor]:
        return {"S": Factor({"s": s, "r2": self.r}), "T": Factor({"r2": self.r, "t": t})}


class DualLPHMReconciliation(LPHMReconciliation):
    """Like ``LPHMReconciliation``, with ``A = P @ Q`` of rank ``r`` too.

    Example:
        >>> DualLPHMReconciliation(p=8, q=784, r=5).n_parameters(64, 615_440)
        7925
    """

    def _first(self, p: int, q: int) -> dict[str, Factor]:
        return {"P": Factor({"p": p, "r1": self.r}), "Q": Factor({"r1": self.r, "q": q})}


class DuplicatedPaddingReconciliation(HMReconciliation):
    """``B`` repeated ``p`` times down and ``q`` times across; ``q`` defaults to ``p``.

    With ``layout="outer"``, the flat ``B`` is repeated instead, as in tinyBIG.
    """

    suggested_lr, gain = Reconciliation.suggested_lr, Reconciliation.gain

    def __init__(self, p: int = 2, q: int | None = None, *, layout: str = "kronecker") -> None:
        super().__init__(p, p if q is None else q, layout=layout)

    def _first(self, p: int, q: int) -> dict[str, Factor]:
        return {"A": Factor({"p": p, "q": q}, constant(1), False)}
