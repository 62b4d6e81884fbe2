"""Rewrites a recorded program into kernel calls.

A long product is held as a mantissa with exponents. They pass through later contractions, and are
applied only when a step needs the true value, so ``renormalize`` and ``log_abs`` never overflow.
"""

from collections import defaultdict
from typing import Any

from tnlib.planning.builder import Builder
from tnlib.planning.chains import find_runs
from tnlib.planning.diagrams import Diagram, find_diagrams
from tnlib.planning.ordering import Term, contract
from tnlib.planning.program import Program, Step
from tnlib.planning.sweeps import Job, Pieces, Sweep


def lower(program: Program, *, fuse_chains: bool = True) -> Program:
    """Return an equal program, in which chains are fused and contractions are pairwise."""
    return _Lowering(program, fuse_chains).run()


class _Lowering:
    def __init__(self, program: Program, fuse_chains: bool) -> None:
        self.program, self.builder = program, Builder()
        self.moved = self.builder.adopt_inputs(program)
        # The exponents that a value still lacks. Their labels are axes of that value.
        self.exponents: dict[int, list[Term]] = {}
        self.pieces, self.diagrams = Pieces(program), find_diagrams(program)
        self.jobs = {
            value: [Job(diagram, run) for run in find_runs(diagram, self._shapes(diagram))]
            for value, diagram in self.diagrams.items()
            if diagram is not None and fuse_chains
        }
        self.swept: dict[int, tuple[Term, Term]] = {}

    def _shapes(self, diagram: Diagram) -> list[Any]:
        return [self.program.shapes[value] for value in diagram.operands]

    def run(self) -> Program:
        steps = self.program.steps
        slicing = [step for step in steps if self._only_slices(step)]
        for step in slicing:
            self.builder.copy(step, self.moved)
        self._sweep_inputs()
        for step in steps:
            if step.kernel == "einsum":
                if diagram := self.diagrams[step.writes[0]]:
                    self._contract(step.writes[0], diagram)
            elif not self._only_slices(step):
                self._other(step)
        return self.builder.finish(self._exact(self.program.output))

    def _only_slices(self, step: Step) -> bool:
        first = step.writes[0]
        is_feature = first in self.pieces.features and step.reads[0] in self.program.inputs
        return is_feature or first in self.pieces.weights

    def _exact(self, value: int) -> int:
        """Return the new value, with its exponents applied."""
        if not self.exponents.get(value):
            return self.moved[value]
        return self._with_exponents("rescale", value)

    def _with_exponents(self, kernel: str, value: int) -> int:
        terms = self.exponents.get(value, [])
        reads = [self.moved[value], *[term.value for term in terms]]
        return self.builder.one(kernel, reads, tuple(term.labels for term in terms))

    def _sweep_inputs(self) -> None:
        """Put the arms that read only inputs into one kernel call, across all diagrams."""
        groups = defaultdict(list)
        for job in (job for jobs in self.jobs.values() for job in jobs):
            if all(value in self.moved for value in job.cores() + job.features()):
                groups[self.pieces.shared_input([job]), len(job.run.batch)].append(job)
        for (source, _), jobs in groups.items():
            if source is not None:
                self._sweep(jobs, self._other_pieces(jobs))

    def _other_pieces(self, jobs: list[Job]) -> list[int]:
        swept = {value for job in jobs for value in job.cores()}
        reads = (
            v for step in self.program.steps if not self._only_slices(step) for v in step.reads
        )
        return [v for v in dict.fromkeys(reads) if v in self.pieces.weights and v not in swept]

    def _sweep(self, jobs: list[Job], wanted: list[int]) -> None:
        sweep = Sweep(self.builder, self.program, self.pieces, self._exact)
        results, spares = sweep.emit(jobs, wanted)
        self.swept.update(zip(map(id, jobs), results, strict=True))
        self.moved.update(spares)

    def _contract(self, result: int, diagram: Diagram) -> None:
        jobs, waiting = self.jobs.get(result, []), defaultdict(list)
        for job in jobs:
            if id(job) not in self.swept:
                waiting[job.run.batch].append(job)
        for group in waiting.values():
            self._sweep(group, [])

        terms: list[Term] = []
        exponents, places = [], {}
        for job in jobs:
            for link in job.run.links:
                places[link.core] = places[link.feature] = len(terms)
            terms.append(self.swept[id(job)][0])
            exponents.append(self.swept[id(job)][1])
        for position, labels in enumerate(diagram.inputs):
            if position not in places:
                value, places[position] = diagram.operands[position], len(terms)
                lacking = [
                    Term(term.value, tuple(labels[axis] for axis in term.labels))
                    for term in self.exponents.get(value, [])
                ]
                deferred = all(set(term.labels) <= set(diagram.output) for term in lacking)
                terms.append(Term(self.moved[value] if deferred else self._exact(value), labels))
                exponents += lacking if deferred else []
        recorded = [(places[a], places[b]) for a, b in diagram.merges]
        self.moved[result], more = contract(self.builder, terms, diagram.output, recorded)
        self.exponents[result] = exponents + more  # A diagram's output labels count its axes.

    def _other(self, step: Step) -> None:
        result, lacking = step.writes[0], self.exponents.get(step.reads[0], [])
        if step.kernel == "log_abs":
            self.moved[result] = self._with_exponents("log_abs", step.reads[0])
        elif step.kernel == "conj":
            self.builder.copy(step, self.moved)
            self.exponents[result] = lacking
        elif step.kernel == "renormalize" and _scale_cancels(step, lacking):
            self.builder.copy(step, self.moved)
        elif step.kernel == "stack":
            self.moved[result] = self.builder.stack([self._exact(value) for value in step.reads])
        else:
            reads = [self._exact(value) for value in step.reads]
            writes = self.builder.emit(step.kernel, reads, *step.settings)
            self.moved.update(zip(step.writes, writes, strict=True))


def _scale_cancels(renormalize: Step, exponents: list[Term]) -> bool:
    return all(set(term.labels).isdisjoint(renormalize.settings[1]) for term in exponents)
