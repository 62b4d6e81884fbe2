"""Trains on MNIST and Fashion-MNIST, and prints the tables of docs/accuracy.md."""

import argparse
import warnings

import tensorkrowch as tk
import torch

import tnlib as tn
from tests.benchmarks.timing import table
from tests.helpers import ROOT, count

QUIET = {"progress": False}


def trained(model, samples, **options):
    tn.fit(model, samples, **QUIET, **options)
    return model


def mps(data, embedding):
    torch.manual_seed(0)
    return trained(tn.models.MPSLayer(785, None, 10, 10, embedding=embedding), data.train)


def cells(model, test):
    return f"{count(model):,}", f"{tn.evaluate(model, test).accuracy:.2%}"


def by_the_peer(model, share):
    """Return the model after TensorKrowch's own canonicalize."""
    theirs = tk.models.MPSLayer(tensors=[core.detach().clone() for core in model.tensors])
    theirs.canonicalize(cum_percentage=share, renormalize=True)
    return tn.interop.from_tensorkrowch(theirs.state_dict(), embedding=model.embedding)


def pruning(root):
    for name, sizes in [
        ("mnist", (160_000, 118_000, 85_000, 65_000)),
        ("fashion-mnist", (118_000, 85_000)),
    ]:
        data = tn.datasets.load(name, root)
        model = mps(data, tn.embeddings.Poly(2))
        yield name, "none", *cells(model, data.test)
        methods = {
            "`prune` with data": [tn.prune(model, data.train, max_params=n).model for n in sizes],
            "`prune` without data": [tn.prune(model, max_params=n).model for n in sizes],
            "TensorKrowch's `canonicalize`": [
                by_the_peer(model, share) for share in (0.99, 0.98, 0.96, 0.93)[: len(sizes)]
            ],
        }
        if name == "mnist":
            methods["`prune_and_retrain`"] = [
                tn.prune_and_retrain(model, data.train, max_params=n, **QUIET).model
                for n in (80_000, 50_000)
            ]
            curves = {
                key.replace("`", ""): [
                    (count(it), tn.evaluate(it, data.test).accuracy) for it in (model, *found)
                ]
                for key, found in methods.items()
            }
            ax = tn.plots.accuracy_vs_size(curves)
            ax.set(ylim=(90, 99), ylabel="test accuracy on MNIST (%)")
            ax.figure.savefig(ROOT / "docs" / "pruning.png", dpi=110)
        yield from (
            (name, method, *cells(it, data.test))
            for method, found in methods.items()
            for it in found
        )


def embeddings(root):
    data = tn.datasets.load("mnist", root)
    for embedding in (tn.embeddings.Unit(3), tn.embeddings.Unit(2), tn.embeddings.Basis(3)):
        yield "mnist", f"`{embedding}`", *cells(mps(data, embedding), data.test)


def rpn(root):
    data = tn.datasets.load("mnist", root)
    train, test = [((x - 0.1307) / 0.3081, y) for x, y in (data.train, data.test)]

    def network(seed=0, r=5):
        torch.manual_seed(seed)
        return tn.rpn.taylor_network(r=r)

    for seed in range(3):
        model = network(seed)
        optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=2e-4)
        recipe = {
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
        }
        yield (
            "mnist",
            f"tinyBIG's recipe, 3 epochs, seed {seed}",
            *cells(trained(model, train, epochs=3, **recipe), test),
        )
    for epochs in (3, 20):
        yield (
            "mnist",
            f"`fit`, {epochs} epochs",
            *cells(trained(network(), train, epochs=epochs), test),
        )
    pruned = tn.prune(trained(network(r=10), train, epochs=3), train, rank=5).model
    yield (
        "mnist",
        "rank 10 for 3 epochs, pruned to rank 5, then 1 epoch",
        *cells(trained(pruned, train, epochs=1), test),
    )


PARTS = {
    "pruning": (pruning, "Pruning an MPSLayer of bond 10, trained for 10 epochs with Poly(2)"),
    "embeddings": (embeddings, "The same MPSLayer with other embeddings"),
    "rpn": (rpn, "The Taylor network, on standardized pixels"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks.accuracy", description=__doc__
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--root", default="data", help="where data sets are kept")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for rows, title in map(PARTS.get, args.parts or PARTS):
        table(title, ["data", "method", "parameters", "test accuracy"], rows(args.root))
