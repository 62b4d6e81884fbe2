"""A plan bound to its kernels. A run calls them, and measures the values that the plan watches."""

from collections.abc import Sequence
from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tnlib.compiler import cost, ops
from tnlib.compiler.ir import Program, Shape, Step, last_uses
from tnlib.compiler.plan import complex_inputs, make_plan, result_sizes
from tnlib.compiler.watch import Watch
from tnlib.kernels import KERNELS, bridge, bytecode, implements, scaling
from tnlib.kernels.magnitudes import LOW, Magnitudes, Report, are_ordinary, judge, measure, merged
from tnlib.kernels.modes import can_wait, is_capturing
from tnlib.linalg.splitting import Truncation, split_tensor

Calls = Sequence[tuple[Step, tuple[int, ...]]]  # Each step, and the values that it uses up.
_keys = count()
BY_KEY: "WeakValueDictionary[int, Executable]" = WeakValueDictionary()


@implements(ops.Split)
def _split(op: ops.Split, tensor: Tensor) -> tuple[Tensor, Tensor]:
    rule = Truncation(rank=op.rank, cum_percentage=op.cum_percentage, cutoff=op.cutoff)
    return split_tensor(op.n_batch, op.n_left, op.mode, op.side, rule, tensor)


class Executable:
    """A compiled program.

    Attributes:
        recorded: The program as it was given.
        plan: What the compiler made of it.
        result_sizes: See ``result_sizes``. None also if two runs may differ.
        complex_inputs: See ``complex_inputs``.
        key: Its number in ``BY_KEY``, since a torch operator cannot take an object.
    """

    def __init__(self, recorded: Program) -> None:
        self.recorded, self.plan, self.key = recorded, make_plan(recorded), next(_keys)
        plan, BY_KEY[self.key] = self.plan, self
        is_random = any(step.op.is_random for step in recorded.steps)
        self.result_sizes = None if is_random else result_sizes(recorded)
        self.complex_inputs = complex_inputs(recorded)
        steps = [*plan.before, *(plan.region.steps if plan.region else ()), *plan.after]
        calls = list(zip(steps, last_uses(steps, plan.program.output), strict=True))
        start, stop = len(plan.before), len(steps) - len(plan.after)
        self._before, self._region, self._after = calls[:start], calls[start:stop], calls[stop:]
        self._chooser = plan.region and bytecode.Chooser(plan.region, plan.watch.results)
        # The interpreter measures its own inputs, so those wait until it is known whether it runs.
        made = {value for step in plan.before for value in step.writes} & plan.watch.factors
        self._late_factors = made.intersection(plan.region.inputs if plan.region else ())
        self._watch = plan.watch._replace(factors=plan.watch.factors - self._late_factors)
        self._numbers = [Magnitudes(1.0, 1 / it, it) for it in plan.watch.numbers]
        self._multiplies_outside = any(it.op.n_factors for it in (*plan.before, *plan.after))

    def interpreter_for(
        self, shapes: tuple[Shape, ...], tensors: Sequence[Tensor], max_elements: int
    ) -> "tuple[bytecode.Interpreter, int] | None":
        """Choose for a region whose inputs have these shapes, and are otherwise like ``tensors``."""
        if not (self._chooser and max_elements and bridge.suits(tensors)):
            return None
        keep, threads = bridge.needs_gradient(tensors), torch.get_num_threads()
        return self._chooser.choose(shapes, tensors[0].dtype, keep, max_elements, threads)

    def run(self, operands: Sequence[Tensor], max_elements: int) -> tuple[Tensor, list[Report]]:
        """Return the result in the precision of the operands, and the reports on its range."""
        plan, choice = self.plan, None
        live = dict(zip(plan.program.inputs, operands, strict=True))
        state = _State(self._watch, live, max_elements)
        state.call(self._before)
        if plan.region:
            inputs = [live[value] for value in plan.region.inputs]
            choice = self.interpreter_for(tuple([it.shape for it in inputs]), inputs, max_elements)
            if choice:
                call = bytecode.RegionCall(*choice, self._region_in_torch, state.results)
                (live[plan.region.output],) = bridge.run(call, inputs)
            else:
                state.note([], [live[value] for value in self._late_factors])
                del inputs
                state.call(self._region)
            state.call(self._after)
        result = live[plan.program.output]
        if plan.watch.results and (result.is_floating_point() or result.is_complex()):
            state.factors += self._numbers
            state.report(result, None if choice and not self._multiplies_outside else operands)
        return result, state.reports

    def _region_in_torch(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        assert self.plan.region is not None
        state = _State(Watch(), dict(zip(self.plan.region.inputs, inputs, strict=True)))
        state.call(self._region)
        return (state.live[self.plan.region.output],)


class _State:
    """The values that a run still needs, and what it has found about their magnitudes."""

    def __init__(self, watch: Watch, live: dict[int, Tensor], max_elements: int = 0) -> None:
        self.watch, self.live, self.max_elements = watch, live, max_elements
        self.pending: tuple[list[Tensor], list[Tensor]] = [], []  # Results and factors.
        self.n_pending = 0
        self.results: list[Magnitudes] = []
        self.factors: list[Magnitudes] = []
        self.reports: list[Report] = []

    def note(self, results: list[Tensor], factors: list[Tensor]) -> None:
        """Measure some tensors. Without compiled code, small ones wait to be measured together."""
        tensors = results + factors
        if (
            not tensors
            or bridge.suits(tensors)
            or not (can_wait(tensors[0]) or is_capturing(tensors[0]))
        ):
            self.results += [measure(results)] if results else []
            self.factors += [measure(factors)] if factors else []
            return
        if not self._has_room(tensors):
            self._measure_pending()
        self.pending[0].extend(results)
        self.pending[1].extend(factors)
        self.n_pending += sum([it.numel() for it in tensors])

    def _has_room(self, tensors: Sequence[Tensor]) -> bool:
        most = min(cost.MOST_KEPT_ELEMENTS, self.max_elements or cost.MOST_KEPT_ELEMENTS)
        return self.n_pending + sum([it.numel() for it in tensors]) <= most

    def _measure_pending(self) -> None:
        self.results += [measure(*self.pending)] if self.n_pending else []
        self.pending, self.n_pending = ([], []), 0

    def report(self, result: Tensor, unmeasured: Sequence[Tensor] | None) -> None:
        """Judge the products. ``unmeasured`` are the operands, unless they have been measured."""
        watch = self.watch
        may_be_tiny = watch.has_exponents and result.requires_grad
        if self.n_pending:
            results, factors = self.pending
            rest = [result, *[unmeasured[number] for number in watch.inputs if unmeasured]]
            if (
                can_wait(result)
                and self._has_room(rest)
                and are_ordinary([measure(results, factors + rest), *self.results, *self.factors])
            ):
                return
            self._measure_pending()
        if not (unmeasured or may_be_tiny) and are_ordinary(self.results + self.factors):
            return
        found = merged(self.results, self.factors)
        is_clear = watch.n_factors == 2 and type(found.least) is float and found.least > LOW
        if unmeasured and not is_clear:  # Only the factors can show that nothing was lost.
            found = merged([found], [measure([unmeasured[number] for number in watch.inputs])])
        self.reports.append(judge(result.dtype, found, *[found] * watch.n_factors))

    def call(self, calls: Calls) -> None:
        """Make calls, with autocast off: rounding errors add up over hundreds of factors."""
        if not calls:
            return
        watch, live, first = self.watch, self.live, self.live[calls[0][0].reads[0]]
        device = "cpu" if first.is_cpu else first.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self.call(calls)
        for (op, reads, writes, _, _), frees in calls:
            kernel, given = KERNELS[type(op)], [live[value] for value in reads]
            if op.checks_range:
                made = kernel(op, *given, reports=self.reports, max_elements=self.max_elements)
            else:
                made = kernel(op, *given)
            if isinstance(made, Tensor):
                live[writes[0]] = made
            else:
                live.update(zip(writes, made, strict=True))
            if writes[0] in watch.results:
                self.note([live[writes[0]]], [])
                if isinstance(op, ops.ApplyExponents):
                    self.note([], [scaling.half_power(op, *given)])
            elif not watch.factors.isdisjoint(writes):
                self.note([], [live[it] for it in writes if it in watch.factors])
            del given, made
            for value in frees:
                del live[value]
