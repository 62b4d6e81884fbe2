"""What training has settled about a model. It goes with every copy, and into its checkpoints."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from tnlib.modules import unwrapped

TaskName = Literal["classification", "regression"]
Reading = Literal["pixels", "values"]
_KEY = "_tnlib_provenance"
_HEAD_KEY = "_tnlib_task"  # On the last layer, the task that it was trained for.


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Facts that the weights do not show. Every field is a JSON value.

    Attributes:
        task: What the outputs mean, or None if nothing has settled that.
        integers: For each input, how ``fit`` read its integers: as ``"pixels"``, as ``"values"``,
            or None if it had none.
        seen: A sketch of the samples that the model was trained on, or None if they are unknown.
        estimator: In an estimator's file, all that it holds beside this model.
    """

    task: TaskName | None = None
    integers: list[Reading | None] | None = None
    seen: dict[str, Any] | None = None
    estimator: dict[str, Any] | None = None


def provenance_of(model: nn.Module) -> Provenance:
    """Return the facts of the module inside any wrappers. A new last layer ends its task."""
    model = unwrapped(model)
    facts = Provenance(**model.__dict__.get(_KEY, {}))
    has_its_head = _head(model).__dict__.get(_HEAD_KEY) == facts.task
    return facts if has_its_head else replace(facts, task=None)


def update_provenance(model: nn.Module, **facts: Any) -> None:
    """Change some fields. They are stored as a dict, so a pickled module does not need tnlib."""
    model = unwrapped(model)
    model.__dict__[_KEY] = asdict(replace(provenance_of(model), **facts))
    if facts.get("task") is not None:
        _head(model).__dict__[_HEAD_KEY] = facts["task"]


def _head(model: nn.Module) -> nn.Module:
    """Return the last layer that has parameters."""
    layers = [child for child in model.children() if next(child.parameters(), None) is not None]
    return _head(layers[-1]) if layers and not is_parametrized(model) else model
