"""Fits Born machines to real data, and prints their tables in docs/accuracy.md."""

import time

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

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


PARTS = {
    "binary": (binary, ["data set", "test NLL", "seconds"]),
    "labels": (labels, ["images", "read as their digit"]),
}

if __name__ == "__main__":
    print_parts("densities", __doc__, PARTS)
