"""Shares a budget among the layers, each of which has several forms to choose from."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tnlib.pruning.allocation import Dimension, Ledger
from tnlib.pruning.tensorizing.formats import Option
from tnlib.pruning.tensorizing.layers import Dense


@dataclass(eq=False)
class _Choice(Dimension):
    """The place of a layer's form among those of ``options``, from 1."""

    options: Sequence[Option]

    def overhead(self, size: int) -> int:
        return self.options[size - 1].size


def _worthwhile(options: Sequence[Option]) -> list[Option]:
    """Return the options that some price of a parameter favours: the lower convex hull."""
    hull: list[Option] = []
    for new in sorted(options):
        if hull and new.error >= hull[-1].error:
            continue
        while len(hull) > 1 and _gain(hull[-2], hull[-1]) <= _gain(hull[-1], new):
            hull.pop()
        hull.append(new)
    return hull


def _gain(smaller: Option, larger: Option) -> float:
    return (smaller.error - larger.error) / (larger.size - smaller.size)


def on_one_scale(
    options: Mapping[Dense, list[Option]], measured: Collection[Dense]
) -> dict[Dense, list[Option]]:
    """Let a layer whose effect the data did not show count as much as a typical one."""
    typical = statistics.median(
        [max(it.error for it in options[layer]) for layer in measured] or [1]
    )
    return {
        layer: own if layer in measured else [it._replace(error=it.error * typical) for it in own]
        for layer, own in options.items()
    }


def too_small(budget: int, smallest: int, n_fixed: int) -> ValueError:
    return ValueError(
        f"the module cannot get to {budget:,} parameters: it has at least {smallest:,} even with every "
        f"bond at 1. Of those, {n_fixed:,} are embeddings or others that cannot be tensorized"
    )


def choose(options: Sequence[Sequence[Option]], budget: int | None, n_fixed: int) -> list[Option]:
    """Return each layer's form. With ``n_fixed`` other parameters, all keep within the budget."""
    hulls = list(map(_worthwhile, options))
    choices = {_Choice([0, *[it.error for it in hull]], [], hull): hull[-1] for hull in hulls}
    if budget is None:
        return list(choices.values())
    ledger = Ledger(list(choices), n_fixed + sum(it.size for it in choices.values()), set())
    ledger.lower_all(budget)
    if ledger.n_parameters > budget:
        raise too_small(budget, ledger.n_parameters, n_fixed)
    sizes = {step.dimension: step.size for step in ledger.steps}
    chosen = [it.options[sizes.get(it, it.size) - 1] for it in choices]
    if ledger.steps:  # The last step may have been a long one. Give back what it saved in excess.
        last = list(choices).index(ledger.steps[-1].dimension)  # type: ignore[arg-type]
        room = chosen[last].size + budget - ledger.n_parameters
        chosen[last] = min((it for it in options[last] if it.size <= room), key=lambda it: it.error)
    return chosen
