"""Turns the linear layers of a trained network into matrix product operators."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from torch import nn

from tnlib.checkpoint.attachments import copy_of, named_modules, plain, take_hooks
from tnlib.models import MPOLinear
from tnlib.modules import n_parameters
from tnlib.provenance import Provenance, provenance_of, update_provenance
from tnlib.pruning.one_shot import budget_of, prune
from tnlib.training.tasks import TaskName


def _linear_layers(module: nn.Module, names: Sequence[str] | None) -> dict[str, nn.Linear]:
    """Subclasses of ``nn.Linear``, and layers with tied, masked or derived weights, are left alone."""
    uses = Counter(id(it) for _, it in module.named_parameters(remove_duplicate=False))
    found = {
        name: m
        for name, m in named_modules(module)
        if type(m) is nn.Linear
        and all(uses[id(it)] == 1 for it in (m.weight, m.bias) if it is not None)
    }
    wanted = list(found if names is None else map(plain, names))
    if not found or not set(wanted) <= set(found):
        raise ValueError(
            f"the linear layers that can be tensorized are {list(found)}"
            + (f", got {list(names)}" if names else "")
            + "; those with tied, masked or parametrized weights stay dense"
        )
    return {name: found[name] for name in wanted}


def _with_layers(module: nn.Module, layers: dict[nn.Module, nn.Module]) -> nn.Module:
    """Return a copy in which some layers are replaced, and keep their hooks and provenance."""
    for old, new in layers.items():
        take_hooks(new, old)
    converted = copy_of(module, layers)
    copies = dict(named_modules(converted))
    for name, part in named_modules(module):
        if (facts := provenance_of(part)) != Provenance():
            update_provenance(copies[name], **asdict(facts))
    return converted


def tensorize(
    module: nn.Module,
    data: object = None,
    *,
    rank: int | None = None,
    max_params: int | None = None,
    keep: float | None = None,
    layers: Sequence[str] | None = None,
    n_cores: int | None = None,
    task: TaskName | None = None,
) -> nn.Module:
    """Return a copy of a module, with ``MPOLinear`` layers for its ``nn.Linear`` ones.

    Each is converted exactly, and then all are pruned together. One that would not end up smaller
    stays dense, unless ``layers`` names it. Retrain the result with ``fit``.

    Args:
        module: Any module. It stays as it is.
        data: As for ``prune``. With it, much less accuracy is lost.
        rank: The largest bond.
        max_params: The most parameters that the whole result may have.
        keep: The same as a fraction of the module's size.
        layers: The names of the layers to convert. By default, all.
        n_cores: See ``MPOLinear``.
        task: As for ``prune``.
    """
    dense, budget = _linear_layers(module, layers), budget_of(module, max_params, keep)
    if budget is None and rank is None:
        raise ValueError("give a target: rank, max_params or keep")
    cap = rank if data is None else None
    exact = {name: MPOLinear.from_linear(it, cap, n_cores=n_cores) for name, it in dense.items()}
    while exact:
        converted = _with_layers(module, {dense[name]: layer for name, layer in exact.items()})
        result = prune(
            converted, data, max_params=budget, rank=rank, bonds_only=True, task=task
        ).model
        pruned = dict(named_modules(result))
        larger = [name for name in exact if n_parameters(pruned[name]) >= n_parameters(dense[name])]
        if layers is not None or not larger:
            return result
        exact = {name: layer for name, layer in exact.items() if name not in larger}
    raise ValueError("no layer gets smaller at this target; lower it, or name the layers")
