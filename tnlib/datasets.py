"""Small image data sets, held as tensors.

MNIST is by LeCun, Cortes and Burges; Fashion-MNIST by Zalando Research; the 8 x 8 digits are
Alpaydin and Kaynak's, as shipped with scikit-learn.
"""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

NAMES = ("digits", "mnist", "fashion-mnist")
_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}


class Split(NamedTuple):
    """Float32 images in [0, 1] as ``(sample, pixel)``, and int64 labels as ``(sample,)``."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True, repr=False)
class Data:
    """A data set. ``image_shape`` is the shape that each row of ``x`` was flattened from."""

    name: str
    train: Split
    test: Split
    image_shape: tuple[int, ...]
    classes: tuple[str, ...]

    def __repr__(self) -> str:
        return (
            f"Data({self.name!r}: {len(self.train.x):,} training and {len(self.test.x):,} test "
            f"images of shape {self.image_shape}, {len(self.classes)} classes)"
        )


def load(name: str, root: str | PathLike[str] = "data") -> Data:
    """Load ``"mnist"`` or ``"fashion-mnist"``, downloading into ``root`` once, or ``"digits"``.

    The digits need no download. A fixed fifth of them is the test split.

    Example:
        >>> load("digits")
        Data('digits': 1,437 training and 360 test images of shape (8, 8), 10 classes)
    """
    if name not in NAMES:
        raise ValueError(f"the data set must be one of {NAMES}, got {name!r}")
    if name == "digits":
        return _digits()
    import torchvision.datasets  # Slow to import, like scikit-learn below.

    kind, root = getattr(torchvision.datasets, _TORCHVISION[name]), Path(root).expanduser()
    try:
        parts = [kind(root, train=train, download=True) for train in (True, False)]
    except (RuntimeError, OSError, AssertionError, ValueError) as error:
        files = ", ".join(Path(file).stem for file, _ in kind.resources)
        raise OSError(
            f"could not download or read {name}. Put these files, unpacked, into "
            f"{root / kind.__name__ / 'raw'}: {files}. Their .gz archives are at {kind.mirrors[-1]}"
        ) from error
    train, test = [Split(part.data.flatten(1).float().div_(255), part.targets) for part in parts]
    classes = tuple(label.split(" - ")[0] for label in parts[0].classes)
    return Data(name, train, test, (28, 28), classes)


def _digits() -> Data:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels, dtype=torch.int64)
    held = torch.arange(len(x)) % 5 == 0
    train, test = Split(x[~held], y[~held]), Split(x[held], y[held])
    return Data("digits", train, test, (8, 8), tuple("0123456789"))
