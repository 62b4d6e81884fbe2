"""Calls the kernels of a plan, and measures the values that it watches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tnlib.kernels import chain, dense, magnitudes, regroup, scaling, tape
from tnlib.kernels.chain.layer import layer
from tnlib.kernels.magnitudes import Magnitudes, Report
from tnlib.linalg import splitting
from tnlib.planning.plan import Call, Plan

_ORDINARY = 2.0**-60  # Results above this are right whatever their factors were.

KERNELS: dict[str, Callable[..., Any]] = {
    "arithmetic": dense.arithmetic,
    "concatenate": dense.concatenate,
    "conj": dense.conj,
    "crop": dense.crop,
    "cut": dense.cut,
    "einsum": dense.einsum,
    "entrywise": dense.entrywise,
    "gather": dense.gather,
    "identity": dense.identity,
    "layer": layer,
    "log_abs": scaling.log_abs,
    "narrow": dense.narrow,
    "ones": dense.ones,
    "regroup": regroup.regroup,
    "unflatten": dense.unflatten,
    "normalize": scaling.normalize,
    "pair": dense.pair,
    "permute": dense.permute,
    "renormalize": dense.renormalize,
    "rescale": scaling.rescale,
    "reshape": dense.reshape,
    "split": splitting.split_tensor,
    "stack": dense.stack,
    "sweep": chain.sweep,
    "take": dense.take,
    "tile": dense.tile,
    "unbind": dense.unbind,
    "weigh": dense.weigh,
    "with_number": dense.with_number,
}


def run_steps(plan: Plan, operands: Sequence[Tensor], room: int) -> tuple[Tensor, list[Report]]:
    """Return a plan's result in the precision of its operands, and the reports on its range."""
    run = _Run(plan, dict(zip(plan.program.inputs, operands, strict=True)))
    run.call(plan.calls)
    result = None
    if plan.tail and room:
        inputs = [run.live[value] for value in plan.tail.inputs]
        result = tape.play(plan.tail, partial(_run_tail, plan), room, inputs, run.results)
        del inputs
    # The tape reads denormal factors as zeros, and a third factor can magnify what two have lost.
    factors_matter = result is not None or plan.watch.n_factors > 2
    if result is None:
        run.call(plan.tail_calls)
        result = run.live[plan.program.output]
    if plan.watch.results and (result.is_floating_point() or result.is_complex()):
        found = magnitudes.merged(run.results, run.factors)
        if factors_matter or type(found.least) is not float or found.least < _ORDINARY:
            given = [operands[number] for number in plan.watch.inputs]
            found = magnitudes.merged([found], [magnitudes.measure(given)])
        run.reports.append(magnitudes.judge(result.dtype, found, *[found] * plan.watch.n_factors))
    return result, run.reports


def _run_tail(plan: Plan, *inputs: Tensor) -> Tensor:
    run = _Run(plan, dict(zip(plan.tail.inputs, inputs, strict=True)))  # type: ignore[union-attr]
    run.call(plan.tail_calls)
    return run.live[plan.program.output]


class _Run:
    """The values that a run still needs, and what it has found about their magnitudes."""

    def __init__(self, plan: Plan, live: dict[int, Tensor]) -> None:
        self.watch, self.live = plan.watch, live
        self.results: list[Magnitudes] = []
        self.factors: list[Magnitudes] = []
        self.reports: list[Report] = []

    def call(self, calls: Sequence[Call]) -> None:
        """Make calls, with autocast off: rounding errors add up over hundreds of factors."""
        if not calls:
            return
        live, first = self.live, self.live[calls[0].reads[0]]
        device = "cpu" if first.is_cpu else first.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self.call(calls)
        for kernel, reads, writes, settings, frees in calls:
            own = (self.reports, *settings) if kernel in ("layer", "sweep") else settings
            result = KERNELS[kernel](*own, *[live[value] for value in reads])
            if isinstance(result, Tensor):
                live[writes[0]] = result
            else:
                live.update(zip(writes, result, strict=True))
            if writes[0] in self.watch.results:
                self.results.append(magnitudes.measure([live[writes[0]]]))
                if kernel == "rescale":
                    half = scaling.half_power(*settings, *[live[value] for value in reads])
                    self.factors.append(magnitudes.measure([half]))
            elif not self.watch.factors.isdisjoint(writes):
                factors = [live[value] for value in writes if value in self.watch.factors]
                self.factors.append(magnitudes.measure(factors))
            for value in frees:
                del live[value]
