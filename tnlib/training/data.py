"""Yields batches from tensors, data sets and loaders."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from typing import Any

import torch
import torch.utils.data as torch_data
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset

from tnlib.models.sequences import padded, unpadded
from tnlib.modules import check_module
from tnlib.sizes import positive
from tnlib.training.batches import Among, Batch, joined, length, moved, parts, row_shapes, select
from tnlib.training.conversion import Converter, as_weights
from tnlib.training.mixing import among_all, mixes_samples
from tnlib.training.rng import Generator, generators_of, preserved

Check = Callable[[Tensor | None], None]  # Raises if a batch's targets are wrong.
_PLAIN_SAMPLERS = (torch_data.RandomSampler, torch_data.SequentialSampler)
_BATCH_SIZE = 128  # Of a stream or a data set, where nothing else gives one.


class Source:
    """Samples that can be fetched by position."""

    is_sharded: bool | None = None  # Whether each process has its own samples, once that is known.
    is_stream = False  # Whether its samples have no positions.
    is_together = False  # Whether the model needs all rows to answer for any.
    has_persistent_workers = False
    generators: Sequence[Generator] = ()  # Its own random generators.
    weights: Tensor | None = None  # What each sample counts for.

    def __init__(self, convert: Converter, n_samples: int) -> None:
        if not n_samples:
            raise ValueError("the data has no samples")
        self.convert, self.n_samples = convert, n_samples

    def fetch(self, rows: Tensor) -> Batch:
        raise NotImplementedError

    def subset(self, rows: Tensor) -> "Source":
        raise NotImplementedError

    def part(self, rows: Tensor) -> "Source":
        """Return some of the samples, with their weights."""
        found = self.subset(rows)
        found.weights = None if self.weights is None else self.weights[rows]
        return found

    def weights_of(self, sample_weight: ArrayLike) -> Tensor:
        return as_weights(sample_weight, self.n_samples)

    def weighted(self, sample_weight: ArrayLike | None) -> "Source":
        """Return the same samples with weights, scaled to a mean of 1."""
        if sample_weight is None:
            return self
        if isinstance(self, Loader):
            raise TypeError(
                "sample_weight needs tensors or a Dataset, as a loader has its own order"
            )
        weights, found = self.weights_of(sample_weight), copy.copy(self)
        dtype = torch.promote_types(self.convert.dtype, torch.float32)
        found.weights = (weights / weights.mean()).to(dtype).to(self.convert.device)
        return found

    def weights_by_batch(self, batch_size: int, seed: int | None) -> Iterable[Tensor | None]:
        """Return the weights of what ``batches`` yields."""
        if self.weights is None:
            return repeat(None)
        return self._in_batches(self.weights[self._order(seed)], batch_size)

    def batch_size_for(self, requested: int | None) -> int | None:
        """Return the batch size that applies: a loader's own, or else the requested one."""
        return self.n_samples if self.is_together else requested

    def n_batches(self, batch_size: int) -> int:
        return len(_batch_sizes(self.n_samples, batch_size))

    def _order(self, seed: int | None) -> Tensor:
        if seed is None:
            return torch.arange(self.n_samples, device="cpu")
        generator = torch.Generator().manual_seed(seed)
        return torch.randperm(self.n_samples, generator=generator, device="cpu")

    def _read(self, batch_size: int, seed: int | None) -> Iterator[Batch]:
        return map(self.fetch, self._in_batches(self._order(seed), batch_size))

    def _in_batches(self, order: Tensor, batch_size: int) -> Sequence[Tensor]:
        return order.split(_batch_sizes(self.n_samples, batch_size))

    def batches(
        self, batch_size: int, seed: int | None = None, check: Check | None = None
    ) -> Iterator[Batch]:
        """Yield all samples on the model's device: in order, or shuffled by ``seed``."""
        with preserved(self.generators if seed is None else []):  # Only training moves them on.
            for batch in self._read(batch_size, seed):
                if check is not None:
                    check(batch[1])  # Before they move, so that it need not wait for the device.
                yield moved(batch, self.convert.device)

    def peek(self) -> Iterator[Batch]:
        """Yield all samples where they lie, and leave the source's own generators as they were."""
        with preserved(self.generators):
            yield from self._read(_BATCH_SIZE, None)

    def sample(self, count: int) -> Batch:
        """Return up to ``count`` samples, the same ones each time, spread over the data."""
        with preserved(self.generators):
            return moved(self.fetch(self._order(0)[:count]), self.convert.device)

    def split(self, fraction: float) -> tuple["Source", "Source"]:
        """Hold out a fixed random share of the samples. Returns the rest, and that share."""
        if not 0 < fraction < 1 or self.n_samples < 2:
            raise ValueError(f"cannot hold out a share of {fraction} from {self.n_samples} samples")
        count = min(max(1, round(fraction * self.n_samples)), self.n_samples - 1)
        held, rest = self._order(0).split([count, self.n_samples - count])
        return self.part(rest), self.part(held)


def _batch_sizes(n_samples: int, batch_size: int) -> list[int]:
    """A last sample on its own joins the batch before it, since batch norm cannot train on one."""
    n_full, rest = divmod(n_samples, batch_size)
    if rest == 1 and n_full:
        return [batch_size] * (n_full - 1) + [batch_size + 1]
    return [batch_size] * n_full + [rest] * (rest > 0)


class Tensors(Source):
    """Samples in memory. They stay on the model's device if they fit there."""

    def __init__(self, convert: Converter, batch: Batch) -> None:
        super().__init__(convert, length(batch[0]))
        device, n_bytes = convert.device, sum(part.nbytes for part in parts(batch[0]))
        fits = device.type != "cuda" or 3 * n_bytes < torch.cuda.mem_get_info(device)[0]
        self.all = moved(batch, device) if fits else batch
        self.is_together = isinstance(batch[0], Among)

    def weights_of(self, sample_weight: ArrayLike) -> Tensor:
        if isinstance(x := self.all[0], Among):  # Rows without a label have a weight too.
            return as_weights(sample_weight, len(x.all))[x.rows.cpu()]
        return super().weights_of(sample_weight)

    def _order(self, seed: int | None) -> Tensor:
        x = self.all[0]
        return super()._order(seed).to((x.rows if isinstance(x, Among) else parts(x)[0]).device)

    def fetch(self, rows: Tensor) -> Batch:
        return select(self.all, rows)

    def subset(self, rows: Tensor) -> Source:
        return Tensors(self.convert, self.fetch(rows))

    def batches(
        self, batch_size: int, seed: int | None = None, check: Check | None = None
    ) -> Iterator[Batch]:
        if check is not None:
            check(self.all[1])  # All at once, so that a step pays nothing.
        return super().batches(batch_size, seed)

    def _in_batches(self, order: Tensor, batch_size: int) -> Sequence[Tensor]:
        return [order] if self.is_together else super()._in_batches(order, batch_size)

    def peek(self) -> Iterator[Batch]:
        yield self.all


class Items(Source):
    """A map-style ``Dataset``. It is read again in each epoch, so its random transforms work."""

    def __init__(self, convert: Converter, dataset: Any, collate: Callable[..., object]) -> None:
        super().__init__(convert, len(dataset))
        self.dataset, self.collate = dataset, collate
        self.generators = generators_of(*_layers(dataset))

    def fetch(self, rows: Tensor) -> Batch:
        items = [self.dataset[row] for row in rows.tolist()]
        return self.convert(self.collate(items), is_collated=True)

    def subset(self, rows: Tensor) -> Source:
        return Items(self.convert, Subset(self.dataset, rows.tolist()), self.collate)


def _layers(dataset: object) -> list[object]:
    return [dataset, *_layers(dataset.dataset)] if isinstance(dataset, Subset) else [dataset]


class Loader(Source):
    """A ``DataLoader``, which makes its own batches in its own order."""

    def __init__(self, convert: Converter, loader: DataLoader) -> None:
        self.convert, self.loader, self.count = convert, loader, 0
        outer = [loader.sampler, loader.batch_sampler]
        self.samplers = [*outer, *(getattr(sampler, "sampler", None) for sampler in outer)]
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.has_persistent_workers = loader.persistent_workers
        self.generators = generators_of(loader, *self.samplers, *_layers(loader.dataset))
        if self.is_stream or loader.batch_size is None:  # Counting is the only way to know.
            sizes = [length(x) for x, _ in self.peek()]
            self.count, n_samples = len(sizes), sum(sizes)
        else:
            self.count, n_samples = len(loader), len(loader.sampler) if len(loader) else 0  # type: ignore[arg-type]
        super().__init__(convert, n_samples)

    def n_batches(self, batch_size: int) -> int:
        return self.count

    def batch_size_for(self, requested: int | None) -> int | None:
        if requested not in (None, self.loader.batch_size or requested):
            raise ValueError("a DataLoader has its own batch size; leave batch_size out")
        return self.loader.batch_size

    def _read(self, batch_size: int, seed: int | None) -> Iterator[Batch]:
        for sampler in self.samplers:
            if isinstance(sampler, DistributedSampler):
                sampler.set_epoch(seed or 0)
        # A loader draws its order at its first batch. All processes must draw the same one.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed or 0)
            rest = iter(self.loader)
            first = list(islice(rest, 1))
        if not first and self.count:
            raise ValueError("the stream can be read only once; its __iter__ must start it anew")
        for batch in chain(first, rest):
            yield self.convert(batch, is_collated=True)

    def sample(self, count: int) -> Batch:
        """Return the first samples. Of batches padded to several lengths, the commonest stay."""
        by_shape: dict[object, list[Batch]] = {}
        n_rows: Counter[object] = Counter()
        for batch in self.peek():
            by_shape.setdefault(row_shapes(batch), []).append(batch)
            n_rows[row_shapes(batch)] += length(batch[0])
            if n_rows.total() >= count:
                break
        if len(by_shape) > 1 and self.convert.takes_sequences and self.convert.embedding:
            # An embedding must be fitted to all, and a uniform chain takes them in one batch.
            xs, ys = zip(*[batch for own in by_shape.values() for batch in own], strict=True)
            y = None if ys[0] is None else torch.cat(ys)
            found: Batch = padded([it for x in xs for it in unpadded(x)]), y
        else:
            found = joined(by_shape[n_rows.most_common(1)[0][0]])
        return moved(select(found, slice(count)), self.convert.device)

    def split(self, fraction: float) -> tuple[Source, Source]:
        loader = self.loader
        is_plain = isinstance(loader.sampler, _PLAIN_SAMPLERS)
        is_distributed = any(isinstance(it, DistributedSampler) for it in self.samplers)
        if not is_plain or is_distributed or loader.batch_sampler is None:
            raise ValueError("cannot hold out part of this DataLoader; give validation data")
        return Items(self.convert, loader.dataset, loader.collate_fn).split(fraction)


class Stream(Loader):
    """The loader of an ``IterableDataset`` of single samples, whose lone last one joins a batch."""

    def _read(self, batch_size: int, seed: int | None) -> Iterator[Batch]:
        held: list[Batch] = []
        for batch in super()._read(batch_size, seed):
            if held and (length(batch[0]) > 1 or self.loader.batch_size == 1):
                yield held.pop()
            held.append(batch)
        if held:
            yield joined(held)


DataLike = (
    Sequence[object] | Mapping[str, object] | ArrayLike | Dataset | DataLoader | Source
)  # (x, y), or x alone.


def as_source(
    data: object,
    model: nn.Module,
    batch_size: int | None = None,
    *,
    makes_labels: bool = True,
    teacher: nn.Module | None = None,
) -> Source:
    """Wrap data for a model.

    A stream needs its ``batch_size`` now. Without one that cuts the data, a model or a teacher that
    mixes rows always gets them all.
    With ``makes_labels``, a causal language model's tokens are its labels, unless there are others.
    """
    check_module(model)
    if isinstance(data, Source):
        return data
    source = _wrapped(data, Converter(model, makes_labels), batch_size)
    if isinstance(source, Loader) or (batch_size or source.n_samples) < source.n_samples:
        return source
    models = [model] if teacher is None else [model, teacher]
    is_mixed = any(mixes_samples(it, lambda count: source.sample(count)[0]) for it in models)
    return _together(source) if is_mixed else source


def _together(source: Source) -> Source:
    return Tensors(source.convert, among_all(joined(list(source.peek()))))


def inputs_of(data: object, model: nn.Module, batch_size: int | None = None) -> Source:
    """Wrap data whose targets do not matter. A list is one batch, as the model itself takes it."""
    if isinstance(data, list) and not any(isinstance(it, Mapping) for it in data):
        check_module(model)
        convert = Converter(model, makes_labels=False)
        data = Tensors(convert, convert((data,), is_collated=True))
        convert.check_pixels()
    return as_source(data, model, batch_size, makes_labels=False)


def _wrapped(data: object, convert: Converter, batch_size: int | None) -> Source:
    batch_size = _BATCH_SIZE if batch_size is None else positive("batch_size", batch_size)
    data = data.tensors if type(data) is torch_data.TensorDataset else data
    if isinstance(data, IterableDataset):
        source: Source = Stream(convert, DataLoader(data, batch_size))
    elif isinstance(data, DataLoader):
        source = Loader(convert, data)
    elif isinstance(data, Dataset):
        source = Items(convert, data, torch_data.default_collate)
    elif isinstance(data, list) and data and all(isinstance(it, Mapping) for it in data):
        source = Loader(convert, DataLoader(data, None, collate_fn=lambda batch: batch))  # type: ignore[arg-type]
    elif isinstance(data, list | tuple | Mapping) or hasattr(data, "__array__"):
        source = Tensors(convert, convert(data))
    else:
        hint = "; pass its .train or .test" if hasattr(data, "train") else ""
        raise TypeError(
            f"expected (x, y), a Dataset or a DataLoader, got {type(data).__name__}{hint}"
        )
    for _ in source.peek():  # Whether uint8 is refused must not depend on the batches.
        if not convert.doubtful:
            break
    convert.check_pixels()
    return source


def hold_out(
    source: Source, validation: DataLike | float | None, batch_size: int | None = None
) -> tuple[Source, Source | None]:
    """Return the samples to train on, and those of ``validation``: data, or a share to hold out."""
    if isinstance(validation, int | float):
        return source.split(validation)
    if validation is None or isinstance(validation, Source):
        return source, validation
    held_out = _wrapped(validation, source.convert, batch_size)
    is_mixed = source.is_together and not isinstance(held_out, Loader)
    return source, _together(held_out) if is_mixed else held_out
