"""Explanations equal their definitions, worked out by enumeration."""

import math
from itertools import combinations, product

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from torch import nn

import tnlib as tn
from tests.helpers import assert_near, dense_state
from tnlib import interpret
from tnlib.embeddings import Channels, Poly, QuantileSpline, Unit
from tnlib.models import MPS, Ensemble, MPSLayer, Tree

X, BACKGROUND = torch.rand(2, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def shaken(model):
    model.double().adapt_to(BACKGROUND)
    for parameter in model.parameters():
        parameter.data += 0.4 * torch.randn_like(parameter)
    return model


def chain(embedding=None, **options):
    return shaken(MPSLayer(5, out_dim=2, bond_dim=3, embedding=embedding or Poly(2), **options))


def pruned():
    x = torch.rand(50, 4).double()
    x[:, 1] = 0.5
    small = tn.prune(chain(Poly(5)), x, keep=0.4).model
    assert 1 not in small.kept_inputs
    return small


MODELS = {
    "chain": chain,
    "ring": lambda: chain(Unit(2), boundary="pbc"),
    "mixed": lambda: chain([Poly(1), QuantileSpline(4), Unit(2), Poly(3)]),
    "uniform": lambda: shaken(tn.models.UMPSLayer(5, out_dim=2, bond_dim=3, embedding=Poly(1))),
    "tree": lambda: shaken(Tree([2, 1], [[3, 3, 3], [3, 3, 2]], embedding=Poly(2))),
    "pruned": pruned,
    "ensemble": lambda: Ensemble([chain(), nn.Sequential(nn.Flatten(), chain(Unit(3)))]),
}


def value(model, row, known, background=BACKGROUND):
    """The mean output when each unknown input takes each of the background's values."""
    choices = [row[i : i + 1] if i in known else background[:, i] for i in range(len(row))]
    return model(torch.cartesian_prod(*choices)).mean(0).detach()


def enumerated(model, row):
    n, values = len(row), torch.zeros(len(row), 2).double()
    for i, size in product(range(n), range(n)):
        for known in combinations(set(range(n)) - {i}, size):
            gain = value(model, row, {*known, i}) - value(model, row, known)
            values[i] += gain / (n * math.comb(n - 1, size))
    return values


@pytest.mark.parametrize("name", MODELS)
def test_shapley_values_equal_enumeration(name, monkeypatch):
    model = MODELS[name]()
    expected = torch.stack([enumerated(model, row) for row in X])
    with torch.inference_mode():
        assert_near(interpret.shapley_values(model, X, BACKGROUND), expected, 1e-12)
    assert_near(interpret.baseline(model, BACKGROUND), value(model, X[0], ()), 1e-12)
    monkeypatch.setattr(interpret.effects, "MOST_ELEMENTS", 1)
    assert_near(
        interpret.shapley_values(model, X, BACKGROUND, outputs=[1]), expected[:, :, 1:], 1e-12
    )


@pytest.mark.parametrize("name", MODELS)
def test_the_other_effects_equal_their_definitions(name):
    model = MODELS[name]()

    def without(*inputs):
        return torch.stack([value(model, row, set(range(4)) - set(inputs), X) for row in X])

    alone = [without() - without(i) for i in range(4)]
    both = [
        (alone[i] - without(j) + without(i, j)) * (i != j) for i, j in product(range(4), repeat=2)
    ]
    assert_near(interpret.importances(model, X), torch.stack(alone).square().mean((1, 2)).sqrt())
    assert_near(
        interpret.interactions(model, X).flatten(), torch.stack(both).square().mean((1, 2)).sqrt()
    )
    for position in (1, 2):
        values, outputs = interpret.partial_dependence(model, X, position)
        assert values.tolist() == sorted(X[:, position].tolist())
        assert_near(
            outputs,
            torch.stack(
                [model(X.index_fill(1, torch.tensor(position), it)).mean(0) for it in values]
            ),
        )


@pytest.mark.parametrize(
    ("options", "shape"), [({"embedding": Channels(3)}, (3, 31)), ({"in_dim": 2}, (31, 2))]
)
def test_values_of_vector_inputs_add_up(options, shape):
    model = MPSLayer(32, out_dim=2, bond_dim=3, std=0.1, **options).double()
    x = torch.rand(5, *shape).double()
    values = interpret.shapley_values(model, x, x)
    assert values.shape == (5, 31, 2)
    assert_near(values.sum(1) + interpret.baseline(model, x), model(x))


def test_what_cannot_be_exact_is_refused():
    hooked = tn.models.Ensemble([chain()])
    hooked.register_forward_hook(lambda _, __, output: output.softmax(1))
    for model in (
        hooked,
        chain(renormalize=True),
        nn.Sequential(chain(), nn.ReLU()),
        tn.models.BornMachine(4, 2, 2),
    ):
        with pytest.raises(ValueError, match="linear in each input"):
            interpret.importances(model, X)
    with pytest.raises(ValueError, match="background"):
        interpret.shapley_values(chain(), X)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_entanglement_equals_that_of_the_dense_state(dtype):
    state = MPS(5, [2, 3, 2, 2, 3], 3, init_method="randn", dtype=dtype)
    dense = dense_state(state).detach()

    def entropy(*sites):
        rows = dense.movedim(sites, tuple(range(len(sites)))).flatten(0, len(sites) - 1).flatten(1)
        return torch.special.entr(torch.linalg.svdvals(rows / dense.norm()) ** 2).sum()

    assert_near(
        interpret.entropy_profile(state), torch.stack([entropy(*range(n)) for n in range(1, 5)])
    )
    found = interpret.mutual_information(state)
    for i, j in combinations(range(5), 2):
        assert found[i, j] == found[j, i] == pytest.approx(entropy(i) + entropy(j) - entropy(i, j))


def test_each_result_has_a_plot():
    model, plots = chain(), tn.plots
    values = interpret.shapley_values(model, X, BACKGROUND)
    widths = [bar.get_width() for bar in plots.shapley_values(values, 2, 1).patches]
    assert widths == sorted(values[2, :, 1].tolist(), key=abs)
    found = interpret.importances(model, X)
    assert np.array_equal(plots.importances(found, (2, 2)).images[0].get_array(), found.view(2, 2))
    assert plots.interactions(interpret.interactions(model, X), 3).images[0].get_array().shape == (
        3,
        3,
    )
    assert len(plots.partial_dependence(interpret.partial_dependence(model, X, 0)).lines) == 2
    assert len(plots.entropy_profile(interpret.entropy_profile(model)).lines[0].get_ydata()) == 4
    assert plots.mutual_information(interpret.mutual_information(model)).images[
        0
    ].get_array().shape == (5, 5)
    assert plots.images(torch.rand(3, 3, 4, 5), (4, 5), 2).images[0].get_array().shape == (
        12,
        14,
        3,
    )
    pyplot.close("all")
