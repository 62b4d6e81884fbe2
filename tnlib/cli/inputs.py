"""Reads the data that a command names."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tnlib import datasets
from tnlib.planning.plan import readable_bytes

MOST_BYTES = 16 * 10**9
_PAIRS = {"train": ("x", "y"), "keras": ("x_train", "y_train"), "test": ("x_test", "y_test")}


class Splits(NamedTuple):
    train: tuple[Any, Any]
    test: tuple[Any, Any] | None


def read_data(name: str, root: str) -> Splits:
    """Return a built-in data set, or the arrays of an .npz file. Samples are flattened."""
    if name in datasets.NAMES:
        data = datasets.load(name, root)
        return Splits(data.train, data.test)
    path = Path(name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(
            f"--data must be one of {', '.join(datasets.NAMES)} or an .npz file; there is no file "
            f"{name}"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MOST_BYTES:
            raise ValueError(
                f"it unpacks to {readable_bytes(size)}, and the limit is "
                f"{readable_bytes(MOST_BYTES)}"
            )
        with np.load(path) as arrays:
            keys = {key.lower(): key for key in arrays}
            pairs = {
                split: [arrays[keys[n]] for n in names]
                for split, names in _PAIRS.items()
                if set(names) <= keys.keys()
            }
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"cannot read {name} as an .npz file: {error}") from error
    flat = {
        split: (x.reshape(len(x), math.prod(x.shape[1:])), y)
        for split, (x, y) in pairs.items()
        if x.ndim
    }
    train = flat.get("train") or flat.get("keras")
    if train is None:
        raise ValueError(
            f"{name} needs the arrays x and y, as from numpy.savez(file, x=x, y=y); it has "
            f"{list(keys.values())}"
        )
    return Splits(train, flat.get("test"))
