"""Trains the checkpoints in this folder, and prints their rows of the table in README.md.

Each keeps the epoch that does best on a twentieth of the training data, which is held out.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import tnlib as tn

HERE = Path(__file__).parent
RECIPE = {"validation": 0.05, "loss": nn.CrossEntropyLoss(label_smoothing=0.1)}
WARP = tn.RandomWarp((28, 28), strength=0.14)


def trained(model, data, **options):
    print(tn.fit(model, data.train, **(RECIPE | options)))
    return model


def shrunk(model, data, **options):
    return tn.prune_and_retrain(model, data.train, augment=WARP, **(RECIPE | options)).model


def mps_mnist(data):
    model = tn.models.MPSLayer(785, out_dim=10, bond_dim=24, embedding=tn.embeddings.Poly(1))
    return trained(model, data, epochs=40, augment=WARP)


def mps_mnist_pruned(data):
    model = tn.load(HERE / "mps-mnist.safetensors")
    return shrunk(model, data, max_params=150_000, final_epochs=20, bonds_only=True, teacher=None)


def mps_mnist_small(data):
    halving = nn.Unflatten(1, (1, 28, 28)), nn.AvgPool2d(2), nn.Flatten()
    mps = tn.models.MPSLayer(197, out_dim=10, bond_dim=24, embedding=tn.embeddings.Poly(1))
    model = trained(nn.Sequential(*halving, mps), data, epochs=60, augment=WARP)
    return shrunk(model, data, max_params=50_000, step=0.8, epochs=4, final_epochs=40)


def mps_fashion_mnist(data):
    model = tn.models.MPSLayer(785, out_dim=10, bond_dim=16, embedding=tn.embeddings.Unit(5))
    return trained(model, data, epochs=25, augment=tn.RandomWarp((28, 28), 0.02, flip=True))


def rpn_mnist(data):
    warp = tn.RandomWarp((28, 28), strength=0.04)
    return trained(tn.rpn.taylor_network(), data, epochs=25, augment=warp, loss=None)


def hybrid_fashion_mnist(data):
    return trained(tn.baselines.hybrid(), data, epochs=8)


MODELS = {
    make.__name__.replace("_", "-"): make
    for make in (
        *(mps_mnist, mps_mnist_pruned, mps_mnist_small),
        *(mps_fashion_mnist, rpn_mnist, hybrid_fashion_mnist),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("--root", default="data", help="where data sets are kept")
    args = parser.parse_args()

    torch.manual_seed(0)
    data = tn.datasets.load("fashion-mnist" if "fashion" in args.name else "mnist", args.root)
    path = HERE / f"{args.name}.safetensors"
    tn.save(MODELS[args.name](data), path)
    model = tn.load(path)
    size = sum(parameter.numel() for parameter in model.parameters())
    accuracy = tn.evaluate(model, data.test).accuracy
    print(f"| {path.name} | {accuracy:.2%} | {size:,} | {path.stat().st_size / 1e6:.2f} MB |")
