"""Fits densities to real data, and prints their tables in docs/accuracy.md."""

import time

import numpy as np
import torch
from scipy.io import loadmat
from sklearn.ensemble import IsolationForest
from sklearn.impute import KNNImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import tnlib as tn
from tests.benchmarks.timing import print_parts


def binary(root):
    for name in ("nltcs", "plants", "jester", "baudio", "dna"):
        train, valid, test = [
            np.loadtxt(root / "binary" / f"{name}.{it}.data", int, delimiter=",")
            for it in ("train", "valid", "test")
        ]
        started, machine = time.perf_counter(), tn.models.BornMachine(train.shape[1], 2, 32)
        tn.fit(machine, train, validation=valid, progress=False)
        seconds = time.perf_counter() - started
        yield name, f"{tn.evaluate(machine, test).loss:.2f}", f"{seconds:.0f}"


def labels(root):
    data = tn.datasets.load("mnist", root)
    train, test = [(x > x.max() / 2).flatten(1).float() for x, _ in (data.train, data.test)]
    machine = tn.models.BornMachine(785, [10, *[2] * 784], 32)
    tn.fit(machine, torch.cat([data.train.y[:, None], train], 1), epochs=3, progress=False)
    judge = LogisticRegression().fit(train[:20_000], data.train.y[:20_000])
    asked = torch.full((1000, 785), torch.nan)
    asked[:, 0] = torch.arange(1000) % 10
    yield (
        "Samples of a requested digit",
        f"{judge.score(machine.inpaint(asked)[:, 1:], asked[:, 0]):.1%}",
    )
    yield "Real test images", f"{judge.score(test, data.test.y):.1%}"


def outliers(root):
    """Each method learns from half of the inliers, and ranks all other rows."""
    found = []
    for path in sorted((root / "outliers").glob("*.mat")):
        x, y = [loadmat(path)[it].astype(float) for it in "Xy"]
        inliers = np.random.default_rng(0).permutation(np.flatnonzero(y == 0))
        is_train = np.isin(np.arange(len(y)), inliers[: len(inliers) // 2])
        train, test, started = x[is_train], x[~is_train], time.perf_counter()
        scores = [-tn.MPSDensity(random_state=0).fit(train).score_samples(test)]
        seconds, scaled = time.perf_counter() - started, StandardScaler().fit(train).transform
        scores.append(NearestNeighbors().fit(scaled(train)).kneighbors(scaled(test))[0].mean(1))
        scores.append(-IsolationForest(random_state=0).fit(train).score_samples(test))
        found.append([100 * roc_auc_score(y[~is_train], it) for it in scores])
        yield path.stem, *[f"{it:.1f}" for it in found[-1]], f"{seconds:.1f}"
    yield "mean", *[f"{it:.1f}" for it in np.mean(found, 0)], ""


def gaps(root):
    """Every test series loses a stretch of 45%, at a random place."""
    for name in ("ItalyPowerDemand", "ECG200"):
        train, test = [
            np.loadtxt(root / "series" / f"{name}_{it}.txt")[:, 1:] for it in ("TRAIN", "TEST")
        ]
        length, width = test.shape[1], round(0.45 * test.shape[1])
        starts = np.random.default_rng(0).integers(length - width + 1, size=(len(test), 1))
        is_gap = (np.arange(length) >= starts) & (np.arange(length) < starts + width)
        given, density = np.where(is_gap, np.nan, test), tn.MPSDensity(random_state=0).fit(train)
        filled = density.impute(given), KNNImputer().fit(train).transform(given)
        low, high = density.impute(given, [0.05, 0.95])
        errors = [f"{abs(it - test)[is_gap].mean():.3f}" for it in filled]
        yield name, *errors, f"{((low < test) & (test < high))[is_gap].mean():.1%}"


PARTS = {
    "outliers": (
        outliers,
        ["AUROC", "MPSDensity", "5 nearest neighbours", "isolation forest", "seconds"],
    ),
    "gaps": (gaps, ["mean absolute error", "MPSDensity", "KNNImputer", "within the 90% interval"]),
    "binary": (binary, ["data set", "test NLL", "seconds"]),
    "labels": (labels, ["images", "read as their digit"]),
}

if __name__ == "__main__":
    print_parts("densities", __doc__, PARTS)
