"""What training has settled about a model. It goes with every copy, and into its checkpoints."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

_KEY = "_tnlib_provenance"


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Facts that the weights do not show. Every field is a JSON value.

    Attributes:
        task: What the outputs mean, or None if nothing has settled that.
        seen: A sketch of the samples that the model was trained on, or None if they are unknown.
    """

    task: str | None = None
    seen: Any = None


def provenance_of(model: nn.Module) -> Provenance:
    return Provenance(**model.__dict__.get(_KEY, {}))


def update_provenance(model: nn.Module, **facts: Any) -> None:
    """Change some fields. They are stored as a dict, so a pickled module does not need tnlib."""
    model.__dict__[_KEY] = asdict(replace(provenance_of(model), **facts))
