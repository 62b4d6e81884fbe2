"""Products with a fixed sparse matrix."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tnlib.kernels import bridge
from tnlib.kernels.bridge import Tensors
from tnlib.kernels.modes import cacheable


class _Rows(NamedTuple):
    """The entries of a matrix, row by row."""

    columns: Tensor
    starts: Tensor
    entries: Tensor

    @classmethod
    def of(cls, matrix: Any, dtype: torch.dtype, device: torch.device) -> "_Rows":
        rows = matrix.tocsr()
        columns, starts = [
            cacheable(it.astype(np.int64), device) for it in (rows.indices, rows.indptr)
        ]
        return cls(columns, starts, cacheable(rows.data, device, dtype))

    def times(self, values: Tensor) -> Tensor:
        """A bag of embeddings is this product, on every device and with no temporary."""
        with torch.autocast(values.device.type, enabled=False):
            return functional.embedding_bag(
                self.columns,
                values.detach().contiguous(),
                self.starts,
                mode="sum",
                per_sample_weights=self.entries,
                include_last_offset=True,
            )


class Sparse:
    """A square matrix from SciPy.

    Attributes:
        rows: The row of each entry.
        columns: Its column.
    """

    def __init__(self, matrix: Any, dtype: torch.dtype, device: torch.device) -> None:
        matrix = matrix.tocsr()
        self._own, self._transposed = [_Rows.of(it, dtype, device) for it in (matrix, matrix.T)]
        self.rows = cacheable(np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr)), device)
        self.columns = self._own.columns

    def times(self, values: Tensor) -> Tensor:
        """Return the product with ``(*batch, size, k)``."""
        if not bridge.suits([values], on_cuda=values.is_cuda):
            return self.portable(values)[0]
        rows = values.movedim(-2, 0)
        return bridge.run(self, [rows.flatten(1)])[0].view(rows.shape).movedim(0, -2)

    def weighted(self, entries: Tensor, values: Tensor) -> Tensor:
        """The same with other entries, ``(*batch, entry, 1)``."""
        terms = values.index_select(-2, self.columns) * entries
        return torch.zeros_like(values, dtype=terms.dtype).index_add(-2, self.rows, terms)

    def forward(self, tensors: Tensors, keep: bool) -> tuple[Tensors, Tensors]:
        return [self._own.times(tensors[0])], []

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, needs: tuple[bool, ...]
    ) -> Tensors:
        return [self._transposed.times(grads[0])]

    def portable(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (self.weighted(self._own.entries[:, None], *tensors),)
