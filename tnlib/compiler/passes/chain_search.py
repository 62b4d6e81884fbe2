"""Finds chains in an einsum: cores in a row, each with its own vector of features."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tnlib.compiler import cost, ops
from tnlib.compiler.ir import BatchDim, DynamicDim, Labels, Shape, Step


class Link(NamedTuple):
    """A site, or a boundary vector, in the direction in which it is multiplied.

    Attributes:
        core: Position of the core among the einsum's operands.
        feature: Position of its features. A boundary vector has none.
        axes: Labels of the incoming bond, the input and the outgoing bond, where they exist.
        map: Position of a matrix between the features and the core, if there is one.
    """

    core: int
    feature: int | None
    axes: tuple[int | None, int | None, int | None]
    map: int | None = None

    def operands(self) -> list[int]:
        return [it for it in (self.core, self.feature, self.map) if it is not None]

    def reversed(self) -> "Link":
        return self._replace(axes=self.axes[::-1])


class Match(NamedTuple):
    """A segment in an einsum: the step, its operands' labels, the links and their batch labels."""

    step: Step
    inputs: tuple[Labels, ...]
    links: tuple[Link, ...]
    batch: Labels

    def weights(self) -> list[tuple[int, tuple[int, ...]]]:
        """Return each core, and after it any map, with the permutation that the kernel needs."""
        found, mirrored = [], self.is_mirrored()
        for link in self.links:
            found.append((self.step.reads[link.core], self.order(link, mirrored)))
            if link.map is not None:
                is_turned = self.inputs[link.map][0] == link.axes[1]
                found.append((self.step.reads[link.map], (1, 0) if is_turned else (0, 1)))
        return found

    def features(self) -> list[int]:
        return [self.step.reads[link.feature] for link in self.links if link.feature is not None]

    def order(self, link: Link, mirrored: bool) -> tuple[int, ...]:
        """Return the permutation that brings a core into the kernel's order."""
        wanted = link.axes[::-1] if mirrored else link.axes
        return tuple([self.inputs[link.core].index(k) for k in wanted if k is not None])

    def is_mirrored(self) -> bool:
        order = self.order(self.links[len(self.links) // 2], False)
        return order[0] > order[-1]


def find_segments(step: Step) -> list[Match]:
    """Return the segments that cover a step's chains."""
    op, shapes, users = step.op, step.read_shapes, defaultdict(list)
    if not isinstance(op, ops.Einsum):
        return []
    for position, labels in enumerate(op.inputs):
        for label in labels:
            users[label].append(position)
    bonds = {
        label: pair
        for label, pair in users.items()
        if len(pair) == len(set(pair)) == 2 and label not in op.output
    }

    sites = _find_sites(op, shapes, bonds)
    matches = []
    while sites:
        start = next(iter(sites))
        link, batch = sites.pop(start)
        halves: list[list[Link]] = [[link.reversed()], [link]]
        for half in halves:
            while (bond := half[-1].axes[2]) is not None and bond in bonds:
                position = sum(bonds[bond]) - half[-1].core
                if len(shapes[position]) == 1 and _is_static(shapes[position]):
                    half.append(Link(position, None, (bond, None, None)))
                elif position in sites and sites[position][1] == batch:
                    link = sites.pop(position)[0]
                    half.append(link if link.axes[0] == bond else link.reversed())
                else:
                    break
        links = _reversed(halves[0][1:]) + halves[1]
        if sum(link.feature is not None for link in links) >= cost.FEWEST_CHAIN_SITES:
            matches += [Match(step, op.inputs, tuple(own), batch) for own in _segments(links)]
    return matches


def _is_static(shape: Shape) -> bool:
    return not any(isinstance(size, DynamicDim) for size in shape)


def _find_sites(
    op: ops.Einsum, shapes: Sequence[Shape], bonds: dict[int, list[int]]
) -> dict[int, tuple[Link, Labels]]:
    """Map each core that has features to its link and their batch labels."""
    sites: dict[int, tuple[Link, Labels]] = {}

    def is_core(position: int, batch: Labels) -> bool:
        own = op.inputs[position]
        is_small = _is_static(shapes[position]) and len(own) == len(set(own)) <= 3
        return is_small and position not in sites and set(batch).isdisjoint(own)

    for position, (labels, shape) in enumerate(zip(op.inputs, shapes, strict=True)):
        if len(labels) < 2 or labels[-1] not in bonds:
            continue
        phys, batch = labels[-1], labels[:-1]
        if not all(isinstance(size, BatchDim) for size in shape[:-1]):
            continue
        core, matrix = sum(bonds[phys]) - position, None
        if not is_core(core, batch):
            continue
        if len(op.inputs[core]) == 2 and (inner := sum(op.inputs[core]) - phys) in bonds:
            # A matrix is an input map, unless it leads to a core with features of its own.
            beyond = sum(bonds[inner]) - core
            own = op.inputs[beyond]
            is_inner = len(own) == 3 and all(label in bonds for label in own)
            if is_inner and is_core(beyond, batch):
                neighbours = [sum(bonds[label]) - beyond for label in own]
                if all(_is_static(shapes[it]) for it in neighbours):
                    core, matrix, phys = beyond, core, inner
        left, right, *_ = *[label for label in op.inputs[core] if label != phys], None, None
        sites[core] = (Link(core, position, (left, phys, right), matrix), batch)
    return sites


def _reversed(links: Sequence[Link]) -> list[Link]:
    return [link.reversed() for link in reversed(links)]


def _segments(links: list[Link]) -> list[list[Link]]:
    """Go inwards from closed ends, where the state is a vector and not a matrix."""
    first, last, middle = links[0].axes[0], links[-1].axes[2], len(links) // 2
    if first == last:  # Closed at both ends, or a ring.
        return [links[:middle], _reversed(links[middle:])]
    return [_reversed(links) if last is None else links]
