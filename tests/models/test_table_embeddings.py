"""Embeddings for each input, for vectors, and those that are fitted to data."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, einsum_of, snapshot
from tnlib.embeddings import Basis, Categories, Channels, Fourier, Poly, QuantileSpline, Unit
from tnlib.models import ConvMPSLayer, MPSLayer

QUIET = {"progress": False}


def mixed():
    return [
        Poly(2),
        Basis(4),
        Unit(2),
        QuantileSpline(5),
        Categories(3),
        Poly(2),
        Fourier(3),
        Unit(3),
    ]


def table(n=400):
    x = torch.rand(n, 8)
    x[:, 1], x[:, 3], x[:, 4] = torch.randint(4, (n,)), 1e4 * x[:, 3], 10 * torch.randint(3, (n,))
    return x, (x[:, 1] % 2 + x[:, 3] / 1e4 + (x[:, 4] == 10))[:, None]


BUILDERS = {
    "chain": lambda: MPSLayer(9, out_dim=1, bond_dim=4, embedding=mixed()),
    "tree": lambda: tn.models.Tree([4, 2, 1], [[5, 5, 4], [4, 4, 4], [4, 4, 1]], embedding=mixed()),
    "grid": lambda: tn.models.PEPS(2, 4, 5, 2, embedding=mixed()),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_list_of_embeddings_starts_near_1_learns_and_is_saved(name, tmp_path):
    model, (x, y) = BUILDERS[name](), table()
    model.adapt_to(x)
    assert (model(x) - 1).abs().mean() < 0.15
    x[::7, 3] = x[::5, 4] = math.nan
    assert tn.fit(model, (x, y), lr=1e-2, **QUIET).loss[-1] < 0.25 * y.var()
    tn.save(model, tmp_path / "model")
    for loaded in (tn.load(tmp_path / "model"), tn.load(tmp_path / "model", into=BUILDERS[name]())):
        assert torch.equal(loaded(x), model(x))
    if name != "grid":
        small = tn.prune(model, x, keep=0.25).model
        assert len(small.kept_inputs) < 8
        assert_near(small(x), model(x), 0.2)


def test_each_input_meets_its_own_embedding():
    parts, x = [Poly(2), Basis(3), Poly(1), Poly(2)], torch.tensor([[0.5, 2, 0.25, 3]])
    model = tn.models.MPS(
        4, bond_dim=2, in_features=[2, 0, 3, 1], embedding=parts, init_method="randn"
    )
    vectors = [torch.tensor([it]) for it in ([1, 0.5, 0.25], [0, 0, 1.0], [1, 0.25], [1, 3, 9.0])]
    assert model.phys_dim == [3, 3, 3, 2]
    assert_near(model(x), einsum_of(model, vectors), 1e-6)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (0, math.nan, "NaN"),
        (1, 0.5, "whole numbers"),
        (2, 3, "scale it"),
        (3, math.inf, "infinite"),
        (4, 5, "too many"),
    ],
)
def test_each_column_is_checked_for_its_embedding(column, value, message):
    model, (x, y) = BUILDERS["chain"](), table()
    x[3, column], before = value, snapshot(model)
    with pytest.raises(ValueError, match=message):
        tn.fit(model, (x, y), **QUIET)
    assert_unchanged(model, before)


def test_an_embedding_says_that_it_is_not_fitted():
    with pytest.raises(RuntimeError, match="not fitted"):
        BUILDERS["chain"]()(table()[0])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(
        st.floats(-1e9, 1e9, width=32, allow_subnormal=False) | st.sampled_from([0, 1, math.nan]),
        min_size=1,
        max_size=90,
    ),
    st.integers(2, 20),
    st.integers(0, 3),
)
def test_a_missing_value_is_the_mean_vector(values, dim, degree):
    x = torch.tensor(values, dtype=torch.float64)
    weights, seen = torch.rand(len(x), dtype=torch.float64) + 0.1, ~x.isnan()
    for embedding in (QuantileSpline(dim, degree), Categories(90)):
        vectors = embedding.double().fit(x, weights)(x)
        mean = embedding(torch.tensor([math.nan]).double())[0]
        assert mean.tolist() == [1] + [0] * (embedding.dim - 1)
        assert vectors.abs().max() < 100
        if seen.any():
            assert_near(weights[seen] @ vectors[seen] / weights[seen].sum(), mean)


def test_a_missing_input_is_averaged_out():
    model = MPSLayer(
        4, out_dim=2, bond_dim=3, embedding=QuantileSpline(), init_method="randn"
    ).double()
    model.adapt_to(x := torch.randn(200, 3).double().exp() * torch.tensor([1, 1e3, 1e-3]))
    rows = x[:1].repeat(201, 1)
    rows[:200, 1], rows[200, 1] = x[:, 1], math.nan
    assert_near(model(rows)[200], model(rows)[:200].mean(0))


def test_an_outlier_hardly_moves_the_other_vectors():
    x = torch.randn(300)
    clean, spoilt = [QuantileSpline().fit(it) for it in (x, torch.cat([x, torch.tensor([1e12])]))]
    assert_near(spoilt(x)[:, 1:], clean(x)[:, 1:], 0.1)


def test_a_fitted_embedding_may_be_a_layer_of_its_own():
    model, (x, y) = nn.Sequential(QuantileSpline(4), MPSLayer(9, 4, 1, 3)), table()
    x[0, 0] = math.nan
    assert tn.fit(model, (x, y), **QUIET).loss[-1] < y.var()


@pytest.mark.parametrize("inner", [None, Unit(2), QuantileSpline(4)], ids=str)
def test_colour_images(inner, tmp_path):
    x, y = torch.rand(300, 3, 2, 4) / 2, torch.arange(300) % 3
    x[torch.arange(300), y] += 0.4  # Only the colour tells the class.
    chain = MPSLayer(9, out_dim=3, bond_dim=4, embedding=Channels(3, inner))
    sliding = ConvMPSLayer(3, 3, 4, 2, embedding=Channels(3, inner and type(inner)(inner.dim)))
    for model in (chain, nn.Sequential(sliding, nn.AdaptiveAvgPool2d(1), nn.Flatten())):
        tn.fit(model, (x, y), epochs=4, augment=tn.RandomWarp((3, 2, 4)), **QUIET)
        tn.save(model, tmp_path / "model")
        assert tn.evaluate(tn.load(tmp_path / "model"), (x, y)).accuracy > 0.95
    assert torch.equal(chain(x), chain(x.flatten(1)))
    assert_near(chain.embed(x)[:, 5], chain.embedding(x[:, :, 1, 1]), 1e-6)
    for takes_colour in (chain, tn.RandomWarp((2, 4)), lambda it: tn.plots.images(it, (2, 4))):
        with pytest.raises(tn.ShapeError, match="channels first"):
            takes_colour(x.movedim(1, -1))
