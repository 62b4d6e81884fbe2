"""Yields batches from tensors, data sets and loaders."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from tnlib.training.cleaning import Batch, Cleaner, each, length, select


class Source:
    """Samples that can be fetched by position."""

    is_sharded = False  # Whether each process already gets its own samples.

    def __init__(self, clean: Cleaner, n_samples: int) -> None:
        if not n_samples:
            raise ValueError("the data has no samples")
        self.clean, self.n_samples = clean, n_samples

    def fetch(self, rows: Tensor) -> Batch:
        raise NotImplementedError

    def subset(self, rows: Tensor) -> "Source":
        raise NotImplementedError

    def _on_device(self, batch: Batch) -> Batch:
        x, y = batch
        device = self.clean.device
        return each(x, lambda part: part.to(device)), None if y is None else y.to(device)

    def n_batches(self, batch_size: int) -> int:
        return len(_batch_sizes(self.n_samples, batch_size))

    def _order(self, seed: int | None) -> Tensor:
        if seed is None:
            return torch.arange(self.n_samples, device="cpu")
        return torch.randperm(
            self.n_samples, generator=torch.Generator().manual_seed(seed), device="cpu"
        )

    def batches(self, batch_size: int, seed: int | None = None) -> Iterator[Batch]:
        """Yield all samples on the model's device: in order, or shuffled by ``seed``."""
        for rows in self._order(seed).split(_batch_sizes(self.n_samples, batch_size)):
            yield self._on_device(self.fetch(rows))

    def sample(self, count: int) -> Batch:
        """Return up to ``count`` samples, the same ones each time, spread over the data."""
        return self._on_device(self.fetch(self._order(0)[:count]))

    def split(self, fraction: float) -> tuple["Source", "Source"]:
        """Hold out a fixed random share of the samples. Returns the rest, and that share."""
        if not 0 < fraction < 1 or self.n_samples < 2:
            raise ValueError(f"cannot hold out a share of {fraction} from {self.n_samples} samples")
        count = min(max(1, round(fraction * self.n_samples)), self.n_samples - 1)
        held, rest = self._order(0).split([count, self.n_samples - count])
        return self.subset(rest), self.subset(held)


def _batch_sizes(n_samples: int, batch_size: int) -> list[int]:
    """A last sample on its own joins the batch before it, since batch norm cannot train on one."""
    n_full, rest = divmod(n_samples, batch_size)
    if rest == 1 and n_full:
        return [batch_size] * (n_full - 1) + [batch_size + 1]
    return [batch_size] * n_full + [rest] * (rest > 0)


class Tensors(Source):
    """Samples in memory. They stay on the model's device if they fit there."""

    def __init__(self, clean: Cleaner, batch: Batch) -> None:
        super().__init__(clean, length(batch[0]))
        parts = batch[0] if isinstance(batch[0], list) else [batch[0]]
        fits = clean.device.type != "cuda" or (
            3 * sum(part.nbytes for part in parts) < torch.cuda.mem_get_info(clean.device)[0]
        )
        self.all = self._on_device(batch) if fits else batch
        self.home = clean.device if fits else parts[0].device

    def _order(self, seed: int | None) -> Tensor:
        return super()._order(seed).to(self.home)

    def fetch(self, rows: Tensor) -> Batch:
        return select(self.all, rows)

    def subset(self, rows: Tensor) -> Source:
        return Tensors(self.clean, self.fetch(rows))


class Items(Source):
    """A map-style ``Dataset``. It is read again in each epoch, so its random transforms work."""

    def __init__(self, clean: Cleaner, dataset: Any, collate: Any = default_collate) -> None:
        super().__init__(clean, len(dataset))
        self.dataset, self.collate = dataset, collate

    def fetch(self, rows: Tensor) -> Batch:
        return self.clean(self.collate([self.dataset[row] for row in rows.tolist()]))

    def subset(self, rows: Tensor) -> Source:
        return Items(self.clean, Subset(self.dataset, rows.tolist()), self.collate)


class Loader(Source):
    """A ``DataLoader``, which makes its own batches in its own order."""

    def __init__(self, clean: Cleaner, loader: DataLoader[Any]) -> None:
        self.loader, self.is_sharded = loader, isinstance(loader.sampler, DistributedSampler)
        if isinstance(loader.dataset, IterableDataset):  # Counting is the only way to know.
            sizes = [length(clean(batch)[0]) for batch in loader]
            self.count, n_samples = len(sizes), sum(sizes)
        else:
            self.count, n_samples = len(loader), len(loader.sampler) if len(loader) else 0  # type: ignore[arg-type]
        super().__init__(clean, n_samples)

    def n_batches(self, batch_size: int) -> int:
        return self.count

    def batches(self, batch_size: int, seed: int | None = None) -> Iterator[Batch]:
        if isinstance(self.loader.sampler, DistributedSampler) and seed is not None:
            self.loader.sampler.set_epoch(seed)
        # A loader draws its order at its first batch. All processes must draw the same one.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed or 0)
            rest = iter(self.loader)
            first = list(islice(rest, 1))
        for batch in chain(first, rest):
            yield self._on_device(self.clean(batch))

    def sample(self, count: int) -> Batch:
        found: list[Batch] = []
        for batch in self.batches(count):
            found.append(batch)
            if sum(length(x) for x, _ in found) >= count:
                break
        return select(_joined(found), slice(count))

    def split(self, fraction: float) -> tuple[Source, Source]:
        loader = self.loader
        if isinstance(loader.dataset, IterableDataset) or not isinstance(
            loader.sampler, RandomSampler | SequentialSampler
        ):
            raise ValueError("cannot hold out part of this DataLoader; give validation data")
        return Items(self.clean, loader.dataset, loader.collate_fn).split(fraction)


def _joined(batches: Sequence[Batch]) -> Batch:
    xs, ys = zip(*batches, strict=True)
    x = list(map(torch.cat, zip(*xs, strict=True))) if isinstance(xs[0], list) else torch.cat(xs)
    return x, None if ys[0] is None else torch.cat(ys)


def as_source(data: Any, model: nn.Module) -> Source:
    """Wrap ``(x, y)`` or ``x`` as tensors or arrays, a ``Dataset`` or a ``DataLoader``."""
    if isinstance(data, Source):
        return data
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module as the model, got {type(model).__name__}")
    clean = Cleaner(model)
    if isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size=128)
    if isinstance(data, DataLoader):
        return Loader(clean, data)
    if type(data) is TensorDataset:
        data = data.tensors
    if isinstance(data, Dataset):
        return Items(clean, data)
    if not isinstance(data, list | tuple | Tensor) and not hasattr(data, "__array__"):
        hint = "; pass its .train or .test" if hasattr(data, "train") else ""
        raise TypeError(
            f"expected (x, y), a Dataset or a DataLoader, got {type(data).__name__}{hint}"
        )
    return Tensors(clean, clean(data))


def with_validation(data: Any, validation: Any, model: nn.Module) -> tuple[Source, Source | None]:
    """Return the samples to train on, and those of ``validation``: data, or a share to hold out."""
    source = as_source(data, model)
    if isinstance(validation, int | float):
        return source.split(validation)
    return source, None if validation is None else as_source(validation, model)
