"""The commands on CSV files, which go through the estimators."""

import math
import sys
from argparse import Namespace
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, root_mean_squared_error

import tnlib as tn
from tnlib.cli.inputs import task_and_outputs
from tnlib.estimators import MPSClassifier, MPSRegressor
from tnlib.pruning.floors import SeenDataError
from tnlib.tables.cells import Cells, Decimal, is_number, number
from tnlib.tables.columns import Column
from tnlib.tables.files import Sheet, read_csv, write_csv
from tnlib.training.data import as_source
from tnlib.training.leakage import was_seen

Estimator = MPSClassifier | MPSRegressor
_HELD_OUT = 0.2
_TOTALS = ("total", "totals", "grand total", "sum", "subtotal")


def _ends_in_totals(cells: pd.DataFrame) -> bool:
    """Return whether the last row says so, or most of its numbers are the sums of those above."""
    are_sums = []
    for _, column in cells.items():
        last = column.iloc[-1]
        if last.lower().rstrip(":") in _TOTALS and (column == last).sum() == 1:
            return True
        mark: Decimal = "." if number(last, ".") is not None else ","
        if (total := number(last, mark)) is not None:
            above = (number(it, mark) or 0 for it in column.iloc[:-1])
            small = list(takewhile(lambda it: 3 * abs(it) < abs(total), above))
            are_sums.append(
                0 < len(small) == len(column) - 1 and math.isclose(sum(small), total, rel_tol=1e-3)
            )
    return 2 * sum(are_sums) >= len(are_sums) > 0


def _read(args: Namespace, wanted: Sequence[str]) -> Sheet:
    sheet = read_csv(args.data, wanted, not args.no_header, args.encoding)
    if not sheet.encoding.startswith("utf") and sheet.encoding != args.encoding:
        print(
            f"Read {args.data} as {sheet.encoding}; for another, pass --encoding.", file=sys.stderr
        )
    if _ends_in_totals(sheet.cells):
        raise ValueError(f"line {sheet.cells.index[-1]} of {args.data} holds totals; delete it")
    return sheet


def _labelled(sheet: Sheet, target: str) -> Sheet:
    """Leave out the rows whose target is missing, and say so."""
    cells = Cells(sheet.cells[target])
    marks = set(cells.texts) - set(cells.filled()) if cells.are_numbers(".", ",") else cells.marks()
    if any(len(it) != 2 for it in cells.filled()):  # Then NA is no code, such as a country's.
        marks.add("NA")
    is_missing = sheet.cells[target].isin(marks)
    if is_missing.all():
        raise ValueError(f"column {target!r} is empty")
    if is_missing.any():
        found = sorted(set(sheet.cells[target][is_missing]))
        print(
            f"Left out {is_missing.sum():,} rows in which {target!r} is one of {found}.",
            file=sys.stderr,
        )
    return sheet._replace(cells=sheet.cells[~is_missing])


def _as_labels(y: pd.Series) -> pd.Series:
    """Spell labels one way, so that 1 and 1.0 are one class."""
    cells = Cells(y)
    return pd.Series(np.array(cells.texts, object)[cells.codes], y.index, name=y.name)


def _is_regression(y: pd.Series, args: Namespace) -> bool:
    if y.dtype.kind != "f":
        words = [it for it in y.unique() if not is_number(it)]
        if args.task is None and 0 < 5 * len(words) <= y.nunique():
            raise ValueError(
                f"column {y.name!r} holds numbers, but also {words[0]!r:.40}; correct that cell, or pass "
                "--classification"
            )
        return args.task == "regression"
    if args.task is None and y.nunique() == 2:
        return False
    return (
        args.task or task_and_outputs(y.to_numpy(), None, f"column {y.name!r}")[0]
    ) == "regression"


def _held_out(y: pd.Series, share: float, is_regression: bool, seed: int) -> np.ndarray:
    """Mark a share of the rows, or of those of each class. Every class keeps a row to train on."""
    if not 0 < share < 1:
        raise ValueError(f"--validation must lie between 0 and 1, got {share}")
    draws = pd.Series(np.random.default_rng(seed).random(len(y)))
    groups = draws.groupby(np.zeros(len(y)) if is_regression else y.to_numpy())
    sizes = groups.transform("size")
    is_held = groups.rank() <= np.minimum((share * sizes).round(), sizes - 1)
    if not is_held.any():
        raise ValueError(f"too few rows share a value of {y.name!r} to hold any out")
    return is_held.to_numpy()


def _describe(estimator: Estimator) -> str:
    def role(column: Column) -> str:
        is_unused = column.kind == "category" and not column.categories
        return "unused, as no value repeats" if is_unused else f"{column.kind} columns"

    found: dict[str, list[str]] = {}
    for name, column in zip(_names(estimator), estimator.columns_, strict=True):
        found.setdefault(role(column), []).append(name)
    return "\n".join(f"{key}: {', '.join(names):.400}" for key, names in found.items())


def _measure(estimator: Estimator, x: pd.DataFrame, y: pd.Series) -> str:
    predicted = estimator.predict(x)
    if isinstance(estimator, MPSClassifier):
        correct = _as_labels(pd.Series(predicted)).to_numpy() == _as_labels(y).to_numpy()
        return f"accuracy {correct.mean():.2%}"
    y = Column("number").numbers(y)
    return f"RMSE {root_mean_squared_error(y, predicted):.4g}, R2 {r2_score(y, predicted):.3f}"


def train(args: Namespace) -> None:
    if args.target is None:
        raise ValueError(
            f"{args.data} is taken for a CSV file, so name the column to predict with --target"
        )
    if args.model != "mps" or args.embedding or args.dim:
        raise ValueError(
            "a CSV file trains chains with fitted embeddings; leave out --model, --embedding and --dim"
        )
    sheet = _labelled(_read(args, [args.target, *args.ignore]), args.target)
    names = [name for name in sheet.cells if name not in ("", args.target, *args.ignore)]
    if not names:
        raise ValueError(f"{args.data} has no column to predict {args.target!r} from")
    table = sheet.typed([*names, args.target], (), args.decimal)
    x, y = table[names], table[args.target]
    is_regression = _is_regression(y, args)
    y = (
        pd.Series(Column("number").numbers(y), y.index, name=y.name)
        if is_regression
        else _as_labels(y)
    )
    is_held = _held_out(
        y, _HELD_OUT if args.validation is None else args.validation, is_regression, args.seed
    )
    options = {name: getattr(args, name) for name in ("bond_dim", "epochs", "batch_size", "lr")}
    options = {name: value for name, value in options.items() if value is not None}
    estimator = (MPSRegressor if is_regression else MPSClassifier)(
        random_state=args.seed, **options
    )
    estimator.fit(x[~is_held], y[~is_held])
    estimator.decimal_comma_ = args.decimal == "," or sheet.has_decimal_commas(
        [*names, args.target]
    )
    measure = _measure(estimator, x[is_held], y[is_held])
    tn.save(estimator, args.output)
    if not args.quiet:
        print(_describe(estimator) + "\nunused, as it has no name: a column" * ("" in sheet.cells))
    size = f"{estimator.n_parameters():,} parameters"
    print(f"{args.output}: {size}, {measure} on {is_held.sum():,} held-out rows")


def _names(estimator: Estimator) -> list[str]:
    """Columns without names are numbered, as those of a file without a header are."""
    numbered = (str(place + 1) for place in range(estimator.n_features_in_))
    return list(getattr(estimator, "feature_names_in_", numbered))


def _inputs(estimator: Estimator, sheet: Sheet, args: Namespace, *others: str) -> pd.DataFrame:
    """Return the estimator's columns in its order, and then the others."""
    names = _names(estimator)
    as_text = {
        name for name, it in zip(names, estimator.columns_, strict=True) if it.kind != "number"
    }
    sheet = sheet._replace(may_have_commas=estimator.decimal_comma_)
    table = sheet.typed([*names, *others], as_text, args.decimal)
    return (
        table
        if hasattr(estimator, "feature_names_in_")
        else table.set_axis(range(table.shape[1]), axis=1)
    )


def _with_targets(estimator: Estimator, args: Namespace) -> tuple[pd.DataFrame, pd.Series]:
    if (target := args.target or estimator.target_name_) is None:
        raise ValueError("the model does not know its target's name; pass --target")
    table = _inputs(
        estimator, _labelled(_read(args, [*_names(estimator), target]), target), args, target
    )
    return table.iloc[:, :-1], table.iloc[:, -1]


def _report(estimator: Estimator, x: pd.DataFrame, y: pd.Series) -> str:
    is_seen = was_seen(estimator.model_, as_source(estimator.encode(x), estimator.model_))
    return (
        f"{_measure(estimator, x, y)} on {len(x):,} rows" + ", among them training rows" * is_seen
    )


def evaluate(estimator: Estimator, args: Namespace) -> None:
    print(_report(estimator, *_with_targets(estimator, args)))


def prune(estimator: Estimator, args: Namespace) -> None:
    if args.bonds_only:
        raise ValueError("--bonds-only is not for models of tables")
    x, y = _with_targets(estimator, args)
    targets = {name: getattr(args, name) for name in ("max_params", "keep", "max_drop")}
    labels = y
    if isinstance(estimator, MPSClassifier):
        known = dict(
            zip(_as_labels(pd.Series(estimator.classes_)), estimator.classes_, strict=True)
        )
        labels = _as_labels(y).map(lambda it: known.get(it, it))
    try:
        small = estimator.prune(x, labels, retrain=args.retrain, **targets)
    except SeenDataError as error:
        raise ValueError(
            f"--max-drop needs rows that the model was not trained on, and {args.data} has some that it "
            "was; give another file, or ask for a size with --keep"
        ) from error
    report = _report(small, x, y)
    tn.save(small, args.output)
    print(f"{args.output}: {small.n_parameters():,} parameters, {report}")


def predict(estimator: Estimator, args: Namespace) -> None:
    sheet, target = _read(args, _names(estimator)), estimator.target_name_ or "prediction"
    x = _inputs(estimator, sheet, args)
    predicted = estimator.predict(x).reshape(len(x), -1).T
    new = {
        target if len(predicted) == 1 else f"{target} {i + 1}": it for i, it in enumerate(predicted)
    }
    if isinstance(estimator, MPSClassifier):
        pairs = zip(estimator.classes_, estimator.predict_proba(x).T, strict=True)
        new |= {f"P({label})": probabilities for label, probabilities in pairs}
    given = sheet.cells.rename(columns={name: f"{name} (given)" for name in new})
    write_csv(args.output, pd.concat([given, pd.DataFrame(new, given.index)], axis=1))
    print(f"{args.output}: {len(x):,} rows")


def info(estimator: Estimator) -> None:
    print(f"{estimator} of {estimator.target_name_ or 'an unnamed target'}\n{_describe(estimator)}")
    print(f"{estimator.n_parameters():,} parameters")
