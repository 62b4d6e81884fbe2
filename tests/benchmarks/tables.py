"""Compares the estimators with scikit-learn's on real tables, and prints the tables of docs/tables.md."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn import datasets, ensemble, metrics
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import tnlib as tn
from tests.benchmarks.timing import medians, print_parts

TABLES = (
    "abalone adult-train breast-cancer german phoneme pima-indians-diabetes sonar winequality-white"
)
REGRESSIONS = ("abalone", "winequality-white")


def read(root, name):
    """Return a table with its text as categories, which boosting takes too, and its targets."""
    options = {"quotechar": "'", "skipinitialspace": True, "na_values": "?"}
    frame = pd.read_csv(root / "tables" / f"{name}.csv", header=None, **options).rename(columns=str)
    x, y = frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy()
    return x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category")), y


def folds(x, y, is_regression):
    """Return three splits, or for a large table the first."""
    splitter = (KFold if is_regression else StratifiedKFold)(3, shuffle=True, random_state=0)
    return list(splitter.split(x, y))[: 1 if len(x) > 10_000 else 3]


def contestants(is_regression):
    kind = "Regressor" if is_regression else "Classifier"
    text = (
        OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        make_column_selector(dtype_include="category"),
    )
    forest = getattr(ensemble, f"RandomForest{kind}")(random_state=0)
    return [
        getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=0),
        make_pipeline(make_column_transformer(text, remainder="passthrough"), forest),
        getattr(tn, f"MPS{kind}")(random_state=0),
    ]


def loss(estimator, x, y):
    if hasattr(estimator, "predict_proba"):
        return metrics.log_loss(y, estimator.predict_proba(x), labels=estimator.classes_)
    return metrics.root_mean_squared_error(y, estimator.predict(x))


def with_gaps(x):
    return x.mask(np.random.default_rng(0).random(x.shape) < 0.3)


def compared(x, y, is_regression):
    """Return ``(fold, contestant, figure)``: the loss, that with missing values, and the seconds."""
    found = []
    for train, test in folds(x, y, is_regression):
        found.append([])
        for estimator in contestants(is_regression):
            started = time.perf_counter()
            estimator.fit(x.iloc[train], y[train])
            seconds = time.perf_counter() - started
            losses = [
                loss(estimator, it, y[test]) for it in (x.iloc[test], with_gaps(x.iloc[test]))
            ]
            found[-1].append([*losses, seconds])
    return np.array(found)


def tables(root):
    for n_columns in (3, 20):  # Compiles the kernels.
        tn.MPSRegressor(epochs=1).fit(x := np.eye(20)[:, :n_columns], np.arange(20)).predict(x)
    ratios, firsts = [], []

    def row(name, x, y):
        found = compared(x, y, name in REGRESSIONS)
        boosting, forest, ours = found.mean(0)
        ratios.append([forest[0] / boosting[0], ours[0] / boosting[0], ours[1] / boosting[1]])
        firsts.append(found[0, 2, 0] / found[0, 0, 0])
        losses = f"{boosting[0]:.3f}", f"{ours[0]:.3f}"
        return (
            name,
            f"{len(x):,} x {x.shape[1]}",
            *losses,
            *[f"{it:.2f}" for it in ratios[-1]],
            f"{ours[2]:.1f}",
        )

    yield from (row(name, *read(root, name)) for name in TABLES.split())
    yield "geometric mean", "", "", "", *[f"{it:.2f}" for it in gmean(ratios)], ""
    yield "the same, first fold only", "", "", "", "", f"{gmean(firsts):.2f}", "", ""
    x, y = datasets.load_wine(return_X_y=True, as_frame=True)
    yield row("scikit-learn's wine", x, y.to_numpy())


def series(root):
    for name in ("ECG200", "ItalyPowerDemand"):
        train, test = [np.loadtxt(root / "series" / f"{name}_{it}.txt") for it in ("TRAIN", "TEST")]
        fitted = [
            tn.MPSClassifier(random_state=it).fit(train[:, 1:], train[:, 0]) for it in range(5)
        ]
        scores = [it.score(test[:, 1:], test[:, 0]) for it in fitted]
        yield name, f"{np.mean(scores):.1%}", f"{min(scores):.1%} to {max(scores):.1%}"


def explanations(root):
    import shap

    x, y = datasets.load_breast_cancer(return_X_y=True)
    estimator = tn.MPSClassifier(random_state=0).fit(x, y)
    explainer = shap.KernelExplainer(estimator.decision_function, x[:100])
    ours, theirs = medians(
        lambda: tn.interpret.shapley_values(estimator, x[-1:], x[:100]),
        lambda: explainer.shap_values(x[-1:], silent=True),
        rounds=1,
    )
    yield "A row of 30 columns", f"{ours * 1e3:.1f} ms", f"{theirs:.1f} s", f"{theirs / ours:,.0f}x"
    images = tn.datasets.load("mnist", root).test.x
    model = tn.load(Path(__file__).parents[2] / "models" / "mps-mnist.safetensors")
    (ours,) = medians(
        lambda: tn.interpret.shapley_values(model, images[:1], images[-1000:], outputs=[7])
    )
    yield "One class of an MNIST image", f"{ours * 1e3:.1f} ms", "", ""


PARTS = {
    "tables": (
        tables,
        [
            "table",
            "size",
            "boosting",
            "tnlib",
            "forest / boosting",
            "tnlib / boosting",
            "with 30% missing",
            "seconds",
        ],
    ),
    "series": (series, ["series", "accuracy", "range"]),
    "explanations": (explanations, ["Shapley values of", "tnlib", "KernelExplainer", "ratio"]),
}

if __name__ == "__main__":
    print_parts("tables", __doc__, PARTS)
