"""Lowers chains to calls of the chain kernel, reading packed cores and stacked inputs in place."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from tnlib.planning.builder import Builder
from tnlib.planning.chains import Link, Run
from tnlib.planning.diagrams import Diagram
from tnlib.planning.layout import NO_FEATURE, Arm, ChainLayout, Site, Spare
from tnlib.planning.ordering import Term
from tnlib.planning.program import Program, Step

_MOST_SPARES = 8  # More pieces than this are cheaper through one split of the weights.


class Piece(NamedTuple):
    """The place of a value inside a larger one, in elements."""

    source: int
    offset: int


class Job(NamedTuple):
    """An arm, and the diagram that it lies on."""

    diagram: Diagram
    run: Run

    def cores(self) -> list[int]:
        return [self.diagram.operands[link.core] for link in self.run.links]

    def features(self) -> list[int]:
        positions = [link.feature for link in self.run.links]
        return [self.diagram.operands[position] for position in positions if position is not None]


class Pieces:
    """Which values of a program are slices of its inputs.

    Attributes:
        weights: The pieces of flat inputs.
        features: The pieces of inputs of shape ``(*batch, site, feature)``; offsets are columns.
    """

    def __init__(self, program: Program) -> None:
        self.weights: dict[int, Piece] = {}
        self.features: dict[int, Piece] = {}
        inputs = set(program.inputs)
        for step in program.steps:
            source = step.reads[0] if step.reads else -1
            shape = program.shapes[source]
            if step.kernel == "cut" and source in inputs:
                self._add(step, program, Piece(source, 0))
            elif step.kernel == "unbind" and source in self.weights and step.settings == (0,):
                self._add(step, program, self.weights[source])
            elif step.kernel == "unbind" and step.settings == (len(shape) - 2,):
                for site, value in enumerate(step.writes):
                    self.features[value] = Piece(source, site * shape[-1])

    def _add(self, step: Step, program: Program, start: Piece) -> None:
        offset = start.offset
        for value in step.writes:
            self.weights[value] = Piece(start.source, offset)
            offset += math.prod(program.shapes[value])

    def shared_input(self, jobs: Sequence[Job]) -> int | None:
        """Return the tensor in which the jobs' features lie side by side, if there is one."""
        features = [value for job in jobs for value in job.features()]
        sources = {self.features[v].source if v in self.features else None for v in features}
        return sources.pop() if len(sources) == 1 and len(set(features)) == len(features) else None


class Sweep:
    """Writes one call of the chain kernel for several arms."""

    def __init__(
        self, builder: Builder, program: Program, pieces: Pieces, moved: Callable[[int], int]
    ) -> None:
        self.builder, self.shapes, self.pieces, self.moved = builder, program.shapes, pieces, moved
        self.weights: dict[int, int] = {}

    def emit(
        self, jobs: Sequence[Job], wanted: Sequence[int]
    ) -> tuple[list[tuple[Term, Term]], dict[int, int]]:
        """Return each job's mantissa and exponent, and new values for the ``wanted`` pieces."""
        n_batches = len(jobs[0].run.batch)
        x, columns = self._features(jobs, n_batches)
        mirrored = [_is_mirrored(job) for job in jobs]
        places, arms = iter(self._places(jobs, mirrored)), []
        for job, flag in zip(jobs, mirrored, strict=True):
            sites = []
            for link, core in zip(job.run.links, job.cores(), strict=True):
                size = dict(zip(job.diagram.inputs[link.core], self.shapes[core], strict=True))
                dims = [1 if label is None else int(size[label]) for label in link.axes]
                column = NO_FEATURE if link.feature is None else next(columns)
                sites.append(Site(*next(places), column, *dims))
            arms.append(Arm(tuple(sites), flag))

        spares = self._spares(wanted)
        sizes = tuple(math.prod(self.builder.shapes[weight]) for weight in self.weights)
        n_columns = math.prod(self.builder.shapes[x][n_batches:])
        layout = ChainLayout(tuple(arms), sizes, n_columns, tuple(spares.values()))
        writes = iter(self.builder.emit("sweep", [x, *self.weights], layout, n_batches))
        results = []
        for (_, run), arm in zip(jobs, arms, strict=True):
            ends = [(run.links[0].axes[0], arm.rows), (run.links[-1].axes[2], arm.width)]
            tail = [size for label, size in ends if label is not None]
            end = self.builder.reshape(next(writes), n_batches, tail)
            results.append((Term(end, run.batch + run.bonds), Term(next(writes), run.batch)))
        return results, dict(zip(spares, writes, strict=True))

    def _features(self, jobs: Sequence[Job], n_batches: int) -> tuple[int, Iterator[int]]:
        features = [value for job in jobs for value in job.features()]
        source = self.pieces.shared_input(jobs)
        if source is not None:
            return self.moved(source), (self.pieces.features[value].offset for value in features)
        joined = self.builder.one("concatenate", list(map(self.moved, features)), n_batches)
        return joined, accumulate((int(self.shapes[value][-1]) for value in features), initial=0)

    def _slot(self, weight: int) -> int:
        return self.weights.setdefault(weight, len(self.weights))

    def _places(self, jobs: Sequence[Job], mirrored: Sequence[bool]) -> list[tuple[int, int]]:
        """Return each core's weight and offset. Cores that cannot be read in place are stacked."""
        cores = [
            (core, _order(job.diagram, link, flag))
            for job, flag in zip(jobs, mirrored, strict=True)
            for link, core in zip(job.run.links, job.cores(), strict=True)
        ]
        uses = Counter(core for core, _ in cores)
        places, loose = {}, defaultdict(list)
        for i, (core, order) in enumerate(cores):
            if core in self.pieces.weights and uses[core] == 1 and list(order) == sorted(order):
                source, offset = self.pieces.weights[core]
                places[i] = (self._slot(self.moved(source)), offset)
            else:
                loose[self.shapes[core], order].append(i)
        for (shape, order), members in loose.items():
            stacked = self.builder.stack([self.moved(cores[i][0]) for i in members])
            slot = self._slot(self.builder.permute(stacked, [0, *[axis + 1 for axis in order]]))
            places.update({i: (slot, k * math.prod(shape)) for k, i in enumerate(members)})
        return [places[i] for i in range(len(cores))]

    def _spares(self, wanted: Sequence[int]) -> dict[int, Spare]:
        spares = {}
        for value in wanted:
            source, offset = self.pieces.weights[value]
            if self.moved(source) in self.weights:
                spares[value] = Spare(self._slot(self.moved(source)), offset, self.shapes[value])
        return spares if len(spares) <= _MOST_SPARES else {}


def _order(diagram: Diagram, link: Link, mirrored: bool) -> tuple[int, ...]:
    """Return the permutation that brings a core into the kernel's order."""
    wanted = link.axes[::-1] if mirrored else link.axes
    return tuple(diagram.inputs[link.core].index(label) for label in wanted if label is not None)


def _is_mirrored(job: Job) -> bool:
    order = _order(job.diagram, job.run.links[len(job.run.links) // 2], False)
    return order[0] > order[-1]
