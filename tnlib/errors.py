"""The exceptions that tnlib adds to Python's own."""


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
