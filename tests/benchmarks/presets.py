"""The presets with interdependence: beside the same models in plain torch, at scale, and on real data."""

import itertools
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import tnlib as tn
from tests.benchmarks.timing import extra_memory, medians, ms, print_parts, training_step
from tnlib import rpn

SPLITS = ("train", "validation", "test")


class Plain(nn.Module):
    """A function of some linear layers and of the input."""

    def __init__(self, function, *sizes):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(nn.Linear(*it) for it in sizes)

    def forward(self, x):
        return self.function(x, *self.layers)


def _gcn(edges):
    adjacency = rpn.GraphInterdependence(edges).matrix(torch.zeros(2708, 1)).to_sparse_csr()

    def forward(x, first, second):
        hidden = adjacency @ (x @ first.weight.T) + first.bias
        return adjacency @ (functional.dropout(hidden.relu()) @ second.weight.T) + second.bias

    return Plain(forward, (1433, 16), (16, 7))


def _gat(edges):
    targets, sources = rpn.GraphInterdependence(edges).matrix(torch.zeros(2708, 1)).nonzero().T

    def attend(x, key, query, value):
        scores = (query(x)[targets] * key(x)[sources]).sum(1)
        tops = torch.zeros(len(x)).scatter_reduce(0, targets, scores.detach(), "amax")
        weights, values = (scores - tops[targets]).exp(), value(x)
        totals = torch.zeros(len(x)).index_add(0, targets, weights)
        sums = torch.zeros_like(values).index_add(0, targets, values[sources] * weights[:, None])
        return sums / totals[:, None]

    def forward(x, *layers):
        return attend(functional.dropout(attend(x, *layers[:3]).relu()), *layers[3:])

    return Plain(forward, (1433, 4), (1433, 4), (1433, 16), (16, 4), (16, 4), (16, 7))


def _pairs(x, now, before):
    return now(x) + functional.pad(before(x), (0, 0, 1, -1))


def _rnn(x, now, before, own, past, last):
    x = _pairs(x, now, before).relu()
    means = past(x).cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]
    return last((own(x) + means).relu())[:, -1]


def _transformer(x, now, before, projections, own, inner, last):
    x = _pairs(x, now, before)
    heads = projections(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    x = functional.layer_norm(own(x) + mixed, x.shape[-1:])
    return last(x + inner(functional.gelu(x))).mean(1)


def _cnn():
    layers = [nn.Conv2d(1, 8, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    layers += [nn.Conv2d(8, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.25), nn.Linear(784, 10))


def speed(_):
    edges, nodes = torch.randint(2708, (2, 5278)), torch.rand(2708, 1433)
    images, series, first = torch.rand(64, 1, 28, 28), torch.rand(64, 128, 32), [(32, 64)] * 2
    for name, ours, plain, x in [
        ("`cnn`, 64 images, channels 1-8-16", rpn.cnn((1, 28, 28), [8, 16], [10]), _cnn(), images),
        ("`gcn`, 2,708 nodes, 1433-16-7", rpn.gcn([1433, 16, 7], edges), _gcn(edges), nodes),
        ("`gat`, the same", rpn.gat([1433, 16, 7], edges), _gat(edges), nodes),
        (
            "`rnn`, 64 x 128 positions, 32-64-10",
            rpn.rnn([32, 64, 10]),
            Plain(_rnn, *first, (64, 64), (64, 64), (64, 10)),
            series,
        ),
        (
            "`transformer`, the same",
            rpn.transformer([32, 64, 10]),
            Plain(_transformer, *first, (64, 192), (64, 64), (64, 64), (64, 10)),
            series,
        ),
    ]:
        own, other = medians(training_step(ours, x), training_step(plain, x), seconds=2, rounds=8)
        yield name, ms(own), ms(other), f"{own / other:.2f}"


def memory(_):
    graph = "tn.rpn.gcn([32, 16, 7], torch.randint(10**6, (2, 5 * 10**6))), torch.rand(10**6, 32)"
    for name, build in {
        "`gcn`, a million nodes, five million edges, 32-16-7": graph,
        "`rnn`, 100,000 positions, 32-64-10": "tn.rpn.rnn([32, 64, 10]), torch.rand(1, 10**5, 32)",
    }.items():
        yield name, f"{extra_memory('', f'training_step(*({build}))()'):,.0f}"


def accuracy(root):
    cora = np.load(root / "cora.npz")
    x, y = torch.tensor(cora["x"]).float(), torch.tensor(cora["y"]).long()
    masks = [torch.isin(torch.arange(len(y)), torch.tensor(cora[it])) for it in SPLITS]
    usual = {"optimizer": partial(torch.optim.Adam, lr=0.01, weight_decay=5e-4)}
    for preset, (name, features, options) in itertools.product(
        (rpn.gcn, rpn.gat), [("defaults", x, {}), ("its usual recipe", x / x.sum(1, True), usual)]
    ):
        (train, validation, test), found = [(features, y.where(it, -100)) for it in masks], []
        for _ in range(5):
            model = preset([1433, 16, 7], cora["edges"])
            tn.fit(model, train, validation=validation, progress=False, **options)
            found.append(tn.evaluate(model, test).accuracy)
        yield f"`{preset.__name__}` on Cora, {name}", f"{np.mean(found):.1%}"
    mnist, model = tn.datasets.load("mnist", root), rpn.cnn((1, 28, 28))
    tn.fit(model, mnist.train, epochs=3, progress=False)
    yield "`cnn` on MNIST, three epochs", f"{tn.evaluate(model, mnist.test).accuracy:.2%}"


PARTS = {
    "speed": (speed, ["a training step", "tnlib, ms", "plain torch, ms", "times as long"]),
    "memory": (memory, ["building and a training step", "MB"]),
    "accuracy": (accuracy, ["model", "test accuracy"]),
}

if __name__ == "__main__":
    print_parts("presets", __doc__, PARTS)
