"""Finds chains on a diagram: cores in a row, each with its own vector of features."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tnlib.planning.diagrams import Diagram
from tnlib.planning.program import Batch, Free, Labels, Shape

_SHORTEST = 4  # Fewer sites are as fast in pairwise steps.


class Link(NamedTuple):
    """A site, or a boundary vector, as a sweep meets it.

    Attributes:
        core: Position of the core among the diagram's operands.
        feature: Position of its features. A boundary vector has none.
        axes: Labels of the incoming bond, the input and the outgoing bond, where they exist.
    """

    core: int
    feature: int | None
    axes: tuple[int | None, int | None, int | None]

    def reversed(self) -> "Link":
        return self._replace(axes=self.axes[::-1])


class Run(NamedTuple):
    """The links of one arm, and the batch labels of its features."""

    links: tuple[Link, ...]
    batch: Labels

    @property
    def bonds(self) -> Labels:
        """The labels that the product still has."""
        ends = (self.links[0].axes[0], self.links[-1].axes[2])
        return tuple(label for label in ends if label is not None)


def find_runs(diagram: Diagram, shapes: Sequence[Shape]) -> list[Run]:
    """Return the arms that cover the diagram's chains. ``shapes`` are those of its operands."""
    holders = defaultdict(list)
    for position, labels in enumerate(diagram.inputs):
        for label in labels:
            holders[label].append(position)
    bonds = {
        label: pair
        for label, pair in holders.items()
        if len(pair) == len(set(pair)) == 2 and label not in diagram.output
    }

    sites = _find_sites(diagram, shapes, bonds)
    runs = []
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
        if sum(link.feature is not None for link in links) >= _SHORTEST:
            runs += [Run(tuple(arm), batch) for arm in _arms(links)]
    return runs


def _is_static(shape: Shape) -> bool:
    return not any(isinstance(size, Free) for size in shape)


def _find_sites(
    diagram: Diagram, shapes: Sequence[Shape], bonds: dict[int, list[int]]
) -> dict[int, tuple[Link, Labels]]:
    """Map each core that has features to its link and their batch labels."""
    sites: dict[int, tuple[Link, Labels]] = {}
    for position, (labels, shape) in enumerate(zip(diagram.inputs, shapes, strict=True)):
        if len(labels) < 2 or labels[-1] not in bonds:
            continue
        phys, batch = labels[-1], labels[:-1]
        if not all(isinstance(size, Batch) for size in shape[:-1]):
            continue
        core = sum(bonds[phys]) - position
        own = diagram.inputs[core]
        is_core = _is_static(shapes[core]) and len(own) == len(set(own)) <= 3
        if is_core and core not in sites and set(batch) <= set(diagram.output):
            left, right, *_ = *[label for label in own if label != phys], None, None
            sites[core] = (Link(core, position, (left, phys, right)), batch)
    return sites


def _reversed(links: Sequence[Link]) -> list[Link]:
    return [link.reversed() for link in reversed(links)]


def _arms(links: list[Link]) -> list[list[Link]]:
    """Sweep inwards from closed ends, where the state is a vector and not a matrix."""
    first, last, middle = links[0].axes[0], links[-1].axes[2], len(links) // 2
    if first == last:  # Closed at both ends, or a ring.
        return [links[:middle], _reversed(links[middle:])]
    return [_reversed(links) if last is None else links]
