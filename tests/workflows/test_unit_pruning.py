"""Pruning the hidden units and inputs of RPN heads."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, count, snapshot
from tnlib import rpn
from tnlib.linalg.elimination import Fit, eliminate

F64 = {"dtype": torch.float64}


def test_a_kan_finds_the_two_inputs_that_matter(tmp_path):
    x = torch.rand(2000, 6) * 2 - 1
    y = (torch.sin(torch.pi * x[:, 1:2]) + x[:, 4:5] ** 2).exp()
    model, train, test = rpn.kan([6, 12, 1]), (x[:1500], y[:1500]), (x[1500:], y[1500:])
    tn.fit(model, train, epochs=15, lr=0.02, progress=False)
    before, result = snapshot(model), tn.prune(model, train, keep=0.25)
    assert_unchanged(model, before)
    assert result.kept_inputs == [1, 4]
    assert count(result.model) == 189
    assert result.model.layers[0].n == result.model.layers[1].m == 7
    assert tn.evaluate(result.model, test).loss < 1.3 * tn.evaluate(model, test).loss
    tn.save(result.model, tmp_path / "small")
    for into in (None, rpn.kan([6, 12, 1])):
        loaded = tn.load(tmp_path / "small", into=into)
        assert torch.equal(loaded(x), result.model(x))
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded(x), model(x))


def two_heads(**options):
    heads = [
        rpn.RPNHead(8, 3, it(), bias=True) for it in (rpn.FourierExpansion, rpn.IdentityExpansion)
    ]
    first = rpn.RPNHead(6, 8, bias=True, postprocess="tanh", **options)
    return rpn.RPN([first, rpn.RPNLayer(heads, "learned")])


BUILDERS = {
    "mlp": lambda: rpn.mlp([6, 8, 3]),
    "batch norm": lambda: rpn.mlp([6, 8, 3], ["batch_norm", nn.ReLU(inplace=True), "dropout"]),
    "kan": lambda: rpn.kan([6, 8, 3]),
    "two heads": lambda: two_heads(channels=2),
    "low rank": lambda: two_heads(reconciliation=rpn.LowRankReconciliation(6)),
    "in a row": lambda: nn.Sequential(rpn.RPNHead(6, 8, postprocess="gelu"), rpn.RPNHead(8, 3)),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_an_input_that_repeats_another_goes_without_loss(name):
    model, x = BUILDERS[name]().double().eval(), torch.rand(4096, 6, **F64)
    x[:, 3] = x[:, 0]
    result = tn.prune(model, x, keep={"kan": 0.9, "low rank": 0.6}.get(name, 0.8))
    assert not {0, 3} <= set(result.kept_inputs)
    assert_near(result.model(x), model(x), 0.05)


@pytest.mark.parametrize("name", BUILDERS)
def test_rounds_reach_any_size_and_load_into_the_original(name):
    model, x = BUILDERS[name]().eval(), torch.rand(64, 6)
    small = tn.prune_and_retrain(model, (x, torch.rand(64, 3)), keep=0.4, epochs=1, progress=False)
    assert count(small.model) <= 0.4 * count(model)
    fresh = BUILDERS[name]().eval().requires_grad_(False)
    fresh.load_state_dict(small.model.state_dict())
    assert torch.equal(fresh(x), small.model(x))
    assert not any(it.requires_grad for it in fresh.parameters())


@pytest.mark.parametrize("step", ["softmax", "layer_norm", nn.PReLU(8)])
def test_units_that_a_step_mixes_are_all_computed(step):
    model, x = rpn.mlp([6, 8, 3], step), torch.rand(256, 6)
    small = tn.prune(model, x, keep=0.9).model
    assert small.layers[0].n == small.layers[1].m == 8
    assert_near(small(x), model(x), 0.2)


def test_a_hook_keeps_the_width_that_it_sees():
    model, mask = rpn.mlp([6, 8, 3]), torch.rand(8)
    model.layers[0].register_forward_hook(lambda _, __, y: y * mask)
    assert tn.prune(model, torch.rand(64, 6), keep=0.9).model.layers[0].n == 8


def test_units_need_data():
    with pytest.raises(ValueError, match="give data"):
        tn.prune(rpn.mlp([6, 8, 3]), keep=0.5)


@given(st.integers(1, 70), st.integers(1, 3))
def test_elimination_reports_the_errors_of_least_squares(n_groups, size):
    torch.manual_seed(n_groups)
    features = torch.randn(400, n_groups * size, **F64).cumsum(1)
    weights = torch.randn(n_groups * size, 2, **F64)
    fit = Fit(torch.linalg.inv(features.T @ features).contiguous(), weights, size)
    order, errors = eliminate([fit], n_groups)
    assert sorted(order) == list(range(n_groups))
    kept = features.view(400, n_groups, size)[:, order[n_groups // 2 :]].flatten(1)
    outputs = features @ weights
    residual = outputs - kept @ torch.linalg.lstsq(kept, outputs).solution
    assert sum(errors[: n_groups // 2]) == pytest.approx(
        float(residual.square().sum()), rel=1e-6, abs=1e-9
    )
