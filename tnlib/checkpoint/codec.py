"""Python values as JSON. What JSON cannot tell apart is tagged, as in ``{"tuple": [1, 2]}``."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

Json = Any  # Whatever json.loads returns.


def encode(value: object, other: Callable[[object], Json]) -> Json:
    """Encode numbers, text and containers. ``other`` encodes the rest, under tags of its own."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):  # As pairs, because an optimizer's keys are not text.
        pairs = encode([list(pair) for pair in value.items()], other)
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [encode(item, other) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    return value if isinstance(value, int | float | str | None) else other(value)


def decode(value: Json, other: Callable[[Json], object]) -> Any:
    """Invert ``encode``. A ``"dict"`` may also hold a JSON object."""
    match value:
        case list():
            return [decode(item, other) for item in value]
        case {"tuple": items}:
            return tuple(decode(items, other))
        case {"dict": dict(named)}:
            return {name: decode(item, other) for name, item in named.items()}
        case {"dict": pairs}:
            return dict(decode(pairs, other))
        case {"counter": pairs}:
            return Counter(dict(decode(pairs, other)))
    return other(value) if isinstance(value, dict) else value
