"""Lets all sizes of a model compete under one price: the squared error for each parameter saved.

It needs only numbers. Each step lowers the size that is cheapest at that point, so the steps lead from
the whole model to the smallest, and any budget is a place on that way.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Dimension:
    """A size that can be lowered: of a bond, of an input's vector, or a number of units.

    Attributes:
        errors: The squared error of the outputs at each size from 0 to the present one.
        ends: The tensors that have it as an axis, each with its number of entries.
    """

    errors: Sequence[float]
    ends: Sequence[tuple[Hashable, int]]

    @property
    def size(self) -> int:
        return len(self.errors) - 1

    def choices(self, size: int) -> Iterable[tuple[int, float]]:
        """Return the smaller sizes to consider next, each with the error that it adds."""
        return [(size - 1, self.errors[size - 1] - self.errors[size])] if size > 1 else []

    def overhead(self, size: int) -> int:
        """Return the parameters that it takes beyond its ends."""
        return 0

    def drop(self) -> None:
        """Take note that its size is now 0."""


class Step(NamedTuple):
    """A dimension's new size, and the model's.

    A core that has lost its inputs, and has at most two bonds left, is multiplied into a neighbour.
    ``absorbed`` names each such core, with the bond that this removes.
    """

    dimension: Dimension
    size: int
    n_parameters: int
    absorbed: Sequence[tuple[Hashable, Dimension]] = ()


Axes = dict[
    Hashable, list[Dimension] | None
]  # Those of some tensors. None stands for a removed one.


@dataclass
class Ledger:
    """The sizes of a model while it shrinks.

    Attributes:
        dimensions: All that may change.
        n_parameters: The size of the whole model.
        links: The bonds that a core may be absorbed across.
        steps: Those that were taken.
    """

    dimensions: Sequence[Dimension]
    n_parameters: int
    links: set[Dimension]
    steps: list[Step] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._sizes = {it: it.size for it in self.dimensions}
        self._holders = {it: [key for key, _ in it.ends] for it in self.dimensions}
        self._gone: set[Dimension] = set()
        self._axes: dict[Hashable, list[Dimension]] = defaultdict(list)
        self._rest: dict[Hashable, int] = {}  # The product of each tensor's other axes.
        for dimension in self.dimensions:
            for key, numel in dimension.ends:
                self._axes[key].append(dimension)
                self._rest[key] = self._rest.get(key, numel) // dimension.size

    def _numel(self, key: Hashable, axes: list[Dimension] | None) -> int:
        return (
            0 if axes is None else self._rest[key] * math.prod(map(self._sizes.__getitem__, axes))
        )

    def _without(self, dropped: Dimension) -> tuple[Axes, list[tuple[Hashable, Dimension]]]:
        """Return the tensors that change when an input goes, and the cores that are absorbed."""
        (key,), absorbed = self._holders[dropped], []
        axes = [it for it in self._axes[key] if it is not dropped]
        changed: Axes = {key: axes}
        while self._rest[key] == 1 and 0 < len(axes) <= 2 and self.links.issuperset(axes):
            *kept, wider = sorted(axes, key=self._sizes.__getitem__)
            absorbed.append((key, wider))
            changed[key] = None
            (key,) = (it for it in self._holders[wider] if it is not key)
            changed[key] = axes = [it for it in self._axes[key] if it is not wider] + kept
            if kept:
                break
        return changed, absorbed

    def _saving(self, dimension: Dimension, size: int) -> int:
        now = self._sizes[dimension]
        same: Axes = {key: self._axes[key] for key in self._holders[dimension]}
        after = same if size else self._without(dimension)[0]
        saving = sum([self._numel(key, self._axes[key]) for key in after])
        self._sizes[dimension] = size
        saving -= sum([self._numel(key, axes) for key, axes in after.items()])
        self._sizes[dimension] = now
        return saving + dimension.overhead(now) - dimension.overhead(size)

    def _cheapest(self, dimension: Dimension) -> tuple[float, int] | None:
        """Return the lowest price at which a dimension can shrink, and its size then."""
        choices = dimension.choices(self._sizes[dimension]) if dimension not in self._gone else ()
        savings = [(self._saving(dimension, size), error, size) for size, error in choices]
        return min([(error / it, size) for it, error, size in savings if it > 0], default=None)

    def lower(self, dimension: Dimension, size: int) -> None:
        """Take one step."""
        self.n_parameters -= self._saving(dimension, size)
        changed, absorbed = ({}, []) if size else self._without(dimension)
        for key, axes in changed.items():
            for it in self._axes.pop(key):
                self._holders[it] = [other for other in self._holders[it] if other is not key]
            for it in axes or ():
                self._holders[it].append(key)
            self._axes[key] = axes or []
        if not size:
            self._gone.update(bond for _, bond in absorbed)
            dimension.drop()
        self._sizes[dimension] = size
        self.steps.append(Step(dimension, size, self.n_parameters, absorbed))

    def lower_all(self, goal: int = 0) -> None:
        """Take the cheapest step again and again, until the goal is reached or nothing can shrink."""
        # Prices rise as the neighbours shrink, so one is worked out anew only when its turn comes.
        queue = [(-math.inf, number) for number in range(len(self.dimensions))]
        while queue and self.n_parameters > goal:
            _, number = heapq.heappop(queue)
            dimension = self.dimensions[number]
            while self.n_parameters > goal and (best := self._cheapest(dimension)):
                if queue and best[0] > queue[0][0]:
                    heapq.heappush(queue, (best[0], number))
                    break
                self.lower(dimension, best[1])
