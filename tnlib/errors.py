"""The exceptions that tnlib adds to Python's own, and the refusal of an unknown choice."""

from typing import Any, get_args


class ShapeError(ValueError):
    """A tensor or edge has the wrong size."""


class PrunedInputsError(ValueError):
    """Something was asked of a model that it could answer only before its inputs were pruned."""


class TraceError(RuntimeError):
    """``contract()`` did something that a recorded plan cannot repeat."""


class CheckpointError(ValueError):
    """A file cannot be loaded as a model."""


class TrainingError(RuntimeError):
    """Training cannot go on, because outputs or gradients are not finite or all zero."""


def check_choice[Choice](name: str, given: Choice, literal: Any) -> Choice:
    """Return an argument if it is among the values of a ``Literal``, and else raise."""
    if given not in get_args(literal):
        raise ValueError(f"{name} must be one of {get_args(literal)}, got {given!r}")
    return given
