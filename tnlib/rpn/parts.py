"""What expansions, reconciliations and remainders have in common."""

import copy
from typing import Any, TypeVar

from torch import nn

from tnlib.arguments import arguments_of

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

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in arguments_of(self).items()]
        shown = [text for text in given if not text.endswith(("=None", "=[]"))]
        return f"{type(self).__name__}({', '.join(shown)})"


def check_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not number > 0:
            raise ValueError(f"{name} must be positive, got {number}")
