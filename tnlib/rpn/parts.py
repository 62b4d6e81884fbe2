"""What expansions, reconciliations and remainders have in common."""

import copy
import inspect
from typing import Any, TypeVar

from torch import nn

from tnlib.rpn.processing import Processing

Self = TypeVar("Self", bound="Part")


class Part(nn.Module):
    """A part of a head. It keeps each constructor argument in an attribute of that name."""

    _in_use = False
    _built_from: tuple[str, ...] = ()  # The attributes that a head reads only once.

    def __setattr__(self, name: str, value: Any) -> None:
        if self._in_use and name in self._built_from:
            raise AttributeError(
                f"a head has been built from {type(self).__name__}.{name}, so that cannot change; "
                "build a new part and a new head"
            )
        super().__setattr__(name, value)

    def claimed(self: Self) -> Self:
        """Return this part for a head, or a copy if another head has it already."""
        part = copy.deepcopy(self) if self._in_use else self
        part._in_use = True
        return part

    def config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        names: list[str] = []
        for kind in type(self).__mro__:
            if "__init__" in vars(kind) and kind is not nn.Module:
                parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
                names += [p.name for p in parameters if p.kind != p.VAR_KEYWORD]
                if all(p.kind != p.VAR_KEYWORD for p in parameters):
                    break
        values = {name: getattr(self, name, None) for name in names if name != "args"}
        return {
            name: v.arguments() if isinstance(v, Processing) else v for name, v in values.items()
        }

    def __repr__(self) -> str:
        given = {name: value for name, value in self.config().items() if value is not None}
        shown = [
            f"{name}={value!r}"
            for name, value in given.items()
            if not (isinstance(value, list) and not value)
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


def check_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not number > 0:
            raise ValueError(f"{name} must be positive, got {number}")
