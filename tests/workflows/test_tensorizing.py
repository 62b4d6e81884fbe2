"""Tensorizing plain torch modules."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, count, snapshot
from tnlib.linalg.low_rank import Metric
from tnlib.models import LowRankConv2d, LowRankLinear, MPOLinear

QUIET, F64 = {"progress": False}, {"dtype": torch.float64}


def with_weight(weight):
    layer = nn.Linear(*weight.shape[::-1], dtype=weight.dtype)
    layer.weight.data = weight
    return layer


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_the_nearest_matrix_is_that_of_the_whitened_svd(m, n, rank, is_complex):
    dtype, rank = torch.complex128 if is_complex else torch.float64, min(rank, m, n)
    a, b, matrix = [torch.randn(shape, dtype=dtype) for shape in ((m, 2 * m), (n, 2 * n), (m, n))]
    metric, values = Metric(a @ a.mH, b @ b.mH), torch.linalg.svdvals(a.mH @ matrix @ b)
    error = metric.squared(matrix - torch.matmul(*metric.nearest(matrix, rank)))
    assert_near(metric.spectrum(matrix), values[: min(m, n)] ** 2)
    assert float(error) == pytest.approx(float(values[rank:].square().sum()), abs=1e-9)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("with_data", [False, True])
def test_each_layer_gets_the_structure_that_it_has(with_data, dtype, capsys):
    thin = torch.randn(64, 3, dtype=dtype) @ torch.randn(3, 64, dtype=dtype)
    weights = torch.kron(*torch.randn(2, 8, 8, dtype=dtype)), thin, torch.randn(2, 64, dtype=dtype)
    model, x = nn.Sequential(*map(with_weight, weights)), torch.randn(300, 64, dtype=dtype)
    before = snapshot(model)
    small = tn.tensorize(model, x if with_data else None, max_params=770, verbose=True, **QUIET)
    assert_unchanged(model, before)
    assert [type(it) for it in small] == [MPOLinear, LowRankLinear, nn.Linear]
    assert_near(small(x), model(x), 1e-5)
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert rows[1:] == [["0", "mpo", "1"], ["1", "low_rank", "3"], ["2", "dense", "128"]]


@pytest.mark.parametrize(("structure", "kind"), [("mpo", MPOLinear), ("low_rank", LowRankLinear)])
def test_data_makes_either_structure_more_accurate(structure, kind):
    model = nn.Sequential(nn.Linear(60, 50), nn.ReLU(inplace=True), nn.Linear(50, 40))
    x = torch.randn(2000, 6) @ torch.randn(6, 60) + 3
    errors = []
    for data in (None, x[:1000]):
        small = tn.tensorize(model, data, keep=0.3, structure=structure, **QUIET)
        assert 0.27 * count(model) < count(small) <= 0.3 * count(model)
        assert type(small[0]) is type(small[2]) is kind
        errors.append((small(x[1000:]) - model(x[1000:])).norm())
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize(
    "window", [{"stride": 2, "padding": (1, 2)}, {"padding": "same", "dilation": 2, "bias": False}]
)
def test_a_convolution_becomes_two_and_prunes_and_loads(window, tmp_path):
    def build():
        return nn.Sequential(
            nn.Conv2d(4, 12, (3, 2), **window), nn.Conv2d(12, 12, 3, groups=2)
        ).double()

    model, x = build(), torch.randn(20, 4, 9, 9, **F64)
    model[0].weight.data = (torch.randn(12, 2, **F64) @ torch.randn(2, 24, **F64)).view(12, 4, 3, 2)
    small = tn.tensorize(model, x, rank=4, **QUIET)
    assert [type(it) for it in small] == [LowRankConv2d, nn.Conv2d]
    assert_near(small[0].weight, model[0].weight, 1e-6)
    small = tn.prune(small, x, rank=2).model
    assert_near(small(x), model(x), 1e-6)
    tn.save(small, tmp_path / "small")
    for into in (None, build()):
        assert torch.equal(tn.load(tmp_path / "small", into=into)(x), small(x))


def test_the_gauge_is_fixed_while_that_pays(tmp_path):
    weight = torch.randn(120, 60, **F64) @ (
        torch.randn(60, 100, **F64) * torch.logspace(0, -3, 100)
    )
    model, x = nn.Sequential(with_weight(weight)), torch.randn(200, 100, **F64)
    small = tn.tensorize(model, rank=60, **QUIET)
    assert small[0].fixed_gauge
    assert count(small) == 60 * (100 + 120 - 60) + 120
    assert small[0].first.tensor.abs().max() < 5
    assert_near(small(x), model(x))
    assert_near(small[0].weight, weight)
    for keep, is_fixed in ((1, True), (0.95, True), (0.5, False)):
        pruned = tn.prune(small, x, keep=keep).model
        assert (keep - 0.03) * count(small) < count(pruned) <= keep * count(small)
        assert pruned[0].fixed_gauge == is_fixed
        tn.save(pruned, tmp_path / "pruned")
        for into in (None, nn.Sequential(nn.Linear(100, 120, **F64)), tn.tensorize(model, rank=60)):
            assert torch.equal(tn.load(tmp_path / "pruned", into=into)(x), pruned(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.unused, self.out = nn.Linear(20, 20), nn.Linear(9, 9), nn.Linear(20, 20)

    def forward(self, x):
        state = torch.zeros_like(x)
        for _ in range(3):
            state = (self.step(state) + x).tanh()
        return self.out(state)


def test_layers_that_run_often_or_never_are_handled():
    model, x = Recurrent(), torch.randn(500, 2) @ torch.randn(2, 20) / 9
    small = tn.tensorize(model, x, keep=0.7, **QUIET)
    assert type(small.step) is LowRankLinear
    assert_near(small(x), model(x), 0.02)


def test_torchs_own_transformer_layer_is_measured():
    model = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True).eval()
    x = torch.randn(200, 5, 2) @ torch.randn(2, 16)
    with torch.no_grad():
        results = [tn.tensorize(model, data, rank=3, **QUIET)(x) for data in (x, None)]
        with_data, without = [(it - model(x)).norm() for it in results]
    assert with_data < without / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a target"),
        ({"keep": 0.5, "structure": "svd"}, "structure"),
        ({"max_params": 50}, "cannot get to 50"),
        ({"keep": 1}, "no layer gets smaller"),
    ],
)
def test_impossible_targets_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tn.tensorize(Recurrent(), **options, **QUIET)
