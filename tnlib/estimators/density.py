"""The density estimator: how likely a row is, what is missing from it, and new rows like it."""

import copy
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from tnlib.estimators import conditionals, em
from tnlib.estimators.conditionals import by_rows
from tnlib.estimators.reader import Table, TableReader
from tnlib.models import HiddenMarkov
from tnlib.modules import n_parameters
from tnlib.sizes import positive
from tnlib.tables.columns import Column
from tnlib.tables.writing import Spelling

_ROWS_PER_STATE = 3
_MOST_TRANSITIONS, _MOST_CELLS = 4 * 10**6, 10**8


def _with_flags(cells: pd.Series) -> pd.Series:
    """Integers with just two values, such as 0 and 1, are categories."""
    is_flag = cells.dtype.kind in "iu" and cells.nunique() == 2 and cells.value_counts().min() > 1
    return cells.astype("category") if is_flag else cells


class MPSDensity(DensityMixin, TableReader):
    """The joint density of a table's columns, or of series with a column for each time.

    It is the mean of some chains without negative entries, which meet the columns in their order.
    Scores, samples and imputations are exact for that density. A table may hold numbers, text,
    categories, booleans, dates and missing values.

    Args:
        bond_dim: The most states of a chain. It gets no more than one for every three rows, and
            fewer from about 100 columns on.
        n_members: The number of chains.
        epochs: The rounds of training. One on a large table draws a sample of its rows.
        random_state: Fixes all random choices of ``fit`` and ``prune``.

    Attributes:
        model_: The ``HiddenMarkov``. It takes what ``encode`` returns.
        columns_: How each column is read,
        spellings_: and written.
        names_: The names of the columns, if they came in a data frame.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> flowers = load_iris(as_frame=True).data
        >>> density = MPSDensity(random_state=0).fit(flowers)
        >>> odd = flowers[:1].assign(**{"petal width (cm)": 2.5})
        >>> density.surprises(odd).idxmax(axis=1).item()
        'petal width (cm)'
    """

    def __init__(
        self,
        bond_dim: int = 64,
        n_members: int = 10,
        epochs: int = 3,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.bond_dim, self.n_members = bond_dim, n_members
        self.epochs, self.random_state = epochs, random_state

    def fit(self, X: Table, y: object = None) -> Self:
        """Learn from a table ``(row, column)``. ``y`` is ignored. If that fails, nothing changes."""
        new = copy.copy(self)
        frame = new._frame(X, reset=True)
        new.columns_ = [Column.of(_with_flags(cells)) for _, cells in frame.items()]
        new.names_ = (
            None
            if not isinstance(X, pd.DataFrame)
            else [it if isinstance(it, int) else str(it) for it in frame.columns.tolist()]
        )
        pairs = zip(new.columns_, frame.items(), strict=True)
        new.spellings_ = [Spelling.of(column, cells) for column, (_, cells) in pairs]
        x, n_members = new._encoded(frame), positive("n_members", self.n_members, 1000)
        if (is_empty := x.isnan().all(0).numpy()).any():
            raise ValueError(f"column {frame.columns[is_empty][0]!r} has no values; leave it out")
        affordable = math.isqrt(_MOST_TRANSITIONS // (n_members * x.shape[1]))
        most = max(1, min(affordable, len(x) // _ROWS_PER_STATE))
        new._train(x, min(positive("bond_dim", self.bond_dim), most), n_members)
        self.__dict__ = new.__dict__
        return self

    def _new_model(self, bond: int, n_members: int, device: str = "cpu") -> HiddenMarkov:
        counts = [(len(it.categories) + 1) * (it.kind == "category") for it in self.columns_]
        return HiddenMarkov(counts, bond, n_members, device=device, dtype=torch.float64)

    def _train(self, x: torch.Tensor, bond: int, n_members: int) -> None:
        epochs = positive("epochs", self.epochs)
        with self._seeded():
            training = em.Training(self._new_model(bond, n_members), x)
            for _ in range(epochs):
                training.improve()
        self.model_ = training.model.requires_grad_().eval()

    def _encoded(self, frame: pd.DataFrame) -> torch.Tensor:
        found = []
        for column, (_, cells) in zip(self.columns_, frame.items(), strict=True):
            codes = column.encode(cells)
            if column.kind == "category":
                codes[column.is_other(cells, codes)] = len(column.categories)
            found.append(codes)
        return torch.from_numpy(np.stack(found, 1))

    def encode(self, X: Table) -> torch.Tensor:
        """Return a table as ``model_`` takes it. Rare and new categories share the last code."""
        check_is_fitted(self)
        return self._encoded(self._frame(X, reset=False))

    def _run(self, function: Any, x: torch.Tensor, *rest: object) -> np.ndarray:
        with self._on_the_cpu():
            return by_rows(function, self.model_, x.clone(), *rest).numpy()

    def score_samples(self, X: Table) -> np.ndarray:
        """Return each row's log-density in nats, ``(row,)``. The lowest are the most unusual.

        Missing values are summed out, so compare only rows that lack the same columns.
        """
        x = self.encode(X)
        units = ~x.isnan().numpy() @ np.log([it.scale for it in self.columns_])
        return self._run(HiddenMarkov.__call__, x) - units

    def score(self, X: Table, y: object = None) -> float:
        """Return the mean of ``score_samples``."""
        return float(self.score_samples(X).mean())

    def surprises(self, X: Table) -> Any:
        """Return a table that tells which values make each row unusual, given the rest of that row.

        An entry is how many nats less likely the value is than one that would fit best. Ordinary
        values get less than about 3, and missing ones NaN.
        """
        found = self._run(conditionals.surprises, self.encode(X))
        return pd.DataFrame(found, X.index, X.columns) if isinstance(X, pd.DataFrame) else found

    def impute(self, X: Table, quantiles: float | Sequence[float] | None = None) -> Any:
        """Return a copy of a table in which missing values are filled in, given the rest of their row.

        A number gets its mean, and a category the likeliest one.

        Args:
            X: The table.
            quantiles: A level between 0 and 1, to fill numbers with that quantile. A list of levels
                gives a list of tables, so ``[0.05, 0.95]`` gives the ends of 90% intervals.
        """
        levels: list[Any] = np.ravel(quantiles).tolist()  # type: ignore[arg-type]
        if quantiles is not None and not all(isinstance(it, Real) and 0 < it < 1 for it in levels):  # type: ignore[operator]
            raise ValueError(f"quantiles must lie between 0 and 1, got {quantiles}")
        check_is_fitted(self)
        frame, as_frame = self._frame(X, reset=False), isinstance(X, pd.DataFrame)
        x = self._encoded(frame)
        gaps, values = x.isnan().any(1).numpy(), x.numpy()[:, :, None].repeat(len(levels), 2)
        if gaps.any():
            values[gaps] = self._run(conditionals.filled, x[gaps], levels)
        tables = [self._filled(frame, x, it, as_frame) for it in np.moveaxis(values, 2, 0)]
        return tables if np.ndim(quantiles) else tables[0]  # type: ignore[arg-type]

    def _filled(self, frame: pd.DataFrame, x: torch.Tensor, new: np.ndarray, as_frame: bool) -> Any:
        each = self.spellings_, self.columns_, frame.items(), x.isnan().numpy().T, new.T
        found = [
            spelling.filled(column, cells, is_missing, values).array
            for spelling, column, (_, cells), is_missing, values in zip(*each, strict=True)
        ]
        table = pd.DataFrame(dict(enumerate(found)), frame.index).set_axis(frame.columns, axis=1)
        return table if as_frame else table.to_numpy(copy=True)

    def sample(
        self,
        n_samples: int = 1,
        given: Mapping[Any, object] | Table | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> Any:
        """Return new rows: a data frame if ``fit`` was given one, or else an array.

        Columns of integers get whole numbers.

        Args:
            n_samples: How many to draw.
            given: Values that all of them have, by the name of their column, or for arrays by its
                place. Or a table with gaps, each of whose rows is completed ``n_samples`` times.
            random_state: Fixes the draws.
        """
        check_is_fitted(self)
        has_names, names = self.names_ is not None, self.names_ or [*range(len(self.columns_))]
        if given is None or isinstance(given, Mapping):
            if unknown := [it for it in given or () if it not in names]:
                raise ValueError(f"given names {unknown[0]!r}, which is not among the columns")
            frame = pd.DataFrame([given or {}], columns=names)
        else:
            frame, has_names = self._frame(given, reset=False), isinstance(given, pd.DataFrame)
        rows = np.arange(len(frame)).repeat(
            positive("n_samples", n_samples, _MOST_CELLS // frame.size)
        )
        x = self._encoded(frame)[rows]
        values = self._run(conditionals.drawn, x, check_random_state(random_state))
        table = self._filled(frame.iloc[rows].reset_index(drop=True), x, values, True)
        for place, spelling in enumerate(self.spellings_):
            if spelling.dtype in "iu" and (cells := table.iloc[:, place]).dtype.kind == "f":
                table.isetitem(place, cells.mask(x[:, place].isnan().numpy(), cells.round()))
        return table if has_names else table.to_numpy(copy=True)

    def prune(self, X: Table, *, max_params: int | None = None, keep: float | None = None) -> Self:
        """Return a copy with fewer states, or fewer members too. This estimator stays as it is.

        Cutting a bond as ``tnlib.prune`` does would make some densities negative, so the copy learns
        its states anew.

        Args:
            X: The training data.
            max_params: The most parameters that all members may have together.
            keep: The same as a fraction of the present size.
        """
        x, small, size = self.encode(X), copy.copy(self), self.n_parameters()
        if (max_params is None) == (keep is None) or not (keep is None or 0 < keep <= 1):
            raise ValueError(
                "give one target: max_params, or keep as a fraction above 0 and up to 1"
            )
        most = positive("max_params", max_params) if keep is None else keep * size
        bond, n_members = self.model_.bond_dim, self.model_.n_members
        if size <= most:
            return copy.deepcopy(self)
        while (size := n_parameters(self._new_model(bond, n_members, "meta"))) > most:
            if bond == n_members == 1:
                raise ValueError(f"the smallest density of these columns has {size:,} parameters")
            # A member costs the square of its states, so members are the cheaper way to have many.
            bond, n_members = (
                (bond - 1, n_members)
                if bond > n_members / 2 and bond > 1
                else (bond, n_members - 1)
            )
        small._train(x, bond, n_members)
        return small
