"""Turns the linear layers of a trained network into matrix product operators."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn

from tnlib.models import MPOLinear
from tnlib.modules import n_parameters
from tnlib.pruning.once import budget_of, prune


def _linear_layers(module: nn.Module, names: Sequence[str] | None) -> list[str]:
    """Subclasses of ``nn.Linear``, and layers with tied weights, are left alone."""
    uses = Counter[Any](
        parameter for _, parameter in module.named_parameters(remove_duplicate=False)
    )
    found = [
        name for name, m in module.named_modules() if type(m) is nn.Linear and uses[m.weight] == 1
    ]
    if not found or not set(names or ()) <= set(found):
        raise ValueError(
            f"the linear layers that can be tensorized are {found}"
            + (f", got {list(names)}" if names else "")
        )
    return found if names is None else list(names)


def tensorize(
    module: nn.Module,
    data: Any = None,
    *,
    rank: int | None = None,
    max_params: int | None = None,
    keep: float | None = None,
    layers: Sequence[str] | None = None,
    n_cores: int | None = None,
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
    """
    names, budget = _linear_layers(module, layers), budget_of(module, max_params, keep)
    if budget is None and rank is None:
        raise ValueError("give a target: rank, max_params or keep")
    dense: dict[str, Any] = {name: module.get_submodule(name) for name in names}
    cap = rank if data is None else None
    exact = {
        name: MPOLinear.from_linear(layer, cap, n_cores=n_cores) for name, layer in dense.items()
    }
    while exact:
        converted = copy.deepcopy(module, {id(dense[name]): layer for name, layer in exact.items()})
        result = prune(converted, data, max_params=budget, rank=rank).model
        larger = [
            name
            for name in exact
            if n_parameters(result.get_submodule(name)) >= n_parameters(dense[name])
        ]
        if layers is not None or not larger:
            return result
        exact = {name: layer for name, layer in exact.items() if name not in larger}
    raise ValueError("no layer gets smaller at this target; lower it, or name the layers")
