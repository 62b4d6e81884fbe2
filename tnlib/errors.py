"""The exceptions that tnlib adds to Python's own."""


class ShapeError(ValueError):
    """A tensor or edge has the wrong size."""


class TraceError(RuntimeError):
    """``contract()`` did something that a recorded plan cannot repeat."""
