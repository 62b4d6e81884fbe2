"""Reads the data that a command names."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tnlib import datasets
from tnlib.provenance import TaskName
from tnlib.sizes import readable_bytes

Array = np.ndarray | Tensor
Pair = tuple[Array, Array]
_MOST_BYTES = 16 * 10**9
_FEW_CLASSES, _MANY_CLASSES, _MOST_CLASSES = 10, 100, 10_000
_RAREST_CLASS = 5  # Samples.
_PAIRS = {
    "train": ("x", "y"),
    "keras": ("x_train", "y_train"),
    "validation": ("x_val", "y_val"),
    "test": ("x_test", "y_test"),
}


class Splits(NamedTuple):
    train: Pair
    test: Pair | None
    validation: Pair | None = None


def is_table(name: str) -> bool:
    """Return whether ``--data`` names a file that is no zip archive, as ``.npz`` files are."""
    path = Path(name).expanduser()
    is_file = name not in datasets.NAMES and path.is_file()
    if is_file and path.suffix.lower() in (".xls", ".xlsx", ".ods", ".numbers"):
        raise ValueError(f"{name} is a workbook; save its sheet as CSV")
    return is_file and path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path)


def read_data(name: str, root: str) -> Splits:
    """Return a built-in data set, or the arrays of an .npz file. Samples are flattened."""
    if name in datasets.NAMES:
        data = datasets.load(name, root)
        return Splits(data.train, data.test)
    path = Path(name).expanduser()
    if not path.is_file():
        choices = f"{', '.join(datasets.NAMES)}, a CSV file or an .npz file"
        raise FileNotFoundError(f"--data must be one of {choices}; there is no file {name}")
    if is_table(name):
        raise ValueError(
            f"{name} is taken for a CSV file, which needs a model from tnlib train --target"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > _MOST_BYTES:
            limit = readable_bytes(_MOST_BYTES)
            raise ValueError(f"it unpacks to {readable_bytes(size)}, and the limit is {limit}")
        with np.load(path) as arrays:
            keys = {key.lower(): key for key in arrays}
            known = {n: arrays[keys[n]] for names in _PAIRS.values() for n in names if n in keys}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"cannot read {name} as an .npz file: {error}") from error
    pairs = {split: _pair(name, known, *names) for split, names in _PAIRS.items()}
    train = pairs["train"] or pairs["keras"]
    if train is None:
        raise ValueError(
            f"{name} needs the arrays x and y, as from numpy.savez(file, x=x, y=y); it has "
            f"{list(keys.values())}"
        )
    for split in ("validation", "test"):
        for key, array, like in zip(_PAIRS[split], pairs[split] or (), train, strict=False):
            if array[0].size != like[0].size:
                raise ValueError(
                    f"{key} in {name} has {array[0].size} values for each sample, but the training "
                    f"data has {like[0].size}"
                )
    return Splits(train, pairs["test"], pairs["validation"])


def _pair(file: str, arrays: dict[str, np.ndarray], x_name: str, y_name: str) -> Pair | None:
    """Return flat inputs and their targets, or None if the file has neither."""
    if x_name not in arrays and y_name not in arrays:
        return None
    for key, other in ((x_name, y_name), (y_name, x_name)):
        if key not in arrays:
            raise ValueError(f"{file} has {other} but no {key}; give both or neither")
        array = arrays[key]
        if not array.ndim or not array.size:
            raise ValueError(f"{key} in {file} is empty: it has no samples, or no values in them")
        if array.dtype.kind not in "biufc" or not np.isfinite(array).all():
            raise ValueError(
                f"{key} in {file} must hold numbers, and none that are NaN or infinite"
            )
    x, y = arrays[x_name], arrays[y_name]
    if len(x) != len(y):
        raise ValueError(f"{file} has {len(x)} samples in {x_name}, but {len(y)} in {y_name}")
    return x.reshape(len(x), -1), y


def task_and_outputs(
    y: Array, task: TaskName | None, name: str = "y"
) -> tuple[TaskName | None, int]:
    """Return the task of a new model, and its number of outputs. ``fit`` settles a task of None.

    Whole numbers may be classes or amounts. Without a flag, they must look like numbered classes.
    """
    y = np.asarray(y)
    if y[0].size > 1 or task == "regression":
        return task, y[0].size
    if np.iscomplexobj(y) or (y % 1).any():
        if task is not None:
            raise ValueError("--classification needs whole numbers in y")
        return "regression", 1
    values, counts = np.unique(y.astype(np.float64), return_counts=True)
    low, high, count = int(values[0]), int(values[-1]), len(values)
    are_few = count <= _FEW_CLASSES or (count <= _MANY_CLASSES and counts.min() >= _RAREST_CLASS)
    if task is None and not (low in (0, 1) and high - low + 1 == count and are_few):
        raise ValueError(
            f"{name} holds {count:,} different whole numbers from {low:,} to {high:,} in {len(y):,} "
            "samples, which may be amounts or classes; pass --regression or --classification"
        )
    if low < 0 or high >= _MOST_CLASSES:
        raise ValueError(
            f"labels must run from 0 to at most {_MOST_CLASSES - 1:,}, got {low:,} to {high:,}; "
            "number the classes with numpy.unique(y, return_inverse=True)"
        )
    return "classification", max(2, high + 1)
