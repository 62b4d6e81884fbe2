"""Remembers which samples a model was trained on, so that they never pass for validation data.

A sketch of a few kilobytes holds the smallest hashes of the input rows, and how often each occurred.
They are a random sample of the distinct rows, and the same sample whatever the order and the
batches. So any row whose hash is small enough can be looked up exactly.
"""

import base64
import math
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from operator import add

import numpy as np
import torch
from torch import Tensor, nn

from tnlib.provenance import provenance_of, update_provenance
from tnlib.training.batches import Inputs, parts
from tnlib.training.data import Source
from tnlib.training.distributed import World
from tnlib.training.tasks import Task

_N_HASHES = 1024
_CHUNK = 2**17  # Values that are hashed at a time, so that they stay in cache.
_MOST_PENDING = 1024  # Batches whose hashes wait on their device.
_TOLERATED = 0.02  # Public data sets repeat about this share of rows between their splits.
_EVIDENCE = 6.0  # Fresh data is taken for seen with a probability below exp(-6).


@dataclass(frozen=True)
class Sketch:
    """A summary of some samples.

    Attributes:
        counts: How often each of the smallest row hashes occurred.
        n_samples: The number of samples.
        is_partial: Whether there were also other samples, of which nothing is known.
        size: The most hashes that it keeps.
    """

    counts: dict[int, int] = field(default_factory=dict)
    n_samples: int = 0
    is_partial: bool = False
    size: int = _N_HASHES


class Sketcher:
    """Sketches inputs, given all at once or batch by batch. ``add`` rarely waits for the device."""

    def __init__(self, size: int = _N_HASHES) -> None:
        self._done = Sketch(size=size)
        self._pending: list[Tensor] = []

    def add(self, x: Inputs) -> None:
        self._pending.append(row_hashes(x))
        if len(self._pending) == _MOST_PENDING:
            self.sketch()

    def sketch(self) -> Sketch:
        if self._pending:
            hashes = _scrambled(torch.cat(self._pending).cpu().numpy().view(np.uint32))
            size = self._done.size
            smallest = (part[:size].tolist() for part in np.unique(hashes, return_counts=True))
            new = Sketch(dict(zip(*smallest, strict=True)), len(hashes), size=size)
            self._done, self._pending = _merged([self._done, new], add), []
        return self._done


def row_hashes(x: Inputs) -> Tensor:
    """Return an int32 for each sample, from its values as float32. Trailing zeros do not count."""
    if not isinstance(x, Tensor):
        return row_hashes(torch.stack(list(map(row_hashes, parts(x))), 1).view(torch.int16))
    values = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    rows = values.detach().reshape(len(x), math.prod(values.shape[1:]))
    multipliers, hashes = torch.from_numpy(_multipliers(rows.shape[1])).to(x.device), []
    chunks = rows.split(1 + _CHUNK // max(1, rows.shape[1]))
    scratch = torch.empty_like(chunks[0], dtype=torch.int32)
    for chunk in chunks:
        bits = chunk.float().view(torch.int32)
        # Round numbers end in zero bits, which products would keep. Integers wrap around, so the
        # sum is the same on every device.
        mixed = torch.bitwise_right_shift(bits, 17, out=scratch[: len(chunk)]).bitwise_xor_(bits)
        hashes.append(mixed.mul_(multipliers).sum(1, dtype=torch.int32))
    return torch.cat(hashes)


@lru_cache(maxsize=16)
def _multipliers(width: int) -> np.ndarray:
    return (_scrambled(np.arange(width, dtype=np.uint32)) | 1).view(np.int32)


def _scrambled(values: np.ndarray) -> np.ndarray:
    """Permute the unsigned 32-bit integers, so that neighbours end up far apart."""
    for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        values = (values + 1) * np.uint32(factor)
        values ^= values >> 15
    return values


def _merged(sketches: Sequence[Sketch], combine: Callable[[int, int], int]) -> Sketch:
    """``combine`` is ``add`` for parts of one data set, and ``max`` for sets that may be the same."""

    def merge(a: Sketch, b: Sketch) -> Sketch:
        counts = a.counts | b.counts
        counts |= {key: combine(a.counts[key], b.counts[key]) for key in a.counts.keys() & b.counts}
        smallest = {key: counts[key] for key in sorted(counts)[: a.size]}
        n_samples = combine(a.n_samples, b.n_samples)
        return Sketch(smallest, n_samples, a.is_partial or b.is_partial, a.size)

    return reduce(merge, sketches)


def seen_by(model: nn.Module) -> Sketch:
    """Return the sketch of all that a model was trained on. It is empty if that is unknown."""
    stored = provenance_of(model).seen or {}
    counts = {}
    if "counts" in stored:
        packed = base64.b64decode(stored["counts"])
        table = np.frombuffer(zlib.decompressobj().decompress(packed, 8 * _N_HASHES), "<u4")
        counts = dict(zip(*table.reshape(2, -1).tolist(), strict=True))
    return Sketch(counts, stored.get("n_samples", 0), stored.get("is_partial", False))


def remember(model: nn.Module, *shards: Sketch) -> None:
    """Add a data set to what a model has seen. Processes with their own samples give a shard each.

    Adding the same data again changes nothing.
    """
    sketch = _merged([seen_by(model), _merged(shards, add)], max)
    table = np.array([list(sketch.counts), list(sketch.counts.values())], "<u4")
    counts = base64.b64encode(zlib.compress(table.tobytes())).decode()
    seen = {"counts": counts, "n_samples": sketch.n_samples, "is_partial": sketch.is_partial}
    update_provenance(model, seen=seen)


def overlaps(seen: Sketch, data: Sketch) -> bool:
    """Return whether ``data`` repeats more of the ``seen`` samples than fresh data would.

    Discrete data repeats rows by chance, and ``seen`` itself shows how often. By Good and Turing's
    estimate, the odds that a fresh row matches a row seen once, against matching none, are those
    of the samples that were seen twice against those seen once.
    """
    if seen.counts and seen.counts == data.counts:
        return True
    copies = math.gcd(*seen.counts.values())  # A data set may have been repeated as a whole.
    counts = list(seen.counts.values())
    limit = max(seen.counts) if len(counts) == seen.size else math.inf  # That can be looked up.
    once, twice = counts.count(copies), counts.count(2 * copies)
    found = [(seen.counts.get(key, 0), n) for key, n in data.counts.items() if key <= limit]
    matched, new = (sum(n for count, n in found if count == wanted) for wanted in (copies, 0))
    if not matched:
        return False
    # Both counts are moved by a few standard deviations, in favour of chance.
    for_match, for_new = 2 * (twice + 3 * math.sqrt(twice) + 1), (math.sqrt(once) - 1) ** 2
    chance, share = for_match / (for_match + for_new), matched / (matched + new)
    if share <= chance + _TOLERATED * (1 - chance):
        return False
    surprise = matched * math.log(share / chance)  # Chernoff's bound on the binomial tail.
    return surprise + (new and new * math.log((1 - share) / (1 - chance))) > _EVIDENCE


def record(model: nn.Module, task: Task, source: Source, shards: list[Sketch]) -> None:
    """Note in a model's provenance that it has learnt from some data."""
    readings = source.convert.readings
    integers = [readings.get(position) for position in range(max(readings, default=-1) + 1)]
    update_provenance(model, integers=integers or None)
    if task.name is not None:
        update_provenance(model, task=task.name)
    remember(model, *shards)


def sketch_of(source: Source, size: int = _N_HASHES) -> Sketch:
    sketcher = Sketcher(size)
    for x, _ in source.peek():
        sketcher.add(x)
    return sketcher.sketch()


def was_seen(model: nn.Module, data: Source) -> bool:
    """Return whether a model, or any part of it, is known to have been trained on some data."""
    sketch = sketch_of(data)
    return any(overlaps(seen_by(module), sketch) for module in model.modules())


def warn_if_seen(model: nn.Module, held_out: Source | None, world: World) -> bool:
    """Return whether the model has been trained on the validation data, and if so, say so."""
    if held_out is None or not any(world.gathered(was_seen(model, held_out))):
        return False
    if world.is_main:
        warnings.warn(
            "the model has been trained on the validation data, so its figures are kept as "
            "seen_loss and seen_accuracy; give validation data that it has never seen",
            stacklevel=1,
        )
    return True
