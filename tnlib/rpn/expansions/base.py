"""Expansions map ``(*batch, m)`` to the features ``(*batch, D)``, and can be combined."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from tnlib.kernels.modes import can_inspect
from tnlib.rpn.parts import Part, Processing, Steps
from tnlib.sizes import positive

MOST_ORDER, MOST_TERMS = 32, 10_000


class Structure(NamedTuple):
    """Features as blocks side by side, each an outer product of factors.

    Attributes:
        sizes: The length of each factor.
        blocks: For each block, the numbers of its factors.
    """

    sizes: tuple[int, ...]
    blocks: tuple[tuple[int, ...], ...]

    @classmethod
    def dense(cls, size: int) -> "Structure":
        """Return the structure of one factor of this length."""
        return cls((size,), ((0,),))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """For each block, the lengths of its factors."""
        return [tuple(self.sizes[factor] for factor in block) for block in self.blocks]

    @property
    def size(self) -> int:
        """The number of features, ``D``."""
        return sum([math.prod([self.sizes[i] for i in block]) for block in self.blocks])


class Expansion(Part):
    """An expansion. A subclass writes ``expand``; one with outer products, ``factors`` too.

    Called on ``(*batch, m)``, it forms the features ``(*batch, D)``. A head forms only its factors.

    Args:
        preprocess: Steps before it; see ``RPNHead``.
        postprocess: Steps after it. ``"layer_norm"`` alone leaves outer products factorized, and
            anything else makes a head form the features.
    """

    _built_from: tuple[str, ...] = ("postprocess",)

    def __init__(self, *, preprocess: Steps = None, postprocess: Steps = None) -> None:
        super().__init__()
        self.preprocess, self.postprocess = Processing(preprocess), Processing(postprocess)

    def expand(self, x: Tensor) -> Tensor:
        """Map ``(batch, m)`` to ``(batch, D)``, without the processing steps."""
        raise NotImplementedError(f"{type(self).__name__} must define expand()")

    def factors(self, x: Tensor) -> list[Tensor]:
        """Return the ``(batch, size)`` factors that ``structure`` describes."""
        return [self.expand(x)]

    def structure(self, m: int) -> Structure:
        """Return how the features of ``m`` inputs are made of factors."""
        like = next(self.parameters(), torch.empty(0, device="cpu"))
        return Structure.dense(self.expand(like.new_empty(0, m)).shape[1])

    def output_dim(self, m: int) -> int:
        """Return the number of features of ``m`` inputs."""
        return self.structure(positive("m", m)).size

    def bind(self, m: int) -> None:
        """Create whatever depends on the number of inputs."""
        self.preprocess.bind(m)
        self.postprocess.bind(self.output_dim(m))

    def finished_structure(self, m: int) -> Structure:
        """Like ``structure``, after the processing steps."""
        return Structure.dense(self.output_dim(m)) if self.postprocess.given else self.structure(m)

    def finished_factors(self, x: Tensor) -> list[Tensor]:
        """Like ``factors``, with the processing steps."""
        return [self(x)] if self.postprocess.given else self.factors(self.preprocess.applied(x))

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim == 0:
            given = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"expected a floating-point tensor of shape (*batch, m), got {given}")
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        features = self.postprocess.applied(self.expand(self.preprocess.applied(rows)))
        return features.reshape(*x.shape[:-1], features.shape[1])


def by_feature(terms: Sequence[Tensor]) -> Tensor:
    """Return all terms of the first input, then all of the second, and so on."""
    return torch.stack(list(terms), 2).flatten(1)


def check_in_range(expansion: Expansion, x: Tensor, terms: Tensor) -> None:
    """Raise if some terms, which lie input by input, overflowed. NaN in the input is passed on."""
    if can_inspect(x) and not math.isfinite(terms.detach().sum()):
        overflowed = ~terms.isfinite().view(*x.shape, -1).all(2) & x.isfinite()
        if overflowed.any():
            raise OverflowError(
                f"{expansion} overflows {x.dtype} at x = {x[overflowed][0].item():.4g}; scale the "
                "input, for example with preprocess='tanh'"
            )


class Powers(Expansion):
    """Some features, their outer product with themselves, and so on up to order ``d``."""

    _built_from = ("d", "postprocess")

    def __init__(self, d: int = 2, **steps: Steps) -> None:
        super().__init__(**steps)
        self.d = positive("d", d, MOST_ORDER)

    def base(self, x: Tensor) -> Tensor:
        """Map ``(batch, m)`` to the features of order 1, ``(batch, size)``."""
        raise NotImplementedError

    def factors(self, x: Tensor) -> list[Tensor]:
        return [self.base(x)]

    def structure(self, m: int) -> Structure:
        size = self.base(torch.empty(0, m, device="cpu")).shape[1]
        return Structure((size,), tuple((0,) * order for order in range(1, self.d + 1)))

    def expand(self, x: Tensor) -> Tensor:
        features = base = self.base(x)
        for _ in range(self.d - 1):  # [1, b, b⊗b] ⊗ b is [b, b⊗b, b⊗b⊗b].
            padded = nn.functional.pad(features, (1, 0), value=1.0)
            features = (padded.unsqueeze(2) * base.unsqueeze(1)).flatten(1)
        return features


class TaylorExpansion(Powers):
    """``(*batch, m + … + m**d)``: ``x``, ``x ⊗ x`` and so on, with no constant and no factorials.

    Example:
        >>> TaylorExpansion(d=2)(torch.tensor([2.0, 3.0]))
        tensor([2., 3., 4., 6., 6., 9.])
    """

    def base(self, x: Tensor) -> Tensor:
        return x


class _Composition(Expansion):
    _built_from = ("expansions", "postprocess")

    def __init__(self, expansions: Sequence[Expansion], **steps: Steps) -> None:
        super().__init__(**steps)
        if not expansions or not all(isinstance(part, Expansion) for part in expansions):
            raise TypeError(f"expected a list of one or more expansions, got {expansions!r}")
        self.expansions = cast(list[Expansion], nn.ModuleList([it.claimed() for it in expansions]))


class ExtendedExpansion(_Composition):
    """``(*batch, D₁ + D₂ + …)``: the features of several expansions, side by side."""

    def expand(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.expansions], 1)

    def factors(self, x: Tensor) -> list[Tensor]:
        return [factor for part in self.expansions for factor in part.finished_factors(x)]

    def structure(self, m: int) -> Structure:
        sizes: list[int] = []
        blocks: list[tuple[int, ...]] = []
        for own in (part.finished_structure(m) for part in self.expansions):
            blocks += [tuple(len(sizes) + factor for factor in block) for block in own.blocks]
            sizes += own.sizes
        return Structure(tuple(sizes), tuple(blocks))

    def bind(self, m: int) -> None:
        super().bind(m)
        for part in self.expansions:
            part.bind(m)


class NestedExpansion(_Composition):
    """Several expansions, each applied to the features of the one before. ``D`` is the last one's."""

    def _inner(self, x: Tensor) -> Tensor:
        for part in list(self.expansions)[:-1]:
            x = part(x)
        return x

    def expand(self, x: Tensor) -> Tensor:
        return self.expansions[-1](self._inner(x))

    def factors(self, x: Tensor) -> list[Tensor]:
        return self.expansions[-1].finished_factors(self._inner(x))

    def structure(self, m: int) -> Structure:
        for part in list(self.expansions)[:-1]:
            m = part.output_dim(m)
        return self.expansions[-1].finished_structure(m)

    def bind(self, m: int) -> None:
        super().bind(m)
        for part in self.expansions:
            part.bind(m)
            m = part.output_dim(m)
