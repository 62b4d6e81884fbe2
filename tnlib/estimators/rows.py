"""An estimator's training rows, and their division into folds."""

from typing import NamedTuple

import numpy as np
import torch

FOLDS = 5


class Rows(NamedTuple):
    """Training data. ``y`` holds labels, or standardized targets ``(row, output)``."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    def merged(self) -> "Rows":
        """Sort the rows, and merge those that occur a few times, so that none validates itself.

        A row that occurs often enough to be in every fold stays as it is, as fresh data has it too.
        """
        table = np.ascontiguousarray(np.column_stack([self.x, self.y]) + 0.0)
        keys = table.view(f"V{table.shape[1] * table.itemsize}").ravel()
        _, first, places, counts = np.unique(keys, True, True, True)
        copies = np.where(counts < FOLDS, 1, counts)
        weights = np.bincount(places, self.weights) / copies
        rows = first.repeat(copies)
        return Rows(self.x[rows], self.y[rows], weights.repeat(copies))

    def folds(self) -> np.ndarray:
        """Deal the rows out in turn, by their targets. The copies of a row go to different folds."""
        keys, count = np.nan_to_num(self.x, nan=np.inf), len(self.x)
        groups = np.r_[0, (keys[1:] != keys[:-1]).any(1).cumsum()]
        shuffled = torch.rand(count, device="cpu").numpy()[groups]
        folds = np.empty(count, int)
        folds[np.lexsort([shuffled, self.y.reshape(count, -1)[:, 0]])] = np.arange(count) % FOLDS
        return folds
