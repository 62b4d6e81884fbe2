"""Trains on MNIST and Fashion-MNIST, and prints the tables of docs/accuracy.md."""

import argparse
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import tensorkrowch as tk
import torch
from torch import nn

import tnlib as tn
from tests.benchmarks.timing import inference, medians, ms, table
from tests.helpers import ROOT, count

QUIET, SEEDS = {"progress": False}, range(3)


def trained(model, samples, **options):
    tn.fit(model, samples, **QUIET, **options)
    return model


def mps(data, embedding, seed=0):
    torch.manual_seed(seed)
    return trained(tn.models.MPSLayer(785, None, 10, 10, embedding=embedding), data.train)


def by_the_peer(model, share):
    """Return the model after TensorKrowch's own canonicalize."""
    theirs = tk.models.MPSLayer(tensors=[core.detach().clone() for core in model.tensors])
    theirs.canonicalize(cum_percentage=share, renormalize=True)
    return tn.interop.from_tensorkrowch(theirs.state_dict(), embedding=model.embedding)


def small_from_the_start(data, size, pool):
    """Train the widest chain of at most this size, on images whose pixels are pooled first."""
    n_pixels = (28 // pool) ** 2
    bond = max(b for b in range(1, 99) if (2 * n_pixels + 10) * b * b + 2 * b <= size)
    chain = tn.models.MPSLayer(n_pixels + 1, None, 10, bond, embedding=tn.embeddings.Poly(1))
    front = [nn.Unflatten(1, (1, 28, 28)), nn.AvgPool2d(pool), nn.Flatten()] * (pool > 1)
    return trained(nn.Sequential(*front, chain), data.train, epochs=24)


def means(runs, test):
    """Return the mean size and accuracy of each model, which ``runs(seed)`` yields with its name."""
    found = defaultdict(list)
    for seed in SEEDS:
        for name, model in runs(seed):
            found[name].append((count(model), tn.evaluate(model, test).accuracy))
    return {name: np.mean(own, 0) for name, own in found.items()}


def rows(found):
    return [(name, f"{size:,.0f}", f"{it:.2%}") for (name, *_), (size, it) in found.items()]


def pruning(data, sizes, shares=()):
    def runs(seed):
        model = mps(data, tn.embeddings.Poly(2), seed)
        yield ("unpruned",), model
        for share in shares:
            yield ("TensorKrowch's `canonicalize`", share), by_the_peer(model, share)
        for size in sizes:
            given = {"data": data.train, "max_params": size}
            if size > 50_000:
                yield ("`prune` without data", size), tn.prune(model, max_params=size).model
                yield ("`prune`, bonds only", size), tn.prune(model, **given, bonds_only=True).model
            yield ("`prune`", size), tn.prune(model, **given).model
            yield ("`prune_and_retrain`", size), tn.prune_and_retrain(model, **given, **QUIET).model
            yield ("small from the start", size), small_from_the_start(data, size, 1)
            yield ("small from the start, on 14 x 14", size), small_from_the_start(data, size, 2)

    return means(runs, data.test)


def mnist(root):
    found = pruning(tn.datasets.load("mnist", root), (85_000, 25_000, 15_000), (0.98, 0.96))
    curves = defaultdict(list)
    for (name, *_), point in found.items():
        if name.startswith(("`prune_", "small")):
            curves[name.replace("`", "")].append(point)
    curves["prune_and_retrain"].append(found["unpruned",])
    ax = tn.plots.accuracy_vs_size(curves)
    ax.set(xscale="log", ylabel="test accuracy on MNIST (%)")
    ax.figure.savefig(ROOT / "docs" / "pruning.png", dpi=110)
    return rows(found)


def speed(root):
    """Time what pruning takes and saves. That depends on the sites that real data keeps."""
    data, found = tn.datasets.load("mnist", root), defaultdict(list)
    for seed in SEEDS:
        model = mps(data, tn.embeddings.Poly(2), seed)
        small = tn.prune_and_retrain(model, data.train, max_params=25_000, **QUIET).model
        for batch in (1, 1000, 10_000):
            jobs = [inference(it, data.test.x[:batch]) for it in (model, small)]
            found[f"inference at batch {batch:,}"].append(medians(*jobs, seconds=1, rounds=10))
        job = partial(tn.prune, model, data.train, max_params=25_000)
        found["`prune`"].append(medians(job, seconds=0))
    for name, times in found.items():
        first, *after = np.median(times, 0)
        yield name, ms(first), *([ms(after[0]), f"{first / after[0]:.1f}x"] if after else ["", ""])


def fashion(root):
    return rows(pruning(tn.datasets.load("fashion-mnist", root), (85_000, 23_622)))


def embeddings(root):
    data = tn.datasets.load("mnist", root)
    for embedding in (tn.embeddings.Unit(3), tn.embeddings.Unit(2), tn.embeddings.Basis(3)):
        model = mps(data, embedding)
        yield f"`{embedding}`", f"{count(model):,}", f"{tn.evaluate(model, data.test).accuracy:.2%}"


def rpn(root):
    data = tn.datasets.load("mnist", root)
    train, test = [((x - 0.1307) / 0.3081, y) for x, y in (data.train, data.test)]

    def runs(seed):
        torch.manual_seed(seed)
        model = tn.rpn.taylor_network()
        optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=2e-4)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        trained(model, train, epochs=3, optimizer=optimizer, scheduler=decay)
        yield ("Taylor network, tinyBIG's recipe, 3 epochs",), model
        for epochs in (4, 20):
            model = trained(tn.rpn.taylor_network(), train, epochs=epochs)
            yield (f"Taylor network, `fit`, {epochs} epochs",), model
        model = tn.prune(trained(tn.rpn.taylor_network(r=10), train, epochs=3), train, rank=5).model
        yield (
            ("rank 10 for 3 epochs, pruned to rank 5, then 1 epoch",),
            trained(model, train, epochs=1),
        )
        yield (
            ("`mlp([784, 256, 128, 10])`",),
            (model := trained(tn.rpn.mlp([784, 256, 128, 10]), train)),
        )
        yield ("the same after `prune`",), tn.prune(model, train, keep=0.1).model
        small = tn.prune_and_retrain(model, train, keep=0.1, **QUIET).model
        yield ("the same after `prune_and_retrain`",), small
        small = trained(tn.rpn.mlp([784, 28, 32, 10]), train, epochs=24)
        yield ("`mlp([784, 28, 32, 10])` from the start",), small

    return rows(means(runs, test))


def kan(_):
    found = defaultdict(list)
    for seed in SEEDS:
        torch.manual_seed(seed)
        x = torch.rand(6000, 6) * 2 - 1
        y = (torch.sin(torch.pi * x[:, 1:2]) + x[:, 4:5] ** 2).exp()
        train, test = (x[:4000], y[:4000]), (x[4000:], y[4000:])
        model = trained(tn.rpn.kan([6, 12, 1]), train, epochs=60)
        models = {
            "`kan([6, 12, 1])`": model,
            "`prune`": tn.prune(model, train, keep=0.25).model,
            "`prune_and_retrain`": tn.prune_and_retrain(model, train, keep=0.25, **QUIET).model,
            "`kan([6, 3, 1])` from the start": trained(tn.rpn.kan([6, 3, 1]), train, epochs=70),
        }
        for name, it in models.items():
            read = str(it.layers[0].heads[0].kept_inputs)
            found[name].append((count(it), read, tn.evaluate(it, test).loss ** 0.5))
    for name, own in found.items():
        sizes, read, errors = zip(*own, strict=True)
        yield (
            name,
            f"{np.mean(sizes):.0f}",
            " or ".join(sorted(set(read))),
            f"{np.mean(errors):.4f}",
        )


ACCURACY = ["model", "parameters", "test accuracy"]
PARTS = {
    "mnist": (mnist, "MNIST", ACCURACY),
    "speed": (speed, "Speed", ["job", "unpruned, ms", "25,000 parameters, ms", "speed-up"]),
    "fashion": (fashion, "Fashion-MNIST", ACCURACY),
    "embeddings": (embeddings, "Other embeddings, on MNIST", ACCURACY),
    "rpn": (rpn, "RPN, on standardized MNIST", ACCURACY),
    "kan": (kan, "A KAN", ["model", "parameters", "inputs read", "test RMSE"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks.accuracy", description=__doc__
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--root", default="data", help="where data sets are kept")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for part, title, columns in map(PARTS.get, args.parts or PARTS):
        table(title, columns, part(args.root))
